// One thread of a program: its streams and graphs, and the choice of each step.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "model/random_capture.hpp"

namespace holdfast::test::model {

class player {
 public:
  player(program& shared, unsigned thread)
      : program_(shared), random_(shared.seed * 1009 + thread + 1) {
    // Each program leaves some steps out and favours others: a frequent trim or synchronize would
    // otherwise keep all of them from states that take long to build up.
    dice tastes(~shared.seed);
    for (const auto& [action, weight] : repertoire()) {
      const std::size_t factor = std::array<std::size_t, 4>{0, 1, 1, 4}[tastes.below(4)];
      menu_.insert(menu_.end(), weight * factor, action);
    }
    menu_.insert(menu_.end(), 200, &player::work_on_blocks);
    for (CUstream& each : spare_streams_) RELAXED(cuStreamCreate(&each, CU_STREAM_NON_BLOCKING));
    RELAXED(cuStreamCreate(&launch_stream_, CU_STREAM_NON_BLOCKING));
    for (int i = 0; i < 3; ++i) tracks_.push_back(new_track());
    add_track(CU_STREAM_PER_THREAD);
    if (shared.has_legacy_stream()) add_track(CU_STREAM_LEGACY);
  }

  /// Ends with everything freed and destroyed, and without waiting for any of it.
  void play(std::size_t steps) {
    for (; steps > 0; --steps) step();
    for (const auto& each : tracks_) each->free_all();
    while (!families_.empty()) destroy_graph();
    for (const auto& each : tracks_) {
      if (is_created(each->stream)) RELAXED(cuStreamDestroy(each->stream));
    }
    for (CUstream each : spare_streams_) RELAXED(cuStreamDestroy(each));
    RELAXED(cuStreamDestroy(launch_stream_));
  }

 private:
  using action_type = void (player::*)();

  static std::vector<std::pair<action_type, std::size_t>> repertoire() {
    return {{&player::burst, 3},       {&player::free_sync, 2},       {&player::send, 6},
            {&player::receive, 6},     {&player::synchronize, 2},     {&player::stall, 2},
            {&player::flush, 2},       {&player::replace_stream, 8},  {&player::trim, 1},
            {&player::check_limit, 2}, {&player::replace_subject, 1}, {&player::capture, 8},
            {&player::launch, 10},     {&player::multiply_graph, 4},  {&player::destroy_graph, 8},
            {&player::set_limit, 1},   {&player::validate, 2},        {&player::pause, 2}};
  }

  void step() {
    ++program_.counts.operations;
    (this->*random_.pick(menu_))();
    require(thread_capture_mode() == CU_STREAM_CAPTURE_MODE_GLOBAL, "the capture mode changed");
  }

  track& any_track() { return *random_.pick(tracks_); }

  // Graphs are launched only in the context that captured them.
  CUstream launch_stream() {
    const track& chosen = any_track();
    return chosen.other_context == nullptr ? chosen.stream : launch_stream_;
  }

  // Blocks

  void work_on_blocks() { step_on_blocks(program_, random_, tracks_); }

  // Enough traffic for the stream to earn a cache, and at times enough blocks to overflow it.
  void burst() {
    track& busy = any_track();
    const auto source = program_.pick_subject(random_);
    const std::size_t bytes = std::min(program_.pick_size(random_), 256 * kib);
    const std::size_t most = busy.blocks.size() + (random_.one_in(4) ? 40 : 2);
    const std::size_t least = busy.blocks.size();
    for (int i = 0; i < 48 && busy.allocate(source, bytes, 256, false); ++i) {
      if (busy.blocks.size() < most) continue;
      while (busy.blocks.size() > least) busy.free(random_.take(busy.blocks));
    }
  }

  void free_sync() {
    track& home = any_track();
    if (!home.blocks.empty()) home.free_sync(random_.take(home.blocks));
  }

  void send() {
    track& home = any_track();
    if (!home.blocks.empty()) home.send(random_.take(home.blocks));
  }

  void receive() { any_track().receive(); }

  // Streams

  static bool is_created(CUstream stream) {
    return stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD;
  }

  void add_track(CUstream stream) {
    tracks_.push_back(std::make_unique<track>(program_, random_, stream));
  }

  std::unique_ptr<track> new_track() {
    const bool blocking = random_.one_in(4);
    const bool is_other = program_.has_other_context && random_.one_in(3);
    CUcontext context = is_other ? program_.work.other_context() : nullptr;
    const in_context home(context);
    CUstream made = nullptr;
    RELAXED(cuStreamCreate(&made, blocking ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING));
    std::erase(blocking_, made);
    if (blocking) blocking_.push_back(made);
    auto result = std::make_unique<track>(program_, random_, made);
    result->other_context = context;
    return result;
  }

  void synchronize() { any_track().synchronize(); }
  void stall() { program_.work.stall(any_track().stream); }

  // The new stream is likely to get the handle of the old one, whose work is still queued.
  void replace_stream() {
    std::unique_ptr<track>& dying = random_.pick(tracks_);
    if (!is_created(dying->stream)) return;
    while (!dying->blocks.empty() && random_.one_in(4)) dying->send(random_.take(dying->blocks));
    dying->free_all();
    RELAXED(cuStreamDestroy(dying->stream));
    dying = new_track();
  }

  // Resources

  void flush() {
    const auto source = program_.pick_subject(random_);
    watchdog::watch("flush", waits::never, [&] { source->flush(any_track().stream); });
  }

  void trim() {
    const auto source = program_.pick_subject(random_);
    const std::size_t keep = random_.one_in(2) ? 0 : random_.below(16 * mib);
    watchdog::watch("trim", waits::maybe, [&] { source->trim(keep); });
    ++program_.counts.trims;
  }

  void check_limit() {
    const auto source = program_.pick_subject(random_);
    const statistics now = watchdog::watch("stats", waits::never, [&] { return source->stats(); });
    require(!source->is_arena() || now.peak_reserved_bytes <= source->limit,
            "an arena has reserved more than its limit");
    require(!source->budget || source->budget->reserved_bytes() <= source->budget->limit(),
            "arenas exceed their budget");
    require(program_.threads > 1 || now.used_bytes >= source->live_bytes,
            "used_bytes is less than the live blocks");
  }

  // Only a limit below the reserved bytes gives the right to wait.
  void set_limit() {
    const auto source = program_.pick_subject(random_);
    if (!source->is_arena() || source->limit == unlimited) return;
    const std::size_t bytes = source->limit >> (random_.one_in(2) ? 0 : random_.below(3));
    const bool fits = bytes == source->limit ||
                      (program_.threads == 1 && bytes >= source->stats().reserved_bytes);
    watchdog::watch("set_limit", fits ? waits::never : waits::maybe,
                    [&] { source->set_limit(bytes); });
    source->present_limit = bytes;
  }

  void validate() {
    if (program_.threads > 1) return;
    const auto source = program_.pick_subject(random_);
    watchdog::watch("validate", waits::never, [&] { source->validate(); });
  }

  // A capture may be open meanwhile.
  void pause() {
    const auto source = program_.pick_subject(random_);
    if (!program_.may_pause(*source)) return;
    // Or the copies would take most of the time.
    if (source->stats().used_bytes > (random_.one_in(8) ? 96 : 12) * mib) return;
    const device_arena& arena = source->pages();
    watchdog::watch("pause", waits::maybe, [&] { arena.pause(); });
    ++program_.counts.pauses;
    require(arena.stats().reserved_bytes == 0, "a paused arena has pages");
    track& any = any_track();
    require(throws_saying<error>(
                [&] { (void)arena.allocate(any.stream, program_.pick_size(random_)); }, "paused"),
            "a paused arena allocates");
    while (!any.blocks.empty() && random_.one_in(2)) any.free_unused(random_.take(any.blocks));
    source->validate();
    // What it had before may be above a limit that was lowered since.
    source->set_limit(source->present_limit = source->limit);
    const host_copy copy = random_.one_in(2) ? host_copy::retain : host_copy::release;
    watchdog::watch("resume", waits::maybe, [&] { arena.resume(copy); });

    const track reader(program_, random_, launch_stream_);
    for (const auto& each : tracks_) {
      for (const block& kept : each->blocks) {
        if (kept.source != source || !kept.is_stamped || kept.is_off_limits) continue;
        require(kept.record->uses.finished(), "a pause did not wait for a block's work");
        require(reader.has_its_stamp(kept), "a pause has lost a block's contents");
      }
    }
  }

  void replace_subject() {
    if (random_.one_in(2)) program_.replace_subject(random_);
  }

  // Graphs

  void capture() {
    if (std::exchange(capturing_, true)) return;
    std::unique_ptr<track> origin = random_.take(tracks_);
    const bool blocking = !is_created(origin->stream) ||
                          std::ranges::find(blocking_, origin->stream) != blocking_.end();
    if (origin->stream != CU_STREAM_LEGACY && origin->other_context == nullptr &&
        (!blocking || program_.captures_blocking_streams())) {
      std::unique_ptr<track> blocked = blocking ? set_aside_legacy_stream() : nullptr;
      capture_on(*origin, blocked.get());
      if (blocked) {
        blocked->takes_work = true;
        tracks_.push_back(std::move(blocked));
      }
    }
    tracks_.push_back(std::move(origin));
    capturing_ = false;
  }

  std::unique_ptr<track> set_aside_legacy_stream() {
    const auto found = std::ranges::find(tracks_, CU_STREAM_LEGACY, &track::stream);
    if (found == tracks_.end()) return nullptr;
    std::unique_ptr<track> legacy = std::move(*found);
    tracks_.erase(found);
    legacy->takes_work = false;
    return legacy;
  }

  void capture_on(track& origin, track* blocked) {
    const bool grouped = random_.one_in(3);
    auto family = std::make_unique<graph_family>(
        program_, random_, grouped ? group_turns_ : std::make_shared<turnstile>(),
        grouped ? group_number_ : 0);
    const auto step_beside = [&] {
      if (blocked == nullptr || random_.one_in(2)) return step();
      if (!blocked->blocks.empty()) blocked->free(random_.take(blocked->blocks));
      allocate_any(program_, random_, *blocked);
    };
    random_capture{program_,       random_, origin,
                   spare_streams_, *family, grouped ? &group_ : nullptr,
                   step_beside}
        .run();
    if (random_.one_in(2)) use_spare_stream();
    if (family->empty()) return;
    if (!origin.blocks.empty() && random_.one_in(3)) family->attach(random_.pick(origin.blocks));
    if (family->owned && !families_.empty() && families_.back()->owned && random_.one_in(2)) {
      families_.back()->launch(launch_stream());
      family->take_over(*families_.back());
      if (families_.back()->empty()) families_.pop_back();
    }
    if (random_.one_in(2)) family->launch(launch_stream());
    families_.push_back(std::move(family));
    while (families_.size() > 4) destroy_graph();
  }

  // An event on a stream that was a branch says nothing about the work before the capture.
  void use_spare_stream() {
    track spare(program_, random_, random_.pick(spare_streams_));
    allocate_any(program_, random_, spare);
    spare.free_all();
  }

  void launch() {
    if (!families_.empty()) random_.pick(families_)->launch(launch_stream());
  }

  void multiply_graph() {
    if (!families_.empty()) random_.pick(families_)->multiply();
  }

  void destroy_graph() {
    if (families_.empty()) return;
    std::unique_ptr<graph_family> family = random_.take(families_);
    if (random_.one_in(3)) family->launch(launch_stream());
    family->destroy_one(launch_stream());
    if (!family->empty()) families_.push_back(std::move(family));
  }

  program& program_;
  dice random_;
  std::vector<action_type> menu_;
  tracks tracks_;
  std::vector<CUstream> blocking_;
  std::array<CUstream, 3> spare_streams_{};
  CUstream launch_stream_ = nullptr;
  bool capturing_ = false;
  std::vector<std::unique_ptr<graph_family>> families_;
  scratch_group group_;
  int group_number_ = ++program_.groups;
  std::shared_ptr<turnstile> group_turns_ = std::make_shared<turnstile>();
};

}  // namespace holdfast::test::model
