// Virtual memory management. Physical allocations are ranges of one sparse file, so their contents
// follow them from one address to another. An exported one is a new descriptor of that file, whose
// position is at a copy of the allocation's `extent`.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <string>

#include <holdfast/interop/file_descriptor.hpp>

#include "memory.hpp"

namespace holdfast::sim {
namespace {

constexpr std::size_t granularity = 2 * mib;

struct extent {
  placement where;
  std::size_t size;
  off_t offset;
};

struct physical : extent {
  enum class kind { unshareable, shareable, exported, imported } type;
};

struct page_handle {
  std::shared_ptr<physical> pages;
  file_descriptor foreign_file{};  // The exporter's, if the handle was imported.
};

struct mapping_state {
  int file = memfd_create("simulated device memory", MFD_CLOEXEC);
  off_t file_size = 0;
  std::unordered_map<CUmemGenericAllocationHandle, page_handle> handles;
  std::map<CUdeviceptr, std::size_t> reservations;
};

mapping_state& address_space() { return the<mapping_state>(); }

void release_pages(const physical* pages) {
  pages->where.memory().used -= pages->size;
  // Another process may still map exported pages.
  if (pages->type != physical::kind::exported &&
      fallocate(address_space().file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, pages->offset,
                static_cast<off_t>(pages->size)) != 0) {
    die("cannot give pages back to the host");
  }
  delete pages;
}

const page_handle& find_handle(CUmemGenericAllocationHandle handle) {
  const auto found = address_space().handles.find(handle);
  require(found != address_space().handles.end());
  return found->second;
}

CUmemGenericAllocationHandle add_handle(page_handle added) {
  const CUmemGenericAllocationHandle handle = unique_id();
  address_space().handles[handle] = std::move(added);
  return handle;
}

// Returns the offset of the new bytes.
off_t extend_file(std::size_t size) {
  const off_t end = address_space().file_size + static_cast<off_t>(size);
  require(ftruncate(address_space().file, end) == 0, CUDA_ERROR_OUT_OF_MEMORY);
  return std::exchange(address_space().file_size, end);
}

placement placement_of(const CUmemAllocationProp* prop) {
  require(required(prop).type == CU_MEM_ALLOCATION_TYPE_PINNED);
  const placement where = pinned_placement(prop->location);
  require(device_context(where.device).has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED),
          CUDA_ERROR_NOT_SUPPORTED);
  require(
      where.type == placement::kind::device ||
          device_context(0).has(CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED),
      CUDA_ERROR_NOT_SUPPORTED);
  return where;
}

void* map_nothing(void* address, std::size_t size, int flags) {
  return mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
}

bool is_unmapped(CUdeviceptr address, std::size_t size) {
  return find_region(address) == nullptr &&
         regions().lower_bound(address) == regions().lower_bound(address + size);
}

// Host pages fault until the host is granted access, for the simulator's own fills and copies too.
void protect_host_pages(CUdeviceptr address, const region& mapping) {
  if (mapping.where.type != placement::kind::pinned) return;
  const bool granted = mapping.access->back() != CU_MEM_ACCESS_FLAGS_PROT_NONE;
  mprotect(host_pointer(address), mapping.size, granted ? PROT_READ | PROT_WRITE : PROT_NONE);
}

// The mappings that make up the range exactly.
auto whole_mappings(CUdeviceptr address, std::size_t size) {
  require(size > 0 && is_backed(address, size));
  const auto first = regions().find(address);
  const auto end = regions().lower_bound(address + size);
  require(first != regions().end() && first->second.type == region::kind::mapped);
  require(std::prev(end)->first + std::prev(end)->second.size == address + size);
  return std::pair(first, end);
}

}  // namespace

bool is_reserved(CUdeviceptr address, std::size_t size) {
  const auto next = address_space().reservations.upper_bound(address);
  if (next == address_space().reservations.begin()) return false;
  const auto [start, length] = *std::prev(next);
  return size <= length && address - start <= length - size;
}

std::uint64_t physical_address_of(CUdeviceptr address) {
  const auto* found = find_region(address);
  if (found == nullptr || found->second.type != region::kind::mapped) return 0;
  const off_t offset = std::static_pointer_cast<physical>(found->second.pages)->offset;
  return granularity + static_cast<std::uint64_t>(offset) + (address - found->first);
}

void count_reservations(live_objects& live) {
  live.physical_handles = address_space().handles.size();
  for (const auto& [address, size] : address_space().reservations)
    live.reserved_address_bytes += size;
}

extern "C" {

CUresult cuMemGetAllocationGranularity(size_t* out, const CUmemAllocationProp* prop,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return call(__func__, [&] {
    placement_of(prop);
    required(out) = granularity;
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* out, size_t size, size_t alignment, CUdeviceptr /*hint*/,
                             unsigned long long flags) {
  return call(__func__, [&] {
    require(out != nullptr && size > 0 && size % granularity == 0 && flags == 0);
    require(alignment == 0 || std::has_single_bit(alignment));
    alignment = std::max(alignment, granularity);
    require(size + alignment > size, CUDA_ERROR_OUT_OF_MEMORY);
    void* padded = map_nothing(nullptr, size + alignment, 0);
    require(padded != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    *out = round_up(address_of(padded), alignment);
    const std::size_t head = *out - address_of(padded);
    if (head > 0) munmap(padded, head);
    munmap(host_pointer(*out + size), alignment - head);
    address_space().reservations[*out] = size;
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  return call(__func__, [&] {
    const auto found = address_space().reservations.find(address);
    require(found != address_space().reservations.end() && found->second == size);
    require(is_unmapped(address, size));
    munmap(host_pointer(address), size);
    address_space().reservations.erase(found);
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* out, size_t size,
                     const CUmemAllocationProp* prop, unsigned long long flags) {
  return call(__func__, [&] {
    const placement where = placement_of(prop);
    require(out != nullptr && size > 0 && size % granularity == 0 && flags == 0);
    require(size <= where.memory().available(), CUDA_ERROR_OUT_OF_MEMORY);
    const extent made{where, size, extend_file(size)};
    const auto type = (prop->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != 0
                          ? physical::kind::shareable
                          : physical::kind::unshareable;
    where.memory().used += size;
    *out = add_handle({{new physical{made, type}, release_pages}});
  });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* out, void* address) {
  return call(__func__, [&] {
    const region& r = required(find_region(address_of(address))).second;
    require(out != nullptr && r.type == region::kind::mapped);
    const auto pages = std::static_pointer_cast<physical>(r.pages);
    require(pages->type != physical::kind::imported, CUDA_ERROR_NOT_SUPPORTED);
    *out = add_handle({pages});
  });
}

CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return call(__func__, [&] {
    physical& pages = *find_handle(handle).pages;
    require(out != nullptr && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && flags == 0);
    require(pages.type == physical::kind::shareable || pages.type == physical::kind::exported);
    const std::string path = "/proc/self/fd/" + std::to_string(address_space().file);
    file_descriptor file(open(path.c_str(), O_RDWR));
    const extent described = pages;
    const off_t position = extend_file(granularity);
    require(pwrite(file.get(), &described, sizeof described, position) == sizeof described &&
                lseek(file.get(), position, SEEK_SET) == position,
            CUDA_ERROR_OPERATING_SYSTEM);
    pages.type = physical::kind::exported;
    *static_cast<int*>(out) = file.release();
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* out, void* descriptor,
                                        CUmemAllocationHandleType type) {
  return call(__func__, [&] {
    require(out != nullptr && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    file_descriptor file(fcntl(static_cast<int>(address_of(descriptor)), F_DUPFD_CLOEXEC, 0));
    extent described{};
    require(pread(file.get(), &described, sizeof described, lseek(file.get(), 0, SEEK_CUR)) ==
            sizeof described);
    *out = add_handle({std::make_shared<physical>(physical{described, physical::kind::imported}),
                       std::move(file)});
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return call(__func__, [&] { require(address_space().handles.erase(handle) == 1); });
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return call(__func__, [&] {
    const auto& [pages, foreign_file] = find_handle(handle);
    require(flags == 0 && address % granularity == 0);
    require(is_reserved(address, size) && is_unmapped(address, size));
    require(offset == 0 && size == pages->size, CUDA_ERROR_NOT_SUPPORTED);
    const bool on_host = pages->where.type == placement::kind::pinned;
    require(mmap(host_pointer(address), size, on_host ? PROT_NONE : PROT_READ | PROT_WRITE,
                 MAP_SHARED | MAP_FIXED, foreign_file ? foreign_file.get() : address_space().file,
                 pages->offset) != MAP_FAILED,
            CUDA_ERROR_OUT_OF_MEMORY);
    regions()[address] = {.type = region::kind::mapped,
                          .size = size,
                          .where = pages->where,
                          .access = std::make_shared<grants>(),
                          .pages = pages};
  });
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  return call(__func__, [&] {
    const auto [first, end] = whole_mappings(address, size);
    map_nothing(host_pointer(address), size, MAP_FIXED);
    regions().erase(first, end);
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* changes,
                        size_t count) {
  return call(__func__, [&] {
    require(changes != nullptr && count > 0);
    const auto [first, end] = whole_mappings(address, size);
    for (std::size_t i = 0; i < count; ++i) {
      const placement user = pinned_placement(changes[i].location);
      const placement owner = first->second.where;
      require(the<machine>().has_peer_access || user.type != placement::kind::device ||
                  owner.type != placement::kind::device || user.device == owner.device,
              CUDA_ERROR_INVALID_DEVICE);
    }
    for (auto next = first; next != end; ++next) {
      for (std::size_t i = 0; i < count; ++i) {
        (*next->second.access)[grant_index(changes[i].location)] = changes[i].flags;
      }
      protect_host_pages(next->first, next->second);
    }
  });
}

CUresult cuMemGetAccess(unsigned long long* flags, const CUmemLocation* location,
                        CUdeviceptr address) {
  return call(__func__, [&] {
    const region& r = required(find_region(address)).second;
    require(r.type == region::kind::mapped);
    required(flags) = (*r.access)[grant_index(required(location))];
  });
}

}  // extern "C"
}  // namespace holdfast::sim
