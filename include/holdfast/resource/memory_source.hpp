#pragma once

#include <cstddef>

#include <holdfast/core/resource.hpp>
#include <holdfast/placement/range.hpp>
#include <holdfast/resource/orphans.hpp>
#include <holdfast/resource/resource_core.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// How hard a search for memory tries. Each includes the one before.
enum class effort {
  usual,     // free memory, then growth
  thorough,  // moves idle memory, and may make a device stream wait for pending frees
  waiting,   // gives back what the driver takes only with a wait for the device
};

/// What the general path needs of an arena or a pool. None of these calls it back.
class memory_source : public virtual resource_core {
 public:
  virtual std::size_t largest_free_block() { return 0; }

 protected:
  ~memory_source() = default;

  virtual std::size_t block_size(std::size_t bytes, std::size_t alignment) const noexcept = 0;
  /// Throws `std::invalid_argument` unless these name a block that a graph can hold.
  virtual range live_block(const void* pointer, std::size_t bytes) = 0;
  /// Whether a block may span `at`.
  virtual bool joins(address at) const noexcept = 0;

  /// A block for the stream, or `nowhere`. With no stream, no queued work uses it.
  virtual address take(maybe_stream stream, const placement::request& wanted, effort how) = 0;
  /// Likewise with no stream, for a graph's heap, from which it may come back in parts.
  virtual address lend(const placement::request& wanted, effort how) {
    return take({}, wanted, how);
  }
  /// Lends exactly this range, which follows a lent one.
  virtual bool extend(range /*next*/, effort) { return false; }

  /// Whether a block that is being freed is known to be a live one. If not, the driver judges it.
  virtual bool checks_frees() const noexcept = 0;
  /// If it throws, the block is not freed.
  virtual void free_on(stream_ref stream, range block) = 0;
  /// Takes back a range that no queued work uses.
  virtual void release(range unused) = 0;

  /// These move what streams keep to the pending frees. Where no event covers that, the caller then
  /// waits for the device, and calls `after_device_wait` with the result.
  virtual void surrender_fenced() {}
  virtual std::size_t surrender_unfenced() { return 0; }
  virtual void after_device_wait(std::size_t /*surrendered*/) noexcept {}
  /// Whether another thread is taking memory from the driver, or giving it back.
  virtual bool is_changing() const noexcept { return false; }

  /// What no wait could bring back.
  virtual std::size_t bytes_against_limit() { return stats().used_bytes; }
  /// Whether its own limit would let it grow by that much.
  virtual bool may_grow_by(std::size_t bytes) = 0;
  virtual std::size_t reserved_bytes() = 0;
  /// Gives idle memory to the driver, down to `keep` reserved bytes.
  virtual void shrink(std::size_t keep, device_wait how) = 0;
  /// Likewise, but it may stop once that many bytes have gone.
  virtual void shed(std::size_t bytes, device_wait how) = 0;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
