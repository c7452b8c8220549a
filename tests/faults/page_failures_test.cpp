// The same failures in the calls that change which pages an arena has. Each is all or nothing.
#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "saboteur.hpp"

namespace holdfast::test {
namespace {

using word = std::uint32_t;

/// A word at the start of each MiB and at the end, each with a value of its own.
class marks {
 public:
  void put(stream_ref on, void* block, std::size_t bytes) {
    for (std::size_t offset = 0; offset < bytes + mib - sizeof(word); offset += mib) {
      places_.push_back(device_pointer(block) + std::min(offset, bytes - sizeof(word)));
      CU(cuMemsetD32Async(places_.back(), static_cast<word>(places_.size()), 1, on.get()));
    }
  }

  bool are_intact() const {
    CU(cuCtxSynchronize());
    return std::ranges::all_of(places_, [wanted = word{0}](CUdeviceptr place) mutable {
      word found = 0;
      return cuMemcpyDtoH(&found, place, sizeof found) == CUDA_SUCCESS && found == ++wanted;
    });
  }

 private:
  std::vector<CUdeviceptr> places_;
};

/// Memory in each state that a pause must deal with, and work on it that is still queued.
class belongings {
 public:
  belongings(const device_arena& arena, stream_ref s, stream_ref other)
      : s_(s), small_(s, arena, 256), large_(s, arena, mib + kib), growable_(s, arena, gib) {
    growable_.resize(kib);
    buffer<char>(s, arena, 2 * mib).record_use(other);
    graph_ = graph::capture(s, [&] {
      buffer<char> scratch(s, arena, kib);
      scratch.fill(7);
      copy(s, small_.data() + 8, scratch.data(), 8);
    });
    written.put(s, small_.data(), small_.size());
    written.put(s, large_.data(), large_.size());
    written.put(s, growable_.data(), growable_.size());
  }

  bool graph_replays() {
    graph_.launch(s_);
    synchronize(s_);
    return holds(small_.data() + 8, 8, 7);
  }

  marks written;

 private:
  stream_ref s_;
  buffer<char> small_;
  buffer<char> large_;
  growable_buffer<char> growable_;
  graph graph_;
};

class PageFailures : public Failures<device_arena> {
 protected:
  PageFailures() { kinds.push_back(fault::function_broken); }
};

TEST_F(PageFailures, APause) {
  for (const contents what : {contents::keep, contents::discard}) {
    in_turn([&](const device_arena& arena, saboteur& attempt) {
      if (what == contents::keep) {
        const buffer<char> earlier(s, arena, kib);
        arena.pause();
        arena.resume(host_copy::retain);  // a copy that is too small for what follows
      }
      belongings all(arena, s, other);
      attempt([&] { arena.pause(what); },
              [&] {
                // Only a failure that lasts can also prevent the way back.
                const bool was_paused = arena.paused();
                EXPECT_TRUE(!was_paused || attempt.lasts()) << attempt.victim;
                arena.resume();
                EXPECT_TRUE((was_paused && what == contents::discard) || all.written.are_intact())
                    << attempt.victim;
              });
      EXPECT_TRUE(arena.paused() && arena.stats().reserved_bytes == 0) << attempt.victim;
      arena.resume();
      EXPECT_TRUE(what == contents::discard || all.written.are_intact()) << attempt.victim;
      EXPECT_TRUE(all.graph_replays()) << attempt.victim;
    });
  }
}

TEST_F(PageFailures, AResume) {
  in_turn([&](const device_arena& arena, saboteur& attempt) {
    belongings all(arena, s, other);
    std::optional<buffer<char>> freed_meanwhile(std::in_place, s, arena, 4 * mib);
    arena.pause();
    freed_meanwhile.reset();
    attempt([&] { arena.resume(); },
            [&] {
              EXPECT_TRUE(arena.paused()) << attempt.victim;
              EXPECT_TRUE(arena.stats().reserved_bytes == 0 || attempt.lasts()) << attempt.victim;
            });
    EXPECT_TRUE(!arena.paused() && all.written.are_intact() && all.graph_replays())
        << attempt.victim;
  });
}

TEST_F(PageFailures, FreesAndDestructionWhilePaused) {
  in_turn([&](const device_arena&, saboteur& attempt) {
    std::optional<device_arena> dying(std::in_place);
    void* const block = dying->allocate(s, 3 * mib);
    EXPECT_NE(dying->allocate(s, kib), nullptr);
    dying->resize_growable(s, dying->allocate_growable(s, gib), mib);
    dying->pause();
    attempt([&] {
      attempt.free(*dying, s, block, 3 * mib);
      dying.reset();
    });
  });
}

TEST_F(PageFailures, AGrowth) {
  for (const bool in_capture : {false, true}) {
    in_turn([&](const device_arena& arena, saboteur& attempt) {
      growable_buffer<char> cache(s, arena, gib);
      cache.resize(3 * mib);
      marks written;
      written.put(s, cache.data(), cache.size());
      buffer<char>(other, arena, 10 * mib).record_use(s);  // whose pages the growth needs
      const auto grow = [&] {
        attempt([&] { cache.resize(15 * mib); },
                [&] {
                  EXPECT_EQ(cache.capacity(), 4 * mib) << attempt.victim;
                  EXPECT_EQ(arena.stats().used_bytes, 4 * mib) << attempt.victim;
                });
      };
      in_capture ? native_graph(s, grow).destroy() : grow();
      written.put(s, cache.data() + 3 * mib, 12 * mib);
      EXPECT_TRUE(written.are_intact()) << attempt.victim;
    });
  }
}

// The simulated driver runs the fill late, and faults if it finds its page gone.
TEST_F(PageFailures, AGrowableBlocksWholeLife) {
  in_turn([&](const device_arena& arena, saboteur& attempt) {
    void* block = nullptr;
    attempt([&] {
      if (block == nullptr) block = arena.allocate_growable(s, gib);
      arena.resize_growable(s, block, 6 * mib);
      if (cuMemsetD8Async(device_pointer(block) + 5 * mib, 1, 1, other.get()) != CUDA_SUCCESS) {
        throw std::bad_alloc();
      }
      arena.record_use(other, block, 6 * mib);
      arena.resize_growable(s, block, mib);
      attempt.noting_loss(6 * mib, [&] { arena.deallocate_growable(s, block); });
    });
  });
}

TEST_F(PageFailures, AGraphOutlivesItsGrowableBlock) {
  in_turn([&](const device_arena& arena, saboteur& attempt) {
    void* const block = arena.allocate_growable(s, gib);
    arena.resize_growable(s, block, 6 * mib);
    graph user = graph::capture(s, [&] { fill(s, static_cast<char*>(block) + 5 * mib, 1, 1); });
    attempt([&] {
      arena.attach(user, block, 6 * mib);
      arena.resize_growable(s, block, mib);
      attempt.noting_loss(6 * mib, [&] { arena.deallocate_growable(s, block); });
    });
    arena.trim();
    user.launch(other);
  });
}

/// A full arena with two holes of a page, which a larger block can only be stitched from.
class two_holes {
 public:
  two_holes(const device_arena& arena, stream_ref s) {
    arena.set_limit(8 * mib);
    std::vector<buffer<char>> between;
    for (int i = 0; i < 2; ++i) {
      between.emplace_back(s, arena, 2 * mib);
      written.put(s, survivors_.emplace_back(s, arena, 2 * mib).data(), 2 * mib);
    }
    first_page = sim::physical_address(device_pointer(between.front().data()));
  }

  marks written;
  std::uint64_t first_page;

 private:
  std::vector<buffer<char>> survivors_;
};

TEST_F(PageFailures, AStitchedBlocksWholeLife) {
  in_turn([&](const device_arena& arena, saboteur& attempt) {
    two_holes all(arena, s);
    attempt([&] {
      if (attempt.lost_bytes != 0) return;
      attempt.free(arena, s, attempt.allocate(arena, s, 3 * mib), 3 * mib);
      arena.trim();
    });
    EXPECT_TRUE(all.written.are_intact()) << attempt.victim;
  });
}

TEST_F(PageFailures, APauseAndAResumeWithAStitchedBlock) {
  in_turn([&](const device_arena& arena, saboteur& attempt) {
    two_holes all(arena, s);
    buffer<char> stitched(s, arena, 3 * mib);
    const auto page_at = [&](std::size_t offset) {
      return sim::physical_address(device_pointer(stitched.data()) + offset);
    };
    ASSERT_TRUE(page_at(0) == all.first_page || page_at(2 * mib) == all.first_page);
    all.written.put(s, stitched.data(), stitched.size());
    attempt([&] {
      arena.pause();
      arena.resume();
    });
    EXPECT_TRUE(all.written.are_intact()) << attempt.victim;
  });
}

class BudgetFailures : public PageFailures {
 protected:
  /// The last argument of `run` fills the arena's budget with what a neighbour has freed.
  template <class Scenario>
  void beside_a_neighbour(const Scenario& run) {
    in_turn([&](const device_arena&, saboteur& attempt) {
      const budget shared(16 * mib);
      {
        const device_arena arena({.budget = shared});
        const device_arena neighbour({.budget = shared});
        run(arena, attempt, [&] {
          const buffer<char> idle(s, neighbour, 8 * mib);
          buffer<char>(other, neighbour, 8 * mib).record_use(s);
        });
        EXPECT_EQ(shared.reserved_bytes(),
                  arena.stats().reserved_bytes + neighbour.stats().reserved_bytes)
            << attempt.victim;
        if (attempt.lost_bytes == 0 && !is_an_undo(attempt.victim)) {
          EXPECT_TRUE(drains(arena) && drains(neighbour)) << attempt.victim;
        }
      }
      EXPECT_TRUE(eventually([&] { return shared.reserved_bytes() == 0; })) << attempt.victim;
    });
  }
};

TEST_F(BudgetFailures, AnAllocationTakesANeighboursMemory) {
  beside_a_neighbour([&](const device_arena& arena, saboteur& attempt, const auto& fill_budget) {
    fill_budget();
    void* block = nullptr;
    attempt([&] {
      if (attempt.lost_bytes == 0) block = attempt.allocate(arena, s, 14 * mib);
    });
    arena.deallocate(s, block);
  });
}

TEST_F(BudgetFailures, AResumeTakesANeighboursMemory) {
  beside_a_neighbour([&](const device_arena& arena, saboteur& attempt, const auto& fill_budget) {
    belongings all(arena, s, other);
    arena.pause();
    fill_budget();
    attempt([&] { arena.resume(); });
    EXPECT_TRUE(all.written.are_intact() && all.graph_replays()) << attempt.victim;
  });
}

}  // namespace
}  // namespace holdfast::test
