#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include <holdfast/core/capturing_thread.hpp>
#include <holdfast/core/stream.hpp>
#include <holdfast/graph/copy_node.hpp>
#include <holdfast/graph/graph_lifetime.hpp>
#include <holdfast/graph/kernel_node.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

namespace detail {
class resource_state;
}

/// A captured graph with its executable. It owns the memory of its capture directly, and records
/// an event after each launch to know when that is free. It may be updated or destroyed while a
/// launch runs, and neither waits. Like a CUgraph, it is for one thread at a time.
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
    {
      const detail::scope_guard fence_older_blocks([&] {
        if (made.lifetime_) driver::guarded([&] { made.lifetime_->fence_earlier_work(stream); });
      });
      detail::scope_guard end([&] { driver::api().capture_end.raw(stream.get(), &made.graph_); });
      const driver::capture begun = driver::capture_of(stream.get());
      made.lifetime_ = detail::graph_lifetime::owned_by_caller(begun);
      made.lifetime_->set_origin(stream);
      detail::capturing_thread::own().works_in = begun.id;
      std::forward<Work>(work)();
      end.dismiss();
      driver::api().capture_end(stream.get(), &made.graph_);
    }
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
    if (lifetime_) lifetime_->outlast(launched_);
    driver::clean_up([&] {
      if (executable_ != nullptr) driver::api().executable_destroy.or_report(executable_);
      if (graph_ != nullptr) driver::api().graph_destroy.or_report(graph_);
      if (user_object_ != nullptr) driver::api().object_release.or_report(user_object_, 1);
    });
  }

  explicit operator bool() const noexcept { return graph_ != nullptr; }

  /// The first launch does this by itself. Call it again after changing the native graph. The
  /// `CUgraphInstantiate_flags` hold from then on, across updates too.
  void instantiate(std::optional<unsigned long long> flags = {}) {
    const auto active = activate();
    // The old one goes first: a graph with memory nodes may have only one.
    if (executable_ != nullptr) {
      replaced_launches_ = launches_so_far();
      driver::api().executable_destroy.or_report(std::exchange(executable_, nullptr));
    }
    is_exposed_ = false;
    CUgraphExec fresh = nullptr;
    without_user_object([&] {
      driver::api().graph_instantiate(&fresh, graph_, flags.value_or(flags_.value_or(0)));
    });
    executable_ = fresh;
    if (flags) flags_ = flags;
    match_ = match::own;
  }

  void launch(stream_ref stream) {
    if (!launched_.last || executable_ == nullptr || match_ == match::outdated ||
        !replaced_launches_.empty()) [[unlikely]] {
      return prepare_and_launch(stream);
    }
    context_.cuda().executable_launch(executable_, stream.get());
    if (context_.cuda().event_record.raw(launched_.last->get(), stream.get())) fence_anew(stream);
  }

  /// Becomes `newer`. The executable is updated in place if the driver allows it, and is otherwise
  /// instantiated again. The old memory returns once the launches so far have finished.
  void update(graph newer) {
    const auto active = newer.activate();
    if (!newer.flags_ && newer.executable_ == nullptr) newer.flags_ = flags_;
    const bool passes_on = executable_ != nullptr && newer.executable_ == nullptr &&
                           newer.flags_ == flags_ && newer.conform(executable_);
    if (passes_on) {
      std::swap(newer.executable_, executable_);
      newer.match_ = match::inherited;
      is_exposed_ = false;  // the executable itself keeps its launches in turn
    } else if (executable_ != nullptr && newer.executable_ == nullptr) {
      newer.instantiate();
    }
    // Once the executable has passed on, this graph must become the newer one whatever happens.
    const detail::scope_guard become([&] { swap(newer); });
    for (detail::fence& each : launches_so_far())
      newer.replaced_launches_.push_back(std::move(each));
  }

  /// After `update(newer)`, the nodes are those of the newer graph.
  std::vector<copy_node> copy_nodes() const { return holdfast::copy_nodes(graph_); }
  std::vector<kernel_node> kernel_nodes() const { return holdfast::kernel_nodes(graph_); }

  /// Changes a copy for later launches, instantiating again if the executable refuses.
  void update(const copy_node& node, const copy_change& change) {
    const auto active = activate();
    node.update(change, [&](const CUDA_MEMCPY3D& copy) {
      follow_node([&] { return node.offer(executable_, copy); });
    });
  }

  /// Changes a kernel's argument for later launches. `T` must have the parameter's size.
  template <class T>
  void set_argument(const kernel_node& node, std::size_t index, const T& value) {
    const auto active = activate();
    node.update(index, kernel_node::bytes_of(value), [&](const CUDA_KERNEL_NODE_PARAMS& changed) {
      follow_node([&] {
        return driver::api().executable_write_kernel.unless(CUDA_ERROR_INVALID_VALUE, executable_,
                                                            node.get(), &changed);
      });
    });
  }

  /// The native graph. Clones and executables made from it keep the memory too.
  CUgraph get() {
    const auto active = activate();
    if (user_object_ == nullptr) {
      CUuserObject object = detail::graph_lifetime::share_with(graph_, lifetime_);
      driver::api().object_retain(object, 1);
      user_object_ = object;
    }
    return graph_;
  }

  /// The native executable, until the next update or `instantiate`. It knows the nodes of `get()`.
  /// Launches that you make yourself leave no event, so it keeps the memory by a user object.
  CUgraphExec executable() {
    const auto active = activate();
    if (executable_ == nullptr || match_ != match::own) instantiate();
    if (!is_exposed_) expose();
    std::erase_if(replaced_launches_, [](const detail::fence& each) { return each->ready(); });
    if (!replaced_launches_.empty()) upload_behind(std::exchange(replaced_launches_, {}));
    return executable_;
  }

 private:
  friend class detail::resource_state;

  /// How the executable stands to the graph. One that was inherited knows only an earlier graph's
  /// nodes, so it takes a node's change by a whole update, at the next launch.
  enum class match { own, inherited, outdated };

  [[nodiscard]] driver::scope activate() const {
    if (graph_ == nullptr) throw std::invalid_argument("holdfast: the graph is empty");
    return driver::scope(context_.get());
  }

  // Launches of one executable run in turn, which is what makes its scratch safe. A replacement
  // joins that queue.
  [[gnu::noinline]] void prepare_and_launch(stream_ref stream) {
    if (match_ == match::outdated && executable_ != nullptr && conform(executable_)) {
      match_ = match::inherited;
    }
    if (executable_ == nullptr || match_ == match::outdated) instantiate();
    for (const detail::fence& each : replaced_launches_) each->precede(stream);
    driver::api().executable_launch(executable_, stream.get());
    replaced_launches_.clear();
    fence_anew(stream);
  }

  // An event works only with the streams of its context. The launch has been made, so a failure
  // here must not look like its own.
  [[gnu::noinline]] void fence_anew(stream_ref stream) noexcept {
    if (!driver::guarded([&] { launched_.last = detail::fence_on(stream); })) {
      launched_.unfenced_in = context_;
    }
  }

  std::vector<detail::fence> launches_so_far() {
    std::vector<detail::fence> all = replaced_launches_;
    if (launched_.last && (all.empty() || all.back() != launched_.last))
      all.push_back(launched_.last);
    if (executable_ != nullptr && (is_exposed_ || launched_.unfenced_in)) {
      all.push_back(upload_behind({}));
    }
    return all;
  }

  // An upload is ordered behind the executable's launches, and before its later ones, on whichever
  // streams they run. While it waits, it takes one of the device's few queues from other streams,
  // so it serves only to replace an executable whose launches are not known.
  detail::fence upload_behind(const std::vector<detail::fence>& earlier) {
    const driver::scope active(context_.get());
    const stream aside(context_);
    for (const detail::fence& each : earlier) each->precede(aside);
    driver::api().executable_upload(executable_, aside.get());
    return detail::fence_on(aside);
  }

  void expose() {
    get();
    if (!update_executable(executable_)) {
      replaced_launches_ = launches_so_far();
      driver::api().executable_destroy.or_report(std::exchange(executable_, nullptr));
      driver::api().graph_instantiate(&executable_, graph_, flags_.value_or(0));
    }
    is_exposed_ = true;
  }

  template <class Offer>
  void follow_node(const Offer& offer) {
    if (executable_ == nullptr) return;
    if (match_ != match::own) {
      match_ = match::outdated;
    } else if (!offer()) {
      instantiate();
    }
  }

  bool update_executable(CUgraphExec target) const {
    CUgraphExecUpdateResultInfo result{};
    return driver::api().executable_update.unless(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE, target,
                                                  graph_, &result);
  }

  /// Makes an executable run this graph, if the driver allows it.
  bool conform(CUgraphExec target) {
    const auto active = activate();
    bool updated = false;
    without_user_object([&] { updated = update_executable(target); });
    return updated;
  }

  // An executable would inherit the user object, which slows every launch.
  template <class Step>
  void without_user_object(const Step& step) {
    if (user_object_ == nullptr) return step();
    driver::api().graph_release_object(graph_, user_object_, 1);
    const detail::scope_guard retain_again([&] {
      if (const CUresult code = driver::api().graph_retain_object.raw(graph_, user_object_, 1, 0)) {
        driver::report(driver::api().graph_retain_object.name, code);
        driver::api().object_release.or_report(std::exchange(user_object_, nullptr), 1);
      }
    });
    step();
  }

  void swap(graph& other) noexcept {
    std::swap(context_, other.context_);
    std::swap(graph_, other.graph_);
    std::swap(executable_, other.executable_);
    std::swap(match_, other.match_);
    std::swap(is_exposed_, other.is_exposed_);
    std::swap(flags_, other.flags_);
    std::swap(lifetime_, other.lifetime_);
    std::swap(user_object_, other.user_object_);
    std::swap(launched_, other.launched_);
    std::swap(replaced_launches_, other.replaced_launches_);
  }

  driver::context context_;
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
  match match_ = match::own;
  bool is_exposed_ = false;  // the user has the executable
  std::optional<unsigned long long> flags_;
  std::shared_ptr<detail::graph_lifetime> lifetime_;
  CUuserObject user_object_ = nullptr;
  detail::launches launched_;
  std::vector<detail::fence> replaced_launches_;  // of earlier executables
};

}  // namespace holdfast::inline HOLDFAST_RELEASE
