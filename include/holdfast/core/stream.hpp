#pragma once

#include <atomic>
#include <optional>
#include <utility>

#include <holdfast/core/event.hpp>
#include <holdfast/driver/capture.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

namespace detail {
/// Lets resources fence what a stream has freed, while its handle can still be used.
inline constinit std::atomic<void (*)(stream_ref) noexcept> before_stream_ends{nullptr};
}  // namespace detail

/// As in CUDA: a lower number goes first, and one outside the device's range counts as the nearest.
struct priority {
  int value = 0;
};

/// An owned non-blocking stream. Work that is queued when it dies still runs.
class stream {
 public:
  HOLDFAST_SLOW explicit stream(std::optional<int> device = {}, priority rank = {});
  explicit stream(priority rank) : stream(std::nullopt, rank) {}
  /// A stream in a context that the caller keeps alive.
  explicit stream(const driver::context& context, priority rank = {})
      : handle_(context, rank.value) {}

  stream(stream&&) noexcept = default;
  stream& operator=(stream&& other) noexcept {
    stream taken(std::move(other));
    std::swap(handle_, taken.handle_);
    std::swap(id_, taken.id_);
    return *this;
  }

  HOLDFAST_SLOW ~stream();

  CUstream get() const noexcept { return handle_.get(); }
  void wait(const event& earlier) const { earlier.precede(get()); }

  /// Harmless beside another stream's capture. If this stream is capturing, it throws instead.
  HOLDFAST_SLOW void synchronize() const;

 private:
  friend class stream_ref;

  driver::owned<CUstream, &driver::table::stream_create, CU_STREAM_NON_BLOCKING,
                &driver::table::stream_destroy>
      handle_;
  driver::stream_id id_ = driver::id_of_eager(get());
};

#ifdef HOLDFAST_DEFINES_SLOW_PATHS

HOLDFAST_SLOW stream::stream(std::optional<int> device, priority rank)
    : handle_(device, rank.value) {}

HOLDFAST_SLOW stream::~stream() {
  const auto tell = detail::before_stream_ends.load();
  if (tell != nullptr && get() != nullptr && handle_.alive()) tell(*this);
}

HOLDFAST_SLOW void stream::synchronize() const {
  driver::require_eager(get(), "synchronize");
  const relaxed_capture_scope relaxed;
  driver::api().stream_synchronize(get());
}

#endif

}  // namespace holdfast::inline HOLDFAST_RELEASE
