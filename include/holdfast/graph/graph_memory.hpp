#pragma once

#include <memory>
#include <stdexcept>
#include <utility>

#include <holdfast/core/capturing_thread.hpp>
#include <holdfast/graph/graph_lifetime.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

/// Owns the memory of a capture that you begin yourself. The graph then needs no CUDA user object,
/// and replays like one with preallocated buffers. As with those, keep the owner until the last
/// launch has been made.
class graph_memory {
 public:
  graph_memory() = default;

  /// Call it before the capture's first allocation, with the stream on which the capture began.
  [[nodiscard]] explicit graph_memory(stream_ref capturing) {
    const driver::capture capture = driver::capture_of(capturing.get());
    if (capture.state != driver::stream_state::capturing) {
      throw std::invalid_argument("holdfast: graph_memory needs a stream that is capturing");
    }
    context_ = driver::context::of(capturing.get());
    lifetime_ = detail::graph_lifetime::owned_by_caller(capture);
    lifetime_->set_origin(capturing);
    detail::capturing_thread::own().works_in = capture.id;
  }

  graph_memory(graph_memory&&) noexcept = default;
  graph_memory& operator=(graph_memory other) noexcept {
    std::swap(lifetime_, other.lifetime_);
    std::swap(context_, other.context_);
    return *this;
  }

  /// Launches may still be running, on any stream, so the memory returns only with the resource's
  /// next wait for the device. `release` avoids that.
  ~graph_memory() {
    if (lifetime_ && !driver::forked()) lifetime_->outlast({.unfenced_in = context_});
  }

  /// Every launch is ordered before this point of the stream, and the memory returns from there.
  /// It does not wait. If it throws, nothing has changed.
  void release(stream_ref stream) {
    if (!lifetime_) return;
    const auto active = driver::scope::current_or(context_.get());
    driver::require_eager(stream.get(), "releasing a graph's memory");
    lifetime_->fence_earlier_work(stream);
    lifetime_->outlast({.last = detail::fence_on(stream)});
    lifetime_.reset();
  }

  explicit operator bool() const noexcept { return lifetime_ != nullptr; }

 private:
  std::shared_ptr<detail::graph_lifetime> lifetime_;
  driver::context context_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE
