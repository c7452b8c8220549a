// What a pool's handle calls. See Note [Compiled].
#pragma once

#include <cstddef>

#include <holdfast/pool/native_pool.hpp>
#include <holdfast/resource/resource_core.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class pool_front : public virtual resource_core {
 public:
  virtual void* allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) = 0;
  virtual void deallocate(stream_ref stream, void* block, std::size_t bytes) noexcept = 0;
  virtual native_pool& native() noexcept = 0;
  virtual void forget_earlier_peak() noexcept = 0;

 protected:
  ~pool_front() = default;
};

HOLDFAST_SLOW pool_front* make_pool(memory_kind kind, const pool_options& options,
                                    pool_origin origin, CUmemoryPool given);

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
