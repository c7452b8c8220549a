// Fences a stream's earlier work at the next call that is given the stream.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include <holdfast/core/stream.hpp>
#include <holdfast/pending/prior_work.hpp>
#include <holdfast/pending/stream_hints.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Note [Late fences]
/// No event can be recorded on a stream that is capturing, nor on one that the present call was not
/// given. The next eager call with the same handle can, if the handle still means the same stream.
/// Ids tell that. A capturing stream gives none, but ids only increase, so one that is no higher
/// than that of a stream made at the time belongs to a stream that existed then. The driver does
/// not promise the order, so a GPU test pins it down.
class late_fences {
 public:
  /// The streams that are awaited. It may miss one, which that stream's next miss makes up for.
  const stream_hints& hints() const noexcept { return hints_; }
  bool awaits(stream_ref stream) const noexcept { return hints_.contains(stream); }

  /// Call with each eager stream that the resource is given, at least the first time.
  void note_stream(stream_ref stream) noexcept {
    CUstream known = sole_stream_.load(std::memory_order_relaxed);
    if (known == stream.get() || known == several || stream.get() == CU_STREAM_LEGACY) return;
    if (known != nullptr || !sole_stream_.compare_exchange_strong(known, stream.get()))
      sole_stream_ = several;
  }

  /// Whether no other stream that could begin a capture has been noted.
  bool is_sole(stream_ref stream) const noexcept {
    return stream.get() != several && sole_stream_ == stream.get();
  }

  /// For a stream that is not eager now.
  prior_work work_on(stream_ref stream, const driver::context& context,
                     const driver::capture& capture) {
    std::optional<cuuint64_t> capture_id;
    if (capture.state == driver::stream_state::capturing) capture_id = capture.id;
    if (auto same = find(stream.get(), capture_id)) return prior_work(std::move(same));
    driver::stream_id newest = ~driver::stream_id{0};
    try {
      if (stream.get() != CU_STREAM_LEGACY)
        newest = driver::id_of_eager(holdfast::stream(context).get());
    } catch (const error&) {
      return prior_work::all_of(context);  // a full device may have no room for a stream
    }
    prior_work work = await(stream.get(), context, {{}, 0, newest, pthread_self(), capture_id});
    hints_.add(stream);
    return work;
  }

  /// For a stream whose id is known.
  prior_work work_on(CUstream handle, driver::stream_id id, const driver::context& context) {
    return await(handle, context, {{}, id, id, {}, {}});
  }

  /// The stream is eager. Returns whether any work has got its fence.
  bool record(stream_ref stream) {
    if (count_.load(std::memory_order_relaxed) == 0) return false;
    const std::vector<std::shared_ptr<unfenced_work>> due = take_due(stream);
    if (due.empty()) return false;
    const fence after = fence_on(stream);
    for (const auto& each : due) each->set_late_fence(after);
    return true;
  }

 private:
  struct awaited {
    std::weak_ptr<unfenced_work> work;
    driver::stream_id lowest_id;
    driver::stream_id highest_id;
    std::optional<pthread_t> thread;  // tells per-thread streams apart where the id is not known
    std::optional<cuuint64_t> capture;
  };

  std::shared_ptr<unfenced_work> find(CUstream handle, std::optional<cuuint64_t> capture) {
    const std::lock_guard lock(mutex_);
    const auto [first, end] = awaited_.equal_range(handle);
    if (!capture || first == end || handle == CU_STREAM_PER_THREAD) return nullptr;
    const awaited& latest = std::prev(end)->second;
    return latest.capture == capture ? latest.work.lock() : nullptr;
  }

  prior_work await(CUstream handle, const driver::context& context, awaited entry) {
    auto work = std::make_shared<unfenced_work>(context);
    entry.work = work;
    const std::lock_guard lock(mutex_);
    if (awaited_.size() >= prune_at_) {
      std::erase_if(awaited_, [](const auto& each) { return each.second.work.expired(); });
      prune_at_ = 2 * awaited_.size() + 16;
    }
    awaited_.emplace(handle, entry);
    count_ = awaited_.size();
    return prior_work(std::move(work));
  }

  std::vector<std::shared_ptr<unfenced_work>> take_due(stream_ref stream) {
    std::vector<std::shared_ptr<unfenced_work>> due;
    const std::lock_guard lock(mutex_);
    hints_.remove(stream);
    auto [at, end] = awaited_.equal_range(stream.get());
    if (at == end) return due;
    const driver::stream_id id = driver::id_of_eager(stream.get());
    const driver::context context = driver::context::of(stream.get());
    // A default stream's handle has many owners at once. Any other has had a new one, if it
    // differs.
    const bool is_shared = stream.get() == CU_STREAM_LEGACY || stream.get() == CU_STREAM_PER_THREAD;
    while (at != end) {
      const awaited& each = at->second;
      auto work = each.work.lock();
      const bool is_own_thread = stream.get() != CU_STREAM_PER_THREAD || !each.thread ||
                                 pthread_equal(*each.thread, pthread_self()) != 0;
      const bool is_same = work && work->context == context && is_own_thread &&
                           id >= each.lowest_id && id <= each.highest_id;
      if (is_same) due.push_back(work);
      at = is_same || !work || !is_shared ? awaited_.erase(at) : std::next(at);
    }
    count_ = awaited_.size();
    return due;
  }

  stream_hints hints_;
  static inline CUstream const several = CU_STREAM_PER_THREAD;
  std::atomic<CUstream> sole_stream_{nullptr};
  std::atomic<std::size_t> count_{0};
  alignas(64) std::mutex mutex_;
  std::multimap<CUstream, awaited> awaited_;
  std::size_t prune_at_ = 16;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
