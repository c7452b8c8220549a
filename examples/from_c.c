/* Fills a block of the process's default resource, and reads it back through pinned memory. */
#include <cuda.h>
#include <holdfast/holdfast.h>
#include <stdio.h>
#include <stdlib.h>

static void check(holdfast_status status) {
  if (status == HOLDFAST_OK) return;
  puts(holdfast_last_error());
  exit(1);
}

int main(void) {
  const size_t bytes = 1 << 20;
  const holdfast_options pinned = {.memory = HOLDFAST_PINNED};
  holdfast_resource* gpu = NULL;
  holdfast_resource* host = NULL;
  check(holdfast_default(0, &gpu));
  check(holdfast_create(&pinned, &host));

  CUcontext context = NULL;
  CUstream stream = NULL;
  if (cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
      cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING)) {
    return 1;
  }

  void* block = NULL;
  void* copy = NULL;
  check(holdfast_allocate(gpu, stream, bytes, 0, &block));
  check(holdfast_allocate_sync(host, bytes, 0, &copy));
  if (cuMemsetD8Async((CUdeviceptr)block, 42, bytes, stream) ||
      cuMemcpyAsync((CUdeviceptr)copy, (CUdeviceptr)block, bytes, stream)) {
    return 1;
  }
  holdfast_deallocate(gpu, stream, block, bytes); /* the copy may still be running */
  if (cuStreamSynchronize(stream) || cuStreamDestroy(stream)) return 1;

  const int last = ((const unsigned char*)copy)[bytes - 1];
  printf("the last byte is %d\n", last);
  holdfast_deallocate_sync(host, copy, bytes);
  holdfast_destroy(host);
  return last == 42 ? 0 : 1;
}
