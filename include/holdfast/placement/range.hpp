#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::placement {

using address = std::uintptr_t;

inline constexpr address nowhere = ~address{0};

/// Every address and size in this layer is a multiple of it.
inline constexpr std::size_t unit = 256;
/// What the frameworks and textures need. A block with this alignment also has such a size, so
/// that its neighbours stay aligned.
inline constexpr std::size_t wide_unit = 512;

struct range {
  address begin = 0;
  std::size_t size = 0;

  constexpr address end() const noexcept { return begin + size; }
  bool operator==(const range&) const = default;
};

/// The two must meet.
constexpr range overlap(range a, range b) noexcept {
  const address begin = a.begin > b.begin ? a.begin : b.begin;
  return {begin, (a.end() < b.end() ? a.end() : b.end()) - begin};
}

/// Blocks of very different sizes are kept apart. A small one that lives long would otherwise split
/// the holes that large ones need, and keep a large page from the driver.
enum class zone : std::uint8_t { small, medium, large };
inline constexpr std::array zones{zone::small, zone::medium, zone::large};
inline constexpr std::size_t largest_small_block = 64 << 10;
inline constexpr std::size_t largest_medium_block = 1 << 20;

constexpr zone zone_of(std::size_t size) noexcept {
  return static_cast<zone>(int{size > largest_small_block} + int{size > largest_medium_block});
}

struct request {
  std::size_t size = 0;
  std::size_t alignment = unit;
  placement::zone zone = zone_of(size);
};

/// What `take(request)` gives in the request's own zone, or failing that in another.
template <class Take>
address in_any_zone(request wanted, const Take& take) {
  const zone own = wanted.zone;
  address block = take(wanted);
  for (const zone each : zones) {
    wanted.zone = each;
    if (block == nowhere && each != own) block = take(wanted);
  }
  return block;
}

constexpr std::size_t round_down(std::size_t value, std::size_t power_of_two) noexcept {
  return value & ~(power_of_two - 1);
}

constexpr std::size_t round_up(std::size_t value, std::size_t power_of_two) noexcept {
  return round_down(value + power_of_two - 1, power_of_two);
}

constexpr std::size_t hash(std::uint64_t value, int bits) noexcept {
  return (value * 0x9e3779b97f4a7c15) >> (64 - bits);
}

/// Where a block would begin in `space`, or `nowhere`.
constexpr address fit(range space, std::size_t size, std::size_t alignment) noexcept {
  const address begin = round_up(space.begin, alignment);
  return begin + size <= space.end() ? begin : nowhere;
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::placement

namespace holdfast::inline HOLDFAST_RELEASE::detail {
using placement::address;
using placement::nowhere;
using placement::range;
}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
