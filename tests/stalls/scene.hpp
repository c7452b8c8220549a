// A resource, a thread that calls it beside an obstacle, and a bystander that uses it as well.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "stalls/obstacle.hpp"
#include "stalls/worker.hpp"
#include "support/resources.hpp"

namespace holdfast::test {

template <class Resource>
inline constexpr bool is_arena = requires(const Resource& resource) { resource.snapshot(); };

/// Loads what the driver would otherwise load beside an obstacle, which makes it wait.
class stall_fixture : public fixture {
 protected:
  stall_fixture() {
    load_kernels();
    launch_add(CU_STREAM_LEGACY, spare_words(), spare_words(), 0, 1);
    fill(CU_STREAM_LEGACY, spare_words(), 4, 1);
    launch_spin(CU_STREAM_LEGACY, spare_words());
    CU(cuCtxSynchronize());
    sim::set_waits_block_launches(true);
  }
  ~stall_fixture() override { sim::set_waits_block_launches(false); }
};

template <class Resource>
class scene {
 public:
  explicit scene(const Resource& source = {}) : resource(source) {
    bystander.start([&] { work_as_usual(); });
    bystander.join();
  }

  ~scene() {
    lift();
    resource.deallocate_sync(anchor_, kib);
  }

  /// See `obstacle`.
  void obstruct(hindrance kind, const std::function<void()>& behind = {}) {
    obstacle_.emplace(kind, stalled, behind);
  }

  /// Ends the obstacle, and waits for all that it held up.
  void lift() {
    obstacle_.reset();
    caller.join();
    bystander.join();
    for (; !taken_.empty(); taken_.pop_back()) resource.deallocate(idle, taken_.back(), kib);
    for (const stream* each : {&stalled, &own, &idle}) each->synchronize();
  }

  /// Runs `job` on `thread`. If it is held up, the obstacle is lifted.
  [[nodiscard]] bool goes_on(worker& thread, const std::function<void()>& job) {
    thread.start(job);
    const bool finished = thread.finishes();
    finished ? thread.join() : lift();
    return finished;
  }

  /// Whether the bystander can allocate, launch, free, and see its work finish.
  [[nodiscard]] bool bystander_works() {
    return goes_on(bystander, [&] { work_as_usual(); });
  }

  /// Whether it can at least have memory that is there already. The driver may block all else.
  [[nodiscard]] bool bystander_allocates() {
    return goes_on(bystander, [&] {
      for (int i = 0; i < 4; ++i) taken_.push_back(resource.allocate(idle, kib));
      if (is_arena<Resource>) resource.deallocate_sync(resource.allocate_sync(kib), kib);
    });
  }

  void await_idle_stream() {
    done_.record(idle);
    while (!done_.ready()) std::this_thread::yield();
  }

  const Resource resource;
  const stream stalled;
  const stream own;   // the caller's
  const stream idle;  // the bystander's
  worker caller;
  worker bystander;

 private:
  void work_as_usual() {
    for (int i = 0; i < 4; ++i) {
      void* const block = resource.allocate(idle, kib);
      launch_add(idle, block, block, 1, 1);
      resource.deallocate(idle, block, kib);
    }
    await_idle_stream();
  }

  // It keeps memory for small blocks reserved through a trim.
  void* const anchor_ = resource.allocate_sync(kib);
  std::vector<void*> taken_;
  event done_;
  std::optional<obstacle> obstacle_;
};

}  // namespace holdfast::test

/// Declares a typed suite on `stall_fixture`.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define HOLDFAST_STALL_SUITE(name, types)                 \
  template <class Resource>                               \
  class name : public ::holdfast::test::stall_fixture {}; \
  TYPED_TEST_SUITE(name, ::holdfast::test::types, )
// NOLINTEND(bugprone-macro-parentheses)
