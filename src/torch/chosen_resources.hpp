// The resources besides the default that `holdfast.torch.use` has named for one device.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "release.hpp"

namespace holdfast::torch {

/// Thread-safe. A resource stays here until its maker and its last block and pool are gone, so a
/// plain pointer to one is good while a thread has chosen it, or while a block of it lives.
class chosen_resources {
 public:
  using list = std::vector<std::shared_ptr<framework::device_memory>>;

  /// The hot path's test.
  bool has_choices() const noexcept { return choices_.load(std::memory_order_relaxed) != 0; }

  /// The calling thread's latest choice, or null.
  framework::device_memory* current() const noexcept {
    const choice* each = has_choices() ? latest_ : nullptr;
    while (each != nullptr && each->owner != this) each = each->earlier;
    return each != nullptr ? each->memory : nullptr;
  }

  void begin_choice(framework::device_memory& memory) {
    latest_ = new choice{this, &memory, latest_};
    ++choices_;
  }

  static void end_choice() {
    TORCH_CHECK(latest_ != nullptr, "a `use` block must end on the thread that began it");
    const std::unique_ptr<const choice> ended(std::exchange(latest_, latest_->earlier));
    --ended->owner->choices_;
  }

  /// A list that never changes, so that its reader holds no lock.
  std::shared_ptr<const list> all() const {
    const std::lock_guard lock(mutex_);
    return all_;
  }

  framework::device_memory* find(const holdfast_resource* resource) const {
    const auto known = all();
    const auto found = std::ranges::find(*known, resource, &framework::device_memory::resource);
    return found != known->end() ? found->get() : nullptr;
  }

  framework::device_memory& add(std::shared_ptr<framework::device_memory> memory) {
    change([&](list& next) { next.push_back(memory); });
    return *memory;
  }

  /// It may wait for the device.
  void drop_abandoned() {
    const auto known = all();
    for (const auto& each : *known) {
      if (!each->is_abandoned()) continue;
      change([&](list& next) { former_shortages_ += std::erase(next, each) * each->shortages(); });
    }
  }

  /// Those of the resources that have been dropped.
  std::size_t former_shortages() const noexcept { return former_shortages_; }

 private:
  struct choice {
    chosen_resources* owner;
    framework::device_memory* memory;
    const choice* earlier;
  };

  template <class Step>
  void change(const Step& step) {
    const std::lock_guard lock(mutex_);
    auto next = std::make_shared<list>(*all_);
    step(*next);
    all_ = std::move(next);
  }

  static inline constinit thread_local const choice* latest_ = nullptr;  // of any device
  std::atomic<int> choices_{0};
  std::atomic<std::size_t> former_shortages_{0};
  mutable std::mutex mutex_;
  std::shared_ptr<const list> all_ = std::make_shared<list>();
};

}  // namespace holdfast::torch
