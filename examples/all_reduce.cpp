// An NCCL collective on registered arena memory, in a graph. A real job has one rank for each GPU.
#include <holdfast/holdfast.hpp>

#include <nccl.h>

#include <cstdio>
#include <stdexcept>

namespace {

void check(ncclResult_t result) {
  if (result != ncclSuccess) throw std::runtime_error(ncclGetErrorString(result));
}

}  // namespace

int main() {
  const holdfast::device_arena gpu;
  const holdfast::stream stream;
  holdfast::buffer<float> sums(stream, gpu, 1024);
  holdfast::pinned_buffer<float> result(stream, holdfast::pinned_arena(), sums.size());

  ncclComm_t world = nullptr;
  void* registration = nullptr;
  check(ncclCommInitAll(&world, 1, nullptr));
  check(ncclCommRegister(world, sums.data(), sums.size_bytes(), &registration));
  {
    auto step = holdfast::graph::capture(stream, [&] {
      holdfast::buffer<float> gradients(stream, gpu, sums.size());
      gradients.fill(0.5F);
      check(ncclAllReduce(gradients.data(), sums.data(), sums.size(), ncclFloat, ncclSum, world,
                          stream.get()));
      sums.copy_to(result);
    });
    step.launch(stream);
    stream.synchronize();
  }  // NCCL wants its graphs gone before its communicator.
  check(ncclCommDeregister(world, registration));
  check(ncclCommDestroy(world));

  std::printf("the sum over one rank is %g\n", result[0]);
  return result[0] == 0.5F ? 0 : 1;
}
