// Structs whose caller was compiled against another release, and so gives another size.
#pragma once

#include <holdfast/holdfast.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <stdexcept>

namespace holdfast::c_api {

inline constexpr std::size_t first_options_size =
    offsetof(holdfast_options, initial_size) + sizeof(size_t);
inline constexpr std::size_t first_statistics_size =
    offsetof(holdfast_statistics, graph_bytes) + sizeof(size_t);

inline void require_size(std::size_t size, std::size_t least) {
  if (size < least) throw std::invalid_argument("holdfast: no release has a struct of that size");
}

inline holdfast_options read_sized(const holdfast_options& given, std::size_t size) {
  require_size(size, first_options_size);
  holdfast_options known{};
  const std::size_t shared = std::min(size, sizeof known);
  std::memcpy(&known, &given, shared);
  const auto* const bytes = reinterpret_cast<const unsigned char*>(&given);
  if (std::any_of(bytes + shared, bytes + size, [](unsigned char each) { return each != 0; })) {
    throw std::invalid_argument("holdfast: an option is set that needs a later libholdfast");
  }
  return known;
}

inline void write_sized(const holdfast_statistics& known, holdfast_statistics& target,
                        std::size_t size) {
  require_size(size, first_statistics_size);
  std::memset(&target, 0, size);
  std::memcpy(&target, &known, std::min(size, sizeof known));
}

}  // namespace holdfast::c_api
