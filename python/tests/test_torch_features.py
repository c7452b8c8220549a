"""PyTorch's statistics, snapshots, history, limits and other allocator features."""

import contextlib
import itertools
import pickle
import tempfile

import pytest
from processes import MIB
from scenarios import compare, run
from tensors import empty, filled, limit, release_memory, room_for, stall, torch, values

import holdfast

pytestmark = pytest.mark.needs("torch")
EXACT_FIGURES = [
    ".".join(parts)
    for parts in itertools.product(
        ("allocation", "allocated_bytes", "active", "active_bytes", "requested_bytes"),
        ("all", "small_pool", "large_pool"),
        ("current", "peak", "allocated", "freed"),
    )
]


def figures():
    now = torch.cuda.memory_stats()
    return {name: now[name] for name in EXACT_FIGURES}


def figures_around_every_size_boundary():
    sizes = [0, 1, 511, 512, 513, 99_999, MIB - 1, MIB, MIB + 1, 10 * MIB + 5, 21 * MIB, 64 * MIB]
    trail, tensors = {}, {}
    for size in sizes:
        tensors[size] = empty(size)
        trail[f"allocate {size}"] = figures()
    for size in sizes[::2] + sizes[1::2]:
        del tensors[size]
        trail[f"free {size}"] = figures()
    return trail


def figures_after_resets():
    kept = [empty(700), empty(3 * MIB)]
    empty(40 * MIB)
    trail = {"before": figures()}
    torch.cuda.reset_peak_memory_stats()
    trail["peaks reset"] = figures()
    torch.cuda.reset_accumulated_memory_stats()
    trail["totals reset"] = figures()
    kept.pop()
    empty(2 * MIB)
    return {**trail, "after": figures()}


def figures_of_a_graph():
    source, graph = filled(3 * MIB, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = (source + 1 + 1)[:100] + 1
    trail = {"captured": figures()}
    del graph
    trail["graph deleted"] = figures()
    del output
    release_memory()
    return {**trail, "released": figures()}


def figures_of_training():
    nn = torch.nn
    model = nn.Sequential(nn.Linear(300, 2000), nn.GELU(), nn.Linear(2000, 7)).cuda()
    optimizer, trail = torch.optim.Adam(model.parameters()), {}
    for batch in (5, 900, 33):
        torch.cuda.reset_peak_memory_stats()
        model(torch.randn(batch, 300, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        trail[f"batch {batch}"] = figures()
    return trail


def figures_around_a_delayed_free():
    tensor, reader = empty(5 * MIB), torch.cuda.Stream()
    tensor.record_stream(reader)
    with torch.cuda.stream(reader):
        stall(0.1)
    del tensor
    delayed = {name: value for name, value in figures().items() if not name.startswith("active")}
    release_memory()
    return {"delayed": delayed, "completed": figures()}


def test_statistics_equal_those_of_expandable_segments():
    compare(
        figures_around_every_size_boundary,
        figures_after_resets,
        figures_of_a_graph,
        figures_of_training,
        figures_around_a_delayed_free,
        beside="expandable",
    )


def reserved_bytes_are_the_arenas():
    before = torch.cuda.memory_reserved()
    tensor = empty(100 * MIB)
    held = torch.cuda.memory_reserved()
    assert held == holdfast.torch.stats().reserved_bytes >= 100 * MIB
    del tensor
    assert torch.cuda.memory_reserved() == held
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == holdfast.torch.stats().reserved_bytes == before
    assert torch.cuda.max_memory_reserved() == holdfast.torch.stats().peak_reserved_bytes >= held
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_reserved() == before

    empty(100 * MIB)
    torch.cuda.empty_cache()
    holdfast.default().reset_peaks()
    assert holdfast.torch.stats().peak_reserved_bytes == before


def summaries_show_the_figures():
    tensor = empty(123 * MIB)
    (row,) = [row for row in torch.cuda.memory_summary().splitlines() if "Allocated memory" in row]
    assert row.split("|")[2].split() == [str(tensor.nbytes // 1024), "KiB"]
    free, total = torch.cuda.mem_get_info()
    assert 0 < free < total - tensor.nbytes


def the_accelerator_module_agrees():
    accelerator, tensor = torch.accelerator, empty(24 * MIB)
    assert accelerator.memory_allocated() == torch.cuda.memory_allocated() >= tensor.nbytes
    assert accelerator.memory_reserved() == torch.cuda.memory_reserved() >= tensor.nbytes
    assert accelerator.get_memory_info()[1] == torch.cuda.mem_get_info()[1]
    reserved = accelerator.memory_reserved()
    del tensor
    accelerator.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    accelerator.empty_cache()
    assert torch.cuda.memory_reserved() < reserved


def the_profiler_sees_memory():
    source = filled(12 * MIB, 1)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        result = source + 1
        del source
    usage = {event.key: event.self_device_memory_usage for event in profile.key_averages()}
    assert (usage["aten::add"], usage["[memory]"]) == (result.nbytes, -result.nbytes)


def running_out_raises_pytorchs_error_and_passes():
    failures = torch.cuda.memory_stats()["num_ooms"]
    with limit(64 * MIB):
        kept = filled(40 * MIB, 1)
        for size in (40 * MIB, 1 << 50):
            with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\.") as error:
                empty(size)
            assert "limit 67108864" in str(error.value)
        assert values(kept) == {1}
        del kept
        assert values(filled(56 * MIB, 2)) == {2}
    assert torch.cuda.memory_stats()["num_ooms"] == failures + 2


def the_memory_fraction_is_the_arenas_limit():
    cuda, arena = torch.cuda, holdfast.default()
    total = cuda.mem_get_info()[1]
    assert (cuda.get_per_process_memory_fraction(), arena.limit) == (1.0, None)
    try:
        cuda.set_per_process_memory_fraction(128 * MIB / total)
        assert cuda.get_per_process_memory_fraction() == pytest.approx(128 * MIB / total)
        assert arena.limit == pytest.approx(128 * MIB, abs=1)
        assert values(filled(100 * MIB, 1)) == {1}
        with pytest.raises(torch.OutOfMemoryError):
            empty(200 * MIB)
        arena.set_limit(256 * MIB)
        assert cuda.get_per_process_memory_fraction() == pytest.approx(256 * MIB / total)
        assert values(filled(200 * MIB, 2)) == {2}
    finally:
        cuda.set_per_process_memory_fraction(1.0)
    assert values(filled(300 * MIB, 3)) == {3}


def raw_blocks_are_counted():
    before = torch.cuda.memory_allocated()
    blocks = [torch.cuda.caching_allocator_alloc(1000, stream=s) for s in (0, torch.cuda.Stream())]
    assert len(set(blocks)) == 2
    assert torch.cuda.memory_allocated() == before + 2048
    for block in blocks:
        torch.cuda.caching_allocator_delete(block)
    assert torch.cuda.memory_allocated() == before


def caching_can_be_turned_off_and_on():
    cached = filled(8 * MIB, 1)
    before = torch.cuda.memory_reserved()
    torch.cuda.memory.caching_allocator_enable(False)
    try:
        filled(64 * MIB, 0)
        assert torch.cuda.memory_reserved() == before
        uncached = cached + 1
        del cached
    finally:
        torch.cuda.memory.caching_allocator_enable(True)
    assert values(uncached) == {2}
    del uncached
    empty(64 * MIB)
    assert torch.cuda.memory_reserved() >= 64 * MIB


def cudnn_searches_within_the_limit():
    layer, images = torch.nn.Conv2d(16, 32, 3), torch.randn(8, 16, 32, 32)
    expected = layer(images)
    (expected_gradient,) = torch.autograd.grad(expected.mean(), layer.weight)
    with room_for(64 * MIB), torch.backends.cudnn.flags(True, benchmark=True, allow_tf32=False):
        result = layer.cuda()(images.cuda())
        (gradient,) = torch.autograd.grad(result.mean(), layer.weight)
    torch.testing.assert_close(result.cpu(), expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(gradient.cpu(), expected_gradient, atol=1e-4, rtol=1e-3)


def observers_hear_of_a_failure_and_may_look_around():
    heard = []

    def observe(device, size, _allowed, _free):
        heard.append((device, size, len(torch.cuda.memory_snapshot()) > 0))

    torch._C._cuda_attach_out_of_memory_observer(observe)
    kept = filled(MIB, 1)
    with room_for(32 * MIB), pytest.raises(torch.OutOfMemoryError):
        empty(64 * MIB)
    assert (heard, values(kept)) == ([(0, 64 * MIB, True)], {1})


def test_figures_limits_and_switches():
    run(
        reserved_bytes_are_the_arenas,
        summaries_show_the_figures,
        the_accelerator_module_agrees,
        the_profiler_sees_memory,
        running_out_raises_pytorchs_error_and_passes,
        the_memory_fraction_is_the_arenas_limit,
        raw_blocks_are_counted,
        caching_can_be_turned_off_and_on,
        cudnn_searches_within_the_limit,
        observers_hear_of_a_failure_and_may_look_around,
    )


@contextlib.contextmanager
def history(**options):
    torch.cuda.memory._record_memory_history(stacks="python", clear_history=True, **options)
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(None)


def entries():
    return torch.cuda.memory._snapshot()["device_traces"][0]


def functions(record):
    return [frame["name"] for frame in record["frames"]]


def live_blocks():
    return {
        block["address"]: (segment, block)
        for segment in torch.cuda.memory_snapshot()
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }


def scatter_tensors():
    """Returns tensors with holes between them, on two streams and in a graph, and the graph."""
    graph, tensors = torch.cuda.CUDAGraph(), []
    for place in (torch.cuda.graph(graph), torch.cuda.stream(torch.cuda.Stream())):
        with place:
            tensors += [filled(size, 1) for size in (100, 5000, 3 * MIB, 30 * MIB) * 3][::3]
    return tensors + [empty(700 * n * n) for n in range(1, 60)][::2], graph


def blocks_tile_segments_that_sum_to_the_reserved_bytes():
    tensors, _graph = scatter_tensors()
    segments = sorted(torch.cuda.memory_snapshot(), key=lambda segment: segment["address"])
    end = 0
    for segment in segments:
        assert segment["address"] >= end
        end, allocated = segment["address"], 0
        for block in segment["blocks"]:
            assert block["address"] == end
            end += block["size"]
            allocated += block["size"] * (block["state"] == "active_allocated")
        assert end == segment["address"] + segment["total_size"]
        assert allocated == segment["allocated_size"]
    assert sum(segment["total_size"] for segment in segments) == torch.cuda.memory_reserved()
    assert sum(segment["allocated_size"] for segment in segments) == torch.cuda.memory_allocated()
    blocks = live_blocks()
    requested = [blocks[tensor.data_ptr()][1]["requested_size"] for tensor in tensors]
    assert requested == [tensor.nbytes for tensor in tensors]


def segments_name_their_pool_and_stream():
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        captured = filled(3 * MIB, 1)
    with torch.cuda.stream(stream):
        eager = empty(30 * MIB)
    blocks = live_blocks()
    assert blocks[captured.data_ptr()][0]["segment_pool_id"] == graph.pool()
    assert blocks[eager.data_ptr()][0]["segment_pool_id"] == (0, 0)
    assert blocks[eager.data_ptr()][0]["stream"] == stream.cuda_stream
    only_the_pool = torch.cuda.memory_snapshot(graph.pool())
    assert {segment["segment_pool_id"] for segment in only_the_pool} == {graph.pool()}


def history_follows_a_block_through_its_life():
    with history():
        tensor = empty(50 * MIB + 1)
        address = tensor.data_ptr()
        assert "empty" in functions(live_blocks()[address][1])
        del tensor
        release_memory()
        recorded = entries()
    own = [entry for entry in recorded if entry["size"] == 50 * MIB + 1]
    assert [entry["action"] for entry in own] == ["alloc", "free_requested", "free_completed"]
    assert {entry["addr"] for entry in own} == {address}
    assert "history_follows_a_block_through_its_life" in functions(own[0])
    mapped, unmapped = (
        sum(entry["size"] for entry in recorded if entry["action"] == action)
        for action in ("segment_map", "segment_unmap")
    )
    assert mapped == unmapped >= 48 * MIB


def history_records_a_failure():
    with history(), room_for(32 * MIB):
        with pytest.raises(torch.OutOfMemoryError):
            empty(64 * MIB)
        assert [entry["size"] for entry in entries() if entry["action"] == "oom"] == [64 * MIB]


def history_obeys_its_options():
    with history(skip_actions=["free_requested"]):
        empty(1000)
        actions = {entry["action"] for entry in entries()}
    assert "free_requested" not in actions
    assert {"alloc", "free_completed"} <= actions

    with history(max_entries=5):
        tensors = [empty(1000 + n) for n in range(20)]
        latest = entries()
    assert len(latest) == 5
    sizes = [entry["size"] for entry in latest if entry["action"] == "alloc"]
    assert sizes[-3:] == [tensor.nbytes for tensor in tensors[-3:]]

    empty(4321)
    assert 4321 not in [entry["size"] for entry in entries()]


def history_carries_metadata():
    with history():
        for label in ("encoder", ""):
            torch.cuda.memory._set_memory_metadata(label)
            assert torch.cuda.memory._get_memory_metadata() == label
            empty(1000)
        labels = [entry["user_metadata"] for entry in entries() if entry["action"] == "alloc"]
    assert labels == ["encoder", ""]


def pytorchs_viewer_reads_a_snapshot():
    from torch.cuda import _memory_viz as viewer

    with history(), tempfile.NamedTemporaryFile() as file:
        _kept = scatter_tensors()
        torch.cuda.memory._dump_snapshot(file.name)
        snapshot = pickle.load(file)
    assert "Active Memory Timeline" in viewer.trace_plot(snapshot)
    assert "Allocator State History" in viewer.segment_plot(snapshot)
    assert f"total_reserved: {viewer.Bytes(torch.cuda.memory_reserved())}" in viewer.segsum(
        snapshot
    )
    assert "free completed" in viewer.trace(snapshot)


def test_snapshots_and_history():
    run(
        blocks_tile_segments_that_sum_to_the_reserved_bytes,
        segments_name_their_pool_and_stream,
        history_follows_a_block_through_its_life,
        history_records_a_failure,
        history_obeys_its_options,
        history_carries_metadata,
        pytorchs_viewer_reads_a_snapshot,
    )
