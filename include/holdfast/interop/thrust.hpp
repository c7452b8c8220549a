// Thrust's temporary storage and containers on a holdfast resource.
#pragma once

#include <thrust/device_ptr.h>
#include <thrust/system/cuda/execution_policy.h>

#include <cstddef>
#include <type_traits>
#include <utility>

#include <holdfast/container/any_resource.hpp>
#include <holdfast/container/array_bytes.hpp>
#include <holdfast/container/kept_stream.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {
namespace detail {

template <class R>
struct thrust_scratch {
  using value_type = char;

  char* allocate(std::size_t bytes) {
    return static_cast<char*>(source.allocate(stream, bytes, default_alignment));
  }
  void deallocate(char* block, std::size_t bytes) noexcept {
    source.deallocate(stream, block, bytes, default_alignment);
  }

  stream_ref stream;
  R source;
};

}  // namespace detail

/// Runs an algorithm on `stream`, with its temporary storage from `source`. As with
/// `thrust::cuda::par_nosync`, only an algorithm that returns a result waits, so the others can be
/// captured.
template <resource R>
auto thrust_policy(detail::lasting_stream stream, const R& source) {
  const stream_ref on = stream;
  return thrust::cuda::par_nosync(detail::thrust_scratch<R>{on, source}).on(on.get());
}

/// For `thrust::device_vector`. A vector fills and copies its elements on the default stream,
/// whatever its allocator, so the blocks are ready for any stream. They are freed on `stream`.
template <class T>
class thrust_allocator {
 public:
  using value_type = T;
  using pointer = thrust::device_ptr<T>;
  using const_pointer = thrust::device_ptr<const T>;
  using reference = thrust::device_reference<T>;
  using const_reference = thrust::device_reference<const T>;
  using size_type = std::size_t;
  using difference_type = std::ptrdiff_t;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;

  template <class U>
  struct rebind {
    using other = thrust_allocator<U>;
  };

  template <detail::erasable<memory_kind::device> R>
  thrust_allocator(detail::lasting_stream stream, R&& source)
      : resource_(std::forward<R>(source)), stream_(stream, resource_) {}

  template <class U>
  thrust_allocator(const thrust_allocator<U>& other)
      : resource_(other.resource_), stream_(other.stream_) {}

  pointer allocate(std::size_t count) const {
    return pointer(static_cast<T*>(
        resource_.allocate_sync(detail::array_bytes<T>(count), detail::array_alignment<T>)));
  }

  void deallocate(pointer block, std::size_t count) const noexcept {
    stream_.deallocate(resource_, block.get(), count * sizeof(T), detail::array_alignment<T>);
  }

  bool operator==(const thrust_allocator&) const = default;

 private:
  template <class>
  friend class thrust_allocator;

  any_device_resource resource_;
  detail::kept_stream stream_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE
