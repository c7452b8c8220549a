// What `torch.cuda.memory._record_memory_history` records, for one device or for pinned memory.
#pragma once

#include <c10/util/ApproximateClock.h>

#include <atomic>
#include <cstddef>
#include <deque>
#include <mutex>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "release.hpp"

namespace holdfast::torch {

struct history_settings {
  bool enabled = false;
  CreateContextFn gather = nullptr;
  std::size_t most_entries = 0;
  RecordContext when = RecordContext::NEVER;
  bool clears = false;
  std::vector<std::string> skipped_actions{};
};

/// The latest entries. Their times become microseconds since 1970 as they are read.
template <class Entry>
class recent_entries {
 public:
  void apply(const history_settings& settings) {
    most_ = settings.enabled ? std::max<std::size_t>(settings.most_entries, 1) : 0;
    while (entries_.size() > (settings.clears ? 0 : most_)) entries_.pop_front();
  }

  void add(const Entry& entry) {
    entries_.push_back(entry);
    if (entries_.size() > most_) entries_.pop_front();
  }

  std::vector<Entry> read() {
    std::vector<Entry> all(entries_.begin(), entries_.end());
    if (all.empty()) return all;
    const auto nanoseconds = clock_.makeConverter();
    for (Entry& each : all) each.time_.t_ = nanoseconds(each.time_.approx_t_) / 1000;
    return all;
  }

 private:
  std::deque<Entry> entries_;
  std::size_t most_ = 0;
  c10::ApproximateClockToUnixTimeConverter clock_;
};

/// What the calling thread has said about its allocations.
struct thread_notes {
  std::vector<std::string> compile_contexts;
  std::string metadata;

  static thread_notes& own() {
    static thread_local thread_notes notes;
    return notes;
  }
};

/// Thread-safe. Hold `mutex` across a free and its entries, so that they come before those of the
/// address's next block.
class history {
 public:
  explicit history(DeviceIndex device) noexcept : device_(device) {}

  std::recursive_mutex mutex;

  /// The hot paths' test.
  bool is_watched() const noexcept { return is_watched_.load(std::memory_order_relaxed); }
  bool is_enabled() const noexcept { return is_enabled_; }

  void apply(const history_settings& settings) {
    TORCH_CHECK(settings.when == RecordContext::NEVER || settings.gather != nullptr);
    std::unordered_set<TraceEntry::Action> skipped;
    for (const std::string& name : settings.skipped_actions) {
      skipped.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
    }
    const std::lock_guard lock(mutex);
    skipped_ = std::move(skipped);
    entries_.apply(settings);
    if (settings.gather != nullptr) gather_ = settings.gather;
    when_ = settings.enabled ? settings.when : RecordContext::NEVER;
    is_enabled_ = settings.enabled;
    update_watched();
  }

  void add_tracker(caching::AllocatorTraceTracker tracker) {
    const std::lock_guard lock(mutex);
    trackers_.push_back(std::move(tracker));
    update_watched();
  }

  /// It may need the interpreter's lock, so call it under no other.
  stack_trace gather(RecordContext level) const {
    return when_.load() >= level ? gather_.load()() : nullptr;
  }

  void allocated(const framework::block& block, const stack_trace& stack) {
    const std::lock_guard lock(mutex);
    if (stack) origins_[block.begin] = stack;
    update_watched();
    record(TraceEntry::ALLOC, block, stack);
  }

  void freed(const framework::block& block, const stack_trace& stack) {
    const std::lock_guard lock(mutex);
    record(TraceEntry::FREE_REQUESTED, block, stack ? stack : origin_of(block.begin));
  }

  void completed(const framework::block& block, const stack_trace& stack) {
    const std::lock_guard lock(mutex);
    record(TraceEntry::FREE_COMPLETED, block, stack ? stack : origin_of(block.begin));
    origins_.erase(block.begin);
    update_watched();
  }

  stack_trace origin_of(const void* begin) {
    const std::lock_guard lock(mutex);
    const auto found = origins_.find(begin);
    return found != origins_.end() ? found->second : nullptr;
  }

  TraceEntry entry_for(TraceEntry::Action action, const framework::block& block,
                       const stack_trace& stack) const {
    const thread_notes& notes = thread_notes::own();
    return {action,
            device_,
            reinterpret_cast<std::size_t>(block.begin),
            block.bytes,
            block.stream,
            id_of(block.pool),
            c10::getApproximateTime(),
            when_.load() >= RecordContext::ALLOC ? stack : nullptr,
            notes.compile_contexts.empty() ? "N/A" : notes.compile_contexts.back(),
            notes.metadata};
  }

  void record(TraceEntry::Action action, const framework::block& block,
              const stack_trace& stack = nullptr) {
    if (is_watched()) record(entry_for(action, block, stack));
  }

  void record(const TraceEntry& entry) {
    const std::lock_guard lock(mutex);
    for (const caching::AllocatorTraceTracker& tracker : trackers_) tracker(entry);
    if (is_enabled_ && !skipped_.contains(entry.action_)) entries_.add(entry);
  }

  std::vector<TraceEntry> entries() {
    const std::lock_guard lock(mutex);
    return entries_.read();
  }

 private:
  void update_watched() noexcept {
    is_watched_ = is_enabled_ || !trackers_.empty() || !origins_.empty();
  }

  const DeviceIndex device_;
  std::atomic<bool> is_watched_{false};
  std::atomic<bool> is_enabled_{false};
  std::atomic<RecordContext> when_{RecordContext::NEVER};
  std::atomic<CreateContextFn> gather_{nullptr};
  std::unordered_set<TraceEntry::Action> skipped_;
  std::vector<caching::AllocatorTraceTracker> trackers_;
  std::unordered_map<const void*, stack_trace> origins_;
  recent_entries<TraceEntry> entries_;
};

}  // namespace holdfast::torch
