#include <holdfast/holdfast.hpp>

#include <cstdio>
#include <cstring>

int main() {
  holdfast::device_arena gpu;
  holdfast::pinned_arena host;
  holdfast::stream stream;

  constexpr std::size_t bytes = 1 << 20;
  auto* text = static_cast<char*>(host.allocate_sync(2 * bytes));
  std::snprintf(text, bytes, "through a graph and back");

  // Allocate and free inside a capture. The graph keeps the scratch for every launch.
  auto graph = holdfast::graph::capture(stream, [&] {
    void* scratch = gpu.allocate(stream, bytes);
    cuMemcpyAsync(CUdeviceptr(scratch), CUdeviceptr(text), bytes, stream.get());
    cuMemcpyAsync(CUdeviceptr(text + bytes), CUdeviceptr(scratch), bytes, stream.get());
    gpu.deallocate(stream, scratch, bytes);
  });
  graph.launch(stream);
  stream.synchronize();

  std::printf("%s, on %s\n", text + bytes, holdfast::device_name().c_str());
  const bool arrived = std::strcmp(text, text + bytes) == 0;
  host.deallocate_sync(text, 2 * bytes);
  return arrived ? 0 : 1;
}
