// Resources over the driver's CUmemoryPool.
#pragma once

#include <type_traits>

#include <holdfast/core/stream.hpp>
#include <holdfast/pool/pool_front.hpp>
#include <holdfast/resource/resource_handle.hpp>

#ifdef HOLDFAST_DEFINES_SLOW_PATHS
#include <holdfast/pool/make_pool.hpp>
#endif

namespace holdfast::inline HOLDFAST_RELEASE {

template <memory_kind Kind>
class basic_pool : public detail::resource_handle<detail::pool_front, Kind> {
  using origin = detail::pool_origin;
  using access = pool_attribute::access;

 public:
  basic_pool() : basic_pool(pool_options{}) {}
  explicit basic_pool(const pool_options& options)
      : basic_pool(options, origin::created, nullptr) {}

  /// The driver's own pool for the device or location, shared with the rest of the process.
  static basic_pool default_pool(const pool_options& options = {}) {
    return {options, origin::driver_default, nullptr};
  }

  /// The pool that cudaMallocAsync and its kin use at this moment.
  static basic_pool current_pool(const pool_options& options = {}) {
    return {options, origin::driver_current, nullptr};
  }

  /// Takes over a pool of this kind. If it throws, the pool is still the caller's.
  static basic_pool adopt(CUmemoryPool native, const pool_options& options = {}) {
    basic_pool made(options, origin::adopted, native);
    made.state().native().take_ownership();
    return made;
  }

  /// The pool must outlive this resource and the graphs that hold its memory.
  static basic_pool borrow(CUmemoryPool native, const pool_options& options = {}) {
    return {options, origin::borrowed, native};
  }

  CUmemoryPool get() const noexcept { return this->state().native().handle(); }

  template <CUmemPool_attribute Id, class Value, class Native, access Access>
  Value attribute(pool_attribute::tag<Id, Value, Native, Access> which) const {
    if constexpr (Id == CU_MEMPOOL_ATTR_USED_MEM_HIGH) return this->stats().peak_used_bytes;
    const auto active = this->state().device().activate();
    return this->state().native().get(which);
  }

  template <CUmemPool_attribute Id, class Value, class Native>
  void set_attribute(pool_attribute::tag<Id, Value, Native, access::write> which,
                     std::type_identity_t<Value> value) const {
    const auto active = this->state().device().activate();
    this->state().native().set(which, value);
  }

  /// Starts a high-water mark afresh.
  template <CUmemPool_attribute Id, class Value, class Native>
  void reset_attribute(pool_attribute::tag<Id, Value, Native, access::reset> which) const {
    const auto active = this->state().device().activate();
    this->state().native().set(which, 0);
    if constexpr (Id == CU_MEMPOOL_ATTR_USED_MEM_HIGH) this->state().forget_earlier_peak();
  }

 private:
  basic_pool(const pool_options& options, origin from, CUmemoryPool given)
      : detail::resource_handle<detail::pool_front, Kind>(
            detail::make_pool(Kind, options, from, given)) {}
};

using device_pool = basic_pool<memory_kind::device>;
using pinned_pool = basic_pool<memory_kind::pinned>;
using managed_pool = basic_pool<memory_kind::managed>;

static_assert(resource<device_pool> && host_accessible_resource<pinned_pool>);

}  // namespace holdfast::inline HOLDFAST_RELEASE
