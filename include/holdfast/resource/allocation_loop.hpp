// What every resource does when memory is short or is to be given back: the remedies, in order.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <ctime>
#include <memory>
#include <mutex>
#include <utility>

#include <holdfast/core/managed.hpp>
#include <holdfast/graph/graph_blocks.hpp>
#include <holdfast/platform/host_memory.hpp>
#include <holdfast/resource/memory_source.hpp>
#include <holdfast/resource/neighbours.hpp>
#include <holdfast/resource/room_maker.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Note [Lock order]
/// A thread may take a lock only while it holds none from a later row.
///   pausing, then allocation_loop::trimming_   these are held while waiting for work
///   growable_blocks
///   graph_blocks, then graph_lifetime and its directory
///   backing::mutex                  not held while the driver allocates or frees a segment
///   lane_table, bound_lane_table
///   one lane or one bound_lane      not held while an event is recorded
///   heap
///   region_map, view_map, chunk_table, pending_frees, late_fences, recorded_streams, ended_graphs,
///   orphans, neighbours event_stock, background_task
/// A driver callback takes only the lifetimes' directory, `ended_graphs` and `background_task`.
class allocation_loop : public memory_source, public orphan, public neighbour {
 public:
  const driver::device& device() const noexcept final { return device_; }
  std::size_t limit() const noexcept final { return limit_; }

  void trim(std::size_t keep) override {
    const auto active = device_.activate();
    const activity trimming("holdfast: trim");
    orphans::all().wind_down(device_wait::allowed);
    const std::lock_guard alone(trimming_);
    const std::size_t ended = graphs_.ended.count();
    give_back(keep, device_wait::allowed);
    if (await_graph(ended, callback_delay)) give_back(keep, device_wait::allowed);
    events_->trim();
  }

  /// Makes a resource for its first handle. It owns itself until `end_handles`.
  template <class State, class... Arguments>
  static State* make(const Arguments&... arguments) {
    const auto made = std::make_shared<State>(arguments...);
    orphans::list self{made};
    neighbours::all().add(*made);
    made->self_.swap(self);
    return made.get();
  }

  void end_handles() noexcept final {
    if (driver::forked()) return;  // its locks may be held for good
    orphans::list self = std::move(self_);
    if (close()) orphans::all().adopt(self);
    self.clear();
    orphans::all().wind_down(device_wait::allowed);
  }

  bool wind_down(device_wait how) override {
    const bool has_graphs = graphs_.ended.expects_any();
    if (!device_.primary().alive()) return !has_graphs;
    // Every destructor and trim comes here, so an orphan with nothing new must cost nothing.
    const std::size_t ended = graphs_.ended.count();
    if (has_graphs && wound_down_at_ == ended) return false;
    const auto active = device_.activate();
    give_back(0, how);
    if (how == device_wait::allowed) wound_down_at_ = ended;
    return !has_graphs && (how == device_wait::allowed || reserved_bytes() + pending_.bytes() == 0);
  }

  const supplier& draws_on() const noexcept override { return supplier_; }

  bool give_up(std::size_t bytes, device_wait how) override {
    if (!device_.primary().alive()) return false;
    const auto active = device_.activate();
    const std::size_t before = reserved_bytes();
    const auto has_given = [&](device_wait patience) {
      shed(bytes, patience);
      return reserved_bytes() < before;
    };
    collect(pending_frees::all);
    if (has_given(device_wait::forbidden)) return true;
    if (how == device_wait::forbidden) return false;
    // The first work to finish may be enough, and the rest may never finish.
    surrender_fenced();
    const std::size_t pending = pending_.bytes();
    wait_for_fenced(
        [&] { return has_given(device_wait::forbidden) || pending_.bytes() + bytes <= pending; });
    while (is_changing()) usleep(100);
    if (reserved_bytes() < before || has_given(how)) return true;
    recover_all(how);
    return has_given(how);
  }

 protected:
  template <class Options>
  allocation_loop(memory_kind kind, const Options& options, observer* watcher = nullptr,
                  const std::optional<budget>& shared = {})
      : kind_(kind),
        device_(options.device),
        limit_(options.limit),
        capacity_(std::min(physical_capacity(), shared ? shared->limit() : unlimited)),
        watcher_(watcher),
        events_(event_stock::of(device_.primary())),
        graphs_(pending_, blocks_, kind == memory_kind::device && watcher == nullptr,
                [this](address at) { return joins(at); }),
        supplier_{kind != memory_kind::device ? std::nullopt : std::optional(device_.ordinal()),
                  shared},
        room_maker_(options.on_out_of_memory) {
    check_shared_options(kind, options);
    if (kind == memory_kind::managed) {
      check_managed_access(device_, options.require_concurrent_access);
    }
    orphans::all();
    neighbours::all();
  }

  /// True if it must live on as an orphan, mostly because graphs hold its memory.
  virtual bool close() noexcept {
    // Others may be waiting for its memory.
    const scope_guard leave([&] { neighbours::all().remove(*this); });
    graphs_.ended.request_at_each_end(orphans::all().cleaner);
    is_closed_ = true;
    room_maker_.dismiss();  // what the callback holds must not be destroyed in the background
    return graphs_.ended.expects_any() || !can_end_now();
  }

  /// The allocation loop. `attempt(effort)` gives a block or `nowhere`; this tries the remedies in
  /// order of their cost, then the user's callback, and then throws `out_of_memory`.
  /// With `is_for_graph`, what graphs keep may become part of the block.
  template <class Attempt>
  address obtain(maybe_stream stream, std::size_t size, bool is_for_graph, const Attempt& attempt) {
    while (true) {
      if (const address block = try_remedies(size, is_for_graph, attempt); block != nowhere)
        return block;
      const out_of_memory failure(describe_shortage(stream, size));
      if (size > limit_ || !room_maker_.makes_room(failure)) throw out_of_memory(failure);
    }
  }

  template <class Attempt>
  address try_remedies(std::size_t size, bool is_for_graph, const Attempt& attempt) {
    address block = nowhere;
    const auto found = [&](effort how) {
      graphs_.collect();
      return (block = attempt(how)) != nowhere;
    };
    const auto found_next_door = [&](device_wait how) { return ask_neighbours(size, how, found); };
    for (int graph_waits = 0; true; ++graph_waits) {
      const std::size_t ended = graphs_.ended.count();
      if (found(effort::usual) || found(effort::thorough)) return block;
      if (could_fit(size, is_for_graph) &&
          (found_next_door(device_wait::forbidden) || wait_for_memory(size, found) ||
           found_next_door(device_wait::allowed))) {
        return block;
      }
      if (size > limit_ || graph_waits == most_graph_waits || !await_graph_patiently(ended))
        return nowhere;
    }
  }

  /// Takes back what has finished, with no wait.
  void collect(std::size_t most_unfinished) {
    graphs_.collect();
    pending_.collect(most_unfinished, [&](range unused) { release(unused); });
  }

  /// Takes back all that is freed. The wait for the device holds up other threads, so it is last.
  void recover_all(device_wait how) {
    const auto never = [] { return false; };
    graphs_.collect();
    wait_for_fenced(never);
    if (how == device_wait::forbidden) return;
    wait_for_unfenced();
    wait_for_fenced(never);
  }

  void give_back(std::size_t keep, device_wait how) {
    if (keep != 0 && reserved_bytes() <= keep) return;
    recover_all(how);
    shrink(keep, how);
  }

  shortage describe_shortage(maybe_stream stream, std::size_t bytes) {
    shortage found{device_.ordinal(),     bytes, limit_, stats(), largest_free_block(),
                   device_.free_memory(), stream};
    driver::capture now;
    if (stream && driver::is_capturing(cuda_, stream->get(), now)) found.capture = now.id;
    return found;
  }

  bool is_closed() const noexcept { return is_closed_; }

  const driver::table& cuda_ = driver::api();
  const memory_kind kind_;
  const driver::device device_;
  std::atomic<std::size_t> limit_;
  const std::size_t capacity_;  // no larger request could ever fit
  observer* const watcher_;     // null unless a tool watches blocks
  const std::shared_ptr<event_stock> events_;
  block_table blocks_;
  pending_frees pending_;
  graph_blocks graphs_;
  std::mutex trimming_;  // no allocation or free takes it

 private:
  /// The driver reports a launched graph's end a moment after a synchronize has returned.
  static constexpr std::chrono::milliseconds callback_delay{3};
  static constexpr std::chrono::milliseconds callback_delay_under_load{100};
  static constexpr int most_graph_waits = 8;
  /// Other threads go on freeing, and take what has come free, while one waits.
  static constexpr int most_rounds_of_waiting = 64;

  std::size_t physical_capacity() const {
    if (kind_ == memory_kind::device) return device_.total_memory();
    const std::size_t host = host_memory().total();
    // Pinning the last of the host's memory would end the process rather than fail.
    if (kind_ == memory_kind::pinned) return host / 8 * 7;
    return device_.total_memory() + host;
  }

  // Taking back freed blocks needs host memory. Without it, a destructor would leak them all.
  bool can_end_now() noexcept try {
    if (!device_.primary().alive()) return true;
    const auto active = device_.activate();
    give_back(0, device_wait::allowed);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  } catch (const std::exception&) {
    return true;  // the destructor tries again, and reports
  }

  bool could_fit(std::size_t size, bool is_for_graph) {
    const std::size_t used = bytes_against_limit();
    const std::size_t most = std::min(limit(), capacity_);
    const std::size_t own = is_for_graph ? stats().graph_bytes : 0;
    return size <= most - std::min(most, used - std::min(used, own));
  }

  template <class Found>
  bool wait_for_memory(std::size_t size, const Found& found) {
    for (int round = 0; round < most_rounds_of_waiting; ++round) {
      if (search_while_waiting(found)) return true;
      const statistics now = stats();
      if (found(effort::waiting)) return true;
      // The first round takes back all that was freed before the request. What others free after
      // that is worth a further wait only if it is more than the holes that have not served.
      const std::size_t freed = now.cached_bytes + now.pending_bytes;
      const std::size_t holes =
          now.reserved_bytes - std::min(now.reserved_bytes, now.used_bytes + freed);
      if (round == 0) {
        orphans::all().wind_down(device_wait::allowed);
      } else if (freed < std::max(holes, size / 4 + 1) && !is_changing()) {
        return false;
      }
      while (is_changing()) usleep(100);
      wait_for_unfenced();
    }
    wait_for_fenced([] { return false; });  // the stream may have adopted what it was waiting for
    return found(effort::thorough) || found(effort::waiting);
  }

  // A search of a large and full arena takes locks for a millisecond, so it gets a share of the
  // time.
  template <class Found>
  bool search_while_waiting(const Found& found) {
    using clock = std::chrono::steady_clock;
    auto due = clock::now() + std::chrono::milliseconds(1);
    const auto search_if_due = [&] {
      const auto start = clock::now();
      if (start < due) return false;
      const bool has_found = found(effort::thorough);
      due = start + 4 * (clock::now() - start);
      return has_found;
    };
    return wait_for_fenced(search_if_due) || found(effort::thorough);
  }

  template <class Found>
  bool ask_neighbours(std::size_t size, device_wait how, const Found& found) {
    const std::size_t growth = placement::round_up(size, max_alignment);
    const auto would_help = [&](const supplier& theirs) {
      if (supplier_.shared && supplier_.shared->room() < growth)
        return theirs.shared == supplier_.shared;
      return theirs.device == supplier_.device;
    };
    return may_grow_by(size) && neighbours::all().any_of([&](neighbour& each) {
      while (&each != this && would_help(each.draws_on())) {
        bool has_given = false;
        driver::guarded([&] { has_given = each.give_up(growth, how); });
        // Memory may also have come free in other ways during a wait.
        if ((has_given || how == device_wait::allowed) && found(effort::thorough)) return true;
        if (!has_given) break;
      }
      return false;
    });
  }

  template <class Enough>
  bool wait_for_fenced(const Enough& enough) {
    surrender_fenced();
    return pending_.wait_for_fenced([&](range unused) { release(unused); }, enough);
  }

  void wait_for_unfenced() {
    const std::size_t surrendered = surrender_unfenced();
    const scope_guard after([&] { after_device_wait(surrendered); });
    pending_.wait_for_unfenced();
  }

  bool await_graph(std::size_t ended, std::chrono::milliseconds time) {
    return graphs_.ended.await(ended, graphs_.holds_memory() ? time : std::chrono::milliseconds{});
  }

  // Failures that come in a row do not each pay for the longer wait.
  bool await_graph_patiently(std::size_t ended) {
    if (std::time(nullptr) - waited_in_vain_ < 2) return await_graph(ended, callback_delay);
    if (await_graph(ended, callback_delay_under_load)) return true;
    if (graphs_.holds_memory()) waited_in_vain_ = std::time(nullptr);
    return false;
  }

  orphans::list self_;  // ready to join the orphans without allocating
  const supplier supplier_;
  room_maker room_maker_;
  std::atomic<bool> is_closed_{false};
  std::atomic<std::size_t> wound_down_at_{unlimited};  // the count of ended graphs
  std::atomic<std::time_t> waited_in_vain_{0};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
