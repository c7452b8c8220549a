// The CUDA runtime functions that libc10_cuda and the backend call, on the simulated driver. The
// real runtime needs private parts of the driver, so any function that is not here fails.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <mutex>
#include <utility>

namespace {

thread_local cudaError_t last_error = cudaSuccess;

// The two libraries give their errors the same numbers.
cudaError_t noted(CUresult code) {
  const auto error = static_cast<cudaError_t>(code);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

CUcontext primary_context(int device) {
  static std::mutex mutex;
  static std::array<CUcontext, 8> contexts{};
  const std::lock_guard lock(mutex);
  CUcontext& context = contexts.at(static_cast<std::size_t>(device));
  if (context == nullptr && cuInit(0) == CUDA_SUCCESS) cuDevicePrimaryCtxRetain(&context, device);
  return context;
}

int current_device() {
  CUdevice device = 0;
  return cuCtxGetDevice(&device) == CUDA_SUCCESS ? device : 0;
}

/// As in the runtime, a thread with no context gets device 0's.
template <class Function, class... Arguments>
cudaError_t in_context(Function function, Arguments... arguments) {
  cuCtxSetCurrent(primary_context(current_device()));
  return noted(function(arguments...));
}

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

/// False for mapped pages to which the current device has no access.
bool is_reachable(const void* pointer) {
  CUmemLocation here{};
  here.type = CU_MEM_LOCATION_TYPE_DEVICE;
  here.id = current_device();
  unsigned long long access = 0;
  return cuMemGetAccess(&access, &here, address_of(pointer)) != CUDA_SUCCESS || access != 0;
}

}  // namespace

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaDriverGetVersion(int* version) { return noted(cuDriverGetVersion(version)); }

cudaError_t cudaGetDeviceCount(int* count) {
  cuInit(0);
  return noted(cuDeviceGetCount(count));
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return noted(cuCtxSetCurrent(primary_context(device))); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  return noted(cuDeviceTotalMem(&properties->totalGlobalMem, device));
}

cudaError_t cudaDeviceSynchronize() { return in_context(cuCtxSynchronize); }

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return in_context(cuCtxEnablePeerAccess, primary_context(peer), flags);
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return in_context(cuMemGetInfo, free, total);
}

cudaError_t cudaMalloc(void** block, std::size_t bytes) {
  return in_context(cuMemAlloc, reinterpret_cast<CUdeviceptr*>(block), bytes);
}

cudaError_t cudaFree(void* block) { return in_context(cuMemFree, address_of(block)); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (!is_reachable(to) || !is_reachable(from)) return noted(CUDA_ERROR_INVALID_VALUE);
  return in_context(cuMemcpyAsync, address_of(to), address_of(from), bytes, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, std::size_t bytes,
                                cudaStream_t stream) {
  return in_context(cuMemcpyAsync, address_of(to), address_of(from), bytes, stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return in_context(cuStreamCreate, stream, flags);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return in_context(cuStreamIsCapturing, stream, reinterpret_cast<CUstreamCaptureStatus*>(status));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** last, const cudaGraphEdgeData** edges,
                                     std::size_t* count) {
  return in_context(cuStreamGetCaptureInfo, stream,
                    reinterpret_cast<CUstreamCaptureStatus*>(status),
                    reinterpret_cast<cuuint64_t*>(id), graph, last,
                    reinterpret_cast<const CUgraphEdgeData**>(edges), count);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return noted(cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(mode)));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return in_context(cuEventCreate, event, flags);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return in_context(cuEventRecord, event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return noted(cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return noted(cuEventSynchronize(event)); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return noted(cuEventDestroy(event)); }
