// Gives a bound block back to its lane once the other streams that used it have finished.
#pragma once

#include <functional>
#include <list>
#include <mutex>

#include <holdfast/arena/bound/recorded_streams.hpp>
#include <holdfast/platform/scope_guard.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class delayed_frees {
 public:
  enum patience { poll_oldest, poll_all, after_captures, wait };

  explicit delayed_frees(heap& shared) noexcept : shared_(shared) {}

  std::function<void(const bound_block&)> listener;

  /// The caller is one of the lane's users, and does not hold its lock.
  void finish(bound_lane& own, patience how) const {
    if (how == wait) work_of(own).wait();  // other threads still see the entries meanwhile
    std::list<delayed_free> taken;
    std::unique_lock lock(own.lock);
    taken.splice(taken.end(), own.delayed);
    // Outside a pool, nothing that a capture has queued can meet the block's next owner.
    const bool captures_count = own.is_held;
    lock.unlock();
    if (taken.empty()) return;
    const scope_guard put_back([&] {
      const std::lock_guard held(own.lock);
      own.delayed.splice(own.delayed.begin(), taken);
    });
    for (auto at = taken.begin(); at != taken.end();) {
      if (how == after_captures) leave_captures(*at);
      if (!(at->in_capture && captures_count) && at->work.has_finished()) {
        give_back(own, *at);
        at = taken.erase(at);
      } else if (how == poll_oldest) {
        break;
      } else {
        ++at;
      }
    }
  }

 private:
  static prior_work work_of(bound_lane& own) {
    prior_work all;
    const std::lock_guard lock(own.lock);
    for (const delayed_free& each : own.delayed) {
      if (!each.in_capture || !own.is_held) all.add(each.work);
    }
    return all;
  }

  static void leave_captures(delayed_free& freed) {
    freed.in_capture = false;
    for (const auto& [stream, work] : std::exchange(freed.before_capture, {})) {
      if (!work->context.alive()) continue;
      const driver::scope active(work->context.get());
      if (fence after = fence_if_eager(stream)) work->set_late_fence(std::move(after));
    }
  }

  void give_back(bound_lane& own, const delayed_free& freed) const {
    if (listener) listener(freed.block);  // before anyone can allocate the address again
    const std::lock_guard lock(own.lock);
    own.put_any({freed.block.begin, freed.size}, shared_);
    own.delayed_bytes -= freed.size;
    --own.users;
  }

  heap& shared_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
