#pragma once

#include <cuda.h>

#include <concepts>
#include <cstddef>
#include <optional>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

namespace detail {

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
constexpr bool null_stream_is_per_thread = true;
#else
constexpr bool null_stream_is_per_thread = false;
#endif

template <class T>
concept has_stream = requires(const T& owner) {
  { owner.get() } -> std::same_as<CUstream>;
};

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
  stream_ref(const Owner& owner) noexcept : handle_(owner.get()) {
    if (handle_ == nullptr) handle_ = PerThread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
  }

  // `allocate(0, n)` reads as two sizes. Write CU_STREAM_LEGACY or CU_STREAM_PER_THREAD.
  template <std::integral Number>
  stream_ref(Number) = delete;
  stream_ref(std::nullptr_t) = delete;

  CUstream get() const noexcept { return handle_; }
  bool operator==(const stream_ref&) const = default;

 private:
  CUstream handle_;
};

namespace detail {

/// A stream that is not capturing, or none: then a block must suit every stream at once.
using maybe_stream = std::optional<stream_ref>;

}  // namespace detail

}  // namespace holdfast::inline HOLDFAST_RELEASE
