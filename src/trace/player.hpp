// Issues a recording's calls to one resource, in the file's order, from one thread.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <holdfast/core/stream.hpp>

#include "trace.hpp"

namespace holdfast::trace {

template <class Resource>
class player {
 public:
  player(const recording& trace, Resource& resource, int device)
      : trace_(trace), resource_(resource), handover_(device), pointers_(trace.blocks.size()) {
    for (std::size_t i = 0; i < trace.streams.size(); ++i) streams_.emplace_back(device);
  }
  player(const player&) = delete;
  player& operator=(const player&) = delete;
  ~player() {
    driver::guarded([&] { free_the_rest(); });
  }

  /// The host time of all calls. `progress` hears now and then how many are done.
  std::chrono::nanoseconds play(const std::function<void(std::size_t)>& progress) {
    constexpr std::size_t batch = 4096;
    std::chrono::nanoseconds total{};
    std::size_t done = 0;
    try {
      while (done < trace_.calls.size()) {
        const std::size_t end = std::min(done + batch, trace_.calls.size());
        const auto start = std::chrono::steady_clock::now();
        for (; done < end; ++done) issue(trace_.calls[done]);
        total += std::chrono::steady_clock::now() - start;
        progress(done);
      }
    } catch (const std::exception& e) {
      throw std::runtime_error("call " + std::to_string(done) + ": " + e.what());
    }
    free_the_rest();
    return total;
  }

 private:
  void issue(const call& c) {
    if (c.op == operation::allocate) {
      const std::size_t alignment = trace_.blocks[c.block].alignment;
      pointers_[c.block] = c.stream == none
                               ? resource_.allocate_sync(c.bytes, alignment)
                               : resource_.allocate(streams_[c.stream], c.bytes, alignment);
    } else if (c.op == operation::free) {
      free_on(c.stream, c.block);
    } else if (c.op == operation::trim) {
      resource_.trim(c.bytes);
    }
  }

  std::uint32_t home_of(std::size_t index) const {
    return trace_.calls[trace_.blocks[index].allocated].stream;
  }

  void free_on(std::uint32_t to, std::size_t index) {
    // A correct program ordered a free after its allocation, but a trace does not say how.
    if (const std::uint32_t from = home_of(index); from != none && from != to) {
      handover_.record(streams_[from]);
      to == none ? handover_.synchronize() : handover_.precede(streams_[to]);
    }
    const block& b = trace_.blocks[index];
    void* const pointer = std::exchange(pointers_[index], nullptr);
    to == none ? resource_.deallocate_sync(pointer, b.bytes, b.alignment)
               : resource_.deallocate(streams_[to], pointer, b.bytes, b.alignment);
  }

  void free_the_rest() {
    for (std::size_t i = 0; i < pointers_.size(); ++i) {
      if (pointers_[i] != nullptr) free_on(home_of(i), i);
    }
    for (const stream& s : streams_) s.synchronize();
  }

  const recording& trace_;
  Resource& resource_;
  std::vector<stream> streams_;
  event handover_;
  std::vector<void*> pointers_;
};

}  // namespace holdfast::trace
