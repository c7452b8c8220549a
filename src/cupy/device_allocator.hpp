// CuPy's device memory, from each device's default resource.
#pragma once

#include "python.hpp"

#include <cstddef>

#include "../framework/memory.hpp"

namespace holdfast::cupy {

/// Finds what the allocator needs of CuPy. It must come before `allocate_on_device`.
void load_device_allocator();

/// Returns a `MemoryPointer` for work on CuPy's current stream.
reference allocate_on_device(std::size_t size);

/// The device must be current.
framework::device_memory& open_device(int device);

/// `function` is called with a device's ordinal at the next `open_device` of each device.
void set_first_use_handler(PyObject* function);

/// Does nothing for a device that has not been opened.
void end_stream(int device, holdfast_stream stream);

}  // namespace holdfast::cupy
