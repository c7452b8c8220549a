#pragma once

#include <utility>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Runs `undo` at the end of its scope, unless it was dismissed. `undo` must not throw.
template <class Undo>
class [[nodiscard]] scope_guard {
 public:
  explicit scope_guard(Undo undo) noexcept : undo_(std::move(undo)) {}
  scope_guard(const scope_guard&) = delete;
  scope_guard& operator=(const scope_guard&) = delete;
  ~scope_guard() {
    if (armed_) undo_();
  }

  void dismiss() noexcept { armed_ = false; }

 private:
  Undo undo_;
  bool armed_ = true;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
