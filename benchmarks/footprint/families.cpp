#include "footprint/families.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <deque>
#include <string>
#include <utility>

#include "footprint/builder.hpp"
#include "harness/gpu.hpp"

namespace bench::footprint {
namespace {

using namespace std::chrono_literals;
using slot_list = std::vector<std::size_t>;

/// Allocates about `total` bytes, and frees them again.
void ask_for_large_blocks(builder& b, size_range sizes, std::size_t total) {
  slot_list blocks;
  for (const std::size_t end = b.live_bytes() + total; b.live_bytes() < end;) {
    blocks.push_back(b.allocate(b.size_in(sizes)));
  }
  b.free_all(blocks);
}

/// Survivors lie between large blocks, whose holes are too small for the second phase.
void survivors_between(builder& b, size_range survivors) {
  const std::size_t large = std::max(b.size_in({4 * mib, 32 * mib}), 2 * survivors.most);
  const std::size_t total = b.between(gib, 2 * gib);
  slot_list blocks;
  while (b.live_bytes() < total) {
    blocks.push_back(b.allocate(b.size_in({large / 2, large})));
    b.allocate(b.size_in(survivors));
  }
  const std::size_t before = b.live_bytes();
  b.free_all(blocks);
  b.wait();
  ask_for_large_blocks(b, {large + large / 4, 2 * large}, before - b.live_bytes());
}

/// Each survivor comes just after a slowly growing temporary is freed, and may take its place.
void survivors_after(builder& b, size_range survivors) {
  const std::size_t large = std::max(b.size_in({32 * mib, 256 * mib}), 2 * survivors.most);
  const std::size_t growth = large / b.between(100, 400);
  const std::size_t steps_to_a_wait = b.between(1, 4);
  for (std::size_t step = 1; step <= 200 && b.live_bytes() < gib; ++step) {
    b.free(b.allocate(large + step * growth));
    if (step % steps_to_a_wait == 0) b.wait();
    b.allocate(b.size_in(survivors));
  }
  ask_for_large_blocks(b, {2 * large, 3 * large}, 512 * mib);
}

/// Buffers take turns to be replaced by slightly larger ones, as in a repeated concatenation.
void growing_by_steps(builder& b, std::size_t count, size_range final_sizes) {
  const std::size_t steps = b.between(60, 120);
  slot_list buffers;
  std::vector<std::size_t> increments;
  for (std::size_t i = 0; i < count; ++i) {
    increments.push_back(b.size_in({final_sizes.least / steps, final_sizes.most / steps}));
    buffers.push_back(b.allocate(increments.back()));
  }
  for (std::size_t step = 2; step <= steps; ++step) {
    for (std::size_t i = 0; i < count; ++i) {
      b.free(std::exchange(buffers[i], b.allocate(step * increments[i])));
    }
    b.wait();
  }
}

/// One buffer grows by a constant factor, as a vector does, and the host never waits.
void growing_by_factor(builder& b) {
  const std::size_t percent = b.between(110, 160);
  std::size_t buffer = b.allocate(mib);
  for (std::size_t bytes = mib; bytes < gib;) {
    bytes = bytes * percent / 100;
    b.free(std::exchange(buffer, b.allocate(bytes)));
  }
}

/// Each phase churns blocks of its own sizes, and `kept_percent` of the last ones outlive it.
void phases(builder& b, std::size_t kept_percent) {
  constexpr std::array<size_range, 4> mixes{
      {{16 * kib, mib}, {32 * mib, 256 * mib}, {mib, 8 * mib}, {4 * mib, 48 * mib}}};
  const std::size_t total = b.between(768 * mib, 1536 * mib);
  const std::size_t first = b.between(0, mixes.size() - 1);
  for (std::size_t phase = 0; phase < 6; ++phase) {
    const size_range sizes = mixes[(first + phase) % mixes.size()];
    slot_list blocks;
    while (b.live_bytes() < total && blocks.size() < 2000) {
      blocks.push_back(b.allocate(b.size_in(sizes)));
    }
    for (std::size_t turns = 2 * blocks.size(); turns > 0; --turns) {
      while (!blocks.empty() && b.live_bytes() >= total) b.free_any(blocks);
      if (blocks.size() >= 2000) b.free_any(blocks);
      blocks.push_back(b.allocate(b.size_in(sizes)));
    }
    const std::size_t kept = blocks.size() * kept_percent / 100;
    while (blocks.size() > kept) b.free_any(blocks);
    b.wait();
  }
}

/// Whether a pipeline's first stage waits, on the device, for the last to finish the step before.
enum class coupling { none, back_pressure };

/// Each block is made on stream 0 and freed on the slow last stage. The host never waits, and has
/// about 1 GiB live.
void pipeline(builder& b, size_range sizes, coupling stages) {
  const std::size_t last = b.between(1, 3);
  std::deque<std::size_t> window;
  for (std::size_t step = 0; step < 48; ++step) {
    const std::size_t bytes = b.size_in(sizes);
    for (; b.live_bytes() + bytes > gib; window.pop_front()) b.free(window.front(), last);
    window.push_back(b.allocate(bytes));
    for (std::size_t stage = 0; stage < last; ++stage) b.order(stage, stage + 1);
    if (stages == coupling::back_pressure) b.order(last, 0);
    b.delay(last, 5ms);
  }
}

/// A loader fills about 16 MiB of pinned memory a step for a device that is slower than it.
void staging(builder& b) {
  b.set_memory(memory::pinned);
  const std::size_t bytes = b.size_in({15 * mib, 16 * mib});
  for (std::size_t step = 0; step < 120; ++step) {
    const std::size_t block = b.allocate(bytes);
    b.delay(0, 6ms);
    b.free(block);
  }
}

/// Each tenant has a stream, and keeps one small block from each of its turns.
void tenants(builder& b) {
  const std::size_t count = b.between(3, 4);
  const std::size_t total = b.between(768 * mib, gib);
  for (std::size_t turn = 0; turn < 2 * count; ++turn) {
    const std::size_t tenant = turn % count;
    slot_list blocks;
    while (b.live_bytes() < total) {
      blocks.push_back(b.allocate(b.size_in({256 * kib, 128 * mib}), tenant, tenant));
    }
    b.allocate(b.size_in({4 * kib, 4 * mib}), tenant, tenant);
    b.free_all(blocks, tenant);
    b.wait(tenant);
  }
}

}  // namespace

std::vector<workload> families(std::uint64_t seed) {
  std::vector<workload> all;
  const auto add = [&](std::string name, const auto& generate) {
    builder b(std::move(name), seed);
    generate(b);
    all.push_back(std::move(b).finish());
  };

  constexpr std::array<std::pair<const char*, size_range>, 5> bands{{
      {"4KiB-64KiB", {4 * kib, 64 * kib}},
      {"64KiB-1MiB", {64 * kib, mib}},
      {"1MiB-8MiB", {mib, 8 * mib}},
      {"8MiB-64MiB", {8 * mib, 64 * mib}},
      {"4KiB-64MiB", {4 * kib, 64 * mib}},
  }};
  for (const auto& band : bands) {
    const std::string sizes = band.first;
    add("survivors/between_" + sizes, [&](builder& b) { survivors_between(b, band.second); });
    add("survivors/after_" + sizes, [&](builder& b) { survivors_after(b, band.second); });
  }

  add("growing/buffer", [](builder& b) {
    b.set_memory(memory::either);
    growing_by_steps(b, 1, {64 * mib, 128 * mib});
  });
  add("growing/buffers",
      [](builder& b) { growing_by_steps(b, b.between(8, 24), {16 * mib, 96 * mib}); });
  add("growing/vector", growing_by_factor);

  add("phases/clean", [](builder& b) { phases(b, 0); });
  add("phases/leftovers", [](builder& b) { phases(b, b.between(3, 10)); });

  add("pipeline/equal", [](builder& b) { pipeline(b, {256 * mib, 256 * mib}, coupling::none); });
  add("pipeline/varied", [](builder& b) { pipeline(b, {64 * mib, 384 * mib}, coupling::none); });
  add("pipeline/back_pressure",
      [](builder& b) { pipeline(b, {128 * mib, 256 * mib}, coupling::back_pressure); });
  add("pipeline/staging", staging);

  add("tenants/roomy", tenants);
  add("tenants/short", [](builder& b) {
    tenants(b);
    b.set_device_room(b.peak_live_bytes() * 7 / 4);
  });
  return all;
}

workload from_trace(const trace& recorded, std::size_t passes) {
  workload made;
  made.name = "trace/" + recorded.name;
  made.slots = recorded.slots;
  made.peak_live_bytes = recorded.peak_live_bytes;
  made.passes = passes;
  for (const auto& [bytes, slot] : recorded.operations) {
    made.operations.push_back(bytes == 0 ? operation(free_block{slot})
                                         : operation(allocate_block{slot, bytes}));
  }
  while (std::holds_alternative<free_block>(made.operations.back())) made.operations.pop_back();
  return made;
}

}  // namespace bench::footprint
