#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Lets a container keep the last node that it erased. A capture moves each temporary in and out
/// of three containers.
template <class T>
class spare_node_allocator {
 public:
  using value_type = T;

  spare_node_allocator() = default;
  spare_node_allocator(const spare_node_allocator&) noexcept {}
  template <class Other>
  spare_node_allocator(const spare_node_allocator<Other>&) noexcept {}
  spare_node_allocator& operator=(const spare_node_allocator&) = delete;
  ~spare_node_allocator() {
    if (spare_ != nullptr) std::allocator<T>().deallocate(spare_, 1);
  }

  T* allocate(std::size_t count) {
    if (count == 1 && spare_ != nullptr) return std::exchange(spare_, nullptr);
    return std::allocator<T>().allocate(count);
  }

  void deallocate(T* block, std::size_t count) noexcept {
    if (count == 1 && spare_ == nullptr) {
      spare_ = block;
    } else {
      std::allocator<T>().deallocate(block, count);
    }
  }

  bool operator==(const spare_node_allocator&) const noexcept { return true; }

 private:
  T* spare_ = nullptr;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
