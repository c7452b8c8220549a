// holdfast's six resources with default options, and other ways to call an arena.
#include <holdfast/holdfast.hpp>

#include <cstddef>

#include "contenders/contenders.hpp"
#include "contenders/long_past.hpp"
#include "workloads/catalog.hpp"
#include "workloads/growing.hpp"
#include "workloads/interfaces.hpp"
#include "workloads/pausing.hpp"

namespace bench {
namespace {

template <class Resource>
class adaptor {
 public:
  explicit adaptor(sizing size)
      : resource_(size.limit == 0 ? Resource() : Resource({.limit = size.limit})) {}
  explicit adaptor(const Resource& resource) : resource_(resource) {}

  void* allocate(CUstream stream, std::size_t bytes) { return resource_.allocate(stream, bytes); }
  void deallocate(CUstream stream, void* pointer, std::size_t bytes) {
    resource_.deallocate(stream, pointer, bytes);
  }
  void* allocate_sync(std::size_t bytes) { return resource_.allocate_sync(bytes); }
  void deallocate_sync(void* pointer, std::size_t bytes) {
    resource_.deallocate_sync(pointer, bytes);
  }
  std::size_t peak_reserved_bytes() { return resource_.stats().peak_reserved_bytes; }
  void trim() { resource_.trim(); }

  const Resource& resource() const { return resource_; }

 private:
  Resource resource_;
};

using arena = adaptor<holdfast::device_arena>;

template <class Arena>
class aged : public adaptor<Arena> {
 public:
  using adaptor<Arena>::adaptor;

 private:
  long_past<Arena> past_{this->resource()};
};

struct by_address : arena {
  using arena::arena;

  void deallocate(CUstream stream, void* pointer, std::size_t /*bytes*/) {
    resource().deallocate(stream, pointer);
  }
};

struct aligned_512 : arena {
  using arena::arena;

  void* allocate(CUstream stream, std::size_t bytes) {
    return resource().allocate(stream, bytes, 512);
  }
  void deallocate(CUstream stream, void* pointer, std::size_t bytes) {
    resource().deallocate(stream, pointer, bytes, 512);
  }
};

/// Takes its memory beforehand, as RMM's resources do here.
struct presized : arena {
  explicit presized(sizing size) : arena(holdfast::device_arena({.initial_size = size.up_front})) {}
};

template <class Adaptor>
struct buffers : Adaptor {
  using Adaptor::Adaptor;

  holdfast::buffer<std::byte> make(CUstream stream, std::size_t bytes) const {
    return {stream, this->resource(), bytes};
  }
};

/// Works on a `holdfast::stream`, which knows its id, in place of the one stream that it is given.
class on_own_stream {
 public:
  explicit on_own_stream(sizing /*size*/) {}

  void* allocate(CUstream /*stream*/, std::size_t bytes) { return arena_.allocate(own_, bytes); }
  void deallocate(CUstream /*stream*/, void* pointer, std::size_t bytes) {
    arena_.deallocate(own_, pointer, bytes);
  }
  holdfast::buffer<std::byte> make(CUstream /*stream*/, std::size_t bytes) const {
    return {own_, arena_, bytes};
  }

 private:
  holdfast::stream own_;
  holdfast::device_arena arena_;
};

/// A growable buffer has addresses beyond the limit, so that the limit is what stops it.
template <class Buffer, std::size_t Count>
class vector {
 public:
  explicit vector(std::size_t limit) : arena_({.limit = limit}) {}

  void resize(std::size_t bytes) { buffer_.resize(bytes); }
  std::size_t peak_bytes() const { return arena_.stats().peak_reserved_bytes; }

 private:
  holdfast::device_arena arena_;
  Buffer buffer_{shared_stream(0), arena_, Count};
};

void add_growing_buffers(suite& all) {
  using growable = vector<holdfast::growable_buffer<std::byte>, 64 * gib>;
  add_largest_buffer<growable>(all, "growable");
  add_largest_buffer<vector<holdfast::buffer<std::byte>, 0>>(all, "buffer");
  add_growth_steps<growable>(all, "growable");
  all.add("growth_step/no_new_page", "growable", growth_within_a_page<growable>);
}

void add_aged_arenas(suite& all) {
  add_warm_workloads<aged<holdfast::device_arena>>(all, "arena_aged");
  add_buffer_workloads<buffers<aged<holdfast::device_arena>>>(all, "arena_aged");
  add_pinned_pair<aged<holdfast::pinned_arena>>(all, "pinned_arena_aged");
  add_managed_pair<aged<holdfast::managed_arena>>(all, "managed_arena_aged");
}

}  // namespace

void add_holdfast(suite& all) {
  add_device_workloads<arena>(all, "device_arena");
  add_million_block_churn<arena>(all, "device_arena");
  add_tail_workloads<arena>(all, "device_arena");
  add_warm_workloads<by_address>(all, "arena_by_address");
  add_warm_workloads<aligned_512>(all, "arena_aligned_512");
  add_first_churn<presized>(all, "arena_presized");
  all.add("pair/4KiB", "arena_own_stream", [] { return pair<on_own_stream>({}, small_block, 1); });
  add_device_workloads<adaptor<holdfast::device_pool>>(all, "device_pool");

  add_buffer_workloads<buffers<arena>>(all, "device_arena");
  all.add("buffer/4KiB", "arena_own_stream",
          [] { return create_and_destroy<on_own_stream>(small_block); });
  add_erasure_workloads<holdfast::device_arena, holdfast::any_device_resource>(all, "any_resource");

  add_pinned_pair<adaptor<holdfast::pinned_arena>>(all, "pinned_arena");
  add_pinned_pair<adaptor<holdfast::pinned_pool>>(all, "pinned_pool");
  add_first_pinned_block<adaptor<holdfast::pinned_arena>>(all, "pinned_arena");
  add_first_pinned_block<adaptor<holdfast::pinned_pool>>(all, "pinned_pool");

  add_managed_pair<adaptor<holdfast::managed_arena>>(all, "managed_arena");
  add_managed_pair<adaptor<holdfast::managed_pool>>(all, "managed_pool");

  add_aged_arenas(all);
  add_growing_buffers(all);
  add_pauses(all);
}

}  // namespace bench
