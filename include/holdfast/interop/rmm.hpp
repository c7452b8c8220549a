// With this header, a holdfast resource goes wherever RMM takes a resource, and the reverse.
#pragma once

#include <exception>
#include <rmm/error.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <utility>

#include <holdfast/interop/cccl.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {
namespace detail {

// See Note [Calls from CCCL]. It runs before the program's own globals, which may allocate.
[[gnu::constructor(101)]] inline void translate_for_rmm() {
  throw_for_rmm = [](const out_of_memory& failure) {
    std::throw_with_nested(rmm::out_of_memory(failure.what()));
  };
}

}  // namespace detail

/// While it lives, `source` is RMM's current resource for the device of `source`. RMM's containers
/// keep their resource alive, so they may outlive the scope.
class rmm_resource_scope {
 public:
  template <resource R>
  explicit rmm_resource_scope(const R& source)
      : device_(source.device()),
        previous_(rmm::mr::set_per_device_resource(device_, cccl_resource<R>(source))) {}

  ~rmm_resource_scope() { rmm::mr::set_per_device_resource(device_, std::move(previous_)); }
  rmm_resource_scope(const rmm_resource_scope&) = delete;
  rmm_resource_scope& operator=(const rmm_resource_scope&) = delete;

 private:
  rmm::cuda_device_id device_;
  cuda::mr::any_resource<cuda::mr::device_accessible> previous_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE
