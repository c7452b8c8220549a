"""When `install` may be called, and on which resources and settings it works."""

import csv
from pathlib import Path

import pytest
from processes import MIB, python
from scenarios import run
from tensors import empty, filled, release_memory, stall, torch, values

import holdfast

pytestmark = pytest.mark.needs("torch")


def install_is_refused_beside_a_native_graph():
    source, graph = filled(MIB, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = source + 1
    with pytest.raises(holdfast.Error):
        holdfast.torch.install()
    assert torch.cuda.get_allocator_backend() == "native"
    graph.replay()
    assert values(output) == {2}


def older_tensors_stay_valid_and_counted():
    old, old_pinned = filled(32 * MIB, 1), torch.full((MIB,), 3, dtype=torch.uint8).pin_memory()
    before = torch.cuda.memory_allocated()
    holdfast.torch.install()
    holdfast.torch.install()
    assert torch.cuda.get_allocator_backend() == "holdfast"
    assert torch.cuda.memory_allocated() == before
    assert holdfast.torch.stats().used_bytes == 0

    new = empty(32 * MIB)
    assert torch.cuda.memory_allocated() == before + 32 * MIB
    assert holdfast.torch.stats(new.device).used_bytes == 32 * MIB
    reader = torch.cuda.Stream()
    reader.wait_stream(torch.cuda.current_stream())
    old.record_stream(reader)
    with torch.cuda.stream(reader):
        stall()
        torch.add(old, 1, out=new)
        copy = old_pinned.to("cuda", non_blocking=True)
    del old, old_pinned
    assert torch.cuda.memory_allocated() == before + MIB
    others = [filled(32 * MIB, 7), torch.full((MIB,), 7, dtype=torch.uint8).pin_memory().cuda()]
    torch.cuda.synchronize()
    assert (values(new), values(copy), values(*others)) == ({2}, {3}, {7})
    del new, copy, others
    release_memory()
    assert torch.cuda.memory_reserved() == 0


def the_default_cannot_change_under_pytorch():
    with pytest.raises(holdfast.InUseError, match="PyTorch"):
        holdfast.set_default(holdfast.Resource())


def test_install_after_cuda_was_used():
    run(
        install_is_refused_beside_a_native_graph,
        older_tensors_stay_valid_and_counted,
        the_default_cannot_change_under_pytorch,
        allocator="native",
    )


def install_is_refused_on_another_backend():
    with pytest.raises(holdfast.Error, match="cudaMallocAsync"):
        holdfast.torch.install()
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    assert values(filled(MIB, 1)) == {1}


def test_install_replaces_only_the_native_allocator():
    run(
        install_is_refused_on_another_backend,
        allocator="native",
        PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync",
    )


def tensors_come_from_the_default():
    used, allocated = holdfast.torch.stats().used_bytes, torch.cuda.memory_allocated()
    source, reader = filled(8 * MIB, 1), torch.cuda.Stream()
    assert holdfast.torch.stats().used_bytes - used >= 8 * MIB
    assert torch.cuda.memory_allocated() - allocated == 8 * MIB
    assert {tensor.data_ptr() % 512 for tensor in [empty(9) for _ in range(8)]} == {0}
    reader.wait_stream(torch.cuda.current_stream())
    source.record_stream(reader)
    with torch.cuda.stream(reader):
        stall(0.1)
        result = source + 1
    del source
    others = [filled(8 * MIB, 7) for _ in range(3)]
    torch.cuda.synchronize()
    assert (values(result), values(*others)) == ({2}, {7})


def a_graph_keeps_its_temporaries():
    source, graph = filled(4 * MIB, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = source + 1 + 1 + 1
    release_memory()
    others = [filled(4 * MIB, 7) for _ in range(6)]
    graph.replay()
    assert (values(output), values(*others)) == ({4}, {7})


@pytest.mark.parametrize(
    "options", [{"strategy": "pool"}, {"memory": "managed", "limit": 240 * MIB}], ids=str
)
def test_other_defaults_serve_pytorch(options):
    run(tensors_come_from_the_default, a_graph_keeps_its_temporaries, resource=options)


def nothing_is_cached():
    before = holdfast.torch.stats().reserved_bytes
    result = filled(64 * MIB, 1) + 1
    assert values(result) == {2}
    del result
    assert holdfast.torch.stats().reserved_bytes == before


def test_caching_can_be_turned_off_in_the_environment():
    run(nothing_is_cached, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def make_three_tensors():
    for _ in range(3):
        empty(77 * 512)


def test_a_trace_records_each_tensor(tmp_path):
    run(make_three_tensors, HOLDFAST_TRACE=str(tmp_path / "run.csv"))
    traces = [file.read_text().splitlines()[1:] for file in tmp_path.glob("run*.csv")]
    rows = [row for trace in traces for row in csv.DictReader(trace)]
    assert [row["op"] for row in rows if row["bytes"] == str(77 * 512)] == ["alloc", "free"] * 3


def test_the_example_learns():
    assert "loss" in python(Path(__file__).parents[2] / "examples/pytorch_training.py")
