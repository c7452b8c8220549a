// One resource's record of the blocks whose free is not just a point on one stream: those that
// graphs keep, and those that other streams also use. All six resources share this code.
#pragma once

#include <unistd.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include <holdfast/core/background.hpp>
#include <holdfast/graph/block_source.hpp>
#include <holdfast/graph/keeper.hpp>
#include <holdfast/graph/scratch.hpp>
#include <holdfast/placement/address_filter.hpp>

namespace holdfast::detail {

/// Note [Ledger lock]
/// The driver may run a user object's callback under locks of its own, and the callback takes the
/// ledger's lock. So no driver call is made under that lock, not even an event's destruction.
class ledger {
 public:
  ledger(block_source& source, limbo& waiting, bool reuses_scratch)
      : source_(source), limbo_(waiting), reuses_scratch_(reuses_scratch) {}

  /// The hot paths' test: no lock, and no write. False is certain.
  bool may_list(address block) const noexcept { return filter_.may_contain(block); }

  std::size_t graph_bytes() const noexcept { return graph_bytes_.load(); }

  /// How many holds have ended.
  std::size_t endings() const noexcept { return endings_.load(); }

  /// Whether a hold has ended since. The driver reports a launched graph's end a moment after a
  /// synchronize has returned, so this allows a few milliseconds for it.
  bool await_ending(std::size_t endings_before) const noexcept {
    for (int nap = 0; nap < 15; ++nap) {
      if (const std::lock_guard lock(mutex_); endings_ != endings_before || graph_bytes_ == 0)
        break;
      usleep(200);
    }
    return endings_ != endings_before;
  }

  address allocate_in(const driver::capture& capture, const placement::request& wanted) {
    if (const address block = reuse_just_freed(capture, wanted); block != nowhere) return block;
    source_.collect_some();
    const auto graph = keeper::of(capture);

    birth born{capture.id, &account_of(*graph), nullptr, reuses_scratch_};
    if (keeper* const group = reuses_scratch_ ? graph->group() : nullptr)
      born.group = &account_of(*group);
    if (reuses_scratch_) {
      const address block = reuse(graph->order, capture, wanted, born);
      if (block != nowhere) return block;
    }
    const range block{source_.acquire(wanted), wanted.size};
    release_on_failure(block, [&] { admit(block, born); });
    return block.begin;
  }

  /// The commonest allocation in a capture, which needs no driver call. Else `nowhere`.
  address reuse_just_freed(const driver::capture& now, const placement::request& wanted) {
    const std::lock_guard lock(mutex_);
    if (last_free_.capture != now.id) return nowhere;
    scratch& pieces = last_free_.scratch_for(wanted.size);
    const range block{pieces.just_freed(wanted, now), wanted.size};
    if (block.begin != nowhere) take_scratch(block, last_free_);
    return block.begin;
  }

  /// Frees a block that this capture allocated, with no driver call. False for any other block.
  bool free_newborn(const driver::capture& capture, range block) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(block.begin);
    if (found == entries_.end() || found->second.born.capture != capture.id) return false;
    entry& listed = checked(found->second, block);
    if (const birth& born = listed.born; born.reusable && listed.work.empty()) {
      born.scratch_for(block.size).add(block, free_point::at(capture));
      born.graph->blocks.erase(block.begin);
      if (born.group != nullptr) born.group->blocks.erase(block.begin);
      last_free_ = born;
      entries_.erase(found);
      filter_.remove(block.begin);
    } else {
      listed.freed = true;
    }
    graph_bytes_ += block.size;
    return true;
  }

  void free_in(stream_ref stream, const driver::capture& capture, range block) {
    if (free_newborn(capture, block)) return;
    // Work from before the capture may still use the block, and no event can be recorded now.
    const prior_work earlier{{}, {driver::context::of(stream.get())}};
    account& holder = account_of(*keeper::of(capture));
    const std::lock_guard lock(mutex_);
    entry& listed = live_entry(block);
    listed.work.add(earlier);
    add_holder(listed, block, holder);
    listed.freed = true;
    graph_bytes_ += block.size;
  }

  bool lists(address block) const noexcept {
    if (!may_list(block)) return false;
    const std::lock_guard lock(mutex_);
    return entries_.contains(block);
  }

  bool born_in(const driver::capture& capture, address block) const {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(block);
    return found != entries_.end() && found->second.born.capture == capture.id;
  }

  /// Frees a block behind `work`, and behind whatever else the ledger knows to use it.
  void free_after(range block, const prior_work& work) {
    limbo::queue batch = limbo::prepare({block});
    const std::lock_guard lock(mutex_);
    entry& listed = live_entry(block);
    listed.work.add(work);
    listed.freed = true;
    graph_bytes_ += block.size;
    move_on_if_unheld(block.begin, listed, std::move(batch));
  }

  /// Note [Back to the group]
  /// A block that outlived its capture may lie on scratch of the group's other graphs, so it cannot
  /// return to the resource. Once it is freed and its own graph is gone, it goes through limbo,
  /// still listed, and becomes scratch here. False for any other range that leaves limbo.
  bool reclaim(range finished) {
    if (!may_list(finished.begin)) return false;
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(finished.begin);
    if (found == entries_.end() || !found->second.in_limbo) return false;
    entry& listed = found->second;
    if (account* const group = listed.born.group) {
      group->scratch_for(finished.size)
          .add(finished, free_point::after_all_of(*listed.born.capture));
      group->blocks.erase(finished.begin);
      graph_bytes_ += finished.size;
    } else {  // the group has died meanwhile, and may have left launches to wait for
      limbo::queue batch = limbo::prepare({finished});
      batch.front().work = std::move(listed.work);
      limbo_.add(std::move(batch));
    }
    erase(finished.begin);
    return true;
  }

  /// The block's free must also wait for `work`.
  void record_use(range block, const prior_work& work) {
    drop_finished([&] { return &live_entry(block).work; });
    const std::lock_guard lock(mutex_);
    live_entry(block).work.add(work);
  }

  void attach(keeper& graph, range block) {
    drop_finished([&] { return &live_entry(block).work; });
    account& holder = account_of(graph);
    const std::lock_guard lock(mutex_);
    entry& listed = live_entry(block);
    add_holder(listed, block, holder);
    listed.born.reusable = false;
  }

  /// Lists a block until it is freed, so that it comes back through `block_source::release`.
  void track(range block) {
    const std::lock_guard lock(mutex_);
    live_entry(block).tracked = true;
  }

  /// The resource's last handle is going: from now on a dying graph may hold the last reference.
  void close() noexcept {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }

  bool closed() const noexcept {
    const std::lock_guard lock(mutex_);
    return closed_;
  }

  bool has_graphs() const noexcept {
    const std::lock_guard lock(mutex_);
    return !accounts_.empty();
  }

  /// The ranges that `graph_bytes` counts.
  std::vector<range> list_kept() const {
    const std::lock_guard lock(mutex_);
    std::vector<range> kept;
    for (const account* each : accounts_) {
      for (const scratch& pieces : each->scratches) pieces.list(kept);
    }
    for (const auto& [begin, listed] : entries_) {
      if (listed.freed && !listed.in_limbo) kept.push_back({begin, listed.size});
    }
    return kept;
  }

 private:
  /// What one keeper holds of this resource.
  struct account final : hold {
    explicit account(ledger& parent) : book(parent) {}
    ~account() override { book.settle(*this); }

    void outlast(const prior_work& more) override {
      book.drop_finished([&] { return &launches; });
      const std::lock_guard lock(book.mutex_);
      launches.add(more);
    }

    scratch& scratch_for(std::size_t size) noexcept {
      return scratches[static_cast<std::size_t>(placement::zone_of(size))];
    }

    ledger& book;
    // Holds the resource alive, in a form that can pass to another thread without allocating.
    background::job clean_up = std::make_unique<std::function<void()>>(
        [source = book.source_.shared_from_this()] { source->clean_up_after_graphs(); });
    std::unordered_set<address, std::hash<address>, std::equal_to<>, spare_node_allocator<address>>
        blocks;
    std::array<scratch, 2> scratches;
    prior_work launches;
  };

  struct birth {
    std::optional<cuuint64_t> capture;
    account* graph = nullptr;  // valid while the capture is under way
    account* group = nullptr;  // of its scratch group, while that lives
    bool reusable = false;     // if it is freed in the same capture

    scratch& scratch_for(std::size_t size) const noexcept {
      return (group != nullptr ? group : graph)->scratch_for(size);
    }
  };

  struct entry {
    std::size_t size = 0;
    birth born{};
    prior_work work{};
    unsigned holders = 0;
    bool freed = false;
    bool tracked = false;
    bool in_limbo = false;  // see Note [Back to the group]
  };

  // Unfenced blocks return only with a device-wide wait. A program that captures again and again
  // gets one as part of a graph's destruction, once this many graphs have left this many bytes.
  static constexpr unsigned stranding_graphs_limit = 16;
  static constexpr std::size_t stranded_bytes_limit = 64 << 20;

  account& account_of(keeper& graph) {
    return static_cast<account&>(graph.hold_of(this, [&] {
      auto made = std::make_unique<account>(*this);
      const std::lock_guard lock(mutex_);
      accounts_.insert(made.get());
      return made;
    }));
  }

  address reuse(capture_order& order, const driver::capture& now, const placement::request& wanted,
                const birth& born) {
    scratch& pieces = born.scratch_for(wanted.size);
    if (const std::lock_guard lock(mutex_); pieces.empty()) return nowhere;
    const auto search = [&](const auto& follows) {
      const std::lock_guard lock(mutex_);
      const auto joins = [&](address at) { return source_.joins(at); };
      const scratch::match found =
          pieces.find(wanted.size, wanted.alignment, now.id, follows, joins);
      if (found.begin != nowhere) {
        pieces.isolate({found.begin, wanted.size});
        take_scratch({found.begin, wanted.size}, born);
      }
      return found;
    };
    const scratch::match first = order.from_next_node(now, search);
    if (first.begin != nowhere || !extend(pieces, wanted, first.last_run)) return first.begin;
    return order.from_next_node(now, search).begin;
  }

  void take_scratch(range block, const birth& born) {
    admit(block, born);
    born.scratch_for(block.size).remove(block);
    graph_bytes_ -= block.size;
  }

  // Ever larger temporaries, as in graphs for growing batch sizes, then cost only the largest.
  bool extend(scratch& pieces, const placement::request& wanted, range run) {
    if (run.size == 0) return false;
    const address end = placement::round_up(run.begin, wanted.alignment) + wanted.size;
    const range next{run.end(), end - run.end()};
    if (!source_.extend(next)) return false;
    release_on_failure(next, [&] {
      pieces.add(next, {});
      graph_bytes_ += next.size;
    });
    return true;
  }

  template <class Step>
  void release_on_failure(range acquired, const Step& step) {
    try {
      const std::lock_guard lock(mutex_);
      step();
    } catch (...) {
      source_.release(acquired);
      throw;
    }
  }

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

  static void add_holder(entry& listed, range block, account& holder) {
    if (holder.blocks.insert(block.begin).second) ++listed.holders;
  }

  entry& live_entry(range block) {
    const auto [found, added] = entries_.try_emplace(block.begin);
    if (added) {
      found->second.size = block.size;
      filter_.add(block.begin);
    }
    return checked(found->second, block);
  }

  static entry& checked(entry& listed, range block) {
    if (listed.freed) throw std::invalid_argument("holdfast: the block is freed already");
    if (listed.size == block.size) return listed;
    throw std::invalid_argument("holdfast: the size is not that of the whole block");
  }

  void erase(address block) noexcept {
    if (entries_.erase(block) != 0) filter_.remove(block);
  }

  /// Sends a freed block to limbo if no graph holds it any more, or only its group.
  void move_on_if_unheld(address block, entry& listed, limbo::queue batch) noexcept {
    const bool for_group = listed.born.group != nullptr;
    if (!listed.freed || listed.in_limbo || listed.holders > (for_group ? 1U : 0U)) return;
    graph_bytes_ -= listed.size;
    batch.front().work = std::exchange(listed.work, {});
    batch.front().must_finish = listed.in_limbo = for_group;
    if (!for_group) erase(block);
    limbo_.add(std::move(batch));
  }

  /// Keeps a long-lived list of fences short. `locate` runs under the lock.
  template <class Locate>
  void drop_finished(const Locate& locate) {
    std::vector<fence> finished;  // outlives the lock, and with it the events
    std::unique_lock lock(mutex_);
    if (locate()->fences.size() < locate()->prune_at) return;
    finished = locate()->fences;
    lock.unlock();
    std::erase_if(finished, [](const fence& each) { return !each->ready(); });
    lock.lock();
    prior_work& work = *locate();
    auto next = finished.begin();  // both lists are in the same order
    std::erase_if(work.fences, [&](const fence& each) {
      const bool done = next != finished.end() && *next == each;
      if (done) ++next;
      return done;
    });
    work.prune_at = 2 * work.fences.size() + 4;
  }

  /// Ends an account. Every step either completes or can be repeated.
  void let_go(account& dying) {
    for (auto block = dying.blocks.begin(); block != dying.blocks.end();
         block = dying.blocks.erase(block)) {
      entry& listed = entries_.at(*block);
      limbo::queue batch = listed.freed ? limbo::prepare({{*block, listed.size}}) : limbo::queue();
      listed.work.add(dying.launches);
      --listed.holders;
      if (listed.born.group == &dying) listed.born.group = nullptr;
      if (listed.freed) {
        move_on_if_unheld(*block, listed, std::move(batch));
      } else if (listed.holders == 0 && !listed.tracked && listed.work.empty()) {
        erase(*block);
      }
    }
    limbo::queue batch = limbo::prepare({});
    for (const scratch& pieces : dying.scratches) pieces.list(batch.front().ranges);
    for (const range piece : batch.front().ranges) graph_bytes_ -= piece.size;
    batch.front().work = std::move(dying.launches);
    if (!batch.front().ranges.empty() || !batch.front().work.empty()) limbo_.add(std::move(batch));
  }

  void settle(account& dying) noexcept {
    if (driver::forked()) return;
    std::unique_lock lock(mutex_);
    const std::size_t stranded_before = limbo_.unfenced_bytes();
    for (int attempt = 0; attempt < 2 && !driver::guarded([&] { let_go(dying); }); ++attempt) {
    }
    accounts_.erase(&dying);
    ++endings_;
    if (last_free_.graph == &dying) last_free_ = {};
    const std::size_t stranded = limbo_.unfenced_bytes();
    stranding_graphs_ =
        (stranded_before == 0 ? 0 : stranding_graphs_) + (stranded > stranded_before ? 1U : 0U);
    const bool overdue =
        stranding_graphs_ >= stranding_graphs_limit && stranded >= stranded_bytes_limit;
    // While the resource has a handle, this is not the last reference.
    if (!closed_ && !overdue) return dying.clean_up.reset();
    stranding_graphs_ = 0;
    lock.unlock();
    background::run(std::move(dying.clean_up));
  }

  block_source& source_;
  limbo& limbo_;
  const bool reuses_scratch_;
  placement::address_filter filter_;

  mutable std::mutex mutex_;
  std::unordered_map<address, entry, std::hash<address>, std::equal_to<>,
                     spare_node_allocator<std::pair<const address, entry>>>
      entries_;
  std::unordered_set<const account*> accounts_;
  std::atomic<std::size_t> graph_bytes_{0};
  std::atomic<std::size_t> endings_{0};
  birth last_free_;
  unsigned stranding_graphs_ = 0;
  bool closed_ = false;
};

}  // namespace holdfast::detail
