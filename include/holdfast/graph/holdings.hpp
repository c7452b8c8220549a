// The ledger's books: which graphs hold each listed block, and where it goes when they let go.
// No lock, and no driver call.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <optional>
#include <stdexcept>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include <holdfast/graph/scratch.hpp>
#include <holdfast/pending/pending_frees.hpp>
#include <holdfast/placement/block_table.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// What one graph, or one scratch group, holds of a resource.
struct account {
  std::unordered_set<address, std::hash<address>, std::equal_to<>, spare_node_allocator<address>>
      blocks;
  std::array<scratch, 2> scratches;
  prior_work launches;

  scratch& scratch_for(std::size_t size) noexcept {
    return scratches[static_cast<std::size_t>(placement::zone_of(size))];
  }
};

/// The capture that allocated a block, if one did.
struct birth {
  std::optional<cuuint64_t> capture;
  account* graph = nullptr;  // valid while the capture is under way
  account* group = nullptr;  // of its scratch group, while that lives
  bool reusable = false;     // if it is freed in the same capture

  scratch& scratch_for(std::size_t size) const noexcept {
    return (group != nullptr ? group : graph)->scratch_for(size);
  }
};

class holdings {
 public:
  holdings(pending_frees& pending, block_table& blocks) noexcept
      : pending_(pending), blocks_(blocks) {}

  // These two alone may be called beside a change.
  bool lists(address block) const noexcept {
    return blocks_.record_at(block).is(block_record::listed);
  }
  std::size_t graph_bytes() const noexcept { return graph_bytes_.load(); }

  bool has_accounts() const noexcept { return !accounts_.empty(); }

  bool born_in(const driver::capture& capture, address block) const noexcept {
    const auto found = entries_.find(block);
    return found != entries_.end() && found->second.born.capture == capture.id;
  }

  /// The ranges that `graph_bytes` counts.
  std::vector<range> list_kept() const {
    std::vector<range> kept;
    for (const account* each : accounts_) {
      for (const scratch& pieces : each->scratches) pieces.list(kept);
    }
    for (const auto& [begin, listed] : entries_) {
      if (listed.freed && !listed.in_limbo) kept.push_back({begin, listed.size});
    }
    return kept;
  }

  /// Lists a block that a capture has allocated.
  void admit(range block, const birth& born) {
    try {
      entry& listed = live_entry(block);
      add_holder(listed, block, *born.graph);
      if (born.group != nullptr) add_holder(listed, block, *born.group);
      listed.born = born;
      listed.tracked = true;
    } catch (...) {
      born.graph->blocks.erase(block.begin);
      erase(block.begin);
      throw;
    }
  }

  void add_scratch(scratch& pieces, range unused, free_point when) {
    pieces.add(unused, std::move(when));
    graph_bytes_ += unused.size;
  }

  void take_scratch(range block, const birth& born) {
    admit(block, born);
    born.scratch_for(block.size).remove(block);
    graph_bytes_ -= block.size;
  }

  address reuse_just_freed(const driver::capture& now, const placement::request& wanted) {
    if (last_free_.capture != now.id) return nowhere;
    const range block{last_free_.scratch_for(wanted.size).just_freed(wanted, now), wanted.size};
    if (block.begin != nowhere) take_scratch(block, last_free_);
    return block.begin;
  }

  bool free_newborn(const driver::capture& capture, range block) {
    const auto found = entries_.find(block.begin);
    if (found == entries_.end() || found->second.born.capture != capture.id) return false;
    entry& listed = checked(found->second, block);
    if (const birth& born = listed.born; born.reusable && listed.work.empty()) {
      add_scratch(born.scratch_for(block.size), block, free_point::at(capture));
      born.graph->blocks.erase(block.begin);
      if (born.group != nullptr) born.group->blocks.erase(block.begin);
      last_free_ = born;
      entries_.erase(found);
      unlist(block.begin);
    } else {
      mark_freed(listed);
    }
    return true;
  }

  /// Frees a block behind `work`, and behind whatever else is known to use it.
  void free_after(range block, const prior_work& work) {
    pending_frees::queue batch = pending_frees::prepare({block});
    entry& listed = live_entry(block);
    listed.work.add(work);
    mark_freed(listed);
    move_on_if_unheld(block.begin, listed, std::move(batch));
  }

  /// Likewise, but `holder` keeps it first.
  void free_held(range block, const prior_work& work, account& holder) {
    entry& listed = live_entry(block);
    listed.work.add(work);
    add_holder(listed, block, holder);
    mark_freed(listed);
  }

  /// What the block's free will wait for.
  prior_work& uses_of(range block) { return live_entry(block).work; }

  void attach(range block, account& holder) {
    entry& listed = live_entry(block);
    add_holder(listed, block, holder);
    listed.born.reusable = false;
  }

  void track(range block) { live_entry(block).tracked = true; }

  /// Note [Back to the group]
  /// A block that outlived its capture may lie on scratch of the group's other graphs, so it cannot
  /// return to the resource. Once it is freed and its own graph is gone, it goes through limbo,
  /// still listed, and becomes scratch here. False for any other range that leaves limbo.
  bool reclaim(range finished) {
    const auto found = entries_.find(finished.begin);
    if (found == entries_.end() || !found->second.in_limbo) return false;
    entry& listed = found->second;
    if (account* const group = listed.born.group) {
      add_scratch(group->scratch_for(finished.size), finished,
                  free_point::after_all_of(*listed.born.capture));
      group->blocks.erase(finished.begin);
    } else {  // the group has died meanwhile, and may have left launches to wait for
      pending_frees::queue batch = pending_frees::prepare({finished});
      batch.front().work = std::move(listed.work);
      pending_.add(std::move(batch));
    }
    erase(finished.begin);
    return true;
  }

  void open(const account& fresh) { accounts_.insert(&fresh); }

  /// Empties an account. Every step either completes or can be repeated.
  void let_go(account& dying) {
    for (auto block = dying.blocks.begin(); block != dying.blocks.end();
         block = dying.blocks.erase(block)) {
      entry& listed = entries_.at(*block);
      pending_frees::queue batch =
          listed.freed ? pending_frees::prepare({{*block, listed.size}}) : pending_frees::queue();
      listed.work.add(dying.launches);
      --listed.holders;
      if (listed.born.group == &dying) listed.born.group = nullptr;
      if (listed.freed) {
        move_on_if_unheld(*block, listed, std::move(batch));
      } else if (listed.holders == 0 && !listed.tracked && listed.work.empty()) {
        erase(*block);
      }
    }
    pending_frees::queue batch = pending_frees::prepare({});
    for (const scratch& pieces : dying.scratches) pieces.list(batch.front().ranges);
    for (const range piece : batch.front().ranges) graph_bytes_ -= piece.size;
    batch.front().work = std::move(dying.launches);
    if (!batch.front().ranges.empty() || !batch.front().work.empty())
      pending_.add(std::move(batch));
  }

  void close(const account& emptied) noexcept {
    accounts_.erase(&emptied);
    if (last_free_.graph == &emptied) last_free_ = {};
  }

 private:
  struct entry {
    std::size_t size = 0;
    birth born{};
    prior_work work{};
    unsigned holders = 0;
    bool freed = false;
    bool tracked = false;   // stays listed until it is freed
    bool in_limbo = false;  // see Note [Back to the group]
  };

  entry& live_entry(range block) {
    block_table::slot& slot = blocks_.make_slot(block);
    const auto [found, added] = entries_.try_emplace(block.begin);
    if (added) {
      found->second.size = block.size;
      slot.update([&](block_record now) {
        return (now ? now : block_record(block.begin, 0, 0)).with(block_record::listed);
      });
    }
    return checked(found->second, block);
  }

  static entry& checked(entry& listed, range block) {
    if (listed.freed) throw std::invalid_argument("holdfast: the block is freed already");
    if (listed.size == block.size) return listed;
    throw std::invalid_argument("holdfast: the size is not that of the whole block");
  }

  static void add_holder(entry& listed, range block, account& holder) {
    if (holder.blocks.insert(block.begin).second) ++listed.holders;
  }

  void mark_freed(entry& listed) noexcept {
    listed.freed = true;
    graph_bytes_ += listed.size;
  }

  void erase(address block) noexcept {
    if (entries_.erase(block) != 0) unlist(block);
  }

  void unlist(address block) noexcept {
    if (block_table::slot* const slot = blocks_.find(block)) {
      slot->update([](block_record now) { return now.without(block_record::listed); });
    }
  }

  /// Sends a freed block to limbo if no graph holds it any more, or only its group.
  void move_on_if_unheld(address block, entry& listed, pending_frees::queue batch) noexcept {
    const bool for_group = listed.born.group != nullptr;
    if (!listed.freed || listed.in_limbo || listed.holders > (for_group ? 1U : 0U)) return;
    graph_bytes_ -= listed.size;
    batch.front().work = std::exchange(listed.work, {});
    batch.front().must_finish = listed.in_limbo = for_group;
    if (!for_group) erase(block);
    pending_.add(std::move(batch));
  }

  pending_frees& pending_;
  block_table& blocks_;
  std::unordered_map<address, entry, std::hash<address>, std::equal_to<>,
                     spare_node_allocator<std::pair<const address, entry>>>
      entries_;
  std::unordered_set<const account*> accounts_;
  std::atomic<std::size_t> graph_bytes_{0};
  birth last_free_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
