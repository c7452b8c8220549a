// One process lends a block of device memory, and another fills it.
#include <holdfast/holdfast.hpp>
#include <holdfast/interop/ipc.hpp>

#include <sys/wait.h>

#include <array>
#include <cstdio>

namespace {

int borrow(const holdfast::file_descriptor& socket) {
  const holdfast::imported_device_pool pool(holdfast::receive_descriptor(socket.get()));
  holdfast::exported_block name{};
  if (recv(socket.get(), &name, sizeof name, MSG_WAITALL) != sizeof name) return 1;

  const holdfast::stream stream;
  auto block = pool.import_block(name);
  cuMemsetD8Async(CUdeviceptr(block.data()), 'x', block.size(), stream.get());
  block.close(stream);
  return 0;
}

int lend(const holdfast::file_descriptor& socket) {
  const holdfast::device_pool pool({.shareable = true});
  const holdfast::stream stream;
  const holdfast::buffer<char> shared(stream, pool, 8);
  stream.synchronize();  // the allocation must have happened

  holdfast::send_descriptor(socket.get(), holdfast::export_pool(pool));
  const holdfast::exported_block name = holdfast::export_block(pool, shared.data(), shared.size());
  if (send(socket.get(), &name, sizeof name, 0) != sizeof name) return 1;
  wait(nullptr);  // the block may be freed only once the other process has closed it

  std::array<char, 8> text{};
  shared.copy_to(text);
  stream.synchronize();
  std::printf("the other process wrote %.8s\n", text.data());
  return text.back() == 'x' ? 0 : 1;
}

}  // namespace

int main() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0) return 1;
  const bool is_child = fork() == 0;  // before the first CUDA call
  close(ends[is_child ? 0 : 1]);
  const holdfast::file_descriptor socket(ends[is_child ? 1 : 0]);
  return is_child ? borrow(socket) : lend(socket);
}
