// One random capture: forks, joins and steps on blocks, with other work going on beside it.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <utility>

#include <holdfast/graph/scratch_group.hpp>

#include "model/block_steps.hpp"
#include "model/graph_family.hpp"

namespace holdfast::test::model {

struct random_capture {
  program& shared;
  dice& random;
  track& origin;
  std::span<const CUstream> spare_streams;
  graph_family& family;
  const scratch_group* group;
  std::function<void()> step_beside;
  tracks branches{};

  /// Leaves the graph in `family`, unless it has chosen to invalidate the capture.
  void run() {
    const auto mode = static_cast<CUstreamCaptureMode>(random.below(3));
    const bool doomed = random.one_in(8);
    family.start_after(origin.stream);
    CUresult ended = CUDA_SUCCESS;
    if (random.one_in(2)) {
      CU(cuStreamBeginCapture(origin.stream, mode));
      if (random.one_in(2)) {
        family.owner = graph_memory(origin.stream);
        ++shared.counts.owned_captures;
      }
      record(doomed);
      CUgraph made = nullptr;
      ended = cuStreamEndCapture(origin.stream, &made);
      if (ended == CUDA_SUCCESS) family.natives.push_back(made);
    } else {
      try {
        family.owned = graph::capture(origin.stream, [&] { record(doomed); }, mode);
      } catch (const error& failure) {
        if (!doomed) throw;
        ended = failure.code();
      }
    }
    if (ended != (doomed ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS)) {
      fail("a capture ended with code " + std::to_string(ended));
    }
    ++(doomed ? shared.counts.invalidated_captures : shared.counts.captures.at(mode));
    return_survivors();
  }

 private:
  track& add_branch(CUstream stream) {
    return *branches.emplace_back(std::make_unique<track>(shared, random, stream, family.life));
  }

  void record(bool doomed) {
    track& trunk = add_branch(origin.stream);
    if (group != nullptr) group->join(origin.stream);
    while (!origin.blocks.empty() && random.one_in(2)) {
      trunk.blocks.push_back(random.take(origin.blocks));
    }
    // Tiny graphs often have the same shape, so that an executable can be updated in place.
    const std::size_t steps =
        random.one_in(4) ? 1 : random.below(std::size_t{8} << random.below(4));
    for (std::size_t i = 0; i < steps; ++i) step();
    std::size_t nodes = 1;
    for (const auto& branch : branches) {
      if (!random.one_in(4)) branch->free_all();
      trunk.follow(*branch);
      nodes += branch->nodes;
    }
    family.report_progress(origin.stream);
    check_nodes(nodes);
    if (doomed) invalidate(trunk);
  }

  void step() {
    const std::size_t choice = random.below(8);
    if (choice == 0 && branches.size() <= spare_streams.size()) {
      const track& parent = *random.pick(branches);
      add_branch(spare_streams[branches.size() - 1]).follow(parent);
    } else if (choice == 1) {
      step_beside();
    } else {
      step_on_blocks(shared, random, branches);
    }
  }

  void check_nodes(std::size_t expected) const {
    const driver::capture now = driver::capture_of(origin.stream);
    require(now.state == driver::stream_state::capturing, "a capture was invalidated");
    std::size_t found = 0;
    RELAXED(cuGraphGetNodes(now.graph, nullptr, &found));
    require(found == expected, "a capture has nodes that are not its own");
  }

  // The scope spares every other thread's capture.
  CUresult query_origin() const {
    const relaxed_capture_scope relaxed;
    return cuStreamQuery(origin.stream);
  }

  void invalidate(track& trunk) {
    family.life->launchable = false;
    require(query_origin() == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "querying a capturing stream no longer invalidates its capture");
    trunk.takes_work = false;
    if (random.one_in(2)) allocate_any(shared, random, trunk);
    if (!origin.blocks.empty()) trunk.free(random.take(origin.blocks));
    if (random.one_in(2)) trunk.free_all();
  }

  void return_survivors() {
    for (const auto& branch : branches) {
      for (block& each : branch->blocks) {
        each.is_stamped_in_capture = false;
        each.is_off_limits = each.record->shares_bytes;
        each.record->scratch_of = nullptr;
        each.record->captured_uses = {};
        origin.blocks.push_back(std::move(each));
      }
    }
  }
};

}  // namespace holdfast::test::model
