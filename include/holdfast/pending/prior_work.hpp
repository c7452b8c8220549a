#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include <holdfast/core/fence.hpp>
#include <holdfast/core/observer.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Work on which no event could be recorded. A device-wide wait covers it, and so does an event
/// that is recorded on its stream later. See Note [Late fences].
class unfenced_work {
 public:
  explicit unfenced_work(const driver::context& within) noexcept : context(within) {}

  const driver::context context;

  /// Null until there is one.
  const event* late_fence() const noexcept { return published_.load(std::memory_order_acquire); }

  /// Whether a device-wide wait has come after it.
  bool has_finished() const noexcept { return has_finished_; }
  void finish() noexcept { has_finished_ = true; }
  bool needs_device_wait() const noexcept { return !has_finished_ && late_fence() == nullptr; }

  /// At most once.
  void set_late_fence(fence recorded) noexcept {
    owned_ = std::move(recorded);
    published_.store(owned_.get(), std::memory_order_release);
  }

 private:
  fence owned_;
  std::atomic<const event*> published_{nullptr};
  std::atomic<bool> has_finished_{false};
};

/// The work that must finish before a block is free for everyone.
class prior_work {
 public:
  prior_work() = default;
  explicit prior_work(fence recorded) : fences_{std::move(recorded)} {}
  explicit prior_work(std::shared_ptr<unfenced_work> work) : unfenced_{std::move(work)} {}

  static prior_work all_of(const driver::context& context) {
    return prior_work(std::make_shared<unfenced_work>(context));
  }

  bool empty() const noexcept { return fences_.empty() && unfenced_.empty(); }

  /// If it throws, it may have added a part.
  void add(const prior_work& more) {
    fences_.insert(fences_.end(), more.fences_.begin(), more.fences_.end());
    for (const auto& each : more.unfenced_) {
      if (unfenced_.empty() || unfenced_.back() != each) unfenced_.push_back(each);
    }
  }

  /// Keeps a long-lived list short, at a cost that is constant for each entry.
  void drop_finished() {
    if (fences_.size() + unfenced_.size() < prune_at_) return;
    drop_if(fences_, [](const fence& each) { return each->ready(); });
    drop_if(unfenced_, [](const auto& each) {
      return each->has_finished() || (each->late_fence() && each->late_fence()->ready());
    });
    prune_at_ = 2 * (fences_.size() + unfenced_.size()) + 4;
  }

  bool needs_device_wait() const noexcept {
    return std::any_of(unfenced_.begin(), unfenced_.end(),
                       [](const auto& each) { return each->needs_device_wait(); });
  }

  /// Adds the part of `more` that no event covers.
  void add_unfenced_of(const prior_work& more) {
    for (const auto& each : more.unfenced_) {
      if (each->needs_device_wait()) unfenced_.push_back(each);
    }
  }

  bool has_finished() const {
    return !needs_device_wait() && all_events([](const event& each) { return each.ready(); });
  }

  /// Makes the stream's later work wait for the part that events cover.
  void precede(stream_ref stream) const {
    all_events([&](const event& each) { return each.precede(stream), true; });
  }

  /// Whoever else holds a part of the work then sees it as finished too.
  void wait() const {
    std::vector<driver::context> waited_for;
    for (const auto& each : unfenced_) {
      if (!each->needs_device_wait()) continue;
      if (std::find(waited_for.begin(), waited_for.end(), each->context) == waited_for.end()) {
        const activity waiting("holdfast: wait for the device");
        each->context.wait_for_all_work();
        waited_for.push_back(each->context);
      }
      each->finish();
    }
    all_events([](const event& each) { return each.synchronize(), true; });
  }

 private:
  // Swapping loses no entry if the test throws.
  template <class List, class Test>
  static void drop_if(List& list, const Test& test) {
    for (std::size_t i = list.size(); i-- > 0;) {
      if (!test(list[i])) continue;
      std::swap(list[i], list.back());
      list.pop_back();
    }
  }

  template <class Test>
  bool all_events(const Test& test) const {
    const auto is_late_one = [&](const auto& each) {
      return each->has_finished() || each->late_fence() == nullptr || test(*each->late_fence());
    };
    return std::all_of(fences_.begin(), fences_.end(),
                       [&](const fence& each) { return test(*each); }) &&
           std::all_of(unfenced_.begin(), unfenced_.end(), is_late_one);
  }

  std::vector<fence> fences_;
  std::vector<std::shared_ptr<unfenced_work>> unfenced_;
  std::size_t prune_at_ = 4;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
