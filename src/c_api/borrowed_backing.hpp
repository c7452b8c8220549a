#pragma once

#include <cstddef>

#include <holdfast/pages/segment_backing.hpp>

#include "resource.hpp"

namespace holdfast::c_api {

/// Segments from another resource. Bound blocks need an arena, so a driver pool that serves a
/// framework gets one of these in front of it.
class borrowed_backing final : public detail::segment_backing {
 public:
  borrowed_backing(const driver::device& device, detail::region_map& regions, std::size_t limit,
                   holdfast_resource& lender)
      : segment_backing(device, regions, limit, nullptr), lender_(lender) {}

 private:
  detail::address allocate(std::size_t size) override {
    try {
      return reinterpret_cast<detail::address>(lender_.allocate_sync(size, default_alignment));
    } catch (const out_of_memory&) {
      return detail::nowhere;
    }
  }

  void free(detail::range segment) override {
    lender_.deallocate_sync(reinterpret_cast<void*>(segment.begin), segment.size);
  }

  holdfast_resource& lender_;
};

}  // namespace holdfast::c_api
