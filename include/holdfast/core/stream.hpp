#pragma once

#include <memory>
#include <optional>
#include <utility>

#include <holdfast/core/event.hpp>
#include <holdfast/driver/capture.hpp>

namespace holdfast {

/// An owned non-blocking stream. Work that is queued when it dies still runs.
class stream {
 public:
  explicit stream(std::optional<int> device = {})
      : device_(std::make_unique<driver::device>(device)), context_(device_->primary()) {
    create();
  }

  /// A stream in a context that the caller keeps alive.
  explicit stream(driver::context context) : context_(context) { create(); }

  stream(stream&& other) noexcept { swap(other); }
  stream& operator=(stream other) noexcept {
    swap(other);
    return *this;
  }
  ~stream() {
    if (handle_ != nullptr && context_.alive()) driver::entries.stream_destroy.or_report(handle_);
  }

  CUstream get() const noexcept { return handle_; }
  void wait(const event& earlier) const { earlier.precede(handle_); }

  /// Harmless beside another stream's capture. If this stream is capturing, it throws instead.
  void synchronize() const {
    driver::require_eager(handle_, "synchronize");
    const relaxed_capture_scope relaxed;
    driver::api().stream_synchronize(handle_);
  }

 private:
  void create() {
    const driver::scope active(context_.get());
    driver::api().stream_create(&handle_, CU_STREAM_NON_BLOCKING);
  }

  void swap(stream& other) noexcept {
    std::swap(device_, other.device_);
    std::swap(context_, other.context_);
    std::swap(handle_, other.handle_);
  }

  std::unique_ptr<driver::device> device_;
  driver::context context_;
  CUstream handle_ = nullptr;
};

}  // namespace holdfast
