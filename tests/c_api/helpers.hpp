#pragma once

#include <holdfast/holdfast.h>

#include <memory>
#include <stdexcept>

#include <holdfast/core/stream.hpp>

#include "support/support.hpp"

namespace holdfast::test {

using owned_resource = std::unique_ptr<holdfast_resource, decltype(&holdfast_destroy)>;

inline void succeed(holdfast_status status) {
  if (status != HOLDFAST_OK) throw std::runtime_error(holdfast_last_error());
}

inline owned_resource create(int memory = HOLDFAST_DEVICE, int strategy = HOLDFAST_ARENA,
                             size_t limit = 0, const holdfast_budget* budget = nullptr) {
  const holdfast_options options{memory, strategy, 0, limit, 0, budget};
  holdfast_resource* made = nullptr;
  succeed(holdfast_create(&options, &made));
  return {made, holdfast_destroy};
}

inline holdfast_resource* default_of(int device) {
  holdfast_resource* found = nullptr;
  succeed(holdfast_default(device, &found));
  return found;
}

inline void* allocate(holdfast_resource* from, CUstream stream, size_t bytes) {
  void* block = nullptr;
  succeed(holdfast_allocate(from, stream, bytes, 0, &block));
  return block;
}

inline holdfast_statistics stats_of(holdfast_resource* resource) {
  holdfast_statistics now{};
  succeed(holdfast_stats(resource, &now));
  return now;
}

}  // namespace holdfast::test
