// Stand-ins for the kernels of tests/support/kernels.cpp. No other module loads.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <string_view>

#include "memory.hpp"
#include "streams.hpp"

namespace holdfast::sim {

// The layout of a kernel's arguments. A kernel takes all of them, or only the first.
struct kernel_arguments {
  CUdeviceptr to;
  CUdeviceptr from;
  std::uint32_t addend;
  std::uint32_t count;
};

struct kernel_call {
  CUDA_KERNEL_NODE_PARAMS launch{};
  kernel_arguments values{};
  std::array<void*, 4> pointers{&values.to, &values.from, &values.addend, &values.count};
};

namespace {

constexpr std::array<std::size_t, 5> argument_offsets{0, 8, 16, 20, 24};

task add_words(const kernel_arguments& given, std::size_t threads) {
  return {.run = [given, count = std::min<std::size_t>(given.count, threads)](context& ctx) {
    if (count == 0) return CUDA_SUCCESS;
    if (!is_backed(given.to, 4 * count, &ctx) || !is_backed(given.from, 4 * count)) {
      return CUDA_ERROR_ILLEGAL_ADDRESS;
    }
    const auto* from = static_cast<const std::uint32_t*>(host_pointer(given.from));
    auto* to = static_cast<std::uint32_t*>(host_pointer(given.to));
    for (std::size_t i = 0; i < count; ++i) to[i] = from[i] + given.addend;
    return CUDA_SUCCESS;
  }};
}

task count_up(const kernel_arguments& given, std::size_t threads) {
  return {.run = [given, count = std::min<std::size_t>(given.count, threads)](context& ctx) {
    if (!is_backed(given.to, 4 * count, &ctx)) return CUDA_ERROR_ILLEGAL_ADDRESS;
    auto* words = static_cast<std::uint32_t*>(host_pointer(given.to));
    auto* wrong = static_cast<std::uint32_t*>(host_pointer(given.from));
    for (std::uint32_t i = 0; i < count; ++i) {
      if (wrong == nullptr) {
        words[i] = given.addend + i;
      } else if (words[i] != given.addend + i) {
        std::atomic_ref(*wrong).store(1);
      }
    }
    return CUDA_SUCCESS;
  }};
}

task spin_until_set(const kernel_arguments& given, std::size_t /*threads*/) {
  return {.gate = [word = static_cast<std::uint32_t*>(host_pointer(given.to))] {
    return std::atomic_ref(*word).load() != 0;
  }};
}

struct kernel {
  std::string_view name;
  std::size_t argument_count;
  task (*bind)(const kernel_arguments&, std::size_t threads);
};

constexpr std::array kernels{kernel{"add_words", 4, add_words}, kernel{"count_up", 4, count_up},
                             kernel{"spin_until_set", 1, spin_until_set}};

// A function's handle is its place in `kernels`, counted from 1.
const kernel& find_kernel(CUfunction handle) {
  const std::size_t index = address_of(handle) - 1;
  require(index < kernels.size(), CUDA_ERROR_INVALID_HANDLE);
  return kernels[index];
}

std::size_t argument_size(std::size_t index) {
  return argument_offsets[index + 1] - argument_offsets[index];
}

}  // namespace

node kernel_node(const CUDA_KERNEL_NODE_PARAMS& launch) {
  const kernel& function = find_kernel(launch.func);
  const std::size_t threads = std::size_t{launch.gridDimX} * launch.blockDimX;
  require(threads > 0 && launch.kernelParams != nullptr && launch.extra == nullptr);
  const auto copy = std::make_shared<kernel_call>();
  for (std::size_t i = 0; i < function.argument_count; ++i) {
    std::memcpy(copy->pointers[i], launch.kernelParams[i], argument_size(i));
  }
  copy->launch = launch;
  copy->launch.kernelParams = copy->pointers.data();
  return {.type = CU_GRAPH_NODE_TYPE_KERNEL,
          .what = function.bind(copy->values, threads),
          .kernel = copy};
}

CUDA_KERNEL_NODE_PARAMS parameters_of(const kernel_call& kernel) { return kernel.launch; }

extern "C" {

CUresult cuModuleLoadData(CUmodule* out, const void* image) {
  return call(__func__, [&] {
    current_context();
    const std::string_view text = &required(static_cast<const char*>(image));
    require(text.find(kernels.front().name) != std::string_view::npos, CUDA_ERROR_NOT_SUPPORTED);
    required(out) = static_cast<CUmodule>(host_pointer(unique_id()));
  });
}

CUresult cuModuleGetFunction(CUfunction* out, CUmodule /*module*/, const char* name) {
  return call(__func__, [&] {
    for (std::size_t i = 0; i < kernels.size(); ++i) {
      if (kernels[i].name != &required(name)) continue;
      required(out) = static_cast<CUfunction>(host_pointer(i + 1));
      return CUDA_SUCCESS;
    }
    return CUDA_ERROR_NOT_FOUND;
  });
}

CUresult cuModuleUnload(CUmodule /*module*/) {
  return call(__func__, [] {});
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* size) {
  return call(__func__, [&] {
    require(index < find_kernel(function).argument_count);
    required(offset) = argument_offsets[index];
    if (size != nullptr) *size = argument_size(index);
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream handle, void** arguments, void** extra) {
  return call(__func__, [&] {
    enqueue(use_stream(handle),
            kernel_node({function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes,
                         arguments, extra, nullptr, nullptr}));
  });
}

}  // extern "C"
}  // namespace holdfast::sim
