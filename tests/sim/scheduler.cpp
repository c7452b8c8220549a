#include "scheduler.hpp"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <random>
#include <thread>

namespace holdfast::sim {

struct work {
  context* ctx = nullptr;
  std::uint64_t id = 0;
  task what;
  std::vector<ticket> prerequisites;
  std::vector<ticket> dependents;
  std::size_t unfinished_prerequisites = 0;
  std::size_t slot = 0;  // Its place in `lazy`, if `is_lazy`.
  bool is_lazy = false;
  bool is_needed = false;
  bool is_done = false;
};

namespace {

constexpr std::chrono::microseconds gate_interval{200};
constexpr std::chrono::milliseconds unprompted_delay{2};
// Past this much queued work, submitting also runs some, as a full hardware queue would.
constexpr std::size_t queue_depth = 1 << 14;

struct scheduler {
  std::mt19937_64 random{environment("HOLDFAST_SIM_SEED", 1)};
  std::map<const context*, std::map<std::uint64_t, ticket>> pending;
  std::vector<ticket> lazy;    // Ready, and nobody is waiting for it.
  std::vector<ticket> needed;  // Ready, and somebody is.
  std::vector<ticket> gated;   // Ready but for its gate.
  std::vector<ticket> unprompted;
  std::deque<std::pair<std::function<void()>, std::function<void()>>> callbacks;
  std::condition_variable_any callback_returned;
  std::condition_variable_any thread_has_work;
  bool thread_started = false;
};

scheduler& queues() { return the<scheduler>(); }

void make_ready(const ticket& item) {
  item->is_lazy = !item->is_needed;
  auto& list = item->is_lazy ? queues().lazy : queues().needed;
  item->slot = list.size();
  list.push_back(item);
}

ticket take(std::vector<ticket>& list, std::size_t slot) {
  list.back()->slot = slot;
  std::swap(list[slot], list.back());
  ticket item = std::move(list.back());
  list.pop_back();
  item->is_lazy = false;
  return item;
}

void finish(const ticket& item) {
  item->is_done = true;
  item->what = {};
  item->prerequisites.clear();
  for (const ticket& next : std::exchange(item->dependents, {})) {
    if (--next->unfinished_prerequisites == 0) make_ready(next);
  }
  queues().pending[item->ctx].erase(item->id);
}

bool is_shut(const ticket& item) {
  return item->what.gate && item->ctx->sticky_error == CUDA_SUCCESS && !item->what.gate();
}

void run_one(std::vector<ticket>& list) {
  if (list.empty()) return;
  const ticket item = take(list, queues().random() % list.size());
  context& ctx = *item->ctx;
  const bool healthy = ctx.sticky_error == CUDA_SUCCESS;
  if (is_shut(item)) {
    queues().gated.push_back(item);
  } else if (item->what.callback && healthy) {
    post(item->what.callback, [item] { finish(item); });
  } else {
    if (item->what.run && (healthy || item->what.runs_after_fault)) {
      const CUresult result = item->what.run(ctx);
      if (healthy) ctx.sticky_error = result;
    }
    finish(item);
  }
}

void pass_open_gates() {
  std::erase_if(queues().gated, [](const ticket& item) {
    if (is_shut(item)) return false;
    finish(item);
    return true;
  });
}

// Each piece of work is marked once in its life, which keeps waiting linear.
void mark_needed(const ticket& target) {
  for (std::vector<ticket> stack{target}; !stack.empty();) {
    const ticket item = std::move(stack.back());
    stack.pop_back();
    if (done(item) || std::exchange(item->is_needed, true)) continue;
    if (item->is_lazy) make_ready(take(queues().lazy, item->slot));
    stack.insert(stack.end(), item->prerequisites.begin(), item->prerequisites.end());
  }
}

void run_needed() {
  pass_open_gates();
  while (!queues().needed.empty()) run_one(queues().needed);
}

void run_callback() {
  auto& [callback, then] = queues().callbacks.front();
  thread_state& thread = this_thread();
  const char* const name = std::exchange(thread.call, nullptr);
  thread.in_callback = true;
  driver_lock().unlock();
  callback();
  driver_lock().lock();
  thread.in_callback = false;
  thread.call = name;
  then();
  queues().callbacks.pop_front();
  queues().callback_returned.notify_all();
}

[[noreturn]] void driver_thread() {
  const inside_scope inside("the driver's thread");
  scheduler& s = queues();
  const auto callback_is_due = [&] { return !s.callbacks.empty(); };
  for (;;) {
    s.thread_has_work.wait(driver_lock(),
                           [&] { return callback_is_due() || !s.unprompted.empty(); });
    if (s.thread_has_work.wait_for(driver_lock(), unprompted_delay, callback_is_due)) {
      run_callback();
    } else {
      std::erase_if(s.unprompted, done);
      for (const ticket& target : s.unprompted) mark_needed(target);
    }
    if (!s.unprompted.empty()) run_needed();
  }
}

void wake_driver_thread() {
  if (!std::exchange(queues().thread_started, true)) std::thread(driver_thread).detach();
  queues().thread_has_work.notify_one();
}

}  // namespace

bool done(const ticket& target) { return target == nullptr || target->is_done; }

ticket submit(context& ctx, task what, std::vector<ticket> after) {
  auto& pending = queues().pending[&ctx];
  if (pending.size() > queue_depth) {
    run_one(queues().lazy);
    run_one(queues().lazy);
  }
  std::erase_if(after, done);
  auto item = std::make_shared<work>();
  item->ctx = &ctx;
  item->id = unique_id();
  item->what = std::move(what);
  item->unfinished_prerequisites = after.size();
  for (const ticket& earlier : after) earlier->dependents.push_back(item);
  if (after.empty()) make_ready(item);
  item->prerequisites = std::move(after);
  pending.emplace_hint(pending.end(), item->id, item);
  if (item->what.callback) finish_unprompted(item);
  return item;
}

ticket join(context& ctx, std::vector<ticket> after) {
  std::erase_if(after, done);
  after.erase(std::unique(after.begin(), after.end()), after.end());
  // Waiting for another context's work is work of this context.
  if (after.size() > 1 || (!after.empty() && after.front()->ctx != &ctx))
    return submit(ctx, {}, std::move(after));
  return after.empty() ? nullptr : after.front();
}

ticket all_work(context& ctx) {
  std::vector<ticket> all;
  for (const auto& [id, item] : queues().pending[&ctx]) all.push_back(item);
  return join(ctx, std::move(all));
}

bool poll(const ticket& target) {
  if (done(target)) return true;
  run_one(queues().lazy);
  if (queues().random() % 4 == 0) mark_needed(target);
  run_needed();
  return done(target);
}

void wait(const ticket& target) {
  if (done(target)) return;
  mark_needed(target);
  for (run_needed(); !done(target); run_needed()) {
    queues().callback_returned.wait_for(driver_lock(), gate_interval);
  }
}

void wait_for_device(context& ctx) {
  ++the<machine>().device_waits;
  ++this_thread().device_waits;
  wait(all_work(ctx));
}

void finish_unprompted(const ticket& target) {
  if (done(target)) return;
  queues().unprompted.push_back(target);
  wake_driver_thread();
}

void post(std::function<void()> callback, std::function<void()> then) {
  queues().callbacks.emplace_back(std::move(callback), std::move(then));
  wake_driver_thread();
}

void wait_for_callbacks() {
  queues().callback_returned.wait(driver_lock(), [] { return queues().callbacks.empty(); });
}

}  // namespace holdfast::sim
