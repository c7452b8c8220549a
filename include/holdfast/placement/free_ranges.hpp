// A set of free ranges: best fit and merging in constant time. No CUDA, no locks.
//
// GPU memory cannot hold boundary tags, so ranges are hashed by both of their ends instead.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <holdfast/placement/size_index.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::placement {

/// An operation that throws `std::bad_alloc` has changed nothing. `joins(at)` says whether a block
/// may span the address; it is asked only where two ranges meet.
class free_ranges {
 public:
  free_ranges() : nodes_(1) { grow(8); }

  std::size_t bytes() const noexcept { return bytes_; }
  std::size_t count() const noexcept { return nodes_.size() - 1 - spare_count_; }

  /// After this, that many calls that give, take or cut cannot throw.
  void reserve(std::size_t operations) {
    if (spare_count_ < operations) [[unlikely]] {
      grow(operations);
    }
  }

  template <class Joins>
  void give(range freed, zone where, const Joins& joins) {
    reserve(1);
    node_id left = find(last, freed.begin);
    node_id right = find(first, freed.end());
    if (left != no_node && !joins(freed.begin)) left = no_node;
    if (right != no_node && !joins(freed.end())) right = no_node;
    // A block may have been borrowed from another zone. Its neighbour knows the true one.
    if (left != no_node) {
      const address end = right != no_node ? nodes_[right].at[last] : freed.end();
      if (right != no_node) destroy(right);
      move(left, last, end);
    } else if (right != no_node) {
      move(right, first, freed.begin);
    } else {
      create(freed, where);
    }
  }

  /// Blocks that follow each other in the list and in memory cost one merge together.
  template <class Joins>
  void give(std::span<const range> blocks, const Joins& joins) {
    reserve(blocks.size());
    for (std::size_t i = 0; i < blocks.size();) {
      const zone where = zone_of(blocks[i].size);
      range run = blocks[i];
      for (++i; i < blocks.size(); ++i) {
        if (blocks[i].begin == run.end() && joins(run.end())) {
          run.size += blocks[i].size;
        } else if (blocks[i].end() == run.begin && joins(run.begin)) {
          run = {blocks[i].begin, blocks[i].size + run.size};
        } else {
          break;
        }
      }
      give(run, where, joins);
    }
  }

  template <class Joins>
  void give_all_to(free_ranges& other, const Joins& joins) {
    other.reserve(count());
    remove_all([&](range each, zone where) { other.give(each, where, joins); });
  }

  void clear() noexcept {
    remove_all([](range, zone) {});
  }

  /// The best fit, or `nowhere`.
  address take(const request& wanted) {
    const node_id found = best_fit(wanted);
    if (found == no_node) return nowhere;
    const address begin = round_up(nodes_[found].at[first], wanted.alignment);
    carve(found, {begin, wanted.size});
    return begin;
  }

  /// The range that `take` would use. Empty if there is none.
  range best_range_for(const request& wanted) const noexcept {
    return nodes_[best_fit(wanted)].span();
  }

  /// Likewise, but it also finds a fit that is not the head of its band.
  range any_range_for(const request& wanted) const noexcept {
    range found{};
    visit(wanted.zone, [&](range each) {
      if (fit(each, wanted.size, wanted.alignment) != nowhere) found = each;
      return found.size == 0 && size_index::band_of(each.size) >= size_index::band_of(wanted.size);
    });
    return found;
  }

  /// Removes `part` from the range that begins at `begin`.
  void cut(address begin, range part) { carve(find(first, begin), part); }

  /// Removes the range that begins there, and returns its zone.
  zone remove(address begin) noexcept {
    const node_id id = find(first, begin);
    const zone where = nodes_[id].where;
    destroy(id);
    return where;
  }

  /// Removes `part` from the range that contains it, if one does. It searches every range.
  bool take_exactly(range part) {
    for (node_id id = 1; id < nodes_.size(); ++id) {
      if (part.begin < nodes_[id].at[first] || part.end() > nodes_[id].at[last]) continue;
      carve(id, part);
      return true;
    }
    return false;
  }

  /// The size of the range that begins or ends there, or 0.
  std::size_t beginning_at(address at) const noexcept { return nodes_[find(first, at)].size(); }
  std::size_t ending_at(address at) const noexcept { return nodes_[find(last, at)].size(); }

  /// From the largest band down, while `visitor` returns true.
  template <class Visitor>
  void visit(zone where, const Visitor& visitor) const {
    const size_index& index = index_of(where);
    for (unsigned band = no_band; (band = index.last_below(band)) != no_band;) {
      for (node_id id = index.head(band); id != no_node; id = nodes_[id].next) {
        if (!visitor(nodes_[id].span())) return;
      }
    }
  }

  /// It may stop at ranges below `least` bytes.
  std::vector<range> list(std::size_t least = 0) const {
    std::vector<range> found;
    if (least == 0) found.reserve(count());
    for (const zone where : zones) {
      visit(where, [&](range each) {
        found.push_back(each);
        return each.size >= least - least / 16;  // a band is not in order
      });
    }
    return found;
  }

  /// Whether the lists, hash chains and counts agree, and all that should have merged has.
  template <class Joins>
  bool validate(const Joins& joins) const {
    const std::vector<range> all = list();
    std::size_t total = 0;
    for (const range each : all) {
      const node_id id = find(first, each.begin);
      const node& n = nodes_[id];
      const node_id before =
          n.previous != no_node ? nodes_[n.previous].next : index_of(n.where).head(n.band);
      if (id == no_node || id != before || id != find(last, each.end()) || each.size == 0 ||
          n.band != size_index::band_of(each.size) ||
          (beginning_at(each.end()) != 0 && joins(each.end()))) {
        return false;
      }
      total += each.size;
    }
    return total == bytes_ && all.size() == count();
  }

 private:
  enum side : unsigned { first, last };
  static constexpr unsigned no_band = size_index::no_band;

  struct node {
    std::array<address, 2> at{};     // by side
    std::array<node_id, 2> chain{};  // by side: the next in the same hash bucket
    node_id previous = no_node;      // in the same band
    node_id next = no_node;
    unsigned band = 0;
    zone where = zone::small;

    std::size_t size() const noexcept { return at[last] - at[first]; }
    range span() const noexcept { return {at[first], size()}; }
  };

  /// `?:` without a branch, for conditions that no predictor can learn.
  template <class Word>
  static Word pick(bool condition, Word if_so, Word if_not) noexcept {
    return if_not ^ ((if_so ^ if_not) & -Word{condition});
  }

  const size_index& index_of(zone where) const noexcept {
    return zones_[static_cast<std::size_t>(where)];
  }
  size_index& index_of(zone where) noexcept { return zones_[static_cast<std::size_t>(where)]; }

  // Only the head of a band is tried, which costs at most a band's width, 3%, against best fit.
  node_id best_fit(const request& wanted) const noexcept {
    const size_index& index = index_of(wanted.zone);
    for (unsigned band = size_index::band_of(wanted.size);
         (band = index.first_from(band)) != no_band; ++band) {
      const node_id id = index.head(band);
      if (fit(nodes_[id].span(), wanted.size, wanted.alignment) != nowhere) return id;
    }
    return no_node;
  }

  void carve(node_id id, range part) {
    const range whole = nodes_[id].span();
    if (part.begin == whole.begin) [[likely]] {
      return part.size == whole.size ? destroy(id) : move(id, first, part.end());
    }
    reserve(1);
    move(id, last, part.begin);
    if (part.end() != whole.end()) create({part.end(), whole.end() - part.end()}, nodes_[id].where);
  }

  template <class Sink>
  void remove_all(const Sink& sink) {
    for (const zone where : zones) {
      for (unsigned band = 0; (band = index_of(where).first_from(band)) != no_band;) {
        const node_id id = index_of(where).head(band);
        sink(nodes_[id].span(), where);
        destroy(id);
      }
    }
  }

  void create(range span, zone where) noexcept {
    const node_id id = spare_;
    spare_ = nodes_[id].next;
    --spare_count_;
    nodes_[id].at = {span.begin, span.end()};
    nodes_[id].where = where;
    hash(id, first);
    hash(id, last);
    link(id);
  }

  void destroy(node_id id) noexcept {
    unlink(id);
    unhash(id, first);
    unhash(id, last);
    retire(id);
  }

  void move(node_id id, side which, address to) noexcept {
    unlink(id);
    unhash(id, which);
    nodes_[id].at[which] = to;
    hash(id, which);
    link(id);
  }

  std::size_t bucket(side which, address at) const noexcept {
    return 2 * placement::hash(at, hash_bits_) + which;
  }

  node_id find(side which, address at) const noexcept {
    node_id id = buckets_[bucket(which, at)];
    while (pick(id != no_node, nodes_[id].at[which] ^ at, address{0}) != 0)
      id = nodes_[id].chain[which];
    return id;
  }

  void hash(node_id id, side which) noexcept {
    node_id& head = buckets_[bucket(which, nodes_[id].at[which])];
    nodes_[id].chain[which] = head;
    head = id;
  }

  void unhash(node_id id, side which) noexcept {
    node_id* link = &buckets_[bucket(which, nodes_[id].at[which])];
    while (*link != id) link = &nodes_[*link].chain[which];
    *link = nodes_[id].chain[which];
  }

  void link(node_id id) noexcept {
    node& n = nodes_[id];
    bytes_ += n.size();
    n.band = size_index::band_of(n.size());
    n.previous = no_node;
    n.next = index_of(n.where).push(n.band, id);
    nodes_[n.next].previous = id;
  }

  void unlink(node_id id) noexcept {
    const node& n = nodes_[id];
    size_index& index = index_of(n.where);
    bytes_ -= n.size();
    nodes_[n.next].previous = n.previous;
    nodes_[n.previous].next = n.next;
    index.set_head(n.band, pick(n.previous == no_node, n.next, index.head(n.band)));
  }

  void retire(node_id id) noexcept {
    nodes_[id].at = {};
    nodes_[id].next = spare_;
    spare_ = id;
    ++spare_count_;
  }

  // Buckets outnumber nodes, so that a chain is nearly always empty or one long.
  [[gnu::noinline]] void grow(std::size_t extra) {
    const std::size_t old = nodes_.size();
    const std::size_t size = std::bit_ceil(old + extra);
    std::vector<node_id> buckets(2 * 8 * size);
    nodes_.resize(size);
    buckets_.swap(buckets);
    hash_bits_ = std::countr_zero(8 * size);
    for (auto id = static_cast<node_id>(size); --id != no_node;) {
      if (id >= old) {
        retire(id);
      } else if (nodes_[id].size() != 0) {
        hash(id, first);
        hash(id, last);
      }
    }
  }

  std::vector<node> nodes_;  // node 0 is `no_node`: it absorbs the writes past a list's ends
  std::vector<node_id> buckets_;
  int hash_bits_ = 0;
  node_id spare_ = no_node;
  std::size_t spare_count_ = 0;
  std::size_t bytes_ = 0;
  std::array<size_index, zones.size()> zones_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::placement
