#include "failing_new.hpp"

#include <cstdlib>
#include <new>

#include "sim/control.hpp"

namespace holdfast::test {
namespace {

thread_local std::uint64_t countdown = 0;

void* allocate(std::size_t bytes, std::size_t alignment) {
  void* block = nullptr;
  const bool counts = countdown != 0 && !sim::inside_call();
  if (counts) --countdown;
  const bool refuse = counts && countdown == 0;
  if (refuse || posix_memalign(&block, alignment, bytes) != 0) throw std::bad_alloc();
  return block;
}

}  // namespace

void fail_allocation(std::uint64_t n) { countdown = n; }
bool allocation_failure_pending() { return countdown != 0; }

}  // namespace holdfast::test

void* operator new(std::size_t bytes) {
  return holdfast::test::allocate(bytes, __STDCPP_DEFAULT_NEW_ALIGNMENT__);
}
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return holdfast::test::allocate(bytes, static_cast<std::size_t>(alignment));
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, std::size_t) noexcept { std::free(block); }
void operator delete(void* block, std::align_val_t) noexcept { std::free(block); }
void operator delete(void* block, std::size_t, std::align_val_t) noexcept { std::free(block); }
