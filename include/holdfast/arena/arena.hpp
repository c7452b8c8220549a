// Resources with holdfast's own sub-allocator: the fast ones.
#pragma once

#include <memory>
#include <vector>

#include <holdfast/arena/arena_state.hpp>
#include <holdfast/resource/resource_handle.hpp>

namespace holdfast {

template <memory_kind Kind>
class basic_arena : public detail::resource_handle<detail::arena_state, Kind> {
 public:
  basic_arena() : basic_arena(arena_options{}) {}
  explicit basic_arena(const arena_options& options)
      : detail::resource_handle<detail::arena_state, Kind>(
            std::make_shared<detail::arena_state>(Kind, options)) {}

  /// Lets other streams and captures have what this stream has freed, once its work finishes.
  /// Never required; worth a call before a busy stream goes idle or is destroyed. Does not wait.
  void flush(stream_ref stream) const { this->state().flush(stream); }

  /// Every range in address order. Its sums equal `stats()` while no other thread uses the arena.
  std::vector<snapshot_entry> snapshot() const { return this->state().snapshot(); }
};

using device_arena = basic_arena<memory_kind::device>;
using pinned_arena = basic_arena<memory_kind::pinned>;
using managed_arena = basic_arena<memory_kind::managed>;

static_assert(resource<device_arena> && host_accessible_resource<pinned_arena>);

}  // namespace holdfast
