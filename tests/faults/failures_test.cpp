// Each driver call, and each host allocation, fails in turn in each operation; host allocations
// also go on failing. The operation must roll back or cope, a retry must succeed, and nothing may
// leak but a block whose own free was reported to have failed.
#include <optional>
#include <utility>
#include <vector>

#include "saboteur.hpp"

namespace holdfast::test {

TYPED_TEST_SUITE(Failures, all_resources, );

TYPED_TEST(Failures, ConstructionAndDestruction) {
  this->in_turn([&](const TypeParam&, saboteur& attempt) {
    attempt([&] { const TypeParam made({.initial_size = mib}); });
  });
}

TYPED_TEST(Failures, DestructionWithCachedAndPendingBlocks) {
  this->in_turn([&](const TypeParam&, saboteur& attempt) {
    std::optional<TypeParam> dying(std::in_place);
    warm_up(*dying, this->s);
    buffer<char>(this->s, *dying, mib).record_use(this->other);
    attempt([&] { dying.reset(); });
  });
}

TYPED_TEST(Failures, Growth) {
  this->in_turn([&](const TypeParam& resource, saboteur& attempt) {
    void* block = nullptr;
    attempt([&] { block = attempt.allocate(resource, this->s, 3 * mib, 4 * kib); });
    fill(this->s, block, kib, 1);
    resource.deallocate(this->s, block, 3 * mib);
  });
}

TYPED_TEST(Failures, FreesCachedAndNot) {
  this->in_turn([&](const TypeParam& resource, saboteur& attempt) {
    warm_up(resource, this->s);
    std::vector<void*> blocks(24);
    for (void*& block : blocks) block = resource.allocate(this->s, 128 * kib);
    attempt([&] {
      for (std::size_t i = 0; i < blocks.size(); i += 2)
        attempt.free(resource, this->s, blocks[i], 128 * kib);
      attempt.free(resource, this->other, blocks[1], 128 * kib);
      attempt.free(resource, {}, blocks[3], 128 * kib);
    });
    for (std::size_t i = 5; i < blocks.size(); i += 2)
      resource.deallocate(this->s, blocks[i], 128 * kib);
  });
}

TYPED_TEST(Failures, TheLastStepAndTrim) {
  for (const bool trims : {false, true}) {
    this->in_turn([&](const TypeParam& resource, saboteur& attempt) {
      warm_up(resource, this->other);
      resource.deallocate(this->other, resource.allocate(this->other, 2 * mib), 2 * mib);
      void* all = nullptr;
      attempt([&] {
        if (trims) return resource.trim();
        if (attempt.lost_bytes == 0) all = attempt.allocate(resource, this->s, 16 * mib);
      });
      resource.deallocate(this->s, all, 16 * mib);
    });
  }
}

TYPED_TEST(Failures, UsesAndGrants) {
  this->in_turn([&](const TypeParam& resource, saboteur& attempt) {
    void* const block = resource.allocate(this->s, mib);
    attempt([&] {
      resource.grant_access(1);
      resource.record_use(this->other, block, mib);
      attempt.free(resource, this->s, block, mib);
    });
    EXPECT_TRUE(resource.accessible_from(1));
  });
}

TYPED_TEST(Failures, InAUsersCapture) {
  this->in_turn([&](const TypeParam& resource, saboteur& attempt) {
    void* const older = resource.allocate(this->s, kib);
    const auto work = [&] {
      for (const std::size_t bytes : {mib, mib / 2, 3 * mib}) {
        attempt.free(resource, this->s, attempt.allocate(resource, this->s, bytes), bytes);
      }
      attempt.free(resource, this->s, older, kib);
    };
    const native_graph captured(this->s, [&] { attempt(work); });
    EXPECT_GE(resource.stats().graph_bytes + attempt.lost_bytes, 3 * mib + kib) << attempt.victim;
  });
}

TYPED_TEST(Failures, AGraphsWholeLife) {
  this->in_turn([&](const TypeParam& resource, saboteur& attempt) {
    const auto capture = [&] {
      return graph::capture(this->s, [&] {
        void* const scratch = attempt.allocate(resource, this->s, kib);
        const CUresult code = cuMemsetD8Async(device_pointer(scratch), 1, kib, this->s.get());
        attempt.free(resource, this->s, scratch, kib);
        if (code != CUDA_SUCCESS) throw std::bad_alloc();
      });
    };
    attempt([&] {
      // If ending a capture was the call that failed, the stream is still capturing.
      if (CUgraph left = nullptr; !attempt.victim.empty()) {
        if (cuStreamEndCapture(this->s.get(), &left) == CUDA_SUCCESS) cuGraphDestroy(left);
      }
      graph made = capture();
      made.get();
      made.launch(this->s);
      made.update(capture());
      made.launch(this->other);
    });
  });
}

/// Graphs of all three kinds of owner in one scratch group, with all that their ends must pass on:
/// scratch, an older block, an attached one, and one that outlives its capture.
template <class Resource>
class group_of_graphs {
 public:
  group_of_graphs(const Resource& resource, stream_ref s, stream_ref branch) : s_(s) {
    const scratch_group group;
    const auto queue_work = [&](buffer<char>& older, std::optional<buffer<char>>& survivor) {
      group.join(s);
      const buffer<char> consumed = std::move(older);
      buffer<char> scratch(s, resource, 64 * kib);
      order(s, branch);
      fill(branch, scratch.data(), 1, 1);
      scratch.record_use(branch);
      order(branch, s);
      survivor.emplace(s, resource, kib);
    };
    for (int kind = 0; kind < 3; ++kind) {
      buffer<char> older(s, resource, kib);
      const buffer<char> attached(s, resource, kib);
      std::optional<buffer<char>> survivor;
      const auto work = [&] {
        if (kind == 2) owner_ = graph_memory(s);
        queue_work(older, survivor);
        attached.attach(s);
      };
      if (kind == 0) {
        (owned_ = graph::capture(s, work)).launch(s);
      } else {
        CU(cuGraphInstantiate(&natives_.emplace_back(), native_graph(s, work).get(), 0));
        CU(cuGraphLaunch(natives_.back(), s.get()));
      }
      survivor->record_use(branch);
    }
  }

  /// Whichever goes `last` takes the group with it. It can be repeated if it throws.
  void end(int last) {
    for (int kind = last + 1; kind <= last + 3; ++kind) {
      if (kind % 3 == 0) owned_ = {};
      while (kind % 3 == 1 && !natives_.empty()) {
        if (cuGraphExecDestroy(natives_.back()) == CUDA_SUCCESS) natives_.pop_back();
      }
      if (kind % 3 == 2 && last == 2) owner_.release(s_);
      if (kind % 3 == 2) owner_ = {};
      cuStreamSynchronize(s_.get());
      sim::settle();
    }
  }

 private:
  stream_ref s_;
  graph owned_;
  graph_memory owner_;
  std::vector<CUgraphExec> natives_;
};

// No free of the user's is under way, so nothing at all may be lost.
TYPED_TEST(Failures, AScratchGroupsEnd) {
  for (const int last : {0, 1, 2}) {
    this->in_turn([&](const TypeParam& resource, saboteur& attempt) {
      group_of_graphs graphs(resource, this->s, this->other);
      attempt([&] {
        graphs.end(last);
        resource.trim();
      });
    });
  }
}

TYPED_TEST(Failures, AResourcesEndBeforeItsGraphs) {
  this->in_turn([&](const TypeParam&, saboteur& attempt) {
    std::optional<TypeParam> shorter_lived(std::in_place);
    group_of_graphs graphs(*shorter_lived, this->s, this->other);
    attempt([&] {
      shorter_lived.reset();
      graphs.end(1);
    });
  });
}

TYPED_TEST(Failures, InAGroupsCaptureWithAnOwnerAndABranch) {
  this->in_turn([&](const TypeParam& resource, saboteur& attempt) {
    const scratch_group group;
    const graph first = graph::capture(this->s, [&] {
      group.join(this->s);
      buffer<char>(this->s, resource, mib).fill(1);
    });
    graph_memory owner;
    void* block = nullptr;
    const auto work = [&] {
      if (!owner) owner = graph_memory(this->s);
      group.join(this->s);
      if (block == nullptr) block = attempt.allocate(resource, this->s, mib / 2);
      resource.record_use(this->other, block, mib / 2);
      attempt.free(resource, this->s, std::exchange(block, nullptr), mib / 2);
      attempt.free(resource, this->s, attempt.allocate(resource, this->s, 2 * mib), 2 * mib);
    };
    buffer<char> output(this->s, resource, 1);
    native_graph(this->s, [&] {
      order(this->s, this->other);
      fill(this->other, output.data(), 1, 0);
      attempt(work);
      order(this->other, this->s);
    }).destroy();
    owner.release(this->s);
  });
}

template <class Resource>
class ArenaFailures : public Failures<Resource> {};
TYPED_TEST_SUITE(ArenaFailures, arenas, );

TYPED_TEST(ArenaFailures, ALowerLimit) {
  this->in_turn([&](const TypeParam& resource, saboteur& attempt) {
    warm_up(resource, this->other);
    buffer<char>(this->s, resource, 6 * mib).record_use(this->other);
    attempt([&] { resource.set_limit(2 * mib); });
    if (!is_an_undo(attempt.victim)) {
      EXPECT_LE(resource.stats().reserved_bytes, 2 * mib);
    }
  });
}

class BoundFailures : public Failures<device_arena> {};

TEST_F(BoundFailures, ABlocksWholeLife) {
  for (const bool in_capture : {false, true}) {
    in_turn([&](const device_arena& arena, saboteur& attempt) {
      attempt.frees_try_twice = false;
      void* block = nullptr;
      const auto work = [&] {
        for (const std::size_t bytes : {kib, 3 * mib, kib}) {
          arena.deallocate_bound(std::exchange(block, nullptr));
          block = attempt.noting_loss(bytes, [&] { return arena.allocate_bound(s, bytes); });
          arena.record_use(other, block, bytes);
          attempt.noting_loss(bytes,
                              [&] { arena.deallocate_bound(std::exchange(block, nullptr)); });
        }
      };
      in_capture ? native_graph(s, [&] { attempt(work); }).destroy() : attempt(work);
    });
  }
}

}  // namespace holdfast::test
