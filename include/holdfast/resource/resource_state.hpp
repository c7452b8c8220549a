// The general path of every resource: checks, captures, and what happens when memory runs out.
// Pools and arenas put their hot paths in front of it, and fall back to it for everything unusual.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <functional>
#include <stdexcept>
#include <utility>

#include <holdfast/core/managed.hpp>
#include <holdfast/graph/graph.hpp>
#include <holdfast/graph/ledger.hpp>
#include <holdfast/platform/host_memory.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class resource_state : public block_source {
 public:
  const driver::device& device() const noexcept { return device_; }
  std::size_t limit() const noexcept { return limit_; }

  [[gnu::noinline]] void* allocate_generally(maybe_stream stream, std::size_t bytes,
                                             std::size_t alignment) {
    device_.require_alive();
    if (!std::has_single_bit(alignment) || alignment > max_alignment) {
      throw std::invalid_argument("holdfast: alignment " + std::to_string(alignment) +
                                  " is not a power of two of at most 2 MiB");
    }
    if (bytes == 0) return nullptr;
    refuse_hopeless(bytes);
    const auto active = driver::scope::current_or(device_.primary().get());
    const placement::request wanted{block_size(bytes, alignment),
                                    std::max(alignment, placement::unit)};
    const driver::capture capture = stream ? driver::capture_of(stream->get()) : driver::capture{};
    if (capture.state != driver::stream_state::eager && capture.state != capturing) stream.reset();
    const address block = capture.state == capturing ? allocate_captured(*stream, capture, wanted)
                                                     : obtain(stream, wanted);
    return hand_out(stream, {block, wanted.size}, bytes, alignment);
  }

  void refuse_hopeless(std::size_t bytes) {
    if (bytes > capacity_) throw out_of_memory(describe_shortage(bytes));
  }

  /// A range that no queued work uses, after every remedy. It is not a live block.
  address acquire_unordered(const placement::request& wanted) { return obtain({}, wanted); }

  /// Takes back what has finished, with no wait.
  virtual void collect_finished() { collect_some(); }

  // The driver may refuse to say, for a stream whose capture has failed.
  driver::context context_of(stream_ref stream) const {
    try {
      return driver::context::of(stream.get());
    } catch (const error&) {
      return device_.primary();
    }
  }

  void record_use(stream_ref stream, const void* pointer, std::size_t bytes) {
    if (pointer == nullptr) return;
    const auto active = driver::scope::current_or(device_.primary().get());
    if (record_bound_use(stream, address_of(pointer), bytes)) return;
    const range block = keepable_block(pointer, bytes);
    const driver::capture capture = driver::capture_of(stream.get());
    if (capture.state == capturing) {
      ledger_.attach(*keeper::of(capture), block);
      if (ledger_.born_in(capture, block.begin)) return;  // then no earlier work can use it
    }
    ledger_.record_use(block, work_on(stream, capture));
  }

  void attach(stream_ref stream, const void* pointer, std::size_t bytes) {
    const auto active = driver::scope::current_or(device_.primary().get());
    const driver::capture capture = driver::capture_of(stream.get());
    if (capture.state == driver::stream_state::eager ||
        capture.state == driver::stream_state::blocked) {
      throw std::invalid_argument("holdfast: attach needs a graph, or a stream that is capturing");
    }
    if (pointer == nullptr || capture.state != capturing) return;
    ledger_.attach(*keeper::of(capture), keepable_block(pointer, bytes));
  }

  void attach(CUgraph native, const void* pointer, std::size_t bytes) {
    if (pointer == nullptr) return;
    const range block = keepable_block(pointer, bytes);
    const auto active = device_.activate();
    ledger_.attach(*keeper::owned_by(native), block);
  }

  void attach(graph& owner, const void* pointer, std::size_t bytes) {
    const auto active = owner.activate();
    if (pointer != nullptr) ledger_.attach(*owner.keeper_, keepable_block(pointer, bytes));
  }

  void trim(std::size_t keep) {
    const auto active = device_.activate();
    const activity trimming("holdfast: trim");
    const std::size_t endings = ledger_.endings();
    shrink(keep);
    if (ledger_.await_ending(endings)) shrink(keep);
  }

  /// The last handle is gone. What graphs still hold stays; the rest goes back now.
  void close() noexcept {
    ledger_.close();
    if (ledger_.has_graphs()) driver::guarded([&] { clean_up_after_graphs(); });
  }

  virtual statistics stats() = 0;
  virtual void reset_peaks() = 0;
  virtual void set_access(int ordinal, bool granted) = 0;
  virtual bool accessible_from(int ordinal) = 0;

 protected:
  template <class Options>
  resource_state(memory_kind kind, const Options& options, observer* watcher = nullptr)
      : kind_(kind),
        device_(options.device),
        limit_(options.limit),
        capacity_(physical_capacity()),
        watcher_(watcher),
        on_out_of_memory_(options.on_out_of_memory),
        ledger_(*this, pending_, blocks_, kind == memory_kind::device && watcher == nullptr) {
    check_shared_options(kind, options);
    if (kind == memory_kind::managed) {
      check_managed_access(device_, options.require_concurrent_access);
    }
  }

  static void* pointer_to(address block) noexcept { return reinterpret_cast<void*>(block); }
  static address address_of(const void* block) noexcept { return reinterpret_cast<address>(block); }

  /// Frees a block that is known to be this resource's, as far as the resource can tell.
  [[gnu::noinline]] void free_generally(maybe_stream stream, range block) noexcept {
    if (!device_.primary().alive()) return;
    bool refused = true;
    const bool freed = driver::guarded([&] {
      try {
        free_block(stream, block);
      } catch (const error& failure) {
        refused = failure.code() == CUDA_ERROR_INVALID_VALUE;
        throw;
      } catch (const std::bad_alloc&) {
        refused = false;
        throw;
      }
    });
    if (!freed && !refused) driver::guarded([&] { free_after_failure(stream, block); });
  }

  // Short cuts for the commonest calls in a capture. The general path serves what they do not.
  [[gnu::noinline]] address reuse_in_capture(stream_ref stream, const placement::request& wanted) {
    driver::capture now;
    if (!driver::is_capturing(cuda_, stream.get(), now)) return nowhere;
    return ledger_.reuse_just_freed(now, wanted);
  }

  [[gnu::noinline]] bool free_in_capture(stream_ref stream, range block) noexcept try {
    driver::capture now;
    return driver::is_capturing(cuda_, stream.get(), now) && ledger_.free_newborn(now, block);
  } catch (...) {
    return false;  // the general path tries again, and reports
  }

  virtual std::size_t block_size(std::size_t bytes, std::size_t alignment) const noexcept = 0;
  /// The last step of an allocation. If it throws, it has freed the block.
  virtual void* hand_out(maybe_stream, range block, std::size_t /*bytes*/,
                         std::size_t /*alignment*/) {
    return pointer_to(block.begin);
  }
  /// Throws `std::invalid_argument` unless these name a block that the ledger can look after.
  virtual range keepable_block(const void* pointer, std::size_t bytes) = 0;
  /// False if the block is not a bound one.
  virtual bool record_bound_use(stream_ref, address, std::size_t /*bytes*/) { return false; }
  /// Tries everything, waits included, and then gives `nowhere`.
  virtual address try_allocate(maybe_stream stream, const placement::request& wanted) = 0;
  /// If it throws, the block is not freed.
  virtual void free_on(stream_ref stream, range block) = 0;
  virtual void shrink(std::size_t keep) = 0;
  virtual std::size_t largest_free_block() { return 0; }

  virtual address allocate_captured(stream_ref, const driver::capture& capture,
                                    const placement::request& wanted) {
    return ledger_.allocate_in(capture, wanted);
  }

  virtual void free_captured(stream_ref stream, const driver::capture& capture, range block) {
    ledger_.free_in(stream, capture, block);
  }

  address acquire(const placement::request& wanted,
                  const std::function<bool()>& has_other_hope) override {
    return obtain({}, wanted, has_other_hope);
  }

  /// Takes back from limbo what needs no wait.
  void collect(maybe_stream stream, std::size_t patience) {
    if (stream == stream_ref(CU_STREAM_LEGACY)) pending_.fence_legacy_frees();
    pending_.collect(patience, [&](range unused) { welcome_back(unused); });
  }

  void collect_some() override {
    if (pending_.may_collect()) collect({}, 2);
  }

  /// Takes back fenced batches as they finish, until `enough()`. Hold `last_step_`.
  template <class Enough>
  bool wait_for_limbo(const Enough& enough) {
    return pending_.wait_for_fenced([&](range unused) { welcome_back(unused); }, enough);
  }

  // A block on its way back to a scratch group that has died enters limbo a second time.
  void drain_limbo() {
    for (int pass = 0; pass < 2; ++pass) {
      pending_.wait_for_unfenced();
      wait_for_limbo([] { return false; });
    }
  }

  const driver::table& cuda_ = driver::api();
  const memory_kind kind_;
  const driver::device device_;
  std::atomic<std::size_t> limit_;
  const std::size_t capacity_;  // no larger request could ever fit
  observer* const watcher_;     // null unless a tool watches blocks
  const out_of_memory_callback on_out_of_memory_;
  block_table blocks_;
  pending_frees pending_;
  ledger ledger_;
  std::mutex last_step_;  // held while waiting; only trim and allocations about to fail take it

 private:
  static constexpr auto capturing = driver::stream_state::capturing;

  std::size_t physical_capacity() const {
    const std::size_t host = host_memory();
    // Pinning the last of the host's memory would end the process rather than fail.
    if (kind_ == memory_kind::pinned) return host / 8 * 7;
    return device_.total_memory() + (kind_ == memory_kind::managed ? host : 0);
  }

  void welcome_back(range finished) {
    if (!ledger_.reclaim(finished)) release(finished);
  }

  address obtain(maybe_stream stream, const placement::request& wanted,
                 const std::function<bool()>& has_other_hope = {}) {
    for (int attempt = 0; true; ++attempt) {
      const std::size_t endings = ledger_.endings();
      try {
        if (const address block = try_allocate(stream, wanted); block != nowhere) return block;
      } catch (const error& failure) {
        if (failure.code() != CUDA_ERROR_OUT_OF_MEMORY) throw;
        // The driver may lack memory even for an event. A block for no stream needs none.
        if (std::exchange(stream, std::nullopt)) continue;
      }
      if (has_other_hope && has_other_hope()) return nowhere;
      if (attempt < 8 && ledger_.await_ending_patiently(endings)) continue;
      const out_of_memory failure(describe_shortage(wanted.size));
      if (!on_out_of_memory_ || !on_out_of_memory_(failure)) throw out_of_memory(failure);
    }
  }

  shortage describe_shortage(std::size_t bytes) {
    return {device_.ordinal(), bytes, limit_, stats(), largest_free_block(), device_.free_memory()};
  }

  prior_work work_on(stream_ref stream, const driver::capture& capture) const {
    if (capture.state == driver::stream_state::eager) return {{fence_on(stream)}, {}};
    return {{}, {context_of(stream)}};
  }

  void free_block(maybe_stream stream, range block) {
    if (!stream && !ledger_.lists(block.begin)) return release(block);
    const auto active = driver::scope::current_or(device_.primary().get());
    const driver::capture capture = stream ? driver::capture_of(stream->get()) : driver::capture{};
    if (capture.state == capturing) return free_captured(*stream, capture, block);
    const bool listed = ledger_.lists(block.begin);
    if (stream && capture.state == driver::stream_state::eager && !listed)
      return free_on(*stream, block);
    collect_some();  // so that limbo's events stay few, however rarely an allocation misses
    if (capture.state == driver::stream_state::blocked && !listed) {
      pending_frees::queue batch = pending_frees::prepare({block});
      batch.front().work = work_on(*stream, capture);
      batch.front().on_legacy_stream = true;
      return pending_.add(std::move(batch));
    }
    ledger_.free_after(block, stream ? work_on(*stream, capture) : prior_work{});
  }

  // A passing failure must not lose the block, nor hide it from a capture.
  void free_after_failure(maybe_stream stream, range block) {
    if (driver::guarded([&] { free_block(stream, block); })) return;
    ledger_.free_after(block, {{}, {stream ? context_of(*stream) : device_.primary()}});
  }

  void clean_up_after_graphs() override {
    const auto active = device_.activate();
    if (ledger_.closed()) return shrink(0);
    const std::lock_guard alone(last_step_);
    pending_.wait_for_unfenced();
  }
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
