// holdfast::graph.
#include "core/helpers.hpp"

namespace holdfast::test {

template <class Resource>
class Graph : public fixture {
 protected:
  ~Graph() override {
    gpu.deallocate(s, result, mib);
    EXPECT_TRUE(drains(resource));
  }

  /// A graph that passes `value` to `result` through `scratch`.
  graph relay(std::uint8_t value, int copies = 1) {
    return graph::capture(s, [&] {
      fill(s, scratch = resource.allocate(s, mib), mib, value);
      for (int i = 0; i < copies; ++i) copy(s, result, scratch, mib);
      resource.deallocate(s, scratch, mib);
    });
  }

  bool delivers(std::uint8_t value) {
    synchronize(s);
    return holds(result, mib, value);
  }

  const Resource resource;
  const stream s;
  const stream other;
  const device_arena gpu;  // the driver makes a copy between two host blocks wait for its stream
  void* const result = gpu.allocate_sync(mib);
  void* scratch = nullptr;
};

TYPED_TEST_SUITE(Graph, all_resources, );

TYPED_TEST(Graph, ALaunchAddsOnlyAnEventAndThereIsNoUserObject) {
  sim::settle();
  graph g = this->relay(1);
  g.launch(this->s);
  const std::uint64_t calls = sim::calls();
  g.launch(this->s);
  EXPECT_LE(sim::calls() - calls, 2U);
  EXPECT_EQ(sim::live().user_objects, 0U);
  EXPECT_TRUE(this->delivers(1));
}

TYPED_TEST(Graph, CanBeDestroyedDuringALaunchWithoutWaiting) {
  graph g = this->relay(1);
  g.instantiate();
  gate stall(this->s);
  g.launch(this->s);
  g = {};
  EXPECT_TRUE(is_kept(this->resource, this->other, this->scratch));
  stall.open();
  EXPECT_TRUE(this->delivers(1));
}

TYPED_TEST(Graph, AnUpdateKeepsTheOldMemoryForRunningLaunches) {
  for (const int copies : {1, 2}) {  // the same shape, and one that needs a new executable
    graph g = this->relay(1);
    void* const old_scratch = this->scratch;
    g.instantiate();
    gate stall(this->s);
    g.launch(this->s);
    g.update(this->relay(2, copies));
    EXPECT_TRUE(is_kept(this->resource, this->other, old_scratch));
    g.launch(this->other);
    stall.open();
    synchronize(this->other);
    EXPECT_TRUE(this->delivers(2));
    EXPECT_EQ(this->resource.stats().graph_bytes, mib);
  }
}

TYPED_TEST(Graph, ACloneOfItsNativeGraphKeepsTheMemory) {
  graph g = this->relay(3);
  CUgraph native = g.get();
  g.launch(this->s);
  CUgraph handle = nullptr;
  CU(cuGraphClone(&handle, native));
  native_graph clone(handle);
  g = {};
  synchronize(this->s);
  EXPECT_TRUE(is_kept(this->resource, this->s, this->scratch));
  fill(this->s, this->result, mib, 0);
  clone.launch(this->s);
  EXPECT_TRUE(this->delivers(3));
}

TYPED_TEST(Graph, ACaptureThatThrowsEndsCleanly) {
  const stream_ref own = this->s;
  const auto failing = [&] {
    this->resource.deallocate(own, this->resource.allocate(own, mib), mib);
    order(own, this->other);
    fill(this->other, this->result, 4, 1);
    throw std::domain_error("unjoined");
  };
  EXPECT_THROW(graph::capture(own, failing, CU_STREAM_CAPTURE_MODE_GLOBAL), std::domain_error);
  EXPECT_THROW(graph::capture(own, [&] { cuStreamQuery(own.get()); }), error);
  EXPECT_THROW(graph().launch(own), std::invalid_argument);
  this->relay(5).launch(own);
  EXPECT_TRUE(this->delivers(5));
}

TYPED_TEST(Graph, ItsWholeLifeHarmsNoOtherCapture) {
  const native_graph beside(this->other, [&] {
    graph g = this->relay(1);
    g.launch(this->s);
    g.update(this->relay(2, 2));
    g.launch(this->s);
  });
  EXPECT_TRUE(this->delivers(2));
}

TYPED_TEST(Graph, LaunchesStayInTurnAcrossEveryReplacement) {
  graph g = this->relay(1);
  graph newer = this->relay(2);
  g.instantiate();
  newer.instantiate();
  gate stall(this->s);
  newer.launch(this->s);
  newer.instantiate();
  g.update(std::move(newer));
  g.launch(this->other);
  stall.open_after_ms(20);
  synchronize(this->other);
  EXPECT_TRUE(stall.is_open());
}

TYPED_TEST(Graph, NativeLaunchesStayInTurnToo) {
  graph g = this->relay(1);
  CUgraphExec first = g.executable();
  gate stall(this->s);
  CU(cuGraphLaunch(first, this->s.get()));
  g.instantiate();
  CU(cuGraphLaunch(g.executable(), this->other.get()));
  stall.open_after_ms(20);
  synchronize(this->other);
  EXPECT_TRUE(stall.is_open());
}

TYPED_TEST(Graph, AFailedReplacementStillKeepsMemoryForEarlierLaunches) {
  SKIP_ON_GPU();
  void* const workspace = this->resource.allocate_sync(mib);
  graph g = graph::capture(this->s, [&] { fill(this->s, workspace, mib, 1); });
  const gate stall(this->s);
  g.launch(this->s);
  sim::fail_named("cuGraphInstantiateWithFlags", 1, CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_THROW(g.instantiate(), error);
  this->resource.attach(g, workspace, mib);
  g = {};
  this->resource.deallocate_sync(workspace, mib);
  EXPECT_TRUE(is_kept(this->resource, this->other, workspace));
}

using OneGraph = fixture;

TEST_F(OneGraph, WithMemoryNodesCanBeInstantiatedAgain) {
  const device_pool pool({.memory_nodes = true});
  const stream s;
  buffer<char> result(s, pool, kib);
  graph g = graph::capture(s, [&] {
    buffer<char> scratch(s, pool, kib);
    scratch.fill(7);
    copy(s, result.data(), scratch.data(), kib);
  });
  g.launch(s);
  g.instantiate();
  result.fill(0);
  g.launch(s);
  synchronize(s);
  EXPECT_TRUE(holds(result.data(), kib, 7));
}

TYPED_TEST(Graph, EventsStayFewOverManyGraphsAndRecordedUses) {
  const buffer<char> workspace(this->s, this->resource, kib);
  for (int round = 0; round < 300; ++round) {
    graph g = graph::capture(this->s, [&] { fill(this->s, this->result, 4, 1); });
    workspace.attach(g);
    g.launch(this->s);
    buffer<char>(this->s, this->resource, 1).record_use(this->other);
    CU(cuCtxSynchronize());
  }
  EXPECT_LE(sim::live().events, spare_events);
  EXPECT_LE(this->resource.stats().pending_bytes, 64 * kib);
}

}  // namespace holdfast::test
