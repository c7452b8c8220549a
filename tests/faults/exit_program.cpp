// Leaves resources, buffers and graphs in every kind of storage, some of which is destroyed after
// CUDA has shut down. It must exit silently.
#include <cstdio>
#include <optional>
#include <thread>

#include <holdfast/holdfast.hpp>

namespace {

template <class Resource>
struct holdings {
  holdings() {
    for (int i = 0; i < 50; ++i) holdfast::buffer<int>(stream, resource, 100);
    replayed = holdfast::graph::capture(
        stream, [&] { holdfast::buffer<int>(stream, resource, 9).fill(1); });
    replayed.launch(stream);
    live.fill(2);
  }

  Resource resource;
  holdfast::stream stream;
  holdfast::buffer<int> live{stream, resource, 1000};
  holdfast::graph replayed;
};

struct everything {
  holdings<holdfast::device_arena> a;
  holdings<holdfast::pinned_arena> b;
  holdings<holdfast::managed_arena> c;
  holdings<holdfast::device_pool> d;
  holdings<holdfast::pinned_pool> e;
  holdings<holdfast::managed_pool> f;
};

// Constructed before the driver is loaded, and so destroyed after it has shut down.
std::optional<everything> global;
thread_local std::optional<everything> per_thread;

// The graph holds the last reference, so a background thread is releasing it as the process exits.
void leave_a_dying_graph() {
  const holdfast::device_arena arena;
  const holdfast::stream stream;
  holdfast::graph dying =
      holdfast::graph::capture(stream, [&] { holdfast::buffer<int>(stream, arena, 9).fill(1); });
  dying.get();
  dying.launch(stream);
  per_thread->a.replayed = std::move(dying);
}

}  // namespace

int main() try {
  global.emplace();
  static const everything in_a_static;
  per_thread.emplace();
  std::thread([] { per_thread.emplace(); }).join();
  leave_a_dying_graph();
} catch (const holdfast::error& failure) {
  std::printf("caught %s\n", failure.what());
  return 1;
}
