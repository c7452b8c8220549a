// Scratch memory for CUB's device-wide algorithms.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include <holdfast/container/buffer.hpp>
#include <holdfast/interop/cccl.hpp>

#if CCCL_VERSION >= 3001000
#include <cuda/stream>
#endif

namespace holdfast::inline HOLDFAST_RELEASE {

/// Runs an algorithm of the two-call form, `algorithm(void* scratch, std::size_t& bytes)`, which
/// must queue its work on `stream`. Returns CUB's status; a failed allocation throws.
template <detail::erasable<memory_kind::device> R, class Algorithm>
[[nodiscard]] cudaError_t with_cub_scratch(stream_ref stream, R&& source, Algorithm&& algorithm) {
  std::size_t bytes = 0;
  if (const cudaError_t status = algorithm(static_cast<void*>(nullptr), bytes)) return status;
  // A null pointer would ask for the size again.
  buffer<std::byte> scratch(stream, source, bytes == 0 ? 1 : bytes);
  return algorithm(static_cast<void*>(scratch.data()), bytes);
}

#if CCCL_VERSION >= 3001000
/// The last argument of an algorithm of the one-call form. It can be part of a larger environment.
template <resource R>
class cub_env {
 public:
  cub_env(detail::lasting_stream stream, const R& source)
      : stream_(stream_ref(stream).get()), resource_(source) {}

  cuda::stream_ref query(cuda::get_stream_t) const noexcept { return stream_; }
  const cccl_resource<R>& query(cuda::mr::get_memory_resource_t) const noexcept {
    return resource_;
  }

 private:
  cuda::stream_ref stream_;
  cccl_resource<R> resource_;
};
#endif

}  // namespace holdfast::inline HOLDFAST_RELEASE
