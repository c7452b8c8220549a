// The names and the version of the PyTorch that the backend is compiled against.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/headeronly/version.h>

#include <cstddef>

#include "framework/memory.hpp"

#define HOLDFAST_TORCH_SINCE(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace holdfast::torch {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::CachingAllocator::Stat;
using c10::CachingDeviceAllocator::CreateContextFn;
using c10::CachingDeviceAllocator::DeviceStats;
using c10::CachingDeviceAllocator::RecordContext;
using c10::CachingDeviceAllocator::SegmentInfo;
using c10::CachingDeviceAllocator::TraceEntry;
using stack_trace = std::shared_ptr<c10::GatheredContext>;

/// The size that PyTorch's figures give a block.
constexpr std::size_t counted_size(std::size_t bytes) noexcept { return (bytes + 511) / 512 * 512; }

inline void set_to(Stat& stat, std::size_t now) {
  const auto before = static_cast<std::size_t>(stat.current);
  now >= before ? stat.increase(now - before) : stat.decrease(before - now);
}

// Only one half of PyTorch's id is ever set.
constexpr framework::pool_id number_of(MempoolId_t id) noexcept {
  return id.first != 0 ? 2 * id.first + 1 : 2 * id.second;
}

constexpr MempoolId_t id_of(framework::pool_id number) noexcept {
  return number % 2 != 0 ? MempoolId_t{number / 2, 0} : MempoolId_t{0, number / 2};
}

}  // namespace holdfast::torch
