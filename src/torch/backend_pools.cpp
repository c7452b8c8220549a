// Private pools: those of graphs, MemPools, and the checkpoints of graph trees.
#include "backend.hpp"

namespace holdfast::torch {
namespace {

struct checkpoint final : caching::AllocatorState {
  MempoolId_t pool;
  std::vector<framework::block> live;
};

}  // namespace

bool backend::is_native(DeviceIndex device, MempoolId_t pool) {
  if (on(device).pools.has(pool)) return false;
  const std::lock_guard lock(native_pools_mutex_);
  if (native_pools_.contains({device, pool})) return true;
  if (!came_late_) return false;
  try {
    return native_.getPoolUseCount(device, pool) > 0;
  } catch (const c10::Error&) {
    return false;  // it has no other way to say that it does not know the pool
  }
}

// The native allocator avoids events only while it has a route, which it takes for a sign of a
// capture. So it gets one that takes no allocation, to a pool that stays empty.
void backend::tell_native_of_route(DeviceIndex device, int change) {
  constexpr MempoolId_t empty_pool{0, c10::CaptureId_t{1} << 60};
  const std::lock_guard lock(native_pools_mutex_);
  const auto [count, is_first] = arena_routes_.try_emplace(device, 0);
  if (is_first) native_.createOrIncrefPool(device, empty_pool);
  if (count->second == 0) {
    native_.beginAllocateToPool(device, empty_pool, [](cudaStream_t) { return false; });
    native_.releasePool(device, empty_pool);
  }
  count->second += change;
  if (count->second == 0) native_.endAllocateToPool(device, empty_pool);
}

void backend::createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                                 std::shared_ptr<CUDAAllocator> source) {
  if (source == nullptr && !is_native(device, pool)) return on(device).pools.add_reference(pool);
  add_native_reference(device, pool, std::move(source));
}

void backend::add_native_reference(DeviceIndex device, MempoolId_t pool,
                                   std::shared_ptr<CUDAAllocator> source) {
  native_.createOrIncrefPool(device, pool, std::move(source));
  const std::lock_guard lock(native_pools_mutex_);
  native_pools_.emplace(device, pool);
}

void backend::releasePool(DeviceIndex device, MempoolId_t pool) {
  device_allocator& own = on(device);
  if (!own.pools.has(pool)) {
    native_.releasePool(device, pool);
    if (native_.getPoolUseCount(device, pool) != 0) return;
    own.pools.set_spare(pool, false);
    const std::lock_guard lock(native_pools_mutex_);
    native_pools_.erase({device, pool});
  } else if (own.pools.drop_reference(pool)) {
    own.pools.set_spare(pool, false);
    if (own.opened() == nullptr) return;
    own.for_each_memory([&](auto& each) { each.close_pool(number_of(pool)); });
    own.counts.count_pool(pool, 0);
  }
}

int backend::getPoolUseCount(DeviceIndex device, MempoolId_t pool) {
  if (is_native(device, pool)) return native_.getPoolUseCount(device, pool);
  return on(device).pools.use_count(pool);
}

void backend::beginAllocateToPool(DeviceIndex device, MempoolId_t pool,
                                  std::function<bool(cudaStream_t)> filter) {
  const bool natively = is_native(device, pool);
  if (natively) native_.beginAllocateToPool(device, pool, filter);
  on(device).pools.begin_route({pool, natively}, std::move(filter));
  if (natively) return;
  on(device).pools.add_reference(pool);
  tell_native_of_route(device, 1);
}

void backend::endAllocateToPool(DeviceIndex device, MempoolId_t pool) {
  device_allocator& own = on(device);
  const std::optional<pool_choice> ended = own.pools.end_route(pool);
  if (!ended || ended->is_native) {
    native_.endAllocateToPool(device, pool);
  } else {
    tell_native_of_route(device, -1);
  }
  // A MemPool's route may end in the middle of a graph's.
  if (!own.pools.has_routes()) own.for_each_memory([](auto& each) { each.end_captures(); });
}

void backend::setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool value) {
  on(device).pools.set_spare(pool, value);
}

// A MemPool calls this as it is made, so the pool has no memory yet.
void backend::setNoSplit(DeviceIndex device, MempoolId_t pool) {
  for (; on(device).pools.has(pool); on(device).pools.drop_reference(pool)) {
    add_native_reference(device, pool, nullptr);
  }
  native_.setNoSplit(device, pool);
}

bool backend::checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                       const std::unordered_set<void*>& expected) {
  if (!on(device).pools.has(pool)) return native_.checkPoolLiveAllocations(device, pool, expected);
  const std::vector<framework::block> live = on(device).live_blocks(pool);
  const auto is_expected = [&](const framework::block& each) {
    return expected.contains(each.begin);
  };
  return live.size() == expected.size() && std::ranges::all_of(live, is_expected);
}

std::shared_ptr<caching::AllocatorState> backend::getCheckpointState(DeviceIndex device,
                                                                     MempoolId_t pool) {
  if (!on(device).pools.has(pool)) return native_.getCheckpointState(device, pool);
  auto saved = std::make_shared<checkpoint>();
  saved->pool = pool;
  saved->live = on(device).live_blocks(pool);
  return saved;
}

// A replay allocates nothing, so before a tree records a new branch, it has the pool's blocks set
// to those that the replayed graph left alive when it was recorded.
caching::CheckpointDelta backend::setCheckpointPoolState(
    DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) {
  const auto* const saved = dynamic_cast<const checkpoint*>(state.get());
  if (saved == nullptr) {
    caching::CheckpointDelta delta = native_.setCheckpointPoolState(device, std::move(state));
    for (c10::DataPtr& each : delta.dataptrs_allocd)
      each = owner_of(each.release_context(), device);
    return delta;
  }
  device_allocator& own = on(device);
  TORCH_CHECK(own.pools.has(saved->pool), "holdfast: the checkpoint's pool is gone");
  caching::CheckpointDelta delta;
  for (const framework::block& each : own.live_blocks(saved->pool)) {
    delete_block(each.begin);
    delta.ptrs_freed.push_back(each.begin);
  }
  for (const framework::block& each : saved->live) {
    own.restore(each);
    delta.dataptrs_allocd.push_back(owner_of(each.begin, device));
  }
  return delta;
}

#if HOLDFAST_TORCH_SINCE(16)
void backend::restoreExpandableSegment(
    DeviceIndex device, cudaStream_t stream, MempoolId_t pool, bool is_small, std::size_t address,
    std::size_t reserved, std::size_t page, caching::Expandable_Segments_Handle_Type handles,
    const std::vector<std::pair<std::size_t, std::size_t>>& mapped) {
  TORCH_CHECK(is_native(device, pool),
              "holdfast: an arena cannot take the addresses of another process's segments");
  native_.restoreExpandableSegment(device, stream, pool, is_small, address, reserved, page, handles,
                                   mapped);
}
#endif

}  // namespace holdfast::torch
