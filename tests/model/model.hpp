// The happens-before model: who had each byte last, and what must come before its next owner.
//
// A resource may learn from events of its own that work has finished, so the model needs the truth
// about that. Every use of a block ends by writing a tick to its stream's progress word, and every
// graph by writing the number of its launch.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "model/device_work.hpp"

namespace holdfast::test::model {

/// A piece of work, named by what it writes last.
struct point {
  const word* progress;
  word tick;

  bool finished() const { return peek(progress) >= tick; }
};

/// A vector clock: some points, and everything before them on their streams.
class frontier {
 public:
  void add(point more) {
    if (includes(more)) return;
    std::erase_if(points_,
                  [&](point each) { return each.progress == more.progress || each.finished(); });
    points_.push_back(more);
  }

  void add(const frontier& more) {
    for (const point each : more.points_) add(each);
  }

  /// Finished work comes before everything.
  bool includes(point other) const {
    return other.finished() || std::ranges::any_of(points_, [&](point each) {
             return each.progress == other.progress && each.tick >= other.tick;
           });
  }

  bool includes(const frontier& other) const {
    return std::ranges::all_of(other.points_, [&](point each) { return includes(each); });
  }

  bool finished() const { return frontier().includes(*this); }

 private:
  std::vector<point> points_;
};

/// A capture, with all the graphs, clones, executables and launches that come from it.
struct graph_life {
  word* progress = nullptr;
  int group = 0;  // its scratch group, if not 0
  std::atomic<word> launches{0};
  std::atomic<bool> launchable{true};  // cleared just before the last of them is destroyed

  point last_launch() const { return {progress, launches}; }
  bool over() const { return !launchable && last_launch().finished(); }
};

/// One allocation. Only its owner touches it until it is freed, and after that nobody changes it.
struct tenancy {
  std::atomic<bool> freed{false};
  frontier uses;
  frontier captured_uses;  // in the capture that is under way, or that freed it
  std::vector<std::shared_ptr<graph_life>> holders;
  std::vector<const graph_life*> scratch_users;  // the holders that had the bytes as scratch
  const graph_life* scratch_of = nullptr;        // the holder that may use the bytes again
  bool shares_bytes = false;                     // with scratch that a graph still writes
  bool is_recorded = false;                      // a branch has declared its use

  bool is_held_by(const std::shared_ptr<graph_life>& graph) const {
    return std::ranges::find(holders, graph) != holders.end();
  }

  void hold(const std::shared_ptr<graph_life>& graph) {
    if (!is_held_by(graph)) holders.push_back(graph);
  }
};

/// Where an allocation was made.
struct claim {
  const graph_life* capture = nullptr;
  const frontier* ordered_after = nullptr;  // null if the block must be usable everywhere at once
};

/// Checks that `next` may follow `last` in the same bytes. Returns the work that the program has
/// not ordered before the claim, and that the resource must therefore have seen to.
inline frontier check_succession(const tenancy& last, tenancy& next, const claim& by) {
  require(last.freed, "two live blocks share a byte");
  const graph_life* const owner = last.scratch_of;
  const bool is_scratch =
      by.capture != nullptr && owner != nullptr &&
      (owner == by.capture || (owner->group != 0 && owner->group == by.capture->group));
  if (is_scratch && owner == by.capture) {
    require(by.ordered_after != nullptr && by.ordered_after->includes(last.captured_uses),
            "unordered branches of a capture share a byte");
  }
  frontier work = last.uses;
  for (const auto& graph : last.holders) {
    if (graph->over()) continue;
    // A block that outlived its capture goes back to the group whose scratch it lay on.
    const bool is_groups = by.capture != nullptr && graph->group != 0 &&
                           graph->group == by.capture->group &&
                           std::ranges::count(last.scratch_users, graph.get()) != 0;
    if (is_scratch || is_groups) {
      next.hold(graph);
      next.scratch_users.push_back(graph.get());
      next.shares_bytes = true;
    } else {
      require(!graph->launchable, "a living graph's memory went to somebody else");
      work.add(graph->last_launch());
    }
  }
  if (by.capture != nullptr || by.ordered_after == nullptr) {
    require(work.finished(), "a block that must be idle is one that queued work still uses");
  }
  return by.ordered_after != nullptr && by.ordered_after->includes(work) ? frontier() : work;
}

/// The latest tenancy of every byte, over all resources.
class address_book {
 public:
  /// Returns the tenancies that `next` displaces.
  std::vector<std::shared_ptr<tenancy>> enter(std::uintptr_t begin, std::size_t bytes,
                                              const std::shared_ptr<tenancy>& next) {
    std::vector<std::shared_ptr<tenancy>> displaced;
    const std::lock_guard lock(mutex_);
    const auto first = split(begin);
    const auto last = split(begin + bytes);
    for (auto at = first; at != last; ++at) {
      if (at->second) displaced.push_back(at->second);
    }
    first->second = next;
    from_.erase(std::next(first), last);
    return displaced;
  }

 private:
  using stretches = std::map<std::uintptr_t, std::shared_ptr<tenancy>>;

  stretches::iterator split(std::uintptr_t at) {
    const auto around = std::prev(from_.upper_bound(at));
    return from_.try_emplace(around, at, around->second);
  }

  std::mutex mutex_;
  stretches from_{{0, nullptr}};  // each reaches to the next
};

}  // namespace holdfast::test::model
