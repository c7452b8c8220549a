// Steers and inspects the simulated driver. On a real driver every function here does nothing and
// returns zero, so one test binary runs on both.
//
// The simulator also reads these environment variables:
//   HOLDFAST_SIM_SEED                the order in which work runs (default 1)
//   HOLDFAST_SIM_DEVICES             the number of devices, 0 to 8 (default 2)
//   HOLDFAST_SIM_CONCURRENT_MANAGED  0 for devices without concurrent managed access
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

namespace holdfast::sim {

/// What the program has created and not yet destroyed. Default pools and streams are left out.
struct live_objects {
  std::size_t events = 0;
  std::size_t streams = 0;
  std::size_t graphs = 0;
  std::size_t executables = 0;
  std::size_t user_objects = 0;  ///< Until the callback has returned.
  std::size_t pools = 0;
  std::size_t allocations = 0;  ///< Device, pinned, managed and pool blocks.
  std::size_t mappings = 0;
  std::size_t physical_handles = 0;
  std::size_t registrations = 0;
  std::size_t reserved_address_bytes = 0;
  std::size_t context_retains = 0;

  bool operator==(const live_objects&) const = default;
};

namespace detail {

struct controls {
  void (*set_attribute)(int, CUdevice_attribute, int);
  void (*set_driver_version)(int);
  void (*set_device_memory)(int, std::size_t);
  void (*set_peer_access)(bool);
  void (*set_sticky_error)(int, CUresult);
  void (*fail)(const char*, std::uint64_t, CUresult);
  void (*keep_failing)();
  const char* (*failed_call)();
  std::uint64_t (*calls)(const char*);
  live_objects (*live)();
  std::uint64_t (*violations)();
  std::uint64_t (*device_waits)();
  void (*settle)();
  bool (*inside_call)();
  void (*block)(const char*, std::uint64_t);
  void (*fill_queue)(CUstream);
  void (*unblock)();
  std::size_t (*blocked_calls)();
  void (*set_waits_block_launches)(bool);
  std::uint64_t (*own_device_waits)();
  std::uint64_t (*physical_address)(CUdeviceptr);
};

inline const controls* find_controls() {
  static const controls* const found = [] {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    void* entry = library != nullptr ? dlsym(library, "holdfastSimControls") : nullptr;
    return entry != nullptr ? reinterpret_cast<const controls* (*)()>(entry)() : nullptr;
  }();
  return found;
}

template <auto Control, class... Args>
auto invoke(Args... args) {
  const controls* table = find_controls();
  using result = decltype((table->*Control)(args...));
  return table != nullptr ? (table->*Control)(args...) : result();
}

}  // namespace detail

/// Whether `libcuda.so.1` is the simulator.
inline bool active() { return detail::find_controls() != nullptr; }

/// Changes what a device reports, and with it what the calls that need the capability do.
inline void set_attribute(int device, CUdevice_attribute attribute, int value) {
  detail::invoke<&detail::controls::set_attribute>(device, attribute, value);
}

/// The default is 13000. Below that there are no managed pools and no lookups by location.
inline void set_driver_version(int version) {
  detail::invoke<&detail::controls::set_driver_version>(version);
}

/// The default is 80 GiB.
inline void set_device_memory(int device, std::size_t bytes) {
  detail::invoke<&detail::controls::set_device_memory>(device, bytes);
}

/// Whether devices can be given access to one another's memory, as they can by default.
inline void set_peer_access(bool possible) {
  detail::invoke<&detail::controls::set_peer_access>(possible);
}

/// Makes the device's context fail as after a fault, until a reset or `CUDA_SUCCESS` here.
inline void set_sticky_error(int device, CUresult error) {
  detail::invoke<&detail::controls::set_sticky_error>(device, error);
}

/// Fails this thread's `n`-th call of `name` from now, once and with no effect; 0 disarms.
/// `name` must stay valid while armed. Here and below, a suffix such as `_v2` is optional.
inline void fail_named(const char* name, std::uint64_t n, CUresult error) {
  detail::invoke<&detail::controls::fail>(name, n, error);
}

/// The same for calls of any name but `cuGetErrorName` and `cuGetErrorString`.
inline void fail_call(std::uint64_t n, CUresult error) { fail_named(nullptr, n, error); }

/// Once the armed failure has struck, that function fails on this thread until it is disarmed.
inline void keep_failing() { detail::invoke<&detail::controls::keep_failing>(); }

/// The call, without its suffix, that was failed since this thread last armed a failure, or null.
inline const char* failed_call() { return detail::invoke<&detail::controls::failed_call>(); }

/// Blocks the `n`-th call of `name` from now, on whichever thread, before it has any effect and
/// until `unblock`. Other calls go on. `name` must stay valid until then.
inline void block_named(const char* name, std::uint64_t n = 1) {
  detail::invoke<&detail::controls::block>(name, n);
}

/// Until `unblock`, the driver acts as it does while a launch is blocked on the stream's full
/// queue. Work and event records on that stream block. So do making and destroying events, streams
/// and graphs, `cuMemAlloc`, `cuMemAllocManaged`, `cuMemHostAlloc` and `cuMemHostRegister`.
inline void fill_queue(CUstream stream) { detail::invoke<&detail::controls::fill_queue>(stream); }

/// Ends `block_named` and `fill_queue`.
inline void unblock() { detail::invoke<&detail::controls::unblock>(); }

/// How many calls are blocked now by `block_named`, `fill_queue` or `set_waits_block_launches`.
inline std::size_t blocked_calls() { return detail::invoke<&detail::controls::blocked_calls>(); }

/// Whether a context's launches and event records block while a free waits for all of its work, as
/// they do on hardware. By default they do not.
inline void set_waits_block_launches(bool block) {
  detail::invoke<&detail::controls::set_waits_block_launches>(block);
}

/// How often all threads have called `name`, or any function.
inline std::uint64_t calls(const char* name = nullptr) {
  return detail::invoke<&detail::controls::calls>(name);
}

/// The same for every mapping of a byte of a page, and never that of another page. 0 if none is
/// mapped.
inline std::uint64_t physical_address(CUdeviceptr address) {
  return detail::invoke<&detail::controls::physical_address>(address);
}

inline live_objects live() { return detail::invoke<&detail::controls::live>(); }

/// How many calls came from a driver callback or a forked child, or named a destroyed pool.
inline std::uint64_t violations() { return detail::invoke<&detail::controls::violations>(); }

/// How many calls waited for all of a device's work.
inline std::uint64_t device_waits() { return detail::invoke<&detail::controls::device_waits>(); }

/// How many of those calls this thread made.
inline std::uint64_t own_device_waits() {
  return detail::invoke<&detail::controls::own_device_waits>();
}

/// Waits for the callbacks that are already due, such as a released user object's.
inline void settle() { detail::invoke<&detail::controls::settle>(); }

/// Whether this thread is running the simulator's code. A replaced `operator new` may ask, once
/// `active()` has returned.
inline bool inside_call() { return detail::invoke<&detail::controls::inside_call>(); }

}  // namespace holdfast::sim
