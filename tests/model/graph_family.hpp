// The graphs, clones and executables that come from one capture, and their launches.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include <holdfast/graph/graph.hpp>
#include <holdfast/graph/graph_memory.hpp>

#include "model/track.hpp"

namespace holdfast::test::model {

/// Makes the launches that share scratch take turns, as their user must.
class turnstile {
 public:
  turnstile() { RELAXED(cuEventCreate(&last_, CU_EVENT_DISABLE_TIMING)); }
  ~turnstile() { cuEventDestroy(last_); }
  turnstile(const turnstile&) = delete;
  turnstile& operator=(const turnstile&) = delete;

  template <class Work>
  void pass(CUstream stream, const Work& work) {
    RELAXED(cuStreamWaitEvent(stream, last_, 0));
    work();
    RELAXED(cuEventRecord(last_, stream));
  }

 private:
  CUevent last_ = nullptr;
};

class graph_family {
 public:
  graph_family(program& shared, dice& random, std::shared_ptr<turnstile> turns, int group)
      : program_(shared), random_(random), turns_(std::move(turns)) {
    life->progress = shared.work.new_word();
    life->group = group;
  }

  const std::shared_ptr<graph_life> life = std::make_shared<graph_life>();
  graph owned;
  std::vector<CUgraph> natives;
  graph_memory owner;  // It goes after the last of the natives and their executables.

  bool empty() const { return members() == 0; }

  /// Puts every launch after the stream's work so far, which includes the older blocks' births.
  void start_after(CUstream stream) const {
    turns_->pass(stream, [] {});
  }

  /// The capture's last node.
  void report_progress(CUstream capturing) const {
    program_.work.relay(capturing, life->progress, launch_number_);
  }

  /// Call it before there are clones or executables, which would not inherit the block.
  void attach(const block& kept) {
    watchdog::watch("attach", waits::never, [&] {
      if (owned) return kept.source->attach(owned, kept.start, kept.bytes);
      kept.source->attach(natives.front(), kept.start, kept.bytes);
    });
    kept.record->hold(life);
  }

  void launch(CUstream stream) {
    if (!owned && executables_.empty()) instantiate();
    ++program_.counts.launches;
    turns_->pass(stream, [&] {
      program_.work.queue(stream, {.progress = launch_number_, .tick = ++life->launches});
      if (owned && (executables_.empty() || random_.one_in(2))) {
        watchdog::watch("graph::launch", waits::never, [&] { owned.launch(stream); });
      } else {
        RELAXED(cuGraphLaunch(random_.pick(executables_), stream));
      }
    });
  }

  void multiply() {
    if ((!owned && natives.empty()) || members() > 4) return;
    if (owned && random_.one_in(3)) {
      watchdog::watch("graph::instantiate", waits::never, [&] { owned.instantiate(); });
    } else if (random_.one_in(2)) {
      instantiate();
    } else {
      CUgraph source = any_native();
      RELAXED(cuGraphClone(&natives.emplace_back(), source));
    }
  }

  /// The older family's `owned` becomes this one's, with its executable if the driver allows it.
  void take_over(graph_family& older) {
    older.lose_a_member();
    watchdog::watch("graph::update", waits::never, [&] { older.owned.update(std::move(owned)); });
    owned = std::move(older.owned);
  }

  /// The owner, if it goes, may be released on `stream`.
  void destroy_one(CUstream stream) {
    lose_a_member();
    const std::size_t chosen = random_.below(members());
    if (chosen < natives.size()) {
      RELAXED(cuGraphDestroy(random_.take(natives)));
    } else if (chosen < natives.size() + executables_.size()) {
      RELAXED(cuGraphExecDestroy(random_.take(executables_)));
    } else {
      watchdog::watch("a graph's destruction", waits::never, [&] { owned = {}; });
    }
    if (!empty() || !owner) return;
    turns_->pass(stream, [&] {
      watchdog::watch("graph_memory's end", waits::never, [&] {
        if (random_.one_in(2)) owner.release(stream);
        owner = {};
      });
    });
  }

 private:
  std::size_t members() const { return (owned ? 1 : 0) + natives.size() + executables_.size(); }

  void lose_a_member() const {
    if (members() == 1) life->launchable = false;
  }

  CUgraph any_native() { return natives.empty() ? owned.get() : random_.pick(natives); }

  void instantiate() {
    CUgraph source = any_native();
    RELAXED(cuGraphInstantiate(&executables_.emplace_back(), source, 0));
  }

  program& program_;
  dice& random_;
  std::shared_ptr<turnstile> turns_;
  word* launch_number_ = program_.work.new_word();
  std::vector<CUgraphExec> executables_;
};

}  // namespace holdfast::test::model
