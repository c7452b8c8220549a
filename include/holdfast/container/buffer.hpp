#pragma once

#include <cstddef>
#include <utility>

#include <holdfast/container/array_bytes.hpp>
#include <holdfast/container/buffer_base.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

/// An owned, uninitialised array. Its allocation, its free and every operation are queued on its
/// stream, which must outlive it. It keeps its resource alive.
///
/// `buffer<T>` takes a resource of any kind and gives the CPU no access; `pinned_buffer<T>` and
/// `managed_buffer<T>` do.
template <buffer_element T, memory_kind Kind = memory_kind::device>
class buffer : public detail::buffer_base<T, Kind> {
  using base = detail::buffer_base<T, Kind>;
  using base::capacity_, base::data_, base::resource_, base::size_, base::stream_;

 public:
  /// Has no resource, and so stays empty until another buffer is assigned to it.
  buffer() noexcept = default;

  template <detail::erasable<Kind> R>
  buffer(detail::lasting_stream stream, R&& source, std::size_t count = 0)
      : base(stream, std::forward<R>(source)) {
    data_ = allocate(count);
    size_ = capacity_ = count;
  }

  buffer(buffer&&) noexcept = default;
  buffer& operator=(buffer&& other) noexcept {
    if (this == &other) return *this;
    deallocate(data_, capacity_);
    this->take_over(other);
    return *this;
  }
  ~buffer() { deallocate(data_, capacity_); }

  /// Keeps the elements that fit; new ones are uninitialised. If it throws, nothing has changed.
  void resize(std::size_t count) {
    reserve(count);
    size_ = count;
  }

  void reserve(std::size_t count) {
    if (count > capacity_) reallocate(count);
  }

  void shrink_to_fit() {
    if (size_ != capacity_) reallocate(size_);
  }

 private:
  T* allocate(std::size_t count) const {
    if (count == 0) return nullptr;
    return static_cast<T*>(
        stream_.allocate(resource_, detail::array_bytes<T>(count), detail::array_alignment<T>));
  }

  void deallocate(T* block, std::size_t count) const noexcept {
    if (block == nullptr) return;
    stream_.deallocate(resource_, block, count * sizeof(T), detail::array_alignment<T>);
  }

  void reallocate(std::size_t count) {
    T* const fresh = allocate(count);
    detail::scope_guard give_back([&] { deallocate(fresh, count); });
    this->copy(fresh, data_, size_);
    give_back.dismiss();
    deallocate(std::exchange(data_, fresh), std::exchange(capacity_, count));
  }
};

template <class T>
using pinned_buffer = buffer<T, memory_kind::pinned>;
template <class T>
using managed_buffer = buffer<T, memory_kind::managed>;

}  // namespace holdfast::inline HOLDFAST_RELEASE
