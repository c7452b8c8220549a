// Code that was written for RMM, on a holdfast arena.
#include <holdfast/holdfast.hpp>
#include <holdfast/interop/rmm.hpp>

#include <cstdio>
#include <rmm/device_uvector.hpp>

int main() {
  const holdfast::device_arena gpu;
  const holdfast::stream stream;
  const holdfast::rmm_resource_scope as_current(gpu);

  const rmm::device_uvector<float> column(1 << 20, cuda::stream_ref(stream.get()));
  std::printf("RMM took %zu bytes from the arena\n", gpu.stats().used_bytes);
  return gpu.stats().used_bytes == column.size() * sizeof(float) ? 0 : 1;
}
