// A stream that a container keeps for later calls.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <cstddef>
#include <type_traits>

#include <holdfast/container/any_resource.hpp>
#include <holdfast/driver/device.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// The parameter for a stream that is kept. It refuses a temporary that owns its stream.
struct lasting_stream : stream_ref {
  using stream_ref::stream_ref;
  lasting_stream(stream_ref stream) noexcept : stream_ref(stream) {}

  template <has_stream Owner>
    requires(!std::is_copy_constructible_v<Owner>)
  lasting_stream(const Owner&& dies_before_the_container) = delete;

 private:
  using stream_ref::get;  // or a `stream_ref` would be made from the handle, and lose the id
};

/// A default stream's handle means another stream in every context, so this remembers the context:
/// the current one, or with none the resource's. For a per-thread stream it remembers the thread.
class kept_stream {
 public:
  kept_stream() noexcept = default;

  template <class R>
  kept_stream(stream_ref stream, const R& source) : stream_(stream) {
    if (stream.get() == CU_STREAM_PER_THREAD) {
      thread_ = this_thread();
    } else if (stream.get() != CU_STREAM_LEGACY) {
      return;
    }
    context_ = driver::current_context();
    if (context_ != nullptr) return;
    if_offered([&] { context_ = driver::device(source.device()).primary().get(); });
  }

  /// No handle names another thread's stream, but the legacy stream is ordered with it both ways.
  stream_ref ref() const noexcept {
    return thread_ == 0 || thread_ == this_thread() ? stream_ : stream_ref(CU_STREAM_LEGACY);
  }
  CUstream get() const noexcept { return ref().get(); }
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

  /// The same for a step that frees memory of `source`.
  template <class R, class Step>
  void free_with(const R& source, const Step& step) const noexcept {
    if (source.alive()) driver::guarded([&] { with(step); });  // a reset takes the stream too
  }

  template <class R>
  void* allocate(R& source, std::size_t bytes, std::size_t alignment) const {
    return with([&] { return source.allocate(ref(), bytes, alignment); });
  }

  template <class R>
  void deallocate(R& source, void* block, std::size_t bytes, std::size_t alignment) const noexcept {
    free_with(source, [&] { source.deallocate(ref(), block, bytes, alignment); });
  }

 private:
  // A new thread often gets the `std::thread::id` of one whose stream is still at work.
  static long this_thread() noexcept {
    static thread_local const long id = syscall(SYS_gettid);
    return id;
  }

  stream_ref stream_ = CU_STREAM_LEGACY;
  CUcontext context_ = nullptr;
  long thread_ = 0;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
