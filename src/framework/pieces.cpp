// The picture of an arena from which PyTorch's snapshots are made.
#include <vector>

#include <holdfast/placement/painter.hpp>

#include "arena_memory.hpp"

namespace holdfast::framework {
namespace {

struct paint {
  piece::use state = piece::use::free;
  detail::bound_block owner{};
  bool is_elsewhere = false;  // a stitched block is shown at its own address

  bool operator==(const paint&) const = default;
};

}  // namespace

std::vector<piece> arena_memory::pieces() {
  if (arena_.paused()) return {};
  placement::painter<paint> picture;
  const auto paint_block = [&](detail::range block, const paint& colour) {
    picture.paint(arena_.homes_of(block), {.is_elsewhere = true});
    picture.paint(block, colour);
  };
  for (const snapshot_entry& each : arena_.snapshot()) {
    if (each.state == range_state::unmapped) continue;
    const bool is_used =
        each.state == range_state::in_use || each.state == range_state::held_by_graph;
    picture.paint({each.address, each.bytes}, {is_used ? piece::use::live : piece::use::free});
  }
  bound().for_each_lane([&](const detail::bound_lane& each) {
    picture.paint(each.list_free(), {piece::use::free, {0, 0, each.handle, each.pool}});
    for (const detail::delayed_free& freed : each.delayed) {
      paint_block({freed.block.begin, freed.size}, {piece::use::delayed, freed.block});
    }
  });
  for (const detail::bound_block& each : bound().list_live()) {
    paint_block({each.begin, arena_.live().size_of(each.bytes, true)}, {piece::use::live, each});
  }

  std::vector<piece> all;
  picture.visit([&](detail::range part, paint found) {
    if (found.is_elsewhere) return;
    // What native code has allocated is known only by the run.
    if (found.state == piece::use::live && found.owner.begin == 0) found.owner.bytes = part.size;
    found.owner.begin = part.begin;
    all.push_back({block_of(found.owner), part.size, found.state,
                   arena_.zone_at(part.begin) != placement::zone::large});
  });
  return all;
}

}  // namespace holdfast::framework
