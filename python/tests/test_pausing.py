"""Budgets, pauses and growable buffers, with no framework."""

import ctypes
import gc
import threading

import pytest
from processes import MIB, python
from tensors import driver, new_handle

import holdfast

pytestmark = pytest.mark.needs("driver")


@pytest.fixture(autouse=True)
def context():
    driver("cuInit", 0)
    driver("cuCtxSetCurrent", new_handle("cuDevicePrimaryCtxRetain", 0))


def fill(address, size, value, stream=None):
    where = ctypes.c_void_p(address)
    driver("cuMemsetD8Async", where, value, ctypes.c_size_t(size), stream)


def values(address, size):
    copy = ctypes.create_string_buffer(size)
    driver("cuMemcpyAsync", copy, ctypes.c_void_p(address), ctypes.c_size_t(size), None)
    driver("cuStreamSynchronize", None)
    return set(copy.raw[::4096])


def test_two_resources_take_turns_on_a_budget():
    budget = holdfast.Budget(32 * MIB)
    first, second = (holdfast.Resource(budget=budget) for _ in range(2))
    kept = first.allocate(0, 24 * MIB)
    fill(kept, 24 * MIB, 7)
    assert budget.limit >= budget.reserved_bytes >= 24 * MIB
    for _ in range(2):
        first.pause()
    assert (first.paused, budget.reserved_bytes) == (True, 0)
    with pytest.raises(holdfast.DriverError, match="paused"):
        first.allocate(0, 1)

    other = second.allocate(0, 24 * MIB)
    with pytest.raises(holdfast.OutOfMemoryError):
        first.resume()
    second.pause(keep=False)
    second.deallocate(0, other)
    for _ in range(2):
        first.resume(retain_host_copy=True)
    assert not first.paused
    assert values(kept, 24 * MIB) == {7}


def test_bad_requests_are_refused():
    with pytest.raises(ValueError, match="budget"):
        holdfast.Budget(0)
    with pytest.raises(TypeError, match="Budget"):
        holdfast.Resource(budget=MIB)
    with pytest.raises(ValueError, match="arenas"):
        holdfast.Resource(strategy="pool", budget=holdfast.Budget(MIB))
    with pytest.raises(holdfast.DriverError, match="device arena"):
        holdfast.Resource(memory="pinned").pause()
    with pytest.raises(holdfast.DriverError):
        holdfast.GrowableBuffer(MIB, holdfast.Resource(strategy="classic_arena"))
    with pytest.raises(BufferError, match="never copied"):
        holdfast.GrowableBuffer(MIB).__dlpack__(copy=True)


def test_a_buffer_grows_in_place_and_pauses_with_its_resource():
    resource = holdfast.Resource(limit=32 * MIB)
    buffer = holdfast.GrowableBuffer(64 * MIB, resource)
    assert resource.stats().reserved_bytes == 0
    address = buffer.address
    for size in (MIB, 9 * MIB):
        start = buffer.size
        buffer.resize(size)
        fill(address + start, size - start, 3)
    with pytest.raises(holdfast.OutOfMemoryError):
        buffer.resize(40 * MIB)
    with pytest.raises(ValueError):
        buffer.resize(65 * MIB)
    resource.pause()
    with pytest.raises(BufferError, match="paused"):
        buffer.__dlpack__()
    resource.resume()
    assert (buffer.address, buffer.size) == (address, 9 * MIB)
    assert values(address, buffer.size) == {3}
    del buffer
    resource.trim()
    assert resource.stats().reserved_bytes == 0


def test_an_export_keeps_its_pages_its_buffer_and_its_resource():
    budget = holdfast.Budget(64 * MIB)
    buffer = holdfast.GrowableBuffer(64 * MIB, holdfast.Resource(budget=budget))
    address = buffer.address
    buffer.resize(8 * MIB)
    shorter = [buffer.__dlpack__()]
    buffer.resize(40 * MIB)
    longer = buffer.__dlpack__()
    buffer.resize(0)
    buffer.shrink_to_fit()
    assert buffer.capacity >= 40 * MIB
    del longer
    buffer.shrink_to_fit()
    assert 8 * MIB <= buffer.capacity < 40 * MIB
    del buffer
    gc.collect()
    fill(address, 8 * MIB, 5)
    assert values(address, 8 * MIB) == {5}
    other = threading.Thread(target=shorter.clear)
    other.start()
    other.join()
    assert budget.reserved_bytes == 0


@pytest.mark.parametrize("ending", ["shrink", "free"])
def test_pages_outlast_the_work_on_any_stream(ending):
    resource, stream = holdfast.Resource(), new_handle("cuStreamCreate", 1)
    buffer = holdfast.GrowableBuffer(8 * MIB, resource)
    buffer.resize(8 * MIB)
    for _ in range(50):
        fill(buffer.address, buffer.size, 1, stream)
    if ending == "shrink":
        buffer.resize(0)
        buffer.shrink_to_fit()
    else:
        del buffer
    driver("cuStreamQuery", stream)
    driver("cuStreamDestroy_v2", stream)


def test_an_export_may_outlive_the_interpreter():
    program = "import holdfast; b = holdfast.GrowableBuffer(9); b.resize(9); c = b.__dlpack__()"
    assert python("-c", f"{program}; print(b.size)") == "9\n"
