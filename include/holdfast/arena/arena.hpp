// Resources with holdfast's own sub-allocator: the fast ones.
#pragma once

#include <vector>

#include <holdfast/arena/arena_front.hpp>
#include <holdfast/core/stream.hpp>
#include <holdfast/resource/resource_handle.hpp>

#ifdef HOLDFAST_DEFINES_SLOW_PATHS
#include <holdfast/arena/make_arena.hpp>
#endif

namespace holdfast::inline HOLDFAST_RELEASE {

template <memory_kind Kind>
class basic_arena : public detail::resource_handle<detail::arena_front, Kind> {
 public:
  basic_arena() : basic_arena(arena_options{}) {}
  explicit basic_arena(const arena_options& options)
      : detail::resource_handle<detail::arena_front, Kind>(detail::make_arena(Kind, options)) {}

  using detail::resource_handle<detail::arena_front, Kind>::deallocate;
  using detail::resource_handle<detail::arena_front, Kind>::deallocate_sync;

  /// An arena knows each live block's size, so a free may leave it out.
  void deallocate(stream_ref stream, void* block) const noexcept {
    this->state().deallocate(stream, block, detail::unknown_size);
  }
  void deallocate_sync(void* block) const noexcept {
    this->state().deallocate_sync(block, detail::unknown_size);
  }

  /// The rule of PyTorch and CuPy: once it is freed, the block goes only to `stream` again, until
  /// the arena has waited for the whole device. It is aligned to 512 bytes.
  [[nodiscard]] void* allocate_bound(stream_ref stream, std::size_t bytes) const
    requires(Kind == memory_kind::device)
  {
    return this->state().allocate_bound(stream, bytes);
  }

  /// Touches no stream, so the block's own may be gone.
  void deallocate_bound(void* block) const noexcept
    requires(Kind == memory_kind::device)
  {
    this->state().deallocate_bound(block);
  }

  /// Reserves addresses, and no memory, for a block that can grow in place. `growable_buffer` is
  /// the usual way to use these three. They need mapped pages.
  [[nodiscard]] void* allocate_growable(stream_ref stream, std::size_t max_bytes) const
    requires(Kind == memory_kind::device)
  {
    return this->state().allocate_growable(stream, max_bytes);
  }
  /// Maps pages at once, or gives them up in stream order. Returns how many bytes can now be used.
  /// If it throws, the block is as it was.
  std::size_t resize_growable(stream_ref stream, void* block, std::size_t bytes) const
    requires(Kind == memory_kind::device)
  {
    return this->state().resize_growable(stream, block, bytes);
  }
  void deallocate_growable(stream_ref stream, void* block) const noexcept
    requires(Kind == memory_kind::device)
  {
    this->state().deallocate_growable(stream, block);
  }

  /// Waits for the device, and gives the driver every page. Until `resume`, no work may use the
  /// arena's blocks and no allocation succeeds. If it throws, no data is lost.
  void pause(contents what = contents::keep) const
    requires(Kind == memory_kind::device)
  {
    this->state().pause(what);
  }
  /// Puts pages behind the same addresses again. If it throws, the arena is still paused.
  void resume(host_copy copy = host_copy::release) const
    requires(Kind == memory_kind::device)
  {
    this->state().resume(copy);
  }
  bool paused() const noexcept { return this->state().paused(); }

  /// Bounds the reserved bytes from now on. If they are above it, it gives back what it can, and
  /// may wait for the device to do so. Live blocks stay.
  void set_limit(std::size_t bytes) const { this->state().set_limit(bytes); }

  /// Lets other streams and captures have what this stream has freed, once its work finishes.
  /// Never required; worth a call before a busy stream goes idle or is destroyed. Does not wait.
  void flush(stream_ref stream) const { this->state().flush(stream); }

  /// Every range in address order. Its sums equal `stats()` while no other thread uses the arena.
  std::vector<snapshot_entry> snapshot() const { return this->state().snapshot(); }

  /// Checks the arena's own records: each reserved byte is in exactly one state, and `stats()`
  /// agrees. Throws `std::logic_error` if not. No other thread may use the arena meanwhile.
  void validate() const { this->state().validate(); }
};

using device_arena = basic_arena<memory_kind::device>;
using pinned_arena = basic_arena<memory_kind::pinned>;
using managed_arena = basic_arena<memory_kind::managed>;

static_assert(resource<device_arena> && host_accessible_resource<pinned_arena>);

}  // namespace holdfast::inline HOLDFAST_RELEASE
