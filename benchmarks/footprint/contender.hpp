// What the player needs from an allocator, and the allocators that it has.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "footprint/workload.hpp"

namespace bench::footprint {

struct block {
  void* pointer = nullptr;
  std::size_t bytes = 0;
  CUstream stream = nullptr;  ///< The one that allocated it.
  std::size_t tenant = 0;
};

struct reserved_bytes {
  std::size_t now = 0;
  std::size_t peak = 0;
};

/// One tenant's allocator. It starts empty.
class source {
 public:
  virtual ~source() = default;
  virtual void* allocate(CUstream stream, std::size_t bytes) = 0;
  virtual void deallocate(CUstream stream, const block& freed) = 0;
  virtual void trim() = 0;
  virtual reserved_bytes reserved() const = 0;
};

struct contender {
  std::string name;
  bool (*plays)(const workload&);
  /// `limit` is on reserved bytes, or 0.
  std::unique_ptr<source> (*make)(std::size_t limit);
  /// All tenants use the process's one allocator, and differ only in their streams.
  bool one_source = false;
};

inline bool suits_device(const workload& work) { return work.kind != memory::pinned; }

std::vector<contender> arenas();
contender driver_pool();
contender torch_expandable();

}  // namespace bench::footprint
