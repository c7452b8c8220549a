"""Scenarios run in new processes, and so import CuPy themselves. Several share each process."""

import contextlib
import ctypes
import gc
import sys
import threading
import warnings
import weakref
from pathlib import Path

import pytest
from processes import MIB, fresh, python

import holdfast

pytestmark = pytest.mark.needs("cupy")


def start(**options):
    import cupy

    holdfast.set_default(holdfast.Resource(**options))
    holdfast.cupy.install()
    return cupy


def run_in_turn(*names):
    """Runs scenarios on one arena, which each must leave with nothing that a trim keeps."""
    cupy = start()
    for name in names:
        globals()[name](cupy)
        gc.collect()
        cupy.cuda.Device().synchronize()
        cupy.get_default_memory_pool().free_all_blocks()
        assert holdfast.cupy.stats().reserved_bytes == 0, name
    return len(names)


def check_in_one_process(*scenarios, **environment):
    names = [scenario.__name__ for scenario in scenarios]
    assert fresh(run_in_turn, *names, **environment) == len(names)


@contextlib.contextmanager
def stalled(cupy, stream):
    """Holds the stream behind the host. Kernels must be loaded first, since loading may wait."""
    word = cupy.cuda.alloc_pinned_memory(4)
    flag = ctypes.c_uint32.from_address(word.ptr)
    flag.value = 0
    wait = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
    assert wait(ctypes.c_void_p(stream.ptr), ctypes.c_void_p(word.ptr), 1, 0) == 0
    rescue = threading.Timer(10, setattr, (flag, "value", 1))
    rescue.start()
    try:
        yield
        assert flag.value == 0, "something waited for the stalled stream"
    finally:
        rescue.cancel()
        flag.value = 1
        cupy.cuda.Device().synchronize()


def filled(cupy, value, size=MIB):
    """An array of bytes that is made with no kernel."""
    array = cupy.empty(size, cupy.uint8)
    array.data.memset_async(value, size)
    return array


def copy(source, target):
    target.data.copy_from_device_async(source.data, source.nbytes)


def values(array):
    return set(array.get().tobytes())


def leave_idle(cupy, size):
    """Lets the current stream allocate this much with no growth."""
    filled(cupy, 0, size)


def sizes_and_alignment(cupy):
    arrays = [cupy.empty(size, cupy.uint8) for size in (1, 72, 257, 768, 70_001, MIB + 1) * 8]
    assert {array.data.ptr % 512 for array in arrays} == {0}
    for allocate in (holdfast.cupy.allocator, cupy.cuda.alloc_pinned_memory):
        assert allocate(0).ptr == 0
    for size, error in ((-1, ValueError), (1 << 64, ValueError), (1.0, TypeError)):
        with pytest.raises(error):
            holdfast.cupy.allocator(size)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        holdfast.cupy.allocator((1 << 64) - 1)


def no_python_runs(cupy):
    cupy.empty(1)
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    cupy.cuda.alloc(1)
    cupy.cuda.alloc(64 * MIB)
    cupy.cuda.alloc_pinned_memory(1)
    sys.setprofile(None)
    assert calls == []


def a_thread_with_no_context_allocates(cupy):
    cupy.empty(1)
    made = []
    thread = threading.Thread(target=lambda: made.extend(map(cupy.cuda.alloc, (1, 8 * MIB))))
    thread.start()
    thread.join()
    assert [(block.device_id, block.mem.size) for block in made] == [(0, 1), (0, 8 * MIB)]


def a_block_outlasts_the_finalizers_of_its_dead_cycle(cupy):
    seen = []

    class Holder:
        def __del__(self):
            seen.append(holdfast.cupy.stats().used_bytes)

    array = cupy.empty(MIB, cupy.uint8)  # older than its holder, and so finalized first
    holder = Holder()
    holder.cycle, holder.array = holder, array
    del array, holder
    gc.collect()
    assert seen == [MIB]


def pinned_memory(cupy):
    pool = cupy.get_default_pinned_memory_pool()
    pool.free_all_blocks()
    blocks = [pool.malloc(1), cupy.cuda.alloc_pinned_memory(3), pool.malloc(65 * MIB)]
    assert {block.ptr % 512 for block in blocks} == {0}
    assert len(memoryview(blocks[-1])) == 65 * MIB
    assert 65 * MIB < holdfast.default_pinned().stats().reserved_bytes < 80 * MIB
    source = filled(cupy, 7)
    source.data.copy_to_host_async(blocks[-1].ptr, MIB)
    cupy.cuda.Device().synchronize()
    assert set(memoryview(blocks[-1])[:MIB]) == {7}
    del blocks
    assert pool.n_free_blocks() > 0
    pool.free_all_blocks()
    assert (pool.n_free_blocks(), holdfast.default_pinned().stats().reserved_bytes) == (0, 0)


def uploads_keep_their_pinned_buffers(cupy):
    import numpy

    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        leave_idle(cupy, 16 * MIB)
        cupy.cuda.alloc_pinned_memory(16 * MIB)
        with stalled(cupy, stream):
            arrays = [cupy.asarray(numpy.full(MIB, value, numpy.uint8)) for value in range(4)]
            assert holdfast.default_pinned().stats().used_bytes >= 4 * MIB
    assert [values(array) for array in arrays] == [{0}, {1}, {2}, {3}]


def test_allocations_are_native_aligned_and_checked_and_pinned_ones_too():
    check_in_one_process(
        sizes_and_alignment,
        no_python_runs,
        a_thread_with_no_context_allocates,
        a_block_outlasts_the_finalizers_of_its_dead_cycle,
        pinned_memory,
        uploads_keep_their_pinned_buffers,
    )


def a_block_is_reused_only_on_its_own_stream(cupy):
    # The owner is idle at the free, so an event there would not protect the reader's late copy.
    owner, reader, other = (cupy.cuda.Stream(non_blocking=True) for _ in range(3))
    with other:
        leave_idle(cupy, 2 * MIB)
    with owner:
        source, result = filled(cupy, 1), filled(cupy, 0)
    cupy.cuda.Device().synchronize()
    address = source.data.ptr
    with stalled(cupy, reader):
        with reader:
            copy(source, result)
        del source
        with other:
            others = [filled(cupy, 2) for _ in range(8)]
        assert all(abs(array.data.ptr - address) >= MIB for array in others)
        with owner:
            assert cupy.empty(MIB, cupy.uint8).data.ptr == address
    assert values(result) == {1}


def arrays_outlive_their_streams(cupy):
    runtime = cupy.cuda.runtime
    with cupy.cuda.Stream() as stream:
        own = filled(cupy, 1)
    watched = weakref.ref(stream)
    del stream
    assert watched() is None

    handle = runtime.streamCreate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        with cupy.cuda.ExternalStream(handle):
            external = filled(cupy, 2)
    runtime.streamDestroy(handle)
    assert (values(own), values(external)) == ({1}, {2})
    del own, external
    assert holdfast.cupy.stats().used_bytes == 0


def a_new_stream_does_not_overtake_a_destroyed_one(cupy):
    # The driver tends to give a new stream the handle of the last one.
    result = filled(cupy, 0)
    cupy.cuda.Device().synchronize()
    gate = cupy.cuda.Stream(non_blocking=True)
    with stalled(cupy, gate):
        with cupy.cuda.Stream(non_blocking=True):
            source = filled(cupy, 1)
            cupy.cuda.get_current_stream().wait_event(gate.record())
            copy(source, result)
            del source
        with cupy.cuda.Stream(non_blocking=True):
            others = [filled(cupy, 2) for _ in range(4)]
    assert (values(result), values(others[0])) == ({1}, {2})


def short_lived_streams_stay_bounded(cupy):
    holdfast.default().reset_peaks()
    for _ in range(300):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            filled(cupy, 1, 16 * MIB)
            stream.synchronize()
    assert holdfast.cupy.stats().peak_reserved_bytes <= 128 * MIB


def test_blocks_stay_with_their_streams():
    check_in_one_process(
        a_block_is_reused_only_on_its_own_stream,
        arrays_outlive_their_streams,
        a_new_stream_does_not_overtake_a_destroyed_one,
        short_lived_streams_stay_bounded,
        CUDA_DEVICE_MAX_CONNECTIONS="32",  # Streams that share a queue would stall each other.
    )


def each_threads_default_stream_is_its_own(cupy):
    assert cupy.cuda.get_current_stream() == cupy.cuda.Stream.ptds
    arrays, result = [filled(cupy, 1)], filled(cupy, 0)
    cupy.cuda.Device().synchronize()

    def free_and_overwrite():
        cupy.cuda.Device().use()
        arrays.clear()
        arrays.extend(filled(cupy, 2) for _ in range(4))

    address = arrays[0].data.ptr
    with stalled(cupy, cupy.cuda.Stream.ptds):
        copy(arrays[0], result)
        thread = threading.Thread(target=free_and_overwrite)
        thread.start()
        thread.join()
        assert [abs(array.data.ptr - address) >= MIB for array in arrays] == [True] * 4
    assert values(result) == {1}


def test_a_per_thread_streams_array_may_be_freed_by_another_thread():
    check_in_one_process(
        each_threads_default_stream_is_its_own,
        CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1",
        CUDA_DEVICE_MAX_CONNECTIONS="32",
    )


def capture_a_copy_through_scratch(cupy, stream, target, value):
    stream.begin_capture()
    copy(filled(cupy, value, target.nbytes), target)
    return stream.end_capture()


def a_graph_keeps_its_scratch(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        result = filled(cupy, 0, 8 * MIB)
        graph = capture_a_copy_through_scratch(cupy, stream, result, 1)
        assert holdfast.cupy.stats().graph_bytes >= 8 * MIB
        cupy.get_default_memory_pool().free_all_blocks()
        others = [filled(cupy, 2, 8 * MIB) for _ in range(4)]
        graph.launch()
        assert [values(array) for array in (result, *others)] == [{1}, {2}, {2}, {2}, {2}]


def repeated_captures_stay_bounded(cupy):
    holdfast.default().reset_peaks()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        result = filled(cupy, 0, 8 * MIB)
        for value in range(200):
            capture_a_copy_through_scratch(cupy, stream, result, value).launch()
            stream.synchronize()
        assert values(result) == {199}
    assert holdfast.cupy.stats().peak_reserved_bytes <= 128 * MIB


def kernels_compute_the_same_in_a_graph(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        numbers = cupy.arange(MIB, dtype=cupy.int64)
        expected = ((numbers + 1) * 2).get()
        stream.begin_capture()
        result = (numbers + 1) * 2
        stream.end_capture().launch()
        assert (result.get() == expected).all()


def test_graphs_keep_their_memory_and_give_it_back():
    check_in_one_process(
        a_graph_keeps_its_scratch,
        repeated_captures_stay_bounded,
        kernels_compute_the_same_in_a_graph,
    )


def fits(cupy, size):
    try:
        cupy.empty(size, cupy.uint8)
    except cupy.cuda.memory.OutOfMemoryError as failure:
        cause = failure.__cause__
    else:
        return True
    assert isinstance(cause, holdfast.OutOfMemoryError)
    return False


def use_a_pool_from_before_install():
    import cupy

    pool = cupy.get_default_memory_pool()
    assert pool.get_limit() == 256 * MIB
    pool.set_limit(64 * MIB)
    earlier = cupy.empty(8 * MIB, cupy.uint8)
    with cupy.cuda.using_allocator(holdfast.cupy.allocator):
        ours = cupy.empty(4 * MIB, cupy.uint8)
    assert (pool.used_bytes(), holdfast.cupy.stats().used_bytes) == (8 * MIB, 4 * MIB)

    holdfast.cupy.install()
    holdfast.cupy.install()
    assert not fits(cupy, 100 * MIB)
    assert pool is cupy.get_default_memory_pool()
    assert (pool.used_bytes(), pool.get_limit()) == (12 * MIB, 64 * MIB)
    assert pool.total_bytes() == 8 * MIB + holdfast.cupy.stats().reserved_bytes
    del earlier, ours
    assert pool.free_bytes() == pool.total_bytes()
    pool.free_all_blocks()
    assert (pool.total_bytes(), pool.n_free_blocks()) == (0, 0)

    gc.disable()
    cycle = [pool.malloc(40 * MIB)]
    cycle.append(cycle)
    assert not fits(cupy, 40 * MIB)
    del cycle
    assert fits(cupy, 60 * MIB)

    for bad in ({"size": -1}, {"fraction": 2}, {"size": 1, "fraction": 0.5}):
        with pytest.raises(ValueError):
            pool.set_limit(**bad)
    pool.set_limit(fraction=0.5)
    assert holdfast.default().limit == pytest.approx(cupy.cuda.runtime.memGetInfo()[1] / 2)
    pool.set_limit(size=128 * MIB)
    assert (fits(cupy, 100 * MIB), fits(cupy, 300 * MIB)) == (True, False)
    pool.set_limit()
    assert fits(cupy, 300 * MIB)
    return pool.get_limit()


def test_cupys_pool_object_reports_on_and_limits_the_arena():
    assert fresh(use_a_pool_from_before_install, CUPY_GPU_MEMORY_LIMIT=str(256 * MIB)) == 0


def exceed_the_limit_over_a_pool():
    cupy = start(strategy="pool")
    kept = cupy.zeros(48 * MIB, "u1")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(48 * MIB, "u1")
    return cupy.get_default_memory_pool().get_limit(), int(kept.sum())


def test_the_limit_holds_when_the_default_is_a_pool():
    assert fresh(exceed_the_limit_over_a_pool, CUPY_GPU_MEMORY_LIMIT=str(64 * MIB)) == (64 * MIB, 0)


def export_from_a_limited_classic_arena():
    cupy = start(strategy="classic_arena", limit=128 * MIB)
    assert not fits(cupy, 100 * MIB)
    array = cupy.empty(4 * MIB, cupy.uint8)
    return len(cupy.cuda.runtime.ipcGetMemHandle(array.data.ptr))


def test_a_classic_arena_gives_ipc_handles_and_the_environment_sets_a_limit():
    assert fresh(export_from_a_limited_classic_arena, CUPY_GPU_MEMORY_LIMIT=str(64 * MIB)) == 64


def transform_beside_idle_memory():
    cupy = start()
    cupy.fft.fft(cupy.ones(1009, cupy.complex64))
    signal = cupy.ones(20_000_003, cupy.complex64)  # The plan for this length needs much memory.
    cupy.empty(cupy.cuda.runtime.memGetInfo()[0] - 128 * MIB, cupy.uint8)
    assert cupy.cuda.runtime.memGetInfo()[0] < 256 * MIB
    return abs(complex(cupy.fft.fft(signal)[0])) / signal.size


@pytest.mark.whole_gpu
def test_cufft_can_plan_beside_idle_memory():
    assert fresh(transform_beside_idle_memory) == pytest.approx(1, abs=1e-2)


def share_with_pytorch():
    import torch

    cupy = start(limit=64 * MIB)
    holdfast.torch.install()
    # Each fits only in the memory that the other has freed.
    tensor = torch.ones(48 * MIB, dtype=torch.uint8, device="cuda")
    assert holdfast.cupy.stats().used_bytes == 48 * MIB
    del tensor
    array = cupy.full(48 * MIB, 3, cupy.uint8)
    assert holdfast.torch.stats().used_bytes == 48 * MIB
    view = torch.from_dlpack(array)
    del array
    # These stay alive until the interpreter shuts down.
    globals().update(view=view, array=cupy.empty(1), stream=cupy.cuda.Stream())
    globals().update(pinned=cupy.cuda.alloc_pinned_memory(1))
    return view[-1].item()


@pytest.mark.needs("torch")
def test_both_frameworks_share_one_arena():
    assert fresh(share_with_pytorch) == 3


def test_the_example_runs():
    output = python(Path(__file__).parents[2] / "examples/cupy_arrays.py")
    assert "sum 499999500000" in output
    assert "out of memory" in output
