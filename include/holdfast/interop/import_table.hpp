// What this process has imported from others.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <utility>

#include <holdfast/driver/api.hpp>
#include <holdfast/platform/scope_guard.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// The driver gives every import of a pool the same handle, and maps each of its allocations once:
/// a second import is refused (pinned) or ends with the first one's free (device). So the users are
/// counted here, for the whole process. Every call needs a context and a relaxed-capture scope.
class [[gnu::visibility("default")]] import_table {
 public:
  /// An allocation: its pool here, and its address in the exporting process.
  using key = std::pair<CUmemoryPool, std::uint64_t>;

  /// Never destroyed, since imports may be globals too.
  static import_table& instance() {
    static auto* const table = new import_table;
    return *table;
  }

  CUmemoryPool open(int descriptor) {
    const std::lock_guard lock(mutex_);
    CUmemoryPool pool = nullptr;
    driver::api().pool_import(&pool, reinterpret_cast<void*>(std::intptr_t{descriptor}),
                              CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    scope_guard undo([&] { driver::api().pool_destroy.or_report(pool); });
    pool_count& count = pools_[pool];
    undo.dismiss();
    ++count.imports;
    ++count.users;
    return pool;
  }

  void close(CUmemoryPool pool) {
    const std::lock_guard lock(mutex_);
    if (--pools_.at(pool).users != 0) return;
    // Each import needs a destruction, and those fail while any block is mapped.
    for (std::size_t left = pools_.extract(pool).mapped().imports; left > 0; --left) {
      driver::api().pool_destroy(pool);
    }
  }

  CUdeviceptr map(const key& name, CUmemPoolPtrExportData allocation) {
    const std::lock_guard lock(mutex_);
    mapping& found = mappings_[name];
    scope_guard undo([&] { mappings_.erase(name); });
    if (found.users == 0) driver::api().pool_import_block(&found.begin, name.first, &allocation);
    undo.dismiss();
    ++found.users;
    return found.begin;
  }

  /// If it throws, the allocation is still mapped.
  void unmap(const key& name) {
    const std::lock_guard lock(mutex_);
    mapping& found = mappings_.at(name);
    if (found.users == 1) driver::api().memory_free(found.begin);
    if (--found.users == 0) mappings_.erase(name);
  }

 private:
  struct pool_count {
    std::size_t imports = 0;
    std::size_t users = 0;
  };

  struct mapping {
    CUdeviceptr begin = 0;
    std::size_t users = 0;
  };

  std::mutex mutex_;
  std::map<CUmemoryPool, pool_count> pools_;
  std::map<key, mapping> mappings_;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
