// Every allocator workload's name and parameters. A contender joins with one call.
#pragma once

#include <cstddef>
#include <string>

#include "harness/suite.hpp"
#include "workloads/allocator.hpp"
#include "workloads/churn.hpp"
#include "workloads/first_pinned.hpp"
#include "workloads/handoff.hpp"
#include "workloads/pairs.hpp"
#include "workloads/queries.hpp"
#include "workloads/replay.hpp"
#include "workloads/tail.hpp"

namespace bench {

inline constexpr std::size_t small_block = 4 * kib;

template <allocator A>
void add_small_pairs(suite& all, const std::string& name) {
  all.add("pair/4KiB", name, [] { return pair<A>(room_for(0), small_block, 1); });
  all.add("pair/4KiB_16threads", name, [] { return pair<A>(room_for(0), small_block, 16); });
}

/// The workloads that also tell the ways of calling one allocator apart.
template <allocator A>
void add_main_workloads(suite& all, const std::string& name) {
  constexpr std::size_t large = 64 * mib;
  add_small_pairs<A>(all, name);
  all.add("pair/64MiB", name, [] { return pair<A>(room_for(large), large, 1); });
  all.add("pair/64MiB_16threads", name, [] { return pair<A>(room_for(16 * large), large, 16); });

  all.add("churn/1000", name, [] { return churn<A>({1'000, 16 * mib}); });
  all.add("churn/1000_16threads", name, [] { return churn<A>({1'000, mib, 16}); });
  all.add("churn/100000", name, [] { return churn<A>({100'000, 64 * kib}); });

  for (const trace& each : all.traces()) {
    all.add("trace_warm/" + each.name, name, [&each] { return warm_replay<A>(each); });
  }
}

template <allocator A>
void add_traces_from_empty(suite& all, const std::string& name) {
  for (const trace& each : all.traces()) {
    if constexpr (grows<A>) {
      all.add("trace_cold/" + each.name, name, [&each] { return cold_replay<A>(each); });
      all.add("trace_footprint/" + each.name, name, [&each] { return footprint<A>(each); });
    }
    all.add("trace_limit/" + each.name, name, [&each] { return limited_replay<A>(each, 1.03); });
  }
}

template <allocator A>
void add_first_churn(suite& all, const std::string& name) {
  all.add("churn_first/1000", name, [] { return first_churn<A>({1'000, 16 * mib}); });
  all.add("churn_first/100000", name, [] { return first_churn<A>({100'000, 64 * kib}); });
}

/// The workloads that do not need an empty allocator.
template <allocator A>
void add_warm_workloads(suite& all, const std::string& name) {
  add_main_workloads<A>(all, name);
  const auto add_pair = [&](const std::string& label, std::size_t bytes) {
    all.add("pair/" + label, name, [bytes] { return pair<A>(room_for(bytes), bytes, 1); });
  };
  add_pair("256B", 256);
  add_pair("1MiB", mib);
  add_pair("256MiB", 256 * mib);
  add_pair("1GiB", gib);
  all.add("pair/4KiB_8streams", name, [] { return pair_over_streams<A>(small_block); });
  if constexpr (has_sync_calls<A>) {
    all.add("sync_pair/4KiB", name, [] { return sync_pair<A>(small_block); });
  }
  all.add("handoff/4KiB", name, [] { return handoff<A>(small_block); });

  all.add("churn/4MiB_16threads", name, [] { return churn<A>({1'000, 4 * mib, 16}); });
  all.add("churn/above_128MiB", name, [] { return churn<A>({16, gib, 1, 128 * mib}); });
  add_first_churn<A>(all, name);

  all.add("launch/1thread", name, [] { return pair_around_launch<A>(small_block, 1); });
  all.add("launch/4threads", name, [] { return pair_around_launch<A>(small_block, 4); });
  all.add("launch/16threads", name, [] { return pair_around_launch<A>(small_block, 16); });
}

template <allocator A>
void add_device_workloads(suite& all, const std::string& name) {
  add_warm_workloads<A>(all, name);
  add_traces_from_empty<A>(all, name);
  add_queries<A>(all, name);
}

template <allocator A>
void add_tail_workloads(suite& all, const std::string& name) {
  all.add("tail/64threads", name, [] { return tail<A>({.threads = 64}); });
  all.add("tail/98%_live", name, [] { return tail<A>(nearly_full()); });
  all.add("tail/beside_growth", name, [] { return tail<A>({}, grow<A>); });
  all.add("tail/beside_trim", name, [] { return tail<A>({}, grow_and_trim<A>); });
  all.add("tail/beside_graphs", name, [] { return tail<A>({}, make_and_destroy_graph<A>); });
}

/// Only for contenders that can allocate and free a million blocks in a second or so.
template <allocator A>
void add_million_block_churn(suite& all, const std::string& name) {
  all.add("churn/1000000", name, [] { return churn<A>({1'000'000, 64 * kib}); });
}

template <allocator A>
void add_pinned_pair(suite& all, const std::string& name) {
  const auto add = [&](const std::string& label, std::size_t bytes, std::size_t threads) {
    all.add("pinned_pair/" + label, name,
            [=] { return pair<A>({.up_front = 64 * mib + bytes}, bytes, threads); });
  };
  add("4KiB", small_block, 1);
  add("4KiB_16threads", small_block, 16);
  add("1MiB", mib, 1);
  add("16MiB", 16 * mib, 1);
  add("256MiB", 256 * mib, 1);
}

template <allocator A>
void add_first_pinned_block(suite& all, const std::string& name) {
  all.add("pinned_first/1GiB", name, [] { return first_pinned_block<A>(gib); });
}

/// The limit is a precaution: oversubscribed managed memory can hang a GPU.
template <allocator A>
void add_managed_pair(suite& all, const std::string& name) {
  all.add("managed_pair/4KiB", name,
          [] { return pair<A>({.up_front = 64 * mib, .limit = 512 * mib}, small_block, 1); });
}

}  // namespace bench
