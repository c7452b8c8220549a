// Enters an arena's blocks in the block table, and judges each free by it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdio>
#include <stdexcept>
#include <string>

#include <holdfast/arena/size_class.hpp>
#include <holdfast/core/resource.hpp>
#include <holdfast/driver/api.hpp>
#include <holdfast/pages/region_map.hpp>
#include <holdfast/placement/block_table.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Thread-safe. Of two frees of one block, even at the same moment, only one is accepted.
class live_blocks {
 public:
  /// A block that a tool watches gets a margin, so that an overrun does not land in its neighbour.
  live_blocks(block_table& table, const region_map& regions, bool with_margin) noexcept
      : table_(table), regions_(regions), margin_(with_margin ? placement::unit : 0) {}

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

  void open(range block, std::size_t bytes, bool wide) const {
    const block_record fresh = record_for(block, bytes, wide);
    table_.make_slot(block).update([&](block_record before) {
      return before.is(block_record::listed) ? fresh.with(block_record::listed) : fresh;
    });
  }

  /// Ends a block's life, and returns its record. Misuse is reported. A wrong size still frees the
  /// block; anything else changes nothing, and gives an empty record.
  [[gnu::always_inline]] block_record close(address begin, std::size_t bytes) const noexcept {
    block_record found;
    if (block_table::slot* const slot = table_.find(begin)) [[likely]] {
      found = slot->update([&](block_record now) {
        return is_closable(now, begin) ? now.without(block_record::live) : now;
      });
    }
    if (!is_closable(found, begin)) [[unlikely]] {
      report_no_block(begin);
      return {};
    }
    if (bytes != found.bytes() && bytes != unknown_size) [[unlikely]] {
      report_wrong_size(begin, bytes, found);
    }
    return found;
  }

  /// The record of a live block of that size. Throws `std::invalid_argument` if there is none.
  block_record require(address begin, std::size_t bytes) const {
    const block_record found = table_.record_at(begin);
    if (!found.is(block_record::live)) throw std::invalid_argument(explain_no_block(begin));
    if (bytes != found.bytes()) throw std::invalid_argument(explain_size(begin, bytes, found));
    return found;
  }

  [[gnu::cold, gnu::noinline]] void report_no_block(address begin) const noexcept {
    if (begin == 0) return;
    driver::guarded([&] { throw std::invalid_argument(explain_no_block(begin)); });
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

  [[gnu::cold, gnu::noinline]] static void report_wrong_size(address begin, std::size_t bytes,
                                                             block_record found) noexcept {
    driver::guarded([&] {
      throw std::invalid_argument(explain_size(begin, bytes, found) + "; all of it was freed");
    });
  }

  static std::string text_of(address at) {
    std::array<char, 24> text{};
    std::snprintf(text.data(), text.size(), "0x%zx", at);
    return text.data();
  }

  static std::string explain_size(address begin, std::size_t bytes, block_record found) {
    return "holdfast: wrong size: " + std::to_string(bytes) + " was given for the block of " +
           std::to_string(found.bytes()) + " bytes at " + text_of(begin);
  }

  std::string explain_no_block(address at) const {
    if (!regions_.contains({at, 1})) {
      return "holdfast: foreign pointer: " + text_of(at) + " is not in this arena's memory";
    }
    std::string found =
        "holdfast: double free or use after free: no live block is at " + text_of(at);
    table_.for_each_live([&](address begin, block_record record, const block_table::slot&) {
      if (at == begin) {
        found = "holdfast: wrong kind of free: the block at " + text_of(at) + " needs " +
                (record.is(block_record::bound) ? "deallocate_bound" : "deallocate");
      } else if (at - begin < size_of(record)) {
        found = "holdfast: interior pointer: " + text_of(at) + " is " + std::to_string(at - begin) +
                " bytes into the block at " + text_of(begin);
      }
    });
    return found;
  }

  block_table& table_;
  const region_map& regions_;
  const std::size_t margin_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
