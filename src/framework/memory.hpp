// What libholdfast offers the PyTorch backend and the CuPy module: resources that are
// used under Note [Bound blocks]. It is not part of the C ABI, and it needs no CUDA header, because
// the PyTorch backend is compiled against it on the user's machine.
#pragma once

#include <holdfast/holdfast.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace holdfast::framework {

/// Names a private pool, whose free memory serves that pool alone. The caller chooses the number,
/// below 2^63.
using pool_id = std::uint64_t;
inline constexpr pool_id no_pool = 0;

/// Here and below, a null stream is the legacy stream.
struct block {
  void* begin = nullptr;
  std::size_t bytes = 0;  // as requested
  holdfast_stream stream = nullptr;
  pool_id pool = no_pool;
};

enum class free_result {
  unknown,   // no live block of this device begins there, and nothing has changed
  complete,  // the block's stream may have it again
  delayed,   // a recorded stream may still use it; the listener hears when that ends
};

/// A stretch of reserved memory with one owner and one state.
struct piece {
  enum class use { live, delayed, free };

  block what;  // `bytes` is 0 if it is free
  std::size_t size = 0;
  use state = use::free;
  bool is_small = false;  // in the addresses that small blocks have to themselves
};

/// Calls come from any thread, some under the arena's locks. They must not call back.
class listener {
 public:
  virtual void reserved(void* begin, std::size_t size, bool is_small) noexcept = 0;
  virtual void released(void* begin, std::size_t size, bool is_small) noexcept = 0;
  virtual void completed(const block& delayed) noexcept = 0;

 protected:
  ~listener() = default;
};

/// Bytes for another process, and where the block begins in the memory that they name.
struct shared_block {
  std::string handle;
  std::ptrdiff_t offset = 0;
};

/// Thread-safe. A lack of memory throws a `std::bad_alloc` that says where the
/// bytes are; any other failure throws another `std::exception`.
class device_memory {
 public:
  /// A block from what the stream has freed, or null. It never waits. The device must be current,
  /// if any is.
  virtual void* reuse(holdfast_stream stream, std::size_t bytes, pool_id pool) = 0;
  /// Grows if it must, and waits for the device before it fails. Null only for zero bytes.
  virtual void* allocate(holdfast_stream stream, std::size_t bytes, pool_id pool) = 0;
  /// Never waits, and touches no stream but those given to `record_stream`.
  virtual free_result free(void* begin, block& freed) noexcept = 0;
  /// `begin` is null if no live block begins there.
  virtual block find(const void* begin) const noexcept = 0;

  /// The whole allocations of the driver that a live block lies in.
  virtual block segment_around(const block& live) = 0;

  /// The block's free will wait for all that the stream, which is `device`'s, has queued by then.
  virtual void record_stream(void* begin, holdfast_stream stream, int device) = 0;
  /// Call just before a stream is destroyed. The next stream to get its handle can then have its
  /// memory.
  virtual void end_stream(holdfast_stream stream) = 0;

  /// A pool begins with its first block. Once it is closed, its memory returns with a trim.
  virtual void close_pool(pool_id pool) = 0;
  /// No capture is under way now, so that what a capture's branches used is free again.
  virtual void end_captures() = 0;
  virtual std::size_t pool_bytes(pool_id pool) = 0;
  virtual std::vector<block> live_blocks(pool_id pool) = 0;
  /// Makes free memory of a stream or a pool into this block again. False if any of it is not free
  /// there.
  virtual bool restore(const block& earlier) = 0;

  /// Waits for the device if there is anything to give back.
  virtual void trim() = 0;
  /// `SIZE_MAX` stands for no limit.
  virtual std::size_t limit() const = 0;
  virtual void set_limit(std::size_t bytes) = 0;
  virtual holdfast_statistics stats() = 0;
  virtual void reset_peaks() = 0;
  /// How often a request has found that the arena could not simply grow.
  virtual std::size_t shortages() const = 0;
  /// The largest request that would succeed with no wait.
  virtual std::size_t largest_block() = 0;
  /// All reserved memory, in address order.
  virtual std::vector<piece> pieces() = 0;
  /// The listener hears first of all that is reserved now. There is one, and it stays.
  virtual void listen(listener& one) = 0;

  virtual void grant_access(int peer) = 0;
  /// The resource cannot pause until the block is freed.
  virtual shared_block share(const void* begin) = 0;
  virtual bool is_shared(const void* begin) = 0;

  virtual const holdfast_resource* resource() const noexcept = 0;
  /// Its maker has destroyed the resource, and no block or pool is left in it.
  virtual bool is_abandoned() = 0;

 protected:
  ~device_memory() = default;
};

class library {
 public:
  /// From the first call on, the device's default cannot be replaced. Devices that are opened get
  /// access to one another's memory, where the hardware allows it.
  virtual device_memory& open(int device) = 0;
  /// Any other resource of an open device, once. The resource lasts as long as the result.
  virtual std::shared_ptr<device_memory> adopt(holdfast_resource* resource) = 0;
  /// The device of the calling thread's context, else 0.
  virtual int current_device() = 0;
  virtual std::size_t total_memory(int device) = 0;
  /// For a framework that copies between devices with plain `cudaMemcpyAsync`. Defaults that are
  /// made from now on use classic segments if some device has no peer access to theirs.
  virtual void expect_plain_peer_copies() = 0;

  /// The process's pinned arena, which is made on `device` at the first call.
  virtual holdfast_resource* pinned(int device) = 0;
  /// As `device_memory::listen`, but the listener hears of no blocks.
  virtual void listen_to_pinned(int device, listener& one) = 0;

  /// Maps what `share` named in another process, until the result dies. Null for a handle of
  /// another kind, such as the driver's own.
  virtual std::shared_ptr<void> import_shared(const std::string& handle, int device) = 0;

 protected:
  ~library() = default;
};

/// Changes whenever this file does.
inline constexpr int interface_version = 2;

}  // namespace holdfast::framework

/// Null if this libholdfast has another version of the interface.
extern "C" HOLDFAST_API holdfast::framework::library* holdfast_framework_library(int version);
