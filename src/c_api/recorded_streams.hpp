// The streams that PyTorch's record_stream has named for each block.
//
// That call covers the work that a stream queues until the block's free, and `record_use` only
// what it has queued so far. So the streams wait here until the free.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include <holdfast/core/stream_ref.hpp>

namespace holdfast::c_api {

class recorded_streams {
 public:
  /// Every free's test: no lock, and no write. False is certain.
  bool may_list(const void* block) const noexcept {
    return filter_[bucket(block)].load(std::memory_order_relaxed) != 0;
  }

  void add(const void* block, stream_ref stream) {
    const std::lock_guard lock(mutex_);
    if (streams_ == nullptr) streams_ = new table;
    const auto [entry, is_new] = streams_->try_emplace(block);
    if (is_new) ++filter_[bucket(block)];
    std::vector<stream_ref>& named = entry->second;
    if (std::ranges::find(named, stream) == named.end()) named.push_back(stream);
  }

  /// Only after `may_list` has said true.
  std::vector<stream_ref> take(const void* block) noexcept {
    const std::lock_guard lock(mutex_);
    auto entry = streams_->extract(block);
    if (entry.empty()) return {};
    --filter_[bucket(block)];
    return std::move(entry.mapped());
  }

 private:
  using table = std::unordered_map<const void*, std::vector<stream_ref>>;

  static std::size_t bucket(const void* block) noexcept {
    return (reinterpret_cast<std::uintptr_t>(block) * 0x9e3779b97f4a7c15) >> 52;
  }

  std::array<std::atomic<std::uint32_t>, 4096> filter_{};
  std::mutex mutex_;
  table* streams_ = nullptr;  // see Note [Nothing is destroyed at exit]
};

}  // namespace holdfast::c_api
