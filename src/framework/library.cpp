// The devices that frameworks have opened, once in a process.
#include <array>
#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string>

#include "arena_memory.hpp"
#include "c_api/defaults.hpp"
#include "page_sharing.hpp"

namespace holdfast::framework {
namespace {

// See Note [Nothing is destroyed at exit].
class process_library final : public library {
 public:
  device_memory& open(int device) override {
    const auto index = static_cast<std::size_t>(device);
    if (arena_memory* const found = index < opened_.size() ? opened_[index].load() : nullptr) {
      return *found;
    }
    holdfast_resource& resource = c_api::fix_default(device);
    const std::lock_guard lock(opening_);
    if (opened_[index] == nullptr) {
      connect_to_peers(device);
      opened_[index] = new arena_memory(resource);
    }
    return *opened_[index];
  }

  int current_device() override { return holdfast::current_device(); }
  std::size_t total_memory(int device) override { return driver::device(device).total_memory(); }
  void expect_plain_peer_copies() override { c_api::expect_plain_peer_copies(); }
  holdfast_resource* pinned(int device) override { return &c_api::default_pinned(device); }

  std::shared_ptr<void> import_shared(const std::string& handle, int device) override {
    return import_pages(handle, device);
  }

 private:
  // NCCL and CuPy enable peer access between contexts, which does not cover mapped pages or pools.
  void connect_to_peers(int device) const {
    for (std::size_t index = 0; index < opened_.size(); ++index) {
      if (opened_[index] == nullptr) continue;
      grant_if_possible(device, static_cast<int>(index));
      grant_if_possible(static_cast<int>(index), device);
    }
  }

  static void grant_if_possible(int owner, int peer) {
    try {
      c_api::fix_default(owner).grant_access(peer);
    } catch (const error& failure) {
      const CUresult code = failure.code();
      if (code != CUDA_ERROR_PEER_ACCESS_UNSUPPORTED && code != CUDA_ERROR_TOO_MANY_PEERS) throw;
    }
  }

  std::array<std::atomic<arena_memory*>, c_api::most_devices> opened_{};
  std::mutex opening_;
};

constinit process_library only;

}  // namespace
}  // namespace holdfast::framework

holdfast::framework::library* holdfast_framework_library(int version) {
  return version == holdfast::framework::interface_version ? &holdfast::framework::only : nullptr;
}
