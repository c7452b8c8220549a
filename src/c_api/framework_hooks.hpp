// What the Python package hands to PyTorch and CuPy; not part of the C ABI. All of it works on a
// device's default, and a null stream is that device's legacy stream, whichever device is current.
#pragma once

#include <holdfast/holdfast.h>

extern "C" {

/// For CuPy, whose allocator is a Python function.
HOLDFAST_API holdfast_status holdfast_hook_allocate(size_t bytes, int device,
                                                    holdfast_stream stream, void** block);

/// For PyTorch, which checks no result: this one and `holdfast_hook_empty_cache` throw.
HOLDFAST_API void* holdfast_hook_allocate_or_throw(size_t bytes, int device,
                                                   holdfast_stream stream);
/// `stream` is the allocation's.
HOLDFAST_API void holdfast_hook_free(void* block, size_t bytes, int device, holdfast_stream stream);
HOLDFAST_API void holdfast_hook_record_stream(void* block, holdfast_stream stream);
HOLDFAST_API void holdfast_hook_empty_cache();

/// For a MemPool, which expects cudaMalloc and cudaFree: null on failure, memory that belongs to
/// no stream or capture, and a free that waits for the device.
HOLDFAST_API void* holdfast_hook_allocate_segment(size_t bytes, int device, holdfast_stream);
HOLDFAST_API void holdfast_hook_free_segment(void* block, size_t bytes, int device,
                                             holdfast_stream);
}
