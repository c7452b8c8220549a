// A Thrust scan and a CUB sum in one graph, which keeps their scratch memory.
#include <holdfast/holdfast.hpp>
#include <holdfast/interop/cub.hpp>
#include <holdfast/interop/thrust.hpp>

#include <thrust/scan.h>

#include <cstdio>
#include <cub/device/device_reduce.cuh>

int main() {
  const holdfast::device_arena gpu;
  const holdfast::stream stream;
  holdfast::pinned_buffer<int> total(stream, holdfast::pinned_arena(), 1);

  cudaError_t status = cudaSuccess;
  auto graph = holdfast::graph::capture(stream, [&] {
    holdfast::buffer<int> numbers(stream, gpu, 100);
    int* const data = numbers.data();
    numbers.fill(1);
    thrust::inclusive_scan(holdfast::thrust_policy(stream, gpu), data, data + 100, data);
    status = holdfast::with_cub_scratch(stream, gpu, [&](void* scratch, std::size_t& bytes) {
      return cub::DeviceReduce::Sum(scratch, bytes, data, total.data(), 100, stream.get());
    });
  });
  graph.launch(stream);
  stream.synchronize();

  std::printf("1 + 2 + ... + 100 = %d\n", total[0]);
  return status == cudaSuccess && total[0] == 5050 ? 0 : 1;
}
