// Thrust and CUB share a file, because nvcc takes so long over their headers.
#include <thrust/device_vector.h>
#include <thrust/scan.h>
#include <thrust/sort.h>

#include <algorithm>
#include <cub/device/device_reduce.cuh>
#include <cuda/std/span>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include <holdfast/interop/cub.hpp>
#include <holdfast/interop/thrust.hpp>

#include "support/resources.hpp"

namespace holdfast::test {
namespace {

constexpr int count = 50'000;
constexpr int total = count / 2 * (count - 1);

static_assert(resource<checking<device_pool>> && resource<tracing<any_device_resource>>);
static_assert(!std::is_convertible_v<buffer<int>&, std::span<int>>);
static_assert(!std::is_convertible_v<const buffer<int>&, std::span<const int>>);
static_assert(std::is_convertible_v<pinned_buffer<int>&, std::span<int>>);

__global__ void count_down(cuda::std::span<int> numbers) {
  numbers[threadIdx.x] = static_cast<int>(numbers.size() - threadIdx.x);
}

class Algorithms : public fixture {
 protected:
  void SetUp() override { SKIP_WITHOUT_GPU(); }

  /// Runs `work` on the numbers from `count - 1` down, eagerly and then from a graph. Each time,
  /// the result must pass `check`, and the scratch must have come from the resource that `work`
  /// got.
  void eagerly_and_captured(const std::function<void(const device_arena&, int*)>& work,
                            const std::function<void(const std::vector<int>&)>& check) {
    buffer<int> numbers(s, device_arena(), count + 1);
    const auto run = [&](const std::function<void()>& step) {
      std::vector<int> host(count);
      std::iota(host.rbegin(), host.rend(), 0);
      host.push_back(-1);
      numbers.copy_from(host);
      step();
      numbers.copy_to(host);
      s.synchronize();
      check(host);
    };
    const device_arena eager;
    run([&] { work(eager, numbers.data()); });
    EXPECT_GT(eager.stats().peak_used_bytes, 0U);
    EXPECT_TRUE(drains(eager));

    const device_arena captured;
    native_graph recorded(s, [&] { work(captured, numbers.data()); });
    EXPECT_GT(captured.stats().graph_bytes, 0U);
    for (int launch = 0; launch < 2; ++launch) run([&] { recorded.launch(s); });
    recorded.destroy();
    EXPECT_TRUE(drains(captured));
  }

  static void is_summed(const std::vector<int>& result) { EXPECT_EQ(result[count], total); }

  const stream s;
};

TEST_F(Algorithms, ThrustSorts) {
  eagerly_and_captured([&](const device_arena& gpu,
                           int* data) { thrust::sort(thrust_policy(s, gpu), data, data + count); },
                       [](const std::vector<int>& result) {
                         for (int i = 0; i < count; ++i) ASSERT_EQ(result[i], i);
                       });
}

TEST_F(Algorithms, ABufferIsASpanAndARange) {
  const device_arena gpu;
  buffer<int> numbers(s, gpu, 3);
  pinned_buffer<int> seen(s, pinned_arena(), 3);
  count_down<<<1, 3, 0, s.get()>>>(numbers);
  thrust::sort(thrust_policy(s, gpu), numbers.begin(), numbers.end());
  seen.copy_from(numbers);
  s.synchronize();
  EXPECT_EQ(std::vector(seen.begin(), seen.end()), (std::vector{1, 2, 3}));
}

TEST_F(Algorithms, ThrustScans) {
  eagerly_and_captured(
      [&](const device_arena& gpu, int* data) {
        thrust::inclusive_scan(thrust_policy(s, gpu), data, data + count, data);
      },
      [](const std::vector<int>& result) { EXPECT_EQ(result[count - 1], total); });
}

TEST_F(Algorithms, ThrustPassesOnOutOfMemory) {
  buffer<int> numbers(s, device_arena(), 4 * mib);
  const device_arena small({.limit = 2 * mib});
  EXPECT_THROW(thrust::sort(thrust_policy(s, small), numbers.data(), numbers.data() + 4 * mib),
               std::bad_alloc);
}

TEST_F(Algorithms, CubTakesScratchInTwoCalls) {
  eagerly_and_captured(
      [&](const device_arena& gpu, int* data) {
        const auto sum = [&](void* scratch, std::size_t& bytes) {
          return cub::DeviceReduce::Sum(scratch, bytes, data, data + count, count, s.get());
        };
        EXPECT_EQ(with_cub_scratch(s, gpu, sum), cudaSuccess);
      },
      is_summed);
}

TEST_F(Algorithms, CubTakesScratchFromItsEnvironment) {
#if CCCL_VERSION < 3001000
  GTEST_SKIP() << "CUB has environments from CCCL 3.1; see HOLDFAST_CCCL_INCLUDE_DIR";
#else
  const auto sum_in = [](int* data, const auto& env) {
    EXPECT_EQ(cub::DeviceReduce::Sum(data, data + count, count, env), cudaSuccess);
  };
  eagerly_and_captured([&](const device_arena& gpu, int* data) { sum_in(data, cub_env(s, gpu)); },
                       is_summed);
  eagerly_and_captured(
      [&](const device_arena& gpu, int* data) {
        const cccl_resource wrapped(gpu);
        sum_in(data, cuda::std::execution::env{cuda::stream_ref(s.get()), wrapped});
      },
      is_summed);
#endif
}

TEST_F(Algorithms, AThrustVectorLivesInTheResource) {
  const device_arena gpu;
  {
    thrust::device_vector<int, thrust_allocator<int>> numbers(mib, 3,
                                                              thrust_allocator<int>(s, gpu));
    EXPECT_EQ(gpu.stats().used_bytes, 4 * mib);
    numbers.push_back(4);
    EXPECT_EQ(numbers.front() + numbers.back(), 7);
  }
  EXPECT_TRUE(drains(gpu));
}

TEST_F(Algorithms, AThrustVectorGetsNoBlockThatItsStreamStillUses) {
  using vector = thrust::device_vector<int, thrust_allocator<int>>;
  const device_arena gpu;
  const thrust_allocator<int> allocator(s, gpu);
  for (int i = 0; i < 100; ++i) vector(64, 0, allocator).clear();
  gate stalled(s);
  {
    vector first(64, 0, allocator);
    fill(s, first.data().get(), 256, 1);
  }
  const vector second(64, 0, allocator);
  stalled.open();
  s.synchronize();
  EXPECT_TRUE(holds(second.data().get(), 256, 0));
}

}  // namespace
}  // namespace holdfast::test
