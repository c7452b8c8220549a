// Error names. These two calls always work, and are neither counted nor failed.
#include "driver.hpp"

namespace holdfast::sim {
namespace {

struct description {
  const char* name = nullptr;
  const char* text = nullptr;
};

description describe(CUresult error) {
#define HOLDFAST_DESCRIBE(code, text) \
  case code:                          \
    return { #code, text }
  switch (error) {
    HOLDFAST_DESCRIBE(CUDA_SUCCESS, "no error");
    HOLDFAST_DESCRIBE(CUDA_ERROR_INVALID_VALUE, "invalid argument");
    HOLDFAST_DESCRIBE(CUDA_ERROR_OUT_OF_MEMORY, "out of memory");
    HOLDFAST_DESCRIBE(CUDA_ERROR_NOT_INITIALIZED, "initialization error");
    HOLDFAST_DESCRIBE(CUDA_ERROR_DEINITIALIZED, "driver shutting down");
    HOLDFAST_DESCRIBE(CUDA_ERROR_NO_DEVICE, "no device");
    HOLDFAST_DESCRIBE(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal");
    HOLDFAST_DESCRIBE(CUDA_ERROR_INVALID_CONTEXT, "invalid device context");
    HOLDFAST_DESCRIBE(CUDA_ERROR_ECC_UNCORRECTABLE, "uncorrectable ECC error");
    HOLDFAST_DESCRIBE(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, "peer access is not supported");
    HOLDFAST_DESCRIBE(CUDA_ERROR_OPERATING_SYSTEM, "system call failed");
    HOLDFAST_DESCRIBE(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle");
    HOLDFAST_DESCRIBE(CUDA_ERROR_ILLEGAL_STATE, "not possible in the present state");
    HOLDFAST_DESCRIBE(CUDA_ERROR_NOT_FOUND, "symbol not found");
    HOLDFAST_DESCRIBE(CUDA_ERROR_NOT_READY, "device not ready");
    HOLDFAST_DESCRIBE(CUDA_ERROR_ILLEGAL_ADDRESS, "illegal memory access");
    HOLDFAST_DESCRIBE(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, "peer access is already enabled");
    HOLDFAST_DESCRIBE(CUDA_ERROR_CONTEXT_IS_DESTROYED, "context is destroyed");
    HOLDFAST_DESCRIBE(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "memory is already registered");
    HOLDFAST_DESCRIBE(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, "memory is not registered");
    HOLDFAST_DESCRIBE(CUDA_ERROR_LAUNCH_FAILED, "launch failure");
    HOLDFAST_DESCRIBE(CUDA_ERROR_NOT_PERMITTED, "operation not permitted");
    HOLDFAST_DESCRIBE(CUDA_ERROR_NOT_SUPPORTED, "operation not supported");
    HOLDFAST_DESCRIBE(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "not permitted during a capture");
    HOLDFAST_DESCRIBE(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the capture was invalidated");
    HOLDFAST_DESCRIBE(CUDA_ERROR_STREAM_CAPTURE_MERGE, "would merge two captures");
    HOLDFAST_DESCRIBE(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began on another stream");
    HOLDFAST_DESCRIBE(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "the capture has unjoined work");
    HOLDFAST_DESCRIBE(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "would depend on uncaptured work");
    HOLDFAST_DESCRIBE(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream would join a capture");
    HOLDFAST_DESCRIBE(CUDA_ERROR_CAPTURED_EVENT, "the event was recorded in a capture");
    HOLDFAST_DESCRIBE(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
                      "the capture began on another thread");
    HOLDFAST_DESCRIBE(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE,
                      "the executable cannot take this update");
    HOLDFAST_DESCRIBE(CUDA_ERROR_UNKNOWN, "unknown error");
    default:
      return {};
  }
#undef HOLDFAST_DESCRIBE
}

CUresult answer(const char** out, const char* text) {
  if (out != nullptr) *out = text;
  return out != nullptr && text != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

extern "C" {

CUresult cuGetErrorName(CUresult error, const char** out) {
  return answer(out, describe(error).name);
}

CUresult cuGetErrorString(CUresult error, const char** out) {
  return answer(out, describe(error).text);
}

}  // extern "C"
}  // namespace holdfast::sim
