// holdfast's backend for PyTorch, made so that it can be timed beside PyTorch's own allocator.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

namespace bench {

/// It is not installed, so PyTorch's own allocator stays in place, and runs as it would alone.
c10::cuda::CUDACachingAllocator::CUDAAllocator& torch_backend();

}  // namespace bench
