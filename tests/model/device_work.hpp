// The work that programs queue: kernels on a GPU, fills and copies on the simulated driver.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include <holdfast/driver/scopes.hpp>

#include "model/failure.hpp"
#include "support/support.hpp"

/// A driver call of the test's own. Calls of the library get no such help.
#define RELAXED(call)                                \
  do {                                               \
    const ::holdfast::relaxed_capture_scope relaxed; \
    CU(call);                                        \
  } while (false)

namespace holdfast::test::model {

using word = std::uint32_t;

/// Reads a word that queued work may be writing.
__attribute__((no_sanitize("thread"), noinline)) inline word peek(const word* at) {
  return *static_cast<const volatile word*>(at);
}

/// Makes a context current for the test's own calls. With null it does nothing.
class in_context {
 public:
  explicit in_context(CUcontext context) : pushed_(context != nullptr) {
    if (pushed_) CU(cuCtxPushCurrent(context));
  }
  ~in_context() {
    if (pushed_) cuCtxPopCurrent(nullptr);
  }

 private:
  bool pushed_;
};

/// One use of a block: it stamps a word in every `stride` bytes, and then reports its progress.
struct touch {
  static constexpr std::size_t stride = 256;

  word* block = nullptr;
  word count = 0;
  word stamp = 0;
  word is_stamped = 0;  // then a kernel verifies the block before it writes, as well as after
  word cycles = 0;      // for which a kernel lingers in between
  word* progress = nullptr;
  word tick = 0;

  word* last() const { return block + (count - 1) * (stride / sizeof(word)); }
};

class device_work {
 public:
  device_work() {
    void* block = nullptr;
    CU(cuMemHostAlloc(&block, capacity * sizeof(word), CU_MEMHOSTALLOC_DEVICEMAP));
    words_ = static_cast<word*>(block);
    std::fill_n(words_, capacity, 0);
    if (simulated) {
      CU(cuCtxCreate(&other_context_, nullptr, 0, 0));
      CU(cuCtxPopCurrent(nullptr));
      return;
    }
    CU(cuModuleLoadData(&module_, ptx));
    CU(cuModuleGetFunction(&touch_, module_, "touch"));
    CU(cuModuleGetFunction(&relay_, module_, "relay"));
    queue(CU_STREAM_LEGACY, {});
    relay(CU_STREAM_LEGACY, new_word(), new_word());
    CU(cuCtxSynchronize());
  }
  ~device_work() {
    if (module_ != nullptr) cuModuleUnload(module_);
    if (other_context_ != nullptr) cuCtxDestroy(other_context_);
    cuMemFreeHost(words_);
  }
  device_work(const device_work&) = delete;
  device_work& operator=(const device_work&) = delete;

  const bool simulated = sim::active();

  /// A second context of the device. On a GPU it is null, since the kernels belong to the first.
  CUcontext other_context() const { return other_context_; }

  /// A zero that both the CPU and queued work can reach, until `recycle_words`.
  word* new_word() {
    const std::size_t index = used_++;
    require(index < capacity, "the test has run out of progress words");
    return words_ + index;
  }

  void recycle_words() { std::fill(words_ + first_free, words_ + used_.exchange(first_free), 0); }

  /// Returns how many nodes that makes in a capture.
  std::size_t queue(CUstream stream, touch work) const {
    if (!simulated) {
      word* report = words_ + wanted_stamp;
      std::array<void*, 8> arguments{&work.block,  &work.count,    &work.stamp, &work.is_stamped,
                                     &work.cycles, &work.progress, &work.tick,  &report};
      RELAXED(cuLaunchKernel(touch_, 1, 1, 1, 256, 1, 1, 0, stream, arguments.data(), nullptr));
      return 1;
    }
    // The ends are enough to fault on memory that has gone; the model sees every overlap.
    std::size_t nodes = 0;
    const auto put = [&](word* at, word value) {
      CU(cuMemsetD32Async(device_pointer(at), value, 1, stream));
      ++nodes;
    };
    if (work.count > 0) put(work.block, work.stamp);
    if (work.count > 1) put(work.last(), work.stamp);
    if (work.progress != nullptr) put(work.progress, work.tick);
    return nodes;
  }

  /// Copies a word, in one node.
  void relay(CUstream stream, word* to, word* from) const {
    if (simulated) return copy(stream, to, from, sizeof(word));
    std::array<void*, 2> arguments{&to, &from};
    RELAXED(cuLaunchKernel(relay_, 1, 1, 1, 1, 1, 1, 0, stream, arguments.data(), nullptr));
  }

  /// Holds the stream until `open_gates`. On a GPU a device-wide wait blocks every thread's
  /// launches, so there the gate is a kernel that ends by itself after about two milliseconds.
  void stall(CUstream stream) {
    if (simulated) {
      CU(cuStreamWaitValue32(stream, device_pointer(words_ + gates_open), ++gates_,
                             CU_STREAM_WAIT_VALUE_GEQ));
    } else {
      queue(stream, {.cycles = 4'000'000});
    }
  }

  void open_gates() { std::atomic_ref<word>(words_[gates_open]).store(gates_); }

  void check_stamps() const {
    if (peek(words_ + wanted_stamp) == 0) return;
    fail("a kernel found the stamp " + std::to_string(peek(words_ + found_stamp)) +
         " in the block with the stamp " + std::to_string(peek(words_ + wanted_stamp)));
  }

 private:
  enum : std::size_t { wanted_stamp, found_stamp, gates_open, first_free };
  static constexpr std::size_t capacity = 1 << 20;

  // One thread block, so that a barrier puts the progress word after all else. Pass 0 verifies,
  // pass 1 stamps and lingers, and pass 2 verifies again.
  static constexpr const char* ptx = R"(
.version 7.0
.target sm_70
.address_size 64
.visible .entry touch(.param .u64 block, .param .u32 count, .param .u32 stamp,
                      .param .u32 is_stamped, .param .u32 cycles, .param .u64 progress,
                      .param .u32 tick, .param .u64 report) {
  .reg .pred %p;
  .reg .b32 %count, %stamp, %pass, %lane, %width, %index, %found, %cycles, %tick;
  .reg .b64 %block, %at, %report, %progress, %until, %now;
  ld.param.u64 %block, [block];
  ld.param.u32 %count, [count];
  ld.param.u32 %stamp, [stamp];
  ld.param.u32 %pass, [is_stamped];
  ld.param.u32 %cycles, [cycles];
  ld.param.u64 %progress, [progress];
  ld.param.u32 %tick, [tick];
  ld.param.u64 %report, [report];
  mov.u32 %lane, %tid.x;
  mov.u32 %width, %ntid.x;
  xor.b32 %pass, %pass, 1;
begin_pass:
  mov.u32 %index, %lane;
visit:
  setp.ge.u32 %p, %index, %count;
  @%p bra end_pass;
  mad.wide.u32 %at, %index, 256, %block;
  add.u32 %index, %index, %width;
  setp.eq.u32 %p, %pass, 1;
  @%p st.volatile.u32 [%at], %stamp;
  @%p bra visit;
  ld.volatile.u32 %found, [%at];
  setp.ne.u32 %p, %found, %stamp;
  @%p st.volatile.u32 [%report+4], %found;
  @%p st.volatile.u32 [%report], %stamp;
  bra visit;
end_pass:
  add.u32 %pass, %pass, 1;
  setp.eq.u32 %p, %pass, 1;
  @%p bra begin_pass;
  setp.eq.u32 %p, %pass, 3;
  @%p bra finish;
  mov.u64 %now, %clock64;
  mad.wide.u32 %until, %cycles, 1, %now;
linger:
  mov.u64 %now, %clock64;
  setp.lt.u64 %p, %now, %until;
  @%p bra linger;
  bra begin_pass;
finish:
  membar.sys;
  barrier.sync 0;
  setp.ne.u64 %p, %progress, 0;
  setp.eq.and.u32 %p, %lane, 0, %p;
  @%p st.volatile.u32 [%progress], %tick;
  membar.sys;
  ret;
}
.visible .entry relay(.param .u64 to, .param .u64 from) {
  .reg .b32 %word;
  .reg .b64 %to, %from;
  ld.param.u64 %to, [to];
  ld.param.u64 %from, [from];
  ld.volatile.u32 %word, [%from];
  st.volatile.u32 [%to], %word;
  membar.sys;
  ret;
})";

  word* words_ = nullptr;
  std::atomic<std::size_t> used_{first_free};
  std::atomic<word> gates_{0};
  CUcontext other_context_ = nullptr;
  CUmodule module_ = nullptr;
  CUfunction touch_ = nullptr;
  CUfunction relay_ = nullptr;
};

}  // namespace holdfast::test::model
