// A resource that is chosen at run time.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <memory>
#include <new>
#include <string>
#include <type_traits>
#include <typeinfo>
#include <utility>

#include <holdfast/core/resource.hpp>
#include <holdfast/driver/api.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

class graph;

/// Kernels can use every kind of memory, so every kind can stand in for device memory.
template <class R, memory_kind Kind>
concept resource_for = (R::kind == Kind || Kind == memory_kind::device) && resource<R>;

namespace detail {

/// An interop header makes `type` a resource that wraps an argument of another library's type `R`.
template <class R, memory_kind Kind>
struct foreign {};

template <class R, memory_kind Kind>
concept foreign_resource = !requires { std::remove_reference_t<R>::kind; } &&
                           requires { typename foreign<R, Kind>::type; };

/// What a container takes as its resource.
template <class R, memory_kind Kind>
concept erasable = resource_for<std::remove_cvref_t<R>, Kind> || foreign_resource<R, Kind>;

template <memory_kind>
class default_slot;

// Room for a handle under one adaptor. A larger resource is shared on the heap.
struct alignas(void*) resource_slot {
  std::array<std::byte, 4 * sizeof(void*)> bytes;
};

struct resource_operations {
  using slot = resource_slot;
  void* (*allocate)(slot&, stream_ref, std::size_t, std::size_t);
  void (*deallocate)(slot&, stream_ref, void*, std::size_t, std::size_t) noexcept;
  void* (*allocate_sync)(slot&, std::size_t, std::size_t);
  void (*deallocate_sync)(slot&, void*, std::size_t, std::size_t) noexcept;
  void (*copy)(slot& from, slot& to) noexcept;
  void (*destroy)(slot&) noexcept;
  bool (*equal)(slot&, slot&);
  const std::type_info* type;
  void (*record_use)(slot&, stream_ref, const void*, std::size_t);
  void (*attach_to_capture)(slot&, stream_ref, const void*, std::size_t);
  void (*attach_to_graph)(slot&, graph&, const void*, std::size_t);
  void (*attach_to_native)(slot&, CUgraph, const void*, std::size_t);
  void (*trim)(slot&, std::size_t);
  statistics (*stats)(slot&);
  int (*device)(slot&);
  bool (*alive)(slot&) noexcept;
  void* (*allocate_growable)(slot&, stream_ref, std::size_t);
  std::size_t (*resize_growable)(slot&, stream_ref, void*, std::size_t);
  void (*deallocate_growable)(slot&, stream_ref, void*);

  // Each shared object may have its own copy of a table.
  bool same_type(const resource_operations& other) const noexcept {
    return this == &other || (type != nullptr && other.type != nullptr && *type == *other.type);
  }
};

[[noreturn, gnu::cold]] HOLDFAST_SLOW void lacks(const char* member);

/// Runs a step that calls optional members, and ends it quietly at one that the resource lacks.
template <class Step>
void if_offered(const Step& step) try {
  step();
} catch (const error& failure) {
  if (failure.code() != CUDA_ERROR_NOT_SUPPORTED) throw;
}

template <class Result, class Wanted>
concept serves_as = std::is_void_v<Wanted> || std::is_convertible_v<Result, Wanted>;

template <class R>
struct erased {
  using slot = resource_slot;
  static constexpr bool in_place = sizeof(R) <= sizeof(slot) && alignof(slot) % alignof(R) == 0 &&
                                   std::is_nothrow_copy_constructible_v<R>;
  using stored = std::conditional_t<in_place, R, std::shared_ptr<R>>;

  static void create(slot& at, const R& from) {
    if constexpr (in_place) {
      ::new (&at) stored(from);
    } else {
      ::new (&at) stored(std::make_shared<R>(from));
    }
  }

  static stored& held(slot& at) noexcept { return *std::launder(reinterpret_cast<stored*>(&at)); }

  static R& get(slot& at) noexcept {
    if constexpr (in_place) {
      return held(at);
    } else {
      return *held(at);
    }
  }

#ifdef __cpp_rtti
  static constexpr const std::type_info* type = &typeid(R);
#else
  static constexpr const std::type_info* type = nullptr;
#endif

#define HOLDFAST_IF_PRESENT(Result, member, ...)                        \
  if constexpr (requires {                                              \
                  { get(at).member(__VA_ARGS__) } -> serves_as<Result>; \
                }) {                                                    \
    return static_cast<Result>(get(at).member(__VA_ARGS__));            \
  } else {                                                              \
    lacks(#member);                                                     \
  }
  template <class Owner>
  static void attach(slot& at, [[maybe_unused]] Owner owner, [[maybe_unused]] const void* block,
                     [[maybe_unused]] std::size_t bytes) {
    HOLDFAST_IF_PRESENT(void, attach, owner, block, bytes)
  }
  static void record_use(slot& at, [[maybe_unused]] stream_ref stream,
                         [[maybe_unused]] const void* block, [[maybe_unused]] std::size_t bytes) {
    HOLDFAST_IF_PRESENT(void, record_use, stream, block, bytes)
  }
  static void trim(slot& at, [[maybe_unused]] std::size_t keep) {
    HOLDFAST_IF_PRESENT(void, trim, keep)
  }
  static statistics stats(slot& at) { HOLDFAST_IF_PRESENT(statistics, stats, ) }
  static int device(slot& at) { HOLDFAST_IF_PRESENT(int, device, ) }
  static void* allocate_growable(slot& at, [[maybe_unused]] stream_ref stream,
                                 [[maybe_unused]] std::size_t max_bytes) {
    if constexpr (grows_in_place<R>) return get(at).allocate_growable(stream, max_bytes);
    throw error(CUDA_ERROR_NOT_SUPPORTED,
                "this resource cannot map pages; a growable buffer needs a mapped device_arena");
  }
  static std::size_t resize_growable(slot& at, [[maybe_unused]] stream_ref stream,
                                     [[maybe_unused]] void* block,
                                     [[maybe_unused]] std::size_t bytes) {
    HOLDFAST_IF_PRESENT(std::size_t, resize_growable, stream, block, bytes)
  }
  static void deallocate_growable(slot& at, [[maybe_unused]] stream_ref stream,
                                  [[maybe_unused]] void* block) {
    HOLDFAST_IF_PRESENT(void, deallocate_growable, stream, block)
  }
#undef HOLDFAST_IF_PRESENT

  static bool alive(slot& at) noexcept {
    if constexpr (requires { get(at).alive(); }) return get(at).alive();
    return true;
  }

  static void* allocate(slot& at, stream_ref stream, std::size_t bytes, std::size_t alignment) {
    return get(at).allocate(stream, bytes, alignment);
  }
  static void deallocate(slot& at, stream_ref stream, void* block, std::size_t bytes,
                         std::size_t alignment) noexcept {
    get(at).deallocate(stream, block, bytes, alignment);
  }
  static void* allocate_sync(slot& at, std::size_t bytes, std::size_t alignment) {
    return get(at).allocate_sync(bytes, alignment);
  }
  static void deallocate_sync(slot& at, void* block, std::size_t bytes,
                              std::size_t alignment) noexcept {
    get(at).deallocate_sync(block, bytes, alignment);
  }
  static void copy(slot& from, slot& to) noexcept { ::new (&to) stored(held(from)); }
  static void destroy(slot& at) noexcept { held(at).~stored(); }
  static bool equal(slot& a, slot& b) { return get(a) == get(b); }

  static constexpr resource_operations operations{allocate,
                                                  deallocate,
                                                  allocate_sync,
                                                  deallocate_sync,
                                                  copy,
                                                  destroy,
                                                  equal,
                                                  type,
                                                  record_use,
                                                  attach<stream_ref>,
                                                  attach<graph&>,
                                                  attach<CUgraph>,
                                                  trim,
                                                  stats,
                                                  device,
                                                  alive,
                                                  allocate_growable,
                                                  resize_growable,
                                                  deallocate_growable};
};

#ifdef HOLDFAST_DEFINES_SLOW_PATHS

HOLDFAST_SLOW void lacks(const char* member) {
  throw error(CUDA_ERROR_NOT_SUPPORTED, std::string("this resource has no `") + member + "`");
}

#endif

}  // namespace detail

/// Holds a copy of any resource of this kind. Like every resource it is never empty: a move copies.
/// The members from `record_use` on throw `error` if the resource that it holds lacks them.
template <memory_kind Kind>
class any_resource {
 public:
  static constexpr memory_kind kind = Kind;

  /// Forgetting that the CPU may use the memory has to be asked for.
  template <class R>
    requires(!std::derived_from<R, any_resource> && resource_for<R, Kind>)
  explicit(R::kind != Kind) any_resource(const R& held)
      : operations_(&detail::erased<R>::operations) {
    detail::erased<R>::create(slot_, held);
  }

  /// A resource of CCCL or RMM; see interop/cccl.hpp.
  template <detail::foreign_resource<Kind> R>
  explicit any_resource(R&& held)
      : any_resource(typename detail::foreign<R, Kind>::type(std::forward<R>(held))) {}

  template <memory_kind Other>
    requires(Kind == memory_kind::device && Other != Kind)
  explicit any_resource(const any_resource<Other>& other) noexcept
      : operations_(other.operations_) {
    operations_->copy(other.slot_, slot_);
  }

  any_resource(const any_resource& other) noexcept : operations_(other.operations_) {
    operations_->copy(other.slot_, slot_);
  }

  // By value, since the resource that is replaced may be what keeps `other` alive.
  any_resource& operator=(any_resource other) noexcept {
    operations_->destroy(slot_);
    operations_ = other.operations_;
    operations_->copy(other.slot_, slot_);
    return *this;
  }

  ~any_resource() { operations_->destroy(slot_); }

  bool operator==(const any_resource& other) const {
    return operations_->same_type(*other.operations_) && operations_->equal(slot_, other.slot_);
  }

  /// The resource that it holds, if that is an `R`, or else null.
  template <class R>
  const R* target() const noexcept {
    using erased = detail::erased<R>;
    return operations_->same_type(erased::operations) ? &erased::get(slot_) : nullptr;
  }

  [[nodiscard]] void* allocate(stream_ref stream, std::size_t bytes,
                               std::size_t alignment = default_alignment) const {
    return operations_->allocate(slot_, stream, bytes, alignment);
  }
  [[nodiscard]] void* allocate(detail::cccl_stream auto stream, std::size_t bytes,
                               std::size_t alignment) const {
    return detail::for_cccl([&] { return allocate(stream_ref(stream), bytes, alignment); });
  }
  void deallocate(stream_ref stream, void* block, std::size_t bytes,
                  std::size_t alignment = default_alignment) const noexcept {
    operations_->deallocate(slot_, stream, block, bytes, alignment);
  }
  [[nodiscard]] void* allocate_sync(std::size_t bytes,
                                    std::size_t alignment = default_alignment) const {
    return operations_->allocate_sync(slot_, bytes, alignment);
  }
  void deallocate_sync(void* block, std::size_t bytes,
                       std::size_t alignment = default_alignment) const noexcept {
    operations_->deallocate_sync(slot_, block, bytes, alignment);
  }

  void record_use(stream_ref stream, const void* block, std::size_t bytes) const {
    operations_->record_use(slot_, stream, block, bytes);
  }
  void attach(stream_ref capturing, const void* block, std::size_t bytes) const {
    operations_->attach_to_capture(slot_, capturing, block, bytes);
  }
  void attach(graph& owner, const void* block, std::size_t bytes) const {
    operations_->attach_to_graph(slot_, owner, block, bytes);
  }
  void attach(CUgraph owner, const void* block, std::size_t bytes) const {
    operations_->attach_to_native(slot_, owner, block, bytes);
  }
  void trim(std::size_t keep = 0) const { operations_->trim(slot_, keep); }
  statistics stats() const { return operations_->stats(slot_); }
  int device() const { return operations_->device(slot_); }
  [[nodiscard]] void* allocate_growable(stream_ref stream, std::size_t max_bytes) const {
    return operations_->allocate_growable(slot_, stream, max_bytes);
  }
  std::size_t resize_growable(stream_ref stream, void* block, std::size_t bytes) const {
    return operations_->resize_growable(slot_, stream, block, bytes);
  }
  void deallocate_growable(stream_ref stream, void* block) const noexcept {
    driver::guarded([&] { operations_->deallocate_growable(slot_, stream, block); });
  }
  /// True if the resource that it holds cannot tell.
  bool alive() const noexcept { return operations_->alive(slot_); }

 private:
  template <memory_kind>
  friend class any_resource;
  friend class detail::default_slot<Kind>;

  const detail::resource_operations* operations_;
  mutable detail::resource_slot slot_;
};

using any_device_resource = any_resource<memory_kind::device>;
using any_pinned_resource = any_resource<memory_kind::pinned>;
using any_managed_resource = any_resource<memory_kind::managed>;

static_assert(resource<any_device_resource> && host_accessible_resource<any_pinned_resource>);

}  // namespace holdfast::inline HOLDFAST_RELEASE
