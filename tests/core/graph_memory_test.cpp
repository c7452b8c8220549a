// A graph keeps its memory, whoever began the capture.
#include <cstring>
#include <optional>

#include "support/resources.hpp"

namespace holdfast::test {

HOLDFAST_SUITE(GraphMemory, all_resources);
HOLDFAST_SUITE(HostGraphMemory, host_resources);

TYPED_TEST(GraphMemory, ScratchOutlivingAndOlderBlocksStayValidForEveryReplay) {
  for (const auto mode : {CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL}) {
    const TypeParam resource;
    const stream s;
    if (!sim::active()) load_kernels();
    const auto move = [&](void* to, const void* from) {
      sim::active() ? copy(s, to, from, mib) : launch_add(s, to, from, 0, mib / 4);
    };
    warm_up(resource, s, mib);
    void* const older = resource.allocate(s, mib);
    void* scratch = nullptr;
    void* outliving = nullptr;
    native_graph graph(
        s,
        [&] {
          move(scratch = resource.allocate(s, mib), older);
          resource.deallocate(s, older, mib);
          move(outliving = resource.allocate(s, mib), scratch);
          resource.deallocate(s, scratch, mib);
        },
        mode);
    EXPECT_EQ(graph.node_count(), 2U);
    for (std::uint8_t replay = 1; replay <= 3; ++replay) {
      if (replay == 2) resource.deallocate(s, outliving, mib);
      resource.trim();
      for (void* block : {older, scratch, outliving}) EXPECT_TRUE(is_kept(resource, s, block));
      fill(s, older, mib, replay);
      graph.launch(s);
      synchronize(s);
      EXPECT_TRUE(holds(outliving, mib, replay));
    }
    EXPECT_EQ(resource.stats().graph_bytes, 3 * mib);
    graph.destroy();
    EXPECT_TRUE(drains(resource));
  }
}

TYPED_TEST(GraphMemory, ClonesParentsExecutablesAndLaunchesEachKeepIt) {
  const TypeParam resource;
  const stream s;
  const stream other;
  void* scratch = nullptr;
  native_graph original(s, [&] {
    fill(s, scratch = resource.allocate(s, mib), mib, 1);
    resource.deallocate(s, scratch, mib);
  });
  CUgraph handle = nullptr;
  CU(cuGraphClone(&handle, original.get()));
  native_graph clone(handle);
  original.destroy();
  EXPECT_TRUE(is_kept(resource, other, scratch));

  CU(cuGraphCreate(&handle, 0));
  native_graph parent(handle);
  CUgraphNode child = nullptr;
  CU(cuGraphAddChildGraphNode(&child, parent.get(), nullptr, 0, clone.get()));
  clone.destroy();
  EXPECT_TRUE(is_kept(resource, other, scratch));

  CUgraphExec second = nullptr;
  CU(cuGraphInstantiate(&second, parent.get(), 0));
  parent.launch(s);
  synchronize(s);
  parent.destroy();
  EXPECT_TRUE(is_kept(resource, other, scratch));

  gate stall(s);
  CU(cuGraphLaunch(second, s.get()));
  CU(cuGraphExecDestroy(second));
  EXPECT_TRUE(is_kept(resource, other, scratch));
  stall.open();
  synchronize(s);
  EXPECT_TRUE(drains(resource));
}

TYPED_TEST(GraphMemory, ItOutlivesTheResourcesLastHandle) {
  const stream s;
  const sim::live_objects before = sim::live();
  {
    std::optional<TypeParam> resource(std::in_place);
    void* scratch = nullptr;
    native_graph graph(s, [&] {
      fill(s, scratch = resource->allocate(s, mib), mib, 4);
      resource->deallocate(s, scratch, mib);
      resource.reset();
    });
    graph.launch(s);
    synchronize(s);
    EXPECT_TRUE(holds(scratch, mib, 4));
  }
  // Segments go back only with a wait for the device, which is left to a call that may make one.
  constexpr bool needs_a_call =
      std::is_same_v<TypeParam, pinned_arena> || std::is_same_v<TypeParam, managed_arena>;
  EXPECT_TRUE(eventually([&] {
    if (needs_a_call) device_arena().trim();
    return sim::live() == before;
  }));
}

TYPED_TEST(GraphMemory, AnOlderBlockWaitsForEarlierWorkEvenIfTheGraphNeverRuns) {
  const TypeParam resource;
  const stream s;
  const stream other;
  void* const older = resource.allocate(s, mib);
  gate stall(s);
  fill(s, older, mib, 1);
  native_graph(s, [&] { resource.deallocate(s, older, mib); }).destroy();
  EXPECT_TRUE(eventually([&] { return resource.stats().used_bytes == 0; }));
  EXPECT_TRUE(is_kept(resource, other, older));
  stall.open();
  EXPECT_TRUE(drains(resource));
}

TYPED_TEST(GraphMemory, AUseRecordedInACaptureCoversThatStreamsEarlierWork) {
  const TypeParam resource;
  const stream s;
  const stream side;
  void* const block = resource.allocate_sync(mib);
  const gate stall(side);
  fill(side, block, mib, 1);
  graph::capture(side, [&] { resource.record_use(side, block, mib); });
  resource.deallocate(s, block, mib);
  EXPECT_TRUE(is_kept(resource, s, block));
}

TYPED_TEST(GraphMemory, AnEagerFreeOfAGraphsBlockWaitsForItsStreamToo) {
  const TypeParam resource;
  const stream s;
  const stream other;
  void* output = nullptr;
  native_graph graph(s, [&] { output = resource.allocate(s, mib); });
  gate stall(s);
  fill(s, output, mib, 1);
  resource.deallocate(s, output, mib);
  graph.destroy();
  EXPECT_TRUE(eventually([&] { return resource.stats().used_bytes == 0; }));
  EXPECT_TRUE(is_kept(resource, other, output));
}

TYPED_TEST(GraphMemory, AThousandInvalidatedOrAbandonedCapturesLeakNothing) {
  const TypeParam resource;
  const stream lasting;
  for (int round = 0; round < 1000; ++round) {
    const stream abandoned;
    const stream_ref s = round % 4 == 0 ? abandoned : lasting;
    CU(cuStreamBeginCapture(s.get(), CU_STREAM_CAPTURE_MODE_RELAXED));
    void* const before = resource.allocate(s, mib);
    if (round % 4 == 0) {
      resource.deallocate(s, before, mib);
      continue;
    }
    EXPECT_NE(cuStreamQuery(s.get()), CUDA_SUCCESS);
    resource.deallocate(s, before, mib);
    resource.deallocate(s, resource.allocate(s, kib), kib);
    CUgraph none = nullptr;
    EXPECT_EQ(cuStreamEndCapture(s.get(), &none), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    resource.deallocate(s, resource.allocate(s, kib), kib);  // the program goes on without a graph
  }
  EXPECT_LE(resource.stats().peak_reserved_bytes, 400 * mib);
  EXPECT_TRUE(drains(resource));
}

TYPED_TEST(GraphMemory, AnAttachedWorkspaceReturnsWhenTheLastGraphDies) {
  const TypeParam resource;
  const stream s;
  void* const workspace = resource.allocate(s, mib);
  const auto use = [&] { fill(s, workspace, mib, 1); };
  native_graph during(s, [&] {
    use();
    resource.attach(s, workspace, mib);
  });
  native_graph afterwards(s, use);
  resource.attach(afterwards.get(), workspace, mib);
  graph owning = graph::capture(s, use);
  resource.attach(owning, workspace, mib);
  EXPECT_THROW(resource.attach(s, workspace, mib), std::invalid_argument);
  resource.deallocate(s, workspace, mib);
  during.destroy();
  EXPECT_TRUE(is_kept(resource, s, workspace));
  owning = {};
  EXPECT_TRUE(is_kept(resource, s, workspace));
  EXPECT_EQ(resource.stats().graph_bytes, mib);
  afterwards.destroy();
  EXPECT_TRUE(drains(resource));
}

TYPED_TEST(GraphMemory, ASyncAllocationInACaptureIsNotThatCapturesScratch) {
  const TypeParam resource;
  const stream s;
  const native_graph graph(s, [&] {
    void* const scratch = resource.allocate(s, mib);
    resource.deallocate(s, scratch, mib);
    void* const workspace = resource.allocate_sync(mib);
    EXPECT_FALSE(overlap(workspace, mib, scratch, mib));
    resource.deallocate_sync(workspace, mib);
  });
}

TYPED_TEST(GraphMemory, ACaptureNeverGetsABlockThatQueuedWorkUses) {
  const TypeParam resource;
  const stream s;
  warm_up(resource, s, mib);
  void* const busy = resource.allocate(s, mib);
  const gate stall(s);
  resource.deallocate(s, busy, mib);
  const native_graph graph(s, [&] { EXPECT_TRUE(is_kept(resource, s, busy)); });
}

CUgraph conditional_on_true(CUgraph body) {
  CUgraph outer = nullptr;
  CU(cuGraphCreate(&outer, 0));
  CUgraphNodeParams node{};
  node.type = CU_GRAPH_NODE_TYPE_CONDITIONAL;
  node.conditional.type = CU_GRAPH_COND_TYPE_IF;
  node.conditional.size = 1;
  node.conditional.ctx = driver::current_context();
  CU(HARDWARE_ONLY(cuGraphConditionalHandleCreate)(
      &node.conditional.handle, outer, node.conditional.ctx, 1, CU_GRAPH_COND_ASSIGN_DEFAULT));
  CUgraphNode added = nullptr;
  CU(HARDWARE_ONLY(cuGraphAddNode)(&added, outer, nullptr, nullptr, 0, &node));
  CU(cuGraphAddChildGraphNode(&added, node.conditional.phGraph_out[0], nullptr, 0, body));
  return outer;
}

TYPED_TEST(GraphMemory, AGraphThatAllocatedCanBeAConditionalBody) {
  SKIP_WITHOUT_GPU();
  const TypeParam resource;
  const stream s;
  load_kernels();
  void* const result = resource.allocate_sync(4);
  fill(s, result, 4, 0);
  void* scratch = nullptr;
  {
    native_graph body(s, [&] {
      launch_add(s, scratch = resource.allocate(s, mib), result, 0x01010101, 1);
      launch_add(s, result, scratch, 0x01010101, 1);
      resource.deallocate(s, scratch, mib);
    });
    native_graph outer(conditional_on_true(body.get()));
    body.destroy();
    EXPECT_TRUE(is_kept(resource, s, scratch));
    outer.launch(s);
    synchronize(s);
  }
  EXPECT_TRUE(holds(result, 4, 2));
  resource.deallocate_sync(result, 4);
  EXPECT_TRUE(drains(resource));
}

TYPED_TEST(HostGraphMemory, StagingThatTheCpuFilledIsNeverReusedInTheCapture) {
  const TypeParam resource;
  const device_arena gpu;
  const stream s;
  auto* const uploaded = static_cast<char*>(gpu.allocate_sync(2 * kib));
  native_graph graph(s, [&] {
    for (const int half : {0, 1}) {
      void* const staging = resource.allocate(s, kib);
      std::memset(staging, half + 1, kib);
      copy(s, uploaded + half * 1024, staging, kib);
      resource.deallocate(s, staging, kib);
    }
  });
  graph.launch(s);
  synchronize(s);
  EXPECT_TRUE(holds(uploaded, kib, 1) && holds(uploaded + kib, kib, 2));
  gpu.deallocate_sync(uploaded, 2 * kib);
}

}  // namespace holdfast::test
