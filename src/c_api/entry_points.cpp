// The functions of holdfast.h that work on resources.
#include <holdfast/holdfast.h>

#include <stdexcept>

#include <holdfast/driver/device.hpp>

#include "defaults.hpp"
#include "resource.hpp"
#include "sized_structs.hpp"
#include "status.hpp"

namespace {

using holdfast::c_api::first_options_size;
using holdfast::c_api::first_statistics_size;
using holdfast::c_api::read_sized;
using holdfast::c_api::write_sized;

using holdfast::c_api::legacy_if_null;
using holdfast::c_api::output;
using holdfast::c_api::required;
using holdfast::c_api::status_of;

size_t or_default(size_t alignment) {
  return alignment != 0 ? alignment : holdfast::default_alignment;
}

[[gnu::cold]] void report_free_without_resource() {
  holdfast::diagnose(holdfast::severity::error, "holdfast: a block was freed to a null resource");
}

}  // namespace

holdfast_status holdfast_budget_create(size_t bytes, holdfast_budget** budget) {
  return status_of([&] {
    auto& made = output(budget, "budget");
    if (bytes == 0) throw std::invalid_argument("holdfast: a budget of 0 bytes fits nothing");
    made = new holdfast_budget{holdfast::budget(bytes)};
  });
}

void holdfast_budget_destroy(holdfast_budget* budget) { delete budget; }

holdfast_status holdfast_budget_reserved(const holdfast_budget* budget, size_t* bytes) {
  return status_of(
      [&] { required(bytes, "bytes") = required(budget, "budget").shared.reserved_bytes(); });
}

holdfast_status holdfast_create_sized(const holdfast_options* options, size_t size,
                                      holdfast_resource** resource) {
  return status_of([&] {
    holdfast_options usual{};
    usual.device = HOLDFAST_CURRENT_DEVICE;
    auto& made = output(resource, "resource");
    made = holdfast::c_api::make_resource(options != nullptr ? read_sized(*options, size) : usual)
               .release();
  });
}

holdfast_status(holdfast_create)(const holdfast_options* options, holdfast_resource** resource) {
  return holdfast_create_sized(options, first_options_size, resource);
}

void holdfast_destroy(holdfast_resource* resource) {
  if (resource != nullptr) holdfast::c_api::disown(resource);
}

holdfast_status holdfast_locate(holdfast_resource* resource, int* memory, int* device) {
  using holdfast::memory_kind;
  return status_of([&] {
    const memory_kind kind = required(resource, "resource").kind();
    required(memory, "memory") = kind == memory_kind::pinned    ? HOLDFAST_PINNED
                                 : kind == memory_kind::managed ? HOLDFAST_MANAGED
                                                                : HOLDFAST_DEVICE;
    required(device, "device") = resource->device();
  });
}

holdfast_status holdfast_default(int device, holdfast_resource** resource) {
  return status_of([&] {
    auto& found = output(resource, "resource");
    found = &holdfast::c_api::default_of(device);
  });
}

holdfast_status holdfast_default_pinned(holdfast_resource** resource) {
  return status_of([&] {
    auto& found = output(resource, "resource");
    found = &holdfast::c_api::default_pinned(HOLDFAST_CURRENT_DEVICE);
  });
}

holdfast_status holdfast_set_default(holdfast_resource* resource) {
  return status_of([&] { holdfast::c_api::replace_default(required(resource, "resource")); });
}

holdfast_status holdfast_allocate(holdfast_resource* resource, holdfast_stream stream, size_t bytes,
                                  size_t alignment, void** block) {
  return status_of([&] {
    auto& made = output(block, "block");
    made = required(resource, "resource")
               .allocate(legacy_if_null(stream), bytes, or_default(alignment));
  });
}

void holdfast_deallocate(holdfast_resource* resource, holdfast_stream stream, void* block,
                         size_t bytes) {
  if (resource != nullptr) return resource->deallocate(legacy_if_null(stream), block, bytes);
  if (block != nullptr) report_free_without_resource();
}

void holdfast_free(holdfast_resource* resource, holdfast_stream stream, void* block) {
  holdfast_deallocate(resource, stream, block, holdfast::detail::unknown_size);
}

holdfast_status holdfast_allocate_sync(holdfast_resource* resource, size_t bytes, size_t alignment,
                                       void** block) {
  return status_of([&] {
    auto& made = output(block, "block");
    made = required(resource, "resource").allocate_sync(bytes, or_default(alignment));
  });
}

void holdfast_deallocate_sync(holdfast_resource* resource, void* block, size_t bytes) {
  if (resource != nullptr) return resource->deallocate_sync(block, bytes);
  if (block != nullptr) report_free_without_resource();
}

void holdfast_free_sync(holdfast_resource* resource, void* block) {
  holdfast_deallocate_sync(resource, block, holdfast::detail::unknown_size);
}

holdfast_status holdfast_record_use(holdfast_resource* resource, holdfast_stream stream,
                                    const void* block, size_t bytes) {
  return status_of(
      [&] { required(resource, "resource").record_use(legacy_if_null(stream), block, bytes); });
}

holdfast_status holdfast_stats_sized(holdfast_resource* resource, holdfast_statistics* stats,
                                     size_t size) {
  return status_of([&] {
    const holdfast::statistics now = required(resource, "resource").stats();
    write_sized(holdfast::c_api::to_c(now), required(stats, "stats"), size);
  });
}

holdfast_status(holdfast_stats)(holdfast_resource* resource, holdfast_statistics* stats) {
  return holdfast_stats_sized(resource, stats, first_statistics_size);
}

holdfast_status holdfast_reset_peaks(holdfast_resource* resource) {
  return status_of([&] { required(resource, "resource").reset_peaks(); });
}

holdfast_status holdfast_limit(holdfast_resource* resource, size_t* bytes) {
  return status_of([&] {
    const size_t limit = required(resource, "resource").limit();
    required(bytes, "bytes") = limit != holdfast::unlimited ? limit : 0;
  });
}

holdfast_status holdfast_set_limit(holdfast_resource* resource, size_t bytes) {
  return status_of(
      [&] { required(resource, "resource").set_limit(bytes != 0 ? bytes : holdfast::unlimited); });
}

holdfast_status holdfast_trim(holdfast_resource* resource, size_t keep) {
  return status_of([&] { required(resource, "resource").trim(keep); });
}

holdfast_status holdfast_wait_for_device(holdfast_resource* resource) {
  return status_of([&] {
    if (!required(resource, "resource").alive()) return;
    holdfast::driver::device(resource->device()).primary().wait_for_all_work();
  });
}

holdfast_status holdfast_grant_access(holdfast_resource* resource, int peer) {
  return status_of([&] { required(resource, "resource").grant_access(peer); });
}
