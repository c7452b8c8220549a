// The one object whose life is a graph's life. Resources hang their holds on it.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include <holdfast/graph/capture_order.hpp>
#include <holdfast/pending/pending_frees.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// What one resource keeps for one keeper. It may die in a driver callback, so its destructor
/// makes no CUDA call.
class hold {
 public:
  virtual ~hold() = default;
  /// The memory must also outlast this work.
  virtual void outlast(const prior_work& launches) = 0;
};

/// Owned by a `holdfast::graph`, or by a CUDA user object, which the driver passes on to every
/// clone, executable and launch.
class keeper {
 public:
  keeper() = default;
  keeper(const keeper&) = delete;
  keeper& operator=(const keeper&) = delete;

  ~keeper() {
    if (!capture_ || driver::forked()) return;
    const std::lock_guard lock(known().mutex);
    known().keepers.erase(*capture_);
  }

  /// Makes the keeper of a capture that has just begun. The caller owns it.
  static std::shared_ptr<keeper> for_new(const driver::capture& capture) {
    return enrol(std::make_shared<keeper>(), capture);
  }

  /// The keeper of any capture. If there is none yet, the capture's graph gets one.
  static std::shared_ptr<keeper> of(const driver::capture& capture) {
    if (auto found = lookup(capture.id)) return found;
    return enrol(owned_by(capture.graph), capture);
  }

  static std::shared_ptr<keeper> owned_by(CUgraph graph) {
    auto made = std::make_shared<keeper>();
    share_with(graph, made);
    return made;
  }

  /// Gives the graph a reference to `kept`, in a user object that the graph owns.
  static CUuserObject share_with(CUgraph graph, const std::shared_ptr<keeper>& kept) {
    using reference = std::shared_ptr<keeper>;
    auto owned = std::make_unique<reference>(kept);
    const auto drop = [](void* held) { delete static_cast<reference*>(held); };
    CUuserObject object = nullptr;
    driver::api().object_create(&object, owned.get(), drop, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    [[maybe_unused]] const reference* dropped_by_the_driver = owned.release();
    try {
      driver::api().graph_retain_object(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
    } catch (...) {
      driver::api().object_release.or_report(object, 1);
      throw;
    }
    return object;
  }

  /// The hold of the resource that `key` names; `make` is called if there is none.
  template <class Make>
  hold& hold_of(const void* key, const Make& make) {
    const std::lock_guard lock(mutex_);
    for (const auto& [owner, existing] : holds_) {
      if (owner == key) return *existing;
    }
    holds_.reserve(holds_.size() + 1);
    return *holds_.emplace_back(key, make()).second;
  }

  /// The keeper of the capture's scratch group, or null.
  keeper* group() {
    const std::lock_guard lock(mutex_);
    return group_.get();
  }

  /// False if the capture is in another group already.
  bool join(const std::shared_ptr<keeper>& group) {
    const std::lock_guard lock(mutex_);
    if (!group_) group_ = group;
    return group_ == group;
  }

  bool holds_anything() {
    const std::lock_guard lock(mutex_);
    return !holds_.empty() || group_;
  }

  void outlast(const prior_work& launches) {
    const std::lock_guard lock(mutex_);
    for (const auto& entry : holds_) entry.second->outlast(launches);
    if (group_) group_->outlast(launches);
  }

  capture_order order;

 private:
  // A shortcut only. Where a shared object has a copy of its own, it misses, and the capture gets
  // a second keeper.
  struct directory {
    std::mutex mutex;
    std::unordered_map<cuuint64_t, std::weak_ptr<keeper>> keepers;
  };

  [[gnu::visibility("default")]] static directory& known() {
    static auto* const never_destroyed = new directory;
    return *never_destroyed;
  }

  static std::shared_ptr<keeper> lookup(cuuint64_t id) {
    const std::lock_guard lock(known().mutex);
    const auto found = known().keepers.find(id);
    return found != known().keepers.end() ? found->second.lock() : nullptr;
  }

  static std::shared_ptr<keeper> enrol(const std::shared_ptr<keeper>& made,
                                       const driver::capture& capture) {
    const std::lock_guard lock(known().mutex);
    const auto [entry, added] = known().keepers.try_emplace(capture.id, made);
    if (added) made->capture_ = capture.id;
    auto first = entry->second.lock();
    return first ? first : made;
  }

  std::mutex mutex_;
  std::optional<cuuint64_t> capture_;
  std::shared_ptr<keeper> group_;
  std::vector<std::pair<const void*, std::unique_ptr<hold>>> holds_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
