// What a `holdfast_resource*` points to: any of the six resources, traced or not.
#pragma once

#include <holdfast/holdfast.h>

#include <atomic>
#include <cstddef>
#include <memory>

#include <holdfast/container/any_resource.hpp>
#include <holdfast/core/budget.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {
class arena_state;
struct trace_row;
}  // namespace holdfast::inline HOLDFAST_RELEASE::detail

struct holdfast_budget {
  holdfast::budget shared;
};

struct holdfast_resource {
  virtual ~holdfast_resource() = default;

  virtual void* allocate(holdfast::stream_ref stream, std::size_t bytes, std::size_t alignment) = 0;
  virtual void deallocate(holdfast::stream_ref stream, void* block, std::size_t bytes) noexcept = 0;
  virtual void* allocate_sync(std::size_t bytes, std::size_t alignment) = 0;
  virtual void deallocate_sync(void* block, std::size_t bytes) noexcept = 0;
  virtual void record_use(holdfast::stream_ref stream, const void* block, std::size_t bytes) = 0;
  virtual std::size_t limit() const noexcept = 0;
  virtual void set_limit(std::size_t bytes) = 0;
  virtual void reset_peaks() = 0;
  virtual void trim(std::size_t keep) = 0;
  virtual void grant_access(int peer) = 0;
  virtual holdfast::statistics stats() = 0;
  virtual holdfast::memory_kind kind() const noexcept = 0;
  virtual int device() const noexcept = 0;
  virtual bool alive() const noexcept = 0;
  virtual bool is_pool() const noexcept = 0;
  /// The same resource for C++, untraced.
  virtual holdfast::any_device_resource shared() const = 0;

  /// Where bound blocks come from. A pool gets an arena in front of it at the first call.
  virtual holdfast::detail::arena_state& arena() = 0;
  /// A traced pool sees that arena's segments instead.
  virtual bool traces_bound_blocks() const noexcept = 0;
  /// For a call that went straight to `arena()`. It does nothing unless the resource is traced.
  virtual void trace(const holdfast::detail::trace_row& row) noexcept = 0;

  /// Set once it has been a default: any code in the process may then hold the pointer.
  std::atomic<bool> immortal{false};
  /// Its maker, and PyTorch once that has been told to use it.
  std::atomic<int> owners{1};
  /// Live blocks whose pages another process may have mapped.
  std::atomic<std::size_t> sent_blocks{0};
};

namespace holdfast::c_api {

std::unique_ptr<holdfast_resource> make_resource(const holdfast_options& options);
/// A handle to a resource that C++ made.
std::unique_ptr<holdfast_resource> adopt(const any_device_resource& source);

inline void disown(holdfast_resource* resource) noexcept {
  if (!resource->immortal && --resource->owners == 0) delete resource;
}

inline bool is_device_arena(const holdfast_resource& resource) noexcept {
  return resource.kind() == memory_kind::device && !resource.is_pool();
}

inline holdfast_statistics to_c(const statistics& now) noexcept {
  return {.used_bytes = now.used_bytes,
          .reserved_bytes = now.reserved_bytes,
          .peak_used_bytes = now.peak_used_bytes,
          .peak_reserved_bytes = now.peak_reserved_bytes,
          .cached_bytes = now.cached_bytes,
          .pending_bytes = now.pending_bytes,
          .graph_bytes = now.graph_bytes};
}

inline stream_ref legacy_if_null(holdfast_stream stream) noexcept {
  return stream != nullptr ? stream : CU_STREAM_LEGACY;
}

}  // namespace holdfast::c_api
