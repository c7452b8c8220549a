// What an application may be doing on one stream while its other threads call holdfast.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>

#include "support/support.hpp"

namespace holdfast::test {

enum class hindrance { stalled_stream, persistent_kernel, full_queue };
const char* name_of(hindrance kind);

/// Device words for kernels whose results nobody reads. The first call allocates them for good.
std::uint32_t* spare_words();

/// Lasts until `lift` or its own end. After ten seconds it lifts itself and fails the test.
class obstacle {
 public:
  /// `behind` runs once the stream is stalled, and before its queue fills.
  obstacle(hindrance kind, stream_ref stream, const std::function<void()>& behind = {});
  ~obstacle() { lift(); }
  void lift();

 private:
  void launch_until_lifted(stream_ref stream);
  void await_full_queue() const;

  gate gate_;
  std::atomic<bool> lifted_{false};
  std::atomic<int> launches_{0};
  std::thread launcher_;
};

}  // namespace holdfast::test
