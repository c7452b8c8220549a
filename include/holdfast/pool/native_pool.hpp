// Making, finding and owning a CUmemoryPool. Every call needs a relaxed-capture scope around it.
#pragma once

#include <cstddef>
#include <string>
#include <type_traits>

#include <holdfast/core/managed.hpp>
#include <holdfast/pool/attributes.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

enum class pool_origin { created, driver_default, driver_current, adopted, borrowed };

class native_pool {
 public:
  /// An adopted pool passes to this object only with `take_ownership`, once nothing else can fail.
  native_pool(memory_kind kind, const driver::device& device, const pool_options& options,
              pool_origin origin, CUmemoryPool given)
      : context_(device.primary()), handle_(given), owned_(origin == pool_origin::created) {
    const bool is_given = origin == pool_origin::adopted || origin == pool_origin::borrowed;
    refuse_option(is_given && given == nullptr, "pool", "is null");
    refuse_option(is_given && options.numa_node, "numa_node", "cannot move a given pool");
    refuse_option(is_given && options.preferred_location, "preferred_location",
                  "cannot move a given pool");
    refuse_option(options.shareable && (!owned_ || kind == memory_kind::managed), "shareable",
                  "is for a new device or pinned pool");
    refuse_option(options.fabric_handles && (!owned_ || options.shareable || options.memory_nodes),
                  "fabric_handles", "is for a new pool without `shareable` and `memory_nodes`");
    if (options.fabric_handles)
      device.require(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, "fabric handles");
    refuse_option(options.memory_nodes && kind != memory_kind::device, "memory_nodes",
                  "is for device pools");
    refuse_option(options.memory_nodes && options.shareable, "memory_nodes", "cannot be shareable");
    device.require(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, "memory pools");
    if (is_given) return;
    const auto active = device.activate();
    CUmemPoolProps wanted = properties(kind, device, options);
    const bool current = origin == pool_origin::driver_current;
    const driver::table& cuda = driver::api();
    if (owned_) {
      if (!cuda.pool_create.unless(CUDA_ERROR_NOT_SUPPORTED, &handle_, &wanted)) {
        throw error(CUDA_ERROR_NOT_SUPPORTED, "the driver has no such pool for device " +
                                                  std::to_string(device.ordinal()) +
                                                  "; an arena needs none");
      }
    } else if (kind == memory_kind::device) {
      (current ? cuda.device_current_pool : cuda.device_default_pool)(&handle_, device.ordinal());
    } else {
      require_cuda_13("default and current pinned pools");
      (current ? cuda.current_pool : cuda.default_pool)(&handle_, &wanted.location,
                                                        wanted.allocType);
    }
  }

  ~native_pool() {
    if (!owned_ || !context_.alive()) return;
    driver::clean_up([&] { driver::api().pool_destroy.or_report(handle_); });
  }
  native_pool(const native_pool&) = delete;
  native_pool& operator=(const native_pool&) = delete;

  CUmemoryPool handle() const noexcept { return handle_; }
  bool owned() const noexcept { return owned_; }
  void take_ownership() noexcept { owned_ = true; }

  /// Leaves the pool alive, and keeping no memory beyond its blocks.
  void abandon() {
    set(pool_attribute::release_threshold, 0);
    owned_ = false;
  }

  template <CUmemPool_attribute Id, class Value, class Native, pool_attribute::access Access>
  Value get(pool_attribute::tag<Id, Value, Native, Access>) const {
    Native value{};
    driver::api().pool_attribute(handle_, Id, &value);
    return static_cast<Value>(value);
  }

  template <CUmemPool_attribute Id, class Value, class Native, pool_attribute::access Access>
  void set(pool_attribute::tag<Id, Value, Native, Access>, std::type_identity_t<Value> to) const {
    Native value = to;
    driver::api().pool_set_attribute(handle_, Id, &value);
  }

  void set_access(int ordinal, bool granted) const {
    const CUmemAccessDesc access = driver::access_for(ordinal, granted);
    driver::api().pool_set_access(handle_, &access, 1);
  }

  bool accessible_from(int ordinal) const {
    CUmemLocation where = location::device(ordinal).native;
    CUmemAccess_flags flags{};
    driver::api().pool_access(&flags, handle_, &where);
    return flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  }

 private:
  static int usable_version() {
    int version = 0;
    driver::api().driver_version(&version);
    return version < CUDA_VERSION ? version : CUDA_VERSION;
  }

  static void require_cuda_13(const char* feature) {
    if (usable_version() >= 13000) return;
    throw error(CUDA_ERROR_NOT_SUPPORTED,
                std::string(feature) + " need CUDA 13, and " +
                    (CUDA_VERSION < 13000 ? "this program's cuda.h" : "the driver") + " is older");
  }

  static bool has_nodeless_host_pools([[maybe_unused]] const driver::device& device) {
#if CUDA_VERSION >= 13000
    return usable_version() >= 13000 && device.has(CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED);
#else
    return false;
#endif
  }

  static CUmemPoolProps properties(memory_kind kind, const driver::device& device,
                                   const pool_options& options) {
    CUmemPoolProps props{};
    props.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    props.location = location::device(device.ordinal()).native;
    if (options.shareable) props.handleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    if (options.fabric_handles) props.handleTypes = CU_MEM_HANDLE_TYPE_FABRIC;
    if (kind == memory_kind::pinned) {
      // Only a pool on a NUMA node can be shared.
      const bool on_node = options.shareable || !has_nodeless_host_pools(device);
      const int nearest = driver::attribute(device.ordinal(), CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID);
      const int node = options.numa_node.value_or(nearest < 0 ? 0 : nearest);
      props.location =
          (on_node || options.numa_node ? location::numa_node(node) : location::host()).native;
    } else if (kind == memory_kind::managed) {
      require_cuda_13("managed pools");

#if CUDA_VERSION >= 13000
      props.allocType = CU_MEM_ALLOCATION_TYPE_MANAGED;
#endif
      if (options.preferred_location) props.location = options.preferred_location->native;
      if (!has_concurrent_managed_access(device.ordinal())) props.location = {};  // no preference
    }
    return props;
  }

  driver::context context_;
  CUmemoryPool handle_;
  bool owned_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
