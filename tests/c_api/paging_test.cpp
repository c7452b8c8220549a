// Budgets, growable blocks and pauses.
#include "helpers.hpp"

namespace holdfast::test {
namespace {

using CPaging = fixture;

size_t reserved_of(const holdfast_budget* budget) {
  size_t bytes = 0;
  succeed(holdfast_budget_reserved(budget, &bytes));
  return bytes;
}

bool is_paused(const owned_resource& resource) {
  int paused = -1;
  succeed(holdfast_paused(resource.get(), &paused));
  return paused == 1;
}

TEST_F(CPaging, TwoArenasTakeTurnsOnABudget) {
  holdfast_budget* budget = nullptr;
  succeed(holdfast_budget_create(32 * mib, &budget));
  const stream s;
  const owned_resource first = create(HOLDFAST_DEVICE, HOLDFAST_ARENA, 0, budget);
  const owned_resource second = create(HOLDFAST_DEVICE, HOLDFAST_ARENA, 0, budget);
  EXPECT_THROW(create(HOLDFAST_DEVICE, HOLDFAST_POOL, 0, budget), std::runtime_error);
  void* const kept = allocate(first.get(), s.get(), 24 * mib);
  fill(s, kept, 24 * mib, 7);
  EXPECT_EQ(reserved_of(budget), stats_of(first.get()).reserved_bytes);
  void* other = nullptr;
  EXPECT_EQ(holdfast_allocate(second.get(), s.get(), 24 * mib, 0, &other), HOLDFAST_OUT_OF_MEMORY);

  succeed(holdfast_pause(first.get(), HOLDFAST_KEEP_CONTENTS));
  EXPECT_EQ(reserved_of(budget), 0U);
  holdfast_budget_destroy(budget);
  EXPECT_EQ(holdfast_allocate(first.get(), s.get(), 1, 0, &other), HOLDFAST_DRIVER_ERROR);
  EXPECT_EQ(holdfast_last_driver_error(), CUDA_ERROR_ILLEGAL_STATE);
  other = allocate(second.get(), s.get(), 24 * mib);
  EXPECT_EQ(holdfast_resume(first.get(), HOLDFAST_RELEASE_HOST_COPY), HOLDFAST_OUT_OF_MEMORY);
  EXPECT_TRUE(is_paused(first));

  succeed(holdfast_pause(second.get(), HOLDFAST_DISCARD_CONTENTS));
  succeed(holdfast_resume(first.get(), HOLDFAST_RETAIN_HOST_COPY));
  EXPECT_FALSE(is_paused(first));
  EXPECT_TRUE(holds(kept, 24 * mib, 7));
  holdfast_free(second.get(), s.get(), other);
  holdfast_free(first.get(), s.get(), kept);
}

TEST_F(CPaging, ABlockGrowsInPlace) {
  const stream s;
  const owned_resource arena = create(HOLDFAST_DEVICE, HOLDFAST_ARENA, 64 * mib);
  void* block = nullptr;
  succeed(holdfast_allocate_growable(arena.get(), s.get(), 128 * mib, &block));
  size_t usable = 0;
  succeed(holdfast_resize_growable(arena.get(), s.get(), block, mib, &usable));
  EXPECT_GE(usable, mib);
  fill(s, block, mib, 5);
  succeed(holdfast_resize_growable(arena.get(), s.get(), block, 40 * mib, nullptr));
  EXPECT_EQ(holdfast_resize_growable(arena.get(), s.get(), block, 100 * mib, &usable),
            HOLDFAST_OUT_OF_MEMORY);
  EXPECT_EQ(holdfast_resize_growable(arena.get(), s.get(), block, 200 * mib, &usable),
            HOLDFAST_INVALID_ARGUMENT);
  fill(s, static_cast<std::byte*>(block) + mib, 39 * mib, 5);
  synchronize(s);
  EXPECT_TRUE(holds(block, 40 * mib, 5));
  holdfast_free_growable(arena.get(), s.get(), block);
  succeed(holdfast_trim(arena.get(), 0));
  EXPECT_EQ(stats_of(arena.get()).reserved_bytes, 0U);
}

TEST_F(CPaging, OtherResourcesSayThatTheyCannot) {
  for (const owned_resource& each :
       {create(HOLDFAST_DEVICE, HOLDFAST_POOL), create(HOLDFAST_DEVICE, HOLDFAST_CLASSIC_ARENA),
        create(HOLDFAST_PINNED)}) {
    void* block = nullptr;
    EXPECT_EQ(holdfast_allocate_growable(each.get(), nullptr, mib, &block), HOLDFAST_DRIVER_ERROR);
    EXPECT_EQ(holdfast_pause(each.get(), HOLDFAST_KEEP_CONTENTS), HOLDFAST_DRIVER_ERROR);
    EXPECT_EQ(holdfast_last_driver_error(), CUDA_ERROR_NOT_SUPPORTED);
    EXPECT_FALSE(is_paused(each));
  }
}

TEST_F(CPaging, BadArgumentsAreRefused) {
  const owned_resource arena = create();
  holdfast_budget* budget = nullptr;
  EXPECT_EQ(holdfast_budget_create(0, &budget), HOLDFAST_INVALID_ARGUMENT);
  EXPECT_EQ(holdfast_pause(nullptr, HOLDFAST_KEEP_CONTENTS), HOLDFAST_INVALID_ARGUMENT);
  EXPECT_EQ(holdfast_pause(arena.get(), 2), HOLDFAST_INVALID_ARGUMENT);
  EXPECT_EQ(holdfast_resume(arena.get(), -1), HOLDFAST_INVALID_ARGUMENT);
  EXPECT_FALSE(is_paused(arena));
  void* const ordinary = allocate(arena.get(), nullptr, mib);
  EXPECT_EQ(holdfast_resize_growable(arena.get(), nullptr, ordinary, mib, nullptr),
            HOLDFAST_INVALID_ARGUMENT);
  holdfast_free(arena.get(), nullptr, ordinary);
}

}  // namespace
}  // namespace holdfast::test
