// Gives an arena the history that it would have after a week in a server.
#pragma once

#include <holdfast/holdfast.hpp>

#include <cstddef>
#include <future>
#include <vector>

#include "harness/gpu.hpp"

namespace bench {

/// What is still alive from that history goes with this object.
template <class Arena>
class long_past {
 public:
  explicit long_past(const Arena& arena) : arena_(arena) {
    serve_requests(200);
    for (int i = 0; i < 4; ++i) keep_graph();
    keep_blocks_with_recorded_uses();
    arena_.trim();
    if constexpr (Arena::kind == holdfast::memory_kind::device) {
      arena_.pause();
      arena_.resume();
    }
    // Those take back what dead streams have cached, so most of the streams come afterwards.
    serve_requests(1000);
  }

 private:
  static std::size_t size_of(std::size_t number) { return std::size_t{256} << number * 7 % 13; }

  /// With traffic enough to earn the stream a cache.
  void serve(holdfast::stream_ref stream, std::size_t request) const {
    for (std::size_t i = request; i < request + 100; ++i) {
      arena_.deallocate(stream, arena_.allocate(stream, size_of(i)), size_of(i));
    }
    BENCH_CU(cuStreamSynchronize, stream.get());
  }

  /// Each has a thread of its own, and works on its per-thread stream and on a new one.
  void serve_requests(std::size_t count) const {
    for (std::size_t request = 0; request < count; ++request) {
      std::async(std::launch::async, [&] {
        bind_context();
        const holdfast::stream own;
        serve(own, request);
        serve(CU_STREAM_PER_THREAD, request);
      }).get();
    }
  }

  /// It has scratch, and holds a thousand blocks that are still live.
  void keep_graph() {
    graphs_.push_back(holdfast::graph::capture(home_, [&] {
      for (std::size_t i = 0; i < 1000; ++i) {
        arena_.deallocate(home_, arena_.allocate(home_, size_of(i) / 64));
        blocks_.emplace_back(home_, arena_, kib);
      }
      blocks_.back().fill(std::byte{});
    }));
    graphs_.back().launch(home_);
  }

  /// Every other one is freed, which leaves holes.
  void keep_blocks_with_recorded_uses() {
    std::vector<holdfast::buffer<std::byte>> passing;
    for (std::size_t i = 0; i < 4000; ++i) {
      (i % 2 == 0 ? blocks_ : passing)
          .emplace_back(home_, arena_, size_of(i) / 16)
          .record_use(second_);
    }
  }

  Arena arena_;
  holdfast::stream home_;
  holdfast::stream second_;
  std::vector<holdfast::buffer<std::byte>> blocks_;
  std::vector<holdfast::graph> graphs_;
};

}  // namespace bench
