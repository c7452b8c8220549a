// Finds the free ranges on either side of an address. It stands in for boundary tags, which GPU
// memory cannot hold, and it leaves live blocks without any record.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <holdfast/placement/range.hpp>

namespace holdfast::placement {

using node_id = std::uint32_t;
inline constexpr node_id no_node = 0;

struct seam {
  static constexpr address occupied_bit = 1;
  static constexpr address wall_bit = 2;

  address key = 0;          // the address, with the two flags in its low bits
  node_id left = no_node;   // the free range that ends here
  node_id right = no_node;  // the free range that begins here

  address at() const noexcept { return round_down(key, unit); }
  /// No block may span a wall.
  bool is_wall() const noexcept { return (key & wall_bit) != 0; }
};

/// Open addressing with linear probing. Only `reserve` allocates.
class seam_table {
 public:
  seam_table() { rehash(64); }

  std::size_t size() const noexcept { return size_; }

  void reserve(std::size_t extra) {
    const std::size_t wanted = 4 * (size_ + extra);
    if (wanted > mask_) [[unlikely]] {
      rehash(std::bit_ceil(wanted + 1));
    }
  }

  /// An empty seam if there is none.
  const seam& find(address at) const noexcept { return slots_[slot_of(at)]; }

  /// Finds or adds. The reference lasts until the next `tidy` or `reserve`.
  seam& open(address at) noexcept {
    seam& found = slots_[slot_of(at)];
    size_ += found.key == 0 ? 1 : 0;
    found.key |= at | seam::occupied_bit;
    return found;
  }

  /// Removes the seam if nothing meets there any more.
  void tidy(seam& entry) noexcept {
    if (entry.left != no_node || entry.right != no_node || entry.is_wall()) return;
    auto hole = static_cast<std::size_t>(&entry - slots_.data());
    for (std::size_t next = (hole + 1) & mask_; slots_[next].key != 0; next = (next + 1) & mask_) {
      const std::size_t strayed = (next - home_of(slots_[next].at())) & mask_;
      if (strayed >= ((next - hole) & mask_)) {
        slots_[hole] = slots_[next];
        hole = next;
      }
    }
    slots_[hole] = {};
    --size_;
  }

 private:
  std::size_t home_of(address at) const noexcept {
    // Sizes in arithmetic progression would cluster under one multiplication.
    const address mixed = at * 0x9e3779b97f4a7c15;
    return ((mixed ^ (mixed >> 32)) * 0x9e3779b97f4a7c15) >> shift_;
  }

  std::size_t slot_of(address at) const noexcept {
    std::size_t slot = home_of(at);
    while (slots_[slot].key != 0 && slots_[slot].at() != at) slot = (slot + 1) & mask_;
    return slot;
  }

  [[gnu::noinline]] void rehash(std::size_t capacity) {
    std::vector<seam> other(capacity);
    other.swap(slots_);
    mask_ = capacity - 1;
    shift_ = std::countl_zero(mask_);
    for (const seam& entry : other) {
      if (entry.key != 0) slots_[slot_of(entry.at())] = entry;
    }
  }

  std::vector<seam> slots_;
  std::size_t mask_ = 0;
  std::size_t size_ = 0;
  int shift_ = 0;
};

}  // namespace holdfast::placement
