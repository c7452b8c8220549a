// PyTorch's allocator for one device. `allocate` and `free`, at the top, are the hot path.
#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAException.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <limits>
#include <mutex>
#include <new>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "call_sites.hpp"
#include "chosen_resources.hpp"
#include "figures.hpp"
#include "pool_table.hpp"

namespace holdfast::torch {

/// Thread-safe. It makes no context on its device until that is asked for memory or a limit.
class device_allocator {
 public:
  /// The device is current, and `bytes` is not 0.
  [[gnu::always_inline]] void* allocate(std::size_t bytes, cudaStream_t stream) {
    framework::device_memory* const from = opened();
    void* const begin = from != nullptr && !pools.has_routes() && !chosen.has_choices()
                            ? from->reuse(stream, bytes, framework::no_pool)
                            : nullptr;
    // Inlined, this is where the backend returns to. See Note [Workspaces].
    if (begin == nullptr) return allocate_generally(bytes, stream, __builtin_return_address(0));
    count_allocated({begin, bytes, stream});
    return begin;
  }

  /// False if the block is not one of that resource, which may be null.
  [[gnu::always_inline]] bool free(framework::device_memory* from, void* begin) {
    if (from == nullptr) return false;
    if (is_observed()) [[unlikely]] {
      return free_observed(*from, begin);
    }
    framework::block freed;
    return count_freed(from->free(begin, freed), freed);
  }

  bool free_if_chosen(void* begin) {
    const auto all = chosen.all();
    return std::ranges::any_of(*all, [&](const auto& each) { return free(each.get(), begin); });
  }

  device_allocator(DeviceIndex device, framework::library& library, caching::CUDAAllocator& native)
      : counts(device), device_(device), library_(library), native_(native) {}

  figures counts;
  pool_table pools;
  chosen_resources chosen;

  /// The default resource, or null before its first use.
  framework::device_memory* opened() const noexcept {
    return memory_.load(std::memory_order_acquire);
  }

  framework::device_memory& memory() {
    std::call_once(opening_, [&] {
      framework::device_memory& made = library_.open(device_);
      const double fraction = caching::CUDAAllocatorConfig::per_process_memory_fraction();
      if (fraction < 1) made.set_limit(bytes_in(fraction));
      made.listen(counts);
      memory_ = &made;
    });
    return *opened();
  }

  /// Where the calling thread's tensors go.
  framework::device_memory& current() {
    framework::device_memory* const choice = chosen.current();
    return choice != nullptr ? *choice : memory();
  }

  /// The calling thread allocates from that resource until `chosen_resources::end_choice`.
  void begin_choice(holdfast_resource* resource) {
    const std::lock_guard lock(adopting_);
    framework::device_memory* found =
        memory().resource() == resource ? opened() : chosen.find(resource);
    if (found == nullptr) {
      chosen.drop_abandoned();
      found = &chosen.add(library_.adopt(resource));
      found->listen(counts);
    }
    chosen.begin_choice(*found);
  }

  /// Visits the resources that are in use, the default first.
  template <class Visitor>
  void for_each_memory(const Visitor& visitor) const {
    if (opened() == nullptr) return;
    visitor(*opened());
    const auto all = chosen.all();
    for (const auto& each : *all) visitor(*each);
  }

  /// The resource that has a live block there, or null.
  framework::device_memory* holder_of(const void* begin) const {
    if (opened() != nullptr && opened()->find(begin).begin != nullptr) return opened();
    framework::device_memory* holder = nullptr;
    for_each_memory([&](auto& each) {
      if (each.find(begin).begin != nullptr) holder = &each;
    });
    return holder;
  }

  std::vector<framework::block> live_blocks(MempoolId_t pool) const {
    std::vector<framework::block> all;
    for_each_memory([&](auto& each) {
      std::ranges::copy(each.live_blocks(number_of(pool)), std::back_inserter(all));
    });
    return all;
  }

  std::size_t pool_bytes(MempoolId_t pool) const {
    std::size_t sum = 0;
    for_each_memory([&](auto& each) { sum += each.pool_bytes(number_of(pool)); });
    return sum;
  }

  void trim() {
    for_each_memory([](auto& each) { each.trim(); });
    chosen.drop_abandoned();
  }

  /// Makes free memory of a stream or a pool into this block.
  void restore(const framework::block& block) {
    bool is_restored = false;
    for_each_memory([&](auto& each) { is_restored = is_restored || each.restore(block); });
    TORCH_CHECK(is_restored, "holdfast: the ", block.bytes, " bytes at ", block.begin,
                " are not free memory of that stream and pool");
    count_allocated(block);
  }

  double fraction() {
    const std::size_t limit = memory().limit();
    return std::min(1.0, static_cast<double>(limit) / static_cast<double>(total_memory()));
  }

  void set_fraction(double fraction) { memory().set_limit(bytes_in(fraction)); }

  DeviceStats stats() { return counts.read(shortages()); }
  std::size_t shortages() const {
    std::size_t sum = chosen.former_shortages();
    for_each_memory([&](auto& each) { sum += each.shortages(); });
    return sum;
  }

  void add_observer(caching::OutOfMemoryObserver observer) {
    const std::lock_guard lock(observers_mutex_);
    observers_.push_back(std::move(observer));
  }

 private:
  bool is_observed() const {
    return counts.events.is_watched() || c10::impl::GPUTrace::haveState ||
           c10::memoryProfilingEnabled();
  }

  [[gnu::always_inline]] void count_allocated(const framework::block& block) {
    counts.blocks.allocated(block.bytes);
    if (is_observed()) [[unlikely]] {
      tell_of_allocation(block);
    }
  }

  [[gnu::always_inline]] bool count_freed(framework::free_result result,
                                          const framework::block& freed) noexcept {
    if (result == framework::free_result::complete) [[likely]] {
      counts.blocks.freed(freed.bytes);
    } else if (result == framework::free_result::delayed) {
      counts.blocks.freed_but_active(freed.bytes);
    }
    return result != framework::free_result::unknown;
  }

  [[gnu::noinline]] void tell_of_allocation(const framework::block& block) {
    if (counts.events.is_watched()) {
      counts.events.allocated(block, counts.events.gather(RecordContext::STATE));
    }
    tell_profiler(block.begin, static_cast<std::int64_t>(counted_size(block.bytes)));
    if (const c10::impl::PyInterpreter* const python = c10::impl::GPUTrace::get_trace()) {
      (*python)->trace_gpu_memory_allocation(c10::kCUDA,
                                             reinterpret_cast<std::uintptr_t>(block.begin));
    }
  }

  [[gnu::noinline]] bool free_observed(framework::device_memory& from, void* begin) {
    framework::block freed;
    // A forked child finds nothing, though its frees are accepted.
    if (from.find(begin).begin == nullptr)
      return from.free(begin, freed) != framework::free_result::unknown;
    if (const c10::impl::PyInterpreter* const python = c10::impl::GPUTrace::get_trace()) {
      (*python)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<std::uintptr_t>(begin));
    }
    const stack_trace stack = counts.events.gather(RecordContext::ALL);
    std::unique_lock in_order(counts.events.mutex);
    const framework::free_result result = from.free(begin, freed);
    if (!count_freed(result, freed)) return false;
    counts.events.freed(freed, stack);
    if (result == framework::free_result::complete) counts.events.completed(freed, stack);
    in_order.unlock();
    tell_profiler(begin, -static_cast<std::int64_t>(counted_size(freed.bytes)));
    return true;
  }

  void tell_profiler(void* begin, std::int64_t change) {
    if (!c10::memoryProfilingEnabled()) return;
    const auto [allocated, reserved] = totals();
    c10::reportMemoryUsageToProfiler(begin, change, allocated, reserved, {c10::kCUDA, device_});
  }

  std::pair<std::size_t, std::size_t> totals() {
    const DeviceStats now = stats();
    return {now.allocated_bytes[0].current, now.reserved_bytes[0].current};
  }

  [[gnu::noinline]] void* allocate_generally(std::size_t bytes, cudaStream_t stream,
                                             const void* site) {
    const pool_choice pool = pools.choose(stream);
    if (pool.is_native) return allocate_natively(bytes, stream);
    framework::block block{nullptr, bytes, stream, number_of(pool.id)};
    const bool is_workspace = chosen.current() != nullptr && sites_.asks_for_workspace(site);
    framework::device_memory& from = is_workspace ? memory() : current();
    block.begin = from.reuse(stream, bytes, block.pool);
    if (block.begin == nullptr) {
      bind_context(stream);
      // This is how tensors come back that other processes have finished with.
      for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
        c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
      }
      try {
        block.begin = allocate_beside_native(from, block);
      } catch (const std::bad_alloc& failure) {
        void* const spare =
            block.pool == framework::no_pool ? take_spare(from, bytes, stream) : nullptr;
        return spare != nullptr ? spare : fail(block, failure.what());
      }
      if (block.pool != framework::no_pool) counts.count_pool(pool.id, pool_bytes(pool.id));
    }
    count_allocated(block);
    return block.begin;
  }

  // Programs rely on cudaMalloc giving a context to a thread that has none. This call does the
  // same, leaves any other context in place, and is legal in a capture.
  static void bind_context(cudaStream_t stream) {
    cudaStreamCaptureStatus ignored{};
    C10_CUDA_IGNORE_ERROR(cudaStreamIsCapturing(stream, &ignored));
  }

  // Each of the two allocators makes the other give memory back before it fails.
  void* allocate_beside_native(framework::device_memory& from, const framework::block& block) {
    try {
      return from.allocate(block.stream, block.bytes, block.pool);
    } catch (const std::bad_alloc&) {
      const bool has_memory = native_.getDeviceStats(device_).reserved_bytes[0].current != 0;
      if (!has_memory || pools.has_routes()) throw;  // its empty_cache would harm a capture
    }
    native_.emptyCache();
    return from.allocate(block.stream, block.bytes, block.pool);
  }

  void* allocate_natively(std::size_t bytes, cudaStream_t stream) {
    try {
      return native_.raw_alloc_with_stream(bytes, stream);
    } catch (const c10::OutOfMemoryError&) {
      trim();
    }
    try {
      return native_.raw_alloc_with_stream(bytes, stream);
    } catch (const c10::OutOfMemoryError& failure) {
      return fail({nullptr, bytes, stream}, failure.what_without_backtrace());
    }
  }

  void* take_spare(framework::device_memory& from, std::size_t bytes, cudaStream_t stream) {
    for (const MempoolId_t& pool : pools.spares()) {
      if (!pools.has(pool) && has_native_room(pool, bytes, stream)) {
        native_.beginAllocateToPool(device_, pool,
                                    [own = std::this_thread::get_id()](cudaStream_t) {
                                      return own == std::this_thread::get_id();
                                    });
        const auto end = c10::make_scope_exit([&] {
          native_.endAllocateToPool(device_, pool);
          native_.releasePool(device_, pool);
        });
        return native_.raw_alloc_with_stream(bytes, stream);
      }
      if (void* const begin = from.reuse(stream, bytes, number_of(pool))) {
        count_allocated({begin, bytes, stream, number_of(pool)});
        return begin;
      }
    }
    return nullptr;
  }

  bool has_native_room(MempoolId_t id, std::size_t bytes, cudaStream_t stream) {
    const auto fits = [&](const caching::BlockInfo& block) {
      return !block.active && block.size >= bytes;
    };
    return std::ranges::any_of(native_.snapshot(id, false).segments, [&](const SegmentInfo& each) {
      return each.stream == stream &&
             each.is_large == (bytes > c10::CachingAllocator::kSmallSize) &&
             std::ranges::any_of(each.blocks, fits);
    });
  }

  [[noreturn]] void* fail(framework::block block, const char* details) {
    std::size_t free = 0;
    std::size_t total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    counts.count_failure();
    block.begin = reinterpret_cast<void*>(free);  // as the viewer expects it
    counts.events.record(TraceEntry::OOM, block, counts.events.gather(RecordContext::STATE));
    const auto [allocated, reserved] = totals();
    c10::reportOutOfMemoryToProfiler(static_cast<std::int64_t>(counted_size(block.bytes)),
                                     allocated, reserved, {c10::kCUDA, device_});
    std::unique_lock lock(observers_mutex_);
    const std::vector<caching::OutOfMemoryObserver> observers = observers_;
    lock.unlock();
    for (const auto& each : observers)
      each(device_, block.bytes, std::min(total, current().limit()), free);
    // Libraries that shrink a batch and retry look for these first words.
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ",
                             c10::CachingAllocator::format_size(block.bytes), ". ", details));
  }

  std::size_t total_memory() const { return library_.total_memory(device_); }

  std::size_t bytes_in(double fraction) const {
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction,
                ". Please set within [0, 1].");
    if (fraction == 1) return std::numeric_limits<std::size_t>::max();
    return static_cast<std::size_t>(fraction * static_cast<double>(total_memory()));
  }

  const DeviceIndex device_;
  framework::library& library_;
  caching::CUDAAllocator& native_;
  std::atomic<framework::device_memory*> memory_{nullptr};
  std::once_flag opening_;
  std::mutex adopting_;
  call_sites sites_;
  std::mutex observers_mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

}  // namespace holdfast::torch
