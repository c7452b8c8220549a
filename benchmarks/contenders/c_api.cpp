// A device arena through libholdfast. Its distance from "device_arena" is the C ABI's cost.
#include <holdfast/holdfast.h>

#include <cstddef>
#include <stdexcept>

#include "contenders/contenders.hpp"
#include "workloads/catalog.hpp"

namespace bench {
namespace {

class through_c {
 public:
  explicit through_c(sizing /*size*/) { check(holdfast_create(nullptr, &resource_)); }
  through_c(const through_c&) = delete;
  through_c& operator=(const through_c&) = delete;
  ~through_c() { holdfast_destroy(resource_); }

  void* allocate(CUstream stream, std::size_t bytes) {
    void* block = nullptr;
    check(holdfast_allocate(resource_, stream, bytes, 0, &block));
    return block;
  }
  void deallocate(CUstream stream, void* pointer, std::size_t bytes) {
    holdfast_deallocate(resource_, stream, pointer, bytes);
  }

 private:
  static void check(holdfast_status status) {
    if (status != HOLDFAST_OK) throw std::runtime_error(holdfast_last_error());
  }

  holdfast_resource* resource_ = nullptr;
};

}  // namespace

void add_c_api(suite& all) {
  add_small_pairs<through_c>(all, "c_abi");
  all.add("pair/64MiB", "c_abi", [] { return pair<through_c>({}, 64 * mib, 1); });
}

}  // namespace bench
