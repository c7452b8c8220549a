// What `holdfast.torch.mem_pool()` hands to PyTorch's own allocator; not part of the C ABI.
#pragma once

#include <holdfast/holdfast.h>

extern "C" {

/// They stand in for cudaMalloc and cudaFree: null on failure, memory that belongs to no stream or
/// capture, and a free that waits for the device and reaches the driver.
HOLDFAST_API void* holdfast_hook_allocate_segment(size_t bytes, int device, holdfast_stream);
HOLDFAST_API void holdfast_hook_free_segment(void* segment, size_t bytes, int device,
                                             holdfast_stream);
}
