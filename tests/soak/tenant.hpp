// An arena on the shared budget, with results that it spills to the host when memory is short.
#pragma once

#include <cstddef>
#include <deque>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <utility>

#include "soak/server.hpp"

namespace holdfast::test::soak {

class tenant {
 public:
  tenant(server& shared, std::size_t limit)
      : arena({.limit = limit,
               .budget = shared.shared,
               .on_out_of_memory =
                   [this](const out_of_memory& failure) {
                     return !failure.details().capture && spill();
                   }}),
        server_(shared) {}

  const device_arena arena;

  /// No request is under way during a pause, but their work may still be queued.
  [[nodiscard]] std::shared_lock<std::shared_mutex> admit_request() {
    const std::lock_guard pass(door_);
    return std::shared_lock(requests_);
  }

  /// `make_room` is called until the arena fits again.
  template <class MakeRoom>
  void pause_for(clock::duration time, host_copy afterwards, const MakeRoom& make_room) {
    const std::lock_guard shut(door_);
    const std::lock_guard alone(requests_);
    arena.pause();
    if (!on_device_.empty()) on_device_.pop_back();
    std::this_thread::sleep_for(time);
    while (arena.paused()) {
      try {
        arena.resume(afterwards);
      } catch (const out_of_memory&) {
        make_room();
      }
    }
    server_.log.count(logbook::pause);
  }

  void keep(block result) {
    const std::lock_guard lock(results_);
    result.words.set_stream(stream_);
    on_device_.push_back(std::move(result));
    retire_beyond(on_device_, 1536 * server_.unit);
  }

  bool spill() {
    const std::lock_guard lock(results_);
    if (on_device_.empty()) return false;
    const block& oldest = on_device_.front();
    on_host_.push_back({{stream_, server_.host, oldest.words.size()}, oldest.first});
    on_host_.back().words.copy_from(oldest.words);
    on_device_.pop_front();
    retire_beyond(on_host_, 512 * server_.unit);
    server_.log.count(logbook::spill);
    return true;
  }

  void retire_all() {
    retire_beyond(on_device_, 0);
    retire_beyond(on_host_, 0);
  }

 private:
  void retire_beyond(std::deque<block>& results, std::size_t most_bytes) {
    std::size_t bytes = 0;
    for (const block& each : results) bytes += each.words.size_bytes();
    for (; bytes > most_bytes; results.pop_front()) {
      bytes -= results.front().words.size_bytes();
      server_.retire(std::move(results.front()));
    }
  }

  server& server_;
  std::mutex door_;  // or requests that overlap would keep a pause out for ever
  std::shared_mutex requests_;
  std::mutex results_;
  const stream stream_;
  std::deque<block> on_device_;
  std::deque<block> on_host_;
};

}  // namespace holdfast::test::soak
