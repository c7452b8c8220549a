"""Tensors sent to other processes: one that has installed holdfast, and one that has not."""

import ctypes
import functools
import traceback

import pytest
from processes import MIB
from scenarios import run
from tensors import driver, filled, release_memory, torch, values

import holdfast

pytestmark = pytest.mark.needs("torch")
received = []  # in a receiver


def keep(*tensors):
    received.extend(tensors)


def read():
    return [values(tensor) for tensor in received]


def increment():
    for tensor in received:
        tensor += 1


def drop():
    received.clear()


def backend():
    return torch.cuda.get_allocator_backend()


def serve(sender, install):
    """Makes the calls that it is sent, and answers when the device has finished them."""
    if install:
        holdfast.torch.install()
    while True:
        try:
            call = sender.recv()
            if call is None:
                return
            answer = call(), None
            del call
            torch.cuda.synchronize()
        except EOFError:
            return
        except Exception:
            answer = None, traceback.format_exc()
        sender.send(answer)


class Receiver:
    def __init__(self, install):
        context = torch.multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.install = install
        self.process = context.Process(target=serve, args=(theirs, install), daemon=True)
        self.process.start()
        theirs.close()

    def call(self, function, *arguments):
        torch.cuda.synchronize()
        self.pipe.send(functools.partial(function, *arguments))
        result, error = self.pipe.recv()
        assert error is None, f"in the receiver with install={self.install}: {error}"
        return result


@functools.cache
def receivers():
    return Receiver(install=False), Receiver(install=True)


def exchange(make):
    """Sends each receiver the tensors that `make` returns. They must hold 1, 2, 3 and so on."""
    for receiver in receivers():
        receiver.call(drop)
        torch.cuda.ipc_collect()
        release_memory()
        before = torch.cuda.memory_allocated(), holdfast.default().stats().reserved_bytes
        tensors = make()
        sizes = [tensor.nbytes for tensor in tensors]
        sent, incremented, changed = (
            [{n + start} for n in range(len(sizes))] for start in (1, 2, 12)
        )
        receiver.call(keep, *tensors)
        assert receiver.call(read) == sent, receiver.install
        receiver.call(increment)
        assert [values(tensor) for tensor in tensors] == incremented, receiver.install
        tensors = [tensor.add_(10) for tensor in tensors]
        assert receiver.call(read) == changed, receiver.install

        # The receiver's reference alone keeps the memory.
        del tensors
        release_memory()
        others = [filled(size, 99) for size in sizes]
        assert receiver.call(read) == changed, receiver.install
        del others
        receiver.call(drop)
        torch.cuda.ipc_collect()
        release_memory()
        after = torch.cuda.memory_allocated(), holdfast.default().stats().reserved_bytes
        assert after == before, receiver.install


def small_tensors():
    exchange(lambda: [filled(100, 1), filled(5000, 2), filled(70_000, 3)[999:]])


def large_tensors():
    exchange(lambda: [filled(3 * MIB + 512, 1), filled(75 * MIB, 2), filled(9 * MIB, 3)[MIB:]])


def tensors_in_reused_memory():
    def make():
        filled(40 * MIB, 0)
        return [filled(1000, 1), filled(5 * MIB, 2), filled(50 * MIB, 3)]

    exchange(make)


def a_tensor_on_the_pages_of_several_holes():
    def make():
        blocks = [filled(64 * MIB, n // 2 + 1) for n in range(6)]
        del blocks[::2]
        reserved = torch.cuda.memory_reserved()
        blocks.append(filled(180 * MIB, 4))
        assert torch.cuda.memory_reserved() == reserved
        return blocks

    exchange(make)


def tensors_of_a_graph():
    def make():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            tensors = [filled(1000, 1), filled(25 * MIB, 2)]
        graph.replay()
        return tensors

    make()  # The first capture may leave the generator's state behind.
    exchange(make)


def tensors_of_a_mem_pool():
    def make():
        pool = holdfast.torch.mem_pool()
        with torch.cuda.use_mem_pool(pool):
            return [filled(1000, 1), filled(3 * MIB, 2), filled(45 * MIB, 3)]

    exchange(make)


def a_sent_tensor_prevents_a_pause():
    receiver, resource = receivers()[0], holdfast.Resource()
    with holdfast.torch.use(resource):
        receiver.call(keep, filled(MIB, 1))
    with pytest.raises(holdfast.InUseError, match="another process"):
        resource.pause()
    assert receiver.call(read) == [{1}]
    receiver.call(drop)
    torch.cuda.ipc_collect()
    resource.pause()


def the_receivers_keep_their_allocators_and_end_cleanly():
    assert [receiver.call(backend) for receiver in receivers()] == ["native", "holdfast"]
    for receiver in receivers():
        receiver.pipe.send(None)
    for receiver in receivers():
        receiver.process.join(30)
        assert receiver.process.exitcode == 0


def the_driver_exports_a_tensor():
    tensor, handle = filled(4 * MIB, 1), ctypes.create_string_buffer(64)
    driver("cuIpcGetMemHandle", handle, ctypes.c_void_p(tensor.data_ptr()))
    assert any(handle.raw)


SENDING = (
    small_tensors,
    large_tensors,
    tensors_in_reused_memory,
    tensors_of_a_graph,
    tensors_of_a_mem_pool,
    the_receivers_keep_their_allocators_and_end_cleanly,
)


def test_sending_from_the_default_arena():
    run(a_sent_tensor_prevents_a_pause, a_tensor_on_the_pages_of_several_holes, *SENDING)


def test_sending_from_a_classic_arena():
    run(the_driver_exports_a_tensor, *SENDING, resource={"strategy": "classic_arena"})


def test_sending_from_a_mem_pool_without_install():
    run(
        tensors_of_a_mem_pool,
        the_receivers_keep_their_allocators_and_end_cleanly,
        allocator="native",
    )
