// The address space. All memory is the host's, committed when first touched.
#pragma once

#include <memory>

#include "driver.hpp"

namespace holdfast::sim {

/// Who may touch memory: an entry for each device, then one for the host.
using grants = std::array<CUmemAccess_flags, max_devices + 1>;

/// What a pool, a physical allocation or a plain allocation is made of.
struct placement {
  enum class kind { device, pinned, managed } type = kind::device;
  CUdevice device = 0;

  budget& memory() const;
};

struct pool;

/// One allocation, registration, mapping or pool block.
struct region {
  enum class kind { plain, registered, mapped, pool_block, graph_block } type = kind::plain;
  std::size_t size = 0;
  placement where{};
  context* ctx = nullptr;            // Whose reset destroys it, if any.
  std::shared_ptr<grants> access{};  // Null where the context's rules apply.
  std::shared_ptr<pool> owner{};
  std::shared_ptr<void> pages{};  // A mapping's physical allocation.
  int file = -1;                  // A shareable pool's, which holds the block at `file_offset`.
  std::size_t file_offset = 0;
  std::uint64_t pending_free = 0;  // Identifies the free that a pool block is waiting for.
  bool freed = false;              // The program has called free.
  bool usable = true;              // That free has not run yet.
};

using region_map = std::map<CUdeviceptr, region>;
inline region_map& regions() { return the<region_map>(); }

inline void* host_pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }
inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

/// The region that contains `address`, or null.
region_map::value_type* find_region(CUdeviceptr address);
/// Whether one region or adjacent mappings hold the range, and `writer`, if any, may write it.
bool is_backed(CUdeviceptr address, std::size_t size, const context* writer = nullptr);
bool is_reserved(CUdeviceptr address, std::size_t size);

/// Finds addresses for `added`, aligned to 512 bytes. Charges no budget.
CUdeviceptr create_region(region added);
void destroy_region(CUdeviceptr address);
void destroy_allocations(context& ctx);

placement pinned_placement(const CUmemLocation& location);
std::size_t grant_index(const CUmemLocation& location);
void set_preferred_location(CUdeviceptr address, std::size_t size, CUmemLocation location);
void forget_locations(CUdeviceptr address, std::size_t size);

CUmemoryPool pool_handle(const pool& owner);
void free_pool_block_now(CUdeviceptr address);
/// Brings every pool down to its release threshold.
void shrink_pools();

void count_regions(live_objects& live);
std::uint64_t physical_address_of(CUdeviceptr address);
void count_reservations(live_objects& live);
void count_pools(live_objects& live);

}  // namespace holdfast::sim
