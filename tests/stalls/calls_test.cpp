// Every public call beside every obstacle. Neither the caller nor a bystander may be held up,
// unless the contract or the driver says so.
#include <functional>
#include <optional>

#include "stalls/repertoire.hpp"

namespace holdfast::test {

HOLDFAST_STALL_SUITE(Calls, all_resources);

// The driver loads its own kernels and modules when they are first needed, which waits for the
// device.
template <class Resource>
void rehearse() {
  const scene<Resource> here;
  repertoire<Resource> calls(here, here.own);
  for (const auto& list : {calls.never_blocked(), calls.blocked_by_a_full_queue()}) {
    for (const public_call& call : list) call.make();
  }
  CU(cuCtxSynchronize());
}

template <class Resource>
void expect_none_held_up(scene<Resource>& here, hindrance kind,
                         const std::vector<public_call>& calls) {
  SCOPED_TRACE(name_of(kind));
  const std::uint64_t device_waits = sim::device_waits();
  here.obstruct(kind);
  for (const public_call& call : calls) {
    if (!here.goes_on(here.caller, call.make)) {
      ADD_FAILURE() << call.name << " is held up";
      here.obstruct(kind);
    } else if (!here.bystander_works()) {
      ADD_FAILURE() << "the bystander is held up after " << call.name;
      here.obstruct(kind);
    }
  }
  EXPECT_EQ(sim::device_waits(), device_waits);
  here.lift();
}

TYPED_TEST(Calls, NoneWaitsForAStalledStreamEvenIfItIsMadeOnThatStream) {
  rehearse<TypeParam>();
  for (const hindrance kind : {hindrance::stalled_stream, hindrance::persistent_kernel}) {
    for (const bool on_stalled : {false, true}) {
      SCOPED_TRACE(on_stalled ? "on the stalled stream" : "on a stream of its own");
      scene<TypeParam> here;
      repertoire<TypeParam> calls(here, on_stalled ? here.stalled : here.own);
      expect_none_held_up(here, kind, calls.never_blocked());
      expect_none_held_up(here, kind, calls.blocked_by_a_full_queue());
    }
  }
}

TYPED_TEST(Calls, AFullQueueBlocksOnlyWhatTheDriverBlocksAndNeverABystander) {
  rehearse<TypeParam>();
  scene<TypeParam> here;
  repertoire<TypeParam> calls(here, here.own);
  expect_none_held_up(here, hindrance::full_queue, calls.never_blocked());
  for (const public_call& call : calls.blocked_by_a_full_queue()) {
    here.obstruct(hindrance::full_queue);
    here.caller.start(call.make);
    here.caller.blocks();
    EXPECT_TRUE(here.bystander_allocates()) << call.name;
    here.lift();
  }
}

// `wait` needs a block of `used` that the stalled stream uses, and finds unfenced blocks as well.
template <class Resource>
void expect_to_wait_alone(scene<Resource>& here, hindrance kind, std::optional<Resource>& used,
                          const std::function<void()>& wait) {
  SCOPED_TRACE(name_of(kind));
  void* const block = used->allocate_sync(20 * mib);
  warm_up(*used, here.own);
  here.obstruct(kind, [&] {
    used->record_use(here.stalled, block, 20 * mib);
    used->deallocate_sync(block, 20 * mib);
  });
  here.caller.start(wait);
  EXPECT_TRUE(here.caller.blocks());
  // A pool's allocation is a driver call, which the driver may block during a device-wide wait.
  if (is_arena<Resource> || sim::active()) {
    EXPECT_TRUE(here.bystander_allocates());
  }
  here.lift();
}

TYPED_TEST(Calls, ThoseThatMayWaitHoldUpNoWarmAllocation) {
  for (const hindrance kind : {hindrance::persistent_kernel, hindrance::full_queue}) {
    scene<TypeParam> here(TypeParam({.limit = 32 * mib}));
    std::optional<TypeParam> used = here.resource;
    const auto check = [&](const char* name, const std::function<void()>& wait) {
      SCOPED_TRACE(name);
      expect_to_wait_alone(here, kind, used, wait);
    };
    check("trim", [&] { used->trim(); });
    check("the last step", [&] { used->deallocate_sync(used->allocate_sync(20 * mib), 20 * mib); });
    if constexpr (is_arena<TypeParam>) check("a lower limit", [&] { used->set_limit(8 * mib); });
    used.emplace();
    check("destruction", [&] { used.reset(); });
  }
}

HOLDFAST_STALL_SUITE(ArenaCalls, arenas);

TYPED_TEST(ArenaCalls, AHigherLimitDoesNotWaitForAnotherThreadsTrim) {
  scene<TypeParam> here;
  here.obstruct(hindrance::stalled_stream);
  buffer<char>(here.own, here.resource, 4 * mib).record_use(here.stalled);
  here.caller.start([&] { here.resource.trim(); });
  EXPECT_TRUE(here.caller.blocks());
  EXPECT_TRUE(here.goes_on(here.bystander, [&] { here.resource.set_limit(gib); }));
}

class LastStep : public stall_fixture {};

// A stream that is ordered behind a pending free can use its bytes, but cannot give up their page.
TEST_F(LastStep, WaitsForAPageThatMustGoAlthoughItsStreamHasTakenIt) {
  const stream own;
  const stream stalled;
  const budget shared(16 * mib);
  const device_arena arena({.budget = shared});
  const device_arena lender({.budget = shared});
  lender.deallocate_sync(lender.allocate_sync(4 * mib));
  void* const small = arena.allocate(stalled, kib);
  void* const large = arena.allocate(stalled, 8 * mib);
  gate held_back(stalled);
  arena.deallocate(stalled, small);
  arena.deallocate(stalled, large);
  held_back.open_after_ms(50);
  EXPECT_NO_THROW(buffer<char>(own, arena, 16 * mib));
}

class Pause : public stall_fixture {};

// The copies take a second for every 50 GB, and a blocked one stands for them.
TEST_F(Pause, ItsCopiesHoldUpNoOtherArena) {
  SKIP_ON_GPU();
  const budget shared(16 * mib);
  const device_arena sleeper({.budget = shared});
  const device_arena lender({.budget = shared});
  scene<device_arena> here(device_arena({.budget = shared}));
  const buffer<char> weights(here.own, sleeper, 2 * mib);
  for (const bool resumes : {false, true}) {
    SCOPED_TRACE(resumes ? "resume" : "pause");
    here.resource.trim();
    lender.deallocate_sync(lender.allocate_sync(12 * mib));
    sim::block_named("cuMemcpyAsync");
    here.caller.start([&] { resumes ? sleeper.resume() : sleeper.pause(); });
    EXPECT_TRUE(eventually([] { return sim::blocked_calls() == 1; }));
    here.bystander.start([&] {
      const stream short_lived;
      const buffer<char> borrowed(short_lived, here.resource, 10 * mib);
      EXPECT_GT(sleeper.stats().used_bytes, 0U);
    });
    EXPECT_TRUE(here.bystander.finishes());
    sim::unblock();
    here.lift();
  }
}

class ClassicArena : public stall_fixture {};

TEST_F(ClassicArena, GrowthThatTheDriverBlocksHoldsUpNoWarmAllocation) {
  scene<device_arena> here(device_arena({.backing = arena_backing::classic}));
  here.obstruct(hindrance::full_queue);
  here.caller.start([&] { buffer<char>(here.own, here.resource, 8 * mib); });
  EXPECT_TRUE(here.caller.blocks());
  EXPECT_TRUE(here.bystander_allocates());
}

}  // namespace holdfast::test
