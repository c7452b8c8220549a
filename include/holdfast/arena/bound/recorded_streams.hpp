// The other streams that use a bound block, until its free.
#pragma once

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include <holdfast/arena/bound/bound_lane.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// PyTorch's `record_stream` covers what a stream queues until the block's free, so the event can
/// be recorded only then. Thread-safe.
class recorded_streams {
 public:
  struct uses {
    struct stream_use {
      stream_ref stream;
      driver::context context;
      bool was_eager;  // at one of the calls that named it
    };

    std::vector<stream_use> streams;
    prior_work work;  // that was fenced at once
  };

  void add(address block, const uses::stream_use& use) {
    const std::lock_guard lock(mutex_);
    auto& known = uses_[block].streams;
    const auto same = std::find_if(known.begin(), known.end(), [&](const uses::stream_use& each) {
      return each.stream == use.stream && each.context == use.context;
    });
    if (same == known.end()) return known.push_back(use);
    same->was_eager = same->was_eager || use.was_eager;
  }

  void add(address block, const prior_work& work) {
    const std::lock_guard lock(mutex_);
    uses_[block].work.add(work);
  }

  /// Forgets the block, and says in `freed` what its reuse must wait for.
  void fence_uses(delayed_free& freed) {
    std::unique_lock lock(mutex_);
    auto found = uses_.extract(freed.block.begin);
    lock.unlock();
    if (!found) return;
    freed.work = std::move(found.mapped().work);
    for (const uses::stream_use& each : found.mapped().streams) {
      if (!driver::guarded([&] { fence_use(each, freed); }))
        freed.work.add(prior_work::all_of(each.context));
    }
  }

 private:
  static void fence_use(const uses::stream_use& use, delayed_free& freed) {
    if (!use.context.alive()) return;
    // The free may come on another thread, where this handle means another stream.
    if (use.stream == stream_ref(CU_STREAM_PER_THREAD))
      return freed.work.add(prior_work::all_of(use.context));
    const driver::scope active(use.context.get());
    if (driver::capture_of(use.stream.get()).state == driver::stream_state::eager) {
      return freed.work.add(prior_work(fence_on(use.stream)));
    }
    freed.in_capture = true;
    if (use.was_eager) freed.work.add(prior_work::all_of(use.context));
  }

  std::mutex mutex_;
  std::unordered_map<address, uses> uses_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
