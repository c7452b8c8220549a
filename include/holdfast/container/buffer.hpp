#pragma once

#include <concepts>
#include <cstddef>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include <holdfast/container/any_resource.hpp>
#include <holdfast/container/array_bytes.hpp>
#include <holdfast/container/kept_stream.hpp>
#include <holdfast/container/stream_work.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

/// An owned, uninitialised array. Its allocation, its free and every operation are queued on its
/// stream, which must outlive it. It keeps its resource alive.
///
/// `buffer<T>` takes a resource of any kind and gives the CPU no access; `pinned_buffer<T>` and
/// `managed_buffer<T>` do.
template <class T, memory_kind Kind = memory_kind::device>
  requires std::is_trivially_copyable_v<T> && std::same_as<T, std::remove_cv_t<T>>
class buffer {
  static constexpr bool on_host = Kind != memory_kind::device;

 public:
  using value_type = T;
  static constexpr memory_kind kind = Kind;

  template <resource_for<Kind> R>
  buffer(stream_ref stream, const R& source, std::size_t count = 0)
      : resource_(source),
        stream_(stream, resource_),
        data_(allocate(count)),
        size_(count),
        capacity_(count) {}

  /// Leaves `other` empty, with its stream and resource.
  buffer(buffer&& other) noexcept : resource_(other.resource_), stream_(other.stream_) {
    take_block(other);
  }

  buffer& operator=(buffer&& other) noexcept {
    if (this == &other) return *this;
    deallocate(data_, capacity_);
    resource_ = other.resource_;
    stream_ = other.stream_;
    take_block(other);
    return *this;
  }

  ~buffer() { deallocate(data_, capacity_); }

  /// For kernels and copies.
  T* data() noexcept { return data_; }
  const T* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }
  std::size_t size_bytes() const noexcept { return size_ * sizeof(T); }
  std::size_t capacity() const noexcept { return capacity_; }
  bool empty() const noexcept { return size_ == 0; }
  stream_ref stream() const noexcept { return stream_.get(); }
  const any_resource<Kind>& resource() const noexcept { return resource_; }

  // The CPU's access, which waits for nothing. With it, the buffer converts to a std::span.
  // clang-format off
  T& operator[](std::size_t index) noexcept requires on_host { return data_[index]; }
  const T& operator[](std::size_t index) const noexcept requires on_host { return data_[index]; }
  T* begin() noexcept requires on_host { return data_; }
  const T* begin() const noexcept requires on_host { return data_; }
  T* end() noexcept requires on_host { return data_ + size_; }
  const T* end() const noexcept requires on_host { return data_ + size_; }
  // clang-format on

  /// Keeps the elements that fit; new ones are uninitialised. If it throws, nothing has changed.
  void resize(std::size_t count) {
    if (count > capacity_) reallocate(count);
    size_ = count;
  }

  void shrink_to_fit() {
    if (size_ != capacity_) reallocate(size_);
  }

  void fill(const T& value) {
    if (empty()) return;
    queue([&] { detail::queue_fill(stream(), data_, size_, std::as_bytes(std::span(&value, 1))); });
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
  void copy_from(const buffer<T, Other>& from, std::size_t offset = 0) {
    copy_with(from.stream_, data_ + checked(offset, from.size()), from.data(), from.size());
  }
  template <memory_kind Other>
  void copy_to(buffer<T, Other>& to, std::size_t offset = 0) const {
    copy_with(to.stream_, to.data(), data_ + checked(offset, to.size()), to.size());
  }

  /// Moves to a stream, and makes it wait for what the old one has queued. The host does not wait.
  void set_stream(stream_ref next) {
    const detail::kept_stream kept(next, resource_);
    if (kept != stream_ && data_ != nullptr) {
      queue([&] {
        detail::require_orderable(stream_, kept);
        detail::queue_wait(stream_, kept);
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

 private:
  template <class U, memory_kind Other>
    requires std::is_trivially_copyable_v<U> && std::same_as<U, std::remove_cv_t<U>>
  friend class buffer;

  std::size_t block_bytes() const noexcept { return capacity_ * sizeof(T); }

  T* allocate(std::size_t count) const {
    if (count == 0) return nullptr;
    return static_cast<T*>(
        stream_.allocate(resource_, detail::array_bytes<T>(count), detail::array_alignment<T>));
  }

  void deallocate(T* block, std::size_t count) const noexcept {
    if (block == nullptr) return;
    stream_.deallocate(resource_, block, count * sizeof(T), detail::array_alignment<T>);
  }

  void take_block(buffer& other) noexcept {
    data_ = std::exchange(other.data_, nullptr);
    size_ = std::exchange(other.size_, 0);
    capacity_ = std::exchange(other.capacity_, 0);
  }

  void reallocate(std::size_t count) {
    T* const fresh = allocate(count);
    detail::scope_guard give_back([&] { deallocate(fresh, count); });
    copy(fresh, data_, size_);
    give_back.dismiss();
    deallocate(std::exchange(data_, fresh), std::exchange(capacity_, count));
  }

  std::size_t checked(std::size_t offset, std::size_t count) const {
    if (offset <= size_ && count <= size_ - offset) return offset;
    throw std::out_of_range("holdfast: " + std::to_string(count) + " elements at offset " +
                            std::to_string(offset) + " do not fit a buffer of " +
                            std::to_string(size_));
  }

  void copy(T* to, const T* from, std::size_t count) const {
    if (count != 0) queue([&] { detail::queue_copy(stream(), to, from, count * sizeof(T)); });
  }

  void copy_with(const detail::kept_stream& other, T* to, const T* from, std::size_t count) const {
    if (other == stream_ || count == 0) return copy(to, from, count);
    queue([&] {
      detail::require_orderable(other, stream_);
      detail::require_orderable(stream_, other);
      detail::queue_wait(other, stream_);
      detail::queue_copy(stream(), to, from, count * sizeof(T));
      detail::queue_wait(stream_, other);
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

  any_resource<Kind> resource_;
  detail::kept_stream stream_;
  T* data_ = nullptr;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

template <class T>
using pinned_buffer = buffer<T, memory_kind::pinned>;
template <class T>
using managed_buffer = buffer<T, memory_kind::managed>;

}  // namespace holdfast::inline HOLDFAST_RELEASE
