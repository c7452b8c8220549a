// Small numbers for the living threads. One that has ended passes its number on.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>

namespace holdfast::torch {

class thread_number {
 public:
  static constexpr std::size_t most = 64;
  /// For a thread beyond that many, and for one that is ending.
  static constexpr std::size_t none = 0;

  [[gnu::always_inline]] static std::size_t own() noexcept {
    const std::size_t known = own_;
    return known != unknown ? known : take();
  }

  /// Of all that have been given.
  static std::size_t highest() noexcept { return highest_; }

  ~thread_number() {
    taken_[own_] = false;
    own_ = none;
  }

 private:
  static constexpr std::size_t unknown = most + 1;

  [[gnu::noinline]] static std::size_t take() noexcept {
    std::size_t number = 1;
    while (number <= most && taken_[number].exchange(true)) ++number;
    if (number > most) return own_ = none;
    thread_local const thread_number gives_it_back;
    for (std::size_t before = highest_;
         before < number && !highest_.compare_exchange_weak(before, number);) {
    }
    return own_ = number;
  }

  static inline constinit thread_local std::size_t own_ = unknown;
  static inline std::array<std::atomic<bool>, most + 1> taken_{};
  static inline std::atomic<std::size_t> highest_{none};
};

}  // namespace holdfast::torch
