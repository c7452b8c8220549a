// What the soak's tenants share, and blocks whose every word is known.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <holdfast/holdfast.hpp>

#include "soak/logbook.hpp"
#include "support/support.hpp"

namespace holdfast::test::soak {

using word = std::uint32_t;

/// Its words count up from `first`, so a page in the wrong place shows too.
struct block {
  buffer<word> words;
  word first;
};

class server {
 public:
  /// What stands for a MiB. The simulated driver runs its kernels on the CPU.
  const std::size_t unit = sim::active() ? 32 * kib : mib;
  const budget shared{10 * kib * unit};
  const pinned_arena host;
  logbook log;

  server() { wrong_[0] = 0; }

  word new_pattern() { return patterns_ += 0x9e3779b1; }

  block make(stream_ref on, const device_arena& arena, std::size_t bytes) {
    block made{log.allocations.time([&] { return buffer<word>(on, arena, bytes / sizeof(word)); }),
               new_pattern()};
    launch_count(on, made.words.data(), made.first, static_cast<word>(made.words.size()));
    return made;
  }

  void check(stream_ref on, const word* words, word first, std::size_t count) {
    launch_check_count(on, words, first, static_cast<word>(count), wrong_.data());
  }
  void check(stream_ref on, const block& made) {
    check(on, made.words.data(), made.first, made.words.size());
  }

  /// Checks the block on its own stream, and frees it.
  void retire(block&& made) {
    const block dying = std::move(made);
    check(dying.words.stream(), dying);
  }

  bool has_seen_wrong_word() { return std::atomic_ref(wrong_[0]) != 0; }

 private:
  std::atomic<word> patterns_{0};
  const stream stream_;
  pinned_buffer<word> wrong_{stream_, pinned_arena(), 1};
};

}  // namespace holdfast::test::soak
