// What a generator writes a workload with: seeded choices, and operations that keep its totals.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "footprint/workload.hpp"

namespace bench::footprint {

struct size_range {
  std::size_t least;
  std::size_t most;
};

/// The standard's distributions differ between libraries, so only its engine is used.
class builder {
 public:
  builder(std::string name, std::uint64_t seed) : random_(seed) {
    made_.name = std::move(name);
    made_.seed = seed;
  }

  /// Uniform, with both ends included.
  std::size_t between(std::size_t least, std::size_t most) {
    return least + random_() % (most - least + 1);
  }

  /// Log-uniform, and a multiple of 256.
  std::size_t size_in(size_range sizes) {
    const double fraction = std::ldexp(static_cast<double>(random_() >> 11), -53);
    const auto least = static_cast<double>(sizes.least);
    const double bytes = least * std::pow(static_cast<double>(sizes.most) / least, fraction);
    return static_cast<std::size_t>(std::ceil(bytes / 256)) * 256;
  }

  /// Returns the block's slot.
  std::size_t allocate(std::size_t bytes, std::size_t stream = 0, std::size_t tenant = 0) {
    made_.operations.emplace_back(allocate_block{made_.slots, bytes, use(stream), tenant});
    made_.tenants = std::max(made_.tenants, tenant + 1);
    sizes_.push_back(bytes);
    live_bytes_ += bytes;
    made_.peak_live_bytes = std::max(made_.peak_live_bytes, live_bytes_);
    return made_.slots++;
  }

  void free(std::size_t slot, std::size_t stream = 0) {
    made_.operations.emplace_back(free_block{slot, use(stream)});
    live_bytes_ -= sizes_[slot];
  }

  /// Frees one of `slots`, and removes it from them.
  void free_any(std::vector<std::size_t>& slots, std::size_t stream = 0) {
    std::swap(slots[between(0, slots.size() - 1)], slots.back());
    free(slots.back(), stream);
    slots.pop_back();
  }

  void free_all(std::vector<std::size_t>& slots, std::size_t stream = 0) {
    while (!slots.empty()) free_any(slots, stream);
  }

  void order(std::size_t earlier, std::size_t later) {
    made_.operations.emplace_back(order_streams{use(earlier), use(later)});
  }
  void wait(std::size_t stream = 0) { made_.operations.emplace_back(wait_for_stream{use(stream)}); }
  void delay(std::size_t stream, std::chrono::microseconds time) {
    made_.operations.emplace_back(delay_stream{use(stream), time});
  }

  void set_memory(memory kind) { made_.kind = kind; }
  void set_device_room(std::size_t bytes) { made_.device_room = bytes; }

  std::size_t live_bytes() const { return live_bytes_; }
  std::size_t peak_live_bytes() const { return made_.peak_live_bytes; }

  workload finish() && { return std::move(made_); }

 private:
  std::size_t use(std::size_t stream) {
    made_.streams = std::max(made_.streams, stream + 1);
    return stream;
  }

  std::mt19937_64 random_;
  workload made_;
  std::vector<std::size_t> sizes_;
  std::size_t live_bytes_ = 0;
};

}  // namespace bench::footprint
