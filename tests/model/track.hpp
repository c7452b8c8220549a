// One stream as one thread sees it: each thing that a program does to a block, done to the
// resource and to the model together.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "model/program.hpp"

namespace holdfast::test::model {

class track {
 public:
  /// A branch of a capture is a track of its own, whose progress word nothing writes.
  track(program& shared, dice& random, CUstream handle, std::shared_ptr<graph_life> capture = {})
      : stream(handle),
        program_(shared),
        random_(random),
        capture_(std::move(capture)),
        progress_(shared.work.new_word()) {}

  CUstream stream;
  /// The stream's context, unless that is the primary one.
  CUcontext other_context = nullptr;
  /// Every use of these is ordered before the stream's end, or is known to the resource.
  std::vector<block> blocks;
  /// False for an invalidated capture, and for the legacy stream beside a blocking capture.
  bool takes_work = true;
  std::size_t nodes = 0;
  std::string last_refusal;

  void follow(const track& earlier) {
    if (&earlier == this) return;
    wait_for(earlier.record_event());
    known_.add(earlier.known_);
  }

  void synchronize() const {
    watchdog::watch("synchronize", waits::maybe, [&] { RELAXED(cuStreamSynchronize(stream)); });
  }

  /// Adds to `blocks`, unless the resource refuses.
  bool allocate(const std::shared_ptr<subject>& source, std::size_t bytes, std::size_t alignment,
                bool sync) {
    ++program_.counts.operations;
    const auto call = [&] {
      return sync ? source->allocate_sync(bytes, alignment)
                  : source->allocate(stream, bytes, alignment);
    };
    block made{source, request(*source, call), bytes, ++program_.stamps};
    if (made.start == nullptr) return false;
    require(device_pointer(made.start) % alignment == 0, "a block is misaligned");
    require((source->live_bytes += bytes) <= source->limit, "live blocks exceed the limit");
    const bool on_stream = takes_work && !sync;
    const bool ordered = on_stream && !source->is_for_cpu();
    enter(made, {on_stream ? capture_.get() : nullptr, ordered ? &known_ : nullptr});
    if (on_stream && capture_) {
      made.record->hold(capture_);
      if (ordered) made.record->scratch_of = capture_.get();
    }
    if (source->is_for_cpu()) *made.start = *touch_of(made).last() = made.stamp;
    use(made);
    blocks.push_back(std::move(made));
    return true;
  }

  void allocate_growable(const std::shared_ptr<subject>& source, std::size_t max_bytes) {
    void* const start = watchdog::watch("allocate_growable", waits::never, [&] {
      return source->pages().allocate_growable(stream, max_bytes);
    });
    block& made =
        blocks.emplace_back(source, static_cast<word*>(start), 0, ++program_.stamps, max_bytes);
    enter(made, {capture_.get(), nullptr});
    resize(made);
  }

  /// Work that is queued or captured goes on using the old size.
  void resize(block& growable) {
    ++program_.counts.operations;
    subject& source = *growable.source;
    const std::size_t bytes = random_.one_in(8) ? 0 : random_.below(growable.max_bytes + 1) / 4 * 4;
    if (capture_) growable.record->hold(capture_);
    const auto call = [&] {
      const std::size_t usable = source.pages().resize_growable(stream, growable.start, bytes);
      require(usable >= bytes && usable <= growable.max_bytes, "a growable block has a wrong size");
      return growable.start;
    };
    // Taking back what it has given up may wait for its recorded uses.
    const bool may_wait = growable.has_recorded_use && bytes > growable.bytes;
    if (request(source, call, may_wait ? waits::maybe : waits::never) == nullptr) {
      require(bytes > growable.bytes, "a block was refused a smaller size");
      return;
    }
    if (bytes > growable.bytes) ++program_.counts.growths;
    if (bytes < growable.bytes && !growable.record->holders.empty())
      ++program_.counts.shrinks_under_a_graph;
    source.live_bytes += bytes - std::exchange(growable.bytes, bytes);
    growable.is_stamped = growable.is_stamped_in_capture = false;
    use(growable);
  }

  void use(block& used) {
    if (capture_ && takes_work && !used.record->is_held_by(capture_)) declare_use(used);
    queue_use(used);
    // A pause waits only for the contexts that the arena has heard of.
    if (other_context != nullptr && program_.may_pause(*used.source)) declare_use(used);
  }

  /// Tells the resource that the block's free need not be ordered after this stream.
  void declare_use(block& used) {
    ++program_.counts.operations;
    const bool attaches = capture_ && random_.one_in(3);
    if (attaches) {
      watchdog::watch("attach", waits::never,
                      [&] { used.source->attach(stream_ref(stream), used.start, used.bytes); });
    } else {
      watchdog::watch("record_use", waits::never,
                      [&] { used.source->record_use(stream, used.start, used.bytes); });
      used.has_recorded_use = true;
    }
    if (!capture_) return;
    used.record->hold(capture_);
    // Recorded scratch may be used again, after all of its `captured_uses`.
    if (attaches) used.record->scratch_of = nullptr;
    used.record->is_recorded = true;
  }

  void free(block freed) {
    if (random_.one_in(2)) queue_use(freed);
    free_unused(std::move(freed));
  }

  /// Queues no further use of the block.
  void free_unused(block freed) {
    if (capture_ && takes_work) freed.record->hold(capture_);
    if (!takes_work) freed.record->scratch_of = nullptr;
    leave(freed);
    if (other_context != nullptr) ++program_.counts.frees_in_other_context;
    watchdog::watch("deallocate", waits::never, [&] {
      if (freed.max_bytes != 0)
        return freed.source->pages().deallocate_growable(stream, freed.start);
      if (by_address(freed)) return freed.source->deallocate_by_address(stream, freed.start);
      freed.source->deallocate(stream, freed.start, freed.bytes);
    });
  }

  void free_sync(block freed) {
    synchronize();
    if (!freed.record->uses.finished() || freed.max_bytes != 0) return free(std::move(freed));
    leave(freed);
    watchdog::watch("deallocate_sync", waits::never, [&] {
      if (by_address(freed)) return freed.source->deallocate_by_address({}, freed.start);
      freed.source->deallocate_sync(freed.start, freed.bytes);
    });
  }

  void free_all() {
    while (!blocks.empty()) free(random_.take(blocks));
  }

  void send(block sent) { program_.post({std::move(sent), record_event(), known_}); }

  void receive() {
    for (parcel& each : program_.collect()) {
      wait_for(each.sent);
      known_.add(each.known);
      blocks.push_back(std::move(each.contents));
    }
  }

  /// Reads the block's ends. Its uses must have finished.
  bool has_its_stamp(const block& stamped) const {
    word* const seen = program_.work.new_word();
    return std::ranges::all_of(std::array{stamped.start, touch_of(stamped).last()}, [&](word* end) {
      program_.work.relay(stream, seen, end);
      synchronize();
      return peek(seen) == stamped.stamp;
    });
  }

 private:
  CUevent record_event() const {
    const in_context home(other_context);
    CUevent made = nullptr;
    RELAXED(cuEventCreate(&made, CU_EVENT_DISABLE_TIMING));
    RELAXED(cuEventRecord(made, stream));
    return made;
  }

  /// Destroys the event.
  void wait_for(CUevent recorded) const {
    RELAXED(cuStreamWaitEvent(stream, recorded, 0));
    RELAXED(cuEventDestroy(recorded));
  }

  static touch touch_of(const block& used) {
    const auto count = static_cast<word>((used.bytes - sizeof(word)) / touch::stride + 1);
    return {used.start, count, used.stamp, used.is_stamped || used.is_stamped_in_capture ? 1U : 0U};
  }

  bool by_address(const block& freed) { return freed.source->is_arena() && random_.one_in(3); }

  // All of a block's uses write the same stamp, so they may overlap one another.
  void queue_use(block& used) {
    if (!takes_work || used.is_off_limits || used.bytes == 0) return;
    touch work = touch_of(used);
    work.cycles = random_.one_in(8) ? 200'000 : 0;
    work.progress = capture_ ? nullptr : progress_;
    work.tick = ++ticks_;
    nodes += program_.work.queue(stream, work);
    known_.add({progress_, ticks_});
    (capture_ ? used.record->captured_uses : used.record->uses).add({progress_, ticks_});
    (capture_ ? used.is_stamped_in_capture : used.is_stamped) = true;
  }

  word* try_request(subject& source, const std::function<void*()>& call, waits with_no_limit) {
    try {
      const waits right = source.limit == unlimited ? with_no_limit : waits::maybe;
      return static_cast<word*>(watchdog::watch("allocate", right, call));
    } catch (const out_of_memory& refusal) {
      if (source.limit == unlimited) fail(std::string("with no limit: ") + refusal.what());
      last_refusal = refusal.what();
      return nullptr;
    }
  }

  // A refusal was false if a trim is all that it takes. Only a program's sole thread can tell, and
  // only if no graph has given memory back meanwhile.
  word* request(subject& source, const std::function<void*()>& call,
                waits with_no_limit = waits::never) {
    const bool can_tell = program_.threads == 1 && source.limit != unlimited;
    const statistics before = can_tell ? source.stats() : statistics{};
    if (can_tell) sim::settle();
    word* start = try_request(source, call, with_no_limit);
    if (can_tell && source.is_arena()) {
      require(source.stats().reserved_bytes <=
                  std::max(before.reserved_bytes, source.present_limit.load()),
              "an arena has grown past the limit that was set");
    }
    if (start != nullptr) return start;
    ++program_.counts.refusals;
    if (source.budget) {
      ++program_.counts.refusals_on_a_budget;
      return nullptr;  // The graphs of its neighbours may give memory back at any time.
    }
    // An arena that is still above a lowered limit does not wait for memory.
    if (!can_tell || (source.is_arena() && before.reserved_bytes > source.present_limit))
      return nullptr;
    watchdog::watch("trim", waits::maybe, [&] { source.trim(0); });
    start = try_request(source, call, with_no_limit);
    if (start != nullptr && source.stats().graph_bytes >= before.graph_bytes) {
      fail("a trim was all that this request needed: " + last_refusal);
    }
    return start;
  }

  // A page may be mapped at two addresses.
  std::vector<std::shared_ptr<tenancy>> enter_pages(const block& made) const {
    std::vector<std::shared_ptr<tenancy>> displaced;
    const CUdeviceptr end = device_pointer(made.start) + made.bytes;
    for (CUdeviceptr at = device_pointer(made.start), next = 0; at < end; at = next) {
      next = std::min<CUdeviceptr>(end, (at / (2 * mib) + 1) * 2 * mib);
      if (const std::uint64_t physical = sim::physical_address(at)) {
        std::ranges::move(program_.physical_addresses.enter(physical, next - at, made.record),
                          std::back_inserter(displaced));
      }
    }
    return displaced;
  }

  void enter(const block& made, const claim& by) const {
    frontier unordered;
    auto displaced = program_.addresses.enter(device_pointer(made.start),
                                              std::max(made.bytes, made.max_bytes), made.record);
    for (auto& last : enter_pages(made)) {
      if (std::ranges::find(displaced, last) != displaced.end()) continue;
      ++program_.counts.reuses_at_another_address;
      displaced.push_back(std::move(last));
    }
    for (const auto& last : displaced) unordered.add(check_succession(*last, *made.record, by));
    if (!displaced.empty()) ++program_.counts.reuses;
    if (made.record->shares_bytes) ++program_.counts.scratch_reuses;
    const auto is_recorded_scratch = [&](const auto& last) {
      return last->is_recorded && by.capture != nullptr && last->scratch_of == by.capture;
    };
    if (std::ranges::any_of(displaced, is_recorded_scratch)) ++program_.counts.recorded_reuses;
    if (unordered.finished()) return;
    // The resource may have made the stream wait. The simulated driver runs only the work that a
    // synchronize needs, so this finds out.
    ++program_.counts.reuses_ordered_by_resource;
    synchronize();
    require(unordered.finished(), "unordered uses on two streams share a byte");
  }

  void leave(const block& freed) const {
    ++program_.counts.operations;
    freed.source->live_bytes -= freed.bytes;
    freed.record->freed = true;
  }

  program& program_;
  dice& random_;
  std::shared_ptr<graph_life> capture_;
  word* progress_;
  word ticks_ = 0;
  frontier known_;
};

}  // namespace holdfast::test::model
