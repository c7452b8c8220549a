"""Each scenario runs in a new process, and so imports PyTorch itself."""

import gc
import re
from pathlib import Path

import pytest
from processes import MIB, fresh, python

import holdfast

pytestmark = pytest.mark.needs("torch")
ROOT = Path(__file__).parents[2]
HALF_A_SECOND = 1_000_000_000  # in GPU cycles, roughly


def start(allocator="holdfast", limit=None):
    import torch

    if limit:
        holdfast.set_default(holdfast.Resource(limit=limit))
    if allocator == "holdfast":
        holdfast.torch.install()
    torch.manual_seed(0)
    return torch


def live_bytes():
    now = holdfast.torch.stats()
    return now.used_bytes - now.graph_bytes


def train(allocator):
    """Eager steps of varying shape, then two graphs replayed among other tensors."""
    torch = start(allocator)
    torch.use_deterministic_algorithms(True)
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.GELU(),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.Flatten(2),
        nn.TransformerEncoderLayer(256, 4, 512, batch_first=True),
        nn.Flatten(),
        nn.Linear(32 * 256, 10),
    ).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, capturable=True)

    def step(images):
        optimizer.zero_grad()
        loss = model(images).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    losses = [step(torch.randn(n, 3, 16, 16, device="cuda")).item() for n in (8, 64, 17, 40)]
    graphs = []
    for n in (8, 64):
        graph, images = torch.cuda.CUDAGraph(), torch.randn(n, 3, 16, 16, device="cuda")
        # The first capture also makes its stream's cuBLAS workspaces, which the second one uses.
        with torch.cuda.graph(graph):
            graphs.append((graph, images, step(images)))
    for turn in range(12):
        if turn == 6:
            del graphs[0]
            torch.cuda.empty_cache()
        others = [torch.full((256 << n,), 7, device="cuda") for n in range(15) for _ in range(3)]
        for graph, images, loss in graphs:
            images.normal_()
            graph.replay()
            losses.append(loss.item())
        assert all((other == 7).all() for other in others)
    assert (allocator == "holdfast") == (holdfast.torch.stats().graph_bytes > 0)
    return losses + [p.double().sum().item() for p in model.parameters()]


@pytest.mark.timeout(240)
def test_training_and_replays_give_pytorchs_numbers():
    expected = fresh(train, "pytorch", CUBLAS_WORKSPACE_CONFIG=":4096:8")
    assert len(set(expected)) > 20
    assert fresh(train, "holdfast", CUBLAS_WORKSPACE_CONFIG=":4096:8") == expected


def count_and_empty():
    torch = start()
    holdfast.torch.install()
    assert torch.empty(0, device="cuda").data_ptr() == 0
    tensor = torch.ones(64 * MIB, dtype=torch.uint8, device="cuda")
    assert holdfast.torch.stats(tensor.device).used_bytes == 64 * MIB
    with pytest.raises(holdfast.InUseError, match="PyTorch"):
        holdfast.set_default(holdfast.Resource())
    with pytest.raises(holdfast.Error, match="native allocator"):
        holdfast.torch.mem_pool()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(8):
            tensor.copy_(tensor + 1)
    graph.replay()
    assert tensor[-1].item() == 9
    assert holdfast.torch.stats().graph_bytes == 64 * MIB
    del graph, tensor
    torch.cuda.synchronize()
    assert holdfast.torch.stats().reserved_bytes >= 128 * MIB
    torch.cuda.empty_cache()
    return holdfast.torch.stats().reserved_bytes


def test_tensors_and_graphs_are_counted_and_empty_cache_returns_them():
    assert fresh(count_and_empty) <= 2 * MIB  # the random generator keeps its state for graphs


def read_late_on_another_stream(torch, record):
    side = torch.cuda.Stream()
    source = torch.full((MIB,), 1, device="cuda")
    result = torch.empty_like(source)
    torch.cuda._sleep(1)  # Loading a kernel would wait for the device.
    side.wait_stream(torch.cuda.current_stream())
    if record:
        source.record_stream(side)  # before the work that it must cover
    with torch.cuda.stream(side):
        torch.cuda._sleep(HALF_A_SECOND)
        result.copy_(source)
    del source
    _held = [torch.full((MIB,), 2, device="cuda") for _ in range(4)]
    torch.cuda.synchronize()
    return result.max().item()


def read_with_and_without_record_stream():
    torch = start()
    torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")  # so that nothing grows meanwhile
    return [read_late_on_another_stream(torch, record) for record in (False, True)], live_bytes()


def test_record_stream_covers_work_until_the_free():
    assert fresh(read_with_and_without_record_stream) == ([2, 1], 0)


def run_out_of_memory():
    torch = start(limit=64 * MIB)
    kept = torch.ones(40 * MIB, dtype=torch.uint8, device="cuda")
    for size in (40 * MIB, 1 << 50):
        with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\. .*limit 67108864"):
            torch.empty(size, dtype=torch.uint8, device="cuda")
    del kept
    gc.collect()
    return torch.ones(60 * MIB, dtype=torch.uint8, device="cuda")[-1].item()


def test_out_of_memory_is_pytorchs_error_and_passes():
    assert fresh(run_out_of_memory) == 1


def back_a_mem_pool():
    torch = start("pytorch", limit=128 * MIB)
    outside = torch.ones(MIB, device="cuda")
    with pytest.raises(holdfast.Error, match="earlier"):
        holdfast.torch.install()
    pool = holdfast.torch.mem_pool()
    with torch.cuda.use_mem_pool(pool):
        inside = outside + 1
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
    before_capture = live_bytes()
    assert before_capture >= inside.nbytes
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool.id):
        captured = inside.repeat(8) * 3
    assert live_bytes() >= before_capture + captured.nbytes
    graph.replay()
    assert (captured == 6).all()
    del graph, captured, inside, pool
    gc.collect()
    torch.cuda.empty_cache()
    return live_bytes()


def test_a_mem_pool_takes_its_segments_from_the_arena():
    assert fresh(back_a_mem_pool) == 0


def try_features():
    """Maps each row of the manual's table to its error, or to None."""
    torch = start()
    cuda, nn = torch.cuda, torch.nn
    images = torch.ones(2, 3, 8, 8, device="cuda")

    def benchmark_convolution():
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            nn.Conv2d(3, 4, 3).cuda()(images)

    def compile_with_graphs():
        compiled = torch.compile(lambda x: x.sin() + 1, mode="reduce-overhead")
        for _ in range(3):
            compiled(images)

    def graph_a_callable():
        layer = cuda.make_graphed_callables(nn.Linear(8, 8).cuda(), (images,))
        layer(images).sum().backward()

    features = {
        "torch.cuda.memory_stats": cuda.memory_stats,
        "torch.cuda.memory_allocated": cuda.memory_allocated,
        "torch.cuda.max_memory_reserved": cuda.max_memory_reserved,
        "torch.cuda.memory_summary": cuda.memory_summary,
        "torch.cuda.reset_peak_memory_stats": cuda.reset_peak_memory_stats,
        "torch.cuda.memory_snapshot": cuda.memory_snapshot,
        "torch.cuda.memory._record_memory_history": lambda: cuda.memory._record_memory_history(
            None
        ),
        "torch.cuda.get_per_process_memory_fraction": cuda.get_per_process_memory_fraction,
        "torch.backends.cudnn.benchmark": benchmark_convolution,
        "torch.cuda.MemPool": cuda.MemPool,
        "torch.cuda.mem_get_info": cuda.mem_get_info,
        "torch.cuda.make_graphed_callables": graph_a_callable,
        "torch.compile": lambda: torch.compile(lambda x: x.cos())(images),
        'torch.compile(mode="reduce-overhead")': compile_with_graphs,
        "torch.multiprocessing": lambda: torch.ones(1).cuda().untyped_storage()._share_cuda_(),
    }
    errors = dict.fromkeys(features)
    for name, feature in features.items():
        try:
            feature()
        except RuntimeError as failure:
            errors[name] = str(failure)
    return errors


def test_the_manuals_table_says_what_pytorch_refuses():
    manual = (ROOT / "docs/python.md").read_text()
    table = dict(re.findall(r"^\| `(torch\.[^`]+)`[^|]*\| (works|refused) \|", manual, re.M))
    errors = fresh(try_features, TORCHINDUCTOR_COMPILE_THREADS="1")
    print(errors)
    assert {name: "refused" if error else "works" for name, error in errors.items()} == table
    for error in filter(None, errors.values()):
        assert "pluggable" in error.lower()


def test_the_example_learns():
    assert "loss" in python(ROOT / "examples/pytorch_training.py")
