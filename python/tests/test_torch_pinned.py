"""Pinned tensors."""

import ctypes
import os

import pytest
from processes import MIB
from scenarios import run
from tensors import driver, empty, filled, stall, torch, values

import holdfast

pytestmark = pytest.mark.needs("torch")


def pinned(size, value):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True).fill_(value)


def arena():
    return holdfast.default_pinned().stats()


def a_pinned_tensor_takes_little_more_than_its_size():
    before = arena()
    tensor = pinned(150 * MIB, 1)
    assert tensor.is_pinned()
    assert not torch.ones(100).is_pinned()
    assert arena().used_bytes - before.used_bytes == 150 * MIB
    assert arena().reserved_bytes - before.reserved_bytes <= 152 * MIB
    assert values(tensor.cuda()) == {1}
    del tensor
    torch._C._host_emptyCache()
    assert arena().reserved_bytes <= before.reserved_bytes


def host_statistics_follow_the_tensors():
    before = torch.cuda.host_memory_stats()
    tensor = pinned(8 * MIB, 1)
    during = torch.cuda.host_memory_stats()
    assert during["active_bytes.current"] - before["active_bytes.current"] == tensor.nbytes
    assert during["active_requests.current"] - before["active_requests.current"] == 1
    assert during["allocated_bytes.current"] >= tensor.nbytes
    assert during["num_host_alloc"] > before["num_host_alloc"]
    assert during["host_alloc_time.total"] > before["host_alloc_time.total"]
    del tensor
    after = torch.cuda.host_memory_stats()
    assert after["active_bytes.current"] == before["active_bytes.current"]
    assert after["active_bytes.peak"] >= during["active_bytes.current"]
    torch.cuda.reset_peak_host_memory_stats()
    assert torch.cuda.host_memory_stats()["active_bytes.peak"] == after["active_bytes.current"]
    torch._C._host_emptyCache()
    emptied = torch.cuda.host_memory_stats()
    assert emptied["num_host_free"] > after["num_host_free"]
    assert emptied["host_free_time.count"] > after["host_free_time.count"]
    assert emptied["allocated_bytes.current"] == arena().reserved_bytes


def a_source_is_not_reused_under_a_pending_copy():
    for size, start in ((4096, 0), (4 * MIB, 0), (4 * MIB, MIB)):
        spare = [pinned(size, 0) for _ in range(5)]  # Growth might wait for the device.
        del spare
        source = pinned(size, 1)
        with torch.cuda.stream(torch.cuda.Stream()):
            result = empty(size - start)
            stall(0.15)
            result.copy_(source[start:], non_blocking=True)
        del source
        others = [pinned(size, 7) for _ in range(4)]
        torch.cuda.synchronize()
        assert (values(result), values(*others)) == ({1}, {7}), (size, start)


def a_destination_is_not_reused_under_a_pending_copy():
    source = filled(4 * MIB, 1)
    stall(0.15)
    assert source.to("cpu", non_blocking=True).is_pinned()
    others = [pinned(4 * MIB, 7) for _ in range(4)]
    torch.cuda.synchronize()
    assert values(*others) == {7}


def blocks_are_reused_after_their_copies():
    before = arena().reserved_bytes
    for value in range(30):
        assert values(pinned(16 * MIB, value).to("cuda", non_blocking=True)) == {value}
    assert arena().reserved_bytes - before <= 64 * MIB


def memory_pinned_by_others_can_be_copied():
    tensor = torch.full((4 * MIB,), 5, dtype=torch.uint8)
    address = ctypes.c_void_p(tensor.data_ptr())
    driver("cuMemHostRegister_v2", address, ctypes.c_size_t(tensor.nbytes), 0)
    assert tensor.is_pinned()
    assert values(tensor.to("cuda", non_blocking=True)) == {5}
    driver("cuMemHostUnregister", address)


def a_graph_copies_from_pinned_tensors():
    outside, graph = pinned(MIB, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        used = arena().used_bytes
        inside = pinned(MIB, 2)
        assert arena().used_bytes == used
        total = outside.to("cuda", non_blocking=True) + inside.to("cuda", non_blocking=True)
        del inside
    others = [pinned(MIB, 7) for _ in range(8)]
    for value in (10, 20):
        outside.fill_(value)
        graph.replay()
        assert (values(total), values(*others)) == ({value + 2}, {7})


def a_data_loader_pins_the_batches_of_forked_workers():
    data = torch.arange(64 * 4096).reshape(64, 4096)
    loader = torch.utils.data.DataLoader(
        data, batch_size=4, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    for _ in range(2):  # The second epoch forks a process that has pinned tensors.
        copies = []
        for batch in loader:
            assert batch.is_pinned()
            assert arena().used_bytes >= batch.nbytes
            stall(0.01)
            copies.append(batch.to("cuda", non_blocking=True))
        assert torch.cat(copies).cpu().equal(data)


def a_forked_child_reads_what_was_pinned_before():
    data = torch.arange(1 << 20).pin_memory().numpy()
    if (child := os.fork()) == 0:
        os._exit(int(data[-1] != (1 << 20) - 1))
    assert os.waitpid(child, 0)[1] == 0


def test_pinned_tensors():
    run(
        a_pinned_tensor_takes_little_more_than_its_size,
        host_statistics_follow_the_tensors,
        a_source_is_not_reused_under_a_pending_copy,
        a_destination_is_not_reused_under_a_pending_copy,
        blocks_are_reused_after_their_copies,
        memory_pinned_by_others_can_be_copied,
        a_graph_copies_from_pinned_tensors,
        a_data_loader_pins_the_batches_of_forked_workers,
        a_forked_child_reads_what_was_pinned_before,
    )
