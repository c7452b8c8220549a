#include <thrust/scan.h>
#include <thrust/sort.h>
#include <thrust/system/cuda/execution_policy.h>
#include <thrust/tabulate.h>

#include "workloads/queries.hpp"

namespace bench {
namespace {

struct scratch {
  using value_type = char;

  char* allocate(std::size_t bytes) { return static_cast<char*>(memory.allocate(stream, bytes)); }
  void deallocate(char* pointer, std::size_t bytes) { memory.deallocate(stream, pointer, bytes); }

  query_memory& memory;
  CUstream stream;
};

struct scramble {
  __device__ unsigned operator()(std::ptrdiff_t index) const {
    return static_cast<unsigned>(index) * 2654435761U;
  }
};

}  // namespace

void answer_query(query_memory& memory, CUstream stream, std::size_t count) {
  const std::size_t bytes = count * sizeof(unsigned);
  auto* const keys = static_cast<unsigned*>(memory.allocate(stream, bytes));
  auto* const sums = static_cast<unsigned*>(memory.allocate(stream, bytes));
  scratch temporaries{memory, stream};
  const auto policy = thrust::cuda::par_nosync(temporaries).on(stream);
  thrust::tabulate(policy, keys, keys + count, scramble{});
  thrust::sort(policy, keys, keys + count);
  thrust::inclusive_scan(policy, keys, keys + count, sums);
  memory.deallocate(stream, keys, bytes);
  memory.deallocate(stream, sums, bytes);
  BENCH_CU(cuStreamSynchronize, stream);
}

}  // namespace bench
