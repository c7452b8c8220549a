// What every resource, adaptor and wrapper offers.
#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>

#include <holdfast/core/out_of_memory.hpp>
#include <holdfast/core/stream_ref.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

inline constexpr std::size_t default_alignment = 256;
inline constexpr std::size_t max_alignment = std::size_t{2} << 20;

namespace detail {
/// Stands for the size in a free by address.
inline constexpr std::size_t unknown_size = unlimited;
}  // namespace detail

enum class memory_kind { device, pinned, managed };

// `kind` comes first, or a constructor that takes any resource would recur into its own class.
// clang-format off
template <class R>
concept resource = requires { R::kind; } && std::copyable<R> && std::equality_comparable<R> &&
    requires(R& r, stream_ref stream, void* block, std::size_t bytes) {
      { R::kind } -> std::convertible_to<memory_kind>;
      { r.allocate(stream, bytes, default_alignment) } -> std::same_as<void*>;
      { r.deallocate(stream, block, bytes, default_alignment) } noexcept;
      { r.allocate_sync(bytes, default_alignment) } -> std::same_as<void*>;
      { r.deallocate_sync(block, bytes, default_alignment) } noexcept;
    };
// clang-format on

template <class R>
concept host_accessible_resource = resource<R> && (R::kind != memory_kind::device);

namespace detail {

template <class R>
concept grows_in_place =
    requires(R& r, stream_ref stream) { r.allocate_growable(stream, std::size_t{}); };

/// Note [Calls from CCCL]
/// RMM's adaptors catch only RMM's exceptions, and no class can be both those and `out_of_memory`:
/// `std::bad_alloc` would be an ambiguous base. RMM calls a resource through CCCL, with a
/// `cuda::stream_ref` and an alignment. So each resource has an overload for that, in `for_cccl`.
template <class Stream>
concept cccl_stream = std::is_trivially_copyable_v<Stream> && has_stream<Stream> &&
                      requires(Stream stream) { stream.priority(); };

/// Set by interop/rmm.hpp, in whichever file of the program includes it.
[[gnu::visibility("default")]] inline void (*throw_for_rmm)(const out_of_memory&) = nullptr;

template <class Allocate>
void* for_cccl(const Allocate& allocate) try {
  return allocate();
} catch (const out_of_memory& failure) {
  if (throw_for_rmm != nullptr) throw_for_rmm(failure);
  throw;
}

}  // namespace detail

}  // namespace holdfast::inline HOLDFAST_RELEASE
