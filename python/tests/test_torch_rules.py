"""The rules of PyTorch's allocator, on which correct programs rely."""

import contextlib
import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import MIB
from scenarios import run
from tensors import (
    driver,
    empty,
    filled,
    load_kernels,
    new_handle,
    release_memory,
    room_for,
    stall,
    torch,
    values,
)

pytestmark = pytest.mark.needs("torch")
SIZES = (4096, 16 * MIB)


def read_late(source):
    """Queues `source + 1` behind a stall on the current stream."""
    result = torch.empty_like(source)
    stall()
    return torch.add(source, 1, out=result)


def overwrite_free_blocks(size):
    """Takes and fills whatever blocks of this size the current stream can get."""
    return [filled(size, 7) for _ in range(6)]


def a_block_stays_with_its_stream():
    """The owner waits for the reader and so needs no record_stream. FSDP2 frees like this."""
    for size in SIZES:
        owner, stranger = torch.cuda.Stream(), torch.cuda.Stream()
        with torch.cuda.stream(owner):
            source = filled(size, 1)
        torch.cuda.synchronize()
        result = read_late(source)
        del source
        time.sleep(0.05)  # The owner is idle, so its block looks finished.
        with torch.cuda.stream(stranger):
            others = overwrite_free_blocks(size)
        owner.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(owner):
            others += overwrite_free_blocks(size)
        torch.cuda.synchronize()
        assert (values(result), values(*others)) == ({2}, {7}), size


def a_stream_reuses_its_blocks_without_waiting():
    filled(16 * MIB, 0)
    reserved = torch.cuda.memory_reserved()
    stall(1)
    for value in range(50):
        filled(16 * MIB, value)
    assert not torch.cuda.current_stream().query()
    assert torch.cuda.memory_reserved() == reserved


def record_stream_covers_work_until_the_free():
    for size in SIZES:
        source, readers = filled(size, 1), [torch.cuda.Stream(), torch.cuda.Stream()]
        results = []
        for reader in readers:
            reader.wait_stream(torch.cuda.current_stream())
            source[size // 2 :].record_stream(reader)  # A view stands for its whole block.
            with torch.cuda.stream(reader):
                if results:
                    stall(0.1)
                results.append(read_late(source))
        del source
        readers[0].synchronize()
        others = overwrite_free_blocks(size)
        torch.cuda.synchronize()
        assert (values(*results), values(*others)) == ({2}, {7}), size


def recorded_blocks_come_back():
    reader, before = torch.cuda.Stream(), torch.cuda.memory_reserved()
    empty(0).record_stream(reader)
    for _ in range(40):
        empty(16 * MIB).record_stream(reader)
        torch.cuda.synchronize()
    assert torch.cuda.memory_reserved() - before <= 64 * MIB


def empty_cache_waits_for_the_device():
    for reader in (torch.cuda.current_stream(), torch.cuda.Stream()):
        source, graph = filled(64 * MIB, 1), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = source + 1
        graph.replay()
        torch.cuda.synchronize()
        with torch.cuda.stream(reader):
            result = read_late(output)
        del output, graph
        time.sleep(0.05)
        torch.cuda.empty_cache()
        others = overwrite_free_blocks(64 * MIB)
        torch.cuda.synchronize()
        assert (values(result), values(*others)) == ({3}, {7})


def memory_changes_streams_safely_when_it_runs_short():
    result = empty(64 * MIB)
    with room_for(100 * MIB):
        with torch.cuda.stream(torch.cuda.Stream()):
            source = filled(64 * MIB, 1)
        torch.cuda.synchronize()
        stall()
        torch.add(source, 1, out=result)
        del source
        with torch.cuda.stream(torch.cuda.Stream()):
            other = filled(64 * MIB, 7)
        torch.cuda.synchronize()
    assert (values(result), values(other)) == ({2}, {7})


def blocks_are_aligned():
    tensors = [empty(size) for size in (1, 36, 256, 257, 513, 70_000, MIB + 1) for _ in range(5)]
    assert {tensor.data_ptr() % 512 for tensor in tensors} == {0}
    assert empty(0).data_ptr() == 0


def threads_allocate_and_others_free():
    before = torch.cuda.memory_allocated()

    def produce(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            for turn in range(200):
                filled(512 << turn % 13, 0)
            return [filled(512 << shift, value) for shift in range(13)]

    with ThreadPoolExecutor(8) as threads:
        products = list(threads.map(produce, range(1, 9)))
        torch.cuda.synchronize()
        assert [values(*product) for product in products] == [{value} for value in range(1, 9)]
        list(threads.map(list.clear, products))
    assert torch.cuda.memory_allocated() == before


def test_streams():
    run(
        a_block_stays_with_its_stream,
        a_stream_reuses_its_blocks_without_waiting,
        record_stream_covers_work_until_the_free,
        recorded_blocks_come_back,
        empty_cache_waits_for_the_device,
        memory_changes_streams_safely_when_it_runs_short,
        blocks_are_aligned,
        threads_allocate_and_others_free,
    )


def a_tensor_outlives_its_stream():
    release_memory()
    before = torch.cuda.memory_reserved()
    for size in SIZES * 3:
        handle = new_handle("cuStreamCreate", 1)
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            tensor = filled(size, 5)
        torch.cuda.synchronize()
        driver("cuStreamDestroy_v2", handle)
        assert values(tensor) == {5}
        del tensor
        assert values(*overwrite_free_blocks(size)) == {7}
    release_memory()
    assert torch.cuda.memory_reserved() == before


def a_capture_that_pytorch_did_not_begin_keeps_its_tensors():
    stream = torch.cuda.Stream()
    handle, graph = ctypes.c_void_p(stream.cuda_stream), ctypes.c_void_p()
    with torch.cuda.stream(stream):
        source, result = filled(4 * MIB, 1), filled(4 * MIB, 0)
        driver("cuStreamBeginCapture_v2", handle, 0)
        temporary = source + 1
        torch.add(temporary, 1, out=result)
        del temporary
        driver("cuStreamEndCapture", handle, ctypes.byref(graph))
        executable = new_handle("cuGraphInstantiateWithFlags", graph, ctypes.c_ulonglong(0))
        release_memory()
        others = overwrite_free_blocks(4 * MIB)
        driver("cuGraphLaunch", executable, handle)
        assert (values(result), values(*others)) == ({3}, {7})
    driver("cuGraphExecDestroy", executable)
    driver("cuGraphDestroy", graph)


def free_in_another_context(entered):
    stranger = torch.cuda.Stream()
    with entered():
        load_kernels()
        source = filled(16 * MIB, 1)
        result = read_late(source)
        del source
        time.sleep(0.05)
    with torch.cuda.stream(stranger):
        others = overwrite_free_blocks(16 * MIB)
    torch.cuda.synchronize()
    with entered():
        torch.cuda.synchronize()
    assert (values(result), values(*others)) == ({2}, {7})


def a_green_context_gives_right_values():
    from torch.cuda.green_contexts import GreenContext

    context = GreenContext.create(num_sms=16, device_id=0)

    @contextlib.contextmanager
    def entered():
        context.set_context()
        try:
            yield
        finally:
            context.pop_context()

    free_in_another_context(entered)


def a_created_context_gives_right_values():
    context = new_handle("cuCtxCreate_v2", 0, 0)
    new_handle("cuCtxPopCurrent_v2")

    @contextlib.contextmanager
    def entered():
        driver("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            new_handle("cuCtxPopCurrent_v2")

    free_in_another_context(entered)


def test_streams_captures_and_contexts_from_outside_pytorch():
    run(
        a_tensor_outlives_its_stream,
        a_capture_that_pytorch_did_not_begin_keeps_its_tensors,
        a_green_context_gives_right_values,
        a_created_context_gives_right_values,
    )
