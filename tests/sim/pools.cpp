// Stream-ordered pools. Each block is a region of its own, reused for requests of the same size;
// what a pool has reserved is only a number.
#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>

#include "memory.hpp"
#include "pool_file.hpp"
#include "streams.hpp"

namespace holdfast::sim {

struct pool {
  CUmemoryPool handle = nullptr;  // Null once destroyed; its blocks keep it alive.
  CUmemPoolProps props{};
  placement where;
  bool is_default = false;
  bool is_exported = false;
  bool is_imported = false;
  std::size_t further_imports = 0;
  std::unique_ptr<pool_file> file;  // If it can be shared.
  std::shared_ptr<grants> access = std::make_shared<grants>();
  std::array<int, 3> reuse_policies{1, 1, 1};
  std::size_t threshold = 0;
  std::size_t reserved = 0;
  std::size_t peak_reserved = 0;
  std::size_t used = 0;
  std::size_t peak_used = 0;
  std::size_t pending = 0;  // Freed, but the stream has not got there.
  std::size_t cached = 0;   // Freed for good.
  // The id of the stream that may take the block (`any_stream` if cached), its size and address.
  std::set<std::tuple<std::uint64_t, std::size_t, CUdeviceptr>> reusable;
};

namespace {

constexpr std::size_t reserve_step = 32 * mib;
constexpr std::uint64_t any_stream = 0;

using pool_key = std::tuple<CUmemAllocationType, CUmemLocationType, int>;

struct pool_state {
  handle_table<CUmemoryPool, std::shared_ptr<pool>> pools;
  std::map<pool_key, CUmemoryPool> defaults;
  std::map<pool_key, CUmemoryPool> current;
};

pool_state& all_pools() { return the<pool_state>(); }

const std::shared_ptr<pool>& find_pool(CUmemoryPool handle) {
  require(handle != nullptr);
  if (!all_pools().pools.objects.contains(handle)) {
    ++the<machine>().violations;
    refuse(CUDA_ERROR_INVALID_VALUE);
  }
  return all_pools().pools[handle];
}

pool& use_pool(CUmemoryPool handle) {
  pool& p = *find_pool(handle);
  potentially_unsafe();
  return p;
}

void require_cuda_13() {
  require(the<machine>().driver_version >= 13000, CUDA_ERROR_NOT_SUPPORTED);
}

placement placement_of(const CUmemPoolProps& props) {
  const bool managed = props.allocType == CU_MEM_ALLOCATION_TYPE_MANAGED;
  const bool anywhere = managed && props.location.type == CU_MEM_LOCATION_TYPE_NONE;
  placement where = anywhere ? placement{} : pinned_placement(props.location);
  const auto require_support = [&](CUdevice_attribute attribute) {
    require(device_context(where.device).has(attribute), CUDA_ERROR_NOT_SUPPORTED);
  };
  require_support(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED);
  require(managed || props.allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
  if (managed) {
    require_cuda_13();

    require(props.maxSize == 0 && props.handleTypes == CU_MEM_HANDLE_TYPE_NONE);
    where.type = placement::kind::managed;
  } else if (props.location.type == CU_MEM_LOCATION_TYPE_HOST) {
    require_cuda_13();
    require_support(CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED);
    require(props.handleTypes == CU_MEM_HANDLE_TYPE_NONE);
  } else if (props.location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA) {
    require_support(CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED);
  }
  return where;
}

CUmemoryPool create_pool(const CUmemPoolProps& props, bool is_default) {
  const auto p = std::make_shared<pool>();
  p->props = props;
  p->where = placement_of(props);
  p->is_default = is_default;
  if (props.handleTypes != CU_MEM_HANDLE_TYPE_NONE) p->file = std::make_unique<pool_file>(props);
  if (p->where.type == placement::kind::managed) {
    p->access->fill(CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  } else {
    (*p->access)[grant_index(props.location)] = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  }
  return p->handle = all_pools().pools.add(p);
}

pool_key key_of(CUmemLocation location, CUmemAllocationType type) {
  const bool has_id = location.type == CU_MEM_LOCATION_TYPE_DEVICE ||
                      location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA;
  return {type, location.type, has_id ? location.id : 0};
}

pool_key key_of(CUdevice device) {
  return {CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_LOCATION_TYPE_DEVICE, device};
}

CUmemoryPool default_pool(const pool_key& key) {
  CUmemPoolProps props{};
  std::tie(props.allocType, props.location.type, props.location.id) = key;
  placement_of(props);
  CUmemoryPool& handle = all_pools().defaults[key];
  if (handle == nullptr) handle = create_pool(props, true);
  return handle;
}

CUmemoryPool current_pool(const pool_key& key) {
  const auto found = all_pools().current.find(key);
  return found != all_pools().current.end() ? found->second : default_pool(key);
}

void set_reserved(pool& p, std::size_t bytes) {
  p.where.memory().used += bytes - p.reserved;
  p.reserved = bytes;
  p.peak_reserved = std::max(p.peak_reserved, bytes);
}

void drop_cached(pool& p) {
  while (p.cached > 0) {
    const auto [taker, size, address] = p.reusable.extract(p.reusable.begin()).value();
    p.cached -= size;
    destroy_region(address);
  }
}

void trim(pool& p, std::size_t keep) {
  if (keep >= p.reserved) return;
  const std::size_t kept = round_up(std::max(keep, p.used + p.pending), reserve_step);
  if (kept < p.reserved) set_reserved(p, kept);
  if (p.used + p.pending + p.cached > p.reserved) drop_cached(p);
}

// At the limit, pending frees count as free: the driver would make the stream wait for them.
void make_room(pool& p, std::size_t size) {
  std::size_t limit = (p.reserved + p.where.memory().available()) / reserve_step * reserve_step;
  if (p.props.maxSize != 0 && p.props.maxSize < limit) {
    limit = round_up(p.props.maxSize, reserve_step);
  }
  require(size <= limit && p.used <= limit - size, CUDA_ERROR_OUT_OF_MEMORY);
  const std::size_t wanted = p.used + p.pending + size;
  if (wanted + p.cached > p.reserved) drop_cached(p);
  if (wanted > p.reserved) set_reserved(p, std::min(limit, round_up(wanted, reserve_step)));
}

CUdeviceptr reuse(pool& p, std::uint64_t taker, std::size_t size) {
  const auto found = p.reusable.lower_bound({taker, size, 0});
  if (found == p.reusable.end()) return 0;
  const auto [found_taker, found_size, address] = *found;
  if (found_taker != taker || found_size != size) return 0;
  p.reusable.erase(found);
  (taker == any_stream ? p.cached : p.pending) -= size;
  region& r = regions().at(address);
  r.pending_free = 0;
  r.freed = false;
  r.usable = true;
  return address;
}

CUdeviceptr create_block(const std::shared_ptr<pool>& p, region::kind type, std::size_t size) {
  region block{.type = type, .size = size, .where = p->where, .access = p->access, .owner = p};
  if (p->file) {
    block.file = p->file->descriptor();
    block.file_offset = p->file->append(size);
  }
  const CUdeviceptr address = create_region(block);
  if (p->where.type == placement::kind::managed) {
    set_preferred_location(address, size, p->props.location);
  }
  return address;
}

CUdeviceptr allocate(const std::shared_ptr<pool>& p, std::size_t size, const stream& s) {
  CUdeviceptr address = reuse(*p, s.id, size);
  if (address == 0) address = reuse(*p, any_stream, size);
  if (address == 0) {
    make_room(*p, size);
    address = create_block(p, region::kind::pool_block, size);
  }
  p->used += size;
  p->peak_used = std::max(p->peak_used, p->used);
  return address;
}

void cache(CUdeviceptr address, region& r) {
  const std::shared_ptr<pool> p = r.owner;
  r.usable = false;
  p->cached += r.size;
  p->reusable.emplace(any_stream, r.size, address);
  if (p->handle != nullptr) return;
  drop_cached(*p);
  trim(*p, 0);
}

void free_in_order(CUdeviceptr address, region& r, stream& s) {
  r.freed = true;
  r.pending_free = unique_id();
  r.owner->used -= r.size;
  r.owner->pending += r.size;
  r.owner->reusable.emplace(s.id, r.size, address);
  const auto complete = [address, taker = s.id, id = r.pending_free](context&) {
    const auto found = regions().find(address);
    if (found != regions().end() && found->second.pending_free == id) {
      region& block = found->second;
      block.owner->reusable.erase({taker, block.size, address});
      block.owner->pending -= block.size;
      cache(address, block);
    }
    return CUDA_SUCCESS;
  };
  enqueue(s, {.what = {.run = complete, .runs_after_fault = true}});
}

std::size_t& counter(pool& p, CUmemPool_attribute attribute) {
  switch (attribute) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD:
      return p.threshold;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT:
      return p.reserved;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH:
      return p.peak_reserved;
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT:
      return p.used;
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH:
      return p.peak_used;
    default:
      refuse(CUDA_ERROR_INVALID_VALUE);
  }
}

int* reuse_policy(pool& p, CUmemPool_attribute attribute) {
  const std::size_t index = attribute - CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES + 0UL;
  return index < p.reuse_policies.size() ? &p.reuse_policies[index] : nullptr;
}

struct shared_block {
  std::uint64_t file;
  std::size_t offset;
  std::size_t size;
};

}  // namespace

CUmemoryPool pool_handle(const pool& owner) { return owner.handle; }

void free_pool_block_now(CUdeviceptr address) {
  region& r = regions().at(address);
  r.freed = true;
  if (r.type == region::kind::graph_block) return;
  if (r.owner->is_imported) return destroy_region(address);
  r.owner->used -= r.size;
  cache(address, r);
}

void shrink_pools() {
  for (const auto& [handle, p] : all_pools().pools.objects) trim(*p, p->threshold);
}

void count_pools(live_objects& live) {
  for (const auto& [handle, p] : all_pools().pools.objects) live.pools += !p->is_default;
}

extern "C" {

CUresult cuMemPoolCreate(CUmemoryPool* out, const CUmemPoolProps* props) {
  return call(__func__, [&] {
    potentially_unsafe();
    required(out) = create_pool(required(props), false);
  });
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
  return call(__func__, [&] {
    pool& p = use_pool(handle);
    require(!p.is_default);
    if (p.further_imports > 0) {
      require(std::ranges::none_of(regions(), [&](auto& r) { return r.second.owner.get() == &p; }));
      --p.further_imports;
      return;
    }
    p.handle = nullptr;
    drop_cached(p);
    trim(p, 0);
    std::erase_if(all_pools().current, [&](const auto& entry) { return entry.second == handle; });
    all_pools().pools.objects.erase(handle);
  });
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t keep) {
  return call(__func__, [&] { trim(use_pool(handle), keep); });
}

// A memory node's block is freed with its node here, so nothing is left over.
CUresult cuDeviceGraphMemTrim(CUdevice /*device*/) {
  return call(__func__, [] { potentially_unsafe(); });
}

CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  return call(__func__, [&] {
    pool& p = use_pool(handle);
    if (const int* policy = reuse_policy(p, attribute)) {
      required(static_cast<int*>(value)) = *policy;
    } else {
      required(static_cast<cuuint64_t*>(value)) = counter(p, attribute);
    }
  });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  return call(__func__, [&] {
    pool& p = use_pool(handle);
    if (int* policy = reuse_policy(p, attribute)) {
      *policy = required(static_cast<int*>(value));
      return;
    }
    const cuuint64_t number = required(static_cast<cuuint64_t*>(value));
    if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
      p.threshold = number;
    } else if (attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH && number == 0) {
      p.peak_used = p.used;
    } else {
      require(attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH && number == 0);
      p.peak_reserved = p.reserved;
    }
  });
}

CUresult cuMemPoolSetAccess(CUmemoryPool handle, const CUmemAccessDesc* changes, size_t count) {
  return call(__func__, [&] {
    const pool& p = use_pool(handle);
    require(changes != nullptr);
    grants changed = *p.access;
    for (const CUmemAccessDesc& change : std::span(changes, count)) {
      changed[grant_index(change.location)] = change.flags;
    }
    require(p.where.type == placement::kind::managed || p.is_imported ||
                changed[grant_index(p.props.location)] == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
            CUDA_ERROR_INVALID_DEVICE);
    *p.access = changed;
  });
}

CUresult cuMemPoolGetAccess(CUmemAccess_flags* flags, CUmemoryPool handle,
                            CUmemLocation* location) {
  return call(__func__, [&] {
    required(flags) = (*use_pool(handle).access)[grant_index(required(location))];
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* out, size_t size, CUmemoryPool handle,
                                 CUstream target) {
  return call(__func__, [&] {
    require(out != nullptr);
    const std::shared_ptr<pool>& p = find_pool(handle);
    require(!p->is_imported);
    stream& s = use_stream(target);
    if (s.capturing()) {
      require(p->where.type != placement::kind::pinned, CUDA_ERROR_NOT_SUPPORTED);
      *out = size > 0 ? create_block(p, region::kind::graph_block, size) : 0;
      capture_node(s, {.type = CU_GRAPH_NODE_TYPE_MEM_ALLOC});
    } else {
      potentially_unsafe();
      *out = size > 0 ? allocate(p, size, s) : 0;
    }
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream target) {
  return call(__func__, [&] {
    stream& s = use_stream(target);
    if (!s.capturing()) potentially_unsafe();
    if (address == 0) return;
    auto& [start, r] = required(find_region(address));
    require(start == address && r.owner && !r.freed);
    if (r.type == region::kind::graph_block) {
      r.freed = true;
      enqueue(s, {.type = CU_GRAPH_NODE_TYPE_MEM_FREE});
    } else {
      require(!s.capturing());
      free_in_order(address, r, s);
    }
  });
}

CUresult cuMemPoolExportToShareableHandle(void* out, CUmemoryPool handle,
                                          CUmemAllocationHandleType type, unsigned long long) {
  return call(__func__, [&] {
    pool& p = use_pool(handle);
    require(p.file && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    p.is_exported = true;
    required(static_cast<int*>(out)) = dup(p.file->descriptor());
  });
}

CUresult cuMemPoolImportFromShareableHandle(CUmemoryPool* out, void* descriptor,
                                            CUmemAllocationHandleType type, unsigned long long) {
  return call(__func__, [&] {
    potentially_unsafe();
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    const auto p = std::make_shared<pool>();
    p->file = std::make_unique<pool_file>(static_cast<int>(address_of(descriptor)));
    for (const auto& [handle, earlier] : all_pools().pools.objects) {
      if (!earlier->is_imported || earlier->file->identity() != p->file->identity()) continue;
      required(out) = handle;
      ++earlier->further_imports;
      return;
    }
    p->props = p->file->properties();
    p->where = placement_of(p->props);
    p->is_imported = true;  // No device has access yet.
    required(out) = p->handle = all_pools().pools.add(p);
  });
}

CUresult cuMemPoolExportPointer(CUmemPoolPtrExportData* out, CUdeviceptr address) {
  return call(__func__, [&] {
    potentially_unsafe();
    const auto& [start, r] = required(find_region(address));
    require(start == address && r.owner && r.owner->is_exported && !r.freed);
    const shared_block block{r.owner->file->identity(), r.file_offset, r.size};
    required(out) = {};
    std::memcpy(out->reserved, &block, sizeof block);
  });
}

CUresult cuMemPoolImportPointer(CUdeviceptr* out, CUmemoryPool handle,
                                CUmemPoolPtrExportData* data) {
  return call(__func__, [&] {
    const pool& p = use_pool(handle);
    shared_block block{};
    std::memcpy(&block, required(data).reserved, sizeof block);
    require(out != nullptr && p.is_imported && block.file == p.file->identity());
    for (const auto& [start, r] : regions()) {
      if (r.owner.get() != &p || r.file_offset != block.offset) continue;
      require(p.where.type == placement::kind::device, CUDA_ERROR_ALREADY_MAPPED);
      *out = start;
      return;
    }
    *out = create_region({.type = region::kind::pool_block,
                          .size = block.size,
                          .where = p.where,
                          .access = p.access,
                          .owner = all_pools().pools[handle],
                          .file = p.file->descriptor(),
                          .file_offset = block.offset});
  });
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* out, CUdevice device) {
  return call(__func__, [&] { required(out) = default_pool(key_of(device)); });
}

CUresult cuDeviceGetMemPool(CUmemoryPool* out, CUdevice device) {
  return call(__func__, [&] { required(out) = current_pool(key_of(device)); });
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool handle) {
  return call(__func__, [&] {
    const CUmemPoolProps& props = use_pool(handle).props;
    require(key_of(props.location, props.allocType) == key_of(device));
    all_pools().current[key_of(device)] = handle;
  });
}

CUresult cuMemGetDefaultMemPool(CUmemoryPool* out, CUmemLocation* location,
                                CUmemAllocationType type) {
  return call(__func__, [&] {
    require_cuda_13();
    required(out) = default_pool(key_of(required(location), type));
  });
}

CUresult cuMemGetMemPool(CUmemoryPool* out, CUmemLocation* location, CUmemAllocationType type) {
  return call(__func__, [&] {
    require_cuda_13();
    required(out) = current_pool(key_of(required(location), type));
  });
}

}  // extern "C"
}  // namespace holdfast::sim
