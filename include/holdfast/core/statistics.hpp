// Where a resource's bytes are, and the exception that says so when there are none left.
#pragma once

#include <cstddef>
#include <limits>
#include <new>
#include <stdexcept>
#include <string>

namespace holdfast {

inline constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

/// Blocks count with their rounded size. Reserved bytes that are not used, cached or pending are
/// free for any stream.
struct statistics {
  std::size_t used_bytes = 0;      // in live blocks, or kept for graphs
  std::size_t reserved_bytes = 0;  // taken from the driver
  std::size_t peak_used_bytes = 0;
  std::size_t peak_reserved_bytes = 0;
  std::size_t cached_bytes = 0;   // freed, and in a stream's cache
  std::size_t pending_bytes = 0;  // freed, behind work that has not been seen to finish
  std::size_t graph_bytes = 0;    // the part of `used_bytes` that is freed, but kept for graphs
};

struct shortage {
  int device = 0;
  std::size_t requested_bytes = 0;
  std::size_t limit = unlimited;
  statistics stats{};
  std::size_t largest_free_block = 0;  // arenas only: the driver does not tell it for a pool
  std::size_t device_free_bytes = 0;
};

class [[gnu::visibility("default")]] out_of_memory : public std::bad_alloc {
 public:
  explicit out_of_memory(const shortage& details = {})
      : details_(details), message_(describe(details)) {}  // NOLINT(bugprone-throw-keyword-missing)

  const char* what() const noexcept override { return message_.what(); }
  const shortage& details() const noexcept { return details_; }

 private:
  static std::string describe(const shortage& s) {
    const auto figure = [](const char* label, std::size_t bytes) {
      return label + std::to_string(bytes);
    };
    return "holdfast: out of memory on device " + std::to_string(s.device) +
           figure(". In bytes: requested ", s.requested_bytes) +
           figure(", in use ", s.stats.used_bytes - s.stats.graph_bytes) +
           figure(", cached ", s.stats.cached_bytes) + figure(", pending ", s.stats.pending_bytes) +
           figure(", held by graphs ", s.stats.graph_bytes) +
           figure(", largest free block ", s.largest_free_block) +
           figure(", reserved ", s.stats.reserved_bytes) +
           (s.limit == unlimited ? "" : figure(", limit ", s.limit)) +
           figure(", free on the device ", s.device_free_bytes);
  }

  shortage details_;
  std::runtime_error message_;  // a string that copies without throwing
};

}  // namespace holdfast
