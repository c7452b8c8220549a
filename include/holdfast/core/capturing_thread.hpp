// What a thread has to do with captures, which the driver does not tell.
#pragma once

#include <holdfast/core/out_of_memory.hpp>
#include <holdfast/driver/capture.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

struct capturing_thread {
  /// The latest capture that this thread began, or allocated or queued a buffer's work in.
  std::optional<cuuint64_t> works_in;
  /// The failure for which this thread is running an `on_out_of_memory` callback.
  const out_of_memory* makes_room_for = nullptr;

  [[gnu::visibility("default")]] static capturing_thread& own() noexcept {
    static constinit thread_local capturing_thread only;
    return only;
  }

  /// Call before adding to a capture. A callback that spills expects its copies to run, and would
  /// drop the only copy of the data once they were merely captured. So it gets the failure instead.
  static void add_to(const driver::capture& capture) {
    capturing_thread& self = own();
    if (self.makes_room_for != nullptr && self.makes_room_for->details().capture == capture.id) {
      throw out_of_memory(*self.makes_room_for);
    }
    self.works_in = capture.id;
  }
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
