#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include <holdfast/core/stream.hpp>
#include <holdfast/graph/copy_node.hpp>
#include <holdfast/graph/graph_lifetime.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

namespace detail {
class resource_state;
}

/// A captured graph with its executable. It owns the memory of its capture directly, so a launch
/// costs what cuGraphLaunch costs. It may be updated or destroyed while a launch runs, and neither
/// waits. Like a CUgraph, it is for one thread at a time.
class graph {
 public:
  /// Captures what `work()` queues on the stream. If `work` throws, the capture is ended first.
  template <std::invocable Work>
  static graph capture(stream_ref stream, Work&& work,
                       CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL) {
    driver::require_eager(stream.get(), "beginning a capture");
    graph made;
    made.context_ = driver::context::of(stream.get());
    driver::api().capture_begin(stream.get(), mode);
    try {
      made.keeper_ = detail::keeper::for_new(driver::capture_of(stream.get()));
      std::forward<Work>(work)();
    } catch (...) {
      driver::api().capture_end.raw(stream.get(), &made.graph_);  // the first failure matters
      throw;
    }
    driver::api().capture_end(stream.get(), &made.graph_);
    return made;
  }

  graph() = default;
  graph(graph&& other) noexcept { swap(other); }
  graph& operator=(graph other) noexcept {
    swap(other);
    return *this;
  }

  ~graph() {
    if (!context_ || !context_.alive()) return;
    const auto outlast_launches = [&] {
      if (executable_ == nullptr) return keeper_->outlast({replaced_launches_, {}});
      fence_launches();
    };
    const bool launched = executable_ != nullptr || !replaced_launches_.empty();
    if (launched && keeper_->holds_anything() && !driver::guarded(outlast_launches)) {
      driver::guarded([&] { keeper_->outlast({{}, {context_}}); });
    }
    driver::clean_up([&] {
      if (executable_ != nullptr) driver::api().executable_destroy.or_report(executable_);
      if (graph_ != nullptr) driver::api().graph_destroy.or_report(graph_);
      if (exposed_ != nullptr) driver::api().object_release.or_report(exposed_, 1);
    });
  }

  explicit operator bool() const noexcept { return graph_ != nullptr; }

  /// The first launch does this by itself. Call it again after changing the native graph.
  void instantiate() {
    const auto active = activate();
    // The old one goes first: a graph with memory nodes may have only one.
    if (executable_ != nullptr) {
      replaced_launches_ = {fence_launches()};
      driver::api().executable_destroy.or_report(std::exchange(executable_, nullptr));
    }
    CUgraphExec fresh = nullptr;
    without_user_object([&] { driver::api().graph_instantiate(&fresh, graph_, 0); });
    executable_ = fresh;
    inherited_ = false;
  }

  void launch(stream_ref stream) {
    if (executable_ == nullptr || !replaced_launches_.empty()) [[unlikely]] {
      return prepare_and_launch(stream);
    }
    context_.cuda().executable_launch(executable_, stream.get());
  }

  /// Becomes `newer`. The executable is updated in place if the driver allows it, and is otherwise
  /// instantiated again. The old memory returns once the launches so far have finished.
  void update(graph newer) {
    const auto active = newer.activate();
    if (executable_ != nullptr) {
      newer.replaced_launches_.push_back(fence_launches());
      if (newer.executable_ == nullptr) newer.inherit(executable_);
    } else {
      for (const detail::fence& each : replaced_launches_) newer.replaced_launches_.push_back(each);
    }
    swap(newer);
  }

  std::vector<copy_node> copy_nodes() const { return holdfast::copy_nodes(graph_); }

  /// Changes a copy for later launches, instantiating again if the executable refuses.
  void update(const copy_node& node, const copy_change& change) {
    const auto active = activate();
    node.update(change, [&](const CUDA_MEMCPY3D& copy) {
      if (executable_ == nullptr) return;
      if (!(inherited_ ? conform(executable_) : node.offer(executable_, copy))) instantiate();
    });
  }

  /// The native graph. Clones and executables made from it keep the memory too.
  CUgraph get() {
    const auto active = activate();
    if (exposed_ == nullptr) {
      CUuserObject object = detail::keeper::share_with(graph_, keeper_);
      driver::api().object_retain(object, 1);
      exposed_ = object;
    }
    return graph_;
  }

  /// The native executable, until the next update or `instantiate`.
  CUgraphExec executable() {
    if (executable_ == nullptr) instantiate();
    if (!replaced_launches_.empty()) {  // its upload puts the caller's launches behind those
      fence_launches();
      replaced_launches_.clear();
    }
    return executable_;
  }

 private:
  friend class detail::resource_state;

  [[nodiscard]] driver::scope activate() const {
    if (graph_ == nullptr) throw std::invalid_argument("holdfast: the graph is empty");
    return driver::scope(context_.get());
  }

  // Launches of one executable run in turn, which is what makes its scratch safe. A replacement
  // joins that queue.
  void prepare_and_launch(stream_ref stream) {
    if (executable_ == nullptr) instantiate();
    for (const detail::fence& each : replaced_launches_) each->precede(stream);
    driver::api().executable_launch(executable_, stream.get());
    replaced_launches_.clear();
  }

  // An upload is ordered behind the executable's launches, on whichever streams they run. That
  // gives a fence without the launches' streams, and without an event on every launch.
  detail::fence fence_launches() {
    const auto active = activate();
    const stream aside(context_);
    for (const detail::fence& each : replaced_launches_) each->precede(aside);
    driver::api().executable_upload(executable_, aside.get());
    detail::fence after = detail::fence_on(aside);
    keeper_->outlast({{after}, {}});
    return after;
  }

  /// Makes an executable run this graph, if the driver allows it.
  bool conform(CUgraphExec target) {
    CUgraphExecUpdateResultInfo result{};
    bool updated = false;
    without_user_object([&] {
      updated = driver::api().executable_update.unless(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE, target,
                                                       graph_, &result);
    });
    return updated;
  }

  void inherit(CUgraphExec& older) {
    if (!conform(older)) return instantiate();
    std::swap(executable_, older);
    inherited_ = true;
  }

  // An executable would inherit the user object, which slows every launch.
  template <class Step>
  void without_user_object(const Step& step) {
    if (exposed_ == nullptr) return step();
    driver::api().graph_release_object(graph_, exposed_, 1);
    try {
      step();
    } catch (...) {
      driver::api().graph_retain_object.or_report(graph_, exposed_, 1, 0);
      throw;
    }
    if (const CUresult code = driver::api().graph_retain_object.raw(graph_, exposed_, 1, 0)) {
      driver::report(driver::api().graph_retain_object.name, code);
      driver::api().object_release.or_report(std::exchange(exposed_, nullptr), 1);
    }
  }

  void swap(graph& other) noexcept {
    std::swap(context_, other.context_);
    std::swap(graph_, other.graph_);
    std::swap(executable_, other.executable_);
    std::swap(inherited_, other.inherited_);
    std::swap(keeper_, other.keeper_);
    std::swap(exposed_, other.exposed_);
    std::swap(replaced_launches_, other.replaced_launches_);
  }

  driver::context context_;
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
  bool inherited_ = false;  // then the executable knows only an earlier graph's nodes
  std::shared_ptr<detail::keeper> keeper_;
  CUuserObject exposed_ = nullptr;
  std::vector<detail::fence> replaced_launches_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE
