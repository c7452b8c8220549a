// An adaptor that reports misuse to the diagnostic handler and keeps it from the resource.
#pragma once

#include <concepts>
#include <memory>
#include <string>

#include <holdfast/adaptor/audit.hpp>
#include <holdfast/adaptor/forwarding.hpp>
#include <holdfast/adaptor/label.hpp>
#include <holdfast/platform/scope_guard.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

/// Refuses double frees, foreign pointers and wrong sizes. Reports leaks as its last copy dies.
template <resource R>
class checking : public detail::intercepting<checking<R>, R> {
  using base = detail::intercepting<checking, R>;
  friend base;

 public:
  checking()
    requires std::default_initializable<R>
      : checking(R()) {}
  // See Note [Copying an adaptor].
  template <class Upstream = R>
    requires(!std::derived_from<Upstream, checking> && std::convertible_to<const Upstream&, R>)
  explicit checking(const Upstream& upstream) : base(static_cast<const R&>(upstream)) {}

  // A move copies, so no handle is ever empty.
  checking(const checking&) = default;
  checking& operator=(const checking&) = default;

  bool operator==(const checking& other) const noexcept { return audit_ == other.audit_; }

 private:
  void* take(const detail::call_arguments& call) const {
    void* const block = this->allocate_upstream(call);
    if (block == nullptr) return block;
    detail::scope_guard give_back([&] { this->deallocate_upstream(block, call); });
    accept(audit_->open(block, call.bytes, detail::label_or(call.caller)));
    give_back.dismiss();
    return block;
  }

  // The record closes first: once upstream has the block, another thread may get its address.
  void give(void* block, const detail::call_arguments& call) const noexcept {
    bool right = block == nullptr;
    if (!right) {
      driver::guarded(
          [&] { right = accept(audit_->close(block, call.bytes, detail::label_or(call.caller))); });
    }
    if (right) this->deallocate_upstream(block, call);
  }

  static bool accept(const std::string& problem) noexcept {
    if (!problem.empty()) diagnose(severity::error, problem);
    return problem.empty();
  }

  std::shared_ptr<detail::audit<checking>> audit_ = std::make_shared<detail::audit<checking>>();
};

template <resource R>
checking(R) -> checking<R>;

}  // namespace holdfast::inline HOLDFAST_RELEASE
