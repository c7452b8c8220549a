#pragma once

#include <optional>

#include <holdfast/core/stream_ref.hpp>
#include <holdfast/driver/owned.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

/// An owned event without timing. Querying or waiting for it does not harm a capture elsewhere.
class event {
 public:
  explicit event(std::optional<int> device = {}) : handle_(device) {}
  /// An event for the streams of a context that the caller keeps alive.
  explicit event(const driver::context& context) : handle_(context) {}

  CUevent get() const noexcept { return handle_.get(); }
  const driver::context& context() const noexcept { return handle_.within(); }
  void record(stream_ref stream) { driver::api().event_record(get(), stream.get()); }

  /// Makes the stream's later work wait for the recorded work. The host does not wait.
  void precede(stream_ref stream) const {
    if (handle_.alive()) driver::api().stream_wait(stream.get(), get(), 0);
  }

  bool ready() const {
    const relaxed_capture_scope relaxed;
    return !handle_.alive() || driver::api().event_query.unless(CUDA_ERROR_NOT_READY, get());
  }

  void synchronize() const {
    const relaxed_capture_scope relaxed;
    if (handle_.alive()) driver::api().event_synchronize(get());
  }

 private:
  driver::owned<CUevent, &driver::table::event_create, CU_EVENT_DISABLE_TIMING,
                &driver::table::event_destroy>
      handle_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE
