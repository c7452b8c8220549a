#pragma once

#include <memory>
#include <stdexcept>

#include <holdfast/graph/graph_lifetime.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

/// Declares that some graphs never run at the same time, so that they can share device scratch.
/// A block that is allocated in one of them and outlives its capture may be overwritten when
/// another runs. The scratch returns when the last of the graphs is gone. Copies are the same
/// group.
class scratch_group {
 public:
  /// Adds the capture that is under way on `stream`. Call it before the capture allocates.
  void join(stream_ref stream) const {
    const driver::capture capture = driver::capture_of(stream.get());
    if (capture.state != driver::stream_state::capturing) {
      throw std::invalid_argument("holdfast: only a capturing stream can join a scratch group");
    }
    const relaxed_capture_scope relaxed;
    if (!detail::graph_lifetime::of(capture)->join(name_)) {
      throw std::invalid_argument("holdfast: this capture is in another scratch group");
    }
  }

 private:
  std::shared_ptr<const void> name_ = std::make_shared<char>();
};

}  // namespace holdfast::inline HOLDFAST_RELEASE
