// What an arena tells a tool that watches it.
#include <holdfast/core/observer.hpp>

#include <map>
#include <set>
#include <string>

#include "support/resources.hpp"

namespace holdfast::test {

class Observer : public fixture, protected detail::observer {
 protected:
  Observer() { detail::installed_observer = this; }
  ~Observer() override { detail::installed_observer = nullptr; }

  bool watches_blocks() const noexcept override { return watching; }
  void segment_added(const void* begin, std::size_t) noexcept override { segments.insert(begin); }
  void segment_removed(const void* begin) noexcept override { segments.erase(begin); }
  void block_added(const void* begin, std::size_t bytes) noexcept override {
    blocks[begin] = bytes;
  }
  void blocks_removed(const void* begin, std::size_t bytes) noexcept override {
    std::erase_if(blocks, [&](const auto& block) { return overlap(block.first, 1, begin, bytes); });
  }
  void activity_began(const char* name) noexcept override {
    activities.insert(name);
    ++depth;
  }
  void activity_ended() noexcept override { --depth; }

  bool watching = true;
  std::set<const void*> segments;
  std::map<const void*, std::size_t> blocks;
  std::set<std::string> activities;
  int depth = 0;
};

TEST_F(Observer, SeesExactSizesWithGapsAndAGraphsBlocksForAsLongAsItLives) {
  const device_arena arena;
  const stream s;
  warm_up(arena, s);
  void* const first = arena.allocate(s, kib);
  void* const second = arena.allocate_sync(1023);
  EXPECT_EQ(blocks, (decltype(blocks){{first, kib}, {second, 1023}}));
  EXPECT_FALSE(overlap(first, kib + 1, second, kib + 1));
  arena.deallocate(s, first, kib);
  arena.deallocate_sync(second, 1023);
  EXPECT_TRUE(blocks.empty());
  {
    const graph kept = graph::capture(s, [&] { arena.deallocate(s, arena.allocate(s, 9), 9); });
    arena.trim();
    EXPECT_EQ(blocks.size(), 1U);
    EXPECT_EQ(segments.size(), 1U);
  }
  EXPECT_TRUE(drains(arena));
  EXPECT_TRUE(blocks.empty() && segments.empty());
}

TEST_F(Observer, AProfilerSeesGrowthTrimAndWaitsOnly) {
  watching = false;
  const device_arena arena;
  const stream idle;
  warm_up(arena, idle);
  arena.trim();
  EXPECT_TRUE(blocks.empty());
  for (const char* name : {"holdfast: grow", "holdfast: trim", "holdfast: wait for the device"}) {
    EXPECT_TRUE(activities.contains(name)) << name;
  }
  EXPECT_EQ(depth, 0);
}

}  // namespace holdfast::test
