// What a workload needs from a contender. Each workload is a template over such an adaptor, so
// every contender is inlined into the same loop.
#pragma once

#include <concepts>
#include <cstddef>
#include <utility>
#include <vector>

#include "harness/gpu.hpp"

namespace bench {

struct sizing {
  /// Bytes for a contender to take at once, if it is faster for that or cannot grow. With 0 it
  /// starts empty.
  std::size_t up_front = 0;
  /// Bytes that it may not exceed, or 0.
  std::size_t limit = 0;
};

/// Enough that neither fragmentation nor rounding makes a contender grow.
inline sizing room_for(std::size_t live_bytes) { return {.up_front = 2 * live_bytes + 4 * gib}; }

template <class A>
concept allocator =
    std::constructible_from<A, sizing> && requires(A a, CUstream s, void* p, std::size_t bytes) {
      { a.allocate(s, bytes) } -> std::same_as<void*>;
      a.deallocate(s, p, bytes);
    };

template <class A>
concept has_sync_calls = requires(A a, std::size_t bytes) { a.allocate_sync(bytes); };

/// An allocator that starts empty and counts what it takes from the device.
template <class A>
concept grows = requires(A a) { a.peak_reserved_bytes(); };

/// An allocator that may be destroyed with blocks still live, sparing a slow one their frees.
template <class A>
concept drops_live_blocks = A::drops_live_blocks;

/// Makes a pinned allocator whose blocks are in stream order safe for the CPU.
template <allocator A>
struct synchronized : A {
  using A::A;

  void* allocate(CUstream stream, std::size_t bytes) {
    void* pointer = A::allocate(stream, bytes);
    BENCH_CU(cuStreamSynchronize, stream);
    return pointer;
  }
};

/// Numbered blocks on one stream. Frees what is left, so a workload that throws holds no memory
/// against the next.
template <allocator A>
class block_table {
 public:
  block_table(A& source, CUstream stream, std::size_t slots)
      : source_(source), stream_(stream), blocks_(slots) {}
  block_table(const block_table&) = delete;
  block_table& operator=(const block_table&) = delete;

  ~block_table() {
    if constexpr (!drops_live_blocks<A>) {
      for (std::size_t slot = 0; slot < blocks_.size(); ++slot) {
        if (blocks_[slot].pointer != nullptr) free(slot);
      }
    }
  }

  void* allocate(std::size_t slot, std::size_t bytes) {
    void* pointer = source_.allocate(stream_, bytes);
    blocks_[slot] = {pointer, bytes};
    return pointer;
  }

  void free(std::size_t slot) {
    block& freed = blocks_[slot];
    source_.deallocate(stream_, std::exchange(freed.pointer, nullptr), freed.bytes);
  }

  void prefetch(std::size_t slot) const { __builtin_prefetch(&blocks_[slot]); }

 private:
  struct block {
    void* pointer = nullptr;
    std::size_t bytes = 0;
  };

  A& source_;
  CUstream stream_;
  std::vector<block> blocks_;
};

}  // namespace bench
