// Changing a kernel's arguments, and instantiation flags.
#include <dlfcn.h>

#include "core/helpers.hpp"

namespace holdfast::test {

class KernelNodes : public fixture {
 protected:
  KernelNodes() {
    load_kernels();
    words[0] = words[1] = words[2] = 0;
  }

  graph adding(std::uint32_t amount) {
    return graph::capture(s, [&] { launch_add(s, &words[1], words.data(), amount, 1); });
  }

  std::uint32_t result_of(graph& g, std::size_t word = 1) {
    g.launch(s);
    synchronize(s);
    return words[word];
  }

  static constexpr std::size_t target = 0;
  static constexpr std::size_t addend = 2;
  const stream s;
  pinned_buffer<std::uint32_t> words{s, pinned_arena(), 3};
};

TEST_F(KernelNodes, ArgumentsChangeBeforeAndAfterTheFirstLaunch) {
  graph g = adding(1);
  const kernel_node node = g.kernel_nodes().at(0);
  EXPECT_EQ(node.argument_count(), 4U);
  EXPECT_EQ(node.argument<std::uint32_t>(addend), 1U);
  g.set_argument(node, addend, 5U);
  EXPECT_EQ(result_of(g), 5U);
  g.set_argument(node, addend, 6U);
  g.set_argument(node, target, &words[2]);
  EXPECT_EQ(result_of(g, 2), 6U);
  EXPECT_EQ(words[1], 5U);
}

TEST_F(KernelNodes, ArgumentsChangeAfterAWholeUpdate) {
  graph g = adding(1);
  EXPECT_EQ(result_of(g), 1U);
  const std::uint64_t instantiations = sim::calls("cuGraphInstantiateWithFlags");
  g.update(adding(2));
  EXPECT_EQ(result_of(g), 2U);
  for (const std::uint32_t value : {3U, 4U}) {
    g.set_argument(g.kernel_nodes().at(0), addend, value);
    EXPECT_EQ(result_of(g), value);
  }
  EXPECT_EQ(sim::calls("cuGraphInstantiateWithFlags"), instantiations);
}

TEST_F(KernelNodes, AWrongIndexOrSizeChangesNothing) {
  graph g = adding(1);
  const kernel_node node = g.kernel_nodes().at(0);
  EXPECT_THROW(g.set_argument(node, 4, 2U), std::out_of_range);
  EXPECT_THROW(g.set_argument(node, addend, std::uint64_t{2}), std::invalid_argument);
  EXPECT_EQ(result_of(g), 1U);
}

TEST_F(KernelNodes, ANativeExecutableFollowsItsNode) {
  native_graph g(s, [&] { launch_add(s, &words[1], words.data(), 1, 1); });
  kernel_nodes(g.get()).at(0).set_argument(g.executable(), addend, 9U);
  g.launch(s);
  synchronize(s);
  EXPECT_EQ(words[1], 9U);
}

TEST_F(KernelNodes, InstantiationFlagsHoldAcrossUpdates) {
  constexpr cuuint64_t flag = CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
  graph g = adding(1);
  g.instantiate(flag);
  g.update(adding(2));
  EXPECT_EQ(result_of(g), 2U);
  SKIP_WITHOUT_GPU();
  cuuint64_t found = 0;
  CU(HARDWARE_ONLY(cuGraphExecGetFlags)(g.executable(), &found));
  EXPECT_EQ(found, flag);
}

}  // namespace holdfast::test
