// Events that holdfast records for itself.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <holdfast/core/event.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// A point in a stream's work that several blocks may wait for. It outlives the stream.
using fence = std::shared_ptr<event>;

/// Spare events, which a context's resources share. Making or destroying an event blocks while any
/// thread's launch waits for room in its queue, and recording one on another stream does not.
class event_stock {
 public:
  explicit event_stock(const driver::context& context) : context_(context) {
    spare_.reserve(usual_count);
    while (spare_.size() < usual_count) spare_.emplace_back(context);
  }

  /// The context's stock, which lasts as long as its users.
  static std::shared_ptr<event_stock> of(const driver::context& context) {
    if (auto found = find(context)) return found;
    auto made = std::make_shared<event_stock>(context);
    const std::lock_guard lock(known().mutex);
    std::erase_if(known().stocks, [](const auto& each) { return each.second.expired(); });
    known().stocks.emplace_back(context, made);
    return made;
  }

  /// An event that must be recorded before it means anything.
  static fence take(const driver::context& context) {
    const std::shared_ptr<event_stock> stock = find(context);
    if (!stock) return std::make_shared<event>(context);
    const auto made = std::make_shared<loan>(stock);
    return {made, &made->lent};
  }

  /// Destroys the events that a burst has left over.
  void trim() {
    std::vector<event> surplus;
    const std::lock_guard lock(mutex_);
    for (; spare_.size() > usual_count; spare_.pop_back())
      surplus.push_back(std::move(spare_.back()));
  }

 private:
  static constexpr std::size_t usual_count = 32;

  struct loan {
    explicit loan(const std::shared_ptr<event_stock>& from) : stock(from), lent(from->take_one()) {}
    loan(const loan&) = delete;
    loan& operator=(const loan&) = delete;
    ~loan() {
      driver::guarded([&] {
        const std::lock_guard lock(stock->mutex_);
        stock->spare_.push_back(std::move(lent));
      });
    }

    std::shared_ptr<event_stock> stock;
    event lent;
  };

  struct directory {
    std::mutex mutex;
    std::vector<std::pair<driver::context, std::weak_ptr<event_stock>>> stocks;
  };

  static directory& known() {
    static auto* const never_destroyed = new directory;
    return *never_destroyed;
  }

  static std::shared_ptr<event_stock> find(const driver::context& context) {
    const std::lock_guard lock(known().mutex);
    for (const auto& [owner, stock] : known().stocks) {
      if (auto found = owner == context ? stock.lock() : nullptr) return found;
    }
    return nullptr;
  }

  event take_one() {
    std::unique_lock lock(mutex_);
    if (spare_.empty()) {
      lock.unlock();
      return event(context_);
    }
    event taken = std::move(spare_.back());
    spare_.pop_back();
    return taken;
  }

  const driver::context context_;
  std::mutex mutex_;
  std::vector<event> spare_;
};

inline fence fence_on(stream_ref eager_stream) {
  fence made = event_stock::take(driver::context::of(eager_stream.get()));
  made->record(eager_stream);
  return made;
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
