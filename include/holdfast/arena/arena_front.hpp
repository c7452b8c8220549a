// An arena's hot path, and the slow steps that it leaves to `arena_state`. See Note [Compiled].
#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include <holdfast/arena/lane_table.hpp>
#include <holdfast/arena/live_blocks.hpp>
#include <holdfast/arena/snapshot.hpp>
#include <holdfast/core/options.hpp>
#include <holdfast/pending/stream_hints.hpp>
#include <holdfast/resource/resource_core.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class arena_front : public virtual resource_core {
 public:
  void* allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) {
    driver::stream_id id;
    if (!is_plain(bytes, alignment)) return allocate_generally(stream, bytes, alignment);
    if (!is_eager(driver_, stream, id)) return allocate_captured(stream, bytes, alignment);
    if (awaited_.contains(stream)) return allocate_generally(stream, bytes, alignment);
    const bool wide = alignment == placement::wide_unit;
    const std::size_t step = wide ? placement::wide_unit : placement::unit;
    range block{nowhere, size_class::round(bytes, wide)};
    if (const locked_lane own = lane_table_.find(id)) [[likely]] {
      block.begin = own->cache.take(block.size, step);
      if (block.begin == nowhere) block.begin = refill(*own, stream, block.size, step);
      if (block.begin != nowhere) {
        own->unreported.allocated(block.size);
        if (live_.try_open(block, bytes, wide)) return reinterpret_cast<void*>(block.begin);
      }
    }
    return block.begin != nowhere ? hand_out(stream, block, bytes, alignment)
                                  : allocate_generally(stream, bytes, alignment);
  }

  /// `bytes` may be `unknown_size`.
  void deallocate(stream_ref stream, void* pointer, std::size_t bytes) noexcept {
    const auto begin = reinterpret_cast<address>(pointer);
    block_table::slot* const slot = live_.find(begin);
    driver::stream_id id;
    const bool is_usual = slot != nullptr && is_eager(driver_, stream, id);
    const block_record record = end_block(slot, begin, bytes);
    if (!record) return;
    const range block{begin, live_.size_of(record)};
    if (is_usual && !record.is_special() && plain_sizes() != 0 && !awaited_.contains(stream))
        [[likely]] {
      if (const locked_lane own = lane_table_.find(id)) [[likely]] {
        if (own->cache.put(block)) return own->unreported.freed(block.size);
        if (try_overflow(*own, stream, block)) return;
      }
    }
    free_slowly(stream, block, record);
  }

  // The rest of `basic_arena`, which describes these.
  virtual void* allocate_bound(stream_ref stream, std::size_t bytes) = 0;
  virtual void deallocate_bound(void* block) noexcept = 0;
  virtual void* allocate_growable(stream_ref stream, std::size_t max_bytes) = 0;
  virtual std::size_t resize_growable(stream_ref stream, void* block, std::size_t bytes) = 0;
  virtual void deallocate_growable(stream_ref stream, void* block) noexcept = 0;
  virtual void pause(contents what) = 0;
  virtual void resume(host_copy copy) = 0;
  virtual bool paused() const noexcept = 0;
  virtual void set_limit(std::size_t bytes) = 0;
  virtual void flush(stream_ref stream) = 0;
  virtual std::vector<snapshot_entry> snapshot() = 0;
  virtual void validate() = 0;

 protected:
  arena_front(block_table& table, const stream_hints& awaited, bool reuses_frees, bool with_margin)
      : awaited_(awaited), live_(table, with_margin), lane_table_(reuses_frees) {}
  ~arena_front() = default;

  std::size_t plain_sizes() const noexcept { return plain_sizes_.load(std::memory_order_relaxed); }

  bool is_plain(std::size_t bytes, std::size_t alignment) const noexcept {
    return bytes - 1 < plain_sizes() && alignment - 1 < placement::wide_unit &&
           (alignment & (alignment - 1)) == 0;
  }

  /// Misuse is reported. A wrong size still frees the block; anything else gives an empty record.
  [[gnu::always_inline]] block_record end_block(block_table::slot* slot, address begin,
                                                std::size_t bytes) const noexcept {
    const block_record record = live_blocks::close(slot, begin);
    if (!record || (bytes != record.bytes() && bytes != unknown_size)) [[unlikely]] {
      report_misuse(begin, bytes, record);
    }
    return record;
  }

  /// With the stream's lane locked. These give `nowhere` or false to leave it to the general path.
  virtual address refill(lane& own, stream_ref stream, std::size_t size, std::size_t step) = 0;
  virtual bool try_overflow(lane& own, stream_ref stream, range block) noexcept = 0;

  virtual void* allocate_generally(maybe_stream stream, std::size_t bytes,
                                   std::size_t alignment) = 0;
  virtual void* allocate_captured(stream_ref stream, std::size_t bytes, std::size_t alignment) = 0;
  /// Enters the block in the table, which may have to grow.
  virtual void* hand_out(maybe_stream stream, range block, std::size_t bytes,
                         std::size_t alignment) = 0;
  virtual void free_slowly(stream_ref stream, range block, block_record record) noexcept = 0;
  virtual void report_misuse(address begin, std::size_t bytes,
                             block_record found) const noexcept = 0;

  const driver::table& driver_ = driver::api();
  /// The hot path serves 1 to this many bytes. It is 0 while paused, and where a tool watches
  /// blocks.
  std::atomic<std::size_t> plain_sizes_{0};
  const stream_hints& awaited_;
  const live_blocks live_;
  lane_table lane_table_;
};

HOLDFAST_SLOW arena_front* make_arena(memory_kind kind, const arena_options& options);

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
