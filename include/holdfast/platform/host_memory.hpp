// How much memory the host has. Linux grants any request, and ends the process that touches too
// much, so a pinned resource has to ask first.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// The number that `format` finds at the start of a file, or the largest there is.
inline std::size_t scan_file(const char* path, const char* format) noexcept {
  std::size_t value = ~std::size_t{0};
  if (std::FILE* const file = std::fopen(path, "re")) {
    if (std::fscanf(file, format, &value) != 1) value = ~std::size_t{0};
    std::fclose(file);
  }
  return value;
}

/// The machine's memory, or its container's if that is less.
inline std::size_t host_memory() noexcept {
  return std::min({static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)),
                   scan_file("/sys/fs/cgroup/memory.max", "%zu"),
                   scan_file("/sys/fs/cgroup/memory/memory.limit_in_bytes", "%zu")});
}

inline bool host_can_spare(std::size_t bytes) noexcept {
  return bytes / 1024 <=
         scan_file("/proc/meminfo", "MemTotal: %*s kB MemFree: %*s kB MemAvailable: %zu");
}

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
