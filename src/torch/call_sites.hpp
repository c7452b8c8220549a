// Tells PyTorch's requests for a cuBLAS workspace from the rest.
#pragma once

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <unordered_map>

namespace holdfast::torch {

/// Note [Workspaces]
/// PyTorch allocates a workspace at a stream's first matrix product, and keeps it for all later
/// ones. In a chosen resource it would be paused with one model while another still used it, so it
/// goes to the default. Only the caller shows what such a request is for, and PyTorch exports the
/// functions that make it. Thread-safe.
class call_sites {
 public:
  /// `site` is where the allocator, which is on the stack now, will return to.
  bool asks_for_workspace(const void* site) {
    std::unique_lock lock(mutex_);
    if (const auto found = known_.find(site); found != known_.end()) return found->second;
    lock.unlock();
    std::array<void*, 16> stack{};
    auto* const end = stack.data() + backtrace(stack.data(), stack.size());
    auto* const first = std::find(stack.data(), end, site);
    const bool asks = std::any_of(first, first + std::min(end - first, depth), is_in_cublas_setup);
    lock.lock();
    return known_[site] = asks;
  }

 private:
  static constexpr std::ptrdiff_t depth = 4;

  static bool is_in_cublas_setup(const void* code) {
    Dl_info found{};
    return dladdr(code, &found) != 0 && found.dli_sname != nullptr &&
           std::strstr(found.dli_sname, "CUDABlas") != nullptr;
  }

  std::mutex mutex_;
  std::unordered_map<const void*, bool> known_;
};

}  // namespace holdfast::torch
