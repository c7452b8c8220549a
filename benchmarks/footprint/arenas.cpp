// holdfast's arenas as contenders.
#include <cstddef>
#include <memory>
#include <vector>

#include <holdfast/arena/arena.hpp>

#include "footprint/contender.hpp"
#include "harness/gpu.hpp"

namespace bench::footprint {
namespace {

/// Keeps a pinned arena that grows without bound from taking all of the host's memory. It is well
/// above what the goals allow.
constexpr std::size_t pinned_limit = 2 * gib;

template <class Arena>
class arena_source : public source {
 public:
  explicit arena_source(std::size_t limit,
                        holdfast::arena_backing backing = holdfast::arena_backing::automatic)
      : arena_({.limit = limit != 0 ? limit : holdfast::unlimited, .backing = backing}) {}

  void* allocate(CUstream stream, std::size_t bytes) override {
    return arena_.allocate(stream, bytes);
  }
  void deallocate(CUstream stream, const block& freed) override {
    arena_.deallocate(stream, freed.pointer, freed.bytes);
  }
  void trim() override { arena_.trim(); }
  reserved_bytes reserved() const override {
    const holdfast::statistics figures = arena_.stats();
    return {figures.reserved_bytes, figures.peak_reserved_bytes};
  }

 protected:
  const Arena& arena() const { return arena_; }

 private:
  Arena arena_;
};

using device_source = arena_source<holdfast::device_arena>;

class bound_source : public device_source {
 public:
  using device_source::device_source;

  void* allocate(CUstream stream, std::size_t bytes) override {
    return arena().allocate_bound(stream, bytes);
  }
  void deallocate(CUstream /*stream*/, const block& freed) override {
    arena().deallocate_bound(freed.pointer);
  }
};

}  // namespace

std::vector<contender> arenas() {
  using made = std::unique_ptr<source>;
  return {
      {"device_arena", suits_device,
       [](std::size_t limit) -> made { return std::make_unique<device_source>(limit); }},
      {"bound_arena", [](const workload& work) { return suits_device(work) && work.streams == 1; },
       [](std::size_t limit) -> made { return std::make_unique<bound_source>(limit); }},
      {"classic_arena", [](const workload& work) { return work.name.starts_with("growing/"); },
       [](std::size_t limit) -> made {
         return std::make_unique<device_source>(limit, holdfast::arena_backing::classic);
       }},
      {"pinned_arena", [](const workload& work) { return work.kind != memory::device; },
       [](std::size_t limit) -> made {
         return std::make_unique<arena_source<holdfast::pinned_arena>>(limit != 0 ? limit
                                                                                  : pinned_limit);
       }},
  };
}

}  // namespace bench::footprint
