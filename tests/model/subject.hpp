// A resource under test, with its type erased so that the programs are compiled once.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>

#include <holdfast/arena/arena.hpp>

namespace holdfast::test::model {

enum class species {
  device_arena,
  classic_arena,
  pinned_arena,
  managed_arena,
  device_pool,
  pinned_pool,
  managed_pool,
};
inline constexpr unsigned species_count = 7;

struct recipe {
  species type{};
  std::size_t limit = unlimited;  // `set_limit` never goes above it
  std::size_t initial_size = 0;
  std::optional<holdfast::budget> budget{};  // only with a limit, and no lower than that

  bool maps_pages() const { return type == species::device_arena; }
  bool is_arena() const { return type < species::device_pool; }
  bool is_managed() const {
    return type == species::managed_arena || type == species::managed_pool;
  }
  bool is_for_cpu() const {
    return is_managed() || type == species::pinned_arena || type == species::pinned_pool;
  }
};

class subject : public recipe {
 public:
  static std::unique_ptr<subject> make(const recipe& wanted);
  virtual ~subject() = default;

  virtual void* allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) = 0;
  virtual void* allocate_sync(std::size_t bytes, std::size_t alignment) = 0;
  virtual void deallocate(stream_ref stream, void* block, std::size_t bytes) = 0;
  virtual void deallocate_sync(void* block, std::size_t bytes) = 0;
  virtual void record_use(stream_ref stream, void* block, std::size_t bytes) = 0;
  virtual void attach(stream_ref capturing, void* block, std::size_t bytes) = 0;
  virtual void attach(graph& owner, void* block, std::size_t bytes) = 0;
  virtual void attach(CUgraph owner, void* block, std::size_t bytes) = 0;

  // These do nothing for a pool.
  virtual void deallocate_by_address(std::optional<stream_ref> stream, void* block) = 0;
  virtual void flush(stream_ref stream) = 0;
  virtual void set_limit(std::size_t bytes) = 0;
  virtual void validate() = 0;

  /// For the calls that only an arena which `maps_pages` has.
  virtual const device_arena& pages() const = 0;

  virtual void trim(std::size_t keep) = 0;
  virtual statistics stats() = 0;

  std::atomic<std::size_t> live_bytes{0};  // the test's own count
  std::atomic<std::size_t> present_limit{limit};

 protected:
  explicit subject(const recipe& wanted) : recipe(wanted) {}
};

}  // namespace holdfast::test::model
