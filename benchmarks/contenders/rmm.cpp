// RMM's sub-allocating resources, called through their own types and not a type-erased reference.
#include <rmm/aligned.hpp>
#include <rmm/device_buffer.hpp>
#include <rmm/device_uvector.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/binning_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/limiting_resource_adaptor.hpp>
#include <rmm/mr/managed_memory_resource.hpp>
#include <rmm/mr/pinned_host_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <rmm/mr/statistics_resource_adaptor.hpp>

#include <algorithm>
#include <cstddef>
#include <optional>

#include "contenders/contenders.hpp"
#include "workloads/catalog.hpp"
#include "workloads/growing.hpp"
#include "workloads/interfaces.hpp"

namespace bench {
namespace {

constexpr std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT;

std::size_t up_front_bytes(sizing size) {
  return rmm::align_down(std::min(size.up_front, free_device_bytes() / 10 * 9), alignment);
}

template <class Upstream>
rmm::mr::pool_memory_resource make_pool(sizing size) {
  const std::size_t initial = up_front_bytes(size);
  std::optional<std::size_t> maximum;
  if (size.limit != 0) maximum = rmm::align_down(size.limit, alignment);
  rmm::mr::pool_memory_resource made(Upstream{}, initial, maximum);

  // The initial block belongs to the legacy stream, and every piece that another stream takes from
  // it costs an event wait. Move it to the stream that most workloads use.
  const cuda::stream_ref stream(shared_stream(0));
  made.deallocate(stream, made.allocate(stream, initial, alignment), initial, alignment);
  return made;
}

template <class Resource>
class adaptor {
 public:
  static constexpr bool drops_live_blocks = true;

  explicit adaptor(const Resource& resource) : resource_(resource) {}

  void* allocate(CUstream stream, std::size_t bytes) {
    return resource_.allocate(cuda::stream_ref(stream), bytes, alignment);
  }
  void deallocate(CUstream stream, void* pointer, std::size_t bytes) {
    resource_.deallocate(cuda::stream_ref(stream), pointer, bytes, alignment);
  }
  void* allocate_sync(std::size_t bytes) { return resource_.allocate_sync(bytes, alignment); }
  void deallocate_sync(void* pointer, std::size_t bytes) {
    resource_.deallocate_sync(pointer, bytes, alignment);
  }

  const Resource& resource() const { return resource_; }

 private:
  Resource resource_;
};

template <class Upstream>
struct pool : adaptor<rmm::mr::pool_memory_resource> {
  explicit pool(sizing size) : adaptor(make_pool<Upstream>(size)) {}

  /// The pool shrinks only at its maximum size, which is then also its initial size.
  std::size_t peak_reserved_bytes() const { return resource().pool_size(); }
};

/// Its size is fixed, so it has no cold replay and no footprint.
struct arena : adaptor<rmm::mr::arena_memory_resource> {
  explicit arena(sizing size)
      : adaptor(rmm::mr::arena_memory_resource(rmm::mr::cuda_memory_resource{},
                                               up_front_bytes(size))) {}
};

/// A bin for each power of two from 256 B to 4 MiB, over a pool. The bins take a GiB as they are
/// constructed, so it never starts empty either.
struct binning : adaptor<rmm::mr::binning_memory_resource> {
  explicit binning(sizing size)
      : adaptor(rmm::mr::binning_memory_resource(make_pool<rmm::mr::cuda_memory_resource>(size), 8,
                                                 22)) {}
};

template <class Adaptor>
struct buffers : Adaptor {
  using Adaptor::Adaptor;

  rmm::device_buffer make(CUstream stream, std::size_t bytes) const {
    return rmm::device_buffer(bytes, cuda::stream_ref(stream), this->resource());
  }
};

/// On plain `cudaMalloc`, where no fragmentation counts against the limit.
class uvector {
 public:
  explicit uvector(std::size_t limit)
      : counted_(rmm::mr::limiting_resource_adaptor(rmm::mr::cuda_memory_resource{}, limit)) {}

  void resize(std::size_t bytes) { vector_.resize(bytes, stream_); }
  std::size_t peak_bytes() const {
    return static_cast<std::size_t>(counted_.get_bytes_counter().peak);
  }

 private:
  cuda::stream_ref stream_{shared_stream(0)};
  rmm::mr::statistics_resource_adaptor counted_;
  rmm::device_uvector<std::byte> vector_{0, stream_, counted_};
};

}  // namespace

void add_rmm(suite& all) {
  add_device_workloads<pool<rmm::mr::cuda_memory_resource>>(all, "rmm_pool");
  add_device_workloads<arena>(all, "rmm_arena");
  add_device_workloads<binning>(all, "rmm_binning");
  add_million_block_churn<binning>(all, "rmm_binning");
  add_buffer_workloads<buffers<pool<rmm::mr::cuda_memory_resource>>>(all, "rmm_pool");
  add_buffer_workloads<buffers<arena>>(all, "rmm_arena");
  add_buffer_workloads<buffers<binning>>(all, "rmm_binning");
  add_largest_buffer<uvector>(all, "rmm_uvector");
  add_pinned_pair<pool<rmm::mr::pinned_host_memory_resource>>(all, "rmm_pinned_pool");
  add_pinned_pair<synchronized<pool<rmm::mr::pinned_host_memory_resource>>>(
      all, "rmm_pinned_pool_synced");
  add_managed_pair<pool<rmm::mr::managed_memory_resource>>(all, "rmm_managed_pool");
}

}  // namespace bench
