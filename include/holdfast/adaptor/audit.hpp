// The checking adaptor's record of blocks, and its verdict on each free.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include <holdfast/adaptor/label.hpp>
#include <holdfast/driver/api.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// Methods return what is wrong, or nothing, so that the caller can report it under no lock.
/// A template only so that files which use no adaptor do not pay to compile it.
template <class Adaptor>
class audit {
 public:
  audit() = default;
  audit(const audit&) = delete;
  audit& operator=(const audit&) = delete;
  ~audit() {
    driver::guarded([&] {
      for (const auto& leaked : live_)
        diagnose(severity::error, "holdfast: leak of " + tell(leaked));
    });
  }

  std::string open(const void* block, std::size_t bytes, std::string origin) {
    const std::lock_guard lock(mutex_);
    std::string problem;
    if (const auto found = live_.find(block); found != live_.end()) {
      problem = "holdfast: upstream handed out again " + tell(*found) +
                "; was it freed without the checking adaptor?";
    }
    live_[block] = {bytes, std::move(origin), {}};
    freed_.erase(block);
    freed_long_ago_.erase(block);
    return problem;
  }

  /// A wrong free changes nothing.
  std::string close(const void* block, std::size_t bytes, std::string site) {
    const std::lock_guard lock(mutex_);
    const auto found = live_.find(block);
    if (found == live_.end()) return explain_unknown(block, site);
    if (found->second.bytes != bytes) {
      return "holdfast: wrong size at " + site + ": " + std::to_string(bytes) + " given for " +
             tell(*found);
    }
    if (freed_.size() == remembered_frees) freed_long_ago_ = std::exchange(freed_, {});
    found->second.freed_at = std::move(site);
    freed_.insert(live_.extract(found));
    return {};
  }

 private:
  /// A double free after more than this may be reported as a foreign pointer instead.
  static constexpr std::size_t remembered_frees = 1 << 16;

  struct record {
    std::size_t bytes = 0;
    std::string origin, freed_at;
  };
  using records = std::map<const void*, record>;

  static std::string tell(const std::pair<const void* const, record>& entry) {
    return std::to_string(entry.second.bytes) + " bytes at " + hex(entry.first) +
           ", allocated at " + entry.second.origin;
  }

  std::string explain_unknown(const void* block, const std::string& site) const {
    for (const records* past : {&freed_, &freed_long_ago_}) {
      if (const auto found = past->find(block); found != past->end()) {
        return "holdfast: double free at " + site + " of " + tell(*found) + " and freed at " +
               found->second.freed_at;
      }
    }
    const std::string foreign = "holdfast: foreign pointer at " + site + ": " + hex(block);
    if (const auto above = live_.upper_bound(block); above != live_.begin()) {
      const auto& below = *std::prev(above);
      const std::uintptr_t offset =
          reinterpret_cast<std::uintptr_t>(block) - reinterpret_cast<std::uintptr_t>(below.first);
      if (offset < below.second.bytes) {
        return foreign + " is " + std::to_string(offset) + " bytes into " + tell(below);
      }
    }
    return foreign + " did not come from this resource";
  }

  std::mutex mutex_;
  records live_, freed_, freed_long_ago_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
