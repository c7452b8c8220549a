// A thread for calls that may block, so that the test's own thread never does.
#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace holdfast::test {

/// Has device 0 current. Make it before an obstacle, since the driver may block a thread's first
/// call and its end.
class worker {
 public:
  worker();
  ~worker();

  /// The previous job must have been joined.
  void start(std::function<void()> job);
  /// Whether the job ends within a time that only a blocked call exceeds.
  [[nodiscard]] bool finishes();
  /// Gives the job time to reach the place where it blocks, and says whether it is still running.
  bool blocks();
  /// Fails the test if the job threw. Ends the process if the job hangs.
  void join();

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::packaged_task<void()> next_;
  bool closing_ = false;
  std::future<void> result_;
  std::thread thread_;
};

}  // namespace holdfast::test
