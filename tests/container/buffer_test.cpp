#include <holdfast/container/buffer.hpp>

#include <algorithm>
#include <array>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "support/resources.hpp"

namespace holdfast::test {
namespace {

template <class B>
concept cpu_can_touch =
    requires(B& b) { b[0]; } || requires(const B& b) { b[0]; } || requires(B& b) { b.begin(); } ||
    requires(const B& b) { b.begin(); } || std::is_constructible_v<std::span<const int>, B&>;
template <class T>
concept can_be_element = requires { typename buffer<T>; };

static_assert(!cpu_can_touch<buffer<int>>);
static_assert(cpu_can_touch<pinned_buffer<int>> && cpu_can_touch<managed_buffer<int>>);
static_assert(std::ranges::contiguous_range<const pinned_buffer<int>>);
static_assert(!std::is_constructible_v<pinned_buffer<int>, stream&, device_arena, std::size_t>);
static_assert(!std::is_constructible_v<managed_buffer<int>, stream&, any_device_resource, int>);
static_assert(!std::is_copy_constructible_v<buffer<int>>);
static_assert(std::is_nothrow_move_constructible_v<buffer<int>>);
static_assert(!can_be_element<std::string> && !can_be_element<const int>);

template <class Stream>
concept can_be_kept = std::is_constructible_v<buffer<int>, Stream, device_arena, std::size_t> ||
                      requires(buffer<int> b) { b.set_stream(std::declval<Stream>()); };
static_assert(can_be_kept<const stream&> && can_be_kept<stream_ref> && can_be_kept<CUstream>);
static_assert(!can_be_kept<stream> && !can_be_kept<const stream> && !can_be_kept<int>);

template <class T, memory_kind Kind>
std::vector<T> elements(const buffer<T, Kind>& from) {
  std::vector<T> seen(from.size());
  from.copy_to(seen);
  synchronize(from.stream());
  return seen;
}

template <class T, memory_kind Kind>
bool is_all(const buffer<T, Kind>& from, const T& value) {
  return std::ranges::all_of(elements(from), [&](const T& each) { return each == value; });
}

HOLDFAST_SUITE(BufferOn, all_resources);

TYPED_TEST(BufferOn, OwnsABlockOfTheResource) {
  const TypeParam source;
  const stream s;
  {
    buffer<int> numbers(s, source, mib);
    EXPECT_EQ(source.stats().used_bytes, 4 * mib);
    numbers.fill(0x01020304);
    numbers.resize(2 * mib);
    numbers.resize(mib);
    EXPECT_TRUE(is_all(numbers, 0x01020304));
  }
  EXPECT_TRUE(drains(source));
}

TYPED_TEST(BufferOn, LivesAndDiesInACapture) {
  const TypeParam source;
  const stream s;
  pinned_buffer<double> result(s, pinned_arena(), 1000);
  native_graph recorded(s, [&] {
    buffer<double> scratch(s, source, 1000);
    scratch.fill(0.1);
    scratch.resize(5000);
    scratch.copy_to(result);
  });
  EXPECT_GE(source.stats().graph_bytes, 5000 * sizeof(double));
  for (int launch = 0; launch < 2; ++launch) {
    std::ranges::fill(result, 0.0);
    recorded.launch(s);
    s.synchronize();
    EXPECT_EQ(std::ranges::count(result, 0.1), 1000);
  }
  recorded.destroy();
  EXPECT_TRUE(drains(source));
}

class Buffer : public fixture {
 protected:
  template <class T>
  void check_fill(const T& value, std::size_t count) {
    buffer<T> filled(s, gpu, count + 1);
    filled.fill(T{});
    filled.resize(count);
    filled.fill(value);
    EXPECT_TRUE(is_all(filled, value)) << count << " of " << sizeof(T) << " bytes";
    filled.resize(count + 1);
    EXPECT_TRUE(elements(filled).back() == T{});
  }

  const device_arena gpu;
  const stream s;
  const stream other;
};

TEST_F(Buffer, FillsWithElementsOfAnySize) {
  for (const std::size_t count : {1UL, 7UL, 100'001UL}) {
    check_fill<char>('x', count);
    check_fill<short>(0x0102, count);
    check_fill(1.5F, count);
    check_fill(-1L, count);
    check_fill(0x0102030401020304L, count);
    check_fill(0.1, count);
    check_fill(std::array<char, 3>{1, 2, 3}, count);
    check_fill(std::array<short, 3>{1, 2, 1}, count);
    check_fill(std::array{1, 2, 3}, count);
    check_fill(std::pair{1, 2}, count);
  }
}

TEST_F(Buffer, RefusesACountThatOverflows) {
  constexpr std::size_t wraps_to_one = unlimited / sizeof(long) + 2;
  EXPECT_THROW(buffer<long>(s, gpu, wraps_to_one), out_of_memory);
  buffer<long> kept(s, gpu, 3);
  kept.fill(7);
  EXPECT_THROW(kept.resize(wraps_to_one), out_of_memory);
  ASSERT_EQ(kept.size(), 3U);
  EXPECT_TRUE(is_all(kept, 7L));
}

TEST_F(Buffer, CopiesPartsAndRefusesWhatDoesNotFit) {
  buffer<int> numbers(s, gpu, 4);
  numbers.fill(0);
  std::vector part{1, 2};
  numbers.copy_from(part, 1);
  EXPECT_THROW(numbers.copy_from(part, 3), std::out_of_range);
  EXPECT_THROW(numbers.copy_to(part, unlimited), std::out_of_range);
  EXPECT_THROW(numbers.copy_from(buffer<int>(s, gpu, 5)), std::out_of_range);
  EXPECT_EQ(elements(numbers), (std::vector{0, 1, 2, 0}));
  numbers.copy_to(part, 2);
  s.synchronize();
  EXPECT_EQ(part, (std::vector{2, 0}));
}

TEST_F(Buffer, MayBeEmptyAndShrinks) {
  buffer<int> numbers(s, gpu);
  numbers.fill(1);
  EXPECT_EQ(numbers.data(), nullptr);
  numbers.resize(mib);
  numbers.fill(5);
  numbers.resize(64);
  EXPECT_EQ(numbers.capacity(), mib);
  numbers.shrink_to_fit();
  EXPECT_EQ(gpu.stats().used_bytes, 256U);
  EXPECT_TRUE(is_all(numbers, 5));
  numbers.resize(0);
  numbers.shrink_to_fit();
  EXPECT_TRUE(drains(gpu));
}

TEST_F(Buffer, ReservesWithoutChangingItsElements) {
  buffer<int> numbers(s, gpu, 3);
  numbers.fill(5);
  numbers.reserve(1000);
  const int* const block = numbers.data();
  numbers.reserve(1);
  EXPECT_EQ(numbers.capacity(), 1000U);
  EXPECT_EQ(elements(numbers), std::vector(3, 5));
  numbers.resize(1000);
  EXPECT_EQ(numbers.data(), block);
}

TEST_F(Buffer, ByDefaultIsEmptyUntilItIsAssigned) {
  std::vector<buffer<int>> columns(2);
  buffer<int>& first = columns[0];
  first.fill(1);
  first.record_use(other);
  first.set_stream(s);
  first.resize(0);
  EXPECT_TRUE(throws_saying<std::logic_error>([&] { first.resize(1); }, "has no resource"));
  first = buffer<int>(s, gpu, 1);
  first.resize(2);
  first = {};
  EXPECT_TRUE(drains(gpu));
}

TEST_F(Buffer, ReleasesItsBlockToTheCaller) {
  int* block = nullptr;
  {
    buffer<int> numbers(s, gpu, 64);
    block = numbers.release();
    EXPECT_EQ(numbers.capacity() + numbers.size(), 0U);
  }
  EXPECT_EQ(gpu.stats().used_bytes, 256U);
  gpu.deallocate(s, block);
  EXPECT_TRUE(drains(gpu));
}

TEST_F(Buffer, APerThreadStreamStaysThatOfTheThreadThatGaveIt) {
  std::optional<buffer<char>> first(std::in_place, CU_STREAM_PER_THREAD, gpu, mib);
  const void* const block = first->data();
  gate stalled(CU_STREAM_PER_THREAD);
  first->fill(1);
  on_other_thread([&] {
    use_device();
    first->fill(2);
    first.reset();
    EXPECT_TRUE(is_kept(gpu, s, block));
    stalled.open_after_ms(30);
    synchronize(CU_STREAM_PER_THREAD);
  });
  synchronize(CU_STREAM_LEGACY);
  EXPECT_TRUE(holds(block, mib, 2));
}

TEST_F(Buffer, KeepsItsStreamsId) {
  buffer<int> numbers(s, gpu);
  EXPECT_EQ(numbers.stream().known_id(), stream_ref(s).known_id());
  numbers.set_stream(stream_ref(other));
  EXPECT_EQ(numbers.stream().known_id(), stream_ref(other).known_id());
}

TEST_F(Buffer, HonoursTheAlignmentOfItsElements) {
  struct alignas(8192) page {};
  const buffer<char> before(s, gpu, 1);
  EXPECT_EQ(device_pointer(buffer<page>(s, gpu, 1).data()) % alignof(page), 0U);
}

TEST_F(Buffer, MovesWithItsStreamAndKeepsItsResourceAlive) {
  buffer<int> target(s, gpu, 100);
  {
    buffer<int> first(other, device_arena(), 10);
    first.fill(3);
    buffer<int> second(std::move(first));
    target = std::move(second);
  }
  EXPECT_EQ(gpu.stats().used_bytes, 0U);
  EXPECT_EQ(target.resource().stats().used_bytes, 256U);
  EXPECT_EQ(target.stream(), stream_ref(other));
  EXPECT_EQ(elements(target), std::vector(10, 3));
}

TEST_F(Buffer, WorksOnAThreadWithNoContext) {
  on_other_thread([&] {
    buffer<int> numbers(CU_STREAM_PER_THREAD, gpu, 10);
    numbers.fill(4);
    numbers.set_stream(s);
    EXPECT_EQ(driver::current_context(), nullptr);
    use_device();
    EXPECT_TRUE(is_all(numbers, 4));
  });
}

TEST_F(Buffer, ItsNewStreamWaitsForTheOld) {
  buffer<int> numbers(s, gpu, 1000);
  numbers.fill(1);
  s.synchronize();
  gate stalled(s);
  numbers.fill(2);
  numbers.set_stream(other);
  stalled.open_after_ms(30);
  EXPECT_TRUE(is_all(numbers, 2));
}

TEST_F(Buffer, ACopyFollowsTheSourcesWork) {
  buffer<int> from(other, gpu, 1000);
  buffer<int> to(s, gpu, 1000);
  from.fill(1);
  other.synchronize();
  gate stalled(other);
  from.fill(2);
  to.copy_from(from);
  stalled.open_after_ms(30);
  EXPECT_TRUE(is_all(to, 2));
}

TEST_F(Buffer, ACopyPrecedesTheSourcesLaterWork) {
  buffer<int> from(other, gpu, 1000);
  buffer<int> to(s, gpu, 1000);
  from.fill(1);
  gate stalled(s);
  to.copy_from(from);
  from.fill(2);
  stalled.open_after_ms(30);
  other.synchronize();
  EXPECT_TRUE(is_all(to, 1));
}

TEST_F(Buffer, ItsFreeWaitsForARecordedUse) {
  std::optional<buffer<char>> shared(std::in_place, s, gpu, mib);
  const void* block = shared->data();
  gate stalled(other);
  shared->record_use(other);
  shared.reset();
  EXPECT_TRUE(is_kept(gpu, s, block));
}

TEST_F(Buffer, RefusesToBeOrderedIntoACaptureAndLeavesItValid) {
  buffer<int> outside(other, gpu, 10);
  buffer<int> inside(s, gpu, 10);
  native_graph recorded(s, [&] {
    EXPECT_TRUE(throws_saying<error>([&] { outside.set_stream(s); }, "edge of a capture"));
    EXPECT_TRUE(throws_saying<error>([&] { inside.copy_from(outside); }, "edge of a capture"));
    EXPECT_TRUE(throws_saying<error>([&] { outside.copy_from(inside); }, "edge of a capture"));
  });
  EXPECT_EQ(recorded.node_count(), 0U);
  EXPECT_EQ(outside.stream(), stream_ref(other));
}

TEST_F(Buffer, ForksAndJoinsACapture) {
  buffer<int> result(s, gpu, 10);
  graph::capture(s, [&] {
    buffer<int> side(s, gpu, 10);
    side.set_stream(other);
    side.fill(6);
    result.copy_from(side);
    side.set_stream(s);
  }).launch(s);
  EXPECT_TRUE(is_all(result, 6));
}

TEST_F(Buffer, AGraphKeepsAnAttachedBuffer) {
  for (int way = 0; way < 3; ++way) {
    std::optional<buffer<char>> older(std::in_place, s, gpu, mib);
    const void* block = older->data();
    older->resize(1);
    graph recorded = graph::capture(s, [&] {
      older->fill(1);
      if (way == 0) older->attach(s);
    });
    if (way == 1) older->attach(recorded);
    if (way == 2) older->attach(recorded.get());
    older.reset();
    EXPECT_TRUE(is_kept(gpu, s, block)) << way;
    recorded = {};
    EXPECT_TRUE(drains(gpu));
  }
}

TEST_F(Buffer, ADefaultStreamStaysThatOfTheDeviceOnWhichItWasGiven) {
  if (device_count() < 2) GTEST_SKIP() << "needs two devices";
  std::optional<buffer<char>> first(std::in_place, CU_STREAM_LEGACY, gpu, mib);
  const void* const block = first->data();
  gate stall(CU_STREAM_LEGACY);
  use_device(1);
  first->fill(1);
  first.reset();
  synchronize(CU_STREAM_LEGACY);
  use_device(0);
  const buffer<char> second(s, gpu, mib);
  EXPECT_NE(second.data(), block);
  stall.open();
  synchronize(CU_STREAM_LEGACY);
  EXPECT_TRUE(holds(block, mib, 1));
}

TEST_F(Buffer, AResizeThatCannotCopyChangesNothing) {
  SKIP_ON_GPU();
  buffer<int> numbers(s, gpu, 64);
  numbers.fill(8);
  sim::fail_named("cuMemcpyAsync", 1, CUDA_ERROR_UNKNOWN);
  EXPECT_THROW(numbers.resize(1000), error);
  EXPECT_EQ(gpu.stats().used_bytes, 256U);
  EXPECT_EQ(elements(numbers), std::vector(64, 8));
}

}  // namespace
}  // namespace holdfast::test
