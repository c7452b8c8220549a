// A pause and a resume of an arena, beside the driver calls that they need. The time is for both.
#pragma once

#include <holdfast/holdfast.hpp>

#include <cstddef>
#include <string>
#include <vector>

#include "harness/bare_pages.hpp"
#include "harness/suite.hpp"

namespace bench {

/// The counter "pause_ns" is the first half. There are as many cycles as make 12 GiB, or one.
template <class Pause, class Resume>
result time_cycles(std::size_t bytes, const Pause& pause, const Resume& resume) {
  std::vector<double> pauses;
  std::vector<double> cycles;
  for (std::size_t moved = 0; moved < 12 * gib; moved += bytes) {
    const stopwatch watch;
    pause();
    pauses.push_back(watch.seconds());
    resume();
    cycles.push_back(watch.seconds());
  }
  result measured = summarize(cycles);
  measured.counters["pause_ns"] = 1e9 * median(pauses);
  return measured;
}

/// The arena is full of blocks of 32 MiB.
inline result pause_arena(std::size_t bytes, holdfast::contents what, holdfast::host_copy copy) {
  const holdfast::device_arena arena;
  std::vector<holdfast::buffer<std::byte>> blocks;
  while (blocks.size() < bytes / (32 * mib)) blocks.emplace_back(shared_stream(0), arena, 32 * mib);
  if (copy == holdfast::host_copy::retain) {
    arena.pause(what);
    arena.resume(copy);
  }
  return time_cycles(bytes, [&] { arena.pause(what); }, [&] { arena.resume(copy); });
}

/// The same GiB goes back and forth, which is as fast and spares pinning the rest.
inline result bare_copies(std::size_t bytes) {
  CUstream stream = shared_stream(0);
  const device_buffer device(gib);
  const holdfast::pinned_buffer<std::byte> host(stream, holdfast::pinned_arena(), gib);
  const auto copy = [&](const void* to, const void* from) {
    for (std::size_t done = 0; done < bytes; done += gib) {
      BENCH_CU(cuMemcpyAsync, address_of(to), address_of(from), gib, stream);
    }
    BENCH_CU(cuStreamSynchronize, stream);
  };
  return time_cycles(
      bytes, [&] { copy(host.data(), device.at(0)); }, [&] { copy(device.at(0), host.data()); });
}

inline result bare_mapping(std::size_t bytes, std::size_t page_size) {
  bare_pages pages(bytes);
  pages.extend(bytes, page_size);
  return time_cycles(bytes, [&] { pages.unmap(); }, [&] { pages.extend(bytes, page_size); });
}

inline void add_pauses(suite& all) {
  using holdfast::contents;
  using holdfast::host_copy;
  for (const std::size_t bytes : {4 * gib, 32 * gib}) {
    const std::string size = std::to_string(bytes / gib) + "GiB";
    const auto add = [&](const std::string& workload, contents what, host_copy copy) {
      all.add(workload + size, "device_arena", [=] { return pause_arena(bytes, what, copy); });
    };
    add("pause_kept/", contents::keep, host_copy::release);
    add("pause_retained/", contents::keep, host_copy::retain);
    all.add("pause_retained/" + size, "bare_copies", [=] { return bare_copies(bytes); });
    add("pause_discarded/", contents::discard, host_copy::release);
    // An arena's largest pages, and one page for each block.
    for (const std::size_t page : {16U, 32U}) {
      all.add("pause_discarded/" + size, "bare_" + std::to_string(page) + "MiB_pages",
              [=] { return bare_mapping(bytes, page * mib); });
    }
  }
}

}  // namespace bench
