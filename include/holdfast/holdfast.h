/* The C ABI of libholdfast. It needs no CUDA header, and every function is thread-safe. */
#ifndef HOLDFAST_HOLDFAST_H
#define HOLDFAST_HOLDFAST_H

/* NOLINTBEGIN(modernize-*): this is C */
#include <stddef.h>

#define HOLDFAST_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum holdfast_status {
  HOLDFAST_OK = 0,
  HOLDFAST_OUT_OF_MEMORY = 1,
  HOLDFAST_INVALID_ARGUMENT = 2,
  HOLDFAST_DRIVER_ERROR = 3,
  HOLDFAST_IN_USE = 4,
  HOLDFAST_OTHER_ERROR = 5
} holdfast_status;

/* Describes this thread's latest failure. The text lasts until its next one. */
HOLDFAST_API const char* holdfast_last_error(void);
/* That failure's CUresult, or 0 if it was not a HOLDFAST_DRIVER_ERROR. */
HOLDFAST_API int holdfast_last_driver_error(void);

/* Hears of failures in the functions that return nothing. It runs on any thread and must not call
 * CUDA or holdfast. `message` has no terminating zero. Null stands for printing to stderr. */
typedef void (*holdfast_diagnostic_handler)(int is_error, const char* message, size_t length);
HOLDFAST_API void holdfast_set_diagnostic_handler(holdfast_diagnostic_handler handler);

/* Budgets */

/* Bounds the sum of its arenas' reserved bytes. */
typedef struct holdfast_budget holdfast_budget;

HOLDFAST_API holdfast_status holdfast_budget_create(size_t bytes, holdfast_budget** budget);
/* Its arenas go on sharing the bound. Does nothing for null. */
HOLDFAST_API void holdfast_budget_destroy(holdfast_budget* budget);
HOLDFAST_API holdfast_status holdfast_budget_reserved(const holdfast_budget* budget, size_t* bytes);

/* Resources */

typedef struct holdfast_resource holdfast_resource;

enum { HOLDFAST_DEVICE = 0, HOLDFAST_PINNED = 1, HOLDFAST_MANAGED = 2 };
enum { HOLDFAST_ARENA = 0, HOLDFAST_POOL = 1, HOLDFAST_CLASSIC_ARENA = 2 };
enum { HOLDFAST_CURRENT_DEVICE = -1 };

/* Later releases may add fields at the end of this struct and of holdfast_statistics. The calls
 * that take one are macros that also pass its size, so a program works with any later library. A
 * field that either side does not know counts as zero, and a library refuses an option that it
 * lacks. The functions of the same names, for callers that have no macros, know the fields of
 * 0.1.0. */

/* All zeros ask for a device arena on device 0. */
typedef struct holdfast_options {
  int memory;                    /* HOLDFAST_DEVICE, HOLDFAST_PINNED or HOLDFAST_MANAGED */
  int strategy;                  /* HOLDFAST_ARENA, HOLDFAST_POOL or HOLDFAST_CLASSIC_ARENA */
  int device;                    /* an ordinal, or HOLDFAST_CURRENT_DEVICE */
  size_t limit;                  /* in bytes; 0 for none */
  size_t initial_size;           /* bytes to reserve at once */
  const holdfast_budget* budget; /* for an arena; null for none */
} holdfast_options;

/* Null options ask for a device arena on the current device. */
HOLDFAST_API holdfast_status holdfast_create(const holdfast_options* options,
                                             holdfast_resource** resource);
HOLDFAST_API holdfast_status holdfast_create_sized(const holdfast_options* options, size_t size,
                                                   holdfast_resource** resource);
/* Does nothing for null, or for a resource that is or has been a default. */
HOLDFAST_API void holdfast_destroy(holdfast_resource* resource);
/* The resource's kind of memory, such as HOLDFAST_DEVICE, and its device's ordinal. */
HOLDFAST_API holdfast_status holdfast_locate(holdfast_resource* resource, int* memory, int* device);

/* The device's default, which is a device arena until it is replaced. The pointer stays valid for
 * the rest of the process. */
HOLDFAST_API holdfast_status holdfast_default(int device, holdfast_resource** resource);
/* Makes a resource the default of its device, and trims the one before. HOLDFAST_IN_USE if that
 * one has live blocks, which would be freed to the wrong resource, or serves PyTorch or CuPy. */
HOLDFAST_API holdfast_status holdfast_set_default(holdfast_resource* resource);

/* The pinned arena that PyTorch and CuPy share. The first call makes it, on the current device. */
HOLDFAST_API holdfast_status holdfast_default_pinned(holdfast_resource** resource);

/* Blocks */

/* A CUstream or cudaStream_t. Null is the legacy stream, however the caller was compiled. */
typedef struct CUstream_st* holdfast_stream;

/* An alignment of 0 stands for 256. `*block` is null after a failure, and for zero bytes. */
HOLDFAST_API holdfast_status holdfast_allocate(holdfast_resource* resource, holdfast_stream stream,
                                               size_t bytes, size_t alignment, void** block);
/* All work on the block must be ordered before this point of `stream`. `bytes` is as allocated. */
HOLDFAST_API void holdfast_deallocate(holdfast_resource* resource, holdfast_stream stream,
                                      void* block, size_t bytes);
/* The same by address alone, for arenas. */
HOLDFAST_API void holdfast_free(holdfast_resource* resource, holdfast_stream stream, void* block);

/* For any stream at once. The block belongs to no capture, even if one is under way. */
HOLDFAST_API holdfast_status holdfast_allocate_sync(holdfast_resource* resource, size_t bytes,
                                                    size_t alignment, void** block);
/* All work on the block must have finished. */
HOLDFAST_API void holdfast_deallocate_sync(holdfast_resource* resource, void* block, size_t bytes);
HOLDFAST_API void holdfast_free_sync(holdfast_resource* resource, void* block);

/* The block's free will also wait for the work that `stream` has queued so far. If the stream is
 * capturing, its graph keeps the block. */
HOLDFAST_API holdfast_status holdfast_record_use(holdfast_resource* resource,
                                                 holdfast_stream stream, const void* block,
                                                 size_t bytes);

/* Growable blocks and pauses need a device arena that maps pages. Any other resource gives
 * HOLDFAST_DRIVER_ERROR, with CUDA_ERROR_NOT_SUPPORTED. */

/* Reserves addresses and no memory. The block never moves. */
HOLDFAST_API holdfast_status holdfast_allocate_growable(holdfast_resource* resource,
                                                        holdfast_stream stream, size_t max_bytes,
                                                        void** block);
/* Maps pages, or gives them up in stream order. At least `bytes` are then usable; `usable`, unless
 * it is null, gets their number. A failure changes nothing. */
HOLDFAST_API holdfast_status holdfast_resize_growable(holdfast_resource* resource,
                                                      holdfast_stream stream, void* block,
                                                      size_t bytes, size_t* usable);
HOLDFAST_API void holdfast_free_growable(holdfast_resource* resource, holdfast_stream stream,
                                         void* block);

enum { HOLDFAST_KEEP_CONTENTS = 0, HOLDFAST_DISCARD_CONTENTS = 1 };
enum { HOLDFAST_RELEASE_HOST_COPY = 0, HOLDFAST_RETAIN_HOST_COPY = 1 };

/* Waits for the arena's work and gives every page to the driver. Frees still work, and allocations
 * fail. HOLDFAST_IN_USE while a tensor lives that was sent to another process. */
HOLDFAST_API holdfast_status holdfast_pause(holdfast_resource* resource, int contents);
/* Restores the same addresses. Either call may be repeated, and loses nothing if it fails. */
HOLDFAST_API holdfast_status holdfast_resume(holdfast_resource* resource, int host_copy);
/* It is 0 for a resource that cannot pause. */
HOLDFAST_API holdfast_status holdfast_paused(holdfast_resource* resource, int* is_paused);

/* Upkeep */

typedef struct holdfast_statistics {
  size_t used_bytes;     /* in live blocks, or kept for graphs */
  size_t reserved_bytes; /* taken from the driver */
  size_t peak_used_bytes;
  size_t peak_reserved_bytes;
  size_t cached_bytes;  /* freed, and in a stream's cache */
  size_t pending_bytes; /* freed, behind work that has not been seen to finish */
  size_t graph_bytes;   /* the part of used_bytes that is freed, but kept for graphs */
} holdfast_statistics;

HOLDFAST_API holdfast_status holdfast_stats(holdfast_resource* resource,
                                            holdfast_statistics* stats);
HOLDFAST_API holdfast_status holdfast_stats_sized(holdfast_resource* resource,
                                                  holdfast_statistics* stats, size_t size);
/* Both peaks start again from the present figures. */
HOLDFAST_API holdfast_status holdfast_reset_peaks(holdfast_resource* resource);
/* 0 stands for no limit. Only an arena's can change. One that is below the reserved bytes makes the
 * arena give back what it can, for which it may wait for the device. */
HOLDFAST_API holdfast_status holdfast_limit(holdfast_resource* resource, size_t* bytes);
HOLDFAST_API holdfast_status holdfast_set_limit(holdfast_resource* resource, size_t bytes);
/* Returns unused memory to the driver, down to `keep` reserved bytes. May wait for the device. */
HOLDFAST_API holdfast_status holdfast_trim(holdfast_resource* resource, size_t keep);
/* Waits for all work on the resource's device. Unlike cudaDeviceSynchronize, it harms no capture.
 */
HOLDFAST_API holdfast_status holdfast_wait_for_device(holdfast_resource* resource);
/* Lets kernels on another device use every block, later ones too. */
HOLDFAST_API holdfast_status holdfast_grant_access(holdfast_resource* resource, int peer);

/* Each macro takes `...`, because an argument may be a struct literal with commas in it. */
static inline holdfast_status holdfast_create_current(const holdfast_options* options,
                                                      holdfast_resource** resource) {
  return holdfast_create_sized(options, sizeof *options, resource);
}
static inline holdfast_status holdfast_stats_current(holdfast_resource* resource,
                                                     holdfast_statistics* stats) {
  return holdfast_stats_sized(resource, stats, sizeof *stats);
}
#define holdfast_create(...) holdfast_create_current(__VA_ARGS__)
#define holdfast_stats(...) holdfast_stats_current(__VA_ARGS__)

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
