#include "arena_memory.hpp"

#include <algorithm>
#include <iterator>
#include <new>
#include <optional>
#include <stdexcept>

#include <holdfast/adaptor/trace_file.hpp>

#include "page_sharing.hpp"

namespace holdfast::framework {

using c_api::legacy_if_null;

arena_memory::arena_memory(holdfast_resource& resource)
    : resource_(resource), arena_(resource.arena()), is_traced_(resource.traces_bound_blocks()) {
  arena_.bound().on_delay_ended([current = listener_](const detail::bound_block& freed) {
    if (listener* const one = *current) one->completed(block_of(freed));
  });
}

void* arena_memory::reuse(holdfast_stream stream, std::size_t bytes, pool_id pool) {
  void* const begin = arena_.bound().reuse(legacy_if_null(stream), bytes, pool);
  if (is_traced_ && begin != nullptr) [[unlikely]] {
    trace_allocation("alloc", begin, bytes, legacy_if_null(stream));
  }
  return begin;
}

free_result arena_memory::free(void* begin, block& freed) noexcept {
  if (notes_frees_.load(std::memory_order_relaxed)) [[unlikely]] {
    note_free(begin);
  }
  detail::bound_block found;
  const detail::bound_free result = arena_.bound().deallocate(begin, found);
  freed = block_of(found);
  if (result == detail::bound_free::unknown) return free_result::unknown;
  return result == detail::bound_free::complete ? free_result::complete : free_result::delayed;
}

void* arena_memory::allocate(holdfast_stream stream, std::size_t bytes, pool_id pool) {
  const stream_ref named = legacy_if_null(stream);
  try {
    void* const begin = arena_.allocate_bound(named, bytes, pool);
    if (is_traced_) trace_allocation("alloc", begin, bytes, named);
    return begin;
  } catch (const std::bad_alloc&) {
    if (is_traced_) trace_allocation("fail", nullptr, bytes, named);
    throw;
  }
}

block arena_memory::find(const void* begin) const noexcept {
  return block_of(arena_.bound().find(begin));
}

void arena_memory::record_stream(void* begin, holdfast_stream stream, int device) {
  // A default stream means that of the current context, which may be another device's, or none.
  if (driver::current_context() != nullptr && current_device() == device) {
    return bound().record_stream(legacy_if_null(stream), begin);
  }
  const driver::device owner(device);
  const auto active = owner.activate();
  bound().record_stream(legacy_if_null(stream), begin);
}

void arena_memory::end_stream(holdfast_stream stream) {
  bound().end_stream(legacy_if_null(stream));
}

void arena_memory::close_pool(pool_id pool) {
  if (!driver::forked()) bound().close_pool(pool);  // a child may well destroy its parent's graphs
}

void arena_memory::end_captures() { bound().end_captures(); }

block arena_memory::segment_around(const block& live) {
  const detail::range whole =
      arena_.memory().extents_around({reinterpret_cast<detail::address>(live.begin), live.bytes});
  return {reinterpret_cast<void*>(whole.begin), whole.size};
}

std::size_t arena_memory::pool_bytes(pool_id pool) { return bound().pool_bytes(pool); }

std::vector<block> arena_memory::live_blocks(pool_id pool) {
  std::vector<block> found;
  for (const detail::bound_block& each : bound().list_live()) {
    if (each.pool == pool) found.push_back(block_of(each));
  }
  return found;
}

bool arena_memory::restore(const block& earlier) {
  const stream_ref named = legacy_if_null(earlier.stream);
  const bool restored = bound().restore(
      {reinterpret_cast<detail::address>(earlier.begin), earlier.bytes, named.get(), earlier.pool});
  if (restored && is_traced_) {
    resource_.trace({"alloc", named.get(), 0, earlier.begin, earlier.bytes, placement::wide_unit});
  }
  return restored;
}

// Frameworks empty their caches all the time, which must not cost the arena a retained host copy.
void arena_memory::trim() {
  if (resource_.is_pool()) return resource_.trim(0);
  arena_.resource_state::trim(0);
  resource_.trace({"trim"});
}

std::size_t arena_memory::limit() const { return arena_.limit(); }
void arena_memory::set_limit(std::size_t bytes) { arena_.set_limit(bytes); }
holdfast_statistics arena_memory::stats() { return c_api::to_c(resource_.stats()); }
void arena_memory::reset_peaks() { resource_.reset_peaks(); }
std::size_t arena_memory::shortages() const { return arena_.bound().shortages(); }
void arena_memory::grant_access(int peer) { resource_.grant_access(peer); }

std::size_t arena_memory::largest_block() {
  std::size_t largest = std::min(arena_.memory().room(), arena_.device().free_memory());
  bound().for_each_lane([&](const detail::bound_lane& each) {
    if (each.is_held) return;
    for (const detail::range part : each.list_free()) largest = std::max(largest, part.size);
  });
  return std::max(largest, arena_.largest_free_block());
}

void arena_memory::listen(listener& one) {
  *listener_ = &one;
  listen_to_pages(arena_, one);
}

void listen_to_pages(detail::arena_state& arena, listener& one) {
  arena.memory().listen([&one](detail::range extent, placement::zone where, bool is_new) {
    (one.*(is_new ? &listener::reserved : &listener::released))(
        reinterpret_cast<void*>(extent.begin), extent.size, where != placement::zone::large);
  });
}

shared_block arena_memory::share(const void* begin) {
  const block found = find(begin);
  if (found.begin == nullptr) throw std::invalid_argument("holdfast: no tensor begins there");
  if (!c_api::is_device_arena(resource_)) {
    throw std::invalid_argument(
        "holdfast: only a device arena's memory can be sent to another process");
  }
  const auto active = arena_.device().activate();
  {
    const std::lock_guard lock(shared_mutex_);
    shared_.insert(begin);
    resource_.sent_blocks = shared_.size();
    notes_frees_ = true;
  }
  const auto at = reinterpret_cast<detail::address>(begin);
  const detail::range whole = arena_.memory().extents_around({at, found.bytes});
  const auto offset = static_cast<std::ptrdiff_t>(at - whole.begin);
  if (arena_.memory().maps_pages()) return {share_pages(resource_.device(), whole), offset};
  CUipcMemHandle handle{};
  driver::api().ipc_handle(&handle, whole.begin);
  return {{std::begin(handle.reserved), std::end(handle.reserved)}, offset};
}

bool arena_memory::is_shared(const void* begin) {
  const std::lock_guard lock(shared_mutex_);
  return shared_.contains(begin);
}

bool arena_memory::is_abandoned() {
  return !resource_.immortal && resource_.owners == 1 && resource_.stats().used_bytes == 0;
}

void arena_memory::trace_allocation(const char* op, const void* begin, std::size_t bytes,
                                    stream_ref stream) {
  driver::capture now;
  const bool captures = driver::is_capturing(driver::api(), stream.get(), now);
  resource_.trace({op, stream.get(), captures ? now.id : 0, begin, bytes, placement::wide_unit});
}

void arena_memory::note_free(const void* begin) noexcept {
  const detail::bound_block found = arena_.bound().find(begin);
  if (found.begin == 0) return;
  // See Note [Order of rows]. The stream may be gone, so the row names no capture.
  if (is_traced_)
    resource_.trace({"free", found.stream, 0, begin, found.bytes, placement::wide_unit});
  const std::lock_guard lock(shared_mutex_);
  if (shared_.erase(begin) == 0) return;
  resource_.sent_blocks = shared_.size();
  notes_frees_ = is_traced_ || !shared_.empty();
}

detail::bound_blocks& arena_memory::bound() const {
  driver::refuse_if_forked();
  return arena_.bound();
}

}  // namespace holdfast::framework
