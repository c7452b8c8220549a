// The one object whose life is a graph's life.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include <holdfast/driver/capture.hpp>
#include <holdfast/graph/launches.hpp>

#ifdef HOLDFAST_DEFINES_SLOW_PATHS
#include <unordered_map>

#include <holdfast/graph/graph_share.hpp>
#endif

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class capture_order;
class ended_graphs;
class pending_frees;
struct graph_share;

/// Owned by a `holdfast::graph`, by a `graph_memory`, or by a CUDA user object, which the driver
/// passes on to every clone, executable and launch. Thread-safe.
class graph_lifetime {
 public:
  HOLDFAST_SLOW graph_lifetime();
  graph_lifetime(const graph_lifetime&) = delete;
  graph_lifetime& operator=(const graph_lifetime&) = delete;

  /// It may run in a driver callback, so it makes no CUDA call and allocates nothing.
  HOLDFAST_SLOW ~graph_lifetime();

  /// The capture's lifetime. A new one is the caller's to own.
  HOLDFAST_SLOW static std::shared_ptr<graph_lifetime> owned_by_caller(
      const driver::capture& capture);

  /// The capture's lifetime. A new one is owned by the capture's graph.
  HOLDFAST_SLOW static std::shared_ptr<graph_lifetime> of(const driver::capture& capture);

  HOLDFAST_SLOW static std::shared_ptr<graph_lifetime> owned_by(CUgraph graph);

  /// Gives the graph a reference to `kept`, in a user object that the graph owns.
  HOLDFAST_SLOW static CUuserObject share_with(CUgraph graph,
                                               const std::shared_ptr<graph_lifetime>& kept);

  /// The share of the resource that these two belong to.
  HOLDFAST_SLOW std::shared_ptr<graph_share> share_of(ended_graphs& destination,
                                                      pending_frees& pending);

  /// The stream on which the capture began. The driver does not tell, so only its owner can.
  void set_origin(stream_ref stream) {
    const std::lock_guard lock(mutex_);
    origin_ = stream;
  }

  std::optional<stream_ref> origin() {
    const std::lock_guard lock(mutex_);
    return origin_;
  }

  /// What names the capture's scratch group, or null.
  std::shared_ptr<const void> group() {
    const std::lock_guard lock(mutex_);
    return group_;
  }

  /// False if the capture is in another group already.
  bool join(const std::shared_ptr<const void>& group) {
    const std::lock_guard lock(mutex_);
    if (!group_) group_ = group;
    return group_ == group;
  }

  /// The memory must also outlast these. An owner calls it as it lets go.
  HOLDFAST_SLOW void outlast(const launches& made) noexcept;

  /// The stream has left the capture. See Note [Late fences].
  HOLDFAST_SLOW void fence_earlier_work(stream_ref stream);

 private:
  HOLDFAST_SLOW static std::shared_ptr<graph_lifetime> look_up(cuuint64_t id);

  HOLDFAST_SLOW static std::shared_ptr<graph_lifetime> enrol(
      const std::shared_ptr<graph_lifetime>& made, const driver::capture& capture);

  std::mutex mutex_;
  std::optional<cuuint64_t> capture_;
  std::optional<stream_ref> origin_;
  std::shared_ptr<const void> group_;
  const std::shared_ptr<capture_order> order_;
  std::vector<std::shared_ptr<graph_share>> shares_;
};

#ifdef HOLDFAST_DEFINES_SLOW_PATHS

// A shortcut only. Where a shared object has a copy of its own, it misses, and the capture gets
// a second lifetime.
struct lifetime_directory {
  std::mutex mutex;
  std::unordered_map<cuuint64_t, std::weak_ptr<graph_lifetime>> lifetimes;
};

[[gnu::visibility("default")]] inline lifetime_directory& known_lifetimes() {
  static auto* const never_destroyed = new lifetime_directory;
  return *never_destroyed;
}

HOLDFAST_SLOW graph_lifetime::graph_lifetime() : order_(std::make_shared<capture_order>()) {}

HOLDFAST_SLOW graph_lifetime::~graph_lifetime() {
  if (driver::forked()) {
    new (&shares_) std::vector<std::shared_ptr<graph_share>>;  // their locks may be held for good
    return;
  }
  for (std::shared_ptr<graph_share>& each : shares_) each->destination->add(std::move(each));
  if (!capture_) return;
  const std::lock_guard lock(known_lifetimes().mutex);
  known_lifetimes().lifetimes.erase(*capture_);
}

HOLDFAST_SLOW std::shared_ptr<graph_lifetime> graph_lifetime::owned_by_caller(
    const driver::capture& capture) {
  if (auto found = look_up(capture.id)) return found;
  return enrol(std::make_shared<graph_lifetime>(), capture);
}

HOLDFAST_SLOW std::shared_ptr<graph_lifetime> graph_lifetime::of(const driver::capture& capture) {
  if (auto found = look_up(capture.id)) return found;
  return enrol(owned_by(capture.graph), capture);
}

HOLDFAST_SLOW std::shared_ptr<graph_lifetime> graph_lifetime::owned_by(CUgraph graph) {
  auto made = std::make_shared<graph_lifetime>();
  share_with(graph, made);
  return made;
}

HOLDFAST_SLOW CUuserObject graph_lifetime::share_with(CUgraph graph,
                                                      const std::shared_ptr<graph_lifetime>& kept) {
  using reference = std::shared_ptr<graph_lifetime>;
  auto owned = std::make_unique<reference>(kept);
  const auto drop = [](void* held) { delete static_cast<reference*>(held); };
  CUuserObject object = nullptr;
  driver::api().object_create(&object, owned.get(), drop, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  [[maybe_unused]] const reference* dropped_by_the_driver = owned.release();
  scope_guard release([&] { driver::api().object_release.or_report(object, 1); });
  driver::api().graph_retain_object(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  release.dismiss();
  return object;
}

HOLDFAST_SLOW std::shared_ptr<graph_share> graph_lifetime::share_of(ended_graphs& destination,
                                                                    pending_frees& pending) {
  const std::lock_guard lock(mutex_);
  for (const auto& each : shares_) {
    if (each->destination == &destination) return each;
  }
  shares_.push_back(std::make_shared<graph_share>(graph_share{&destination, &pending, order_}));
  destination.expect_one();
  return shares_.back();
}

HOLDFAST_SLOW void graph_lifetime::outlast(const launches& made) noexcept {
  const std::lock_guard lock(mutex_);
  for (const auto& each : shares_) {
    launches& known = each->launched;
    // With two owners, neither's event covers the other's launches.
    if (known.last && made.last) known.unfenced_in = made.last->context();
    if (made.unfenced_in) known.unfenced_in = made.unfenced_in;
    if (!known.last) known.last = made.last;
  }
}

HOLDFAST_SLOW void graph_lifetime::fence_earlier_work(stream_ref stream) {
  const std::lock_guard lock(mutex_);
  for (const auto& each : shares_) each->pending->fence_earlier_work(stream);
}

HOLDFAST_SLOW std::shared_ptr<graph_lifetime> graph_lifetime::look_up(cuuint64_t id) {
  const std::lock_guard lock(known_lifetimes().mutex);
  const auto found = known_lifetimes().lifetimes.find(id);
  return found != known_lifetimes().lifetimes.end() ? found->second.lock() : nullptr;
}

HOLDFAST_SLOW std::shared_ptr<graph_lifetime> graph_lifetime::enrol(
    const std::shared_ptr<graph_lifetime>& made, const driver::capture& capture) {
  const std::lock_guard lock(known_lifetimes().mutex);
  const auto [entry, added] = known_lifetimes().lifetimes.try_emplace(capture.id, made);
  if (added) made->capture_ = capture.id;
  auto first = entry->second.lock();
  return first ? first : made;
}

#endif

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
