// Regions, plain allocations, registrations and pointer queries.
#include "memory.hpp"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "blocking.hpp"
#include "streams.hpp"

namespace holdfast::sim {
namespace {

// A mapping for each small block would run into the kernel's limit on their number.
constexpr std::size_t smallest_mmap = mib / 4;
constexpr std::size_t alignment = 512;

bool may_write(const context& writer, const region& r) {
  if (r.access) return (*r.access)[writer.index()] == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return r.where.type != placement::kind::device || r.where.device == writer.device ||
         (writer.peers >> r.where.device & 1) != 0;
}

CUdeviceptr allocate(placement::kind type, std::size_t size) {
  context& ctx = current_context();
  potentially_unsafe();
  require(size > 0);
  const placement where{type, ctx.device};
  require(size <= where.memory().available(), CUDA_ERROR_OUT_OF_MEMORY);
  const CUdeviceptr address = create_region({.size = size, .where = where, .ctx = &ctx});
  where.memory().used += size;
  return address;
}

void release(CUdeviceptr address) {
  const region& r = regions().at(address);
  if (r.type == region::kind::registered) {
    regions().erase(address);
  } else {
    r.where.memory().used -= r.size;
    destroy_region(address);
  }
}

region& region_at(CUdeviceptr address, CUresult error = CUDA_ERROR_INVALID_VALUE) {
  const auto found = regions().find(address);
  require(found != regions().end() && !found->second.freed, error);
  return found->second;
}

void wait_and_release(CUdeviceptr address) {
  region& r = region_at(address);
  context& ctx = *r.ctx;
  const std::uint64_t id = ctx.id;
  r.freed = true;
  context& caller = current_context();
  wait_and_block_launches(caller.device == ctx.device ? caller : ctx);
  if (ctx.id == id) release(address);
  shrink_pools();
  usable(ctx);
}

template <class T>
void store(void* out, T value) {
  require(out != nullptr);
  *static_cast<T*>(out) = value;
}

}  // namespace

budget& placement::memory() const {
  return type == kind::device ? device_context(device).memory : the<machine>().host_memory;
}

placement pinned_placement(const CUmemLocation& location) {
  if (grant_index(location) == max_devices) return {placement::kind::pinned, 0};
  return {placement::kind::device, location.id};
}

std::size_t grant_index(const CUmemLocation& location) {
  if (location.type == CU_MEM_LOCATION_TYPE_DEVICE) return device_context(location.id).index();
  require(location.type == CU_MEM_LOCATION_TYPE_HOST ||
          (location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA && location.id == 0));
  return max_devices;
}

region_map::value_type* find_region(CUdeviceptr address) {
  auto found = regions().upper_bound(address);
  if (found == regions().begin()) return nullptr;
  --found;
  return address - found->first < found->second.size ? &*found : nullptr;
}

bool is_backed(CUdeviceptr address, std::size_t size, const context* writer) {
  for (bool first = true;; first = false) {
    const auto* found = find_region(address);
    if (found == nullptr) return false;
    const auto& [start, r] = *found;
    const bool mapped = r.type == region::kind::mapped;
    if (!r.usable || (!first && !mapped) || (writer != nullptr && !may_write(*writer, r))) {
      return false;
    }
    const std::size_t covered = start + r.size - address;
    if (size <= covered || !mapped) return size <= covered;
    address += covered;
    size -= covered;
  }
}

CUdeviceptr create_region(region added) {
  void* memory = added.file >= 0 ? mmap(nullptr, added.size, PROT_READ | PROT_WRITE, MAP_SHARED,
                                        added.file, static_cast<off_t>(added.file_offset))
                 : added.size < smallest_mmap
                     ? std::aligned_alloc(alignment, round_up(added.size, alignment))
                     : mmap(nullptr, added.size, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  const CUdeviceptr address = address_of(memory);
  require(memory != nullptr && memory != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  regions().insert_or_assign(address, std::move(added));
  return address;
}

void destroy_region(CUdeviceptr address) {
  const auto entry = regions().extract(address);
  const region& r = entry.mapped();
  if (r.where.type == placement::kind::managed) forget_locations(address, r.size);
  if (r.size < smallest_mmap && r.file < 0) {
    std::free(host_pointer(address));
  } else {
    munmap(host_pointer(address), r.size);
  }
}

void destroy_allocations(context& ctx) {
  for (auto next = regions().begin(); next != regions().end();) {
    const auto& [address, r] = *next++;
    if (r.ctx == &ctx) release(address);
  }
}

void count_regions(live_objects& live) {
  for (const auto& [address, r] : regions()) {
    if (r.type == region::kind::mapped) {
      ++live.mappings;
    } else if (r.type == region::kind::registered) {
      ++live.registrations;
    } else if (!r.freed) {
      ++live.allocations;
    }
  }
}

extern "C" {

CUresult cuMemAlloc(CUdeviceptr* out, size_t size) {
  return call(__func__, [&] { required(out) = allocate(placement::kind::device, size); });
}

CUresult cuMemAllocManaged(CUdeviceptr* out, size_t size, unsigned flags) {
  return call(__func__, [&] {
    require(current_context().has(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY), CUDA_ERROR_NOT_SUPPORTED);
    require(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
    required(out) = allocate(placement::kind::managed, size);
  });
}

CUresult cuMemHostAlloc(void** out, size_t size, unsigned /*flags*/) {
  return call(__func__,
              [&] { required(out) = host_pointer(allocate(placement::kind::pinned, size)); });
}

CUresult cuMemFree(CUdeviceptr address) {
  return call(__func__, [&] {
    current_context();
    potentially_unsafe();
    if (address == 0) return;
    const region& r = region_at(address);
    if (r.owner) return free_pool_block_now(address);
    require(r.type == region::kind::plain && r.where.type != placement::kind::pinned);
    wait_and_release(address);
  });
}

CUresult cuMemFreeHost(void* pointer) {
  return call(__func__, [&] {
    current_context();
    potentially_unsafe();
    if (pointer == nullptr) return;
    const region& r = region_at(address_of(pointer));
    require(r.type == region::kind::plain && r.where.type == placement::kind::pinned);
    wait_and_release(address_of(pointer));
  });
}

CUresult cuMemHostRegister(void* pointer, size_t size, unsigned /*flags*/) {
  return call(__func__, [&] {
    context& ctx = current_context();
    potentially_unsafe();
    require(ctx.has(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED), CUDA_ERROR_NOT_SUPPORTED);
    require(pointer != nullptr && size > 0);
    const CUdeviceptr address = address_of(pointer);
    require(find_region(address) == nullptr &&
                regions().lower_bound(address) == regions().lower_bound(address + size),
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    regions()[address] = {
        region::kind::registered, size, {placement::kind::pinned, ctx.device}, &ctx};
  });
}

CUresult cuMemHostUnregister(void* pointer) {
  return call(__func__, [&] {
    current_context();
    potentially_unsafe();
    const region& r = region_at(address_of(pointer), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    require(r.type == region::kind::registered);
    wait_and_release(address_of(pointer));
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* out, void* pointer, unsigned flags) {
  return call(__func__, [&] {
    current_context();
    const region& r = required(find_region(address_of(pointer))).second;
    require(flags == 0 && r.where.type == placement::kind::pinned);
    required(out) = address_of(pointer);
  });
}

CUresult cuMemGetInfo(size_t* available, size_t* total) {
  return call(__func__, [&] {
    const budget& memory = device_context(current_context().device).memory;
    if (available != nullptr) *available = memory.available();
    if (total != nullptr) *total = memory.capacity;
  });
}

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr address) {
  return call(__func__, [&] {
    const auto& [start, r] = required(find_region(address));
    require(r.usable);
    switch (attribute) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        return store<unsigned>(out, r.where.type == placement::kind::pinned ? CU_MEMORYTYPE_HOST
                                                                            : CU_MEMORYTYPE_DEVICE);
      case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        return store<unsigned>(out, r.where.type == placement::kind::managed);
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return store(out, r.where.device);
      case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        return store(out, r.owner ? pool_handle(*r.owner) : nullptr);
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        // For a pinned pool, the driver answers with an offset and not an address.
        return store(out, r.owner && r.where.type == placement::kind::pinned ? 0 : start);
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        return store(out, r.size);
      default:
        refuse(CUDA_ERROR_NOT_SUPPORTED);
    }
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* begin, size_t* size, CUdeviceptr address) {
  return call(__func__, [&] {
    current_context();
    const auto* found = find_region(address);
    require(found != nullptr && found->second.usable, CUDA_ERROR_NOT_FOUND);
    if (begin != nullptr) *begin = found->first;
    if (size != nullptr) *size = found->second.size;
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* out, CUdeviceptr address) {
  return call(__func__, [&] {
    current_context();
    const auto& [start, r] = required(find_region(address));
    require(r.type == region::kind::plain && r.where.type == placement::kind::device);
    required(out) = {};
    std::memcpy(out->reserved, &start, sizeof start);
  });
}

}  // extern "C"
}  // namespace holdfast::sim
