// holdfast's resources as cuda::mr resources. From CCCL 3.1 they are such as they stand, once this
// header has given them their properties. `cccl_resource` serves every version.
#pragma once

#include <cuda/version>

// Before 3.2, all or part of cuda::mr is hidden behind this macro.
#if CCCL_VERSION < 3002000 && !defined(LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)
#ifndef _CUDA_MEMORY_RESOURCE
#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#elif CCCL_VERSION < 3001000
#error "define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE before <cuda/memory_resource>"
#endif
#endif

#include <cstddef>
#include <cuda/memory_resource>
#include <type_traits>

#include <holdfast/adaptor/forwarding.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

// These ask for `kind` alone: CCCL looks for properties while it decides whether its own wrappers
// can be copied, so the `resource` concept would depend on itself.
template <class R>
  requires std::same_as<decltype(R::kind), const memory_kind>
constexpr void get_property(const R&, cuda::mr::device_accessible) noexcept {}

template <class R>
  requires(R::kind != memory_kind::device)
constexpr void get_property(const R&, cuda::mr::host_accessible) noexcept {}

/// Adds what has no place on the resources themselves: CCCL 3.0's spelling, in which
/// `allocate(0, n)` takes no stream, and the members by which CCCL finds properties and resources.
template <resource R>
class cccl_resource : public detail::forwarding<R> {
 public:
  // See Note [Copying an adaptor].
  template <class Upstream = R>
    requires(!std::derived_from<Upstream, cccl_resource> && std::convertible_to<const Upstream&, R>)
  explicit cccl_resource(const Upstream& held)
      : detail::forwarding<R>(static_cast<const R&>(held)) {}

  bool operator==(const cccl_resource& other) const { return this->upstream() == other.upstream(); }

  [[nodiscard]] void* allocate(stream_ref stream, std::size_t bytes,
                               std::size_t alignment = default_alignment) const {
    return this->upstream().allocate(stream, bytes, alignment);
  }
  void deallocate(stream_ref stream, void* block, std::size_t bytes,
                  std::size_t alignment = default_alignment) const noexcept {
    this->upstream().deallocate(stream, block, bytes, alignment);
  }
  [[nodiscard]] void* allocate_sync(std::size_t bytes,
                                    std::size_t alignment = default_alignment) const {
    return this->upstream().allocate_sync(bytes, alignment);
  }
  void deallocate_sync(void* block, std::size_t bytes,
                       std::size_t alignment = default_alignment) const noexcept {
    this->upstream().deallocate_sync(block, bytes, alignment);
  }

#if CCCL_VERSION < 3001000
  [[nodiscard]] void* allocate(std::size_t bytes, std::size_t alignment) const {
    return allocate_sync(bytes, alignment);
  }
  void deallocate(void* block, std::size_t bytes, std::size_t alignment) const noexcept {
    deallocate_sync(block, bytes, alignment);
  }
  [[nodiscard]] void* allocate_async(std::size_t bytes, std::size_t alignment,
                                     cuda::stream_ref stream) const {
    return allocate(stream, bytes, alignment);
  }
  void deallocate_async(void* block, std::size_t bytes, std::size_t alignment,
                        cuda::stream_ref stream) const noexcept {
    deallocate(stream, block, bytes, alignment);
  }
#else
  /// Without this, CUB passes over a resource in its environment and says nothing.
  const cccl_resource& query(cuda::mr::get_memory_resource_t) const noexcept { return *this; }
#endif

#if CCCL_VERSION >= 3002000
  using default_queries = std::conditional_t<
      R::kind == memory_kind::device, cuda::mr::properties_list<cuda::mr::device_accessible>,
      cuda::mr::properties_list<cuda::mr::device_accessible, cuda::mr::host_accessible>>;
#endif
};

template <resource R>
cccl_resource(R) -> cccl_resource<R>;

}  // namespace holdfast::inline HOLDFAST_RELEASE
