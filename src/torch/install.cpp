// The functions that the Python package calls. Each returns null, or what is wrong.
#include <algorithm>
#include <exception>
#include <string>

#include "backend.hpp"
#include "host_backend.hpp"

namespace holdfast::torch {
namespace {

// Python calls under its interpreter's lock.
native_front* installed = nullptr;

framework::library& find_library() {
  framework::library* const library = holdfast_framework_library(framework::interface_version);
  TORCH_CHECK(library != nullptr,
              "the process has loaded the libholdfast of another release than this package");
  return *library;
}

caching::CUDAAllocator& find_native() {
  caching::CUDAAllocator& present = *caching::get();
  if (&present == installed) return installed->native();
  TORCH_CHECK(present.name() == "native", "PyTorch's allocator is the ", present.name(),
              " one, and holdfast can replace only the native one");
  return present;
}

void put_in_place(native_front* allocator) {
  installed = allocator;
  caching::allocator.store(allocator);
  c10::SetAllocator(c10::kCUDA, allocator);
}

// Graph trees check each block's deleter, and the blocks that they have now would keep theirs.
void refuse_if_pools_are_used(caching::CUDAAllocator& native) {
  const auto is_private = [](const SegmentInfo& each) {
    return number_of(each.owner_private_pool_id) != framework::no_pool;
  };
  TORCH_CHECK(std::ranges::none_of(native.snapshot({0, 0}, false).segments, is_private),
              "PyTorch has CUDA graphs or a MemPool already. Call holdfast.torch.install() "
              "earlier, or use holdfast.torch.mem_pool()");
}

template <class Step>
const char* failure_of(const Step& step) noexcept {
  static std::string message;
  try {
    step();
    return nullptr;
  } catch (const c10::Error& failure) {
    return (message = failure.what_without_backtrace()).c_str();
  } catch (const std::exception& failure) {
    return (message = failure.what()).c_str();
  }
}

void install() {
  if (dynamic_cast<backend*>(installed) != nullptr) return;
  caching::CUDAAllocator& native = find_native();
  if (native.initialized()) {
    native.emptyCache();
    refuse_if_pools_are_used(native);
  }
  put_in_place(new backend(find_library(), native));
  at::setHostAllocator(c10::kCUDA,
                       new host_backend(find_library(), *at::getHostAllocator(c10::kCUDA)));
}

void prepare_to_receive() {
  if (installed == nullptr) put_in_place(new native_front(find_library(), find_native()));
}

void begin_choice(holdfast_resource* resource) {
  dynamic_cast<backend&>(*caching::get()).begin_choice(resource);
}

}  // namespace
}  // namespace holdfast::torch

extern "C" {

HOLDFAST_API const char* holdfast_torch_install() {
  return holdfast::torch::failure_of(holdfast::torch::install);
}

HOLDFAST_API const char* holdfast_torch_prepare_to_receive() {
  return holdfast::torch::failure_of(holdfast::torch::prepare_to_receive);
}

HOLDFAST_API const char* holdfast_torch_begin_choice(holdfast_resource* resource) {
  return holdfast::torch::failure_of([&] { holdfast::torch::begin_choice(resource); });
}

HOLDFAST_API const char* holdfast_torch_end_choice() {
  return holdfast::torch::failure_of(holdfast::torch::chosen_resources::end_choice);
}
}
