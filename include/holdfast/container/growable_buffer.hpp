#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <utility>

#include <holdfast/container/array_bytes.hpp>
#include <holdfast/container/buffer_base.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

/// A `buffer` that never moves. It reserves addresses for `max_size()` elements, and takes pages
/// from a mapped `device_arena` as it grows. With any other resource the constructor throws.
template <buffer_element T>
class growable_buffer : public detail::buffer_base<T, memory_kind::device> {
  using base = detail::buffer_base<T, memory_kind::device>;
  using base::capacity_, base::data_, base::resource_, base::size_, base::stream_;

 public:
  growable_buffer() noexcept = default;

  /// Starts empty.
  template <detail::erasable<memory_kind::device> R>
  growable_buffer(detail::lasting_stream stream, R&& source, std::size_t max_count)
      : base(stream, std::forward<R>(source)), max_size_(max_count) {
    const std::size_t bytes = detail::array_bytes<T>(max_count);
    data_ = static_cast<T*>(
        stream_.with([&] { return resource_.allocate_growable(this->stream(), bytes); }));
  }

  growable_buffer(growable_buffer&&) noexcept = default;
  growable_buffer& operator=(growable_buffer&& other) noexcept {
    if (this == &other) return *this;
    deallocate();
    this->take_over(other);
    max_size_ = other.max_size_;
    return *this;
  }
  ~growable_buffer() { deallocate(); }

  std::size_t max_size() const noexcept { return data_ != nullptr ? max_size_ : 0; }

  /// New elements are uninitialised. If it throws, nothing has changed.
  void resize(std::size_t count) {
    reserve(count);
    size_ = count;
  }

  void reserve(std::size_t count) {
    if (count > capacity_) remap(count);
  }

  /// Gives up the pages past `size()`, behind the work that may still use them.
  void shrink_to_fit() {
    if (size_ != capacity_) remap(size_);
  }

 private:
  [[gnu::noinline]] void remap(std::size_t count) {
    if (count > max_size()) {
      throw std::length_error("holdfast: " + std::to_string(count) +
                              " elements do not fit a growable buffer of at most " +
                              std::to_string(max_size()));
    }
    const std::size_t usable = stream_.with(
        [&] { return resource_.resize_growable(this->stream(), data_, count * sizeof(T)); });
    capacity_ = usable / sizeof(T);
  }

  void deallocate() const noexcept {
    if (data_ == nullptr) return;
    stream_.free_with(resource_, [&] { resource_.deallocate_growable(this->stream(), data_); });
  }

  std::size_t max_size_ = 0;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE
