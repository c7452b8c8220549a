// How much memory the host has. Linux grants any request, and ends the process that touches too
// much, so a pinned resource has to ask first.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <fstream>
#include <string>
#include <utility>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

class host_memory {
 public:
  /// `root` stands for `/`.
  explicit host_memory(std::string root = "") : root_(std::move(root)) {}

  /// The machine's memory, or what its control groups allow the process if that is less.
  std::size_t total() const {
    auto least = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    for_each_limit([&](std::size_t limit, const std::string&, const names&) {
      least = std::min(least, limit);
    });
    return least;
  }

  /// What could be locked now, leaving each control group a sixteenth of its limit.
  std::size_t available() const {
    std::size_t least = number_in(root_ + "/proc/meminfo", "MemAvailable:", unknown / 1024) * 1024;
    for_each_limit([&](std::size_t limit, const std::string& group, const names& name) {
      // The kernel drops cached files before it ends a process.
      const std::size_t files = number_in(group + "/memory.stat", name.inactive_files, 0) +
                                number_in(group + "/memory.stat", name.active_files, 0);
      const std::size_t used = number_in(group + name.usage, "", 0);
      const std::size_t needed = used - std::min(used, files) + limit / 16;
      least = std::min(least, limit - std::min(limit, needed));
    });
    return least;
  }

 private:
  static constexpr std::size_t unknown = ~std::size_t{0};

  struct names {
    const char* controller;  // as in /proc/self/cgroup
    const char* mount;
    const char* limit;
    const char* usage;
    const char* inactive_files;
    const char* active_files;
  };
  static constexpr names version_1{":memory:",
                                   "/sys/fs/cgroup/memory",
                                   "/memory.limit_in_bytes",
                                   "/memory.usage_in_bytes",
                                   "total_inactive_file",
                                   "total_active_file"};
  static constexpr names version_2{
      "::", "/sys/fs/cgroup", "/memory.max", "/memory.current", "inactive_file", "active_file"};

  /// The number after the word `label`, or with no label the first one.
  static std::size_t number_in(const std::string& path, const std::string& label,
                               std::size_t otherwise) {
    std::ifstream file(path);
    for (std::string word; word != label && file >> word;) {
    }
    std::size_t value = 0;
    return file >> value ? value : otherwise;
  }

  /// Visits the process's group and those above it. In a container only the top may be visible.
  template <class Visitor>
  void for_each_limit(const Visitor& visitor) const {
    std::ifstream groups(root_ + "/proc/self/cgroup");
    for (std::string line; std::getline(groups, line);) {
      for (const names& name : {version_1, version_2}) {
        const std::size_t found = line.find(name.controller);
        if (found == std::string::npos) continue;
        std::string path = line.substr(line.find(':', found + 1) + 1) + '/';
        for (std::size_t slash = 0; (slash = path.rfind('/')) != std::string::npos;) {
          path.resize(slash);
          const std::string group = root_ + name.mount + path;
          const std::size_t limit = number_in(group + name.limit, "", unknown);
          if (limit != unknown) visitor(limit, group, name);
        }
      }
    }
  }

  std::string root_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
