// Standard containers in pinned or managed memory.
#pragma once

#include <cstddef>
#include <memory>
#include <memory_resource>
#include <optional>
#include <type_traits>

#include <holdfast/container/array_bytes.hpp>
#include <holdfast/container/kept_stream.hpp>
#include <holdfast/interop/quarantine.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

struct pmr_options {
  /// With more than this held back, the next allocation waits for the device and frees it all.
  std::size_t held_bytes = std::size_t{64} << 20;
};

/// A container frees with no stream, perhaps while a copy or a kernel still uses its memory. Both
/// forms keep such memory from being reused early. Thread-safe.
class pmr_resource final : public std::pmr::memory_resource {
 public:
  /// Safe for work on any stream of the resource's device: freed blocks are held back until a wait
  /// for the whole device. That wait spares captures. It comes in `release`, in the destructor, and
  /// in an allocation that finds too much held back or no memory left.
  template <host_accessible_resource R>
  explicit pmr_resource(const R& source, const pmr_options& options = {}) : source_(source) {
    held_.emplace(source_, options.held_bytes);
  }

  /// Safe for work that is ordered before the free on `stream`, and adds no wait. What is allocated
  /// or freed while the stream captures stays with the graph. The stream must outlive the blocks.
  template <host_accessible_resource R>
  pmr_resource(detail::lasting_stream stream, const R& source)
      : source_(source), stream_(std::in_place, stream, source_) {}

  /// Returns the blocks that are held back. If there are any, it waits for the device.
  void release() {
    if (held_) held_->release();
  }

 private:
  // The standard wants a distinct pointer even for no bytes.
  static std::size_t at_least_one(std::size_t bytes) noexcept { return bytes == 0 ? 1 : bytes; }

  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    return stream_ ? stream_->allocate(source_, at_least_one(bytes), alignment)
                   : held_->allocate(at_least_one(bytes), alignment);
  }

  void do_deallocate(void* block, std::size_t bytes, std::size_t alignment) noexcept override {
    if (stream_) return stream_->deallocate(source_, block, at_least_one(bytes), alignment);
    if (source_.alive()) held_->deallocate(block, at_least_one(bytes), alignment);
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  const any_device_resource source_;
  const std::optional<detail::kept_stream> stream_;
  std::optional<detail::quarantine> held_;  // exactly if there is no stream
};

/// A standard allocator. Its copies share one `pmr_resource`, and keep it alive.
template <class T>
class host_allocator {
 public:
  using value_type = T;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;

  template <host_accessible_resource R>
  explicit host_allocator(const R& source, const pmr_options& options = {})
      : shared_(std::make_shared<pmr_resource>(source, options)) {}

  template <host_accessible_resource R>
  host_allocator(detail::lasting_stream stream, const R& source)
      : shared_(std::make_shared<pmr_resource>(stream, source)) {}

  // A move copies: a container may go on using an allocator that it has moved from.
  host_allocator(const host_allocator&) = default;
  host_allocator& operator=(const host_allocator&) = default;

  template <class U>
  host_allocator(const host_allocator<U>& other) noexcept : shared_(other.shared_) {}

  [[nodiscard]] T* allocate(std::size_t count) const {
    return static_cast<T*>(shared_->allocate(detail::array_bytes<T>(count), alignof(T)));
  }

  void deallocate(T* block, std::size_t count) const noexcept {
    shared_->deallocate(block, count * sizeof(T), alignof(T));
  }

  pmr_resource& resource() const noexcept { return *shared_; }

  template <class U>
  bool operator==(const host_allocator<U>& other) const noexcept {
    return shared_ == other.shared_;
  }

 private:
  template <class>
  friend class host_allocator;

  std::shared_ptr<pmr_resource> shared_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE
