#include "harness/gpu.hpp"

#include <dlfcn.h>

#include <array>
#include <stdexcept>
#include <string>

namespace bench {
namespace {

constexpr const char* store_ptx = R"(
.version 7.0
.target sm_70
.address_size 64
.visible .entry store(.param .u64 target) {
  .reg .u64 address;
  .reg .u32 word;
  ld.param.u64 address, [target];
  mov.u32 word, 1;
  st.u32 [address], word;
  ret;
}
)";

}  // namespace

void* driver_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw std::runtime_error("cannot load libcuda.so.1");
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) throw std::runtime_error(std::string("the driver has no ") + name);
  return symbol;
}

void throw_driver_error(CUresult status, const char* function) {
  const char* name = nullptr;
  BENCH_CU_UNCHECKED(cuGetErrorName, status, &name);
  throw std::runtime_error(std::string(function) + ": " +
                           (name != nullptr ? name : std::to_string(status)));
}

void bind_context() {
  static CUcontext context = [] {
    CUdevice device = 0;
    CUcontext primary = nullptr;
    BENCH_CU(cuInit, 0);
    BENCH_CU(cuDeviceGet, &device, 0);
    BENCH_CU(cuDevicePrimaryCtxRetain, &primary, device);
    return primary;
  }();
  BENCH_CU(cuCtxSetCurrent, context);
}

CUstream shared_stream(std::size_t index) {
  static const auto streams = [] {
    std::array<CUstream, 64> created{};
    for (CUstream& stream : created) BENCH_CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    return created;
  }();
  return streams.at(index);
}

std::size_t free_device_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  BENCH_CU(cuMemGetInfo, &free, &total);
  return free;
}

void launch_store(CUstream stream, void* target) {
  static CUfunction kernel = [] {
    CUmodule loaded = nullptr;
    CUfunction function = nullptr;
    BENCH_CU(cuModuleLoadData, &loaded, store_ptx);
    BENCH_CU(cuModuleGetFunction, &function, loaded, "store");
    return function;
  }();
  std::array<void*, 1> arguments{&target};
  BENCH_CU(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments.data(), nullptr);
}

}  // namespace bench
