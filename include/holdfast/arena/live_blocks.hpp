// Enters an arena's blocks in the block table, and takes them out again.
#pragma once

#include <cstddef>

#include <holdfast/arena/size_class.hpp>
#include <holdfast/placement/block_table.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Thread-safe. Of two frees of one block, even at the same moment, only one is accepted.
class live_blocks {
 public:
  /// A block that a tool watches gets a margin, so that an overrun does not land in its neighbour.
  live_blocks(block_table& table, bool with_margin) noexcept
      : table_(table), margin_(with_margin ? placement::unit : 0) {}

  std::size_t size_of(std::size_t bytes, bool wide) const noexcept {
    return size_class::round(bytes + margin_, wide);
  }
  std::size_t size_of(block_record record) const noexcept {
    return size_of(record.bytes(), record.is(block_record::wide));
  }

  /// As requested, or 0 if no live block begins there.
  std::size_t bytes_at(const void* block) const noexcept {
    const block_record found = table_.record_at(reinterpret_cast<address>(block));
    return found.is(block_record::live) ? found.bytes() : 0;
  }

  /// For a block that no graph holds. False if `open` must make room in the table first.
  [[gnu::always_inline]] bool try_open(range block, std::size_t bytes, bool wide) const noexcept {
    block_table::slot* const slot = table_.slot_for(block);
    if (slot != nullptr) slot->store(record_for(block, bytes, wide));
    return slot != nullptr;
  }

  void open(range block, std::size_t bytes, bool wide, bool is_stitched) const {
    block_record fresh = record_for(block, bytes, wide);
    if (is_stitched) fresh = fresh.with(block_record::stitched);
    table_.make_slot(block).update([&](block_record before) {
      return before.is(block_record::listed) ? fresh.with(block_record::listed) : fresh;
    });
  }

  /// The first half of a free. It fetches the slot while the caller asks the driver about the
  /// stream.
  [[gnu::always_inline]] block_table::slot* find(address begin) const noexcept {
    block_table::slot* const slot = table_.find(begin);
    __builtin_prefetch(slot, 1);
    return slot;
  }

  /// Ends a block's life, and returns its record. If no live block begins there, it changes nothing
  /// and gives an empty record.
  [[gnu::always_inline]] static block_record close(block_table::slot* slot,
                                                   address begin) noexcept {
    if (slot == nullptr) return {};
    const block_record found = slot->update([&](block_record now) {
      return is_closable(now, begin) ? now.without(block_record::live) : now;
    });
    return is_closable(found, begin) ? found : block_record();
  }

 private:
  static block_record record_for(range block, std::size_t bytes, bool wide) noexcept {
    return {block.begin, bytes, block_record::live | (wide ? block_record::wide : 0UL)};
  }

  // Another large block may have taken the slot since it was found.
  static bool is_closable(block_record record, address begin) noexcept {
    return record.is(block_record::live) && !record.is(block_record::bound) &&
           record.position() == block_record::position_of(begin);
  }

  block_table& table_;
  const std::size_t margin_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
