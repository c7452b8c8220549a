// The table of driver entry points. Every CUDA call that holdfast makes goes through it.
#pragma once

#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>

#include <cstddef>
#include <exception>
#include <string>

#include <holdfast/driver/error.hpp>

// Symbols and signatures are spelled out, because cuda.h maps its names to different symbols
// depending on its version and on CUDA_API_PER_THREAD_DEFAULT_STREAM.
// clang-format off
#define HOLDFAST_DRIVER_ENTRIES(X) \
  X(stream_is_capturing, "cuStreamIsCapturing", CUstream, CUstreamCaptureStatus*) \
  X(stream_id, "cuStreamGetId", CUstream, unsigned long long*) \
  X(exchange_capture_mode, "cuThreadExchangeStreamCaptureMode", CUstreamCaptureMode*) \
  X(init, "cuInit", unsigned) \
  X(driver_version, "cuDriverGetVersion", int*) \
  X(error_name, "cuGetErrorName", CUresult, const char**) \
  X(error_string, "cuGetErrorString", CUresult, const char**) \
  X(device_count, "cuDeviceGetCount", int*) \
  X(device_name, "cuDeviceGetName", char*, int, CUdevice) \
  X(device_attribute, "cuDeviceGetAttribute", int*, CUdevice_attribute, CUdevice) \
  X(device_memory, "cuDeviceTotalMem_v2", std::size_t*, CUdevice) \
  X(device_can_access_peer, "cuDeviceCanAccessPeer", int*, CUdevice, CUdevice) \
  X(primary_retain, "cuDevicePrimaryCtxRetain", CUcontext*, CUdevice) \
  X(primary_release, "cuDevicePrimaryCtxRelease_v2", CUdevice) \
  X(context_current, "cuCtxGetCurrent", CUcontext*) \
  X(context_push, "cuCtxPushCurrent_v2", CUcontext) \
  X(context_pop, "cuCtxPopCurrent_v2", CUcontext*) \
  X(context_device, "cuCtxGetDevice", CUdevice*) \
  X(context_id, "cuCtxGetId", CUcontext, unsigned long long*) \
  X(context_enable_peer, "cuCtxEnablePeerAccess", CUcontext, unsigned) \
  X(stream_create, "cuStreamCreateWithPriority", CUstream*, unsigned, int) \
  X(stream_destroy, "cuStreamDestroy_v2", CUstream) \
  X(stream_context, "cuStreamGetCtx_v2", CUstream, CUcontext*, CUgreenCtx*) \
  X(stream_synchronize, "cuStreamSynchronize", CUstream) \
  X(stream_wait, "cuStreamWaitEvent", CUstream, CUevent, unsigned) \
  X(capture_begin, "cuStreamBeginCapture_v2", CUstream, CUstreamCaptureMode) \
  X(capture_end, "cuStreamEndCapture", CUstream, CUgraph*) \
  X(capture_info, "cuStreamGetCaptureInfo_v3", CUstream, CUstreamCaptureStatus*, cuuint64_t*, \
    CUgraph*, const CUgraphNode**, const CUgraphEdgeData**, std::size_t*) \
  X(event_create, "cuEventCreate", CUevent*, unsigned) \
  X(event_destroy, "cuEventDestroy_v2", CUevent) \
  X(event_record, "cuEventRecord", CUevent, CUstream) \
  X(event_query, "cuEventQuery", CUevent) \
  X(event_synchronize, "cuEventSynchronize", CUevent) \
  X(memory_info, "cuMemGetInfo_v2", std::size_t*, std::size_t*) \
  X(memory_allocate, "cuMemAlloc_v2", CUdeviceptr*, std::size_t) \
  X(memory_free, "cuMemFree_v2", CUdeviceptr) \
  X(memory_copy, "cuMemcpyAsync", CUdeviceptr, CUdeviceptr, std::size_t, CUstream) \
  X(fill_8, "cuMemsetD8Async", CUdeviceptr, unsigned char, std::size_t, CUstream) \
  X(fill_16, "cuMemsetD16Async", CUdeviceptr, unsigned short, std::size_t, CUstream) \
  X(fill_32, "cuMemsetD32Async", CUdeviceptr, unsigned, std::size_t, CUstream) \
  X(fill_rows_8, "cuMemsetD2D8Async", CUdeviceptr, std::size_t, unsigned char, std::size_t, \
    std::size_t, CUstream) \
  X(fill_rows_32, "cuMemsetD2D32Async", CUdeviceptr, std::size_t, unsigned, std::size_t, \
    std::size_t, CUstream) \
  X(allocation_range, "cuMemGetAddressRange_v2", CUdeviceptr*, std::size_t*, CUdeviceptr) \
  X(ipc_handle, "cuIpcGetMemHandle", CUipcMemHandle*, CUdeviceptr) \
  X(pointer_attribute, "cuPointerGetAttribute", void*, CUpointer_attribute, CUdeviceptr) \
  X(managed_allocate, "cuMemAllocManaged", CUdeviceptr*, std::size_t, unsigned) \
  X(managed_advise, "cuMemAdvise_v2", CUdeviceptr, std::size_t, CUmem_advise, CUmemLocation) \
  X(managed_prefetch, "cuMemPrefetchAsync_v2", CUdeviceptr, std::size_t, CUmemLocation, unsigned, \
    CUstream) \
  X(host_allocate, "cuMemHostAlloc", void**, std::size_t, unsigned) \
  X(host_free, "cuMemFreeHost", void*) \
  X(host_register, "cuMemHostRegister_v2", void*, std::size_t, unsigned) \
  X(host_unregister, "cuMemHostUnregister", void*) \
  X(page_size, "cuMemGetAllocationGranularity", std::size_t*, const CUmemAllocationProp*, \
    CUmemAllocationGranularity_flags) \
  X(page_create, "cuMemCreate", CUmemGenericAllocationHandle*, std::size_t, \
    const CUmemAllocationProp*, unsigned long long) \
  X(page_release, "cuMemRelease", CUmemGenericAllocationHandle) \
  X(page_retain, "cuMemRetainAllocationHandle", CUmemGenericAllocationHandle*, void*) \
  X(page_export, "cuMemExportToShareableHandle", void*, CUmemGenericAllocationHandle, \
    CUmemAllocationHandleType, unsigned long long) \
  X(page_import, "cuMemImportFromShareableHandle", CUmemGenericAllocationHandle*, void*, \
    CUmemAllocationHandleType) \
  X(page_map, "cuMemMap", CUdeviceptr, std::size_t, std::size_t, CUmemGenericAllocationHandle, \
    unsigned long long) \
  X(page_unmap, "cuMemUnmap", CUdeviceptr, std::size_t) \
  X(page_set_access, "cuMemSetAccess", CUdeviceptr, std::size_t, const CUmemAccessDesc*, \
    std::size_t) \
  X(address_reserve, "cuMemAddressReserve", CUdeviceptr*, std::size_t, std::size_t, CUdeviceptr, \
    unsigned long long) \
  X(address_free, "cuMemAddressFree", CUdeviceptr, std::size_t) \
  X(pool_create, "cuMemPoolCreate", CUmemoryPool*, const CUmemPoolProps*) \
  X(pool_destroy, "cuMemPoolDestroy", CUmemoryPool) \
  X(pool_allocate, "cuMemAllocFromPoolAsync", CUdeviceptr*, std::size_t, CUmemoryPool, CUstream) \
  X(pool_free, "cuMemFreeAsync", CUdeviceptr, CUstream) \
  X(pool_trim, "cuMemPoolTrimTo", CUmemoryPool, std::size_t) \
  X(pool_attribute, "cuMemPoolGetAttribute", CUmemoryPool, CUmemPool_attribute, void*) \
  X(pool_set_attribute, "cuMemPoolSetAttribute", CUmemoryPool, CUmemPool_attribute, void*) \
  X(pool_access, "cuMemPoolGetAccess", CUmemAccess_flags*, CUmemoryPool, CUmemLocation*) \
  X(pool_set_access, "cuMemPoolSetAccess", CUmemoryPool, const CUmemAccessDesc*, std::size_t) \
  X(pool_export, "cuMemPoolExportToShareableHandle", void*, CUmemoryPool, \
    CUmemAllocationHandleType, unsigned long long) \
  X(pool_import, "cuMemPoolImportFromShareableHandle", CUmemoryPool*, void*, \
    CUmemAllocationHandleType, unsigned long long) \
  X(pool_export_block, "cuMemPoolExportPointer", CUmemPoolPtrExportData*, CUdeviceptr) \
  X(pool_import_block, "cuMemPoolImportPointer", CUdeviceptr*, CUmemoryPool, \
    CUmemPoolPtrExportData*) \
  X(device_default_pool, "cuDeviceGetDefaultMemPool", CUmemoryPool*, CUdevice) \
  X(device_current_pool, "cuDeviceGetMemPool", CUmemoryPool*, CUdevice) \
  X(default_pool, "cuMemGetDefaultMemPool", CUmemoryPool*, CUmemLocation*, CUmemAllocationType) \
  X(current_pool, "cuMemGetMemPool", CUmemoryPool*, CUmemLocation*, CUmemAllocationType) \
  X(graph_memory_trim, "cuDeviceGraphMemTrim", CUdevice) \
  X(graph_destroy, "cuGraphDestroy", CUgraph) \
  X(graph_nodes, "cuGraphGetNodes", CUgraph, CUgraphNode*, std::size_t*) \
  X(graph_instantiate, "cuGraphInstantiateWithFlags", CUgraphExec*, CUgraph, unsigned long long) \
  X(graph_retain_object, "cuGraphRetainUserObject", CUgraph, CUuserObject, unsigned, unsigned) \
  X(graph_release_object, "cuGraphReleaseUserObject", CUgraph, CUuserObject, unsigned) \
  X(object_create, "cuUserObjectCreate", CUuserObject*, void*, CUhostFn, unsigned, unsigned) \
  X(object_retain, "cuUserObjectRetain", CUuserObject, unsigned) \
  X(object_release, "cuUserObjectRelease", CUuserObject, unsigned) \
  X(node_type, "cuGraphNodeGetType", CUgraphNode, CUgraphNodeType*) \
  X(node_parents, "cuGraphNodeGetDependencies_v2", CUgraphNode, CUgraphNode*, CUgraphEdgeData*, \
    std::size_t*) \
  X(copy_node_read, "cuGraphMemcpyNodeGetParams", CUgraphNode, CUDA_MEMCPY3D*) \
  X(copy_node_write, "cuGraphMemcpyNodeSetParams", CUgraphNode, const CUDA_MEMCPY3D*) \
  X(kernel_node_read, "cuGraphKernelNodeGetParams_v2", CUgraphNode, CUDA_KERNEL_NODE_PARAMS*) \
  X(kernel_node_write, "cuGraphKernelNodeSetParams_v2", CUgraphNode, \
    const CUDA_KERNEL_NODE_PARAMS*) \
  X(function_parameter, "cuFuncGetParamInfo", CUfunction, std::size_t, std::size_t*, std::size_t*) \
  X(kernel_parameter, "cuKernelGetParamInfo", CUkernel, std::size_t, std::size_t*, std::size_t*) \
  X(executable_write_kernel, "cuGraphExecKernelNodeSetParams_v2", CUgraphExec, CUgraphNode, \
    const CUDA_KERNEL_NODE_PARAMS*) \
  X(executable_launch, "cuGraphLaunch", CUgraphExec, CUstream) \
  X(executable_upload, "cuGraphUpload", CUgraphExec, CUstream) \
  X(executable_update, "cuGraphExecUpdate_v2", CUgraphExec, CUgraph, CUgraphExecUpdateResultInfo*) \
  X(executable_write_copy, "cuGraphExecMemcpyNodeSetParams", CUgraphExec, CUgraphNode, \
    const CUDA_MEMCPY3D*, CUcontext) \
  X(executable_destroy, "cuGraphExecDestroy", CUgraphExec)
// clang-format on

namespace holdfast::inline HOLDFAST_RELEASE::driver {

[[noreturn, gnu::cold]] HOLDFAST_SLOW void fail(const char* operation, CUresult code,
                                                int device = -1);
HOLDFAST_SLOW void report(const char* operation, CUresult code) noexcept;

/// One driver function. Calling it throws `error` on failure.
template <class... Args>
struct entry {
  template <CUresult Code>
  static CUresult refuse(Args...) {
    return Code;
  }

  CUresult (*raw)(Args...) = refuse<CUDA_ERROR_NOT_FOUND>;
  const char* name = "";

  [[gnu::noinline]] void bind(void* library, const char* symbol) noexcept {
    name = symbol;
    if (void* address = dlsym(library, symbol)) raw = reinterpret_cast<decltype(raw)>(address);
  }

  void operator()(Args... args) const {
    if (const CUresult code = raw(args...)) [[unlikely]] {
      fail(name, code);
    }
  }

  /// False if the call answers `expected`; any other failure throws.
  bool unless(CUresult expected, Args... args) const {
    const CUresult code = raw(args...);
    if (code != CUDA_SUCCESS && code != expected) fail(name, code);
    return code == CUDA_SUCCESS;
  }

  /// For clean-up: a failure goes to the diagnostic handler.
  void or_report(Args... args) const noexcept {
    if (const CUresult code = raw(args...)) report(name, code);
  }
};

struct table {
#define HOLDFAST_DECLARE(member, symbol, ...) entry<__VA_ARGS__> member;
  HOLDFAST_DRIVER_ENTRIES(HOLDFAST_DECLARE)
#undef HOLDFAST_DECLARE
  void* library = nullptr;
  bool forked = false;
};

// Filled once, by `load`. Each shared object may have a copy of its own, so use it directly only
// after a call of `api()` in the same function or object.
inline constinit table entries;

[[gnu::cold]] HOLDFAST_SLOW bool load();

/// Loads and initialises the driver at first use. After a failure the next call tries again.
inline const table& api() {
  [[maybe_unused]] static const bool loaded = load();
  return entries;
}

/// True in the child of a process that had loaded the driver. Locks may be held for good there.
inline bool forked() noexcept { return entries.forked; }

HOLDFAST_SLOW void refuse_if_forked();

/// Runs `step` where nothing may throw, and says whether it succeeded. Failures reach the
/// diagnostic handler, except those that only say that the driver or the context is gone.
template <class Step>
bool guarded(const Step& step) noexcept {
  if (forked()) return false;
  try {
    step();
    return true;
  } catch (const error& failure) {
    const bool gone = failure.code() == CUDA_ERROR_DEINITIALIZED ||
                      failure.code() == CUDA_ERROR_CONTEXT_IS_DESTROYED;
    if (!gone) diagnose(severity::error, failure.what());
  } catch (const std::exception& failure) {
    diagnose(severity::error, failure.what());
  }
  return false;
}

#ifdef HOLDFAST_DEFINES_SLOW_PATHS

// The driver does not survive fork(). Swapping the entries costs the hot path no check.
inline void disarm_in_child() noexcept {
  entries.forked = true;
#define HOLDFAST_DISARM(member, ...) \
  entries.member.raw = decltype(entries.member)::refuse<CUDA_ERROR_NOT_INITIALIZED>;
  HOLDFAST_DRIVER_ENTRIES(HOLDFAST_DISARM)
#undef HOLDFAST_DISARM
}

HOLDFAST_SLOW bool load() {
  entries.library = dlopen("libcuda.so.1", RTLD_NOW);
  if (entries.library == nullptr) {
    throw error(CUDA_ERROR_SHARED_OBJECT_INIT_FAILED,
                std::string("cannot load the CUDA driver (") + dlerror() +
                    "). Install the NVIDIA driver, give the container a GPU, or add the folder "
                    "that holds libcuda.so.1 to LD_LIBRARY_PATH");
  }
#define HOLDFAST_BIND(member, symbol, ...) entries.member.bind(entries.library, symbol);
  HOLDFAST_DRIVER_ENTRIES(HOLDFAST_BIND)
#undef HOLDFAST_BIND
  entries.init(0);
  int version = 0;
  entries.driver_version(&version);
  if (version < 12060) {
    throw error(CUDA_ERROR_NOT_SUPPORTED, "the driver supports CUDA version " +
                                              std::to_string(version) +
                                              "; install one for CUDA 12.6 (12060) or later");
  }
  pthread_atfork(nullptr, nullptr, disarm_in_child);
  return true;
}

HOLDFAST_SLOW void refuse_if_forked() {
  if (!forked()) return;
  throw error(CUDA_ERROR_NOT_INITIALIZED,
              "CUDA cannot be used in a forked child; fork before the first CUDA call, or exec");
}

HOLDFAST_SLOW void fail(const char* operation, CUresult code, int device) {
  refuse_if_forked();
  std::string message = operation;
  if (code == CUDA_ERROR_NOT_FOUND) {
    throw error(code, "the CUDA driver lacks " + message + "; install a newer driver");
  }
  if (device >= 0 || entries.context_device.raw(&device) == CUDA_SUCCESS) {
    message += " on device " + std::to_string(device);
  }
  const char* name = nullptr;
  const char* meaning = nullptr;
  entries.error_name.raw(code, &name);
  entries.error_string.raw(code, &meaning);
  message += " failed with code " + std::to_string(code);
  if (name != nullptr && meaning != nullptr) message += std::string(", ") + name + ": " + meaning;
  throw error(code, message);
}

HOLDFAST_SLOW void report(const char* operation, CUresult code) noexcept {
  guarded([&] { fail(operation, code); });
}

#endif

}  // namespace holdfast::inline HOLDFAST_RELEASE::driver

#undef HOLDFAST_DRIVER_ENTRIES
