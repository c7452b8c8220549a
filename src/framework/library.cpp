// The devices that frameworks have opened, once in a process.
#include <array>
#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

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

  std::shared_ptr<device_memory> adopt(holdfast_resource* resource) override {
    const auto end = [resource](arena_memory* memory) {
      delete memory;
      c_api::disown(resource);
    };
    auto* const memory = new arena_memory(*resource);
    ++resource->owners;
    std::shared_ptr<arena_memory> made(memory, end);
    const std::lock_guard lock(opening_);
    for_each_open([&](int peer) { grant_if_possible(*made, peer); });
    std::erase_if(adopted(), [](const auto& each) { return each.expired(); });
    adopted().push_back(made);
    return made;
  }

  int current_device() override { return holdfast::current_device(); }
  std::size_t total_memory(int device) override { return driver::device(device).total_memory(); }
  void expect_plain_peer_copies() override { c_api::expect_plain_peer_copies(); }
  holdfast_resource* pinned(int device) override { return &c_api::default_pinned(device); }
  void listen_to_pinned(int device, listener& one) override {
    listen_to_pages(pinned(device)->arena(), one);
  }

  std::shared_ptr<void> import_shared(const std::string& handle, int device) override {
    return import_pages(handle, device);
  }

 private:
  // NCCL and CuPy enable peer access between contexts, which does not cover mapped pages or pools.
  void connect_to_peers(int device) const {
    for_each_open([&](int peer) {
      grant_if_possible(c_api::fix_default(device), peer);
      grant_if_possible(c_api::fix_default(peer), device);
    });
    for (const std::weak_ptr<arena_memory>& each : adopted()) {
      if (const auto memory = each.lock()) grant_if_possible(*memory, device);
    }
  }

  template <class Visitor>
  void for_each_open(const Visitor& visitor) const {
    for (std::size_t index = 0; index < opened_.size(); ++index) {
      if (opened_[index] != nullptr) visitor(static_cast<int>(index));
    }
  }

  static std::vector<std::weak_ptr<arena_memory>>& adopted() {
    static auto* const all = new std::vector<std::weak_ptr<arena_memory>>();
    return *all;
  }

  static void grant_if_possible(auto& owner, int peer) {
    try {
      owner.grant_access(peer);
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
