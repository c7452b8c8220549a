// Runs the user's `on_out_of_memory` callback.
#pragma once

#include <utility>
#include <vector>

#include <holdfast/core/capturing_thread.hpp>
#include <holdfast/core/options.hpp>
#include <holdfast/platform/scope_guard.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class room_maker {
 public:
  explicit room_maker(out_of_memory_callback callback) : callback_(std::move(callback)) {}

  void dismiss() noexcept { callback_ = nullptr; }

  /// Whether to try again.
  bool makes_room(const out_of_memory& failure) const {
    if (!callback_) return false;
    if (!failure.details().capture) return callback_(failure);
    const std::vector<CUgraphNode> before = last_nodes(failure.details());
    const out_of_memory*& current = capturing_thread::own().makes_room_for;
    const scope_guard restore([&, outer = current] { current = outer; });
    current = &failure;
    const bool wants_retry = callback_(failure);
    if (last_nodes(failure.details()) == before) return wants_retry;
    // holdfast's own calls refuse this. Another library's cannot be stopped, but can be once only.
    throw error(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                "on_out_of_memory queued work on a stream that is capturing, and that work has not "
                "run. Look at `details().capture` before spilling");
  }

 private:
  static std::vector<CUgraphNode> last_nodes(const shortage& details) {
    const driver::capture now = driver::capture_of(details.stream->get());
    return {now.frontier, now.frontier + now.width};
  }

  out_of_memory_callback callback_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
