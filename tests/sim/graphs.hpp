// Graphs, and the operations that are their nodes.
#pragma once

#include <span>

#include "scheduler.hpp"

namespace holdfast::sim {

/// An executable's copy node accepts a new operand only from the old one's family.
enum class family { pageable, classic, mapped, pinned_pool };

struct copy_parameters {
  CUDA_MEMCPY3D shape;
  family source;
  family destination;
};

struct graph;
struct kernel_call;

struct node {
  CUgraphNodeType type = CU_GRAPH_NODE_TYPE_EMPTY;
  task what{};
  std::shared_ptr<const copy_parameters> copy{};
  std::shared_ptr<kernel_call> kernel{};
  std::shared_ptr<graph> child{};
  CUevent awaited = nullptr;
  std::vector<std::size_t> dependencies{};  // Indices, all below the node's own.
};

struct graph {
  std::vector<node> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
  CUgraph handle = nullptr;  // A child gets one when asked; an executable's keeps its source's.
  bool nested = false;
  std::weak_ptr<graph> instance;  // The contents of its latest executable.
};

CUgraph create_graph();
graph& find_graph(CUgraph handle);
void destroy_graph(CUgraph handle);
CUgraphNode add_node(CUgraph handle, node added, std::span<const CUgraphNode> dependencies);
std::size_t node_index(CUgraphNode handle);
void count_graphs(live_objects& live);

/// Checks a copy's operands, and describes it as a node.
node copy_node(const CUDA_MEMCPY3D& shape);
/// Copies a launch's arguments, and describes it as a node.
node kernel_node(const CUDA_KERNEL_NODE_PARAMS& launch);
/// The arguments point into `kernel`.
CUDA_KERNEL_NODE_PARAMS parameters_of(const kernel_call& kernel);

}  // namespace holdfast::sim
