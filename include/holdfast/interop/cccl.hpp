// holdfast's resources as cuda::mr resources, and the reverse. From CCCL 3.1 holdfast's are such as
// they stand, once this header has given them their properties. `cccl_resource` serves every
// version.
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
#include <functional>
#include <type_traits>

#include <holdfast/adaptor/forwarding.hpp>
#include <holdfast/container/any_resource.hpp>
#include <holdfast/driver/capture.hpp>
#include <holdfast/driver/device.hpp>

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
    return detail::for_cccl([&] { return this->upstream().allocate(stream, bytes, alignment); });
  }
  void deallocate(stream_ref stream, void* block, std::size_t bytes,
                  std::size_t alignment = default_alignment) const noexcept {
    this->upstream().deallocate(stream, block, bytes, alignment);
  }
  [[nodiscard]] void* allocate_sync(std::size_t bytes,
                                    std::size_t alignment = default_alignment) const {
    return detail::for_cccl([&] { return this->upstream().allocate_sync(bytes, alignment); });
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

namespace detail {

// CCCL 3.1 renamed the concept and its members.
#if CCCL_VERSION < 3001000
template <class R, class Property>
concept cccl_resource_with = cuda::mr::async_resource_with<R, Property>;
#define HOLDFAST_ORDERED(member, stream, ...) member##_async(__VA_ARGS__, stream)
#define HOLDFAST_SYNC(member) member
#else
template <class R, class Property>
concept cccl_resource_with = cuda::mr::resource_with<R, Property>;
#define HOLDFAST_ORDERED(member, stream, ...) member(stream, __VA_ARGS__)
#define HOLDFAST_SYNC(member) member##_sync
#endif

/// A resource of CCCL or RMM as one of holdfast's. It is copied if it can be, or else referred to.
/// RMM's must be called on one device, which is taken to be the one that is current at the start.
template <class R, memory_kind Kind>
class from_cccl {
 public:
  static constexpr memory_kind kind = Kind;

  explicit from_cccl(std::conditional_t<std::copyable<R>, const R&, R&> source) : held_(source) {}

  void* allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) {
    return at_home([&] {
      const cuda::stream_ref theirs(stream.get());
      void* const block = get().HOLDFAST_ORDERED(allocate, theirs, bytes, alignment);
      // The CPU may use a block at once, but the stream may still have work on this one.
      if (Kind != memory_kind::device && driver::is_eager(driver::api(), stream.get())) {
        const relaxed_capture_scope relaxed;
        driver::api().stream_synchronize.or_report(stream.get());
      }
      return block;
    });
  }
  void deallocate(stream_ref stream, void* block, std::size_t bytes,
                  std::size_t alignment) noexcept {
    const cuda::stream_ref theirs(stream.get());
    driver::guarded([&] {
      at_home([&] { get().HOLDFAST_ORDERED(deallocate, theirs, block, bytes, alignment); });
    });
  }
  void* allocate_sync(std::size_t bytes, std::size_t alignment) {
    return at_home([&] { return get().HOLDFAST_SYNC(allocate)(bytes, alignment); });
  }
  void deallocate_sync(void* block, std::size_t bytes, std::size_t alignment) noexcept {
    driver::guarded(
        [&] { at_home([&] { get().HOLDFAST_SYNC(deallocate)(block, bytes, alignment); }); });
  }

  int device() const noexcept { return device_; }
  bool operator==(const from_cccl& other) const { return get() == other.get(); }

 private:
  R& get() const noexcept { return held_; }

  template <class Step>
  auto at_home(const Step& step) const {
    if (current_device() == device_) return step();
    const driver::device home(device_);
    const auto active = home.activate();
    return step();
  }

  mutable std::conditional_t<std::copyable<R>, R, std::reference_wrapper<R>> held_;
  int device_ = current_device();
};
#undef HOLDFAST_ORDERED
#undef HOLDFAST_SYNC

template <class Argument, memory_kind Kind, class R = std::remove_cvref_t<Argument>>
concept cccl_argument =
    cccl_resource_with<R, cuda::mr::device_accessible> &&
    (Kind == memory_kind::device || cccl_resource_with<R, cuda::mr::host_accessible>) &&
    (std::copyable<R> || std::same_as<Argument, R&>);

template <class Argument, memory_kind Kind>
  requires cccl_argument<Argument, Kind>
struct foreign<Argument, Kind> {
  using type = from_cccl<std::remove_cvref_t<Argument>, Kind>;
};

}  // namespace detail

}  // namespace holdfast::inline HOLDFAST_RELEASE
