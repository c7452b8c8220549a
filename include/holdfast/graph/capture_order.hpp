// Answers "do the graph's edges put this after that?" while a capture grows.
//
// Nodes are split into chains, each a path through the graph, and every node has a vector clock:
// how far along each other chain its ancestors reach. A node is read from the driver once.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include <holdfast/driver/capture.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

struct chain_step {
  std::uint32_t chain = 0;
  std::uint32_t step = 0;  // from 1
};

inline bool fires_early(const driver::capture& now, std::size_t edge) noexcept {
  return now.edges != nullptr && now.edges[edge].from_port != 0;
}

/// Where in a capture a block was freed: all of its uses are these nodes or their ancestors.
struct free_point {
  cuuint64_t capture = 0;
  CUgraphNode last_node = nullptr;
  std::vector<CUgraphNode> other_last_nodes;

  /// The stream's work so far becomes part of the point.
  void add(const driver::capture& now) {
    capture = now.id;
    for (std::size_t i = 0; i < now.width; ++i) {
      if (last_node == nullptr) {
        last_node = now.frontier[i];
      } else if (last_node != now.frontier[i]) {
        other_last_nodes.push_back(now.frontier[i]);
      }
    }
  }

  /// Whether nothing has been captured on the stream since, which needs no look at the graph.
  bool is(const driver::capture& now) const noexcept {
    return capture == now.id && now.width == 1 && last_node == now.frontier[0] &&
           other_last_nodes.empty() && !fires_early(now, 0);
  }
};

/// The nodes that have finished whenever some point of the graph is reached.
struct history {
  chain_step own;
  std::shared_ptr<const std::vector<chain_step>> others;  // by chain; shared along a chain

  bool includes(chain_step node) const noexcept {
    if (node.chain == own.chain && node.step <= own.step) return true;
    if (!others) return false;
    const auto found = std::lower_bound(others->begin(), others->end(), node.chain,
                                        [](chain_step a, std::uint32_t b) { return a.chain < b; });
    return found != others->end() && found->chain == node.chain && node.step <= found->step;
  }
};

class capture_order {
 public:
  /// Where a stream's next node will be. It keeps the order locked.
  class position {
   public:
    position(capture_order& order, const driver::capture& now)
        : order_(order), lock_(order.mutex_), capture_(now.id), past_(order.before_next(now)) {}

    cuuint64_t capture() const noexcept { return capture_; }

    /// A node of the point, which is in this capture, that the next node will not come after.
    std::optional<chain_step> first_unfollowed(const free_point& point) {
      if (const auto found = unless_followed(point.last_node)) return found;
      for (CUgraphNode node : point.other_last_nodes) {
        if (const auto found = unless_followed(node)) return found;
      }
      return {};
    }

    /// Calls `visitor` with the last step that the next node follows, on each chain that it does.
    template <class Visitor>
    void for_each_chain(const Visitor& visitor) const {
      visitor(past_.own);
      for (const chain_step each : *past_.others) visitor(each);
    }

   private:
    std::optional<chain_step> unless_followed(CUgraphNode node) {
      if (node == nullptr) return {};
      const chain_step place = order_.learn(node).own;
      return past_.includes(place) ? std::nullopt : std::optional(place);
    }

    capture_order& order_;
    const std::lock_guard<std::mutex> lock_;
    const cuuint64_t capture_;
    const history past_;
  };

 private:
  history before_next(const driver::capture& now) {
    std::vector<CUgraphNode> parents;
    for (std::size_t i = 0; i < now.width; ++i) {
      if (fires_early(now, i)) continue;
      const history& parent = learn(now.frontier[i]);
      if (now.width == 1) return parent;
      parents.push_back(now.frontier[i]);
    }
    return {{}, merge(parents)};
  }

  // Depth first without recursion: a capture may be 10,000 nodes deep when it is first seen.
  const history& learn(CUgraphNode node) {
    if (const auto known = nodes_.find(node); known != nodes_.end()) return known->second;
    stack_.assign(1, node);
    while (!stack_.empty()) {
      CUgraphNode top = stack_.back();
      const std::size_t depth = stack_.size();
      if (!nodes_.contains(top)) {
        read_parents(top);
        for (CUgraphNode parent : parents_) {
          if (!nodes_.contains(parent)) stack_.push_back(parent);
        }
        if (stack_.size() != depth) continue;
        nodes_.emplace(top, place(parents_));
      }
      stack_.pop_back();
    }
    return nodes_.at(node);
  }

  // A programmatic edge is how a stream's own order is captured, so it orders whatever follows the
  // two nodes. A launch-order edge promises nothing about completion.
  void read_parents(CUgraphNode node) {
    std::size_t count = 0;
    for (std::size_t room = 4; count == 0 || count == parents_.size(); room *= 4) {
      parents_.resize(room);
      edges_.resize(room);
      count = room;
      driver::api().node_parents(node, parents_.data(), edges_.data(), &count);
      if (count == 0) break;
    }
    std::size_t kept = 0;
    for (std::size_t i = 0; i < count; ++i) {
      if (edges_[i].from_port != CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER) {
        parents_[kept++] = parents_[i];
      }
    }
    parents_.resize(kept);
  }

  history place(const std::vector<CUgraphNode>& parents) {
    if (parents.size() == 1) {
      const history& parent = nodes_.at(parents.front());
      if (is_tail(parent.own)) return {extend(parent.own.chain), parent.others};
    }
    // Continuing any finished chain keeps the number of chains near the graph's width.
    auto merged = merge(parents);
    for (const chain_step reached : *merged) {
      if (is_tail(reached)) return {extend(reached.chain), merged};
    }
    tails_.push_back(0);
    return {extend(static_cast<std::uint32_t>(tails_.size() - 1)), merged};
  }

  std::shared_ptr<const std::vector<chain_step>> merge(
      const std::vector<CUgraphNode>& parents) const {
    std::vector<chain_step> all;
    for (CUgraphNode node : parents) {
      const history& parent = nodes_.at(node);
      all.push_back(parent.own);
      all.insert(all.end(), parent.others->begin(), parent.others->end());
    }
    std::sort(all.begin(), all.end(), [](chain_step a, chain_step b) {
      return a.chain != b.chain ? a.chain < b.chain : a.step > b.step;
    });
    const auto same_chain = [](chain_step a, chain_step b) { return a.chain == b.chain; };
    const auto end = std::unique(all.begin(), all.end(), same_chain);
    // Forgetting the oldest chains only forgoes some reuse, and keeps very wide graphs linear.
    return std::make_shared<const std::vector<chain_step>>(
        end - std::min(end - all.begin(), widest_clock), end);
  }

  bool is_tail(chain_step node) const noexcept { return tails_[node.chain] == node.step; }
  chain_step extend(std::uint32_t chain) noexcept { return {chain, ++tails_[chain]}; }

  static constexpr std::ptrdiff_t widest_clock = 256;

  std::mutex mutex_;
  std::unordered_map<CUgraphNode, history> nodes_;
  std::vector<std::uint32_t> tails_;
  std::vector<CUgraphNode> stack_;
  std::vector<CUgraphNode> parents_;
  std::vector<CUgraphEdgeData> edges_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
