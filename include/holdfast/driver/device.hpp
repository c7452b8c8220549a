// A device: its capabilities, and a reference to its primary context.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>

#include <holdfast/driver/context.hpp>
#include <holdfast/platform/scope_guard.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

inline int device_count() {
  int count = 0;
  driver::api().device_count(&count);
  return count;
}

/// The device of the calling thread's context, else device 0.
inline int current_device() {
  CUdevice ordinal = 0;
  if (driver::current_context() != nullptr) driver::api().context_device(&ordinal);
  return ordinal;
}

inline std::string device_name(int device = current_device()) {
  std::array<char, 256> name{};
  driver::api().device_name(name.data(), name.size(), device);
  return name.data();
}

namespace driver {

HOLDFAST_SLOW int existing_device(int ordinal);

inline int attribute(int ordinal, CUdevice_attribute which) {
  int value = 0;
  api().device_attribute(&value, which, ordinal);
  return value;
}

inline CUmemAccessDesc access_for(int ordinal, bool granted) {
  return {{CU_MEM_LOCATION_TYPE_DEVICE, ordinal},
          granted ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE};
}

class device {
 public:
  HOLDFAST_SLOW explicit device(std::optional<int> ordinal);
  ~device() { release(); }
  device(const device&) = delete;
  device& operator=(const device&) = delete;

  int ordinal() const noexcept { return ordinal_; }
  const context& primary() const noexcept { return primary_; }
  bool has(CUdevice_attribute capability) const { return attribute(ordinal_, capability) != 0; }

  HOLDFAST_SLOW void require(CUdevice_attribute capability, const char* name) const;

  HOLDFAST_SLOW void require_alive() const;

  [[nodiscard]] scope activate() const {
    require_alive();
    return scope(primary_.get());
  }

  std::size_t total_memory() const {
    std::size_t bytes = 0;
    api().device_memory(&bytes, ordinal_);
    return bytes;
  }

  std::size_t free_memory() const {
    const auto active = activate();
    std::size_t free = 0;
    std::size_t total = 0;
    api().memory_info(&free, &total);
    return free;
  }

 private:
  HOLDFAST_SLOW void release() const noexcept;

  int ordinal_;
  context primary_;
};

#ifdef HOLDFAST_DEFINES_SLOW_PATHS

HOLDFAST_SLOW int existing_device(int ordinal) {
  if (const int count = device_count(); ordinal < 0 || ordinal >= count) {
    throw error(CUDA_ERROR_INVALID_DEVICE, "there is no device " + std::to_string(ordinal) +
                                               "; the driver sees " + std::to_string(count));
  }
  return ordinal;
}

HOLDFAST_SLOW device::device(std::optional<int> ordinal)
    : ordinal_(existing_device(ordinal ? *ordinal : current_device())) {
  const relaxed_capture_scope relaxed;
  CUcontext handle = nullptr;
  if (const CUresult code = api().primary_retain.raw(&handle, ordinal_)) {
    fail(api().primary_retain.name, code, ordinal_);
  }
  detail::scope_guard undo([&] { release(); });
  primary_ = context(handle);
  undo.dismiss();
}

HOLDFAST_SLOW void device::require(CUdevice_attribute capability, const char* name) const {
  if (has(capability)) return;
  throw error(CUDA_ERROR_NOT_SUPPORTED,
              "device " + std::to_string(ordinal_) + " does not support " + name);
}

HOLDFAST_SLOW void device::require_alive() const {
  if (!primary_.alive()) {
    refuse_if_forked();
    throw error(CUDA_ERROR_CONTEXT_IS_DESTROYED,
                "device " + std::to_string(ordinal_) + " was reset, or CUDA has shut down");
  }
}

HOLDFAST_SLOW void device::release() const noexcept {
  clean_up([&] { api().primary_release.or_report(ordinal_); });
}

#endif

}  // namespace driver
}  // namespace holdfast::inline HOLDFAST_RELEASE
