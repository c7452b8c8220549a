// Two ranks of a CUDA-aware MPI pass holdfast's memory back and forth, and check every word:
//   mpirun -n 2 two_ranks mapped growable classic pool pinned managed
// Between rounds the memory goes back to the driver, which a cache of registrations must notice.
#include <holdfast/holdfast.hpp>

#include <mpi.h>

#include <algorithm>
#include <iostream>
#include <string_view>
#include <vector>

namespace {

holdfast::any_device_resource choose(std::string_view kind) {
  using any = holdfast::any_device_resource;
  if (kind == "classic")
    return holdfast::device_arena({.backing = holdfast::arena_backing::classic});
  if (kind == "pool") return holdfast::device_pool();
  if (kind == "pinned") return any(holdfast::pinned_arena());
  if (kind == "managed") return any(holdfast::managed_arena());
  return holdfast::device_arena();
}

struct outcome {
  int wrong = 0;
  double bytes_a_second = 0;  // of the last message
};

void exchange(auto& message, int rank, int round, outcome& so_far) {
  const int count = static_cast<int>(message.size());
  const int sender = round % 2;
  std::vector<int> seen(message.size());
  for (int value = 10 * round; value < 10 * round + 3; ++value) {
    message.fill(rank == sender ? value : -1);
    cuStreamSynchronize(message.stream().get());  // MPI knows no streams
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = MPI_Wtime();
    if (rank == sender) {
      MPI_Send(message.data(), count, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD);
    } else {
      MPI_Recv(message.data(), count, MPI_INT, sender, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    so_far.bytes_a_second = static_cast<double>(message.size_bytes()) / (MPI_Wtime() - start);
    MPI_Barrier(MPI_COMM_WORLD);
    message.copy_to(seen);
    cuStreamSynchronize(message.stream().get());
    if (std::ranges::count(seen, value) != count) ++so_far.wrong;
  }
}

bool exchange_all(std::string_view kind, int rank, const holdfast::stream& stream) {
  const holdfast::any_device_resource source = choose(kind);
  outcome result;
  for (int round = 0; round < 2; ++round) {
    for (const std::size_t count : {1U << 8, 1U << 17, 1U << 24}) {
      if (kind == "growable") {
        holdfast::growable_buffer<int> message(stream, source, 2 * count);
        message.resize(count / 2);
        message.resize(count);
        exchange(message, rank, round, result);
      } else {
        holdfast::buffer<int> message(stream, source, count);
        exchange(message, rank, round, result);
      }
    }
    source.trim();
  }
  std::cout << "rank " << rank << ", " << kind << ": " << result.wrong << " wrong messages, "
            << result.bytes_a_second / 1e9 << " GB/s\n"
            << std::flush;
  return result.wrong == 0;
}

}  // namespace

int main(int argc, char** argv) {
  const holdfast::stream stream;
  cuCtxSetCurrent(holdfast::driver::context::of(stream.get()).get());  // as cudaSetDevice would
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  bool right = true;
  for (int i = 1; i < argc; ++i) right = exchange_all(argv[i], rank, stream) && right;
  MPI_Finalize();
  return right ? 0 : 1;
}
