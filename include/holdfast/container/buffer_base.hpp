// All that `buffer` and `growable_buffer` share, which is all but how they get their memory.
#pragma once

#include <concepts>
#include <cstddef>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include <holdfast/container/any_resource.hpp>
#include <holdfast/container/kept_stream.hpp>
#include <holdfast/container/no_resource.hpp>
#include <holdfast/container/stream_work.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

/// Elements are copied as bytes and never destroyed. Plain structs qualify even if they spell out
/// their copy operations, as `__half2` and `std::pair` do.
template <class T>
concept buffer_element = std::same_as<T, std::remove_cv_t<T>> &&
                         (std::is_trivially_copyable_v<T> ||
                          (std::is_trivially_destructible_v<T> && std::is_standard_layout_v<T> &&
                           std::is_copy_constructible_v<T>));

namespace detail {

#ifdef __CUDACC__
constexpr bool compiled_as_cuda = true;
#else
constexpr bool compiled_as_cuda = false;
#endif

/// `cuda::std::span` and its like, which a core header cannot name. `std::span` is for the CPU.
template <class Span, class T>
concept device_span_of =
    !std::same_as<Span, std::span<typename Span::element_type>> &&
    Span::extent == std::dynamic_extent && std::constructible_from<Span, T*, std::size_t>;

template <class T, memory_kind Kind>
class buffer_base {
  static constexpr bool on_host = Kind != memory_kind::device;
  // In a file that cannot have kernels, a loop over device memory can only be a mistake.
  static constexpr bool is_range = on_host || compiled_as_cuda;

 public:
  using value_type = T;
  using size_type = std::size_t;
  using iterator = T*;
  using const_iterator = const T*;
  static constexpr memory_kind kind = Kind;

  /// For kernels and copies.
  T* data() noexcept { return data_; }
  const T* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }
  std::size_t size_bytes() const noexcept { return size_ * sizeof(T); }
  std::size_t capacity() const noexcept { return capacity_; }
  bool empty() const noexcept { return size_ == 0; }
  stream_ref stream() const noexcept { return stream_.ref(); }
  const any_resource<Kind>& resource() const noexcept { return resource_; }

  // The CPU's access, which waits for nothing.
  // clang-format off
  T& operator[](std::size_t index) noexcept requires on_host { return data_[index]; }
  const T& operator[](std::size_t index) const noexcept requires on_host { return data_[index]; }

  T* begin() noexcept requires is_range { return data_; }
  const T* begin() const noexcept requires is_range { return data_; }
  T* end() noexcept requires is_range { return data_ + size_; }
  const T* end() const noexcept requires is_range { return data_ + size_; }

  // Any span takes a range by itself. These add the device's spans, and take away the CPU's.
  template <device_span_of<T> Span>
  operator Span() & noexcept requires(!is_range) { return Span(data(), size_); }
  template <device_span_of<const T> Span>
  operator Span() const& noexcept requires(!is_range) { return Span(data(), size_); }
  template <class U> operator std::span<U>() & requires(is_range && !on_host) = delete;
  template <class U> operator std::span<U>() const& requires(is_range && !on_host) = delete;
  // clang-format on

  void fill(const T& value) {
    if (empty()) return;
    queue([&] { queue_fill(stream(), data_, size_, std::as_bytes(std::span(&value, 1))); });
  }

  /// Copies all of a span, of any kind of memory, to or from the elements that start at `offset`.
  void copy_from(std::span<const T> from, std::size_t offset = 0) {
    copy(data_ + checked(offset, from.size()), from.data(), from.size());
  }
  void copy_to(std::span<T> to, std::size_t offset = 0) const {
    copy(to.data(), data_ + checked(offset, to.size()), to.size());
  }

  /// The copy follows both buffers' earlier work, and precedes their later work and their frees.
  template <memory_kind Other>
  void copy_from(const buffer_base<T, Other>& from, std::size_t offset = 0) {
    copy_with(from.stream_, data_ + checked(offset, from.size()), from.data(), from.size());
  }
  template <memory_kind Other>
  void copy_to(buffer_base<T, Other>& to, std::size_t offset = 0) const {
    copy_with(to.stream_, to.data(), data_ + checked(offset, to.size()), to.size());
  }

  /// Moves to a stream, and makes it wait for what the old one has queued. The host does not wait.
  void set_stream(lasting_stream next) {
    const kept_stream kept(next, resource_);
    if (kept != stream_ && data_ != nullptr) {
      queue([&] {
        require_orderable(stream_, kept);
        queue_wait(stream_, kept);
      });
    }
    stream_ = kept;
  }

  /// The present block's free will also wait for the work that `other` has queued so far.
  void record_use(stream_ref other) const { resource_.record_use(other, data_, block_bytes()); }

  /// A capture or graph keeps the present block, even if the buffer dies or moves to another.
  void attach(stream_ref capturing) const { resource_.attach(capturing, data_, block_bytes()); }
  void attach(graph& owner) const { resource_.attach(owner, data_, block_bytes()); }
  void attach(CUgraph owner) const { resource_.attach(owner, data_, block_bytes()); }

  /// Leaves the buffer empty. The caller frees the block, which has `capacity()` elements.
  [[nodiscard]] T* release() noexcept {
    size_ = capacity_ = 0;
    return std::exchange(data_, nullptr);
  }

 protected:
  buffer_base() noexcept : resource_(no_resource<Kind>()) {}

  template <class R>
  buffer_base(stream_ref stream, R&& source)
      : resource_(std::forward<R>(source)), stream_(stream, resource_) {}

  /// Leaves `other` empty, with its stream and resource.
  buffer_base(buffer_base&& other) noexcept : resource_(other.resource_), stream_(other.stream_) {
    take_block(other);
  }

  /// Call once the present block has been freed.
  void take_over(buffer_base& other) noexcept {
    resource_ = other.resource_;
    stream_ = other.stream_;
    take_block(other);
  }

  ~buffer_base() = default;

  void copy(T* to, const T* from, std::size_t count) const {
    if (count != 0) queue([&] { queue_copy(stream(), to, from, count * sizeof(T)); });
  }

  any_resource<Kind> resource_;
  kept_stream stream_;
  T* data_ = nullptr;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;

 private:
  template <class, memory_kind>
  friend class buffer_base;

  std::size_t block_bytes() const noexcept { return capacity_ * sizeof(T); }

  void take_block(buffer_base& other) noexcept {
    size_ = other.size_;
    capacity_ = other.capacity_;
    data_ = other.release();
  }

  std::size_t checked(std::size_t offset, std::size_t count) const {
    if (offset <= size_ && count <= size_ - offset) return offset;
    throw std::out_of_range("holdfast: " + std::to_string(count) + " elements at offset " +
                            std::to_string(offset) + " do not fit a buffer of " +
                            std::to_string(size_));
  }

  void copy_with(const kept_stream& other, T* to, const T* from, std::size_t count) const {
    if (other == stream_ || count == 0) return copy(to, from, count);
    queue([&] {
      require_orderable(other, stream_);
      require_orderable(stream_, other);
      queue_wait(other, stream_);
      queue_copy(stream(), to, from, count * sizeof(T));
      queue_wait(stream_, other);
    });
  }

  // A thread with no context gets the resource's, as it does from the resource itself.
  template <class Work>
  void queue(const Work& work) const {
    if (driver::current_context() != nullptr) {
      const relaxed_capture_scope relaxed;
      return stream_.with(work);
    }
    const driver::device home(resource_.device());
    const auto active = home.activate();
    stream_.with(work);
  }
};

}  // namespace detail
}  // namespace holdfast::inline HOLDFAST_RELEASE
