// Pinned segments that the driver can make while it would block the usual ones.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <mutex>
#include <set>
#include <vector>

#include <holdfast/core/background.hpp>
#include <holdfast/core/event.hpp>
#include <holdfast/pages/map_page.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Registering host memory blocks while any thread's launch waits for room in its queue. Mapping
/// host pages does not, but takes several times as long, so it serves only then. Thread-safe.
class host_pages {
 public:
  host_pages(const driver::device& device, int numa_node)
      : device_(device), node_{CU_MEM_LOCATION_TYPE_HOST_NUMA, std::max(numa_node, 0)} {}
  host_pages(const host_pages&) = delete;
  host_pages& operator=(const host_pages&) = delete;
  ~host_pages() {
    if (has_probed_) probe().finishes_within(std::chrono::seconds(5));  // it uses the context
  }

  bool are_possible() const { return can_map(device_.ordinal()); }

  /// The driver does not say whether it would block, so another thread makes a call that blocks at
  /// the same times.
  bool are_needed_for(std::size_t size) {
    if (size % granule != 0 || !are_possible()) return false;
    background_task& task = probe();
    has_probed_ = true;
    probed_context_ = device_.primary().get();
    task.request();
    return !task.finishes_within(std::chrono::milliseconds(20));
  }

  /// `nowhere` if memory is short.
  address allocate(std::size_t size) {
    const driver::table& cuda = driver::api();
    std::vector<CUmemAccessDesc> everyone{{node_, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}};
    for (int each = device_count(); each-- > 0;) everyone.push_back(driver::access_for(each, true));
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = node_;

    CUdeviceptr begin = 0;
    if (!cuda.address_reserve.unless(CUDA_ERROR_OUT_OF_MEMORY, &begin, size, granule, 0, 0))
      return nowhere;
    scope_guard free_addresses([&] { cuda.address_free.or_report(begin, size); });
    if (!map_page({begin, size}, properties)) return nowhere;
    scope_guard unmap([&] { cuda.page_unmap.or_report(begin, size); });
    cuda.page_set_access(begin, size, everyone.data(), everyone.size());
    const std::lock_guard lock(mutex_);
    segments_.insert(begin);
    unmap.dismiss();
    free_addresses.dismiss();
    return begin;
  }

  /// False if the segment is not one of these.
  bool free(range segment) {
    const std::lock_guard lock(mutex_);
    if (!segments_.contains(segment.begin)) return false;
    driver::api().page_unmap(segment.begin, segment.size);
    driver::api().address_free.or_report(segment.begin, segment.size);
    segments_.erase(segment.begin);
    return true;
  }

 private:
  static constexpr std::size_t granule = 2 << 20;

  // An older driver refuses the question, and an older cuda.h has no name for it.
  static bool can_map(int ordinal) {
    constexpr auto host_numa_mapping_supported = static_cast<CUdevice_attribute>(141);
    int value = 0;
    return driver::api().device_attribute.unless(CUDA_ERROR_INVALID_VALUE, &value,
                                                 host_numa_mapping_supported, ordinal) &&
           value != 0;
  }

  static background_task& probe() {
    static auto* const never_destroyed = new background_task(
        [] { const event blocks_when_registering_would{driver::context(probed_context_)}; });
    return *never_destroyed;
  }

  static inline std::atomic<CUcontext> probed_context_{nullptr};
  const driver::device& device_;
  const CUmemLocation node_;
  std::atomic<bool> has_probed_{false};
  std::mutex mutex_;
  std::set<address> segments_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
