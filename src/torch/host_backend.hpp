// Pinned tensors, from the process's pinned arena.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <functional>
#include <iterator>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "history.hpp"

namespace holdfast::torch {

/// There is one in a process, and it is never destroyed. Private pools of pinned memory, which
/// captures use, stay with PyTorch's own allocator, as do older tensors.
class host_backend final : public at::HostAllocator, framework::listener {
 public:
  host_backend(framework::library& library, at::HostAllocator& native)
      : library_(library), native_(native) {
    only_ = this;
    pthread_atfork(nullptr, nullptr, [] { only_ = nullptr; });
  }

  at::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0 || goes_to_a_pool()) return native_.allocate(bytes);
    void* begin = nullptr;
    holdfast_resource* const from = arena();
    const holdfast_status status = timed(
        stats_.host_alloc_time, [&] { return holdfast_allocate_sync(from, bytes, 512, &begin); });
    TORCH_CHECK_WITH(OutOfMemoryError, status != HOLDFAST_OUT_OF_MEMORY,
                     "Pinned host memory is short. ", holdfast_last_error());
    TORCH_CHECK(status == HOLDFAST_OK, holdfast_last_error());
    auto give_back = c10::make_scope_exit([&] { holdfast_free_sync(arena(), begin); });
    const stack_trace stack = events_.gather(RecordContext::STATE);
    const std::lock_guard lock(mutex_);
    live_.try_emplace(begin, live_block{bytes, {}});
    give_back.release();
    stats_.active_requests.increase(1);
    stats_.active_bytes.increase(counted_size(bytes));
    if (events_.is_watched()) events_.allocated({begin, bytes}, stack);
    return {begin, begin, [](void* block) { only_ != nullptr ? only_->free(block) : void(); },
            c10::kCPU};
  }

  /// `pointer` may lie inside a block, or in memory that is not pinned at all.
  bool record_event(void* pointer, void* context, c10::Stream stream) override {
    std::unique_lock lock(mutex_);
    const auto after = live_.upper_bound(pointer);
    if (after != live_.begin()) {
      auto& [begin, block] = *std::prev(after);
      if (pointer < static_cast<std::byte*>(begin) + block.bytes) {
        if (std::ranges::count(block.streams, stream) == 0) block.streams.push_back(stream);
        return true;
      }
    }
    lock.unlock();
    return native_.record_event(pointer, context, stream);
  }

  void empty_cache() override {
    native_.empty_cache();
    if (arena_ == nullptr) return;
    const auto trim = [&] { return holdfast_trim(arena_, 0); };
    TORCH_CHECK(timed(stats_.host_free_time, trim) == HOLDFAST_OK, holdfast_last_error());
  }

  at::HostStats get_stats() override {
    at::HostStats all = native_.get_stats();
    const std::lock_guard lock(mutex_);
    for (const auto member : gauges) {
      for (const auto field : {&Stat::current, &Stat::peak, &Stat::allocated, &Stat::freed}) {
        all.*member.*field += stats_.*member.*field;
      }
    }
    all.num_host_alloc += stats_.allocations.allocated;
    all.num_host_free += stats_.allocations.freed;
    for (const auto member : times) add(all.*member, stats_.*member);
    return all;
  }

  void reset_accumulated_stats() override {
    native_.reset_accumulated_stats();
    reset(&Stat::reset_accumulated, &duration::reset_accumulated);
  }

  void reset_peak_stats() override {
    native_.reset_peak_stats();
    reset(&Stat::reset_peak, &duration::reset_peak);
  }

  void begin_allocate_to_pool(MempoolId_t pool, std::function<bool(c10::Stream)> filter) override {
    native_.begin_allocate_to_pool(pool, filter);
    const std::lock_guard lock(mutex_);
    routes_.emplace(pool, std::move(filter));
  }

  void end_allocate_to_pool(MempoolId_t pool) override {
    native_.end_allocate_to_pool(pool);
    const std::lock_guard lock(mutex_);
    routes_.erase(pool);
  }

  void release_pool(MempoolId_t pool) override { native_.release_pool(pool); }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  // Blocks of the two allocators have different deleters, so there is no raw one.
  c10::DeleterFnPtr raw_deleter() const override { return nullptr; }
  bool is_simple_data_ptr(const c10::DataPtr& pointer) const override {
    return Allocator::is_simple_data_ptr(pointer);
  }

#if HOLDFAST_TORCH_SINCE(14)
  void record_history(bool enabled, CreateContextFn gather, std::size_t most_entries,
                      RecordContext when, bool clears) override {
    native_.record_history(enabled, gather, most_entries, when, clears);
    events_.apply({enabled, gather, most_entries, when, clears});
  }

  bool is_history_enabled() const override { return events_.is_enabled(); }

  std::vector<c10::CachingDeviceAllocator::HostSegmentInfo> get_segments() override {
    auto all = native_.get_segments();
    const std::lock_guard lock(mutex_);
    for (const auto& [begin, block] : live_) {
      auto& segment = all.emplace_back();
      segment.address = reinterpret_cast<std::size_t>(begin);
      segment.size = counted_size(block.bytes);
      segment.allocated = segment.active = true;
      segment.context_when_allocated = events_.origin_of(begin);
#if HOLDFAST_TORCH_SINCE(16)
      segment.requested_size = block.bytes;
#endif
    }
    return all;
  }

  std::vector<TraceEntry> get_traces() override {
    std::vector<TraceEntry> all;
    std::ranges::merge(
        native_.get_traces(), events_.entries(), std::back_inserter(all),
        [](const TraceEntry& a, const TraceEntry& b) { return a.time_.t_ < b.time_.t_; });
    return all;
  }

  void record_external_register(void* begin, std::size_t bytes) override {
    native_.record_external_register(begin, bytes);
  }
  void record_external_unregister(void* begin) override {
    native_.record_external_unregister(begin);
  }
#endif

#if HOLDFAST_TORCH_SINCE(16)
  void begin_allocate_current_thread_to_pool(MempoolId_t pool) override {
    native_.begin_allocate_current_thread_to_pool(pool);
    ++thread_routes_;
  }
  void end_allocate_current_thread_to_pool(MempoolId_t pool) override {
    native_.end_allocate_current_thread_to_pool(pool);
    --thread_routes_;
  }
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(const void*) const override {
    return {};
  }
  void create_pool(MempoolId_t pool) override { native_.create_pool(pool); }
  int get_pool_use_count(MempoolId_t pool) override { return native_.get_pool_use_count(pool); }
  bool retain_pool(MempoolId_t pool) override { return native_.retain_pool(pool); }
  bool is_host_mem_pool(MempoolId_t pool) override { return native_.is_host_mem_pool(pool); }
#endif

 private:
  using duration = c10::CachingAllocator::DurationStat;

  struct live_block {
    std::size_t bytes;
    std::vector<c10::Stream> streams;
  };

  static constexpr std::array gauges{&at::HostStats::active_requests, &at::HostStats::active_bytes,
                                     &at::HostStats::allocations, &at::HostStats::allocated_bytes};
  static constexpr std::array times{&at::HostStats::host_alloc_time,
                                    &at::HostStats::host_free_time};

  // A device that has a context already is preferred, so that a rank makes none on device 0.
  holdfast_resource* arena() {
    std::call_once(opening_, [&] {
      const DeviceIndex device =
          c10::cuda::getDeviceIndexWithPrimaryContext().value_or(c10::cuda::current_device());
      library_.listen_to_pinned(device, *this);
      arena_ = library_.pinned(device);
    });
    return arena_;
  }

  bool goes_to_a_pool() {
    const std::lock_guard lock(mutex_);
    return thread_routes_ != 0 || std::ranges::any_of(routes_, [](const auto& route) {
             return route.second(c10::cuda::getCurrentCUDAStream());
           });
  }

  // If a stream's work cannot be fenced, the block stays allocated: reuse might corrupt a copy.
  void free(void* begin) noexcept try {
    const stack_trace stack = events_.gather(RecordContext::ALL);
    std::unique_lock lock(mutex_);
    const auto found = live_.extract(begin);
    const live_block& block = found.mapped();
    stats_.active_requests.decrease(1);
    stats_.active_bytes.decrease(counted_size(block.bytes));
    lock.unlock();
    if (events_.is_watched()) {
      events_.freed({begin, block.bytes}, stack);
      events_.completed({begin, block.bytes}, stack);
    }
    for (const c10::Stream& each : block.streams) {
      const c10::cuda::CUDAGuard on_its_device(each.device());
      const holdfast_status status =
          holdfast_record_use(arena_, c10::cuda::CUDAStream(each), begin, block.bytes);
      if (status != HOLDFAST_OK) return;
    }
    holdfast_free_sync(arena_, begin);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): CUDA has failed, or shut down
  }

  void reserved(void*, std::size_t size, bool) noexcept override { count(&Stat::increase, size); }
  void released(void*, std::size_t size, bool) noexcept override { count(&Stat::decrease, size); }
  void completed(const framework::block&) noexcept override {}

  void count(void (Stat::*change)(std::size_t), std::size_t size) noexcept {
    has_called_driver_ = true;
    const std::lock_guard lock(mutex_);
    (stats_.allocations.*change)(1);
    (stats_.allocated_bytes.*change)(size);
  }

  /// Counts the step's time if it reaches the driver.
  template <class Step>
  holdfast_status timed(duration& figure, const Step& step) {
    has_called_driver_ = false;
    const auto start = std::chrono::steady_clock::now();
    const holdfast_status status = step();
    if (!has_called_driver_) return status;
    const std::lock_guard lock(mutex_);
    figure.increase((std::chrono::steady_clock::now() - start) / std::chrono::microseconds(1));
    return status;
  }

  static void add(duration& sum, const duration& more) noexcept {
    if (more.count == 0) return;
    sum.min = sum.count != 0 ? std::min(sum.min, more.min) : more.min;
    sum.max = std::max(sum.max, more.max);
    sum.total += more.total;
    sum.count += more.count;
  }

  void reset(void (Stat::*how)(), void (duration::*how_for_times)()) {
    const std::lock_guard lock(mutex_);
    for (const auto member : gauges) (stats_.*member.*how)();
    for (const auto member : times) (stats_.*member.*how_for_times)();
  }

  static inline host_backend* only_ = nullptr;  // null in a forked child, which frees nothing
  static inline thread_local int thread_routes_ = 0;
  static inline thread_local bool has_called_driver_ = false;
  framework::library& library_;
  at::HostAllocator& native_;
  std::atomic<holdfast_resource*> arena_{nullptr};
  std::once_flag opening_;
  history events_{0};
  std::mutex mutex_;
  std::map<void*, live_block> live_;
  std::map<MempoolId_t, std::function<bool(c10::Stream)>> routes_;
  at::HostStats stats_;
};

}  // namespace holdfast::torch
