// Asking a stream about its capture without harming it.
#pragma once

#include <cstddef>
#include <cstdint>

#include <holdfast/driver/api.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::driver {

enum class stream_state {
  eager,        // work runs as it is queued
  capturing,    // work becomes graph nodes
  invalidated,  // the capture has failed and has not been ended yet
  blocked,      // the legacy stream, while a blocking stream captures: any use harms that capture
};

struct capture {
  stream_state state = stream_state::eager;
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  // The nodes that the stream's next node will depend on; valid until the next call on the stream.
  const CUgraphNode* frontier = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  std::size_t width = 0;
};

inline capture capture_of(CUstream stream) {
  capture found;
  CUstreamCaptureStatus status{};
  if (!api().capture_info.unless(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, stream, &status, &found.id,
                                 &found.graph, &found.frontier, &found.edges, &found.width)) {
    found.state = stream_state::blocked;
  } else if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) {
    found.state = stream_state::capturing;
  } else if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) {
    found.state = stream_state::invalidated;
  }
  return found;
}

/// Fills in `found` if the stream is capturing. False also when the driver refuses.
inline bool is_capturing(const table& cuda, CUstream stream, capture& found) noexcept {
  CUstreamCaptureStatus status{};
  found.state = stream_state::capturing;
  return cuda.capture_info.raw(stream, &status, &found.id, &found.graph, &found.frontier,
                               &found.edges, &found.width) == CUDA_SUCCESS &&
         status == CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

/// The hot paths' test. False also when the driver refuses; `capture_of` then says why.
inline bool is_eager(const table& cuda, CUstream stream) noexcept {
  CUstreamCaptureStatus status;
  return cuda.stream_is_capturing.raw(stream, &status) == CUDA_SUCCESS &&
         status == CU_STREAM_CAPTURE_STATUS_NONE;
}

/// Unlike its handle, a stream's id is never used again.
using stream_id = unsigned long long;

inline stream_id id_of_eager(CUstream stream) {
  stream_id id = 0;
  api().stream_id(stream, &id);
  return id;
}

/// For calls that cannot be captured: refuses before the driver would invalidate the capture.
HOLDFAST_SLOW void require_eager(CUstream stream, const char* operation);

#ifdef HOLDFAST_DEFINES_SLOW_PATHS

HOLDFAST_SLOW void require_eager(CUstream stream, const char* operation) {
  if (capture_of(stream).state == stream_state::eager) return;
  throw error(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
              std::string(operation) + " is not possible on a stream that is part of a capture");
}

#endif

}  // namespace holdfast::inline HOLDFAST_RELEASE::driver
