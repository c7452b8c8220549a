#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include <holdfast/core/event.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// The work that must finish before a block is free for everyone.
struct prior_work {
  std::vector<fence> fences{};
  /// Contexts with work on which no event could be recorded. See Note [Device-wide wait].
  std::vector<driver::context> unfenced{};
  /// A long-lived list is pruned at this length, which then doubles what is left.
  std::size_t prune_at = 4;

  bool empty() const noexcept { return fences.empty() && unfenced.empty(); }

  void add(const prior_work& more) {
    fences.insert(fences.end(), more.fences.begin(), more.fences.end());
    for (const driver::context& context : more.unfenced) {
      if (std::find(unfenced.begin(), unfenced.end(), context) == unfenced.end()) {
        unfenced.push_back(context);
      }
    }
  }

  /// `finished` is in the order of `fences`.
  void forget(const std::vector<fence>& finished) noexcept {
    auto next = finished.begin();
    std::erase_if(fences, [&](const fence& each) {
      const bool done = next != finished.end() && *next == each;
      if (done) ++next;
      return done;
    });
    prune_at = 2 * fences.size() + 4;
  }
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
