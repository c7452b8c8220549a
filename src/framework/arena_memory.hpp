// A resource, as the frameworks see it.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <unordered_set>
#include <vector>

#include <holdfast/arena/make_arena.hpp>

#include "c_api/resource.hpp"
#include "memory.hpp"

namespace holdfast::framework {

class arena_memory final : public device_memory {
 public:
  explicit arena_memory(holdfast_resource& resource);

  void* reuse(holdfast_stream stream, std::size_t bytes, pool_id pool) override;
  void* allocate(holdfast_stream stream, std::size_t bytes, pool_id pool) override;
  free_result free(void* begin, block& freed) noexcept override;
  block find(const void* begin) const noexcept override;

  void record_stream(void* begin, holdfast_stream stream, int device) override;
  void end_stream(holdfast_stream stream) override;

  void close_pool(pool_id pool) override;
  void end_captures() override;
  block segment_around(const block& live) override;
  std::size_t pool_bytes(pool_id pool) override;
  std::vector<block> live_blocks(pool_id pool) override;
  bool restore(const block& earlier) override;

  void trim() override;
  std::size_t limit() const override;
  void set_limit(std::size_t bytes) override;
  holdfast_statistics stats() override;
  void reset_peaks() override;
  std::size_t shortages() const override;
  std::size_t largest_block() override;
  std::vector<piece> pieces() override;
  void listen(listener& one) override;

  void grant_access(int peer) override;
  shared_block share(const void* begin) override;
  bool is_shared(const void* begin) override;

  const holdfast_resource* resource() const noexcept override { return &resource_; }
  bool is_abandoned() override;

 private:
  void trace_allocation(const char* op, const void* begin, std::size_t bytes, stream_ref stream);
  void note_free(const void* begin) noexcept;
  /// The bound blocks, for a call that takes locks.
  detail::bound_blocks& bound() const;

  holdfast_resource& resource_;
  detail::arena_state& arena_;
  const bool is_traced_;
  std::atomic<bool> notes_frees_{is_traced_};  // also while any block is shared
  // The arena has a copy, because graphs may keep it for longer than this object.
  const std::shared_ptr<std::atomic<listener*>> listener_ =
      std::make_shared<std::atomic<listener*>>();
  std::mutex shared_mutex_;
  std::unordered_set<const void*> shared_;
};

/// Tells the listener of the arena's reserved memory.
void listen_to_pages(detail::arena_state& arena, listener& one);

inline block block_of(const detail::bound_block& bound) noexcept {
  return {reinterpret_cast<void*>(bound.begin), bound.bytes,
          bound.stream != CU_STREAM_LEGACY ? bound.stream : nullptr, bound.pool};
}

}  // namespace holdfast::framework
