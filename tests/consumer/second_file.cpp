// A shared object with hidden symbols, and so with its own copy of everything in the headers.
#include <holdfast/holdfast.hpp>

[[gnu::visibility("default")]] void* finish_and_allocate(holdfast::graph graph,
                                                         holdfast::stream stream,
                                                         const holdfast::pinned_arena& host) {
  graph.launch(stream);
  return host.allocate_sync(4096);
}

[[gnu::visibility("default")]] holdfast::buffer<char> from_the_default(
    holdfast::stream_ref stream) {
  return {stream, holdfast::default_resource(), 1};
}
