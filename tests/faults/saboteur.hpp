// Runs a scenario again and again, each time with a later driver call or host allocation failing.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include <holdfast/resource/orphans.hpp>

#include "failing_new.hpp"
#include "support/resources.hpp"

namespace holdfast::test {

/// A broken function, like an exhausted host, goes on failing for the rest of the operation.
enum class fault {
  driver_error,
  driver_out_of_memory,
  function_broken,
  host_out_of_memory,
  host_exhausted
};

inline std::atomic<int> reports{0};

/// Runs the operation under test with its n-th opportunity failing, and again if it throws.
class saboteur {
 public:
  saboteur(fault kind, std::uint64_t n) : kind_(kind), n_(n) {}

  /// `before_retry` looks at what a failure has left.
  void operator()(
      const std::function<void()>& operation, const std::function<void()>& before_retry = [] {}) {
    const CUresult code =
        kind_ == fault::driver_out_of_memory ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_UNKNOWN;
    const bool on_host = kind_ >= fault::host_out_of_memory;
    if (kind_ == fault::host_exhausted) {
      fail_allocations_from(n_);
    } else {
      on_host ? fail_allocation(n_) : sim::fail_call(n_, code);
    }
    if (kind_ == fault::function_broken) sim::keep_failing();
    bool threw = false;
    try {
      operation();
    } catch (const error&) {
      threw = true;
    } catch (const std::bad_alloc&) {
      threw = true;
    } catch (const std::length_error&) {  // for want of addresses
      threw = true;
    }
    const bool host_struck = on_host && !allocation_failure_pending();
    fail_allocation(0);
    const char* const call = on_host ? nullptr : sim::failed_call();
    victim = host_struck ? "operator new" : (call != nullptr ? call : "");
    sim::fail_call(0, CUDA_SUCCESS);
    ASSERT_TRUE(!threw || !victim.empty());
    if (!threw) return;
    before_retry();
    operation();
  }

  fault kind() const { return kind_; }
  bool lasts() const { return kind_ == fault::function_broken || kind_ == fault::host_exhausted; }

  /// Frees a block, on a stream if one is given. Only a lasting failure may lose it, and only with
  /// a report.
  template <class Resource>
  void free(const Resource& resource, std::optional<stream_ref> stream, void* block,
            std::size_t bytes) {
    noting_loss(bytes, [&] {
      stream ? resource.deallocate(*stream, block, bytes) : resource.deallocate_sync(block, bytes);
    });
  }

  /// An allocation that fails at its last step frees its block, and that may fail in the same way.
  template <class Resource>
  void* allocate(const Resource& resource, stream_ref stream, std::size_t bytes,
                 std::size_t alignment = 256) {
    return noting_loss(bytes, [&] { return resource.allocate(stream, bytes, alignment); });
  }

  template <class Call>
  std::invoke_result_t<Call> noting_loss(std::size_t bytes, const Call& call) {
    const detail::scope_guard note([&, earlier = reports.load()] {
      if ((lasts() || !frees_try_twice) && reports != earlier) lost_bytes += bytes;
    });
    return call();
  }

  std::string victim;  // empty once n is past the last opportunity
  std::size_t lost_bytes = 0;
  bool frees_try_twice = true;  // If not, a single failure may lose a block too.

 private:
  fault kind_;
  std::uint64_t n_;
};

// Nothing can make up for the failure of the very call that undoes something.
inline bool is_an_undo(const std::string& call) {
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
    for (const fault kind : kinds) {
      for (std::uint64_t n = 1; !HasFailure(); ++n) {
        SCOPED_TRACE(::testing::Message() << "fault " << static_cast<int>(kind) << ", n = " << n);
        saboteur attempt(kind, n);
        check_one(run, attempt);
        if (attempt.victim.empty()) break;
        ++failures_;
      }
    }
    EXPECT_GT(failures_, 0);
  }

  std::vector<fault> kinds{fault::driver_error, fault::driver_out_of_memory,
                           fault::host_out_of_memory, fault::host_exhausted};
  const stream s;
  const stream other;

 private:
  void check_one(const scenario& run, saboteur& attempt) {
    // What an earlier attempt has left to the next call that may wait goes first.
    sim::settle();
    detail::orphans::all().cleaner.finishes_within(std::chrono::seconds(5));
    Resource().trim();
    const sim::live_objects before = sim::live();
    reports = 0;
    {
      const Resource resource({.limit = 16 * mib});
      run(resource, attempt);
      CU(cuCtxSynchronize());
      sim::settle();
      if (attempt.lost_bytes != 0) {
        resource.trim();
        EXPECT_LE(resource.stats().used_bytes, attempt.lost_bytes);
      } else if (!is_an_undo(attempt.victim)) {
        if constexpr (requires { resource.validate(); }) {
          EXPECT_NO_THROW(resource.validate()) << attempt.victim;
        }
        EXPECT_TRUE(drains(resource)) << attempt.victim;
      }
    }
    if (thread_capture_mode() != CU_STREAM_CAPTURE_MODE_GLOBAL) {
      EXPECT_TRUE(attempt.victim == "cuThreadExchangeStreamCaptureMode" && reports > 0);
      CUstreamCaptureMode usual = CU_STREAM_CAPTURE_MODE_GLOBAL;
      CU(cuThreadExchangeStreamCaptureMode(&usual));
    }
    // A pool leaves a lost block to the driver.
    const bool is_pool = requires(const Resource& resource) { resource.get(); };
    // A function that stays broken may keep a destructor from its work, which then says so.
    if (attempt.kind() == fault::function_broken && reports != 0) return;
    if (is_an_undo(attempt.victim) || (is_pool && attempt.lost_bytes != 0)) return;
    // A resource that went before its graphs may be left to the next call that may wait.
    const auto nothing_is_left = [&] {
      if (sim::live() != before) Resource().trim();
      sim::live_objects now = sim::live();
      // A graph that an earlier attempt could not destroy keeps the shared stock of events alive.
      if (before.user_objects != 0) now.events = before.events;
      return now == before;
    };
    EXPECT_TRUE(eventually(nothing_is_left)) << attempt.victim;
  }

  int failures_ = 0;
};
}  // namespace holdfast::test
