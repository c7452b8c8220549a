#include "failing_new.hpp"

#include <atomic>
#include <cstdlib>
#include <new>

#include "sim/control.hpp"

namespace holdfast::test {
namespace {

thread_local std::uint64_t countdown = 0;
thread_local bool lasts = false;
std::atomic<bool> exhausted{false};

bool refuses() {
  if ((countdown == 0 && !exhausted) || sim::inside_call()) return false;
  if (countdown == 0) return true;
  if (--countdown != 0) return false;
  exhausted = lasts;
  return true;
}

void* allocate(std::size_t bytes, std::size_t alignment) {
  void* block = nullptr;
  if (refuses() || posix_memalign(&block, alignment, bytes) != 0) throw std::bad_alloc();
  return block;
}

}  // namespace

void fail_allocation(std::uint64_t n) {
  countdown = n;
  lasts = false;
  exhausted = false;
}

void fail_allocations_from(std::uint64_t n) {
  fail_allocation(n);
  lasts = true;
}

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
