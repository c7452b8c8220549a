// A whole application: each thread answers small Thrust queries on its own stream. The time is for
// one query, and the baseline has no allocator at all.
#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "harness/suite.hpp"
#include "workloads/allocator.hpp"

namespace bench {

/// Erased, so that nvcc compiles Thrust once and every contender runs the same kernels.
class query_memory {
 public:
  virtual void* allocate(CUstream stream, std::size_t bytes) = 0;
  virtual void deallocate(CUstream stream, void* pointer, std::size_t bytes) = 0;

 protected:
  ~query_memory() = default;
};

/// Makes a column of `count` keys, sorts it, scans it into a second one, and waits for that.
void answer_query(query_memory& memory, CUstream stream, std::size_t count);

template <allocator A>
struct allocated_memory final : query_memory {
  A source{room_for(0)};

  void* allocate(CUstream stream, std::size_t bytes) override {
    return source.allocate(stream, bytes);
  }
  void deallocate(CUstream stream, void* pointer, std::size_t bytes) override {
    source.deallocate(stream, pointer, bytes);
  }
};

/// Serves one query by moving a pointer through memory that was set aside.
class slab_memory final : public query_memory {
 public:
  static constexpr std::size_t size = 4 * mib;

  explicit slab_memory(void* slab) : next_(address_of(slab)) {}

  void* allocate(CUstream /*stream*/, std::size_t bytes) override {
    return pointer_to(std::exchange(next_, next_ + (bytes + 255) / 256 * 256));
  }
  void deallocate(CUstream /*stream*/, void* /*pointer*/, std::size_t /*bytes*/) override {}

 private:
  CUdeviceptr next_;
};

template <allocator A>
result queries(std::size_t threads) {
  allocated_memory<A> allocated;
  const device_buffer slabs(threads * slab_memory::size);
  slab_memory first(slabs.at(0));
  answer_query(first, shared_stream(0), 16'000);  // Loads the kernels.
  return time_beside_baseline(
      threads,
      [&](turn given) {
        for (std::size_t i = 0; i < given.steps; ++i) {
          for (const std::size_t count : {1'000U, 4'000U, 16'000U}) {
            slab_memory slab(slabs.at(given.thread * slab_memory::size));
            query_memory& memory =
                given.round % 2 == 0 ? static_cast<query_memory&>(slab) : allocated;
            answer_query(memory, shared_stream(given.thread), count);
          }
        }
      },
      3);
}

template <allocator A>
void add_queries([[maybe_unused]] suite& all, [[maybe_unused]] const std::string& name) {
#ifdef BENCH_WITH_QUERIES
  all.add("queries/1thread", name, [] { return queries<A>(1); });
  all.add("queries/4threads", name, [] { return queries<A>(4); });
  all.add("queries/12threads", name, [] { return queries<A>(12); });
#endif
}

}  // namespace bench
