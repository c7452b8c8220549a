// One thread allocates on its stream and another frees on its own. The time is for one block.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <future>
#include <thread>

#include "harness/timing.hpp"
#include "workloads/allocator.hpp"

namespace bench {

/// A ring of batches, drained by a thread of its own. The queue and the event that orders the two
/// streams cost once a batch, and the ring is short, so the slower side sets the pace.
template <allocator A>
class handoff_ring {
 public:
  static constexpr std::size_t batch_size = 256;
  static constexpr std::size_t batches = 4;

  handoff_ring(A& source, std::size_t bytes) : source_(source), bytes_(bytes) {
    for (batch& each : ring_) BENCH_CU(cuEventCreate, &each.ready, CU_EVENT_DISABLE_TIMING);
    consumer_ = std::async(std::launch::async, [this] {
      try {
        consume();
      } catch (...) {
        closed_ = true;
        throw;
      }
    });
  }
  handoff_ring(const handoff_ring&) = delete;
  handoff_ring& operator=(const handoff_ring&) = delete;

  ~handoff_ring() {
    closed_ = true;
    if (consumer_.valid()) consumer_.wait();
    BENCH_CU_UNCHECKED(cuStreamSynchronize, freeing_stream_);
    for (batch& each : ring_) BENCH_CU_UNCHECKED(cuEventDestroy, each.ready);
  }

  void produce_batch() {
    const std::size_t index = produced_.load(std::memory_order_relaxed);
    while (index - consumed_.load(std::memory_order_acquire) == batches) {
      if (closed_) consumer_.get();  // Rethrows what stopped the consumer.
      std::this_thread::yield();
    }
    batch& filling = ring_[index % batches];
    for (void*& pointer : filling.blocks) pointer = source_.allocate(allocating_stream_, bytes_);
    BENCH_CU(cuEventRecord, filling.ready, allocating_stream_);
    produced_.store(index + 1, std::memory_order_release);
  }

 private:
  struct alignas(128) batch {
    std::array<void*, batch_size> blocks{};
    CUevent ready = nullptr;
  };

  void consume() {
    bind_context();
    for (std::size_t index = 0;; ++index) {
      while (produced_.load(std::memory_order_acquire) == index) {
        if (closed_ && produced_ == index) return;
        std::this_thread::yield();
      }
      const batch& full = ring_[index % batches];
      BENCH_CU(cuStreamWaitEvent, freeing_stream_, full.ready, 0);
      for (void* pointer : full.blocks) free(pointer);
      consumed_.store(index + 1, std::memory_order_release);
    }
  }

  void free(void* pointer) {
    if constexpr (requires { &A::deallocate_on_other_stream; }) {
      source_.deallocate_on_other_stream(freeing_stream_, pointer);
    } else {
      source_.deallocate(freeing_stream_, pointer, bytes_);
    }
  }

  std::array<batch, batches> ring_;
  alignas(128) std::atomic<std::size_t> produced_ = 0;
  alignas(128) std::atomic<std::size_t> consumed_ = 0;
  // Both threads read these for every block, so they keep clear of the counters' cache lines.
  alignas(128) A& source_;
  std::size_t bytes_;
  CUstream allocating_stream_ = shared_stream(0);
  CUstream freeing_stream_ = shared_stream(1);
  std::future<void> consumer_;
  std::atomic<bool> closed_ = false;
};

template <allocator A>
result handoff(std::size_t bytes) {
  using ring_type = handoff_ring<A>;
  A source(room_for(ring_type::batches * ring_type::batch_size * bytes));
  ring_type ring(source, bytes);
  const auto take = [&ring](turn given) {
    for (std::size_t i = 0; i < given.steps; ++i) ring.produce_batch();
  };
  return summarize(time_rounds(1, take), ring_type::batch_size);
}

}  // namespace bench
