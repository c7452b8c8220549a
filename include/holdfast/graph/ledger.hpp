// One resource's care of the blocks whose free is not just a point on one stream: those that graphs
// keep, and those that other streams also use. All six resources share this code.
#pragma once

#include <unistd.h>

#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <ctime>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <holdfast/core/background.hpp>
#include <holdfast/graph/block_source.hpp>
#include <holdfast/graph/graph_lifetime.hpp>
#include <holdfast/graph/holdings.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Note [Ledger lock]
/// The driver may run a user object's callback under locks of its own, and the callback takes the
/// ledger's lock. So no driver call is made under that lock, not even an event's destruction.
class ledger {
 public:
  ledger(block_source& source, pending_frees& pending, block_table& blocks, bool reuses_scratch)
      : source_(source),
        pending_(pending),
        reuses_scratch_(reuses_scratch),
        books_(waiting, blocks) {}

  /// It takes no lock, and writes nothing.
  bool lists(address block) const noexcept { return books_.lists(block); }

  std::size_t graph_bytes() const noexcept { return books_.graph_bytes(); }

  bool has_graphs() const noexcept { return books()->has_accounts(); }
  std::vector<range> list_kept() const { return books()->list_kept(); }

  bool born_in(const driver::capture& capture, address block) const noexcept {
    return books()->born_in(capture, block);
  }

  /// The commonest allocation in a capture, which needs no driver call. Else `nowhere`.
  address reuse_just_freed(const driver::capture& now, const placement::request& wanted) {
    return books()->reuse_just_freed(now, wanted);
  }

  /// Frees a block that this capture allocated, with no driver call. False for any other block.
  bool free_newborn(const driver::capture& capture, range block) {
    return books()->free_newborn(capture, block);
  }

  address allocate_in(const driver::capture& capture, const placement::request& wanted) {
    source_.collect_some();
    const auto graph = keeper::of(capture);
    birth born{capture.id, &account_of(*graph), nullptr, reuses_scratch_};
    if (keeper* const group = reuses_scratch_ ? graph->group() : nullptr)
      born.group = &account_of(*group);
    range block{nowhere, wanted.size};
    while (block.begin == nowhere) {
      const std::size_t reclaims = reclaims_;
      const address reused = reuses_scratch_ ? reuse(graph->order, capture, wanted, born) : nowhere;
      if (reused != nowhere) return reused;
      // What the resource waits for may turn out to be the group's. See Note [Back to the group].
      block.begin =
          source_.acquire(wanted, [&] { return born.group != nullptr && reclaims_ != reclaims; });
    }
    release_on_failure(block, [&] { books()->admit(block, born); });
    return block.begin;
  }

  void free_in(stream_ref stream, const driver::capture& capture, range block) {
    if (free_newborn(capture, block)) return;
    // Work from before the capture may still use the block, and no event can be recorded now.
    const prior_work earlier{{}, {driver::context::of(stream.get())}};
    account& holder = account_of(*keeper::of(capture));
    books()->free_held(block, earlier, holder);
  }

  /// Frees a block behind `work`, and behind whatever else the ledger knows to use it.
  void free_after(range block, const prior_work& work) { books()->free_after(block, work); }

  /// Whether a range that leaves limbo stays here. See Note [Back to the group].
  bool reclaim(range finished) {
    const bool stays = lists(finished.begin) && books()->reclaim(finished);
    if (stays) ++reclaims_;
    return stays;
  }

  /// The block's free must also wait for `work`.
  void record_use(range block, const prior_work& work) {
    drop_finished([&] { return &books_.uses_of(block); });
    books()->uses_of(block).add(work);
  }

  void attach(keeper& graph, range block) {
    source_.collect_some();
    drop_finished([&] { return &books_.uses_of(block); });
    account& holder = account_of(graph);
    books()->attach(block, holder);
  }

  /// Lists a block until it is freed, so that it comes back through `block_source::release`.
  void track(range block) { books()->track(block); }

  /// The capture's graph keeps the resource, and calls `ended` as it goes, perhaps in a driver
  /// callback. The argument says whether its launches have finished. A graph keeps its first call.
  void at_end_of(const driver::capture& capture, std::function<void(bool)> ended) {
    kept_account& holder = account_of(*keeper::of(capture));
    const std::lock_guard lock(mutex_);
    if (holder.ended) return;
    holder.ended = std::move(ended);
    ++awaited_graphs_;
  }

  /// How many holds have ended.
  std::size_t endings() const noexcept { return endings_.load(); }

  /// Whether a hold has ended since. The driver reports a launched graph's end a moment after a
  /// synchronize has returned, so this allows a few milliseconds for it.
  bool await_ending(std::size_t endings_before, int naps = 15) const noexcept {
    for (; naps > 0; --naps) {
      if (const std::lock_guard lock(mutex_); endings_ != endings_before || !graphs_hold_memory()) {
        break;
      }
      usleep(200);
    }
    return endings_ != endings_before;
  }

  /// On a busy machine that moment is longer, so a request that is about to fail allows a tenth of
  /// a second. Failures that come in a row do not each pay for it.
  bool await_ending_patiently(std::size_t endings_before) noexcept {
    if (std::abs(std::time(nullptr) - waited_in_vain_) < 2) return await_ending(endings_before);
    if (await_ending(endings_before, 500)) return true;
    if (graphs_hold_memory()) waited_in_vain_ = std::time(nullptr);
    return false;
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

 private:
  /// An account that lives as long as its keeper.
  struct kept_account final : hold, account {
    explicit kept_account(ledger& from) : parent(from) {}
    ~kept_account() override { parent.settle(*this); }

    void outlast(const prior_work& more) override {
      parent.drop_finished([&] { return &launches; });
      const std::lock_guard lock(parent.mutex_);
      launches.add(more);
    }

    ledger& parent;
    std::function<void(bool)> ended;
    // Holds the resource alive, in a form that can pass to another thread without allocating.
    background::job clean_up = std::make_unique<std::function<void()>>(
        [alive = parent.source_.shared_from_this(), self = &parent] { self->clean_up(); });
  };

  /// The books, locked until the end of the expression.
  struct locked_books {
    std::lock_guard<std::mutex> lock;
    holdings* books;

    holdings* operator->() const noexcept { return books; }
  };
  locked_books books() const noexcept { return {std::lock_guard(mutex_), &books_}; }

  // Unfenced blocks return only with a device-wide wait. A program that captures again and again
  // gets one as part of a graph's destruction, once this many graphs have left this many bytes.
  static constexpr unsigned stranding_graphs_limit = 16;
  static constexpr std::size_t stranded_bytes_limit = 64 << 20;

  bool graphs_hold_memory() const noexcept { return graph_bytes() != 0 || awaited_graphs_ != 0; }

  kept_account& account_of(keeper& graph) {
    return static_cast<kept_account&>(graph.hold_of(this, [&] {
      auto made = std::make_unique<kept_account>(*this);
      books()->open(*made);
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
        books_.take_scratch({found.begin, wanted.size}, born);
      }
      return found;
    };
    const scratch::match first = order.from_next_node(now, search);
    if (first.begin != nowhere || !extend(pieces, wanted, first.last_run)) return first.begin;
    return order.from_next_node(now, search).begin;
  }

  // Ever larger temporaries, as in graphs for growing batch sizes, then cost only the largest.
  bool extend(scratch& pieces, const placement::request& wanted, range run) {
    if (run.size == 0) return false;
    const address end = placement::round_up(run.begin, wanted.alignment) + wanted.size;
    const range next{run.end(), end - run.end()};
    if (!source_.extend(next)) return false;
    release_on_failure(next, [&] { books()->add_scratch(pieces, next, {}); });
    return true;
  }

  template <class Step>
  void release_on_failure(range acquired, const Step& step) {
    try {
      step();
    } catch (...) {
      source_.release(acquired);
      throw;
    }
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
    locate()->forget(finished);
  }

  void settle(kept_account& dying) noexcept {
    if (driver::forked()) return;
    if (dying.ended) driver::guarded([&] { dying.ended(dying.launches.empty()); });
    std::unique_lock lock(mutex_);
    if (dying.ended) --awaited_graphs_;
    const std::size_t stranded_before = pending_.unfenced_bytes();
    const auto let_go = [&] { books_.let_go(dying); };
    if (!driver::guarded(let_go)) driver::guarded(let_go);
    books_.close(dying);
    ++endings_;
    const std::size_t stranded = pending_.unfenced_bytes();
    stranding_graphs_ =
        (stranded_before == 0 ? 0 : stranding_graphs_) + (stranded > stranded_before ? 1U : 0U);
    const bool overdue =
        stranding_graphs_ >= stranding_graphs_limit && stranded >= stranded_bytes_limit;
    // While the resource has a handle, this is not the last reference.
    if (!closed_ && !overdue) return dying.clean_up.reset();
    stranding_graphs_ = 0;
    // Nor is it while a thread is cleaning up, which will then go round again.
    if (clean_ups_due_++ != 0) return dying.clean_up.reset();
    lock.unlock();
    background::run(std::move(dying.clean_up));
  }

  void clean_up() noexcept {
    std::unique_lock lock(mutex_);
    while (const unsigned due = clean_ups_due_) {
      lock.unlock();
      driver::guarded([&] { source_.clean_up_after_graphs(); });
      lock.lock();
      clean_ups_due_ -= due;
    }
  }

  block_source& source_;
  pending_frees& pending_;
  const bool reuses_scratch_;

  mutable holdings books_;
  mutable std::mutex mutex_;
  std::atomic<std::size_t> endings_{0};
  std::atomic<std::size_t> reclaims_{0};
  std::atomic<std::size_t> awaited_graphs_{0};
  std::atomic<std::time_t> waited_in_vain_{0};
  unsigned stranding_graphs_ = 0;
  unsigned clean_ups_due_ = 0;
  bool closed_ = false;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
