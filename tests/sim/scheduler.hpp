// Device work: a dependency graph whose nodes run as late as they may, in a seeded order.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "driver.hpp"

namespace holdfast::sim {

/// What a piece of work does. With no member set, it only joins its prerequisites.
struct task {
  std::function<CUresult(context&)> run{};  // An error becomes the context's sticky error.
  std::function<bool()> gate{};             // The work waits until this holds.
  std::function<void()> callback{};         // Runs on the driver's thread.
  bool runs_after_fault = false;
};

struct work;
/// Stands for submitted work. Null stands for work that is done.
using ticket = std::shared_ptr<work>;

ticket submit(context& ctx, task what, std::vector<ticket> after);
ticket join(context& ctx, std::vector<ticket> after);
/// Everything submitted to the context so far.
ticket all_work(context& ctx);

bool done(const ticket& target);
/// Makes a little progress, and says whether `target` is done.
bool poll(const ticket& target);
/// Runs what `target` needs. Other threads' calls may change any state meanwhile.
void wait(const ticket& target);
void wait_for_device(context& ctx);
/// Has `target` run soon, even if no further call comes.
void finish_unprompted(const ticket& target);

/// Runs `callback` on the driver's thread, without the lock, and then `then` with it.
void post(std::function<void()> callback, std::function<void()> then);
void wait_for_callbacks();

}  // namespace holdfast::sim
