// Pinned segments. Most of cuMemHostAlloc's time goes into faulting small pages on one thread, so
// this faults huge pages on several, and only then registers them.
#pragma once

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <stdexcept>
#include <string>

#include <holdfast/pages/host_pages.hpp>
#include <holdfast/pages/segment_backing.hpp>
#include <holdfast/platform/host_memory.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class pinned_backing final : public segment_backing {
 public:
  pinned_backing(const driver::device& device, region_map& regions, std::size_t limit,
                 observer* watcher, std::optional<int> numa_node, bool shared_with_forks)
      : segment_backing(device, regions, limit, watcher,
                        numa_node && !can_register(device) ? huge_page : page_size(),
                        can_register(device) ? huge_page : placement::unit),
        registers_(can_register(device)),
        is_shared_(shared_with_forks),
        node_was_chosen_(numa_node.has_value()),
        node_(numa_node.value_or(
            driver::attribute(device.ordinal(), CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID))) {
    if (!numa_node) return;
    if (!registers_ && !host_pages_.are_possible()) {
      throw error(CUDA_ERROR_NOT_SUPPORTED,
                  "the device cannot use registered host memory, which `numa_node` needs");
    }
    std::byte* const trial = map(page_size());
    if (trial == nullptr) throw std::bad_alloc();
    const bool placed = prefer_node(trial, page_size());
    munmap(trial, page_size());
    refuse_option(!placed, "numa_node", "names no node on which this process may place memory");
  }

 private:
  static std::size_t page_size() noexcept {
    return static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  }

  // Where the GPU uses the host's page tables, as on Grace, registering does not lock the pages.
  static bool can_register(const driver::device& device) {
    return device.has(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED) &&
           device.has(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) &&
           !device.has(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES);
  }

  address allocate(std::size_t size) override {
    if (size > host_memory().available()) return nowhere;
    if (watcher_ == nullptr && !is_shared_ && host_pages_.are_needed_for(size))
      return host_pages_.allocate(size);
    const driver::table& cuda = driver::api();
    if (!registers_ && node_was_chosen_) return host_pages_.allocate(size);
    if (!registers_) {
      void* made = nullptr;
      const bool enough =
          cuda.host_allocate.unless(CUDA_ERROR_OUT_OF_MEMORY, &made, size,
                                    CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
      return enough ? reinterpret_cast<address>(made) : nowhere;
    }
    std::byte* const begin = map(size);
    if (begin == nullptr) return nowhere;
    madvise(begin, size, MADV_HUGEPAGE);  // without either hint, the memory is only slower
    prefer_node(begin, size);
    // A fork would have to copy every locked page of a private mapping at once.
    if (!is_shared_) madvise(begin, size, MADV_DONTFORK);
    touch_in_parallel(begin, size);
    const CUresult code = cuda.host_register.raw(
        begin, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    if (code == CUDA_SUCCESS) {
      has_registered_ = true;
      return reinterpret_cast<address>(begin);
    }
    munmap(begin, size);
    if (code == CUDA_ERROR_OUT_OF_MEMORY) return nowhere;
    // Some systems forbid it whatever the device reports. That shows with the first segment.
    const bool forbidden = code == CUDA_ERROR_NOT_PERMITTED || code == CUDA_ERROR_NOT_SUPPORTED;
    if (!forbidden || node_was_chosen_ || has_registered_) {
      driver::fail(cuda.host_register.name, code);
    }
    registers_ = false;
    alignment_ = placement::unit;
    return allocate(size);
  }

  void free(range segment) override {
    if (host_pages_.free(segment)) return;
    void* const begin = reinterpret_cast<void*>(segment.begin);
    if (!registers_) return driver::api().host_free(begin);
    driver::api().host_unregister(begin);
    munmap(begin, segment.size);
  }

  void release_what_a_reset_leaves() noexcept override {
    for (const auto& [begin, size] : extents()) {
      driver::guarded([&] {
        if (!host_pages_.free({begin, size}) && registers_)
          munmap(reinterpret_cast<void*>(begin), size);
      });
    }
  }

  /// Anonymous memory on a huge-page boundary, or null.
  std::byte* map(std::size_t size) const noexcept {
    void* const mapped = mmap(nullptr, size + huge_page, PROT_READ | PROT_WRITE,
                              (is_shared_ ? MAP_SHARED : MAP_PRIVATE) | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return nullptr;
    const auto at = reinterpret_cast<address>(mapped);
    const std::size_t lead = placement::round_up(at, huge_page) - at;
    std::byte* const begin = static_cast<std::byte*>(mapped) + lead;
    if (lead != 0) munmap(mapped, lead);
    munmap(begin + size, huge_page - lead);
    return begin;
  }

  bool prefer_node(std::byte* begin, std::size_t size) const noexcept {
    constexpr long preferred_policy = 1;  // MPOL_PREFERRED, whose header comes with libnuma
    constexpr int most_nodes = 1024;
    if (node_ < 0 || node_ >= most_nodes) return false;
    std::array<unsigned long, most_nodes / 64> mask{};
    mask[static_cast<std::size_t>(node_ / 64)] = 1UL << (node_ % 64);
    return syscall(SYS_mbind, begin, size, preferred_policy, mask.data(), most_nodes + 1L, 0L) ==
               0 ||
           (errno == ENOSYS && node_ == 0);
  }

  static void touch_in_parallel(std::byte* begin, std::size_t size) noexcept {
    struct work {
      std::byte* begin;
      std::size_t size;
      std::atomic<std::size_t> next{0};
    } shared{begin, size};
    const auto touch = [](void* argument) -> void* {
      auto& all = *static_cast<work*>(argument);
      const std::size_t step = page_size();
      for (std::size_t at = 0; (at = all.next.fetch_add(huge_page)) < all.size;) {
        const std::size_t end = std::min(at + huge_page, all.size);
        for (; at < end; at += step) static_cast<volatile std::byte*>(all.begin)[at] = std::byte{};
      }
      return nullptr;
    };
    std::array<pthread_t, 7> helpers{};
    const auto cores = static_cast<std::size_t>(std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L));
    const std::size_t wanted = std::min({helpers.size(), cores - 1, size / (4 * huge_page)});
    std::size_t started = 0;
    while (started < wanted && pthread_create(&helpers[started], nullptr, touch, &shared) == 0) {
      ++started;
    }
    touch(&shared);
    while (started > 0) pthread_join(helpers[--started], nullptr);
  }

  std::atomic<bool> registers_;
  std::atomic<bool> has_registered_{false};
  const bool is_shared_;
  const bool node_was_chosen_;
  const int node_;
  host_pages host_pages_{device_, node_};
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
