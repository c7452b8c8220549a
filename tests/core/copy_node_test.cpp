// Reading and changing copy nodes.
#include <array>

#include "support/resources.hpp"

namespace holdfast::test {

class CopyNodes : public fixture {
 protected:
  /// Three blocks of one resource.
  struct blocks {
    template <class Resource>
    explicit blocks(const Resource& resource)
        : all(resource.allocate_sync(3 * kib),
              [resource](void* block) { resource.deallocate_sync(block, 3 * kib); }) {}

    char* operator[](std::size_t index) const {
      return static_cast<char*>(all.get()) + index * kib;
    }

    std::shared_ptr<void> all;
  };

  ~CopyNodes() override { cuCtxSynchronize(); }

  void reset(const blocks& each) const {
    for (std::uint8_t i = 0; i < 3; ++i) fill(s, each[i], kib, i);
  }

  const stream s;
  const blocks mapped{device_arena()};
  const blocks registered{pinned_arena()};
};

TEST_F(CopyNodes, EveryPairOfResourcesCanReplaceEachOther) {
  const std::array kinds{mapped,
                         registered,
                         blocks(managed_arena()),
                         blocks(device_pool()),
                         blocks(pinned_pool()),
                         blocks(managed_pool())};
  for (const blocks& first : kinds) {
    for (const blocks& second : kinds) {
      SCOPED_TRACE(std::to_string(&first - kinds.data()) + " to " +
                   std::to_string(&second - kinds.data()));
      graph g = graph::capture(s, [&] { copy(s, first[0], first[1], 100); });
      const auto run_and_expect = [&](const char* destination, std::size_t bytes,
                                      std::uint8_t value) {
        reset(first);
        reset(second);
        g.launch(s);
        synchronize(s);
        EXPECT_TRUE(holds(destination, bytes, value) && holds(destination + bytes, kib - bytes, 0));
      };
      run_and_expect(first[0], 100, 1);
      const copy_node node = g.copy_nodes().at(0);
      g.update(node, {.source = second[2]});
      run_and_expect(first[0], 100, 2);
      g.update(node, {.bytes = 300});
      run_and_expect(first[0], 300, 2);
      g.update(node, {.destination = second[0]});
      run_and_expect(second[0], 300, 2);
      EXPECT_EQ(node.describe().source.type, CU_MEMORYTYPE_UNIFIED);
    }
  }
}

TEST_F(CopyNodes, AnExecutableFromAnEarlierGraphIsUpdatedInPlace) {
  const auto capture = [&] {
    return graph::capture(s, [&] { copy(s, mapped[0], mapped[1], 100); });
  };
  graph g = capture();
  g.launch(s);
  g.update(capture());
  const std::uint64_t instantiations = sim::calls("cuGraphInstantiateWithFlags");
  g.update(g.copy_nodes().at(0), {.source = mapped[2]});
  synchronize(s);
  reset(mapped);
  g.launch(s);
  EXPECT_EQ(sim::calls("cuGraphInstantiateWithFlags"), instantiations);
  synchronize(s);
  EXPECT_TRUE(holds(mapped[0], 100, 2));
}

TEST_F(CopyNodes, ANativeExecutableFollowsItsNodeOrAWholeGraphUpdate) {
  native_graph g(s, [&] {
    fill(s, mapped[2], 4, 2);
    copy(s, mapped[0], mapped[1], 100);
  });
  ASSERT_EQ(copy_nodes(g.get()).size(), 1U);
  const copy_node node = copy_nodes(g.get())[0];
  EXPECT_TRUE(to_string(node).starts_with("copy 100 bytes from unified 0x"));
  EXPECT_EQ(node.describe().destination.address, mapped[0]);
  node.update(g.executable(), {.source = mapped[2]});
  node.update(g.executable(), {.bytes = 200});
  reset(mapped);
  g.launch(s);
  synchronize(s);
  EXPECT_TRUE(holds(mapped[0], 200, 2));

  node.update({.source = mapped[1]});
  CUgraphExecUpdateResultInfo result{};
  CU(cuGraphExecUpdate(g.executable(), g.get(), &result));
  g.launch(s);
  synchronize(s);
  EXPECT_TRUE(holds(mapped[0], 200, 1));
}

TEST_F(CopyNodes, ANativeExecutablesRefusalNamesTheFamilyAndChangesNothing) {
  native_graph g(s, [&] { copy(s, mapped[0], mapped[1], 100); });
  const copy_node node = copy_nodes(g.get()).at(0);
  EXPECT_TRUE(throws_saying<error>([&] { node.update(g.executable(), {.source = registered[2]}); },
                                   "another memory family"));
  EXPECT_THROW(node.update({.bytes = 0}), std::invalid_argument);
  EXPECT_THROW(node.update({.destination = nullptr}), std::invalid_argument);
  EXPECT_EQ(node.describe().source.address, mapped[1]);
}

TEST_F(CopyNodes, TypedOperandsKeepTheirTypesAndOtherShapesAreRefused) {
  CUDA_MEMCPY3D plain{};
  plain.srcMemoryType = CU_MEMORYTYPE_HOST;
  plain.srcHost = registered[1];
  plain.dstMemoryType = CU_MEMORYTYPE_DEVICE;
  plain.dstDevice = device_pointer(mapped[0]);
  plain.WidthInBytes = 64;
  plain.Height = plain.Depth = 1;
  CUgraph handle = nullptr;
  CU(cuGraphCreate(&handle, 0));
  native_graph g(handle);
  const auto add = [&](const CUDA_MEMCPY3D& shape) {
    CUgraphNode node = nullptr;
    CU(cuGraphAddMemcpyNode(&node, handle, nullptr, 0, &shape, driver::current_context()));
    return copy_node(node);
  };
  const copy_node typed = add(plain);
  typed.update(g.executable(), {.source = registered[2], .bytes = 128});
  reset(mapped);
  reset(registered);
  g.launch(s);
  synchronize(s);
  EXPECT_TRUE(holds(mapped[0], 128, 2));
  EXPECT_NE(to_string(typed).find("from host 0x"), std::string::npos);
  EXPECT_NE(to_string(typed).find("to device 0x"), std::string::npos);

  const auto expect_refusal = [&](const CUDA_MEMCPY3D& shape, const char* words) {
    const copy_node node = add(shape);
    EXPECT_TRUE(throws_saying<std::invalid_argument>([&] { node.update({.bytes = 8}); }, words));
    EXPECT_EQ(node.describe().bytes, 64U);
    return to_string(node);
  };
  CUDA_MEMCPY3D shape = plain;
  shape.srcXInBytes = 16;
  expect_refusal(shape, "offset");
  shape = plain;
  shape.srcPitch = shape.dstPitch = 128;
  expect_refusal(shape, "pitched");
  shape.Height = 2;
  EXPECT_TRUE(expect_refusal(shape, "multidimensional").starts_with("copy 64 x 2 x 1 bytes"));
  if (sim::active()) return;  // it has no arrays

  const CUDA_ARRAY_DESCRIPTOR row{64, 1, CU_AD_FORMAT_UNSIGNED_INT8, 1};
  shape = plain;
  shape.dstMemoryType = CU_MEMORYTYPE_ARRAY;
  CU(HARDWARE_ONLY(cuArrayCreate)(&shape.dstArray, &row));
  EXPECT_NE(expect_refusal(shape, "array copy").find("to array 0x"), std::string::npos);
  g.destroy();
  CU(HARDWARE_ONLY(cuArrayDestroy)(shape.dstArray));
}

}  // namespace holdfast::test
