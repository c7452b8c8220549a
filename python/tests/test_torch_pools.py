"""Graphs, the pools that they share, and MemPools."""

import copy
import ctypes
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import MIB
from scenarios import run
from tensors import empty, filled, release_memory, room_for, torch, values

import holdfast

pytestmark = pytest.mark.needs("torch")


def lies_in(pool, tensor):
    return any(
        0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]
        for segment in torch.cuda.memory_snapshot(pool)
    )


def a_graph_reuses_its_temporaries_and_returns_them():
    before = torch.cuda.memory_reserved()
    tensor, graph = filled(64 * MIB, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(8):
            tensor.copy_(tensor + 1)
    release_memory()
    graph.replay()
    assert values(tensor) == {9}
    assert 64 * MIB <= holdfast.torch.stats().graph_bytes <= 68 * MIB
    del graph, tensor
    release_memory()
    assert holdfast.torch.stats().graph_bytes == 0
    assert torch.cuda.memory_reserved() <= before + 2 * MIB  # The generator may keep its state.


def a_pool_lives_until_its_last_graph():
    source, result = filled(4 * MIB, 1), empty(4 * MIB)
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        scratch = source + 1
    with torch.cuda.graph(second, pool=first.pool()):
        torch.add(source, 2, out=scratch)
        torch.add(scratch, 1, out=result)
    del first, scratch
    time.sleep(0.1)
    for turn in range(2):
        others = [filled(4 * MIB, 7) for _ in range(24)]
        second.replay()
        assert (values(result), values(*others)) == ({4}, {7}), turn
        del others
        release_memory()


def an_output_outlives_its_graph():
    source, graph = filled(4 * MIB, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = source + 1 + 1
    graph.replay()
    del graph
    release_memory()
    others = [filled(4 * MIB, 7) for _ in range(8)]
    assert (values(output), values(*others)) == ({3}, {7})


def graphs_in_one_pool_share_their_temporaries():
    total, pool = filled(1, 0), torch.cuda.graph_pool_handle()
    graphs = [torch.cuda.CUDAGraph() for _ in range(16)]
    before = torch.cuda.memory_reserved()
    for value, graph in enumerate(graphs):
        with torch.cuda.graph(graph, pool=pool):
            total += filled(256 * MIB, value)[-1:]
    assert torch.cuda.memory_reserved() - before <= 260 * MIB
    for graph in graphs:
        graph.replay()
    assert values(total) == {sum(range(16))}


def a_capture_takes_nothing_that_eager_tensors_get_later():
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        source = filled(4 * MIB, 1)
        empty(32 * MIB)  # This block is cached on the capture's own stream.
        graph.capture_begin()
        output = source + 1 + 1
        graph.capture_end()
        others = [filled(4 * MIB, 7) for _ in range(16)]
        graph.replay()
        assert (values(output), values(*others)) == ({3}, {7})


def a_capture_may_fork_and_record_streams():
    source, graph, branch = filled(4 * MIB, 1), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        shared = source + 1
        branch.wait_stream(torch.cuda.current_stream())
        shared.record_stream(branch)
        with torch.cuda.stream(branch):
            torch.cuda._sleep(50_000_000)
            output = shared + 1
        del shared
        others = [filled(4 * MIB, 7) for _ in range(4)]
        torch.cuda.current_stream().wait_stream(branch)
    graph.replay()
    assert (values(output), values(*others)) == ({3}, {7})


def a_mem_pool_may_be_left_in_a_capture_while_a_branch_uses_its_block():
    pool, side, graph = torch.cuda.MemPool(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with torch.cuda.use_mem_pool(pool):
            shared = empty(4 * MIB)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                shared.fill_(1)
            shared.record_stream(side)
            address = shared.data_ptr()
            del shared
        with torch.cuda.use_mem_pool(pool):
            assert empty(4 * MIB).data_ptr() != address
        torch.cuda.current_stream().wait_stream(side)


def another_thread_allocates_outside_a_capture():
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def allocate():
        with torch.cuda.stream(stream):
            return filled(48 * MIB, 7)

    with ThreadPoolExecutor(1) as thread:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            captured = filled(48 * MIB, 1)
            eager = thread.submit(allocate).result()
        graph.replay()
    torch.cuda.synchronize()
    assert (lies_in(graph.pool(), captured), lies_in(graph.pool(), eager)) == (True, False)
    assert (values(captured), values(eager)) == ({1}, {7})


def pools_and_eager_tensors_share_one_limit():
    graph = torch.cuda.CUDAGraph()
    with room_for(128 * MIB):
        with torch.cuda.graph(graph):
            filled(80 * MIB, 1)
            with pytest.raises(torch.OutOfMemoryError):
                empty(256 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            empty(80 * MIB)
        graph.replay()
        del graph
        assert values(filled(80 * MIB, 2)) == {2}


def graphed_callables_train_like_eager_ones():
    nn = torch.nn
    eager = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 4)).cuda()
    sample = torch.randn(8, 32, device="cuda")
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (sample,))
    for _ in range(3):
        batch = torch.randn(8, 32, device="cuda")
        for model in (eager, graphed):
            model.zero_grad()
            model(batch).square().sum().backward()
        torch.testing.assert_close(graphed[0].weight.grad, eager[0].weight.grad)


def test_graphs():
    run(
        a_graph_reuses_its_temporaries_and_returns_them,
        a_pool_lives_until_its_last_graph,
        an_output_outlives_its_graph,
        graphs_in_one_pool_share_their_temporaries,
        a_capture_takes_nothing_that_eager_tensors_get_later,
        a_capture_may_fork_and_record_streams,
        a_mem_pool_may_be_left_in_a_capture_while_a_branch_uses_its_block,
        another_thread_allocates_outside_a_capture,
        pools_and_eager_tensors_share_one_limit,
        graphed_callables_train_like_eager_ones,
    )


def a_mem_pool_keeps_its_memory_until_it_is_deleted():
    before, pool = torch.cuda.memory_reserved(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        inside = filled(32 * MIB, 1)
    assert pool.use_count() == 1
    assert lies_in(pool.id, inside)
    assert values(inside) == {1}
    del inside
    release_memory()
    held = torch.cuda.memory_reserved()
    assert held >= before + 32 * MIB
    with torch.cuda.use_mem_pool(pool):
        empty(32 * MIB)
    assert torch.cuda.memory_reserved() == held
    assert not lies_in(pool.id, empty(32 * MIB))
    del pool
    release_memory()
    assert torch.cuda.memory_reserved() == before


def the_innermost_pool_of_the_thread_serves():
    outer, inner = torch.cuda.MemPool(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(outer), ThreadPoolExecutor(1) as thread:
        with torch.cuda.use_mem_pool(inner):
            tensors = [empty(1000)]
        tensors += [empty(1000), thread.submit(empty, 1000).result()]
    assert [lies_in(inner.id, tensor) for tensor in tensors] == [True, False, False]
    assert [lies_in(outer.id, tensor) for tensor in tensors] == [False, True, False]


def only_a_willing_pool_lends_memory():
    for willing in (False, True):
        pool = torch.cuda.MemPool(use_on_oom=willing)
        with torch.cuda.use_mem_pool(pool):
            empty(64 * MIB)
        with room_for(8 * MIB):
            if willing:
                borrowed = filled(48 * MIB, 1)
            else:
                with pytest.raises(torch.OutOfMemoryError):
                    empty(48 * MIB)
    with torch.cuda.use_mem_pool(pool):
        own = filled(48 * MIB, 2)
    assert (values(borrowed), values(own)) == ({1}, {2})


def a_no_split_pool_leaves_its_blocks_whole():
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        start = empty(32 * MIB).data_ptr()
        tensors = [filled(8 * MIB, value) for value in (1, 2)]
    assert [values(tensor) for tensor in tensors] == [{1}, {2}]
    assert all(lies_in(pool.id, tensor) for tensor in tensors)
    assert sum(0 <= tensor.data_ptr() - start < 32 * MIB for tensor in tensors) <= 1


COUNTING_ALLOCATOR = """
#include <cstddef>
extern "C" {
int cuMemAlloc_v2(void**, std::size_t);
int cuMemFree_v2(void*);
std::size_t held = 0;
void* take(std::size_t size, int, void*) {
  void* segment = nullptr;
  if (cuMemAlloc_v2(&segment, size) == 0) held += size;
  return segment;
}
void give(void* segment, std::size_t size, int, void*) {
  if (cuMemFree_v2(segment) == 0) held -= size;
}
}
"""


def a_pool_with_its_own_allocator_uses_it_and_is_counted():
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/counting.so"
        command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-xc++", "-", "-o", library]
        subprocess.run(command, input=COUNTING_ALLOCATOR, text=True, check=True)
        allocator = torch.cuda.memory.CUDAPluggableAllocator(library, "take", "give")
        held = ctypes.c_size_t.in_dll(ctypes.CDLL(library), "held")
    before, pool = torch.cuda.memory_allocated(), torch.cuda.MemPool(allocator.allocator())
    with torch.cuda.use_mem_pool(pool):
        inside = filled(32 * MIB, 1)
    inside.record_stream(torch.cuda.Stream())
    outside = inside + 1
    assert held.value == 32 * MIB
    assert torch.cuda.memory_allocated() == before + 64 * MIB
    assert (lies_in(pool.id, inside), lies_in(pool.id, outside)) == (True, False)
    assert values(outside) == {2}
    del inside, outside
    release_memory()
    del pool
    release_memory()
    assert (held.value, torch.cuda.memory_allocated()) == (0, before)


def holdfasts_mem_pool_draws_on_the_arena():
    source, pool = filled(32 * MIB, 1), holdfast.torch.mem_pool()
    before = holdfast.default().stats().reserved_bytes
    with torch.cuda.use_mem_pool(pool):
        inside = source + 1
    assert holdfast.default().stats().reserved_bytes >= before + 32 * MIB

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool.id):
        captured = inside + 1
    assert holdfast.default().stats().reserved_bytes >= before + 64 * MIB
    graph.replay()
    assert values(captured) == {3}
    assert lies_in(pool.id, inside)
    assert lies_in(pool.id, captured)
    del graph, captured, inside, pool
    release_memory()
    assert holdfast.default().stats().reserved_bytes <= before + 2 * MIB


def test_mem_pools():
    run(
        a_mem_pool_keeps_its_memory_until_it_is_deleted,
        the_innermost_pool_of_the_thread_serves,
        only_a_willing_pool_lends_memory,
        a_no_split_pool_leaves_its_blocks_whole,
        a_pool_with_its_own_allocator_uses_it_and_is_counted,
        holdfasts_mem_pool_draws_on_the_arena,
    )


def only_the_pool_is_under_the_arenas_limit():
    pool = holdfast.torch.mem_pool()
    with torch.cuda.use_mem_pool(pool):
        inside = filled(64 * MIB, 1)
        with pytest.raises(torch.OutOfMemoryError):
            empty(100 * MIB)
    outside = filled(256 * MIB, 2)
    assert holdfast.default().stats().used_bytes == 64 * MIB
    assert (values(inside), values(outside)) == ({1}, {2})
    assert torch.cuda.get_allocator_backend() == "native"


def test_mem_pool_without_install():
    run(
        holdfasts_mem_pool_draws_on_the_arena,
        only_the_pool_is_under_the_arenas_limit,
        allocator="native",
        resource={"limit": 128 * MIB},
    )
