"""cuda.core, RMM and Numba, each in a process of its own."""

import gc

import pytest
from processes import MIB, fresh

import holdfast


def used():
    return holdfast.default().stats().used_bytes


def limit_to(size):
    holdfast.set_default(holdfast.Resource(limit=size))


def use_cuda_core():
    import numpy
    from cuda.core import Device

    limit_to(64 * MIB)
    device = Device()
    device.set_current()
    holdfast.cuda_core.install()
    stream = device.create_stream()
    host = holdfast.cuda_core.MemoryResource(holdfast.default_pinned()).allocate(MIB, stream=stream)
    buffer = device.allocate(MIB, stream=stream)
    assert (used(), buffer.device_id, buffer.is_host_accessible) == (MIB, 0, False)
    assert host.is_host_accessible
    with pytest.raises(MemoryError):
        device.allocate(64 * MIB, stream=stream)

    builder = stream.create_graph_builder().begin_building()
    scratch = device.allocate(MIB, stream=builder)
    address = int(scratch.handle)
    scratch.fill(7, stream=builder)
    scratch.copy_to(buffer, stream=builder)
    scratch.close()
    graph = builder.end_building().complete()
    assert int(device.allocate(MIB, stream=stream).handle) != address
    graph.launch(stream)
    buffer.copy_to(host, stream=stream)
    stream.sync()
    before = used()
    del buffer
    assert used() == before - MIB
    globals().update(survivor=device.allocate(1, stream=stream))
    return numpy.unique(numpy.from_dlpack(host)).tolist()


@pytest.mark.needs("cuda.core")
def test_cuda_core_buffers_keep_stream_order_in_a_graph_too():
    assert fresh(use_cuda_core) == [7]


def use_rmm():
    import rmm
    from rmm.pylibrmm.stream import Stream

    limit_to(64 * MIB)
    holdfast.rmm.install()
    stream = Stream()
    buffer = rmm.DeviceBuffer.to_device(b"\7" * MIB, stream)
    assert used() == MIB
    assert buffer.tobytes(stream) == b"\7" * MIB

    spillable = [rmm.DeviceBuffer(size=40 * MIB)]
    with pytest.raises(MemoryError, match="holdfast"):
        rmm.DeviceBuffer(size=40 * MIB)
    spilling = rmm.mr.FailureCallbackResourceAdaptor(
        rmm.mr.get_current_device_resource(), lambda _: bool(spillable and spillable.pop())
    )
    assert rmm.DeviceBuffer(size=40 * MIB, mr=spilling).size == 40 * MIB
    assert not spillable

    # A buffer in a dead cycle is the last to refer to its resource.
    budget = holdfast.Budget(64 * MIB)
    own = holdfast.rmm.memory_resource(holdfast.Resource(budget=budget))
    cycle = [rmm.DeviceBuffer(size=MIB, mr=own)]
    cycle.append(cycle)
    del own, cycle
    gc.collect()
    globals().update(survivor=buffer)
    return budget.reserved_bytes


@pytest.mark.needs("rmm")
def test_rmm_allocates_spills_and_frees():
    assert fresh(use_rmm) == 0


def use_numba(install):
    import numpy

    if not hasattr(numpy, "row_stack"):
        numpy.row_stack = numpy.vstack  # numba-cuda 0.30 needs it to import.
    from numba import cuda

    limit_to(64 * MIB)
    if install:
        holdfast.numba.install()

    @cuda.jit
    def copy_slowly(source, target):
        for _ in range(200):
            cuda.nanosleep(1_000_000)
        target[0] = source[0]

    slow, fast = cuda.stream(), cuda.stream()
    source, target = cuda.to_device(numpy.ones(6 * MIB)), cuda.device_array(1)
    assert used() >= 48 * MIB
    copy_slowly[1, 1, slow](source, target)
    del source
    # This fits only where the source was, which the kernel has yet to read.
    other = cuda.device_array(6 * MIB, stream=fast)
    other[:1].copy_to_device(numpy.zeros(1), stream=fast)
    cuda.synchronize()
    with pytest.raises(MemoryError):
        cuda.device_array(6 * MIB)
    globals().update(survivor=other)
    return target.copy_to_host().tolist()


@pytest.mark.needs("numba_cuda")
def test_numba_frees_wait_for_every_stream():
    assert fresh(use_numba, True) == [1]


@pytest.mark.needs("numba_cuda")
def test_numba_takes_the_manager_from_its_environment():
    assert fresh(use_numba, False, NUMBA_CUDA_MEMORY_MANAGER="holdfast.numba") == [1]


def take_turns_with_pytorch():
    import rmm
    import torch

    limit_to(64 * MIB)
    holdfast.torch.install()
    holdfast.rmm.install()
    # Each fits only in the memory that the other has freed.
    torch.empty(48 * MIB, dtype=torch.uint8, device="cuda")
    rmm.DeviceBuffer(size=48 * MIB)
    return torch.ones(48 * MIB, dtype=torch.uint8, device="cuda").max().item()


@pytest.mark.needs("rmm", "torch")
def test_rmm_and_pytorch_share_one_arena():
    assert fresh(take_turns_with_pytorch) == 1
