// A stream that a container keeps for later calls.
#pragma once

#include <cstddef>

#include <holdfast/core/stream_ref.hpp>
#include <holdfast/driver/device.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// A default stream's handle means another stream in every context, so this remembers the context:
/// the current one, or with none the resource's.
class kept_stream {
 public:
  template <class R>
  kept_stream(stream_ref stream, const R& source) : stream_(stream) {
    if (stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) return;
    context_ = driver::current_context();
    if (context_ == nullptr) context_ = context_of(source);
  }

  CUstream get() const noexcept { return stream_.get(); }
  bool operator==(const kept_stream&) const = default;

  /// Runs `step` where the handle means this stream.
  template <class Step>
  auto with(const Step& step) const {
    if (context_ == nullptr || context_ == driver::current_context()) [[likely]] {
      return step();
    }
    const driver::scope active(context_);
    return step();
  }

  template <class R>
  void* allocate(R& source, std::size_t bytes, std::size_t alignment) const {
    return with([&] { return source.allocate(stream_, bytes, alignment); });
  }

  template <class R>
  void deallocate(R& source, void* block, std::size_t bytes, std::size_t alignment) const noexcept {
    if (!source.alive()) return;  // a reset takes the stream too
    driver::guarded([&] { with([&] { source.deallocate(stream_, block, bytes, alignment); }); });
  }

 private:
  // Null for a resource that does not know its device.
  template <class R>
  static CUcontext context_of(const R& source) {
    try {
      return driver::device(source.device()).primary().get();
    } catch (const error& failure) {
      if (failure.code() != CUDA_ERROR_NOT_SUPPORTED) throw;
      return nullptr;
    }
  }

  stream_ref stream_;
  CUcontext context_ = nullptr;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
