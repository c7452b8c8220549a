// The functions of holdfast.h that need mapped pages: growable blocks and pauses.
#include <holdfast/holdfast.h>

#include <stdexcept>
#include <string>

#include <holdfast/arena/make_arena.hpp>

#include "resource.hpp"
#include "status.hpp"

namespace {

using holdfast::c_api::is_device_arena;
using holdfast::c_api::legacy_if_null;
using holdfast::c_api::output;
using holdfast::c_api::required;
using holdfast::c_api::status_of;

/// A classic arena refuses these calls itself.
holdfast::detail::arena_state& device_arena_of(holdfast_resource* resource) {
  if (is_device_arena(required(resource, "resource"))) return resource->arena();
  throw holdfast::error(CUDA_ERROR_NOT_SUPPORTED,
                        "only a device arena can pause, or have blocks that grow in place");
}

bool flag(int value, const char* name) {
  if (value == 0 || value == 1) return value == 1;
  throw std::invalid_argument(std::string("holdfast: unknown `") + name + "` " +
                              std::to_string(value));
}

}  // namespace

holdfast_status holdfast_allocate_growable(holdfast_resource* resource, holdfast_stream stream,
                                           size_t max_bytes, void** block) {
  return status_of([&] {
    auto& made = output(block, "block");
    made = device_arena_of(resource).allocate_growable(legacy_if_null(stream), max_bytes);
  });
}

holdfast_status holdfast_resize_growable(holdfast_resource* resource, holdfast_stream stream,
                                         void* block, size_t bytes, size_t* usable) {
  return status_of([&] {
    const size_t now =
        device_arena_of(resource).resize_growable(legacy_if_null(stream), block, bytes);
    if (usable != nullptr) *usable = now;
  });
}

void holdfast_free_growable(holdfast_resource* resource, holdfast_stream stream, void* block) {
  if (block == nullptr) return;
  holdfast::driver::guarded(
      [&] { device_arena_of(resource).deallocate_growable(legacy_if_null(stream), block); });
}

holdfast_status holdfast_pause(holdfast_resource* resource, int contents) {
  return status_of([&] {
    auto& arena = device_arena_of(resource);
    // The other process would keep the old pages, and the two would no longer share anything.
    if (resource->sent_blocks != 0 && arena.memory().maps_pages()) {
      throw holdfast::c_api::in_use(
          "holdfast: cannot pause while a tensor lives that was sent to another process. Delete it "
          "in both, and call torch.cuda.ipc_collect()");
    }
    arena.pause(flag(contents, "contents") ? holdfast::contents::discard
                                           : holdfast::contents::keep);
  });
}

holdfast_status holdfast_resume(holdfast_resource* resource, int host_copy) {
  return status_of([&] {
    device_arena_of(resource).resume(flag(host_copy, "host_copy") ? holdfast::host_copy::retain
                                                                  : holdfast::host_copy::release);
  });
}

holdfast_status holdfast_paused(holdfast_resource* resource, int* is_paused) {
  return status_of([&] {
    const bool answer =
        is_device_arena(required(resource, "resource")) && resource->arena().paused();
    required(is_paused, "is_paused") = answer ? 1 : 0;
  });
}
