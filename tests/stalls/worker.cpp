#include "stalls/worker.hpp"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "support/support.hpp"

namespace holdfast::test {

using namespace std::chrono_literals;

worker::worker() : thread_([this] { serve(); }) {
  start([] { use_device(); });
  join();
}

worker::~worker() {
  join();
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  posted_.notify_one();
  thread_.join();
}

void worker::start(std::function<void()> job) {
  const std::lock_guard lock(mutex_);
  next_ = std::packaged_task<void()>(std::move(job));
  result_ = next_.get_future();
  posted_.notify_one();
}

// The simulator shares its cores with other tests, so it gets longer.
bool worker::finishes() {
  return result_.wait_for(sim::active() ? 4s : 1s) == std::future_status::ready;
}

bool worker::blocks() {
  for (int ms = 0; ms < (sim::active() ? 100 : 25) && sim::blocked_calls() == 0; ++ms) {
    if (result_.wait_for(1ms) == std::future_status::ready) return false;
  }
  return true;
}

void worker::join() {
  if (!result_.valid()) return;
  if (result_.wait_for(15s) != std::future_status::ready) {
    ADD_FAILURE() << "a call hangs with nothing in its way";
    std::fflush(stdout);
    std::_Exit(1);
  }
  EXPECT_NO_THROW(result_.get());
}

void worker::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    posted_.wait(lock, [&] { return closing_ || next_.valid(); });
    if (closing_) return;
    std::packaged_task<void()> job = std::move(next_);
    lock.unlock();
    job();
    lock.lock();
  }
}

}  // namespace holdfast::test
