#include "footprint/player.hpp"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <variant>
#include <vector>

#include "harness/gpu.hpp"

namespace bench::footprint {
namespace {

/// After the first pass, memory is sampled at only one allocation in so many.
constexpr std::size_t later_sample_interval = 256;

void sleep_microseconds(void* count) {
  std::this_thread::sleep_for(std::chrono::microseconds(reinterpret_cast<std::intptr_t>(count)));
}

CUevent shared_event() {
  static CUevent event = [] {
    CUevent created = nullptr;
    BENCH_CU(cuEventCreate, &created, CU_EVENT_DISABLE_TIMING);
    return created;
  }();
  return event;
}

/// What the driver takes at the first use of a stream or a host function is no contender's.
void warm_up(std::size_t streams) {
  for (std::size_t i = 0; i < streams; ++i) {
    BENCH_CU(cuLaunchHostFunc, shared_stream(i), sleep_microseconds, nullptr);
    BENCH_CU(cuEventRecord, shared_event(), shared_stream(i));
  }
  BENCH_CU(cuCtxSynchronize);
}

class player {
 public:
  player(const workload& work, const contender& who, measurement& result)
      : work_(work), result_(result), blocks_(work.slots) {
    warm_up(work.streams);
    if (const std::size_t room = free_device_bytes();
        work.device_room != 0 && room > work.device_room) {
      ballast_.emplace(room - work.device_room);
    }
    for (std::size_t i = 0; i < (who.one_source ? 1 : work.tenants); ++i) {
      sources_.push_back(who.make(work.limit));
    }
    free_at_start_ = free_device_bytes();
  }

  void run() {
    const auto start = std::chrono::steady_clock::now();
    for (; result_.passes < work_.passes; ++result_.passes) {
      free_survivors();
      for (const operation& next : work_.operations) std::visit(*this, next);
    }
    BENCH_CU(cuCtxSynchronize);
    result_.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    sample();
    for (const auto& each : sources_) each->trim();
    result_.trimmed = {live_, reserved().now, taken()};
  }

  /// Leaves nothing on the device to count against the next workload.
  void clear() {
    BENCH_CU(cuCtxSynchronize);
    free_survivors();
    BENCH_CU(cuCtxSynchronize);
    for (const auto& each : sources_) each->trim();
  }

  void operator()(const allocate_block& step) {
    CUstream stream = shared_stream(step.stream);
    void* pointer = source_of(step.tenant).allocate(stream, step.bytes);
    blocks_[step.slot] = {pointer, step.bytes, stream, step.tenant};
    live_ += step.bytes;
    result_.peak.live = std::max(result_.peak.live, live_);
    if (result_.passes == 0 || ++allocations_ % later_sample_interval == 0) sample();
  }
  void operator()(const free_block& step) { free(blocks_[step.slot], shared_stream(step.stream)); }
  void operator()(const order_streams& step) const {
    BENCH_CU(cuEventRecord, shared_event(), shared_stream(step.earlier));
    BENCH_CU(cuStreamWaitEvent, shared_stream(step.later), shared_event(), 0);
  }
  void operator()(const wait_for_stream& step) const {
    BENCH_CU(cuStreamSynchronize, shared_stream(step.stream));
  }
  void operator()(const delay_stream& step) const {
    BENCH_CU(cuLaunchHostFunc, shared_stream(step.stream), sleep_microseconds,
             reinterpret_cast<void*>(step.time.count()));
  }

 private:
  source& source_of(std::size_t tenant) const { return *sources_[tenant % sources_.size()]; }

  void free(block& live, CUstream stream) {
    source_of(live.tenant).deallocate(stream, live);
    live_ -= std::exchange(live, {}).bytes;
  }

  void free_survivors() {
    for (block& each : blocks_) {
      if (each.pointer != nullptr) free(each, each.stream);
    }
  }

  /// The tenants' peaks come at different times, so they cannot be added.
  reserved_bytes reserved() const {
    reserved_bytes all;
    for (const auto& each : sources_) {
      const reserved_bytes own = each->reserved();
      all.now += own.now;
      all.peak = std::max({all.peak, own.peak, all.now});
    }
    return all;
  }

  std::size_t taken() const {
    return free_at_start_ - std::min(free_at_start_, free_device_bytes());
  }

  /// The device is slow to ask, so it is asked when the contender admits to a change, and now and
  /// then in case it does not.
  void sample() {
    const auto [now, peak] = reserved();
    result_.peak.reserved = std::max(result_.peak.reserved, peak);
    if (std::exchange(last_reserved_, now) != now || ++samples_ % 256 == 0) {
      result_.peak.taken = std::max(result_.peak.taken, taken());
    }
  }

  const workload& work_;
  measurement& result_;
  std::optional<device_buffer> ballast_;
  std::vector<std::unique_ptr<source>> sources_;
  std::vector<block> blocks_;
  std::size_t free_at_start_ = 0;
  std::size_t live_ = 0;
  std::size_t last_reserved_ = 0;
  std::size_t allocations_ = 0;
  std::size_t samples_ = 0;
};

}  // namespace

measurement play(const workload& work, const contender& who) {
  bind_context();
  measurement result;
  player playing(work, who, result);
  try {
    playing.run();
  } catch (const std::exception& failure) {
    result.error = failure.what();
  }
  playing.clear();
  return result;
}

}  // namespace bench::footprint
