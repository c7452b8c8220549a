// One resource's record of the blocks whose free is not just a point on one stream: those that
// graphs keep, and those that other streams also use. All six resources share this code.
#pragma once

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

  address allocate_in(const driver::capture& capture, const placement::request& wanted) {
    if (const address block = reuse_just_freed(capture, wanted); block != nowhere) return block;
    const auto graph = keeper::of(capture);
    account& home = account_of(reuses_scratch_ ? graph->scratch_keeper() : *graph);
    const birth born{capture.id, reuses_scratch_ ? &home : nullptr};
    if (reuses_scratch_) {
      const address block = reuse(graph->order, capture, wanted, born);
      if (block != nowhere) return block;
    }
    const range block{source_.acquire(wanted), wanted.size};
    release_on_failure(block, [&] { admit(block, home, born); });
    return block.begin;
  }

  void free_in(stream_ref stream, const driver::capture& capture, range block) {
    std::unique_lock lock(mutex_);
    const auto found = entries_.find(block.begin);
    if (found == entries_.end() || found->second.born.capture != capture.id) {
      lock.unlock();
      return free_older_block(*keeper::of(capture), block, driver::context::of(stream.get()));
    }
    entry& listed = checked(found->second, block);
    if (account* home = listed.born.scratch_of; home != nullptr && listed.work.empty()) {
      home->scratch_for(block.size).add(block, free_point::at(capture));
      home->blocks.erase(block.begin);
      graph_bytes_ += block.size;
      last_free_ = listed.born;
      entries_.erase(found);
      return filter_.remove(block.begin);
    }
    listed.freed = true;
    graph_bytes_ += block.size;
  }

  bool lists(address block) const noexcept {
    if (!may_list(block)) return false;
    const std::lock_guard lock(mutex_);
    return entries_.contains(block);
  }

  /// Frees a block behind `work`, and behind whatever else the ledger knows to use it.
  void free_after(range block, const prior_work& work) {
    limbo::queue batch = limbo::prepare({block});
    const std::lock_guard lock(mutex_);
    entry& listed = live_entry(block);
    listed.work.add(work);
    if (listed.holders == 0) return retire(block.begin, std::move(batch));
    listed.freed = true;
    graph_bytes_ += block.size;
  }

  /// The block's free must also wait for `work`.
  void record_use(range block, const prior_work& work) {
    drop_finished([&] { return &live_entry(block).work; });
    const std::lock_guard lock(mutex_);
    live_entry(block).work.add(work);
  }

  void attach(keeper& graph, range block) {
    account& holder = account_of(graph);
    const std::lock_guard lock(mutex_);
    entry& listed = live_entry(block);
    add_holder(listed, block, holder);
    listed.born.scratch_of = nullptr;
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
      if (listed.freed) kept.push_back({begin, listed.size});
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
    std::unordered_set<address> blocks;
    std::array<scratch, 2> scratches;
    prior_work launches;
  };

  struct birth {
    std::optional<cuuint64_t> capture;
    account* scratch_of = nullptr;  // null if a free in that capture may not be reused
  };

  struct entry {
    std::size_t size = 0;
    birth born{};
    prior_work work{};
    unsigned holders = 0;
    bool freed = false;
    bool tracked = false;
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

  // Work from before the capture may still use the block, and no event can be recorded now.
  void free_older_block(keeper& graph, range block, const driver::context& context) {
    account& holder = account_of(graph);
    const std::lock_guard lock(mutex_);
    entry& listed = live_entry(block);
    listed.work.add({{}, {context}});
    add_holder(listed, block, holder);
    listed.freed = true;
    graph_bytes_ += block.size;
  }

  // The commonest case, which needs neither the keeper nor a look at the graph.
  address reuse_just_freed(const driver::capture& now, const placement::request& wanted) {
    const std::lock_guard lock(mutex_);
    if (last_free_.capture != now.id) return nowhere;
    scratch& pieces = last_free_.scratch_of->scratch_for(wanted.size);
    const range block{pieces.just_freed(wanted, now), wanted.size};
    if (block.begin != nowhere) take_scratch(block, last_free_);
    return block.begin;
  }

  address reuse(capture_order& order, const driver::capture& now, const placement::request& wanted,
                const birth& born) {
    scratch& pieces = born.scratch_of->scratch_for(wanted.size);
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
    if (first.begin != nowhere || !extend(*born.scratch_of, wanted, first.last_run))
      return first.begin;
    return order.from_next_node(now, search).begin;
  }

  void take_scratch(range block, const birth& born) {
    admit(block, *born.scratch_of, born);
    born.scratch_of->scratch_for(block.size).remove(block);
    graph_bytes_ -= block.size;
  }

  // Ever larger temporaries, as in graphs for growing batch sizes, then cost only the largest.
  bool extend(account& home, const placement::request& wanted, range run) {
    if (run.size == 0) return false;
    const address end = placement::round_up(run.begin, wanted.alignment) + wanted.size;
    const range next{run.end(), end - run.end()};
    if (!source_.extend(next)) return false;
    release_on_failure(next, [&] {
      home.scratch_for(wanted.size).add(next, {});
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

  void admit(range block, account& home, const birth& born) {
    try {
      entry& listed = live_entry(block);
      add_holder(listed, block, home);
      listed.born = born;
      listed.tracked = true;
    } catch (...) {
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

  void retire(address block, limbo::queue batch) noexcept {
    batch.front().work = std::move(entries_.find(block)->second.work);
    erase(block);
    limbo_.add(std::move(batch));
  }

  /// Keeps a long-lived list of fences short. `locate` runs under the lock.
  template <class Locate>
  void drop_finished(const Locate& locate) {
    for (fence oldest; true; oldest.reset()) {
      std::unique_lock lock(mutex_);
      if (locate()->fences.empty()) return;
      oldest = locate()->fences.front();
      lock.unlock();
      if (!oldest->ready()) return;
      lock.lock();
      std::erase(locate()->fences, oldest);
    }
  }

  /// Ends an account. Every step either completes or can be repeated.
  void let_go(account& dying) {
    for (auto block = dying.blocks.begin(); block != dying.blocks.end();
         block = dying.blocks.erase(block)) {
      entry& listed = entries_.at(*block);
      listed.work.add(dying.launches);
      if (listed.holders == 1 && listed.freed) {
        limbo::queue batch = limbo::prepare({{*block, listed.size}});
        graph_bytes_ -= listed.size;
        retire(*block, std::move(batch));
      } else if (--listed.holders == 0 && !listed.tracked && listed.work.empty()) {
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
    if (last_free_.scratch_of == &dying) last_free_ = {};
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
  std::unordered_map<address, entry> entries_;
  std::unordered_set<const account*> accounts_;
  std::atomic<std::size_t> graph_bytes_{0};
  birth last_free_;
  unsigned stranding_graphs_ = 0;
  bool closed_ = false;
};

}  // namespace holdfast::detail
