// Statistics, snapshots and history.
#include <iterator>

#include "backend.hpp"
#include "snapshot.hpp"

namespace holdfast::torch {

DeviceStats backend::getDeviceStats(DeviceIndex device) { return on(device).stats(); }

void backend::resetAccumulatedStats(DeviceIndex device) {
  on(device).counts.reset_totals(on(device).shortages());
}

void backend::resetPeakStats(DeviceIndex device) {
  on(device).counts.reset_peaks();
  on(device).for_each_memory([](auto& each) { each.reset_peaks(); });
}

// The native allocator's snapshot has its own segments, the annotations and the settings.
caching::SnapshotInfo backend::snapshot(MempoolId_t pool, bool with_traces) {
  caching::SnapshotInfo all = native_.snapshot(pool, with_traces);
  all.device_traces.clear();
  for (std::size_t index = 0; index < devices_.size(); ++index) {
    device_allocator& own = *devices_[index];
    std::vector<SegmentInfo> segments;
    own.for_each_memory([&](auto& each) {
      std::ranges::move(
          segments_of(each.pieces(), static_cast<DeviceIndex>(index), own.counts.events),
          std::back_inserter(segments));
    });
    if (with_traces)
      all.device_traces.push_back(cut_to_segments(own.counts.events.entries(), segments));
    const auto active = static_cast<std::size_t>(own.stats().active_bytes[0].current);
    own.counts.events.record(TraceEntry::SNAPSHOT, {nullptr, active, nullptr, number_of(pool)});
    std::ranges::copy_if(segments, std::back_inserter(all.segments), [&](const SegmentInfo& each) {
      return number_of(pool) == framework::no_pool || each.owner_private_pool_id == pool;
    });
  }
  std::ranges::sort(all.segments, {},
                    [](const SegmentInfo& each) { return std::pair(each.device, each.address); });
  return all;
}

void backend::recordHistory(bool enabled, CreateContextFn gather, std::size_t most_entries,
                            RecordContext when, bool clears,
                            const std::vector<std::string>& skipped) {
  native_.recordHistory(enabled, gather, most_entries, when, clears, skipped);
  for (const auto& device : devices_) {
    device->counts.events.apply({enabled, gather, most_entries, when, clears, skipped});
  }
}

void backend::pushCompileContext(std::string& context) {
  native_.pushCompileContext(context);
  thread_notes::own().compile_contexts.push_back(context);
}

void backend::popCompileContext() {
  native_.popCompileContext();
  std::vector<std::string>& contexts = thread_notes::own().compile_contexts;
  if (!contexts.empty()) contexts.pop_back();
}

void backend::setUserMetadata(const std::string& metadata) {
  native_.setUserMetadata(metadata);
  thread_notes::own().metadata = metadata;
}

void backend::attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) {
  for (const auto& device : devices_) device->add_observer(observer);
}

void backend::attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) {
  for (const auto& device : devices_) device->counts.events.add_tracker(tracker);
}

#if HOLDFAST_TORCH_SINCE(12)
stack_trace backend::getContextForPointer(const void* pointer) {
  const auto found = holder_of(pointer);
  return found ? found->device->counts.events.origin_of(pointer)
               : native_.getContextForPointer(pointer);
}
#endif

#if HOLDFAST_TORCH_SINCE(14)
void backend::annotateMemory(const void* begin, const std::string& metadata) {
  const auto found = holder_of(begin);
  if (!found) return native_.annotateMemory(begin, metadata);
  history& events = found->device->counts.events;
  TraceEntry entry = events.entry_for(TraceEntry::ANNOTATE, found->memory->find(begin),
                                      events.gather(RecordContext::ALLOC));
  entry.user_metadata_ = metadata;
  events.record(entry);
}
#endif

}  // namespace holdfast::torch
