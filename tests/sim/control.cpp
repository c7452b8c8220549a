// The way into every call: counting, injected failures and forbidden callers; and the controls.
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <set>
#include <string>
#include <string_view>

#include "blocking.hpp"
#include "memory.hpp"
#include "streams.hpp"

namespace holdfast::sim {
namespace {

struct refusal {
  CUresult error;
};

struct injection {
  const char* name = nullptr;
  std::uint64_t countdown = 0;
  CUresult error = CUDA_SUCCESS;
  const char* failed = nullptr;
  bool lasts = false;
};

constinit std::mutex lock;
constinit std::uint64_t last_id = 0;
constinit thread_local thread_state own_thread;
constinit thread_local injection injected;

// Keyed by the address of the entry point's `__func__`.
using call_counts = std::unordered_map<const char*, std::uint64_t>;

std::string_view unversioned(std::string_view name) { return name.substr(0, name.find('_')); }

CUresult admit(const char* name) {
  auto& m = the<machine>();
  ++the<call_counts>()[name];
  if (m.forked || own_thread.in_callback) {
    ++m.violations;
    return m.forked ? CUDA_ERROR_NOT_INITIALIZED : CUDA_ERROR_NOT_PERMITTED;
  }
  if (m.shut_down) return CUDA_ERROR_DEINITIALIZED;
  block_if_asked(name);
  if (injected.lasts && injected.failed != nullptr && matches(injected.failed, name))
    return injected.error;
  const bool counts = injected.countdown > 0 && matches(injected.name, name);
  if (counts && --injected.countdown == 0) {
    injected.failed = the<std::set<std::string>>().emplace(unversioned(name)).first->c_str();
    return injected.error;
  }
  const bool ready =
      m.initialized || matches("cuInit", name) || matches("cuDriverGetVersion", name);
  return ready ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

[[gnu::constructor]] void watch_forks() {
  pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); },
                 [] {
                   lock.unlock();
                   const inside_scope inside("fork");
                   the<machine>().forked = the<machine>().initialized;
                 });
}

// Turns a function into one that runs inside the simulator.
template <auto Function>
constexpr auto locked = []<class... Args>(Args... args) {
  const inside_scope inside("a control");
  return Function(args...);
};

void change_attribute(int device, CUdevice_attribute attribute, int value) {
  device_context(device).attributes[attribute] = value;
}
void change_version(int version) { the<machine>().driver_version = version; }
void change_memory(int device, std::size_t bytes) {
  device_context(device).memory.capacity = bytes;
}
void change_peer_access(bool possible) { the<machine>().has_peer_access = possible; }
void change_error(int device, CUresult error) { device_context(device).sticky_error = error; }
std::uint64_t count_violations() { return the<machine>().violations; }
std::uint64_t count_device_waits() { return the<machine>().device_waits; }

void arm(const char* name, std::uint64_t n, CUresult error) {
  injected = {name, n, error, n > 0 ? nullptr : injected.failed};
}

std::uint64_t count_calls(const char* wanted) {
  std::uint64_t total = 0;
  for (const auto& [name, count] : the<call_counts>()) total += matches(wanted, name) ? count : 0;
  return total;
}

live_objects count_live() {
  live_objects live;
  count_streams_and_events(live);
  count_graphs(live);
  count_regions(live);
  count_reservations(live);
  count_pools(live);
  for (const context& ctx : the<machine>().contexts) live.context_retains += ctx.retains;
  return live;
}

constexpr detail::controls controls{
    .set_attribute = locked<change_attribute>,
    .set_driver_version = locked<change_version>,
    .set_device_memory = locked<change_memory>,
    .set_peer_access = locked<change_peer_access>,
    .set_sticky_error = locked<change_error>,
    .fail = arm,
    .keep_failing = [] { injected.lasts = true; },
    .failed_call = [] { return injected.failed; },
    .calls = locked<count_calls>,
    .live = locked<count_live>,
    .violations = locked<count_violations>,
    .device_waits = locked<count_device_waits>,
    .settle = locked<wait_for_callbacks>,
    .inside_call = [] { return own_thread.call != nullptr; },
    .block = locked<block_call>,
    .fill_queue = [](CUstream full) { call("a control", [&] { mark_full(find_stream(full)); }); },
    .unblock = locked<unblock_calls>,
    .blocked_calls = locked<count_blocked>,
    .set_waits_block_launches = locked<change_waits_block_launches>,
    .own_device_waits = [] { return own_thread.device_waits; },
    .physical_address = locked<physical_address_of>,
};

}  // namespace

bool matches(const char* wanted, const char* name) {
  return wanted == nullptr || unversioned(wanted) == unversioned(name);
}

void refuse(CUresult error) { throw refusal{error}; }

void die(const char* message) {
  std::fprintf(stderr, "simulated driver: %s: %s\n", own_thread.call, message);
  std::abort();
}

std::uint64_t unique_id() { return ++last_id; }
thread_state& this_thread() { return own_thread; }
std::mutex& driver_lock() { return lock; }

std::uint64_t environment(const char* name, std::uint64_t fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? std::strtoull(value, nullptr, 0) : fallback;
}

inside_scope::inside_scope(const char* name) {
  lock.lock();
  own_thread.call = name;
  if (own_thread.id == 0) own_thread.id = unique_id();
}

inside_scope::~inside_scope() {
  own_thread.call = nullptr;
  lock.unlock();
}

CUresult run_call(const char* name, CUresult (*body)(void*), void* closure) noexcept {
  const inside_scope inside(name);
  try {
    const CUresult verdict = admit(name);
    return verdict == CUDA_SUCCESS ? body(closure) : verdict;
  } catch (const refusal& refused) {
    return refused.error;
  }
}

extern "C" const detail::controls* holdfastSimControls() { return &controls; }

}  // namespace holdfast::sim
