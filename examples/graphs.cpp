// Two graphs that share their scratch, and a captured copy that is pointed somewhere else.
#include <holdfast/holdfast.hpp>

#include <cstdio>

int main() {
  holdfast::device_arena gpu;
  holdfast::pinned_arena host;
  holdfast::stream stream;
  holdfast::pinned_buffer<int> first(stream, host, 4);
  holdfast::pinned_buffer<int> second(stream, host, 4);

  // The graphs only ever run on one stream, so they never overlap.
  holdfast::scratch_group never_overlap;
  const auto capture = [&](std::size_t count, int value) {
    return holdfast::graph::capture(stream, [&] {
      never_overlap.join(stream);
      holdfast::buffer<int> scratch(stream, gpu, count);
      scratch.fill(value);
      scratch.copy_to(first);
    });
  };
  holdfast::graph large = capture(1 << 22, 1);
  holdfast::graph small = capture(1 << 20, 2);
  std::printf("scratch for both graphs: %zu MiB\n", gpu.stats().graph_bytes >> 20);

  large.launch(stream);
  const holdfast::copy_node download = small.copy_nodes().front();
  small.update(download, {.destination = second.data()});
  std::printf("%s\n", to_string(download).c_str());
  small.launch(stream);
  stream.synchronize();
  return first[3] == 1 && second[3] == 2 ? 0 : 1;
}
