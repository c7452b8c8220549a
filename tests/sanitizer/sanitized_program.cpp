// Programs for Compute Sanitizer to judge. CMakeLists.txt has the verdict that each must get.
#include <holdfast/interop/nvtx.hpp>

#include "support/resources.hpp"

namespace holdfast::test {

HOLDFAST_SUITE(AnyArena, arenas);

TYPED_TEST(AnyArena, Correct) {
  const TypeParam arena;
  const stream s;
  load_kernels();
  const auto use_a_temporary = [&](std::uint32_t words) {
    void* const block = arena.allocate(s, 4 * std::size_t{words});
    fill(s, block, 4 * std::size_t{words}, 1);
    launch_add(s, block, block, 1, words);
    arena.deallocate(s, block, 4 * std::size_t{words});
  };
  for (std::uint32_t words = 1; words < 200'000; words += words / 8 + 1) use_a_temporary(words);
  graph replayed = graph::capture(s, [&] {
    use_a_temporary(1000);
    use_a_temporary(10);
  });
  for (int launch = 0; launch < 3; ++launch) {
    replayed.launch(s);
    use_a_temporary(1000);
  }
  replayed = {};
  EXPECT_TRUE(drains(arena));
}

class DeviceArena : public fixture {
 protected:
  // The sanitizer stops the kernel, and with it the context.
  ~DeviceArena() override { std::_Exit(cuStreamSynchronize(s.get()) == CUDA_SUCCESS ? 0 : 1); }

  const device_arena arena;
  const stream s;
  void* const input = arena.allocate(s, kib);
};

TEST_F(DeviceArena, OneByteOverrun) {
  void* const block = arena.allocate(s, kib - 1);
  launch_add(s, block, input, 1, kib / 4);
}

TEST_F(DeviceArena, UseAfterFree) {
  void* const block = arena.allocate(s, kib);
  arena.deallocate(s, block, kib);
  launch_add(s, block, input, 1, 1);
}

}  // namespace holdfast::test
