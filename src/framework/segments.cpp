// PyTorch sends a tensor to another process by its segment's cudaIpcMemHandle_t, which only a whole
// plain allocation has. So a device arena does not place these segments; it only counts them.
#include "segments.hpp"

#include <cstddef>

#include <holdfast/adaptor/trace_file.hpp>
#include <holdfast/arena/make_arena.hpp>

#include "c_api/defaults.hpp"
#include "c_api/status.hpp"

namespace holdfast::framework {
namespace {

using c_api::is_device_arena;

void* try_plain_allocation(detail::arena_state& arena, std::size_t bytes) {
  if (!arena.charge(bytes)) return nullptr;
  detail::scope_guard refund([&] { arena.refund(bytes); });
  const auto active = arena.device().activate();
  CUdeviceptr begin = 0;
  if (driver::api().memory_allocate.unless(CUDA_ERROR_OUT_OF_MEMORY, &begin, bytes))
    refund.dismiss();
  return reinterpret_cast<void*>(begin);
}

void* allocate_segment(holdfast_resource& resource, std::size_t bytes) {
  if (!is_device_arena(resource)) return resource.allocate_sync(bytes, placement::wide_unit);
  void* segment = try_plain_allocation(resource.arena(), bytes);
  if (segment == nullptr) {
    resource.trim(0);
    segment = try_plain_allocation(resource.arena(), bytes);
  }
  resource.trace(
      {segment != nullptr ? "alloc" : "fail", nullptr, 0, segment, bytes, placement::wide_unit});
  return segment;
}

void free_segment(holdfast_resource& resource, void* segment, std::size_t bytes) {
  const driver::device device(resource.device());
  if (!is_device_arena(resource)) {
    device.primary().wait_for_all_work();
    resource.deallocate_sync(segment, bytes);
    return resource.trim(0);
  }
  resource.trace({"free", nullptr, 0, segment, bytes, placement::wide_unit});
  const auto active = device.activate();
  driver::api().memory_free(reinterpret_cast<CUdeviceptr>(segment));
  resource.arena().refund(bytes);
}

}  // namespace
}  // namespace holdfast::framework

void* holdfast_hook_allocate_segment(size_t bytes, int device, holdfast_stream) {
  void* segment = nullptr;
  const holdfast_status status = holdfast::c_api::status_of([&] {
    segment = holdfast::framework::allocate_segment(holdfast::c_api::fix_default(device), bytes);
  });
  // PyTorch takes every failure for a lack of memory.
  if (status != HOLDFAST_OK && status != HOLDFAST_OUT_OF_MEMORY) {
    holdfast::diagnose(holdfast::severity::error, holdfast_last_error());
  }
  return segment;
}

void holdfast_hook_free_segment(void* segment, size_t bytes, int device, holdfast_stream) {
  holdfast::driver::guarded([&] {
    holdfast::framework::free_segment(holdfast::c_api::fix_default(device), segment, bytes);
  });
}
