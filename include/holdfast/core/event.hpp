#pragma once

#include <memory>
#include <optional>
#include <utility>

#include <holdfast/core/stream_ref.hpp>
#include <holdfast/driver/device.hpp>

namespace holdfast {

/// An owned event without timing. Querying or waiting for it does not harm a capture elsewhere.
class event {
 public:
  explicit event(std::optional<int> device = {})
      : device_(std::make_unique<driver::device>(device)), context_(device_->primary()) {
    create();
  }

  /// An event for the streams of a context that the caller keeps alive.
  explicit event(driver::context context) : context_(context) { create(); }

  event(event&& other) noexcept { swap(other); }
  event& operator=(event other) noexcept {
    swap(other);
    return *this;
  }
  ~event() {
    if (handle_ != nullptr && context_.alive()) driver::entries.event_destroy.or_report(handle_);
  }

  CUevent get() const noexcept { return handle_; }
  void record(stream_ref stream) { driver::api().event_record(handle_, stream.get()); }

  /// Makes the stream's later work wait for the recorded work. The host does not wait.
  void precede(stream_ref stream) const {
    if (context_.alive()) driver::api().stream_wait(stream.get(), handle_, 0);
  }

  bool ready() const {
    const relaxed_capture_scope relaxed;
    return !context_.alive() || driver::api().event_query.unless(CUDA_ERROR_NOT_READY, handle_);
  }

  void synchronize() const {
    const relaxed_capture_scope relaxed;
    if (context_.alive()) driver::api().event_synchronize(handle_);
  }

 private:
  void create() {
    const driver::scope active(context_.get());
    driver::api().event_create(&handle_, CU_EVENT_DISABLE_TIMING);
  }

  void swap(event& other) noexcept {
    std::swap(device_, other.device_);
    std::swap(context_, other.context_);
    std::swap(handle_, other.handle_);
  }

  std::unique_ptr<driver::device> device_;
  driver::context context_;
  CUevent handle_ = nullptr;
};

namespace detail {

/// A point in a stream's work that several blocks may wait for. It outlives the stream.
using fence = std::shared_ptr<event>;

inline fence fence_on(stream_ref eager_stream) {
  auto made = std::make_shared<event>(driver::context::of(eager_stream.get()));
  made->record(eager_stream);
  return made;
}

}  // namespace detail
}  // namespace holdfast
