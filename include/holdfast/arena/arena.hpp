// Resources with holdfast's own sub-allocator: the fast ones.
#pragma once

#include <memory>
#include <vector>

#include <holdfast/arena/arena_state.hpp>
#include <holdfast/resource/resource_handle.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

template <memory_kind Kind>
class basic_arena : public detail::resource_handle<detail::arena_state, Kind> {
 public:
  basic_arena() : basic_arena(arena_options{}) {}
  explicit basic_arena(const arena_options& options)
      : detail::resource_handle<detail::arena_state, Kind>(
            std::make_shared<detail::arena_state>(Kind, options)) {}

  using detail::resource_handle<detail::arena_state, Kind>::deallocate;
  using detail::resource_handle<detail::arena_state, Kind>::deallocate_sync;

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
    void* const block = this->state().bound().reuse(stream, bytes, detail::no_pool);
    return block != nullptr ? block : this->state().allocate_bound(stream, bytes, detail::no_pool);
  }

  /// Touches no stream, so the block's own may be gone.
  void deallocate_bound(void* block) const noexcept
    requires(Kind == memory_kind::device)
  {
    detail::bound_block freed;
    if (this->state().bound().deallocate(block, freed) == detail::bound_free::unknown) {
      this->state().live().report_no_block(reinterpret_cast<detail::address>(block));
    }
  }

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
