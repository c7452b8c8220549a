#include "defaults.hpp"

#include <array>
#include <atomic>
#include <cstddef>
#include <mutex>
#include <stdexcept>
#include <string>

#include <holdfast/driver/device.hpp>

#include "status.hpp"

namespace holdfast::c_api {
namespace {

/// Keeps former defaults reachable, so that leak checkers pass them over.
struct former_default {
  holdfast_resource* resource;
  former_default* earlier;
};

struct device_slot {
  std::atomic<holdfast_resource*> current{nullptr};
  std::atomic<bool> is_fixed{false};
  former_default* history = nullptr;
  std::mutex changing;
};

// See Note [Nothing is destroyed at exit].
constinit std::array<device_slot, most_devices> slots;
constinit device_slot pinned_slot;
constinit std::atomic<bool> plain_peer_copies{false};

device_slot& slot_of(int device) {
  if (static_cast<std::size_t>(device) >= slots.size()) [[unlikely]] {
    throw error(CUDA_ERROR_INVALID_DEVICE, "there is no device " + std::to_string(device));
  }
  return slots[static_cast<std::size_t>(device)];
}

std::unique_lock<std::mutex> lock_for_change(device_slot& slot) {
  driver::refuse_if_forked();
  return std::unique_lock(slot.changing);
}

// Without peer access, only the driver's peer copy can reach mapped pages.
int usual_strategy(int device) {
  if (!plain_peer_copies) return HOLDFAST_ARENA;
  for (int peer = 0; peer < device_count(); ++peer) {
    int possible = 1;
    if (peer != driver::existing_device(device)) {
      driver::api().device_can_access_peer(&possible, peer, device);
    }
    if (possible == 0) return HOLDFAST_CLASSIC_ARENA;
  }
  return HOLDFAST_ARENA;
}

/// Needs the slot locked.
holdfast_resource& current_or_new(device_slot& slot, int memory, int device) {
  if (slot.current == nullptr) {
    auto made = memory == HOLDFAST_PINNED
                    ? make_frameworks_pinned_arena(device)
                    : make_resource({memory, usual_strategy(device), device, 0, 0});
    made->immortal = true;
    slot.current = made.release();
  }
  return *slot.current;
}

void refuse_if_in_use(const device_slot& slot, holdfast_resource& current) {
  const std::string subject = "holdfast: the default of device " + std::to_string(current.device());
  if (slot.is_fixed) {
    throw in_use(subject + " serves PyTorch or CuPy; replace it before their first allocation");
  }
  if (!current.alive()) return;  // a reset has taken its blocks
  if (const statistics now = current.stats(); now.used_bytes > now.graph_bytes) {
    throw in_use(subject + " has " + std::to_string(now.used_bytes - now.graph_bytes) +
                 " bytes in live blocks; free them before replacing it");
  }
}

}  // namespace

holdfast_resource& default_of(int device) {
  if (device == HOLDFAST_CURRENT_DEVICE) device = current_device();
  device_slot& slot = slot_of(device);
  if (holdfast_resource* found = slot.current) return *found;
  const auto lock = lock_for_change(slot);
  return current_or_new(slot, HOLDFAST_DEVICE, device);
}

void replace_default(holdfast_resource& next) {
  if (next.kind() == memory_kind::pinned) {
    throw std::invalid_argument("holdfast: a device's default must be device or managed memory");
  }
  device_slot& slot = slot_of(next.device());
  auto lock = lock_for_change(slot);
  holdfast_resource* const previous = slot.current;
  if (previous == &next) return;
  if (previous != nullptr) {
    refuse_if_in_use(slot, *previous);
    slot.history = new former_default{previous, slot.history};
  }
  next.immortal = true;
  slot.current = &next;
  lock.unlock();
  if (previous != nullptr) driver::guarded([&] { previous->trim(0); });
}

holdfast_resource& fix_default(int device) {
  device_slot& slot = slot_of(device);
  const auto lock = lock_for_change(slot);
  holdfast_resource& current = current_or_new(slot, HOLDFAST_DEVICE, device);
  slot.is_fixed = true;
  return current;
}

void expect_plain_peer_copies() noexcept { plain_peer_copies = true; }

holdfast_resource& default_pinned(int device) {
  if (holdfast_resource* found = pinned_slot.current) return *found;
  const auto lock = lock_for_change(pinned_slot);
  return current_or_new(pinned_slot, HOLDFAST_PINNED, device);
}

}  // namespace holdfast::c_api
