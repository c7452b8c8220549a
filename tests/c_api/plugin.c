/* Built twice, with hidden visibility. */
#include <holdfast/holdfast.h>

#define EXPORTED __attribute__((visibility("default")))

EXPORTED holdfast_resource* plugin_default(void) {
  holdfast_resource* resource = NULL;
  holdfast_default(0, &resource);
  return resource;
}

EXPORTED void* plugin_allocate(size_t bytes) {
  void* block = NULL;
  holdfast_allocate(plugin_default(), NULL, bytes, 0, &block);
  return block;
}

EXPORTED void plugin_free(void* block, size_t bytes) {
  holdfast_deallocate(plugin_default(), NULL, block, bytes);
}

EXPORTED size_t plugin_used_bytes(void) {
  holdfast_statistics stats;
  return holdfast_stats(plugin_default(), &stats) == HOLDFAST_OK ? stats.used_bytes : (size_t)-1;
}

EXPORTED holdfast_status plugin_replace_default(void) {
  holdfast_resource* resource = NULL;
  holdfast_status status = holdfast_create(NULL, &resource);
  if (status == HOLDFAST_OK) status = holdfast_set_default(resource);
  holdfast_destroy(resource);
  return status;
}
