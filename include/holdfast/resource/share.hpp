// What happens to a resource when its last handle goes.
#pragma once

#include <memory>
#include <utility>

#include <holdfast/resource/neighbours.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

struct closer {
  orphans::list owner;  // of the state alone, ready to join the orphans without allocating

  template <class State>
  void operator()(State* state) noexcept {
    if (driver::forked()) {
      new (&owner) orphans::list;  // forgets it: its locks may be held for good
      return;
    }
    if (state->close()) orphans::all().adopt(owner);
    owner.clear();
    orphans::all().wind_down(device_wait::allowed);
  }
};

/// The handles share a count of their own, so that the state can outlive them.
template <class State>
std::shared_ptr<State> share(std::shared_ptr<State> made) {
  State* const state = made.get();
  closer last;
  last.owner.push_back(std::move(made));
  std::shared_ptr<State> shared(state, std::move(last));
  neighbours::all().add(*state);
  return shared;
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
