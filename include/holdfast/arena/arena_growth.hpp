// An arena's calls for blocks that grow in place. See Note [Surplus].
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

#include <holdfast/arena/arena_state.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

inline void* arena_state::allocate_growable(stream_ref stream, std::size_t max_bytes) {
  const auto active = driver::scope::current_or(device_.primary().get());
  require_pages("a block that grows in place");
  refuse_if_paused();
  if (max_bytes == 0) return nullptr;
  growable_.collect();
  const address begin = max_bytes <= unlimited / 2 ? growable_.add(max_bytes) : nowhere;
  if (begin == nowhere) {
    throw std::length_error("holdfast: the process has no free range of " +
                            std::to_string(max_bytes) + " addresses");
  }
  scope_guard undo([&] { growable_.free(begin); });
  keep_for_capture(driver::capture_of(stream.get()), begin);
  undo.dismiss();
  return pointer_to(begin);
}

inline std::size_t arena_state::resize_growable(stream_ref stream, void* block, std::size_t bytes) {
  if (block == nullptr && bytes == 0) return 0;
  device_.require_alive();
  const auto active = driver::scope::current_or(device_.primary().get());
  const address begin = address_of(block);
  pending_.note_context(context_of(stream));
  graphs_.collect();
  const growable_blocks::change change = growable_.plan(begin, bytes);
  const driver::capture capture = driver::capture_of(stream.get());
  keep_for_capture(capture, begin);
  if (capture.state == eager) {
    pending_.fence_earlier_work(stream);
    change.regained.precede(stream);
  }
  // A stream can follow only work that has an event, and a graph would need a further node.
  if (capture.state != eager || change.recorded.needs_device_wait()) change.recorded.wait();
  if (change.gives_up) {
    growable_.outlast(begin, work_on(stream, capture));
    const std::size_t usable = growable_.resize(begin, bytes);
    driver::guarded([&] { growable_.collect(); });
    keep_watch();
    return usable;
  }
  refuse_if_paused();
  if (change.missing == 0) {
    const std::size_t usable = growable_.resize(begin, bytes);
    if (usable != nowhere) return usable;
  }
  const std::size_t missing = growable_.plan(begin, bytes).missing;
  misses_.make_way(missing);
  return obtain(stream, missing, false, [&](effort how) {
    if (how != effort::usual) flush(stream);
    return with_room(missing, how, [&] { return growable_.resize(begin, bytes); });
  });
}

inline void arena_state::deallocate_growable(stream_ref stream, void* block) noexcept {
  if (block == nullptr || !device_.primary().alive()) return;
  const address begin = address_of(block);
  if (!growable_.contains(begin)) return report_misuse(begin, 0, {});
  driver::clean_up([&] {
    const auto active = driver::scope::current_or(device_.primary().get());
    outlast_stream(stream, begin, growable_blocks::user::own_stream);
    growable_.free(begin);
  });
  driver::guarded([&] { growable_.collect(); });
  keep_watch();
}

inline void arena_state::keep_for_capture(const driver::capture& capture, address growable) {
  if (capture.state == capturing) growable_.outlast(growable, *graph_lifetime::of(capture));
}

inline void arena_state::outlast_stream(stream_ref stream, address growable,
                                        growable_blocks::user whose) {
  const driver::capture capture = driver::capture_of(stream.get());
  graphs_.collect();
  if (capture.state == eager) pending_.fence_earlier_work(stream);
  keep_for_capture(capture, growable);
  growable_.outlast(growable, work_on(stream, capture), whose);
}

inline void arena_state::hold(graph_lifetime& graph, range block) {
  if (block.size != 0) return resource_state::hold(graph, block);
  graphs_.collect();
  growable_.outlast(block.begin, graph);
}

inline void arena_state::collect_surplus(effort how) {
  if (how == effort::waiting) growable_.work_on_surplus().wait();
  growable_.collect(how != effort::usual);
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
