// The benchmarks' own way to the driver, so that neither they nor the peers go through holdfast.
#pragma once

#include <cuda.h>

#include <cstddef>

#define BENCH_QUOTE(name) #name

/// Calls a driver function, found at first use under the versioned name that cuda.h gives it.
#define BENCH_CU_UNCHECKED(function, ...)                                                     \
  [] {                                                                                        \
    static auto* const entry =                                                                \
        reinterpret_cast<decltype(&(function))>(bench::driver_symbol(BENCH_QUOTE(function))); \
    return entry;                                                                             \
  }()(__VA_ARGS__)

/// Calls a driver function and throws if it fails.
#define BENCH_CU(function, ...) bench::check(BENCH_CU_UNCHECKED(function, __VA_ARGS__), #function)

namespace bench {

inline constexpr std::size_t kib = std::size_t{1} << 10;
inline constexpr std::size_t mib = std::size_t{1} << 20;
inline constexpr std::size_t gib = std::size_t{1} << 30;

void* driver_symbol(const char* name);
[[noreturn]] void throw_driver_error(CUresult status, const char* function);

inline void check(CUresult status, const char* function) {
  if (status != CUDA_SUCCESS) [[unlikely]] {
    throw_driver_error(status, function);
  }
}

inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}
inline void* pointer_to(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

/// Makes the primary context of device 0 current on this thread.
void bind_context();

/// One of 64 non-blocking streams. They are never destroyed, because some peers use a stream's
/// handle long after the call that was given it.
CUstream shared_stream(std::size_t index);

std::size_t free_device_bytes();

/// Launches a one-thread kernel that stores a word at `target`.
void launch_store(CUstream stream, void* target);

/// A plain `cuMemAlloc` allocation.
class device_buffer {
 public:
  explicit device_buffer(std::size_t bytes) { BENCH_CU(cuMemAlloc, &address_, bytes); }
  device_buffer(const device_buffer&) = delete;
  device_buffer& operator=(const device_buffer&) = delete;
  ~device_buffer() { BENCH_CU_UNCHECKED(cuMemFree, address_); }

  void* at(std::size_t offset) const { return pointer_to(address_ + offset); }

 private:
  CUdeviceptr address_ = 0;
};

}  // namespace bench
