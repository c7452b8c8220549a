// What the tests share. All of it works on a real GPU and on the simulated driver.
#pragma once

#include <cuda.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <holdfast/core/stream_ref.hpp>

#include "sim/control.hpp"

#define CU(call) ::holdfast::test::check((call), #call, __FILE__, __LINE__)
#define SKIP_WITHOUT_GPU() \
  if (::holdfast::sim::active()) GTEST_SKIP() << "needs a GPU; this is the simulated driver"
#define SKIP_ON_GPU() \
  if (!::holdfast::sim::active()) GTEST_SKIP() << "needs the simulated driver"

// A driver function that the simulated driver lacks, and that so cannot be linked.
#define HARDWARE_ONLY(function) \
  reinterpret_cast<decltype(&(function))>(dlsym(RTLD_DEFAULT, HOLDFAST_SYMBOL_OF(function)))
#define HOLDFAST_SYMBOL_OF(function) #function

namespace holdfast::test {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = kib * kib;
inline constexpr std::size_t gib = kib * mib;

/// Throws on failure.
void check(CUresult code, const char* call, const char* file, int line);

inline CUdeviceptr device_pointer(const void* block) {
  return reinterpret_cast<CUdeviceptr>(block);
}
bool overlap(const void* a, std::size_t a_bytes, const void* b, std::size_t b_bytes);

/// Makes the device's primary context current on this thread, and keeps it for good.
void use_device(int ordinal = 0);

/// Has device 0 current. Fails the test if a diagnostic is left that it did not ask for.
class fixture : public ::testing::Test {
 protected:
  fixture();
  ~fixture() override;
};

/// The diagnostics since the last call.
std::vector<std::string> take_diagnostics();

/// Stalls a stream until `open`, the gate's end, or ten seconds, which fails the test.
class gate {
 public:
  /// A persistent kernel needs `load_kernels` first.
  enum class kind { stream_wait, persistent_kernel };

  explicit gate(stream_ref stream, kind how = kind::stream_wait);
  ~gate();
  void open();
  void open_after_ms(int delay);
  bool is_open() const;

 private:
  struct state;
  std::unique_ptr<state> state_;
};

void fill(stream_ref stream, void* block, std::size_t bytes, std::uint8_t value);
void copy(stream_ref stream, void* to, const void* from, std::size_t bytes);
void synchronize(stream_ref stream);
/// Makes `later` wait for what `earlier` has queued. Forks and joins captures too.
void order(stream_ref earlier, stream_ref later);
/// Whether all bytes have the value. Does not wait for non-blocking streams.
bool holds(const void* block, std::size_t bytes, std::uint8_t value);
/// Polls for up to five seconds.
bool eventually(const std::function<bool()>& condition);
/// Runs `work` on a new thread, which has no context, and passes on what it throws.
void on_other_thread(const std::function<void()>& work);
CUstreamCaptureMode thread_capture_mode();
/// Runs `work` in a new process that has not touched CUDA; its failures fail this test.
void in_fresh_process(const std::function<void()>& work);

template <class Exception>
::testing::AssertionResult throws_saying(const std::function<void()>& work, const char* words) {
  try {
    work();
  } catch (const Exception& failure) {
    return ::testing::AssertionResult(std::string(failure.what()).find(words) != std::string::npos)
           << "it said: " << failure.what();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

/// Captures as a user would, with the driver's own calls. Throws if the capture does not end valid.
class native_graph {
 public:
  native_graph(stream_ref stream, const std::function<void()>& work,
               CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL);
  explicit native_graph(CUgraph adopted) : graph_(adopted) {}
  native_graph(const native_graph&) = delete;
  native_graph& operator=(const native_graph&) = delete;
  ~native_graph() { destroy(); }

  CUgraph get() const { return graph_; }
  CUgraphExec executable();
  void launch(stream_ref stream) { CU(cuGraphLaunch(executable(), stream.get())); }
  std::size_t node_count() const;
  void destroy_graph();
  void destroy();

 private:
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
};

/// The kernels belong to the context that first loads them. Load them before a capture or a gate.
void load_kernels();
/// `to[i] = from[i] + addend` for `count` 32-bit words.
void launch_add(stream_ref stream, void* to, const void* from, std::uint32_t addend,
                std::uint32_t count);
/// `words[i] = first + i` for `count` 32-bit words.
void launch_count(stream_ref stream, void* words, std::uint32_t first, std::uint32_t count);
/// Sets the pinned word `wrong` unless the words are as `launch_count` leaves them.
void launch_check_count(stream_ref stream, const void* words, std::uint32_t first,
                        std::uint32_t count, std::uint32_t* wrong);
/// A kernel that runs until the pinned word is set.
void launch_spin(stream_ref stream, const std::uint32_t* flag);

}  // namespace holdfast::test
