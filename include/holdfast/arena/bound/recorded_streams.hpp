// The other streams that use a bound block, until its free.
#pragma once

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include <holdfast/arena/bound/bound_lane.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Null if the stream is capturing. Another thread may begin that at any moment, and an event that
/// has landed in its capture must never be queried, hence the second look.
inline fence fence_if_eager(stream_ref stream) {
  const auto is_eager = [&] {
    return driver::capture_of(stream.get()).state == driver::stream_state::eager;
  };
  fence made = is_eager() ? fence_on(stream) : nullptr;
  return made && is_eager() ? made : nullptr;
}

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
    if (fence after = fence_if_eager(use.stream))
      return freed.work.add(prior_work(std::move(after)));
    freed.in_capture = true;
    if (!use.was_eager) return;
    const auto earlier = std::make_shared<unfenced_work>(use.context);
    freed.work.add(prior_work(earlier));
    freed.before_capture.emplace_back(use.stream, earlier);
  }

  std::mutex mutex_;
  std::unordered_map<address, uses> uses_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
