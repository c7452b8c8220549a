#include <cstdint>
#include <string>
#include <tuple>

#include "helpers.hpp"

namespace holdfast::test {
namespace {

class CResources : public fixture, public ::testing::WithParamInterface<std::tuple<int, int>> {
 protected:
  owned_resource owner = create(std::get<0>(GetParam()), std::get<1>(GetParam()), 64 * mib);
  holdfast_resource* resource = owner.get();
  stream s;
};

INSTANTIATE_TEST_SUITE_P(All, CResources,
                         ::testing::Combine(::testing::Values(HOLDFAST_DEVICE, HOLDFAST_PINNED,
                                                              HOLDFAST_MANAGED),
                                            ::testing::Values(HOLDFAST_ARENA, HOLDFAST_POOL)));

TEST_P(CResources, BlocksHoldDataAndComeBack) {
  void* const ordered = allocate(resource, s.get(), mib);
  void* aligned = nullptr;
  succeed(holdfast_allocate_sync(resource, mib, 64 * kib, &aligned));
  EXPECT_EQ(device_pointer(aligned) % (64 * kib), 0);
  EXPECT_GE(stats_of(resource).used_bytes, 2 * mib);
  fill(s, ordered, mib, 7);
  copy(s, aligned, ordered, mib);
  holdfast_deallocate(resource, s.get(), ordered, mib);
  synchronize(s);
  EXPECT_TRUE(holds(aligned, mib, 7));
  holdfast_deallocate_sync(resource, aligned, mib);
  succeed(holdfast_trim(resource, 0));
  EXPECT_EQ(stats_of(resource).reserved_bytes, 0);
  EXPECT_GE(stats_of(resource).peak_reserved_bytes, 2 * mib);
}

TEST_P(CResources, StructsOfALaterReleaseWorkUnlessTheyAskForMore) {
  struct {
    holdfast_statistics known;
    std::size_t added;
  } figures{{}, 7};
  void* const block = allocate(resource, s.get(), mib);
  succeed(holdfast_stats_sized(resource, &figures.known, sizeof figures));
  EXPECT_EQ(figures.known.used_bytes, mib);
  EXPECT_EQ(figures.added, 0);
  figures.added = 7;
  succeed((holdfast_stats)(resource, &figures.known));  // as a program built on 0.1.0 calls it
  EXPECT_EQ(figures.added, 7);
  EXPECT_EQ(holdfast_stats_sized(resource, &figures.known, 8), HOLDFAST_INVALID_ARGUMENT);
  holdfast_deallocate(resource, s.get(), block, mib);

  struct {
    holdfast_options known;
    std::size_t added;
  } options{};
  holdfast_resource* made = nullptr;
  succeed(holdfast_create_sized(&options.known, sizeof options, &made));
  holdfast_destroy(made);
  options.added = 1;
  EXPECT_EQ(holdfast_create_sized(&options.known, sizeof options, &made),
            HOLDFAST_INVALID_ARGUMENT);
  succeed((holdfast_create)(&options.known, &made));
  holdfast_destroy(made);
}

TEST_P(CResources, AGraphKeepsItsBlocks) {
  void* const older = allocate(resource, s.get(), mib);
  synchronize(s);
  native_graph graph(s, [&] {
    void* const scratch = allocate(resource, s.get(), mib);
    fill(s, scratch, mib, 1);
    holdfast_deallocate(resource, s.get(), scratch, mib);
    succeed(holdfast_record_use(resource, s.get(), older, mib));
  });
  holdfast_deallocate(resource, s.get(), older, mib);
  EXPECT_EQ(stats_of(resource).graph_bytes, 2 * mib);
  graph.destroy();
  EXPECT_TRUE(eventually([&] { return stats_of(resource).graph_bytes == 0; }));
}

TEST_P(CResources, ARefusalClearsTheResult) {
  void* block = &block;
  EXPECT_EQ(holdfast_allocate(resource, s.get(), 65 * mib, 0, &block), HOLDFAST_OUT_OF_MEMORY);
  EXPECT_EQ(block, nullptr);
  EXPECT_NE(std::string(holdfast_last_error()).find("limit 67108864"), std::string::npos);
  EXPECT_EQ(holdfast_allocate_sync(resource, SIZE_MAX, 0, &block), HOLDFAST_OUT_OF_MEMORY);
  EXPECT_EQ(holdfast_allocate(resource, s.get(), 1, 3, &block), HOLDFAST_INVALID_ARGUMENT);
  EXPECT_EQ(allocate(resource, s.get(), 0), nullptr);
  EXPECT_EQ(stats_of(resource).used_bytes, 0);
}

using CApi = fixture;

TEST_F(CApi, AClassicArenaSuitsLegacyIpc) {
  const auto classic = create(HOLDFAST_DEVICE, HOLDFAST_CLASSIC_ARENA);
  const std::uint64_t before = sim::calls("cuMemAlloc");
  void* const block = allocate(classic.get(), nullptr, mib);
  if (sim::active()) {
    EXPECT_GT(sim::calls("cuMemAlloc"), before);
  } else {
    CUipcMemHandle handle{};
    EXPECT_EQ(HARDWARE_ONLY(cuIpcGetMemHandle)(&handle, device_pointer(block)), CUDA_SUCCESS);
  }
  holdfast_deallocate(classic.get(), nullptr, block, mib);
}

TEST_F(CApi, BadOptionsAreRefused) {
  holdfast_resource* made = nullptr;
  for (const holdfast_options& bad :
       {holdfast_options{3, 0, 0, 0, 0, nullptr}, holdfast_options{0, -1, 0, 0, 0, nullptr},
        holdfast_options{0, 0, 0, mib, 2 * mib, nullptr}}) {
    EXPECT_EQ(holdfast_create(&bad, &made), HOLDFAST_INVALID_ARGUMENT);
    EXPECT_EQ(holdfast_last_driver_error(), 0);
  }
  for (const int device : {-2, 99, 256, INT32_MAX}) {
    const holdfast_options missing{0, 0, device, 0, 0, nullptr};
    EXPECT_EQ(holdfast_create(&missing, &made), HOLDFAST_DRIVER_ERROR);
    EXPECT_EQ(holdfast_default(device, &made), HOLDFAST_DRIVER_ERROR);
    EXPECT_EQ(holdfast_last_driver_error(), CUDA_ERROR_INVALID_DEVICE);
  }
  EXPECT_EQ(made, nullptr);
}

TEST_F(CApi, NullArgumentsAreRefused) {
  const auto resource = create();
  void* block = nullptr;
  holdfast_statistics now{};
  for (const holdfast_status status :
       {holdfast_create(nullptr, nullptr), holdfast_default(0, nullptr),
        holdfast_set_default(nullptr), holdfast_allocate(nullptr, nullptr, 1, 0, &block),
        holdfast_allocate(resource.get(), nullptr, 1, 0, nullptr),
        holdfast_allocate_sync(nullptr, 1, 0, &block),
        holdfast_allocate_sync(resource.get(), 1, 0, nullptr),
        holdfast_record_use(nullptr, nullptr, block, 1), holdfast_stats(nullptr, &now),
        holdfast_stats(resource.get(), nullptr), holdfast_trim(nullptr, 0),
        holdfast_grant_access(nullptr, 0)}) {
    EXPECT_EQ(status, HOLDFAST_INVALID_ARGUMENT);
  }
  EXPECT_EQ(stats_of(resource.get()).used_bytes, 0);
  holdfast_destroy(nullptr);
}

TEST_F(CApi, EachThreadHasItsOwnLastError) {
  holdfast_trim(nullptr, 0);
  on_other_thread([] {
    EXPECT_STREQ(holdfast_last_error(), "");
    holdfast_default(99, nullptr);
  });
  EXPECT_STREQ(holdfast_last_error(), "holdfast: `resource` is null");
}

TEST_F(CApi, ABadFreeReachesTheHandler) {
  in_fresh_process([] {
    static std::string heard;
    holdfast_set_diagnostic_handler([](int is_error, const char* message, size_t length) {
      if (is_error != 0) heard.append(message, length);
    });
    int local = 0;
    holdfast_deallocate(create().get(), nullptr, &local, 4);
    holdfast_deallocate_sync(nullptr, &local, 4);
    EXPECT_NE(heard.find("foreign pointer"), std::string::npos);
    EXPECT_NE(heard.find("null resource"), std::string::npos);
  });
}

TEST_F(CApi, AGrantLetsAnotherDeviceIn) {
  SKIP_ON_GPU();
  const auto resource = create();
  void* const block = allocate(resource.get(), nullptr, mib);
  succeed(holdfast_grant_access(resource.get(), 1));
  on_other_thread([&] {
    use_device(1);
    const stream there;
    fill(there, block, mib, 5);
    synchronize(there);
  });
  EXPECT_TRUE(holds(block, mib, 5));
  holdfast_deallocate(resource.get(), nullptr, block, mib);
}

using CApiUpkeep = fixture;

TEST_F(CApiUpkeep, AnArenaFreesByAddressAndItsLimitAndPeaksChange) {
  const owned_resource arena = create(HOLDFAST_DEVICE, HOLDFAST_ARENA, 8 * mib);
  succeed(holdfast_set_limit(arena.get(), 0));
  size_t limit = 1;
  succeed(holdfast_limit(arena.get(), &limit));
  EXPECT_EQ(limit, 0U);
  holdfast_free(arena.get(), nullptr, allocate(arena.get(), nullptr, 16 * mib));
  succeed(holdfast_set_limit(arena.get(), 4 * mib));
  succeed(holdfast_reset_peaks(arena.get()));
  EXPECT_EQ(stats_of(arena.get()).peak_used_bytes, 0U);
  EXPECT_LE(stats_of(arena.get()).peak_reserved_bytes, 4 * mib);
}

TEST_F(CApiUpkeep, APoolRefusesWhatOnlyAnArenaCanDo) {
  const owned_resource pool = create(HOLDFAST_DEVICE, HOLDFAST_POOL);
  EXPECT_EQ(holdfast_set_limit(pool.get(), mib), HOLDFAST_INVALID_ARGUMENT);
  void* const block = allocate(pool.get(), nullptr, mib);
  holdfast_free(pool.get(), nullptr, block);
  EXPECT_EQ(take_diagnostics(), std::vector<std::string>{"holdfast: a pool's free needs the size"});
  holdfast_deallocate(pool.get(), nullptr, block, mib);
  EXPECT_EQ(stats_of(pool.get()).used_bytes, 0U);
}

}  // namespace
}  // namespace holdfast::test
