// holdfast's six resources, with default options.
#include <holdfast/holdfast.hpp>

#include <cstddef>

#include "contenders/contenders.hpp"
#include "workloads/catalog.hpp"
#include "workloads/interfaces.hpp"

namespace bench {
namespace {

template <class Resource>
class adaptor {
 public:
  explicit adaptor(sizing size)
      : resource_(size.limit == 0 ? Resource() : Resource({.limit = size.limit})) {}

  void* allocate(CUstream stream, std::size_t bytes) { return resource_.allocate(stream, bytes); }
  void deallocate(CUstream stream, void* pointer, std::size_t bytes) {
    resource_.deallocate(stream, pointer, bytes);
  }
  void* allocate_sync(std::size_t bytes) { return resource_.allocate_sync(bytes); }
  void deallocate_sync(void* pointer, std::size_t bytes) {
    resource_.deallocate_sync(pointer, bytes);
  }
  std::size_t peak_reserved_bytes() { return resource_.stats().peak_reserved_bytes; }

 private:
  Resource resource_;
};

class arena_by_address {
 public:
  explicit arena_by_address(sizing) {}

  void* allocate(CUstream stream, std::size_t bytes) { return arena_.allocate(stream, bytes); }
  void deallocate(CUstream stream, void* pointer, std::size_t /*bytes*/) {
    arena_.deallocate(stream, pointer);
  }

 private:
  holdfast::device_arena arena_;
};

class arena_aligned_512 {
 public:
  explicit arena_aligned_512(sizing) {}

  void* allocate(CUstream stream, std::size_t bytes) { return arena_.allocate(stream, bytes, 512); }
  void deallocate(CUstream stream, void* pointer, std::size_t bytes) {
    arena_.deallocate(stream, pointer, bytes, 512);
  }

 private:
  holdfast::device_arena arena_;
};

class arena_buffers {
 public:
  explicit arena_buffers(sizing) {}

  holdfast::buffer<std::byte> make(CUstream stream, std::size_t bytes) const {
    return {stream, arena_, bytes};
  }

 private:
  holdfast::device_arena arena_;
};

}  // namespace

void add_holdfast(suite& all) {
  add_device_workloads<adaptor<holdfast::device_arena>>(all, "device_arena");
  add_million_block_churn<adaptor<holdfast::device_arena>>(all, "device_arena");
  add_main_workloads<arena_by_address>(all, "arena_by_address");
  add_main_workloads<arena_aligned_512>(all, "arena_aligned_512");
  add_device_workloads<adaptor<holdfast::device_pool>>(all, "device_pool");

  add_buffer_workloads<arena_buffers>(all, "device_arena");
  add_erasure_workloads<holdfast::device_arena, holdfast::any_device_resource>(all, "any_resource");

  add_pinned_pair<adaptor<holdfast::pinned_arena>>(all, "pinned_arena");
  add_pinned_pair<adaptor<holdfast::pinned_pool>>(all, "pinned_pool");
  add_first_pinned_block<adaptor<holdfast::pinned_arena>>(all, "pinned_arena");
  add_first_pinned_block<adaptor<holdfast::pinned_pool>>(all, "pinned_pool");

  add_managed_pair<adaptor<holdfast::managed_arena>>(all, "managed_arena");
  add_managed_pair<adaptor<holdfast::managed_pool>>(all, "managed_pool");
}

}  // namespace bench
