// The record of each live block, found by its address with three loads and no lock.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include <holdfast/placement/block_record.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::placement {

/// Thread-safe. Addresses are cut into cells of 64 KiB. At most one large block begins in a cell,
/// so it needs one word. A cell in which a small block has begun also has a word for every unit.
/// Nothing is freed before the table is, which makes it safe to look up any address at any time.
class block_table {
 public:
  /// One word of the table.
  class slot {
   public:
    block_record load() const noexcept {
      return block_record::from_word(word_.load(std::memory_order_acquire));
    }
    void store(block_record next) noexcept { word_.store(next.word(), std::memory_order_release); }

    /// Replaces the record by `change(record)` in one step, and returns the record from before.
    template <class Change>
    block_record update(const Change& change) noexcept {
      std::uint64_t word = word_.load(std::memory_order_relaxed);
      while (!word_.compare_exchange_weak(word, change(block_record::from_word(word)).word())) {
      }
      return block_record::from_word(word);
    }

    /// A wide block has the next word too. Set it before the record, to an aligned pointer.
    void* owner() const noexcept {
      return reinterpret_cast<void*>(this[1].word_.load(std::memory_order_relaxed));
    }
    void set_owner(const void* owner) noexcept {
      this[1].word_.store(reinterpret_cast<address>(owner), std::memory_order_relaxed);
    }

   private:
    std::atomic<std::uint64_t> word_{0};
  };

  block_table() = default;
  block_table(const block_table&) = delete;
  block_table& operator=(const block_table&) = delete;

  ~block_table() {
    for (const std::atomic<chunk*>& bucket : buckets_) {
      for (chunk* next = bucket.load(); next != nullptr;) {
        const std::unique_ptr<chunk> dying(next);
        for (const cell& each : dying->cells) delete each.small.load();
        next = dying->next;
      }
    }
  }

  /// The slot that holds the record of a block at `begin` if there is one. It may be null or empty.
  [[gnu::always_inline]] slot* find(address begin) const noexcept {
    cell* const found = cell_at(begin);
    if (found == nullptr || begin % unit != 0) return nullptr;
    const block_record large = found->large[0].load();
    if (large && large.position() == block_record::position_of(begin)) return found->large.data();
    return small_slot(*found, begin);
  }

  block_record record_at(address begin) const noexcept {
    const slot* const found = find(begin);
    return found != nullptr ? found->load() : block_record();
  }

  /// The slot for a new record, or null if `make_slot` has yet to make it.
  [[gnu::always_inline]] slot* slot_for(range block) const noexcept {
    cell* const found = cell_at(block.begin);
    if (found == nullptr) return nullptr;
    return block.size > largest_small_block ? found->large.data() : small_slot(*found, block.begin);
  }

  [[gnu::noinline]] slot& make_slot(range block) {
    if (cell_at(block.begin) == nullptr) add_chunk(block.begin / chunk_bytes);
    if (slot_for(block) == nullptr) {
      auto made = std::make_unique<small_slots>();
      small_slots* none = nullptr;
      if (cell_at(block.begin)->small.compare_exchange_strong(none, made.get())) {
        [[maybe_unused]] const small_slots* owned_by_the_cell = made.release();
      }
    }
    return *slot_for(block);
  }

  /// Calls `visitor(begin, record, slot)` for each live block, in no order. It reads every cell.
  template <class Visitor>
  void for_each_live(const Visitor& visitor) const {
    const auto visit = [&](address cell_begin, const slot& each) {
      const block_record record = each.load();
      if (record.is(block_record::live)) visitor(cell_begin + record.position(), record, each);
    };
    for (const std::atomic<chunk*>& bucket : buckets_) {
      for (const chunk* at = bucket.load(); at != nullptr; at = at->next) {
        address begin = at->number * chunk_bytes;
        for (const cell& each : at->cells) {
          visit(begin, each.large[0]);
          if (const small_slots* const small = each.small.load()) {
            for (const slot& one : *small) visit(begin, one);
          }
          begin += cell_bytes;
        }
      }
    }
  }

 private:
  static constexpr std::size_t cell_bytes = largest_small_block;
  static constexpr std::size_t chunk_bytes = 128 << 20;

  using small_slots = std::array<slot, cell_bytes / unit>;

  struct cell {
    std::array<slot, 2> large;
    std::atomic<small_slots*> small{nullptr};
  };

  struct chunk {
    address number = 0;
    chunk* next = nullptr;  // in the same bucket
    std::array<cell, chunk_bytes / cell_bytes> cells;
  };

  [[gnu::always_inline]] cell* cell_at(address at) const noexcept {
    const address number = at / chunk_bytes;
    chunk* found = buckets_[number % buckets_.size()].load(std::memory_order_acquire);
    while (found != nullptr && found->number != number) found = found->next;
    return found != nullptr ? &found->cells[at % chunk_bytes / cell_bytes] : nullptr;
  }

  static slot* small_slot(const cell& within, address begin) noexcept {
    small_slots* const small = within.small.load(std::memory_order_acquire);
    return small != nullptr ? &(*small)[begin % cell_bytes / unit] : nullptr;
  }

  void add_chunk(address number) {
    auto made = std::make_unique<chunk>();
    made->number = number;
    std::atomic<chunk*>& bucket = buckets_[number % buckets_.size()];
    made->next = bucket.load();
    do {
      if (cell_at(number * chunk_bytes) != nullptr) return;  // another thread was quicker
    } while (!bucket.compare_exchange_weak(made->next, made.get()));
    [[maybe_unused]] const chunk* owned_by_the_bucket = made.release();
  }

  std::array<std::atomic<chunk*>, 1024> buckets_{};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::placement

namespace holdfast::inline HOLDFAST_RELEASE::detail {
using placement::block_record;
using placement::block_table;
}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
