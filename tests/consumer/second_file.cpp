// A second file, so that anything in the headers that is not inline fails to link.
#include <holdfast/holdfast.hpp>

void* allocate_in_second_file(const holdfast::pinned_arena& host, std::size_t bytes) {
  return host.allocate_sync(bytes);
}
