#include <holdfast/holdfast.hpp>

void* allocate_in_second_file(const holdfast::pinned_arena& host, std::size_t bytes);

int main() {
  const holdfast::pinned_arena host;
  void* const block = allocate_in_second_file(host, 4096);
  const bool counted = host.stats().used_bytes == 4096;
  host.deallocate_sync(block, 4096);
  return counted ? 0 : 1;
}
