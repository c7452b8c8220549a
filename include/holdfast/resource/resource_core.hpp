// What a handle asks of its resource, apart from `allocate` and `deallocate`.
#pragma once

#include <cstddef>

#include <holdfast/core/resource.hpp>
#include <holdfast/driver/device.hpp>
#include <holdfast/resource/handle_count.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

class graph;

namespace detail {

class resource_core {
 public:
  handle_count handles;

  /// The last handle is gone. This object may be too, once the call returns.
  virtual void end_handles() noexcept = 0;

  virtual const driver::device& device() const noexcept = 0;
  virtual std::size_t limit() const noexcept = 0;
  virtual void* allocate_sync(std::size_t bytes, std::size_t alignment) = 0;
  virtual void deallocate_sync(void* block, std::size_t bytes) noexcept = 0;
  virtual void record_use(stream_ref stream, const void* block, std::size_t bytes) = 0;
  virtual void attach(stream_ref capturing, const void* block, std::size_t bytes) = 0;
  virtual void attach(graph& owner, const void* block, std::size_t bytes) = 0;
  virtual void attach(CUgraph owner, const void* block, std::size_t bytes) = 0;
  virtual void trim(std::size_t keep) = 0;
  virtual statistics stats() = 0;
  virtual void reset_peaks() = 0;
  virtual void set_access(int ordinal, bool granted) = 0;
  virtual bool accessible_from(int ordinal) = 0;

 protected:
  ~resource_core() = default;
};

}  // namespace detail
}  // namespace holdfast::inline HOLDFAST_RELEASE
