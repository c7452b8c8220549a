// An arena's calls for pausing. See Note [Pausing].
#pragma once

#include <cstddef>
#include <mutex>
#include <vector>

#include <holdfast/arena/arena_state.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

inline void arena_state::pause(contents what) {
  const auto active = device_.activate();
  require_pages("pausing");
  const std::lock_guard lock(pausing_.mutex);
  const activity busy("holdfast: pause");
  const scope_guard settle([&] { set_paused(pausing_.has_begun()); });
  std::vector<range> kept;
  if (!pausing_.has_begun()) {
    set_paused(true);
    wait_for_every_user();
    give_back_all();
    if (what == contents::keep) kept = survey_unused().used_ranges();
  }
  if (pausing_.pause(kept)) return;
  throw out_of_memory(describe_shortage({}, stats().used_bytes));
}

inline void arena_state::resume(host_copy copy) {
  const auto active = device_.activate();
  const std::lock_guard lock(pausing_.mutex);
  if (pausing_.has_begun()) {
    const activity busy("holdfast: resume");
    give_back_all();  // what was freed meanwhile needs no page
    const std::size_t bytes = mapped_->paused_bytes();
    // The user's callback would spill blocks that have no pages.
    const auto attempt = [&](effort) { return pausing_.resume() ? 0 : nowhere; };
    if (try_remedies(bytes, false, attempt) == nowhere)
      throw out_of_memory(describe_shortage({}, bytes));
    set_paused(false);
  }
  if (copy == host_copy::release) pausing_.drop_host_copy();
}

inline void arena_state::trim(std::size_t keep) {
  resource_state::trim(keep);
  const std::unique_lock lock(pausing_.mutex, std::try_to_lock);
  if (lock && (!pausing_.has_begun() || paused_bytes() + reserved_bytes() == 0))
    pausing_.drop_host_copy();
}

// Streams of other contexts, and kernels on other devices, may use live blocks too.
inline void arena_state::wait_for_every_user() {
  pending_.note_context(device_.primary());
  pending_.work_of_every_context().wait();
  for (int peer = device_count(); peer-- > 0;) {
    if (peer != device_.ordinal() && accessible_from(peer))
      driver::device(peer).primary().wait_for_all_work();
  }
}

inline void arena_state::give_back_all() {
  const std::lock_guard alone(trimming_);
  give_back(0, device_wait::allowed);
}

inline void arena_state::set_paused(bool paused) noexcept {
  is_paused_ = paused;
  plain_sizes_ = paused || watcher_ != nullptr ? 0 : capacity_;
  bound_.most_bytes = paused ? 0 : capacity_;
}

inline void arena_state::refuse_if_paused() const {
  if (is_paused_)
    throw error(CUDA_ERROR_ILLEGAL_STATE, "the arena is paused; resume it before allocating");
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
