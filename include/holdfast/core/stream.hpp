#pragma once

#include <optional>

#include <holdfast/core/event.hpp>
#include <holdfast/driver/capture.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

/// An owned non-blocking stream. Work that is queued when it dies still runs.
class stream {
 public:
  explicit stream(std::optional<int> device = {}) : handle_(device) {}
  /// A stream in a context that the caller keeps alive.
  explicit stream(const driver::context& context) : handle_(context) {}

  CUstream get() const noexcept { return handle_.get(); }
  void wait(const event& earlier) const { earlier.precede(get()); }

  /// Harmless beside another stream's capture. If this stream is capturing, it throws instead.
  void synchronize() const {
    driver::require_eager(get(), "synchronize");
    const relaxed_capture_scope relaxed;
    driver::api().stream_synchronize(get());
  }

 private:
  driver::owned<CUstream, &driver::table::stream_create, CU_STREAM_NON_BLOCKING,
                &driver::table::stream_destroy>
      handle_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE
