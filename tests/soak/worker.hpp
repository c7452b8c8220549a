// One thread that serves a tenant's requests.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "model/dice.hpp"
#include "soak/tenant.hpp"

namespace holdfast::test::soak {

class worker {
 public:
  worker(server& shared, tenant& employer, unsigned seed)
      : server_(shared), tenant_(employer), random_(seed) {}

  void serve_request() {
    const auto admitted = tenant_.admit_request();
    std::optional<stream> short_lived;
    if (random_.one_in(2)) {
      short_lived.emplace();
      server_.log.count(logbook::short_stream);
    }
    const stream_ref on = short_lived ? *short_lived : own_;
    try {
      work_on_small_blocks(on);
      if (random_.one_in(8)) work_on_large_block(on);
      if (random_.one_in(4)) grow_cache();
      if (random_.one_in(8)) capture();
      if (graph_) launch(on);
    } catch (const out_of_memory&) {
      server_.log.count(logbook::refusal);
    }
    // The host runs some requests ahead, and a short-lived stream dies with its work still queued.
    order(on, pace_);
    if (random_.one_in(4)) pace_.synchronize();
  }

  void retire_all() {
    while (!survivors_.empty()) server_.retire(random_.take(survivors_));
    if (!cache_.empty()) check_cache(own_);
  }

 private:
  /// Log-uniform.
  std::size_t size_between(std::size_t least, std::size_t most) {
    const double share = static_cast<double>(random_.below(1024)) / 1024;
    const double ratio = static_cast<double>(most) / static_cast<double>(least);
    return static_cast<std::size_t>(static_cast<double>(least) * std::pow(ratio, share));
  }

  block make(stream_ref on, std::size_t least, std::size_t most) {
    return server_.make(on, tenant_.arena, size_between(least, most));
  }

  void work_on_small_blocks(stream_ref on) {
    std::vector<block> live;
    for (int i = 0; i < 40; ++i) {
      live.push_back(make(on, 256, 2 * server_.unit));
      while (live.size() > 1 + random_.below(8)) server_.retire(random_.take(live));
    }
    order(on, side_);
    server_.check(side_, live.front());
    live.front().words.record_use(side_);

    survivors_.push_back(random_.take(live));
    survivors_.back().words.set_stream(own_);
    if (survivors_.size() > 64) server_.retire(random_.take(survivors_));
    while (!live.empty()) server_.retire(random_.take(live));
  }

  void work_on_large_block(stream_ref on) {
    block large = make(on, 16 * server_.unit, 512 * server_.unit);
    server_.log.count(logbook::large_block);
    if (random_.one_in(sim::active() ? 1 : 16) && is_stitched(large))
      server_.log.count(logbook::stitched_block);
    random_.one_in(2) ? tenant_.keep(std::move(large)) : server_.retire(std::move(large));
  }

  // A snapshot shows each page once, at its first address.
  bool is_stitched(const block& large) const {
    return std::ranges::none_of(tenant_.arena.snapshot(), [&](const snapshot_entry& entry) {
      return device_pointer(large.words.data()) - entry.address < entry.bytes;
    });
  }

  void check_cache(stream_ref on) {
    server_.check(on, cache_.data(), cache_pattern_, cache_.size());
  }

  void grow_cache() {
    const std::size_t old_size = cache_.size();
    const std::size_t added = size_between(server_.unit, 64 * server_.unit) / sizeof(word);
    if (old_size + added > most_cached_) return start_new_session();
    cache_.resize(old_size + added);
    launch_count(own_, cache_.data() + old_size, cache_pattern_ + static_cast<word>(old_size),
                 static_cast<word>(added));
    server_.log.count(logbook::growth);
  }

  // The graph's launches may still be reading the pages that go.
  void start_new_session() {
    check_cache(own_);
    graph_ = {};
    cache_.resize(cache_.size() / 16);
    cache_.shrink_to_fit();
    server_.log.count(logbook::shrinking);
  }

  // There are two shapes, so only some updates can be made in place.
  void capture() {
    block weights = make(own_, 4 * kib, 4 * server_.unit);
    graph newer = graph::capture(own_, [&] {
      block input = make(own_, 4 * kib, 16 * server_.unit);
      for (std::size_t layers = 2 + random_.below(2); layers > 0; --layers) {
        server_.retire(std::exchange(input, make(own_, 4 * kib, 16 * server_.unit)));
      }
      server_.retire(std::move(input));
      server_.retire(std::move(weights));
      if (cache_.empty()) return;
      cache_.attach(own_);
      check_cache(own_);
    });
    server_.log.count(logbook::capture);
    if (graph_ && random_.one_in(2)) {
      graph_.update(std::move(newer));
      server_.log.count(logbook::update);
    } else {
      graph_ = std::move(newer);
    }
  }

  void launch(stream_ref on) {
    order(own_, on);
    graph_.launch(on);
    server_.log.count(logbook::launch);
  }

  server& server_;
  tenant& tenant_;
  model::dice random_;
  const stream own_;
  const stream side_;
  const stream pace_;
  std::vector<block> survivors_;
  const std::size_t most_cached_ = 256 * server_.unit / sizeof(word);
  const word cache_pattern_ = server_.new_pattern();
  growable_buffer<word> cache_{own_, tenant_.arena, most_cached_};
  graph graph_;
};

}  // namespace holdfast::test::soak
