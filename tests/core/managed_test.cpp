// The concurrent-access check, and hints.
#include "support/resources.hpp"

namespace holdfast::test {

using managed_resources = ::testing::Types<managed_arena, managed_pool>;
HOLDFAST_SUITE(Managed, managed_resources);

int range_attribute(const void* block, CUmem_range_attribute which) {
  int value = 0;
  CU(cuMemRangeGetAttribute(&value, sizeof value, which, device_pointer(block), 256));
  return value;
}

TYPED_TEST(Managed, WithoutConcurrentAccessItWarnsOnceAndHintsDoNothing) {
  SKIP_ON_GPU();
  in_fresh_process([] {
    sim::set_attribute(0, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, 0);
    EXPECT_TRUE(throws_saying<error>([] { TypeParam({.require_concurrent_access = true}); },
                                     "lacks concurrent managed access"));
    const TypeParam resource({.preferred_location = location::device(0)});
    const managed_arena second({.prefetch = true});
    const auto warnings = take_diagnostics();
    ASSERT_EQ(warnings.size(), 1U);
    EXPECT_NE(warnings[0].find("while any kernel runs will crash"), std::string::npos);
    EXPECT_FALSE(resource.concurrent_access());
    const stream s;
    warm_up(second, s);
    void* const block = resource.allocate(s, mib);
    resource.prefetch(s, block, mib, location::device(0));
    resource.advise(block, mib, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, location::device(0));
    resource.deallocate(s, block, mib);
  });
}

TYPED_TEST(Managed, HintsTakeEffectAndDoNoHarmInACapture) {
  const TypeParam resource;
  const stream s;
  EXPECT_TRUE(resource.concurrent_access());
  void* const block = resource.allocate(s, 2 * mib);
  resource.prefetch(s, block, 2 * mib, location::device(0));
  const native_graph graph(s, [&] {
    resource.prefetch(s, block, 2 * mib, location::host());
    resource.advise(block, 2 * mib, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, location::host());
  });
  synchronize(s);
  if (std::is_same_v<TypeParam, managed_arena>) {  // the driver tells nothing of a pool's ranges
    EXPECT_EQ(range_attribute(block, CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION), 0);
    EXPECT_EQ(range_attribute(block, CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION), CU_DEVICE_CPU);
  }
  resource.deallocate(s, block, 2 * mib);
}

using ManagedArena = fixture;

TEST_F(ManagedArena, PlacesNewMemoryAsAsked) {
  const managed_arena arena({.preferred_location = location::device(0), .prefetch = true});
  void* const block = arena.allocate_sync(mib);
  CU(cuCtxSynchronize());
  EXPECT_EQ(range_attribute(block, CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION), 0);
  EXPECT_EQ(range_attribute(block, CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION), 0);
  arena.deallocate_sync(block, mib);
}

}  // namespace holdfast::test
