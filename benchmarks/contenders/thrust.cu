// Thrust's sort and scan, each with a new policy and waited for, on the arena and on RMM's pool.
#include <thrust/scan.h>
#include <thrust/sort.h>

#include <cstddef>
#include <rmm/exec_policy.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <string>

#include <holdfast/arena/arena.hpp>
#include <holdfast/interop/thrust.hpp>

#include "contenders/contenders.hpp"
#include "harness/gpu.hpp"

namespace bench {
namespace {

struct on_arena {
  auto policy(CUstream stream) const { return holdfast::thrust_policy(stream, arena); }

  holdfast::device_arena arena;
};

struct on_rmm_pool {
  auto policy(CUstream stream) const {
    return rmm::exec_policy_nosync(cuda::stream_ref(stream), pool);
  }

  rmm::mr::pool_memory_resource pool{rmm::mr::cuda_memory_resource{}, gib};
};

template <class Source>
result run(bool sorts, std::size_t count) {
  const Source source;
  const device_buffer memory(count * sizeof(unsigned));
  auto* const keys = static_cast<unsigned*>(memory.at(0));
  CUstream stream = shared_stream(0);
  BENCH_CU(cuMemsetD32Async, address_of(keys), 1, count, stream);
  return summarize(time_rounds(1, [&](turn given) {
    for (std::size_t i = 0; i < given.steps; ++i) {
      if (sorts) {
        thrust::sort(source.policy(stream), keys, keys + count);
      } else {
        thrust::inclusive_scan(source.policy(stream), keys, keys + count, keys);
      }
      BENCH_CU(cuStreamSynchronize, stream);
    }
  }));
}

}  // namespace

void add_thrust(suite& all) {
  for (const bool sorts : {true, false}) {
    for (const std::size_t count : {1'000, 100'000, 10'000'000}) {
      const std::string name = (sorts ? "thrust_sort/" : "thrust_scan/") + std::to_string(count);
      all.add(name, "device_arena", [=] { return run<on_arena>(sorts, count); });
      all.add(name, "rmm_pool", [=] { return run<on_rmm_pool>(sorts, count); });
    }
  }
}

}  // namespace bench
