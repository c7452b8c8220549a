// Devices and contexts.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "memory.hpp"
#include "streams.hpp"

namespace holdfast::sim {
namespace {

context& find_created_context(CUcontext handle) {
  for (context& ctx : the<machine>().created_contexts) {
    if (ctx.handle() == handle) return ctx;
  }
  refuse(CUDA_ERROR_INVALID_CONTEXT);
}

context& find_context(CUcontext handle) {
  for (context& ctx : the<machine>().contexts) {
    if (ctx.handle() == handle) return ctx;
  }
  return find_created_context(handle);
}

context* top_of_stack() {
  const thread_state& thread = this_thread();
  return thread.depth > 0 ? thread.stack[thread.depth - 1] : nullptr;
}

context& active(context* ctx) {
  if (ctx == nullptr) refuse(CUDA_ERROR_INVALID_CONTEXT);
  require(ctx->id != 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return *ctx;
}

void push(context& ctx) {
  thread_state& thread = this_thread();
  if (thread.depth == thread.stack.size()) die("contexts are pushed and never popped");
  thread.stack[thread.depth++] = &ctx;
}

void reset(context& ctx) {
  ctx.sticky_error = CUDA_ERROR_CONTEXT_IS_DESTROYED;  // Queued work is skipped, as after a fault.
  wait(all_work(ctx));
  destroy_streams_and_events(ctx);
  destroy_allocations(ctx);
  ctx.id = 0;
  ctx.peers = 0;
  ctx.sticky_error = CUDA_SUCCESS;
}

}  // namespace

machine::machine()
    : device_count(
          static_cast<int>(std::min(environment("HOLDFAST_SIM_DEVICES", 2), max_devices))) {
  CUdevice device = 0;
  for (context& ctx : contexts) {
    ctx.device = device++;
    ctx.attributes = {{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
                      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
                      {CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES,
                       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR},
                      {CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
                       environment("HOLDFAST_SIM_CONCURRENT_MANAGED", 1) != 0}};
    for (const CUdevice_attribute capability :
         {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY,
          CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED,
          CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
          CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
          CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
          CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
          CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
          CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED,
          CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED}) {
      ctx.attributes[capability] = 1;
    }
  }
}

context& device_context(CUdevice device) {
  require(device >= 0 && device < the<machine>().device_count, CUDA_ERROR_INVALID_DEVICE);
  return the<machine>().contexts[static_cast<std::size_t>(device)];
}

bool context::has(CUdevice_attribute attribute) const {
  return device_context(device).attributes[attribute] != 0;
}

context& usable(context& ctx) {
  require(active(&ctx).sticky_error == CUDA_SUCCESS, ctx.sticky_error);
  return ctx;
}

context& usable(CUcontext handle) {
  return handle != nullptr ? usable(find_context(handle)) : current_context();
}

context& current_context() { return usable(active(top_of_stack())); }

extern "C" {

CUresult cuInit(unsigned flags) {
  return call(__func__, [&] {
    require(flags == 0);
    require(the<machine>().device_count > 0, CUDA_ERROR_NO_DEVICE);
    if (std::exchange(the<machine>().initialized, true)) return;
    // Like the real driver, it goes before the statics that were constructed before it.
    std::atexit([] { call("exit", [] { the<machine>().shut_down = true; }); });
  });
}

CUresult cuDriverGetVersion(int* version) {
  return call(__func__, [&] { required(version) = the<machine>().driver_version; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call(__func__, [&] { required(device) = device_context(ordinal).device; });
}

CUresult cuDeviceGetCount(int* count) {
  return call(__func__, [&] { required(count) = the<machine>().device_count; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return call(__func__, [&] {
    require(name != nullptr && size > 0);
    std::snprintf(name, static_cast<std::size_t>(size), "holdfast simulated GPU %d",
                  device_context(device).device);
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return call(__func__, [&] { required(value) = device_context(device).attributes[attribute]; });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return call(__func__, [&] { required(bytes) = device_context(device).memory.capacity; });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return call(__func__, [&] {
    required(can) =
        &device_context(device) != &device_context(peer) && the<machine>().has_peer_access;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) {
  return call(__func__, [&] {
    context& ctx = device_context(device);
    required(out) = ctx.handle();
    if (ctx.id == 0) ctx.id = unique_id();
    ++ctx.retains;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return call(__func__, [&] {
    context& ctx = device_context(device);
    require(ctx.retains > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (--ctx.retains == 0) reset(ctx);
  });
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  return call(__func__, [&] { reset(device_context(device)); });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  return call(__func__, [&] {
    required(is_active) = device_context(device).id != 0;
    required(flags) = 0;
  });
}

CUresult cuCtxCreate(CUcontext* out, CUctxCreateParams* /*parameters*/, unsigned /*flags*/,
                     CUdevice device) {
  return call(__func__, [&] {
    require(out != nullptr);
    context& ctx = the<machine>().created_contexts.emplace_back();
    ctx.device = device_context(device).device;
    ctx.id = unique_id();
    push(ctx);
    *out = ctx.handle();
  });
}

CUresult cuCtxDestroy(CUcontext handle) {
  return call(__func__, [&] {
    context& ctx = active(&find_created_context(handle));
    reset(ctx);
    if (top_of_stack() == &ctx) --this_thread().depth;
  });
}

CUresult cuCtxGetCurrent(CUcontext* out) {
  return call(__func__, [&] { required(out) = reinterpret_cast<CUcontext>(top_of_stack()); });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return call(__func__, [&] {
    context* ctx = handle != nullptr ? &find_context(handle) : nullptr;
    if (this_thread().depth > 0) --this_thread().depth;
    if (ctx != nullptr) push(*ctx);
  });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  return call(__func__, [&] { push(find_context(handle)); });
}

CUresult cuCtxPopCurrent(CUcontext* out) {
  return call(__func__, [&] {
    require(this_thread().depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (out != nullptr) *out = top_of_stack()->handle();
    --this_thread().depth;
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return call(__func__, [&] { required(device) = active(top_of_stack()).device; });
}

CUresult cuCtxGetId(CUcontext handle, unsigned long long* id) {
  return call(__func__, [&] {
    required(id) = active(handle != nullptr ? &find_context(handle) : top_of_stack()).id;
  });
}

CUresult cuCtxSynchronize() {
  return call(__func__, [&] {
    context& ctx = current_context();
    involves_all_streams(ctx);
    wait_for_device(ctx);
    synchronize(ctx, nullptr);
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext handle, unsigned flags) {
  return call(__func__, [&] {
    context& ctx = current_context();
    const context& peer = usable(find_context(handle));
    require(flags == 0);
    require(peer.device != ctx.device && the<machine>().has_peer_access,
            CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    require((ctx.peers >> peer.device & 1) == 0, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    ctx.peers |= 1U << peer.device;
  });
}

}  // extern "C"
}  // namespace holdfast::sim
