// Where the process keeps its default resources, for C++ and for libholdfast alike.
//
// Note [Nothing is destroyed at exit]
// Frees arrive from static destructors, from threads that outlive main and from an interpreter's
// shutdown, in any order with the driver's own end. So no default is ever destroyed, and no global
// here or in libholdfast has a destructor. The operating system takes the memory back.
#pragma once

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <mutex>
#include <string>

#include <holdfast/container/any_resource.hpp>

struct holdfast_resource;

namespace holdfast::inline HOLDFAST_RELEASE::detail {

template <memory_kind Kind>
class default_slot {
 public:
  struct entry {
    const any_resource<Kind> resource;
    std::atomic<holdfast_resource*> for_c;  // made when C first asks
    const entry* earlier;                   // so that leak checkers pass former defaults over
  };

  /// `make` is called if there is no default yet.
  template <class Make>
  entry& get(const Make& make) {
    if (entry* const found = current_) return *found;
    const auto alone = lock();
    if (current_ == nullptr) install(make(), nullptr);
    return *current_;
  }

  void replace(const any_resource<Kind>& next, holdfast_resource* for_c = nullptr) {
    auto alone = lock();
    const entry* const previous = current_;
    if (previous != nullptr && previous->resource == next) return;
    if (previous != nullptr) require_unused(previous->resource);
    install(next, for_c);
    alone.unlock();
    if (previous != nullptr)
      driver::guarded([&] { if_offered([&] { previous->resource.trim(); }); });
  }

  /// The present default can no longer be replaced.
  void fix() {
    const auto alone = lock();
    is_fixed_ = true;
  }

  [[nodiscard]] std::unique_lock<std::mutex> lock() {
    driver::refuse_if_forked();
    return std::unique_lock(changing_);
  }

 private:
  void install(const any_resource<Kind>& next, holdfast_resource* for_c) {
    // The resource's code must outlast the plug-in that happened to make it.
    if (Dl_info home; dladdr(next.operations_, &home) != 0) {
      dlopen(home.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    }
    current_ = new entry{next, for_c, current_};
  }

  // A live block would be freed to the next default.
  void require_unused(const any_resource<Kind>& present) const {
    const auto refuse = [&](const std::string& reason) {
      throw error(CUDA_ERROR_ILLEGAL_STATE,
                  "the default of device " + std::to_string(present.device()) + reason);
    };
    if (is_fixed_) refuse(" serves PyTorch or CuPy; replace it before their first allocation");
    if (!present.alive()) return;  // a reset has taken its blocks
    statistics now;
    if_offered([&] { now = present.stats(); });
    if (now.used_bytes > now.graph_bytes) {
      refuse(" has " + std::to_string(now.used_bytes - now.graph_bytes) +
             " bytes in live blocks; free them before replacing it");
    }
  }

  std::atomic<entry*> current_{nullptr};
  bool is_fixed_ = false;
  std::mutex changing_;
};

inline constexpr std::size_t most_devices = 256;

// Default visibility lets the dynamic linker give all shared objects the same slots.
[[gnu::visibility("default")]] inline constinit std::array<default_slot<memory_kind::device>,
                                                           most_devices> device_defaults;
[[gnu::visibility("default")]] inline constinit default_slot<memory_kind::pinned> pinned_default;

inline default_slot<memory_kind::device>& default_slot_of(int device) {
  if (static_cast<std::size_t>(device) >= most_devices) [[unlikely]] {
    throw error(CUDA_ERROR_INVALID_DEVICE, "there is no device " + std::to_string(device));
  }
  return device_defaults[static_cast<std::size_t>(device)];
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
