#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

namespace detail {
class backing;
}

/// Bounds the sum of its arenas' reserved bytes. An arena that needs room takes it from the idle
/// memory of the others. A cheap, thread-safe handle that is equal to its copies; a move copies.
class budget {
 public:
  explicit budget(std::size_t bytes) : limit_(bytes) {}
  budget(const budget&) = default;
  budget& operator=(const budget&) = default;
  bool operator==(const budget&) const = default;

  std::size_t limit() const noexcept { return limit_; }
  std::size_t reserved_bytes() const noexcept { return reserved_->load(std::memory_order_relaxed); }
  std::size_t room() const noexcept { return limit_ - reserved_bytes(); }

 private:
  friend class detail::backing;

  bool charge(std::size_t bytes) const noexcept {
    std::size_t before = reserved_bytes();
    do {
      if (bytes > limit_ - before) return false;
    } while (!reserved_->compare_exchange_weak(before, before + bytes));
    return true;
  }

  void refund(std::size_t bytes) const noexcept { *reserved_ -= bytes; }

  std::size_t limit_;
  std::shared_ptr<std::atomic<std::size_t>> reserved_ =
      std::make_shared<std::atomic<std::size_t>>(0);
};

}  // namespace holdfast::inline HOLDFAST_RELEASE
