// Random steps on blocks, the same among eager streams and among the branches of a capture.
#pragma once

#include <memory>
#include <vector>

#include "model/track.hpp"

namespace holdfast::test::model {

using tracks = std::vector<std::unique_ptr<track>>;

inline bool allocate_any(program& shared, dice& random, track& on) {
  const auto source = shared.pick_subject(random);
  std::size_t bytes = shared.pick_size(random);
  if (source->maps_pages() && on.takes_work && random.one_in(6)) {
    on.allocate_growable(source, bytes + random.below(8 * mib));
    return true;
  }
  if (source->is_managed()) bytes = std::min(bytes, mib + mib / 4);
  const std::size_t usual = random.one_in(4) ? 512 : 256;
  const std::size_t alignment = random.one_in(12) ? std::size_t{1} << random.below(22) : usual;
  return on.allocate(source, bytes, alignment, random.one_in(12));
}

inline void step_on_blocks(program& shared, dice& random, tracks& among) {
  track& here = *random.pick(among);
  track& there = *random.pick(among);
  const std::size_t choice = random.below(16);
  if (here.blocks.empty() || (choice < 6 && here.blocks.size() < 12)) {
    if (!allocate_any(shared, random, here) && !here.blocks.empty()) {
      here.free(random.take(here.blocks));
    }
  } else if (block& any = random.pick(here.blocks); any.max_bytes != 0 && random.one_in(2)) {
    here.resize(any);
  } else if (choice < 12) {
    here.free(random.take(here.blocks));
  } else if (choice == 12) {
    here.use(random.pick(here.blocks));
  } else if (choice == 13) {
    block& both = random.pick(here.blocks);
    here.use(both);
    there.follow(here);
    there.use(both);
    there.declare_use(both);
  } else {
    there.follow(here);
    block moved = random.take(here.blocks);
    there.use(there.blocks.emplace_back(std::move(moved)));
  }
}

}  // namespace holdfast::test::model
