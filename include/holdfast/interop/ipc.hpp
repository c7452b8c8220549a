// Sharing a device or pinned pool, and its blocks, with other processes on this machine.
#pragma once

#include <fcntl.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

#include <holdfast/interop/file_descriptor.hpp>
#include <holdfast/interop/import_table.hpp>
#include <holdfast/pool/pool.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

/// Names a block to another process. Plain bytes, which may travel by any means.
struct exported_block {
  CUmemPoolPtrExportData allocation;
  std::uint64_t origin;  // the allocation's address in the exporting process
  std::uint64_t offset;  // an over-aligned or captured block is only part of a driver allocation
  std::uint64_t bytes;
  std::uint64_t kind;
};

/// The pool must have been made with `shareable`.
template <memory_kind Kind>
  requires(Kind != memory_kind::managed)
file_descriptor export_pool(const basic_pool<Kind>& pool) {
  const driver::device device(pool.device());
  const auto active = device.activate();
  int number = -1;
  if (!driver::api().pool_export.unless(CUDA_ERROR_INVALID_VALUE, &number, pool.get(),
                                        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0)) {
    throw std::invalid_argument("holdfast: only a pool that was made `shareable` can be exported");
  }
  ::fcntl(number, F_SETFD, FD_CLOEXEC);
  return file_descriptor(number);
}

/// Export the pool first. The block must stay allocated until every importer has closed it.
template <memory_kind Kind>
  requires(Kind != memory_kind::managed)
exported_block export_block(const basic_pool<Kind>& pool, const void* block, std::size_t bytes) {
  const driver::device device(pool.device());
  const auto active = device.activate();
  const auto address = reinterpret_cast<CUdeviceptr>(block);
  const driver::table& cuda = driver::api();
  CUmemoryPool owner = nullptr;
  CUdeviceptr begin = 0;  // the driver exports only the start of an allocation
  std::size_t size = 0;
  cuda.pointer_attribute.unless(CUDA_ERROR_INVALID_VALUE, &owner,
                                CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, address);
  if (owner == pool.get()) cuda.allocation_range(&begin, &size, address);
  if (owner != pool.get() || bytes > begin + size - address) {
    throw std::invalid_argument("holdfast: the pointer and the size of " + std::to_string(bytes) +
                                " bytes do not name a block of this pool");
  }
  CUmemPoolPtrExportData allocation{};
  if (!cuda.pool_export_block.unless(CUDA_ERROR_INVALID_VALUE, &allocation, begin)) {
    throw std::invalid_argument("holdfast: export the pool before its blocks");
  }
  return {allocation, begin, address - begin, bytes, static_cast<std::uint64_t>(Kind)};
}

namespace detail {

class imported_pool_state {
 public:
  imported_pool_state(int descriptor, std::optional<int> ordinal) : device_(ordinal) {
    if (::fcntl(descriptor, F_GETFD) < 0) {
      throw std::invalid_argument("holdfast: the pool's descriptor is not open");
    }
    const auto active = device_.activate();
    pool_.reset(import_table::instance().open(descriptor));
    grant_access(device_.ordinal());  // grants do not travel with the descriptor
  }

  // After a reset the blocks could not be unmapped, so the pool must stay as well.
  ~imported_pool_state() {
    if (!device_.primary().alive()) std::ignore = pool_.release();
  }

  const driver::device& device() const noexcept { return device_; }

  void grant_access(int ordinal) const {
    const auto active = device_.activate();
    const CUmemAccessDesc access = driver::access_for(driver::existing_device(ordinal), true);
    driver::api().pool_set_access(pool_.get(), &access, 1);
  }

  CUdeviceptr map(const exported_block& block) const {
    const auto active = device_.activate();
    const CUdeviceptr begin =
        import_table::instance().map({pool_.get(), block.origin}, block.allocation);
    scope_guard undo([&] { driver::guarded([&] { unmap(block.origin); }); });
    std::size_t size = 0;
    driver::api().allocation_range(nullptr, &size, begin);
    if (block.offset > size || block.bytes > size - block.offset) {
      throw std::invalid_argument("holdfast: the block reaches past the exported allocation");
    }
    undo.dismiss();
    return begin;
  }

  void unmap(std::uint64_t origin) const {
    const auto active = device_.activate();
    import_table::instance().unmap({pool_.get(), origin});
  }

 private:
  struct close_pool {
    void operator()(CUmemoryPool handle) const noexcept {
      driver::guarded([&] {
        const relaxed_capture_scope relaxed;
        import_table::instance().close(handle);
      });
    }
  };

  const driver::device device_;
  std::unique_ptr<CUmemPoolHandle_st, close_pool> pool_;
};

}  // namespace detail

template <memory_kind Kind>
  requires(Kind != memory_kind::managed)
class imported_pool;

/// Another process's block, mapped into this one. It keeps its pool alive. Once it is closed or
/// destroyed, the exporter may free the block.
template <memory_kind Kind>
class imported_block {
 public:
  imported_block() = default;
  imported_block(imported_block&& other) noexcept { swap(other); }
  imported_block& operator=(imported_block other) noexcept {
    swap(other);
    return *this;
  }

  /// Unless it was closed, waits for all of the device's work, in a way that spares captures.
  ~imported_block() {
    if (!pool_) return;
    driver::guarded([&] {
      pool_->device().primary().wait_for_all_work();
      pool_->unmap(origin_);
    });
  }

  /// Unmaps it, with a wait for only this stream. All work on the block must be ordered before it.
  void close(stream_ref stream) {
    if (!pool_) return;
    {
      const auto active = driver::scope::current_or(pool_->device().primary().get());
      driver::require_eager(stream.get(), "closing an imported block");
      driver::api().stream_synchronize(stream.get());
    }
    pool_->unmap(origin_);
    pool_.reset();
    bytes_ = {};
  }

  void* data() const noexcept { return bytes_.data(); }
  std::size_t size() const noexcept { return bytes_.size(); }

  std::span<std::byte> bytes() const noexcept
    requires(Kind == memory_kind::pinned)
  {
    return bytes_;
  }

 private:
  friend class imported_pool<Kind>;

  imported_block(std::shared_ptr<detail::imported_pool_state> pool, const exported_block& block)
      : pool_(std::move(pool)),
        origin_(block.origin),
        bytes_(reinterpret_cast<std::byte*>(pool_->map(block) + block.offset), block.bytes) {}

  void swap(imported_block& other) noexcept {
    std::swap(pool_, other.pool_);
    std::swap(origin_, other.origin_);
    std::swap(bytes_, other.bytes_);
  }

  std::shared_ptr<detail::imported_pool_state> pool_;
  std::uint64_t origin_ = 0;
  std::span<std::byte> bytes_;
};

/// A thread-safe handle to another process's pool. It cannot allocate.
template <memory_kind Kind>
  requires(Kind != memory_kind::managed)
class imported_pool {
 public:
  /// Kernels on `device` get access: by default the current device, else device 0. The descriptor
  /// stays the caller's, and may be closed at once.
  explicit imported_pool(const file_descriptor& descriptor, std::optional<int> device = {})
      : state_(std::make_shared<detail::imported_pool_state>(descriptor.get(), device)) {}

  // A move copies, so that no handle is ever empty.
  imported_pool(const imported_pool&) = default;
  imported_pool& operator=(const imported_pool&) = default;

  /// The exporter's allocation and its writes must have finished before the block is used.
  [[nodiscard]] imported_block<Kind> import_block(const exported_block& block) const {
    if (block.kind != static_cast<std::uint64_t>(Kind)) {
      throw std::invalid_argument("holdfast: the block is of another kind of memory than the pool");
    }
    return {state_, block};
  }

  int device() const noexcept { return state_->device().ordinal(); }
  void grant_access(int peer) const { state_->grant_access(peer); }

 private:
  std::shared_ptr<detail::imported_pool_state> state_;
};

using imported_device_pool = imported_pool<memory_kind::device>;
using imported_pinned_pool = imported_pool<memory_kind::pinned>;

}  // namespace holdfast::inline HOLDFAST_RELEASE
