// The three pools' implementation: the driver allocates, and this makes that safe.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <map>
#include <mutex>
#include <stdexcept>
#include <unordered_set>
#include <vector>

#include <holdfast/pool/chunk_table.hpp>
#include <holdfast/pool/pool_front.hpp>
#include <holdfast/pool/thread_exit.hpp>
#include <holdfast/pool/used_limit.hpp>
#include <holdfast/resource/resource_state.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class pool_state final : public resource_state, public pool_front {
 public:
  pool_state(memory_kind kind, const pool_options& options, pool_origin origin, CUmemoryPool given)
      : resource_state(kind, options),
        pool_(kind, device_, options, origin, given),
        own_stream_(device_.primary()),
        memory_nodes_(options.memory_nodes) {
    const auto active = device_.activate();
    // A kernel faults on a pinned pool until its device is granted access.
    if (!pool_.accessible_from(device_.ordinal())) pool_.set_access(device_.ordinal(), true);
    // Otherwise one stream's pending free could stall `own_stream_`, and with it every allocation.
    if (kind != memory_kind::device && origin == pool_origin::created) {
      pool_.set(pool_attribute::reuse_allow_internal_dependencies, false);
    }
    const bool unset = pool_.get(pool_attribute::release_threshold) == 0;
    if (options.release_threshold || (unset && origin != pool_origin::borrowed)) {
      pool_.set(pool_attribute::release_threshold, options.release_threshold.value_or(unlimited));
    }
    if (options.initial_size != 0) {
      deallocate_sync(allocate_sync(options.initial_size, 1), options.initial_size);
      pool_.set(pool_attribute::used_high, 0);
    }
  }

  // Destroying a pool while a stream has frees that the host has not synchronized corrupts the
  // driver, which crashes in some later call. Only an empty pool can be rid of them all.
  ~pool_state() override {
    driver::clean_up([&] {
      const auto active = device_.activate();
      if (pool_.owned()) free_live_blocks();
      give_back(0, device_wait::allowed);
      if (pool_.owned() && pool_.get(pool_attribute::used_current) != 0) pool_.abandon();
    });
  }

  native_pool& native() noexcept override { return pool_; }

  void* allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) override {
    thread_exit::expect(device_.primary());
    const bool plain =
        kind_ == memory_kind::device && is_plain(bytes) && is_plain_alignment(alignment);
    if (plain && !driver::is_eager(cuda_, stream.get())) [[unlikely]] {
      const address block = reuse_in_capture(stream, {block_size(bytes)});
      if (block != nowhere) return hand_out({block, block_size(bytes)});
    } else if (plain && !has_something_to_collect(stream)) {
      pending_.awaited.note_stream(stream);
      const relaxed_capture_scope relaxed;
      CUdeviceptr block = 0;
      if (!cuda_.pool_allocate.raw(&block, block_size(bytes), pool_.handle(), stream.get())) {
        return hand_out({block, block_size(bytes)});
      }
    }
    return allocate_generally(stream, bytes, alignment);
  }

  void deallocate(stream_ref stream, void* block, std::size_t bytes) noexcept override {
    thread_exit::expect(device_.primary());
    const block_record record = forget(address_of(block));
    if (block != nullptr && is_plain(bytes) && !record.is(block_record::listed) &&
        !record.is(padded) && !pending_.awaited.awaits(stream) &&
        driver::is_eager(cuda_, stream.get())) [[likely]] {
      pending_.awaited.note_stream(stream);
      CUresult code = CUDA_SUCCESS;
      const bool tried = driver::guarded([&] {
        const relaxed_capture_scope relaxed;
        code = cuda_.pool_free.raw(address_of(block), stream.get());
      });
      if (tried && code == CUDA_SUCCESS) return;
    }
    deallocate_generally(stream, block, bytes);
  }

  void* allocate_sync(std::size_t bytes, std::size_t alignment) override {
    return allocate_generally({}, bytes, alignment);
  }

  void deallocate_sync(void* block, std::size_t bytes) noexcept override {
    deallocate_generally({}, block, bytes);
  }

  /// The driver's figures, so they include other users of a shared pool.
  statistics stats() override {
    const auto active = device_.activate();
    graphs_.collect();
    const std::size_t taken =
        pending_.subtract_from([&] { return pool_.get(pool_attribute::used_current); });
    const std::size_t reserved = pool_.get(pool_attribute::reserved_current);
    return {.used_bytes = taken - std::min(taken, chunks_.idle_bytes()),
            .reserved_bytes = reserved,
            .peak_used_bytes = std::max(earlier_peak_.load(), pool_.get(pool_attribute::used_high)),
            .peak_reserved_bytes = std::max(reserved, pool_.get(pool_attribute::reserved_high)),
            .pending_bytes = pending_.bytes(),
            .graph_bytes = graphs_.bytes()};
  }

  void reset_peaks() override {
    const auto active = device_.activate();
    pool_.set(pool_attribute::used_high, 0);
    pool_.set(pool_attribute::reserved_high, 0);
    earlier_peak_ = pool_.get(pool_attribute::used_current);
  }

  void forget_earlier_peak() noexcept override { earlier_peak_ = 0; }

  void set_access(int ordinal, bool granted) override { pool_.set_access(ordinal, granted); }
  bool accessible_from(int ordinal) override { return pool_.accessible_from(ordinal); }

 private:
  // With a limit or memory nodes there is a record to keep, which is left to the general path.
  bool is_plain(std::size_t bytes) const noexcept {
    return limit_.load(std::memory_order_relaxed) == unlimited && !memory_nodes_ &&
           bytes - 1 < capacity_;
  }

  static bool is_plain_alignment(std::size_t alignment) noexcept {
    return alignment <= placement::unit && std::has_single_bit(alignment);
  }

  std::size_t block_size(std::size_t bytes, std::size_t = 0) const noexcept override {
    return placement::round_up(bytes, placement::unit);
  }

  // Only the driver knows its live blocks, so it checks the rest.
  range plausible_block(const void* pointer, std::size_t bytes) const {
    driver::refuse_if_forked();
    const address begin = address_of(pointer);
    if (bytes - 1 < capacity_ && begin % placement::unit == 0) return {begin, block_size(bytes)};
    if (bytes == unknown_size)
      throw std::invalid_argument("holdfast: a pool's free needs the size");
    throw std::invalid_argument("holdfast: the pointer and the size of " + std::to_string(bytes) +
                                " bytes do not name a block of this resource");
  }

  bool has_something_to_collect(stream_ref stream) const noexcept {
    return pending_.has_fenced() || graphs_.ended.has_any() || pending_.awaited.awaits(stream);
  }

  /// The flag of a block that is not where the driver's allocation begins or ends.
  static constexpr block_record::flag padded = block_record::wide;

  // The record serves only `free_live_blocks`, so a block can do without it.
  void* hand_out(range block) noexcept try {
    block_table::slot* slot = blocks_.slot_for(block);
    if (slot == nullptr) slot = &blocks_.make_slot(block);
    if (blocks_.find(block.begin) != slot) forget(block.begin);  // a stale one, of another size
    slot->update([&](block_record now) {
      const std::uint64_t kept = now.word() & (std::uint64_t{block_record::listed} | padded);
      return block_record(block.begin, block.size, block_record::live | kept);
    });
    return pointer_to(block.begin);
  } catch (const std::bad_alloc&) {
    return pointer_to(block.begin);
  }

  /// Returns the record from before.
  block_record forget(address block) noexcept {
    block_table::slot* const slot = blocks_.find(block);
    if (slot == nullptr) return {};
    return slot->update([](block_record now) { return now.without(block_record::live); });
  }

  // The driver would keep the pool, and 32 MiB of it or more, for as long as one block lives. A
  // block that was given to cuMemFreeAsync directly still has its record, so each is checked.
  void free_live_blocks() {
    std::map<address, std::size_t> live;
    blocks_.for_each_live([&](address begin, block_record record, const block_table::slot&) {
      CUmemoryPool owner = nullptr;
      cuda_.pointer_attribute.raw(&owner, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, begin);
      if (owner == pool_.handle() && !is_node(begin)) live.emplace(begin, record.bytes());
    });
    if (!live.empty()) device_.primary().wait_for_all_work();
    for (const auto& [begin, size] : live) deallocate_generally({}, pointer_to(begin), size);
  }

  [[gnu::noinline]] void* allocate_generally(maybe_stream stream, std::size_t bytes,
                                             std::size_t alignment) {
    thread_exit::expect(device_.primary());
    if (!accept(stream, bytes, alignment)) return nullptr;
    return hand_out(find_block(stream, bytes, alignment));
  }

  [[gnu::noinline]] void deallocate_generally(maybe_stream stream, void* pointer,
                                              std::size_t bytes) noexcept {
    if (pointer == nullptr || !device_.primary().alive()) return;
    thread_exit::expect(device_.primary());
    range block;
    if (!driver::guarded([&] { block = plausible_block(pointer, bytes); })) return;
    forget(block.begin);
    free_generally(stream, block);
  }

  enum class return_path { whole, in_parts };

  address take(maybe_stream stream, const placement::request& wanted, effort how) override {
    return take(stream, wanted, how, return_path::whole);
  }

  address lend(const placement::request& wanted, effort how) override {
    return take({}, wanted, how, return_path::in_parts);
  }

  // On the caller's stream the driver may hand out a block that queued work still uses. On a
  // stream that has no other work, it hands out one whose free has completed.
  address take(maybe_stream stream, const placement::request& wanted, effort how,
               return_path back) {
    collect(how == effort::usual ? a_few_batches : pending_frees::all);
    if (how == effort::waiting && may_grow_by(wanted.size)) {
      shrink(0, device_wait::allowed);
    }
    const bool ordered = stream && kind_ == memory_kind::device;
    const stream_ref on = ordered ? *stream : own_stream_;
    const std::size_t with_room = wanted.size + wanted.alignment - placement::unit;
    const range whole{take_on(on, with_room, wanted.size), with_room};
    if (whole.begin == nowhere) return nowhere;
    const range block{placement::round_up(whole.begin, wanted.alignment), wanted.size};
    undo_on_failure(on, {whole.begin, block.size}, [&] {
      if (!ordered) cuda_.stream_synchronize(own_stream_.get());
      if (whole == block && back == return_path::whole) return;
      block_table::slot& slot = blocks_.make_slot(block);
      chunks_.add(whole, block.size);
      // A record keeps the block's free off the hot path. A graph's blocks get one from the graph.
      if (back == return_path::whole)
        slot.store({block.begin, block.size, block_record::live | padded});
    });
    return block.begin;
  }

  address take_on(stream_ref stream, std::size_t size, std::size_t charge) {
    if (!used_limit_.charge(charge)) return nowhere;
    CUdeviceptr begin = 0;
    const CUresult code = cuda_.pool_allocate.raw(&begin, size, pool_.handle(), stream.get());
    if (code == CUDA_SUCCESS) return begin;
    used_limit_.refund(charge);
    if (code == CUDA_ERROR_OUT_OF_MEMORY) return nowhere;
    driver::fail(cuda_.pool_allocate.name, code, device_.ordinal());
  }

  template <class Step>
  void undo_on_failure(stream_ref stream, range held, const Step& step) {
    scope_guard undo([&] { driver::guarded([&] { free_on(stream, held); }); });
    step();
    undo.dismiss();
  }

  bool checks_frees() const noexcept override { return false; }

  void free_on(stream_ref stream, range block) override {
    if (memory_nodes_) forget_node(block.begin);
    chunks_.take_back(block, [&](address whole) { cuda_.pool_free(whole, stream.get()); });
    used_limit_.refund(block.size);
  }

  void release(range unused) override {
    const driver::scope active(device_.primary().get());
    try {
      free_on(own_stream_, unused);
    } catch (const error& failure) {
      // A foreign pointer must not stay pending, where it would fail every later call.
      if (failure.code() != CUDA_ERROR_INVALID_VALUE) throw;
      diagnose(severity::error, failure.what());
    }
  }

  bool joins(address at) const noexcept override { return !chunks_.begins_at(at); }

  address take_in_capture(stream_ref stream, const driver::capture& capture,
                          const placement::request& wanted, effort how) override {
    if (!memory_nodes_ || wanted.alignment != placement::unit) {
      return resource_state::take_in_capture(stream, capture, wanted, how);
    }
    capturing_thread::add_to(capture);
    const range block{take_on(stream, wanted.size, wanted.size), wanted.size};
    if (block.begin == nowhere) {  // the call on the stream has outdated `capture`
      const driver::capture now = driver::capture_of(stream.get());
      if (now.state != capturing) return take({}, wanted, how);
      return resource_state::take_in_capture(stream, now, wanted, how);
    }
    undo_on_failure(stream, block, [&] {
      const std::lock_guard lock(nodes_mutex_);
      node_blocks_.insert(block.begin);
    });
    return block.begin;
  }

  // The driver refuses a free node for any other block, which the graph then keeps.
  void free_captured(stream_ref stream, const driver::capture& capture, range block) override {
    if (is_node(block.begin)) return free_on(stream, block);
    resource_state::free_captured(stream, capture, block);
  }

  range live_block(const void* pointer, std::size_t bytes) override {
    const range block = plausible_block(pointer, bytes);
    if (!is_node(block.begin)) return block;
    throw std::invalid_argument(
        "holdfast: the block belongs to a memory node, whose life the driver "
        "manages; order its uses before its free");
  }

  bool is_node(address block) {
    if (!memory_nodes_) return false;
    const std::lock_guard lock(nodes_mutex_);
    return node_blocks_.contains(block);
  }

  void forget_node(address block) {
    const std::lock_guard lock(nodes_mutex_);
    node_blocks_.erase(block);
  }

  // The driver's figures include other users of a shared pool, whom the limit does not bind.
  std::size_t bytes_against_limit() override {
    if (limit_ == unlimited) return stats().used_bytes;
    return pending_.subtract_from([&] { return used_limit_.charged(); });
  }

  bool may_grow_by(std::size_t bytes) override { return bytes <= limit_ - used_limit_.charged(); }

  /// Once the last handle has gone, the owner of a borrowed pool may destroy it at any moment.
  bool may_use_handle() const noexcept { return pool_.owned() || !is_closed(); }

  std::size_t reserved_bytes() override {
    return may_use_handle() ? pool_.get(pool_attribute::reserved_current) : 0;
  }

  void shrink(std::size_t keep, device_wait how) override {
    // The memory of nodes is not the pool's.
    if (memory_nodes_ && how == device_wait::allowed) cuda_.graph_memory_trim(device_.ordinal());
    if (reserved_bytes() <= keep) return;
    if (trim_leaves_idle(keep) < sweep_step || how == device_wait::forbidden) return;
    {
      const activity waiting("holdfast: wait for the device");
      device_.primary().wait_for_all_work();
    }
    sweep(trim_leaves_idle(keep));
    trim_leaves_idle(keep);
  }

  void shed(std::size_t bytes, device_wait how) override {
    constexpr std::size_t drivers_step = 32 << 20;
    const std::size_t reserved = reserved_bytes();
    shrink(reserved - std::min(reserved, placement::round_up(bytes, drivers_step)), how);
  }

  std::size_t trim_leaves_idle(std::size_t keep) {
    cuda_.stream_synchronize(own_stream_.get());
    cuda_.pool_trim(pool_.handle(), keep);
    const std::size_t reserved = pool_.get(pool_attribute::reserved_current);
    const std::size_t used = pool_.get(pool_attribute::used_current);
    return reserved > keep && reserved > used ? reserved - used : 0;
  }

  // The driver trims a freed block only once the host has synchronized the stream that freed it,
  // and that stream is not ours to touch. Allocating the idle bytes moves them to our own.
  void sweep(std::size_t idle) {
    earlier_peak_ = stats().peak_used_bytes;
    const std::size_t reserved = pool_.get(pool_attribute::reserved_current);
    std::vector<CUdeviceptr> taken;
    taken.reserve(idle / sweep_step);
    CUdeviceptr block = 0;
    cuuint64_t now = reserved;
    while (taken.size() < idle / sweep_step && now <= reserved &&
           !cuda_.pool_allocate.raw(&block, sweep_step, pool_.handle(), own_stream_.get())) {
      taken.push_back(block);
      cuda_.pool_attribute.or_report(pool_.handle(), CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &now);
    }
    for (const CUdeviceptr each : taken) {
      driver::clean_up([&] { cuda_.pool_free(each, own_stream_.get()); });
    }
    pool_.set(pool_attribute::used_high, 0);
  }

  static constexpr std::size_t sweep_step = 2 << 20;

  native_pool pool_;
  const stream own_stream_;
  const bool memory_nodes_;
  used_limit used_limit_{limit_};
  chunk_table chunks_;
  std::atomic<std::size_t> earlier_peak_{0};
  std::mutex nodes_mutex_;
  std::unordered_set<address> node_blocks_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
