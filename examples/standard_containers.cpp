// Standard containers in pinned memory. They may die while their upload is still queued.
#include <holdfast/holdfast.hpp>
#include <holdfast/interop/pmr.hpp>

#include <cstdio>
#include <vector>

int main() {
  const holdfast::pinned_arena host;
  const holdfast::stream stream;
  holdfast::buffer<int> on_gpu(stream, holdfast::device_arena(), 1000);

  holdfast::pmr_resource staging(stream, host);  // frees are ordered on the stream
  {
    const std::pmr::vector<int> input(1000, 42, &staging);
    on_gpu.copy_from(input);
  }

  // With no stream, frees are safe from work on any stream, at the price of an occasional wait.
  std::vector<int, holdfast::host_allocator<int>> output(1000, holdfast::host_allocator<int>(host));
  on_gpu.copy_to(output);
  stream.synchronize();
  std::printf("%d came back\n", output.back());
  return output.back() == 42 ? 0 : 1;
}
