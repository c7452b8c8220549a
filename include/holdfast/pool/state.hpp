// The three pools' implementation: the driver allocates, and this makes that safe.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <iterator>
#include <map>
#include <mutex>
#include <vector>

#include <holdfast/pool/native_pool.hpp>
#include <holdfast/resource/state.hpp>

namespace holdfast::detail {

class pool_state final : public resource_state {
 public:
  pool_state(memory_kind kind, const pool_options& options, pool_origin origin, CUmemoryPool given)
      : resource_state(kind, options),
        pool_(kind, device_, options, origin, given),
        own_stream_(device_.primary()),
        memory_nodes_(options.memory_nodes) {
    const auto active = device_.activate();
    // A kernel faults on a pinned pool until its device is granted access.
    if (!pool_.accessible_from(device_.ordinal())) pool_.set_access(device_.ordinal(), true);
    const bool unset = pool_.get(pool_attribute::release_threshold) == 0;
    if (options.release_threshold || (unset && origin != pool_origin::borrowed)) {
      pool_.set(pool_attribute::release_threshold, options.release_threshold.value_or(unlimited));
    }
    if (options.initial_size != 0) {
      deallocate_generally({}, allocate_sync(options.initial_size, 1), options.initial_size);
      pool_.set(pool_attribute::used_high, 0);
    }
  }

  ~pool_state() override {
    driver::clean_up([&] {
      const auto active = device_.activate();
      drain_limbo();
    });
  }

  native_pool& native() noexcept { return pool_; }

  void* allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) {
    if (kind_ == memory_kind::device && is_plain(bytes) && is_plain_alignment(alignment) &&
        limbo_.bytes() == 0 && driver::is_eager(cuda_, stream.get())) [[likely]] {
      const relaxed_capture_scope relaxed;
      CUdeviceptr block = 0;
      if (!cuda_.pool_allocate.raw(&block, block_size(bytes), pool_.handle(), stream.get())) {
        return pointer_to(block);
      }
    }
    return allocate_generally(stream, bytes, alignment);
  }

  void deallocate(stream_ref stream, void* block, std::size_t bytes) noexcept {
    if (block != nullptr && is_plain(bytes) && !ledger_.may_list(address_of(block)) &&
        driver::is_eager(cuda_, stream.get())) [[likely]] {
      CUresult code = CUDA_SUCCESS;
      const bool tried = driver::guarded([&] {
        const relaxed_capture_scope relaxed;
        code = cuda_.pool_free.raw(address_of(block), stream.get());
      });
      if (tried && code == CUDA_SUCCESS) return;
    }
    deallocate_generally(stream, block, bytes);
  }

  void* allocate_sync(std::size_t bytes, std::size_t alignment) {
    return allocate_generally({}, bytes, alignment);
  }

  /// The driver's figures, so they include other users of a shared pool.
  statistics stats() override {
    const auto active = device_.activate();
    const std::size_t taken = pool_.get(pool_attribute::used_current);
    const std::size_t pending = std::min(taken, limbo_.bytes());
    return {.used_bytes = taken - std::min(taken, pending + padding_),
            .reserved_bytes = pool_.get(pool_attribute::reserved_current),
            .peak_used_bytes = std::max(earlier_peak_.load(), pool_.get(pool_attribute::used_high)),
            .peak_reserved_bytes = pool_.get(pool_attribute::reserved_high),
            .pending_bytes = pending,
            .graph_bytes = ledger_.graph_bytes()};
  }

  void forget_earlier_peak() noexcept { earlier_peak_ = 0; }

  void set_access(int ordinal, bool granted) override { pool_.set_access(ordinal, granted); }
  bool accessible_from(int ordinal) override { return pool_.accessible_from(ordinal); }

 private:
  /// A driver allocation that comes back in parts, or not by its own address.
  struct chunk {
    std::size_t size;
    std::size_t outstanding;
    std::size_t padding;  // for alignment, and the parts that have come back
  };

  // With a limit there is a count to keep, which is left to the general path.
  bool is_plain(std::size_t bytes) const noexcept {
    return limit_ == unlimited && bytes - 1 < capacity_;
  }

  static bool is_plain_alignment(std::size_t alignment) noexcept {
    return alignment <= placement::unit && std::has_single_bit(alignment);
  }

  std::size_t block_size(std::size_t bytes) const noexcept override {
    return placement::round_up(bytes, placement::unit);
  }

  bool may_own(range) const noexcept override { return true; }  // the driver checks

  address try_allocate(maybe_stream stream, const placement::request& wanted) override {
    if (limbo_.bytes() != 0) collect(stream, 2);
    const std::size_t size = wanted.size + wanted.alignment - placement::unit;
    address begin = take(stream, size);
    // A range in limbo may bring back more than its size: padding, or the rest of its chunk.
    if (begin == nowhere && size <= limit_ - (limbo_.bytes() != 0 ? 0 : charged_.load())) {
      const std::lock_guard alone(last_step_);
      while ((begin = take(stream, size)) == nowhere && wait_for_next_batch()) {
      }
      if (begin == nowhere) {
        give_back(0);
        begin = take(stream, size);
      }
    }
    if (begin == nowhere || size == wanted.size) return begin;
    const range block{placement::round_up(begin, wanted.alignment), wanted.size};
    add_chunk({begin, size}, block.size, stream, [&] { ledger_.track(block); });
    return block.begin;
  }

  // On the caller's stream the driver may hand out a block that queued work still uses. On a
  // stream that has no other work, it hands out one whose free has completed.
  address take(maybe_stream stream, std::size_t size) {
    const bool ordered = stream && kind_ == memory_kind::device;
    CUdeviceptr block = 0;
    if (!take_on(ordered ? *stream : own_stream_, size, block)) return nowhere;
    if (ordered) return block;
    if (const CUresult code = cuda_.stream_synchronize.raw(own_stream_.get())) {
      free_on(own_stream_, {block, size});
      driver::fail(cuda_.stream_synchronize.name, code, device_.ordinal());
    }
    return block;
  }

  bool take_on(stream_ref stream, std::size_t size, CUdeviceptr& block) {
    if (!charge(size)) return false;
    const CUresult code = cuda_.pool_allocate.raw(&block, size, pool_.handle(), stream.get());
    if (code == CUDA_SUCCESS) return true;
    refund(size);
    if (code == CUDA_ERROR_OUT_OF_MEMORY) return false;
    driver::fail(cuda_.pool_allocate.name, code, device_.ordinal());
  }

  bool charge(std::size_t size) noexcept {
    if (limit_ == unlimited) return true;
    std::size_t before = charged_;
    do {
      if (size > limit_ - before) return false;
    } while (!charged_.compare_exchange_weak(before, before + size));
    return true;
  }

  // A shared pool's block may have been charged elsewhere, so the count stops at zero.
  void refund(std::size_t size) noexcept {
    std::size_t before = charged_;
    while (before != 0 &&
           !charged_.compare_exchange_weak(before, before - std::min(before, size))) {
    }
  }

  void free_on(stream_ref stream, range block) override {
    cuda_.pool_free(block.begin, stream.get());
    refund(block.size);
  }

  address allocate_captured(stream_ref stream, const driver::capture& capture,
                            const placement::request& wanted) override {
    CUdeviceptr block = 0;
    if (memory_nodes_ && wanted.alignment == placement::unit &&
        take_on(stream, wanted.size, block)) {
      return block;
    }
    return resource_state::allocate_captured(stream, capture, wanted);
  }

  // The driver refuses a free node for an older block, which the ledger then keeps.
  void free_captured(stream_ref stream, const driver::capture& capture, range block) override {
    if (memory_nodes_ && !ledger_.lists(block.begin) &&
        cuda_.pool_free.unless(CUDA_ERROR_INVALID_VALUE, block.begin, stream.get())) {
      return refund(block.size);
    }
    resource_state::free_captured(stream, capture, block);
  }

  address acquire(const placement::request& wanted) override {
    const range block{resource_state::acquire(wanted), wanted.size};
    if (wanted.alignment == placement::unit) add_chunk(block, block.size, {}, [] {});
    return block.begin;
  }

  template <class Then>
  void add_chunk(range whole, std::size_t outstanding, maybe_stream stream, const Then& then) {
    try {
      {
        const std::lock_guard lock(chunks_mutex_);
        chunks_.emplace(whole.begin, chunk{whole.size, outstanding, whole.size - outstanding});
      }
      then();
      padding_ += whole.size - outstanding;
    } catch (...) {
      {
        const std::lock_guard lock(chunks_mutex_);
        chunks_.erase(whole.begin);
      }
      free_on(stream.value_or(own_stream_), whole);
      throw;
    }
  }

  void release(range unused) override {
    const driver::scope active(device_.primary().get());
    std::unique_lock lock(chunks_mutex_);
    decltype(chunks_)::node_type finished;
    if (const auto after = chunks_.upper_bound(unused.begin); after != chunks_.begin()) {
      auto& [begin, whole] = *std::prev(after);
      if (unused.begin < begin + whole.size) {
        if (whole.outstanding > unused.size) {
          whole.outstanding -= unused.size;
          whole.padding += unused.size;
          padding_ += unused.size;
          return;
        }
        unused = {begin, whole.size};
        finished = chunks_.extract(std::prev(after));
      }
    }
    lock.unlock();
    const CUresult code = cuda_.pool_free.raw(unused.begin, own_stream_.get());
    if (code == CUDA_SUCCESS && finished) padding_ -= finished.mapped().padding;
    if (code == CUDA_SUCCESS) return refund(unused.size);
    // A foreign pointer must not stay in limbo, where it would fail every later call.
    if (code == CUDA_ERROR_INVALID_VALUE) return driver::report(cuda_.pool_free.name, code);
    lock.lock();
    chunks_.insert(std::move(finished));
    lock.unlock();
    driver::fail(cuda_.pool_free.name, code, device_.ordinal());
  }

  bool extend(range) override { return false; }

  bool joins(address at) noexcept override {
    const std::lock_guard lock(chunks_mutex_);
    return !chunks_.contains(at);
  }

  void shrink(std::size_t keep) override {
    const std::lock_guard alone(last_step_);
    give_back(keep);
  }

  void give_back(std::size_t keep) {
    if (pool_.get(pool_attribute::reserved_current) <= keep) return;
    drain_limbo();
    if (trim_leaves_idle(keep) < sweep_step) return;
    {
      const activity waiting("holdfast: wait for the device");
      device_.primary().wait_for_all_work();
    }
    sweep(trim_leaves_idle(keep));
    trim_leaves_idle(keep);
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

  const driver::table& cuda_ = driver::api();
  native_pool pool_;
  const stream own_stream_;
  const bool memory_nodes_;
  std::atomic<std::size_t> charged_{0};  // counted only under a limit
  std::atomic<std::size_t> padding_{0};
  std::atomic<std::size_t> earlier_peak_{0};
  std::mutex chunks_mutex_;
  std::map<address, chunk> chunks_;
};

}  // namespace holdfast::detail
