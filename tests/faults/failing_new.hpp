// A replaced operator new that can be made to fail.
#pragma once

#include <cstdint>

namespace holdfast::test {

/// Fails this thread's `n`-th allocation from now, once; 0 disarms.
void fail_allocation(std::uint64_t n);
/// The same, and then every allocation of every thread fails too, until `fail_allocation(0)`.
void fail_allocations_from(std::uint64_t n);
/// Whether the last armed failure is still to come.
bool allocation_failure_pending();

}  // namespace holdfast::test
