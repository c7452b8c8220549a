#include "support/support.hpp"

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>

#include <holdfast/driver/scopes.hpp>

namespace holdfast::test {
namespace {

using namespace std::chrono_literals;

// Streams that share a hardware queue would stall each other behind a gate.
const int queues_set = setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);

std::mutex diagnostics_mutex;
std::vector<std::string> diagnostics;

void keep_diagnostic(severity, std::string_view message) {
  const std::lock_guard lock(diagnostics_mutex);
  diagnostics.emplace_back(message);
}

// Gates' words are never freed, since freeing pinned memory waits for the device.
std::uint32_t* next_gate_word() {
  constexpr std::size_t count = 1 << 16;
  static std::atomic<std::size_t> used{0};
  static auto* const words = [] {
    const relaxed_capture_scope relaxed;
    void* block = nullptr;
    CU(cuMemHostAlloc(&block, count * 4, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
    return static_cast<std::uint32_t*>(block);
  }();
  return words + used++ % count;
}

}  // namespace

void check(CUresult code, const char* call, const char* file, int line) {
  if (code == CUDA_SUCCESS) return;
  throw std::runtime_error(std::string(file) + ":" + std::to_string(line) + ": " + call + " gave " +
                           std::to_string(code));
}

bool overlap(const void* a, std::size_t a_bytes, const void* b, std::size_t b_bytes) {
  return device_pointer(a) < device_pointer(b) + b_bytes &&
         device_pointer(b) < device_pointer(a) + a_bytes;
}

void use_device(int ordinal) {
  CU(cuInit(0));
  CUcontext context = nullptr;
  CU(cuDevicePrimaryCtxRetain(&context, ordinal));
  CU(cuCtxSetCurrent(context));
}

fixture::fixture() {
  use_device();
  next_gate_word();
  set_diagnostic_handler(keep_diagnostic);
}

fixture::~fixture() {
  EXPECT_EQ(take_diagnostics(), std::vector<std::string>{});
  EXPECT_EQ(sim::violations(), 0U);
  set_diagnostic_handler(nullptr);
}

std::vector<std::string> take_diagnostics() {
  const std::lock_guard lock(diagnostics_mutex);
  return std::exchange(diagnostics, {});
}

struct gate::state {
  explicit state(std::uint32_t& flag) : word(flag) {}

  std::atomic_ref<std::uint32_t> word;
  std::promise<std::chrono::milliseconds> request;
  bool requested = false;
  std::thread opener;
};

gate::gate(stream_ref stream, kind how) {
  std::uint32_t* const word = next_gate_word();
  state_ = std::make_unique<state>(*word);
  state_->word = 0;
  if (how == kind::persistent_kernel) {
    launch_spin(stream, word);
  } else {
    CU(cuStreamWaitValue32(stream.get(), device_pointer(word), 1, CU_STREAM_WAIT_VALUE_GEQ));
  }
  state_->opener =
      std::thread([flag = state_->word, delay = state_->request.get_future()]() mutable {
        if (delay.wait_for(10s) == std::future_status::ready) {
          std::this_thread::sleep_for(delay.get());
        } else {
          ADD_FAILURE() << "a gate timed out: something waited for the stalled stream";
        }
        flag = 1;
      });
}

gate::~gate() { open(); }

void gate::open() {
  open_after_ms(0);
  if (state_->opener.joinable()) state_->opener.join();
}

void gate::open_after_ms(int delay) {
  if (std::exchange(state_->requested, true)) return;
  state_->request.set_value(std::chrono::milliseconds(delay));
}

bool gate::is_open() const { return state_->word != 0; }

void fill(stream_ref stream, void* block, std::size_t bytes, std::uint8_t value) {
  CU(cuMemsetD8Async(device_pointer(block), value, bytes, stream.get()));
}

void copy(stream_ref stream, void* to, const void* from, std::size_t bytes) {
  CU(cuMemcpyAsync(device_pointer(to), device_pointer(from), bytes, stream.get()));
}

void synchronize(stream_ref stream) { CU(cuStreamSynchronize(stream.get())); }

void order(stream_ref earlier, stream_ref later) {
  CUevent point = nullptr;
  CU(cuEventCreate(&point, CU_EVENT_DISABLE_TIMING));
  CU(cuEventRecord(point, earlier.get()));
  CU(cuStreamWaitEvent(later.get(), point, 0));
  CU(cuEventDestroy(point));
}

bool holds(const void* block, std::size_t bytes, std::uint8_t value) {
  std::vector<std::uint8_t> seen(bytes);
  CU(cuMemcpy(device_pointer(seen.data()), device_pointer(block), bytes));
  return seen[0] == value && std::memcmp(seen.data(), seen.data() + 1, bytes - 1) == 0;
}

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + 5s;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(200us);
  }
  return true;
}

void on_other_thread(const std::function<void()>& work) {
  std::async(std::launch::async, work).get();
}

CUstreamCaptureMode thread_capture_mode() {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  CU(cuThreadExchangeStreamCaptureMode(&mode));
  const CUstreamCaptureMode found = mode;
  CU(cuThreadExchangeStreamCaptureMode(&mode));
  return found;
}

void in_fresh_process(const std::function<void()>& work) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // runs the test program again
  const auto run = [&] {
    work();
    const auto& result = *::testing::UnitTest::GetInstance()->current_test_info()->result();
    for (int i = 0; i < result.total_part_count(); ++i) {
      const auto& part = result.GetTestPartResult(i);
      std::fprintf(stderr, "%s:%d: %s\n", part.file_name(), part.line_number(), part.message());
    }
    std::exit(result.Failed() ? 1 : 0);
  };
  EXPECT_EXIT(run(), ::testing::ExitedWithCode(0), "");
}

native_graph::native_graph(stream_ref stream, const std::function<void()>& work,
                           CUstreamCaptureMode mode) {
  CU(cuStreamBeginCapture(stream.get(), mode));
  try {
    work();
  } catch (...) {
    cuStreamEndCapture(stream.get(), &graph_);
    destroy();
    throw;
  }
  CU(cuStreamEndCapture(stream.get(), &graph_));
}

CUgraphExec native_graph::executable() {
  if (executable_ == nullptr) CU(cuGraphInstantiate(&executable_, graph_, 0));
  return executable_;
}

std::size_t native_graph::node_count() const {
  std::size_t count = 0;
  CU(cuGraphGetNodes(graph_, nullptr, &count));
  return count;
}

void native_graph::destroy_graph() {
  if (graph_ != nullptr) cuGraphDestroy(std::exchange(graph_, nullptr));
}

void native_graph::destroy() {
  destroy_graph();
  if (executable_ != nullptr) cuGraphExecDestroy(std::exchange(executable_, nullptr));
}

}  // namespace holdfast::test
