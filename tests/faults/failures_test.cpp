// Each driver call, and each host allocation, fails in turn in each operation. The operation must
// roll back or cope, a retry must succeed, and nothing may leak.
#include <atomic>
#include <set>
#include <string>

#include "failing_new.hpp"
#include "support/resources.hpp"

namespace holdfast::test {

enum class fault { driver_error, driver_out_of_memory, host_out_of_memory };

/// Runs the operation under test with its n-th opportunity failing, and again if it throws.
class saboteur {
 public:
  saboteur(fault kind, std::uint64_t n) : kind_(kind), n_(n) {}

  void operator()(const std::function<void()>& operation) {
    const CUresult code =
        kind_ == fault::driver_error ? CUDA_ERROR_UNKNOWN : CUDA_ERROR_OUT_OF_MEMORY;
    kind_ == fault::host_out_of_memory ? fail_allocation(n_) : sim::fail_call(n_, code);
    bool threw = false;
    try {
      operation();
    } catch (const error&) {
      threw = true;
    } catch (const std::bad_alloc&) {
      threw = true;
    }
    const bool host_struck = kind_ == fault::host_out_of_memory && !allocation_failure_pending();
    fail_allocation(0);
    const char* const call = kind_ == fault::host_out_of_memory ? nullptr : sim::failed_call();
    victim = host_struck ? "operator new" : (call != nullptr ? call : "");
    sim::fail_call(0, CUDA_SUCCESS);
    ASSERT_TRUE(!threw || !victim.empty());
    if (threw) operation();
  }

  std::string victim;  // empty once n is past the last opportunity

 private:
  fault kind_;
  std::uint64_t n_;
};

std::atomic<int> reports{0};

// Nothing can make up for the failure of the very call that undoes something.
bool is_an_undo(const std::string& call) {
  static const std::set<std::string> undoing{"cuEventDestroy",
                                             "cuStreamDestroy",
                                             "cuGraphDestroy",
                                             "cuGraphExecDestroy",
                                             "cuMemRelease",
                                             "cuUserObjectRelease",
                                             "cuDevicePrimaryCtxRelease",
                                             "cuMemPoolDestroy",
                                             "cuMemFree"};
  return undoing.contains(call);
}

template <class Resource>
class Failures : public fixture {
 protected:
  using scenario = std::function<void(const Resource&, saboteur&)>;

  void in_turn(const scenario& run) {
    set_diagnostic_handler([](severity, std::string_view) { ++reports; });
    for (const fault kind :
         {fault::driver_error, fault::driver_out_of_memory, fault::host_out_of_memory}) {
      for (std::uint64_t n = 1; !HasFailure(); ++n) {
        saboteur attempt(kind, n);
        check_one(run, attempt);
        if (attempt.victim.empty()) break;
        ++failures_;
      }
    }
    EXPECT_GT(failures_, 0);
  }

  const stream s;
  const stream other;

 private:
  void check_one(const scenario& run, saboteur& attempt) {
    const sim::live_objects before = sim::live();
    reports = 0;
    {
      const Resource resource({.limit = 16 * mib});
      run(resource, attempt);
      CU(cuCtxSynchronize());
      sim::settle();
      if (!is_an_undo(attempt.victim)) {
        EXPECT_TRUE(drains(resource)) << attempt.victim;
      }
    }
    if (thread_capture_mode() != CU_STREAM_CAPTURE_MODE_GLOBAL) {
      EXPECT_TRUE(attempt.victim == "cuThreadExchangeStreamCaptureMode" && reports > 0);
      CUstreamCaptureMode usual = CU_STREAM_CAPTURE_MODE_GLOBAL;
      CU(cuThreadExchangeStreamCaptureMode(&usual));
    }
    if (is_an_undo(attempt.victim)) return;
    EXPECT_TRUE(eventually([&] { return sim::live() == before; })) << attempt.victim;
  }

  int failures_ = 0;
};
TYPED_TEST_SUITE(Failures, all_resources, );

TYPED_TEST(Failures, ConstructionAndDestruction) {
  this->in_turn([&](const TypeParam&, saboteur& attempt) {
    attempt([&] { const TypeParam made({.initial_size = mib}); });
  });
}

TYPED_TEST(Failures, Growth) {
  this->in_turn([&](const TypeParam& resource, saboteur& attempt) {
    void* block = nullptr;
    attempt([&] { block = resource.allocate(this->s, 3 * mib, 4 * kib); });
    fill(this->s, block, kib, 1);
    resource.deallocate(this->s, block, 3 * mib);
  });
}

TYPED_TEST(Failures, FreesCachedAndNot) {
  this->in_turn([&](const TypeParam& resource, saboteur& attempt) {
    warm_up(resource, this->s);
    std::vector<void*> blocks(24);
    for (void*& block : blocks) block = resource.allocate(this->s, 128 * kib);
    attempt([&] {
      for (std::size_t i = 0; i < blocks.size(); i += 2)
        resource.deallocate(this->s, blocks[i], 128 * kib);
      resource.deallocate(this->other, blocks[1], 128 * kib);
      resource.deallocate_sync(blocks[3], 128 * kib);
    });
    for (std::size_t i = 5; i < blocks.size(); i += 2)
      resource.deallocate(this->s, blocks[i], 128 * kib);
  });
}

TYPED_TEST(Failures, TheLastStepAndTrim) {
  for (const bool trims : {false, true}) {
    this->in_turn([&](const TypeParam& resource, saboteur& attempt) {
      warm_up(resource, this->other);
      resource.deallocate(this->other, resource.allocate(this->other, 2 * mib), 2 * mib);
      void* all = nullptr;
      attempt([&] { trims ? resource.trim() : void(all = resource.allocate(this->s, 16 * mib)); });
      resource.deallocate(this->s, all, 16 * mib);
    });
  }
}

TYPED_TEST(Failures, UsesAndGrants) {
  this->in_turn([&](const TypeParam& resource, saboteur& attempt) {
    void* const block = resource.allocate(this->s, mib);
    attempt([&] {
      resource.grant_access(1);
      resource.record_use(this->other, block, mib);
      resource.deallocate(this->s, block, mib);
    });
    EXPECT_TRUE(resource.accessible_from(1));
  });
}

TYPED_TEST(Failures, InAUsersCapture) {
  this->in_turn([&](const TypeParam& resource, saboteur& attempt) {
    void* const older = resource.allocate(this->s, kib);
    const auto work = [&] {
      for (const std::size_t bytes : {mib, mib / 2, 3 * mib}) {
        resource.deallocate(this->s, resource.allocate(this->s, bytes), bytes);
      }
      resource.deallocate(this->s, older, kib);
    };
    const native_graph captured(this->s, [&] { attempt(work); });
    EXPECT_GE(resource.stats().graph_bytes, 3 * mib + kib) << attempt.victim;
  });
}

TYPED_TEST(Failures, AGraphsWholeLife) {
  this->in_turn([&](const TypeParam& resource, saboteur& attempt) {
    const auto capture = [&] {
      return graph::capture(this->s, [&] { buffer<int>(this->s, resource, 100).fill(1); });
    };
    attempt([&] {
      // If ending a capture was the call that failed, the stream is still capturing.
      if (CUgraph left = nullptr; !attempt.victim.empty()) {
        if (cuStreamEndCapture(this->s.get(), &left) == CUDA_SUCCESS) cuGraphDestroy(left);
      }
      graph made = capture();
      made.get();
      made.launch(this->s);
      made.update(capture());
      made.launch(this->other);
    });
  });
}

}  // namespace holdfast::test
