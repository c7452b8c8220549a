// Seeded random programs on every resource, checked against the model in model.hpp.
//
//   HOLDFAST_MODEL_SEED        the first program's seed; later ones count up (default 1)
//   HOLDFAST_MODEL_THREADS     threads in each program (default 1 to 4, by seed)
//   HOLDFAST_MODEL_OPERATIONS  programs run until these three are all reached; with none of them
//   HOLDFAST_MODEL_SECONDS     set, a GPU runs for 5 seconds, and the simulated driver for a fixed
//   HOLDFAST_MODEL_CAPTURES    number of operations
//
// A seed fixes the choices, and not the timing of threads: a failure may take a few tries.
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <string_view>
#include <thread>
#include <vector>

#include "model/player.hpp"

namespace holdfast::test::model {
namespace {

std::uint64_t setting(const char* name, std::uint64_t fallback = 0) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? std::stoull(value) : fallback;
}

struct goal {
  std::uint64_t operations = setting("HOLDFAST_MODEL_OPERATIONS");
  std::uint64_t captures = setting("HOLDFAST_MODEL_CAPTURES");
  std::chrono::seconds duration{setting("HOLDFAST_MODEL_SECONDS")};
  bool is_default = operations == 0 && captures == 0 && duration.count() == 0;
  std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();

  goal() {
    if (is_default && sim::active()) operations = 200'000;
    if (is_default && !sim::active()) duration = std::chrono::seconds(5);
  }

  bool reached(const tally& counts) const {
    return counts.operations >= operations && counts.valid_captures() >= captures &&
           std::chrono::steady_clock::now() - start >= duration;
  }
};

template <class Work>
void failing_on_exceptions(const Work& work) {
  try {
    work();
  } catch (const std::exception& failure) {
    fail(failure.what());
  }
}

void play(program& shared, watchdog& dog, CUcontext context) {
  const std::size_t steps = std::max(1200 / shared.threads, 300U);
  std::vector<std::jthread> threads;
  threads.reserve(shared.threads);
  for (unsigned thread = 1; thread <= shared.threads; ++thread) {
    threads.emplace_back([&, thread] {
      failing_on_exceptions([&] {
        dog.enrol(thread);
        CU(cuCtxSetCurrent(context));
        watchdog::run_to_thread_end([&] { player(shared, thread).play(steps); });
        require(driver::current_context() == context, "the current context changed");
      });
    });
  }
}

template <class Condition>
void require_eventually(const Condition& condition, const char* otherwise) {
  require(watchdog::watch(otherwise, waits::maybe, [&] { return eventually(condition); }),
          otherwise);
}

void synchronize_context(CUcontext other) {
  const in_context waited_for(other);
  watchdog::watch("synchronize", waits::maybe, [] { CU(cuCtxSynchronize()); });
}

// The memory is now in caches and pending frees of streams and threads that are gone.
void check_all_returns(program& shared) {
  dice random(shared.seed);
  const stream own;
  track last(shared, random, own.get());
  last.receive();
  last.free_all();
  const auto subjects = shared.take_subjects();
  for (const auto& source : subjects) {
    // A real driver does not promise when a pool's figure drops, or how it rounds.
    const bool is_exact = source->is_arena() || shared.work.simulated;
    const auto figure = is_exact ? &statistics::used_bytes : &statistics::graph_bytes;
    require_eventually([&] { return source->stats().*figure == 0; }, "bytes stay in use");
  }
  // A replaced arena keeps its part of the budget until the driver reports its last graph's end.
  require_eventually([] { return sim::live().user_objects == 0; }, "a graph never ends");
  for (const auto& source : subjects) {
    source->validate();
    if (source->limit != unlimited && (!source->budget || shared.work.simulated)) {
      source->set_limit(source->present_limit = source->limit);
      if (!last.allocate(source, source->limit, 256, random.one_in(2))) {
        fail("an empty resource refuses its limit: " + last.last_refusal);
      }
      last.free_all();
    }
    // A pool's trim does not wait for frees that are queued in another context.
    if (!source->is_arena() && shared.has_other_context)
      synchronize_context(shared.work.other_context());
    watchdog::watch("trim", waits::maybe, [&] { source->trim(0); });
    source->validate();
    const statistics end = source->stats();
    require(end.reserved_bytes + end.used_bytes + end.cached_bytes + end.pending_bytes == 0,
            "a trim leaves bytes behind with nothing in use");
    require(!source->is_arena() || end.peak_reserved_bytes <= source->limit,
            "an arena has reserved more than its limit");
  }
}

void run_program(std::uint64_t seed, device_work& work, watchdog& dog, tally& counts) {
  const auto by_seed = std::array{1U, 1U, 2U, 3U, 4U}[seed % 5];
  const auto threads = static_cast<unsigned>(setting("HOLDFAST_MODEL_THREADS", by_seed));
  name_program(seed, threads);
  require(threads >= 1 && threads <= watchdog::max_threads, "the threads must number 1 to 64");
  const sim::live_objects before = sim::live();
  const std::uint64_t stray_waits = watchdog::stray_device_waits();
  program shared(seed, threads, work, counts);
  play(shared, dog, driver::current_context());
  check_all_returns(shared);
  synchronize_context(nullptr);
  if (shared.has_other_context) synchronize_context(work.other_context());
  work.check_stamps();
  // A resource that went before its graphs may be left to the next call that may wait.
  const auto nothing_is_left = [&] {
    if (sim::live() != before) subject::make({})->trim(0);
    return sim::live() == before;
  };
  require_eventually(nothing_is_left, "driver objects leak");
  require_eventually(
      [&] { return !shared.shared_budget || shared.shared_budget->reserved_bytes() == 0; },
      "a budget stays charged");
  require(watchdog::stray_device_waits() == stray_waits,
          "a device-wide wait came from the background, or from a call that may not wait");
  require(sim::violations() == 0,
          "a driver callback called CUDA, or a call named a destroyed pool");
  work.recycle_words();
}

void print(const tally& counts, std::uint64_t programs) {
  std::cout << programs << " programs, " << counts.operations << " operations, " << counts.resources
            << " resources, " << counts.trims << " trims, " << counts.refusals << " refusals\n"
            << counts.valid_captures() << " valid captures (" << counts.captures[0] << " global, "
            << counts.captures[1] << " thread-local, " << counts.captures[2] << " relaxed), "
            << counts.invalidated_captures << " invalidated on purpose, " << counts.launches
            << " launches\n"
            << counts.reuses << " reuses (" << counts.scratch_reuses << " of scratch, "
            << counts.recorded_reuses << " of recorded scratch, "
            << counts.reuses_ordered_by_resource << " checked by a synchronize, "
            << counts.reuses_at_another_address << " at another address)\n"
            << counts.growths << " growths, " << counts.shrinks_under_a_graph
            << " shrinks under a graph, " << counts.pauses << " pauses, "
            << counts.refusals_on_a_budget << " refusals on a budget\n";
}

class Model : public fixture {};

TEST_F(Model, RandomProgramsKeepTheContract) {
  name_program_on<SIGABRT>();
  name_program_on<SIGSEGV>();
  set_diagnostic_handler([](severity, std::string_view message) { fail(std::string(message)); });
  device_work work;
  watchdog dog(work);
  dog.enrol(0);
  tally counts;
  const goal wanted;
  const std::uint64_t first = setting("HOLDFAST_MODEL_SEED", 1);
  std::uint64_t seed = first;
  for (; !wanted.reached(counts); ++seed) {
    failing_on_exceptions([&] { run_program(seed, work, dog, counts); });
  }
  print(counts, seed - first);

  // Programs that reach none of the hard cases would pass as well.
  EXPECT_GT(counts.reuses, 0U);
  if (!wanted.is_default || !sim::active()) return;
  for (const auto& in_mode : counts.captures) EXPECT_GT(in_mode, 100U);
  EXPECT_GT(counts.invalidated_captures, 10U);
  EXPECT_GT(counts.scratch_reuses, 100U);
  EXPECT_GT(counts.reuses_ordered_by_resource, 0U);
  EXPECT_GT(counts.recorded_reuses, 2U);
  EXPECT_GT(counts.frees_in_other_context, 100U);
  EXPECT_GT(counts.owned_captures, 100U);
  EXPECT_GT(counts.refusals, 10U);
  EXPECT_GT(counts.refusals_on_a_budget, 10U);
  EXPECT_GT(counts.shrinks_under_a_graph, 10U);
  EXPECT_GT(counts.pauses, 10U);
  EXPECT_GT(counts.reuses_at_another_address, 10U);
}

}  // namespace
}  // namespace holdfast::test::model
