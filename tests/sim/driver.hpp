// What every part of the simulator shares: the way into a call, handles, and devices.
// One lock guards all state. Only wait(), blocked calls and the driver's callbacks let go of it.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <type_traits>
#include <unordered_map>
#include <utility>

#include "control.hpp"

namespace holdfast::sim {

inline constexpr std::size_t max_devices = 8;
inline constexpr std::size_t mib = std::size_t{1} << 20;

constexpr std::size_t round_up(std::size_t n, std::size_t step) {
  return (n + step - 1) / step * step;
}

/// The process's one `State`. It is never destroyed: calls may come during static destruction.
template <class State>
State& the() {
  static auto* const state = new State();
  return *state;
}

/// Ends the current call with `error`.
[[noreturn]] void refuse(CUresult error);

/// For misuse on which the real driver may crash.
[[noreturn]] void die(const char* message);

inline void require(bool condition, CUresult error = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) refuse(error);
}

template <class T>
T& required(T* pointer) {
  if (pointer == nullptr) refuse(CUDA_ERROR_INVALID_VALUE);
  return *pointer;
}

/// A number that no other stream, context, capture, thread or handle has had.
std::uint64_t unique_id();

/// Objects by handle. A handle is a serial number, so a stale one is always noticed.
template <class Handle, class Object>
struct handle_table {
  std::unordered_map<Handle, Object> objects;

  Handle add(Object object) {
    const auto handle = reinterpret_cast<Handle>(unique_id() << 4);
    objects.emplace(handle, std::move(object));
    return handle;
  }

  Object& operator[](Handle handle) {
    require(handle != nullptr, CUDA_ERROR_INVALID_HANDLE);
    const auto found = objects.find(handle);
    if (found == objects.end())
      die("its handle was destroyed, or belongs to a context since reset");
    return found->second;
  }
};

/// The physical memory of a device, or of the host.
struct budget {
  std::size_t capacity = 0;
  std::size_t used = 0;

  std::size_t available() const { return capacity > used ? capacity - used : 0; }
};

/// A context. A primary one also stands for its device, whose attributes and memory it holds.
struct context {
  CUdevice device = 0;
  std::map<CUdevice_attribute, int> attributes;
  budget memory{80 * 1024 * mib};
  std::uint64_t id = 0;  // 0 while inactive.
  std::size_t retains = 0;
  unsigned peers = 0;  // A bit for each device whose plain allocations this one may touch.
  CUresult sticky_error = CUDA_SUCCESS;

  bool has(CUdevice_attribute attribute) const;
  std::size_t index() const { return static_cast<std::size_t>(device); }
  CUcontext handle() { return reinterpret_cast<CUcontext>(this); }
};

struct machine {
  machine();

  std::array<context, max_devices> contexts;
  std::list<context> created_contexts;  // Destroyed ones stay, so that a stale handle is noticed.
  int device_count;
  budget host_memory{256 * 1024 * mib};
  int driver_version = 13000;
  bool has_peer_access = true;
  bool initialized = false;
  bool shut_down = false;
  bool forked = false;
  std::uint64_t violations = 0;
  std::uint64_t device_waits = 0;
};

/// Trivially destructible, so that it works until the thread's very end.
struct thread_state {
  std::uint64_t id = 0;
  std::array<context*, 64> stack{};
  std::size_t depth = 0;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  const char* call = nullptr;  // Null outside the simulator.
  bool in_callback = false;
  std::uint64_t device_waits = 0;
};

thread_state& this_thread();
std::uint64_t environment(const char* name, std::uint64_t fallback);

context& device_context(CUdevice device);
/// Refuses a context that is inactive or has a sticky error.
context& usable(context& ctx);
context& usable(CUcontext handle);
context& current_context();

/// Holds the lock and marks the thread as inside the simulator.
class inside_scope {
 public:
  explicit inside_scope(const char* name);
  inside_scope(const inside_scope&) = delete;
  inside_scope& operator=(const inside_scope&) = delete;
  ~inside_scope();
};

/// Whether `name` is the `wanted` function, with any suffix. Null matches every function.
bool matches(const char* wanted, const char* name);
std::mutex& driver_lock();
CUresult run_call(const char* name, CUresult (*body)(void*), void* closure) noexcept;

/// Runs an entry point's `body`, which may return a `CUresult` or nothing for success.
template <class Body>
CUresult call(const char* name, Body body) noexcept {
  const auto thunk = [](void* closure) {
    if constexpr (std::is_void_v<std::invoke_result_t<Body>>) {
      (*static_cast<Body*>(closure))();
      return CUDA_SUCCESS;
    } else {
      return (*static_cast<Body*>(closure))();
    }
  };
  return run_call(name, thunk, &body);
}

}  // namespace holdfast::sim
