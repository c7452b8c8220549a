#pragma once

#include <memory>
#include <optional>
#include <utility>

#include <holdfast/driver/device.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::driver {

/// A handle that dies with its context: made by `Create` with `Flags` and `more`, and ended by
/// `Destroy`.
template <class Handle, auto Create, unsigned Flags, auto Destroy>
class owned {
 public:
  /// In the device's primary context, which it keeps alive.
  explicit owned(std::optional<int> ordinal, auto... more)
      : device_(std::make_unique<device>(ordinal)), context_(device_->primary()) {
    create(more...);
  }

  /// In a context that the caller keeps alive.
  explicit owned(const driver::context& within, auto... more) : context_(within) {
    create(more...);
  }

  owned(owned&& other) noexcept { swap(other); }
  owned& operator=(owned other) noexcept {
    swap(other);
    return *this;
  }
  ~owned() {
    if (handle_ != nullptr && context_.alive()) (context_.cuda().*Destroy).or_report(handle_);
  }

  Handle get() const noexcept { return handle_; }
  const driver::context& within() const noexcept { return context_; }
  bool alive() const noexcept { return context_.alive(); }

 private:
  void create(auto... more) {
    const scope active(context_.get());
    (api().*Create)(&handle_, Flags, more...);
  }

  void swap(owned& other) noexcept {
    std::swap(device_, other.device_);
    std::swap(context_, other.context_);
    std::swap(handle_, other.handle_);
  }

  std::unique_ptr<device> device_;
  driver::context context_;
  Handle handle_ = nullptr;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::driver
