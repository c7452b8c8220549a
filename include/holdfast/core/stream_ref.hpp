#pragma once

#include <cuda.h>

#include <concepts>
#include <cstddef>
#include <optional>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

class stream;

namespace detail {

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
constexpr bool null_stream_is_per_thread = true;
#else
constexpr bool null_stream_is_per_thread = false;
#endif

template <class T>
concept has_get = requires(const T& owner) {
  { owner.get() } -> std::same_as<CUstream>;
};

template <class T>
concept has_stream = has_get<T> || requires(const T& owner) {
  { owner.value() } -> std::same_as<CUstream>;
};

inline constexpr unsigned long long unknown_stream_id = ~0ULL;

}  // namespace detail

/// A stream that someone else owns. A null handle means what it means in the caller's source file;
/// the `PerThread` parameters keep files that differ in this from sharing a constructor.
class stream_ref {
 public:
  template <bool PerThread = detail::null_stream_is_per_thread>
  stream_ref(CUstream handle) noexcept
      : handle_(handle != nullptr ? handle
                                  : (PerThread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY)) {}

  template <detail::has_stream Owner, bool PerThread = detail::null_stream_is_per_thread>
  stream_ref(const Owner& owner) noexcept {
    if constexpr (detail::has_get<Owner>) {
      handle_ = owner.get();
    } else {
      handle_ = owner.value();
    }
    if (handle_ == nullptr) {
      handle_ = PerThread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
    } else if constexpr (std::same_as<Owner, stream>) {
      id_ = owner.id_;
    }
  }

  // `allocate(0, n)` reads as two sizes. Write CU_STREAM_LEGACY or CU_STREAM_PER_THREAD.
  template <std::integral Number>
  stream_ref(Number) = delete;
  stream_ref(std::nullptr_t) = delete;

  CUstream get() const noexcept { return handle_; }
  bool operator==(const stream_ref& other) const noexcept { return handle_ == other.handle_; }
  /// What `cuStreamGetId` gives, if this came from a `holdfast::stream`. That saves each call a
  /// query.
  unsigned long long known_id() const noexcept { return id_; }

 private:
  CUstream handle_;
  unsigned long long id_ = detail::unknown_stream_id;
};

namespace detail {

/// A stream that is not capturing, or none: then a block must suit every stream at once.
using maybe_stream = std::optional<stream_ref>;

}  // namespace detail

}  // namespace holdfast::inline HOLDFAST_RELEASE
