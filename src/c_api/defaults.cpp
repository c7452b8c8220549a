#include "defaults.hpp"

#include <atomic>
#include <optional>
#include <stdexcept>

#include <holdfast/default_resource.hpp>

#include "status.hpp"

namespace holdfast::c_api {
namespace {

constinit std::atomic<bool> plain_peer_copies{false};

// Without peer access, only the driver's peer copy can reach mapped pages.
arena_backing usual_backing(int device) {
  for (int peer = 0; plain_peer_copies && peer < device_count(); ++peer) {
    int possible = 1;
    if (peer != driver::existing_device(device)) {
      driver::api().device_can_access_peer(&possible, peer, device);
    }
    if (possible == 0) return arena_backing::classic;
  }
  return arena_backing::automatic;
}

template <memory_kind Kind>
holdfast_resource& handle_of(detail::default_slot<Kind>& slot,
                             typename detail::default_slot<Kind>::entry& entry) {
  if (holdfast_resource* found = entry.for_c) return *found;
  const auto alone = slot.lock();
  if (entry.for_c == nullptr) {
    auto made = adopt(any_device_resource(entry.resource));
    made->immortal = true;
    entry.for_c = made.release();
  }
  return *entry.for_c;
}

}  // namespace

holdfast_resource& default_of(int device) {
  if (device == HOLDFAST_CURRENT_DEVICE) device = current_device();
  return handle_of(detail::default_slot_of(device), detail::default_entry(device, usual_backing));
}

void replace_default(holdfast_resource& next) try {
  if (next.kind() == memory_kind::pinned) {
    throw std::invalid_argument("holdfast: a device's default must be device or managed memory");
  }
  detail::scope_guard undo([&next, was = next.immortal.exchange(true)] { next.immortal = was; });
  detail::default_slot_of(next.device()).replace(next.shared(), &next);
  undo.dismiss();
} catch (const error& refusal) {
  if (refusal.code() != CUDA_ERROR_ILLEGAL_STATE) throw;
  throw in_use(refusal.what());
}

holdfast_resource& fix_default(int device) {
  default_of(device);  // one that cannot be made or used must stay replaceable
  detail::default_slot_of(device).fix();
  return default_of(device);
}

void expect_plain_peer_copies() noexcept { plain_peer_copies = true; }

holdfast_resource& default_pinned(int device) {
  const auto chosen = device == HOLDFAST_CURRENT_DEVICE ? std::nullopt : std::optional(device);
  return handle_of(detail::pinned_default, detail::default_pinned_entry(chosen));
}

}  // namespace holdfast::c_api
