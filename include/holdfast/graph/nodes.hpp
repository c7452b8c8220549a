#pragma once

#include <cstddef>
#include <vector>

#include <holdfast/driver/scopes.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

inline CUgraphNodeType type_of(CUgraphNode node) {
  CUgraphNodeType type{};
  driver::api().node_type(node, &type);
  return type;
}

template <class Node>
std::vector<Node> nodes_of(CUgraph graph) {
  std::size_t count = 0;
  driver::api().graph_nodes(graph, nullptr, &count);
  std::vector<CUgraphNode> all(count);
  if (count != 0) driver::api().graph_nodes(graph, all.data(), &count);
  std::vector<Node> found;
  for (CUgraphNode node : all) {
    if (type_of(node) == Node::type) found.emplace_back(node);
  }
  return found;
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
