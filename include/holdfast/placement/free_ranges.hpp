// The free ranges of an address space: best fit and merging in constant time. No CUDA, no locks.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <holdfast/placement/size_index.hpp>

namespace holdfast::placement {

/// Who may use a free range. Neighbours merge only if they have the same owner.
using owner = std::uint16_t;
inline constexpr owner everyone = 0;

/// The owners whose ranges a request may use, in order of preference. `everyone` ends the list.
struct rights {
  std::array<owner, 3> owners{};

  bool cover(owner who) const noexcept {
    return who == everyone || who == owners[0] || who == owners[1];
  }
};

/// Small blocks are kept apart, so that they do not split the holes that large ones need.
enum class zone : std::uint8_t { small, large };
inline constexpr std::size_t largest_small_block = 64 << 10;

constexpr zone zone_of(std::size_t size) noexcept {
  return size <= largest_small_block ? zone::small : zone::large;
}

struct request {
  std::size_t size = 0;
  std::size_t alignment = unit;
  placement::zone zone = zone_of(size);
};

/// An operation that throws `std::bad_alloc` has changed nothing.
class free_ranges {
 public:
  free_ranges() : nodes_(1) { add_owner(everyone); }

  void add_owner(owner who) {
    if (shelves_.size() <= who) shelves_.resize(who + std::size_t{1});
    if (!shelves_[who]) shelves_[who] = std::make_unique<shelf>();
  }

  /// After this, `operations` calls that give, take or add a wall cannot throw.
  void reserve(std::size_t operations) {
    seams_.reserve(2 * operations);
    if (spare_count_ < operations) [[unlikely]] {
      add_spare_nodes(operations);
    }
  }

  std::size_t bytes(owner who) const noexcept { return shelves_[who]->bytes; }

  void give(range freed, zone where, owner who = everyone) {
    reserve(1);
    merge(freed, where, who);
  }

  /// Gives blocks of any size. Those that follow each other in memory cost one merge together.
  void give(std::span<const range> blocks, owner who) {
    reserve(blocks.size());
    for (std::size_t i = 0; i < blocks.size();) {
      const zone where = zone_of(blocks[i].size);
      range run = blocks[i];
      for (++i; i < blocks.size(); ++i) {
        if (blocks[i].begin == run.end() && !is_wall(run.end())) {
          run.size += blocks[i].size;
        } else if (blocks[i].end() == run.begin && !is_wall(run.begin)) {
          run = {blocks[i].begin, blocks[i].size + run.size};
        } else {
          break;
        }
      }
      merge(run, where, who);
    }
  }

  /// The best fit within a single range, or `nowhere`.
  address take(const request& wanted, const rights& usable = {}) {
    for (const owner who : usable.owners) {
      if (const node_id found = best_fit(shelves_[who]->index(wanted.zone), wanted)) {
        const address begin = round_up(nodes_[found].span.begin, wanted.alignment);
        reserve(1);
        carve(found, {begin, wanted.size});
        return begin;
      }
      if (who == everyone) break;
    }
    return nowhere;
  }

  /// A fit that may span neighbours of different owners. Starts from each owner's `effort` largest
  /// ranges.
  address take_across(const request& wanted, const rights& usable, std::size_t effort) {
    for (const owner who : usable.owners) {
      range found{};
      std::size_t tries = effort;
      visit(shelves_[who]->index(wanted.zone), [&](node_id id) {
        found = run_at(nodes_[id].span.begin, usable);
        return fit(found, wanted.size, wanted.alignment) == nowhere && --tries > 0;
      });
      if (const address begin = take_from(found, wanted); begin != nowhere) return begin;
      if (who == everyone) break;
    }
    return nowhere;
  }

  /// Takes from the start of a run that `run_at` or its kin just returned, or gives `nowhere`.
  address take_from(range run, const request& wanted) {
    const address begin = fit(run, wanted.size, wanted.alignment);
    if (begin != nowhere) cut(run, {begin, wanted.size});
    return begin;
  }

  /// Removes `part` from a run of free ranges.
  void cut(range run, range part) {
    reserve(1);
    for (address at = run.begin; at < part.end();) {
      const node_id id = seams_.find(at).right;
      const range span = nodes_[id].span;
      at = span.end();
      if (at <= part.begin) continue;
      const address begin = span.begin > part.begin ? span.begin : part.begin;
      carve(id, {begin, (at < part.end() ? at : part.end()) - begin});
    }
  }

  /// How many usable free bytes end at `at`, up to the nearest wall.
  std::size_t free_before(address at, const rights& usable) const noexcept {
    return reach(at, &seam::left, usable);
  }

  /// How many usable free bytes begin at `at`, up to the nearest wall.
  std::size_t free_after(address at, const rights& usable) const noexcept {
    return reach(at, &seam::right, usable);
  }

  /// The usable free ranges around the one that begins at `at`.
  range run_at(address at, const rights& usable) const noexcept {
    const std::size_t before = is_wall(at) ? 0 : free_before(at, usable);
    return {at - before, before + free_after(at, usable)};
  }

  /// Hands all of an owner's ranges to everyone.
  void disown(owner who) noexcept {
    for (const zone where : {zone::small, zone::large}) {
      const size_index& index = shelves_[who]->index(where);
      for (unsigned band = 0; (band = index.first_from(band)) != size_index::no_band;) {
        const range span = nodes_[index.head(band)].span;
        destroy(index.head(band));
        merge(span, where, everyone);
      }
    }
  }

  std::vector<range> list(owner who) const {
    std::vector<range> found;
    for (const size_index& index : shelves_[who]->zones) {
      visit(index, [&](node_id id) {
        found.push_back(nodes_[id].span);
        return true;
      });
    }
    return found;
  }

  /// No free range may span `at` yet.
  void add_wall(address at) {
    reserve(1);
    seams_.open(at).key |= seam::wall_bit;
    ++walls_;
  }

  void remove_wall(address at) noexcept {
    if (!is_wall(at)) return;
    seam& wall = seams_.open(at);
    wall.key &= ~seam::wall_bit;
    seams_.tidy(wall);
    --walls_;
  }

  bool is_wall(address at) const noexcept { return walls_ != 0 && seams_.find(at).is_wall(); }

  /// Whether the lists, seams and counts agree, and all that should have merged has.
  bool validate() const {
    std::size_t ranges = 0;
    std::size_t seams = walls_;
    bool valid = true;
    for (std::size_t who = 0; who < shelves_.size(); ++who) {
      if (!shelves_[who]) continue;
      std::size_t total = 0;
      for (const size_index& index : shelves_[who]->zones) {
        visit(index, [&](node_id id) {
          const node& n = nodes_[id];
          const seam& first = seams_.find(n.span.begin);
          const seam& last = seams_.find(n.span.end());
          valid = valid && n.who == who && n.span.size != 0 && first.right == id &&
                  last.left == id && neighbour(last, &seam::right, n.who) == no_node &&
                  n.band == size_index::band_of(n.span.size) &&
                  (n.previous != no_node ? nodes_[n.previous].next : index.head(n.band)) == id;
          seams +=
              (first.is_wall() ? 0U : 1U) + (last.is_wall() || last.right != no_node ? 0U : 1U);
          total += n.span.size;
          ++ranges;
          return true;
        });
      }
      valid = valid && total == shelves_[who]->bytes;
    }
    return valid && seams == seams_.size() && ranges + spare_count_ + 1 == nodes_.size();
  }

 private:
  struct node {
    range span;
    node_id previous = no_node;
    node_id next = no_node;
    unsigned band = 0;
    owner who = everyone;
    zone where = zone::small;
  };

  struct shelf {
    std::size_t bytes = 0;
    std::array<size_index, 2> zones;

    size_index& index(zone where) noexcept { return zones[static_cast<std::size_t>(where)]; }
  };

  // Looking at a few ranges of a band, not just one, brings good fit close to best fit.
  static constexpr int candidates_per_band = 4;

  node_id best_fit(const size_index& index, const request& wanted) const noexcept {
    unsigned band = index.first_from(size_index::band_of(wanted.size));
    while (band != size_index::no_band) {
      node_id best = no_node;
      node_id id = index.head(band);
      for (int seen = 0; id != no_node && seen < candidates_per_band; ++seen) {
        const range span = nodes_[id].span;
        if (fit(span, wanted.size, wanted.alignment) != nowhere &&
            (best == no_node || span.size < nodes_[best].span.size)) {
          best = id;
        }
        id = nodes_[id].next;
      }
      if (best != no_node) return best;
      band = index.first_from(band + 1);
    }
    return no_node;
  }

  /// From the largest band down, while `visitor` returns true.
  template <class Visitor>
  void visit(const size_index& index, const Visitor& visitor) const {
    for (unsigned band = size_index::no_band;
         (band = index.last_below(band)) != size_index::no_band;) {
      for (node_id id = index.head(band); id != no_node; id = nodes_[id].next) {
        if (!visitor(id)) return;
      }
    }
  }

  node_id neighbour(const seam& at, node_id seam::* side, owner who) const noexcept {
    return !at.is_wall() && nodes_[at.*side].who == who ? at.*side : no_node;
  }

  std::size_t reach(address at, node_id seam::* side, const rights& usable) const noexcept {
    std::size_t total = 0;
    for (node_id id = seams_.find(at).*side; id != no_node && usable.cover(nodes_[id].who);) {
      const range span = nodes_[id].span;
      const seam& far = seams_.find(side == &seam::left ? span.begin : span.end());
      total += span.size;
      id = far.is_wall() ? no_node : far.*side;
    }
    return total;
  }

  void merge(range freed, zone where, owner who) noexcept {
    const node_id left = neighbour(seams_.find(freed.begin), &seam::left, who);
    const node_id right = neighbour(seams_.find(freed.end()), &seam::right, who);
    if (left == no_node && right == no_node) return create(freed, where, who);

    // A block may have been borrowed from the other zone; its neighbour knows the true one.
    const node_id kept = left != no_node ? left : right;
    const address begin = left != no_node ? nodes_[left].span.begin : freed.begin;
    const address end = right != no_node ? nodes_[right].span.end() : freed.end();
    if (left != no_node && right != no_node) destroy(right);
    resize(kept, {begin, end - begin});
  }

  void carve(node_id id, range part) noexcept {
    const node whole = nodes_[id];
    const range before{whole.span.begin, part.begin - whole.span.begin};
    const range after{part.end(), whole.span.end() - part.end()};
    if (before.size == 0) return after.size == 0 ? destroy(id) : resize(id, after);
    resize(id, before);
    if (after.size != 0) create(after, whole.where, whole.who);
  }

  void create(range span, zone where, owner who) noexcept {
    const node_id id = spare_;
    spare_ = nodes_[id].next;
    --spare_count_;
    nodes_[id] = {.span = span, .who = who, .where = where};
    seams_.open(span.begin).right = id;
    seams_.open(span.end()).left = id;
    link(id);
  }

  void destroy(node_id id) noexcept {
    unlink(id);
    clear(nodes_[id].span.begin, &seam::right);
    clear(nodes_[id].span.end(), &seam::left);
    retire(id);
  }

  void resize(node_id id, range span) noexcept {
    const range old = nodes_[id].span;
    unlink(id);
    if (span.begin != old.begin) {
      clear(old.begin, &seam::right);
      seams_.open(span.begin).right = id;
    }
    if (span.end() != old.end()) {
      clear(old.end(), &seam::left);
      seams_.open(span.end()).left = id;
    }
    nodes_[id].span = span;
    link(id);
  }

  void clear(address at, node_id seam::* side) noexcept {
    seam& entry = seams_.open(at);
    entry.*side = no_node;
    seams_.tidy(entry);
  }

  void link(node_id id) noexcept {
    node& n = nodes_[id];
    size_index& index = shelves_[n.who]->index(n.where);
    shelves_[n.who]->bytes += n.span.size;
    n.band = size_index::band_of(n.span.size);
    n.previous = no_node;
    n.next = index.head(n.band);
    nodes_[n.next].previous = id;
    index.set_head(n.band, id);
  }

  void unlink(node_id id) noexcept {
    const node& n = nodes_[id];
    shelves_[n.who]->bytes -= n.span.size;
    nodes_[n.next].previous = n.previous;
    if (n.previous != no_node) {
      nodes_[n.previous].next = n.next;
    } else {
      shelves_[n.who]->index(n.where).set_head(n.band, n.next);
    }
  }

  void retire(node_id id) noexcept {
    nodes_[id].next = spare_;
    spare_ = id;
    ++spare_count_;
  }

  [[gnu::noinline]] void add_spare_nodes(std::size_t count) {
    const std::size_t old = nodes_.size();
    nodes_.resize(old + old / 2 + count);
    for (std::size_t id = nodes_.size(); id-- > old;) retire(static_cast<node_id>(id));
  }

  std::vector<node> nodes_;  // node 0 is `no_node`: it absorbs the writes past a list's end
  node_id spare_ = no_node;
  std::size_t spare_count_ = 0;
  std::size_t walls_ = 0;
  seam_table seams_;
  std::vector<std::unique_ptr<shelf>> shelves_;
};

}  // namespace holdfast::placement
