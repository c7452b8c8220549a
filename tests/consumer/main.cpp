#include <holdfast/holdfast.hpp>

#include <utility>

void* finish_and_allocate(holdfast::graph graph, holdfast::stream stream,
                          const holdfast::pinned_arena& host);
holdfast::buffer<char> from_the_default(holdfast::stream_ref stream);

int main() {
  const holdfast::pinned_arena host;
  holdfast::stream stream;
  auto graph =
      holdfast::graph::capture(stream, [&] { holdfast::buffer<int>(stream, host, 1).fill(1); });
  graph.instantiate();
  void* const block = finish_and_allocate(std::move(graph), std::move(stream), host);
  const bool counted = host.stats().used_bytes == 4096;
  host.deallocate_sync(block, 4096);

  const holdfast::buffer<char> theirs = from_the_default(CU_STREAM_LEGACY);
  const bool shared = theirs.resource() == holdfast::default_resource();
  return counted && shared ? 0 : 1;
}
