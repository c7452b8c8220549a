// Allocating, freeing and sharing blocks.
#include "backend.hpp"

namespace holdfast::torch {

c10::DataPtr backend::allocate(std::size_t bytes) {
  if (!caches_.load(std::memory_order_relaxed)) return native_.allocate(bytes);
  const DeviceIndex device = current_device();
  if (bytes == 0) return owner_of(nullptr, device);
  return owner_of(on(device).allocate(bytes, c10::cuda::getCurrentCUDAStream(device)), device);
}

void* backend::raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) {
  if (!caches_.load(std::memory_order_relaxed)) return native_.raw_alloc_with_stream(bytes, stream);
  return bytes != 0 ? on(current_device()).allocate(bytes, stream) : nullptr;
}

void* backend::raw_alloc(std::size_t bytes) {
  return raw_alloc_with_stream(bytes, c10::cuda::getCurrentCUDAStream(current_device()));
}

// The native allocator reports an address that neither of the two knows.
void backend::delete_block(void* begin) {
  if (!only_->free_if_held(begin)) only_->native_deleter_(begin);
}

void backend::raw_delete(void* begin) {
  if (!free_if_held(begin)) native_.raw_delete(begin);
}

c10::DeleterFnPtr backend::raw_deleter() const {
  return caches_ ? delete_block : native_.raw_deleter();
}

inline bool backend::free_if_held(void* begin) {
  for (const auto& device : devices_) {
    if (device->free(device->opened(), begin)) return true;
  }
  return begin == nullptr || free_if_chosen(begin);
}

bool backend::free_if_chosen(void* begin) {
  return std::ranges::any_of(devices_,
                             [&](const auto& each) { return each->free_if_chosen(begin); });
}

// Asking the runtime takes a fifth of an allocation's time.
inline DeviceIndex backend::current_device() const {
  return devices_.size() == 1 ? DeviceIndex{0} : c10::cuda::current_device();
}

device_allocator& backend::on(DeviceIndex device) {
  const auto index = static_cast<std::size_t>(static_cast<unsigned char>(device));
  TORCH_CHECK(index < devices_.size(), "Invalid device argument ", static_cast<int>(device),
              ": did you call init?");
  return *devices_[index];
}

std::optional<backend::holder> backend::holder_of(const void* begin) {
  for (const auto& device : devices_) {
    if (auto* const memory = device->holder_of(begin)) return holder{device.get(), memory};
  }
  return {};
}

void backend::begin_choice(holdfast_resource* resource) {
  int memory = 0;
  int device = 0;
  TORCH_CHECK(holdfast_locate(resource, &memory, &device) == HOLDFAST_OK, holdfast_last_error());
  TORCH_CHECK(memory != HOLDFAST_PINNED, "CUDA tensors cannot come from pinned memory");
  TORCH_CHECK(caches_, "PyTorch's caching is switched off, so its tensors come from no resource");
  on(static_cast<DeviceIndex>(device)).begin_choice(resource);
}

void backend::recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) {
  // PyTorch ignores a tensor that only wraps memory, such as a CuPy array's. One that was sent to
  // another process has a foreign deleter too, but still owns its block.
  const bool is_own = pointer.get_deleter() == delete_block;
  if (const auto found = holder_of(pointer.get())) {
    if (!is_own && !found->memory->is_shared(pointer.get())) return;
    return found->memory->record_stream(pointer.get(), stream, stream.device_index());
  }
  if (!is_own) return native_.recordStream(pointer, stream);
  c10::DataPtr as_native(pointer.get(), pointer.get(), native_deleter_, pointer.device());
  const auto keep = c10::make_scope_exit([&] { as_native.release_context(); });
  native_.recordStream(as_native, stream);
}

backend::backend(framework::library& library, caching::CUDAAllocator& native)
    : native_front(library, native) {
  only_ = this;
  if (came_late_) init(c10::cuda::device_count());
}

void backend::init(int device_count) {
  if (!devices_.empty()) return;
  native_.init(device_count);
  const auto count = static_cast<DeviceIndex>(device_count);
  for (DeviceIndex device = 0; device < count; ++device) {
    devices_.push_back(std::make_unique<device_allocator>(device, library_, native_));
  }
  if (came_late_) {
    for (const SegmentInfo& each : native_.snapshot({0, 0}, false).segments) {
      on(each.device).counts.adopt_native(each);
    }
    for (DeviceIndex device = 0; device < count; ++device) {
      const double fraction = native_.getMemoryFraction(device);
      if (fraction < 1) on(device).set_fraction(fraction);
    }
  }
  native_.attachAllocatorTraceTracker(
      [this](const TraceEntry& entry) { on(entry.device_).counts.follow_native(entry); });
}

void backend::enable(bool value) {
  native_.enable(value);
  caches_ = value && may_cache_;
}

double backend::getMemoryFraction(DeviceIndex device) { return on(device).fraction(); }

void backend::setMemoryFraction(double fraction, DeviceIndex device) {
  on(device).set_fraction(fraction);
  native_.setMemoryFraction(fraction, device);
}

// A MemPool names itself here as it dies. Only a wait for the device frees its memory, and that
// frees all the rest too.
void backend::emptyCache(MempoolId_t pool) {
  const bool for_all = number_of(pool) == framework::no_pool;
  bool is_for_arena = for_all;
  for (const auto& device : devices_) {
    if (device->pools.has(pool) || (!for_all && device->pool_bytes(pool) == 0)) continue;
    device->trim();
    is_for_arena = true;
  }
  const auto is_capturing = [](const auto& device) { return device->pools.has_routes(); };
  if (for_all ? std::ranges::none_of(devices_, is_capturing) : !is_for_arena) {
    native_.emptyCache(pool);
  }
}

void backend::cacheInfo(DeviceIndex device, std::size_t* largest) {
  *largest = std::max(*largest, on(device).current().largest_block());
}

void backend::enablePeerAccess(DeviceIndex reader, DeviceIndex owner) {
  native_.enablePeerAccess(reader, owner);
  on(owner).memory().grant_access(reader);
  on(reader).memory();  // an open device also gets access to the chosen resources, later ones too
}

// Extensions pass the result to cudaIpcGetMemHandle, and send their offset from it.
void* backend::getBaseAllocation(void* begin, std::size_t* size) {
  const auto found = holder_of(begin);
  if (!found) return native_.getBaseAllocation(begin, size);
  const framework::block segment = found->memory->segment_around(found->memory->find(begin));
  if (size != nullptr) *size = segment.bytes;
  return segment.begin;
}

caching::ShareableHandle backend::shareIpcHandle(void* begin) {
  const auto found = holder_of(begin);
  if (!found) return native_.shareIpcHandle(begin);
  framework::shared_block shared = found->memory->share(begin);
  return {shared.offset, std::move(shared.handle)};
}

#if HOLDFAST_TORCH_SINCE(13)
c10::DataPtr backend::allocateWithAddress(std::size_t bytes, void* begin) {
  const DeviceIndex device = current_device();
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device);
  const pool_choice pool = on(device).pools.choose(stream);
  if (pool.is_native || !caches_) return native_.allocateWithAddress(bytes, begin);
  if (bytes == 0) return owner_of(nullptr, device);
  on(device).restore({begin, bytes, stream, number_of(pool.id)});
  return owner_of(begin, device);
}
#endif

}  // namespace holdfast::torch
