#include "blocking.hpp"

#include <algorithm>
#include <condition_variable>
#include <set>

namespace holdfast::sim {
namespace {

constexpr std::array blocked_by_full_queue{
    "cuEventCreate",  "cuEventDestroy",     "cuStreamCreate",       "cuStreamDestroy",
    "cuMemAlloc",     "cuMemAllocManaged",  "cuMemHostAlloc",       "cuMemHostRegister",
    "cuGraphDestroy", "cuGraphExecDestroy", "cuStreamBeginCapture", "cuGraphInstantiateWithFlags"};

struct blocking_state {
  const char* name = nullptr;
  std::uint64_t countdown = 0;
  std::uint64_t releases = 0;
  std::uint64_t full_stream = 0;  // Its id, or 0.
  bool waits_block_launches = false;
  std::multiset<const context*> waited_for;
  std::size_t blocked = 0;
  std::condition_variable_any changed;
};

blocking_state& blockers() { return the<blocking_state>(); }

template <class Condition>
void block_until(Condition is_free) {
  ++blockers().blocked;
  blockers().changed.wait(driver_lock(), is_free);
  --blockers().blocked;
}

}  // namespace

void block_call(const char* name, std::uint64_t n) {
  blockers().name = name;
  blockers().countdown = n;
}

void mark_full(const stream& s) { blockers().full_stream = s.id; }

void unblock_calls() {
  blocking_state& state = blockers();
  state.countdown = 0;
  state.full_stream = 0;
  ++state.releases;
  state.changed.notify_all();
}

std::size_t count_blocked() { return blockers().blocked; }

void change_waits_block_launches(bool block) {
  blockers().waits_block_launches = block;
  blockers().changed.notify_all();
}

void block_if_asked(const char* name) {
  blocking_state& state = blockers();
  const auto is_this_call = [&](const char* listed) { return matches(listed, name); };
  const bool counts = state.countdown > 0 && is_this_call(state.name);
  const bool chosen = counts && --state.countdown == 0;
  if (chosen ||
      (state.full_stream != 0 && std::ranges::any_of(blocked_by_full_queue, is_this_call))) {
    block_until([&, before = state.releases] { return state.releases != before; });
  }
}

void wait_for_room(const stream& s) {
  if (s.capturing()) return;
  block_until([&state = blockers(), id = s.id, ctx = s.ctx] {
    return state.full_stream != id &&
           !(state.waits_block_launches && state.waited_for.contains(ctx));
  });
}

void wait_and_block_launches(context& ctx) {
  const auto entry = blockers().waited_for.insert(&ctx);
  wait_for_device(ctx);
  blockers().waited_for.erase(entry);
  if (blockers().blocked > 0) blockers().changed.notify_all();
}

}  // namespace holdfast::sim
