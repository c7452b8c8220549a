// The exception that says where the bytes are when there are none left.
#pragma once

#include <cstddef>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>

#include <holdfast/core/statistics.hpp>
#include <holdfast/core/stream_ref.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

struct shortage {
  int device = 0;
  std::size_t requested_bytes = 0;
  std::size_t limit = unlimited;
  statistics stats{};
  std::size_t largest_free_block = 0;  // arenas only: the driver does not tell it for a pool
  std::size_t device_free_bytes = 0;
  std::optional<stream_ref> stream{};   // none for `allocate_sync`
  std::optional<cuuint64_t> capture{};  // its id, if the stream is capturing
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

}  // namespace holdfast::inline HOLDFAST_RELEASE
