// One resource's record of the blocks whose free is not just a point on one stream: those that
// graphs hold, and those that other streams also use. All six resources share this code.
#pragma once

#include <atomic>
#include <cassert>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <unordered_map>
#include <utility>
#include <vector>

#include <holdfast/graph/graph_lifetime.hpp>
#include <holdfast/graph/spare_node_allocator.hpp>
#include <holdfast/placement/block_table.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Thread-safe. Memory comes in through `admit` and `add_scratch`, and leaves only for the pending
/// frees. A step that throws has lost nothing, and can be repeated.
class graph_blocks {
 public:
  /// Without `reuses_scratch`, a block that is freed in its capture stays unused until the end.
  graph_blocks(pending_frees& pending, block_table& table, bool reuses_scratch,
               graph_heap::join_test joins)
      : pending_(pending),
        table_(table),
        reuses_scratch_(reuses_scratch),
        joins_(std::move(joins)) {}

  ended_graphs ended;

  /// It takes no lock, and writes nothing.
  bool lists(address block) const noexcept {
    return table_.record_at(block).is(block_record::listed);
  }

  /// Freed, and kept for graphs.
  std::size_t bytes() const noexcept { return bytes_; }

  /// Whether a graph's end would free anything.
  bool holds_memory() const noexcept { return bytes_ != 0 || awaited_ends_ != 0; }

  /// The short cut of `reuse`, which makes no driver call that a capture could forbid.
  address reuse_quickly(const driver::capture& now, const placement::request& wanted) {
    const std::lock_guard lock(mutex_);
    const bool has_heap = current_ && current_capture_ == now.id && current_->scratch;
    return has_heap && current_->scratch->returning.empty() ? take(now, wanted, false) : nowhere;
  }

  /// A block from the capture's heap, or `nowhere`.
  address reuse(const driver::capture& now, const placement::request& wanted, bool everywhere) {
    if (!reuses_scratch_) return nowhere;
    const std::lock_guard lock(mutex_);
    shared_heap& scratch = *share_with_heap(now)->scratch;
    take_back_returning(scratch, everywhere ? scratch.returning.size() : 2);
    return take(now, wanted, everywhere);
  }

  /// The range that the capture's heap would have to gain to grow in place. It may be empty.
  range missing_for(const driver::capture& now, const placement::request& wanted) {
    if (!reuses_scratch_) return {};
    const std::lock_guard lock(mutex_);
    const std::shared_ptr<graph_share>& own = share_with_heap(now);
    return own->scratch->heap.missing_for(now, *own->order, wanted);
  }

  void add_scratch(const driver::capture& now, range fresh, placement::zone where) {
    const std::lock_guard lock(mutex_);
    graph_heap& heap = share_with_heap(now)->scratch->heap;
    heap.give(fresh, where, {});
    heap.note_borrowed(fresh, where);
    bytes_ += fresh.size;
  }

  /// Lists a fresh block that the capture has allocated.
  void admit(const driver::capture& now, range block) {
    const std::lock_guard lock(mutex_);
    const std::shared_ptr<graph_share>& own =
        reuses_scratch_ ? share_with_heap(now) : share_of(now);
    enter(now, own, block);
    if (own->scratch) own->scratch->heap.note_borrowed(block, placement::zone_of(block.size));
  }

  /// What keeps blocks from coming back to the capture's heap.
  prior_work work_of_returning(const driver::capture& now) {
    const std::lock_guard lock(mutex_);
    prior_work all;
    if (const auto& scratch = share_of(now)->scratch) {
      for (const shared_heap::returning_block& each : scratch->returning) all.add(each.work);
    }
    return all;
  }

  /// Frees a block that this capture allocated. False for any other block.
  bool free_own(const driver::capture& now, range block) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(block.begin);
    if (found == entries_.end() || !found->second.is_from(now)) return false;
    entry& own = checked(found->second, block);
    if (!own.birth->scratch || !own.other_graphs.empty() || own.is_attached || !own.work.empty()) {
      return mark_freed(block.begin, own), true;
    }
    free_point when = own.branch_uses;
    when.add(now);
    own.birth->scratch->heap.give(block, placement::zone_of(block.size), std::move(when));
    bytes_ += block.size;
    erase(block.begin);
    return true;
  }

  /// Frees a block behind `work`, and behind whatever else is known to use it.
  void free_after(range block, const prior_work& work) {
    const std::lock_guard lock(mutex_);
    entry& own = live_entry(block);
    own.work.add(work);
    mark_freed(block.begin, own);
  }

  /// The block's free will also wait for `work`.
  void record_use(range block, const prior_work& work) {
    const std::lock_guard lock(mutex_);
    entry& own = live_entry(block);
    own.work.drop_finished();
    own.work.add(work);
  }

  /// The block's next owner in the capture will follow this point of a branch. False for a block
  /// that this capture did not allocate.
  bool record_use_of_own(const driver::capture& now, range block) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(block.begin);
    if (found == entries_.end() || !found->second.is_from(now)) return false;
    checked(found->second, block).branch_uses.add(now);
    return true;
  }

  void attach(graph_lifetime& graph, range block) {
    const std::shared_ptr<graph_share> holder = graph.share_of(ended, pending_);
    const std::lock_guard lock(mutex_);
    entry& own = live_entry(block);
    own.is_attached = true;
    std::vector<std::shared_ptr<graph_share>>& others = own.other_graphs;
    if (holder == own.birth || (!others.empty() && others.back() == holder)) return;
    if (others.size() == others.capacity()) forget_ended(own);
    others.push_back(holder);
  }

  /// `on_end` runs in `collect`, once the capture's graph is gone. A graph keeps its first.
  void at_end_of(const driver::capture& now, std::function<void(bool)> on_end) {
    graph_lifetime::of(now);  // making one may block
    const std::lock_guard lock(mutex_);
    graph_share& own = *share_of(now);
    if (own.on_end) return;
    own.on_end = std::move(on_end);
    if (!std::exchange(own.is_awaited, true)) ++awaited_ends_;
  }

  /// For memory that the caller keeps track of itself. Give it to `work_if_ended` until that
  /// answers.
  std::shared_ptr<graph_share> follow(graph_lifetime& graph) {
    std::shared_ptr<graph_share> share = graph.share_of(ended, pending_);
    const std::lock_guard lock(mutex_);
    if (!std::exchange(share->is_awaited, true)) ++awaited_ends_;
    return share;
  }

  /// The graph's launches, once `collect` has seen its end.
  std::optional<prior_work> work_if_ended(const graph_share& followed) {
    const std::lock_guard lock(mutex_);
    return followed.has_ended ? std::optional(followed.launch_work) : std::nullopt;
  }

  /// Lets go of what the graphs that have ended were holding.
  void collect() {
    if (!ended.has_any() && !has_unfinished_) return;
    const std::lock_guard lock(mutex_);
    has_unfinished_ = true;
    while (unfinished_ || (unfinished_ = ended.take_all())) {
      let_go(*unfinished_);
      if (current_ == unfinished_) current_ = nullptr;
      unfinished_ = std::exchange(unfinished_->next, nullptr);
    }
    has_unfinished_ = false;
  }

  /// The ranges that `bytes` counts.
  std::vector<range> list() {
    const std::lock_guard lock(mutex_);
    std::vector<range> all;
    for (const auto& [key, scratch] : heaps_) {
      for (const range each : scratch->heap.list()) all.push_back(each);
      for (const shared_heap::returning_block& each : scratch->returning) all.push_back(each.block);
    }
    for (const auto& [begin, each] : entries_) {
      if (each.is_freed) all.push_back({begin, each.size});
    }
    return all;
  }

 private:
  struct entry {
    std::size_t size = 0;
    std::shared_ptr<graph_share> birth{};  // the graph whose capture allocated it
    cuuint64_t capture = 0;
    std::vector<std::shared_ptr<graph_share>> other_graphs{};
    prior_work work{};
    free_point branch_uses{};
    bool is_attached = false;
    bool is_freed = false;

    bool is_from(const driver::capture& now) const noexcept {
      return birth && !birth->has_ended && capture == now.id;
    }
  };

  const std::shared_ptr<graph_share>& share_of(const driver::capture& now) {
    if (!current_ || current_capture_ != now.id) {
      current_ = graph_lifetime::of(now)->share_of(ended, pending_);
      current_capture_ = now.id;
    }
    return current_;
  }

  const std::shared_ptr<graph_share>& share_with_heap(const driver::capture& now) {
    graph_share& own = *share_of(now);
    if (own.scratch) return current_;
    std::shared_ptr<const void> group = graph_lifetime::of(now)->group();
    if (!group) group = std::make_shared<char>();  // a group of its own
    auto found = heaps_.find(group.get());
    if (found == heaps_.end()) {
      found = heaps_.emplace(group.get(), std::make_shared<shared_heap>(joins_)).first;
    }
    own.scratch = found->second;
    own.scratch->group = std::move(group);
    ++own.scratch->living_graphs;
    return current_;
  }

  /// `current_` is the capture's share, and has a heap.
  address take(const driver::capture& now, const placement::request& wanted, bool everywhere) {
    return current_->scratch->heap.take(now, *current_->order, wanted, everywhere,
                                        [&](range block) {
                                          enter(now, current_, block);
                                          bytes_ -= block.size;
                                        });
  }

  /// An unfinished block moves to the back, so that the next call looks at another.
  static void take_back_returning(shared_heap& scratch, std::size_t most_unfinished) {
    for (auto& queue = scratch.returning; !queue.empty() && most_unfinished != 0;) {
      const shared_heap::returning_block& first = queue.front();
      if (first.work.has_finished()) {
        scratch.heap.give(first.block, placement::zone_of(first.block.size),
                          {first.capture, nullptr, {}});
        queue.pop_front();
      } else {
        queue.splice(queue.end(), queue, queue.begin());
        --most_unfinished;
      }
    }
  }

  void enter(const driver::capture& now, const std::shared_ptr<graph_share>& own, range block) {
    entry& made = live_entry(block);
    made.birth = own;
    made.capture = now.id;
  }

  entry& live_entry(range block) {
    block_table::slot& slot = table_.make_slot(block);
    const auto [found, added] = entries_.try_emplace(block.begin);
    if (!added) return checked(found->second, block);
    found->second.size = block.size;
    slot.update([&](block_record now) {
      return (now ? now : block_record(block.begin, 0, 0)).with(block_record::listed);
    });
    return found->second;
  }

  // An arena has checked both already, and a pool cannot.
  static entry& checked(entry& found, range block) {
    if (found.is_freed) throw std::invalid_argument("holdfast: the block is freed already");
    if (found.size == block.size) return found;
    throw std::invalid_argument("holdfast: the size is not that of the whole block");
  }

  void erase(address block) noexcept {
    entries_.erase(block);
    if (block_table::slot* const slot = table_.find(block)) {
      slot->update([](block_record now) { return now.without(block_record::listed); });
    }
  }

  void mark_freed(address block, entry& own) {
    const std::size_t size = own.size;
    if (!pass_on(block, own)) return;
    own.is_freed = true;
    bytes_ += size;
  }

  static void forget_ended(entry& own) {
    std::vector<std::shared_ptr<graph_share>>& others = own.other_graphs;
    for (std::size_t i = others.size(); i-- > 0;) {
      if (!others[i]->has_ended) continue;
      own.work.drop_finished();
      own.work.add(others[i]->launch_work);
      std::swap(others[i], others.back());
      others.pop_back();
    }
  }

  /// Gives a freed block to a graph that still holds it, and returns true. With none, it sends the
  /// block on its way and erases the entry.
  bool pass_on(address begin, entry& own) {
    forget_ended(own);
    graph_share* const holder =
        !own.other_graphs.empty() ? own.other_graphs.back().get() : own.birth.get();
    if (holder != nullptr && !holder->has_ended) return holder->freed_blocks.push_back(begin), true;

    const range block{begin, own.size};
    shared_heap* const scratch = own.birth ? own.birth->scratch.get() : nullptr;
    prior_work work = own.work;
    if (own.birth) work.add(own.birth->launch_work);
    if (scratch != nullptr && scratch->living_graphs != 0) {
      scratch->returning.push_back({block, own.capture, std::move(work)});
      if (!own.is_freed) bytes_ += block.size;
      erase(begin);
      return false;
    }
    if (scratch != nullptr) work.add(scratch->ended_launches);
    pending_frees::queue batch = pending_frees::prepare({block}, std::move(work));
    if (own.is_freed) bytes_ -= block.size;
    erase(begin);
    pending_.add(std::move(batch));
    return false;
  }

  void let_go(graph_share& dead) {
    if (!dead.has_ended) {
      if (dead.launched.last) dead.launch_work.add(prior_work(dead.launched.last));
      if (dead.launched.unfenced_in)
        dead.launch_work.add(prior_work::all_of(dead.launched.unfenced_in));
      if (dead.scratch) {
        dead.scratch->ended_launches.drop_finished();
        dead.scratch->ended_launches.add(dead.launch_work);
        --dead.scratch->living_graphs;
      }
      dead.has_ended = true;
      dead.order = nullptr;
    }
    if (dead.scratch && dead.scratch->living_graphs == 0 && dead.scratch->group)
      give_up(*dead.scratch);
    for (; !dead.freed_blocks.empty(); dead.freed_blocks.pop_back()) {
      pass_on(dead.freed_blocks.back(), entries_.at(dead.freed_blocks.back()));
    }
    if (dead.on_end) dead.on_end(dead.launched.empty());
    if (dead.is_awaited) --awaited_ends_;
  }

  void give_up(shared_heap& scratch) {
    pending_frees::queue batches;
    std::size_t total = scratch.heap.bytes();
    if (total != 0) batches = pending_frees::prepare(scratch.heap.list(), scratch.ended_launches);
    for (const shared_heap::returning_block& each : scratch.returning) {
      batches.splice(batches.end(), pending_frees::prepare({each.block}, each.work));
      batches.back().work.add(scratch.ended_launches);
      total += each.block.size;
    }
    assert(total <= bytes_);
    bytes_ -= total;
    scratch.returning.clear();
    heaps_.erase(scratch.group.get());
    scratch.group = nullptr;
    pending_.add(std::move(batches));
  }

  pending_frees& pending_;
  block_table& table_;
  const bool reuses_scratch_;
  const graph_heap::join_test joins_;
  std::atomic<std::size_t> bytes_{0};
  std::atomic<std::size_t> awaited_ends_{0};
  std::atomic<bool> has_unfinished_{false};

  std::mutex mutex_;
  std::unordered_map<address, entry, std::hash<address>, std::equal_to<>,
                     spare_node_allocator<std::pair<const address, entry>>>
      entries_;
  std::map<const void*, std::shared_ptr<shared_heap>> heaps_;  // by group, while it has a graph
  std::shared_ptr<graph_share> current_;                       // of the latest capture
  cuuint64_t current_capture_ = 0;
  std::shared_ptr<graph_share> unfinished_;  // ended ones, if `collect` has failed
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
