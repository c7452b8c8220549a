// Finds hidden waits and hangs. Gates open only for a call that the contract allows to wait, and
// only while no other call is stuck, so a call that waits without that right never returns.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>

#include "model/device_work.hpp"

namespace holdfast::test::model {

enum class waits : std::uint64_t { never = 1, maybe = 2 };

class watchdog {
  struct alignas(64) post {
    std::atomic<std::uint64_t> state{0};  // four times the calls so far, plus the call's `waits`
    std::atomic<const char*> call{""};
  };

  class open_call {
   public:
    open_call(const char* name, waits right) : right_(right) {
      own_post->call = name;
      own_post->state += static_cast<std::uint64_t>(right);
    }
    ~open_call() {
      const std::uint64_t made = sim::own_device_waits() - earlier_waits_;
      if (made != 0 && right_ == waits::never) {
        fail(std::string("hidden wait: ") + own_post->call.load() + " waits for the device");
      }
      rightful_waits += made;
      own_post->state = (own_post->state | 3) + 1;
    }

   private:
    waits right_;
    std::uint64_t earlier_waits_ = sim::own_device_waits();
  };

 public:
  static constexpr unsigned max_threads = 64;

  explicit watchdog(device_work& work)
      : work_(work), thread_([this](const std::stop_token& stop) { patrol(stop); }) {}

  /// Each thread that makes calls takes a number of its own, up to `max_threads`.
  void enrol(unsigned thread) { own_post = &posts_.at(thread); }

  /// Runs a thread's whole `work`. One that has used a pool may then wait for its per-thread
  /// stream.
  template <class Work>
  static void run_to_thread_end(const Work& work) {
    // The library's thread-local objects are made after this one, and so destroyed before it.
    thread_local std::optional<open_call> ending;
    ending.reset();
    work();
    ending.emplace("the thread's end", waits::maybe);
  }

  /// The device-wide waits that came from no call with the right to wait.
  static std::uint64_t stray_device_waits() { return sim::device_waits() - rightful_waits; }

  /// Runs `step`. Calls do not nest.
  template <class Step>
  static auto watch(const char* name, waits right, const Step& step) {
    const open_call call(name, right);
    return step();
  }

 private:
  using clock = std::chrono::steady_clock;
  static constexpr std::chrono::seconds hidden_wait{10};
  static constexpr std::chrono::seconds hang{60};

  void patrol(const std::stop_token& stop) {
    std::array<std::uint64_t, max_threads + 1> seen{};
    std::array<clock::time_point, max_threads + 1> since{};
    for (auto last_change = clock::now(); !stop.stop_requested();) {
      std::this_thread::sleep_for(std::chrono::microseconds(500));
      const auto now = clock::now();
      bool wanted = false;
      bool suspect = false;
      for (std::size_t i = 0; i < posts_.size(); ++i) {
        const std::uint64_t state = posts_[i].state;
        if (std::exchange(seen[i], state) != state) {
          last_change = since[i] = now;
        } else if (state % 4 == static_cast<std::uint64_t>(waits::maybe)) {
          wanted = true;
        } else if (state % 4 != 0) {
          suspect = true;
          if (work_.simulated && now - since[i] > hidden_wait) {
            fail(std::string("hidden wait: ") + posts_[i].call.load() + " does not return");
          }
        }
      }
      if (wanted && !suspect) work_.open_gates();
      if (now - last_change > hang) fail("the program hangs; open calls:" + open_calls());
      work_.check_stamps();
    }
  }

  std::string open_calls() const {
    std::string names;
    for (const post& each : posts_) {
      if (each.state % 4 != 0) names.append(" ").append(each.call.load());
    }
    return names;
  }

  static inline thread_local post* own_post = nullptr;
  static inline std::atomic<std::uint64_t> rightful_waits{0};
  std::array<post, max_threads + 1> posts_{};
  device_work& work_;
  std::jthread thread_;
};

}  // namespace holdfast::test::model
