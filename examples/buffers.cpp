// Buffers on a resource that is chosen at run time, and one that a graph keeps.
#include <holdfast/holdfast.hpp>

#include <cstdio>

int main(int argc, char**) {
  const holdfast::any_device_resource gpu =
      argc > 1 ? holdfast::any_device_resource(holdfast::device_pool())
               : holdfast::any_device_resource(holdfast::device_arena());
  const holdfast::stream stream;
  holdfast::pinned_buffer<double> result(stream, holdfast::pinned_arena(), 1000);

  holdfast::graph download;
  {
    holdfast::buffer<double> weights(stream, gpu, 1000);  // weights[0] would not compile
    weights.fill(0.25);
    download = holdfast::graph::capture(stream, [&] { weights.copy_to(result); });
    weights.attach(download);
  }  // The buffer is gone, and the graph still has its memory.

  download.launch(stream);
  stream.synchronize();
  std::printf("%g, from %zu bytes that the graph keeps\n", result[999], gpu.stats().graph_bytes);
  return result[999] == 0.25 ? 0 : 1;
}
