"""Measures graphs, `torch.empty` and pinned tensors, on PyTorch's allocator and on holdfast.

Each allocator gets a process, and the processes take turns at each measurement. A first round
warms up and does not count. Every measurement starts with empty caches.
"""

import argparse
import gc
import random
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from workers import ALLOCATORS, Worker, call_all, machine, save, spread, stop

import holdfast

MIB = 1 << 20
BATCH_SIZES = (1, 2, 4, *range(8, 257, 8))  # 35 sizes, as an inference server captures
Figures = dict[str, float]


def capture_additions(source: Any, pool: Any = None) -> Any:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        source.copy_(source + 1 + 1)
    return graph


def replay() -> Figures:
    source = torch.zeros(1024, device="cuda")
    graph, replays = capture_additions(source), 5000
    graph.replay()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(replays):
        graph.replay()
    torch.cuda.synchronize()
    return {"graph replay, us": 1e6 * (time.perf_counter() - start) / replays}


def run_ahead() -> Figures:
    """Counts the replays that return while the stream is still stalled."""
    source = torch.zeros(1024, device="cuda")
    graph, queued = capture_additions(source), 0
    graph.replay()
    torch.cuda.synchronize()
    torch.cuda._sleep(300_000_000)
    stall = torch.cuda.current_stream().record_event()
    graph.replay()
    while not stall.query():
        queued += 1
        graph.replay()
    torch.cuda.synchronize()
    return {"replays queued behind a stall": queued}


def capture() -> Figures:
    source, figures = torch.zeros(MIB, device="cuda"), {}
    for name, pool in (("one pool", torch.cuda.graph_pool_handle()), ("own pools", None)):
        start = time.perf_counter()
        graphs = [capture_additions(source, pool) for _ in range(500)]
        figures[f"capturing 500 graphs, {name}, ms"] = 1e3 * (time.perf_counter() - start)
        del graphs
        start_afresh()
    return figures


def peak_of_one_pool(batch_sizes: Iterable[int]) -> float:
    """Captures a feed-forward block for each batch size, after an eager run of that size."""
    start_afresh()
    with torch.device("cuda"):
        up, down = (torch.zeros(s, dtype=torch.bfloat16) for s in ((1024, 4096), (4096, 1024)))
        inputs = torch.zeros(max(BATCH_SIZES), 128, 1024, dtype=torch.bfloat16)
    outputs = torch.empty_like(inputs)

    def forward(batch: int) -> None:
        hidden = inputs[:batch]
        for _ in range(2):
            hidden = hidden + torch.nn.functional.gelu(hidden @ up) @ down
        outputs[:batch] = hidden

    pool, graphs = torch.cuda.graph_pool_handle(), []
    for batch in batch_sizes:
        forward(batch)
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool):
            forward(batch)
    return float(torch.cuda.max_memory_reserved() / MIB)


def batch_sizes() -> Figures:
    return {
        "35 batch sizes, ascending, peak MiB": peak_of_one_pool(BATCH_SIZES),
        "35 batch sizes, descending, peak MiB": peak_of_one_pool(reversed(BATCH_SIZES)),
    }


def empty() -> Figures:
    device, calls, figures = torch.device("cuda", 0), 30_000, {}
    for name, size in (("4 KiB", 4096), ("16 MiB", 16 * MIB)):
        torch.empty(size, dtype=torch.uint8, device=device)
        start = time.perf_counter()
        for _ in range(calls):
            torch.empty(size, dtype=torch.uint8, device=device)
        figures[f"torch.empty of {name}, ns"] = 1e9 * (time.perf_counter() - start) / calls
    return figures


def pinned_bytes() -> int:
    if torch.cuda.get_allocator_backend() == "holdfast":
        return holdfast.default_pinned().stats().reserved_bytes
    return int(torch.cuda.host_memory_stats()["allocated_bytes.current"])


def pinned() -> Figures:
    before, start = pinned_bytes(), time.perf_counter()
    _tensor = torch.empty(600 * MIB, dtype=torch.uint8, pin_memory=True)
    return {
        "first pinned 600 MiB, ms": 1e3 * (time.perf_counter() - start),
        "first pinned 600 MiB, MiB pinned": (pinned_bytes() - before) / MIB,
    }


MEASUREMENTS: dict[str, Callable[[], Figures]] = {
    each.__name__: each for each in (replay, run_ahead, capture, batch_sizes, empty, pinned)
}


def start_afresh() -> None:
    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_memory_stats()


def sample(name: str) -> Figures:
    figures = MEASUREMENTS[name]()
    start_afresh()
    return figures


def measure(workers: list[Worker], name: str, rounds: int) -> dict[str, dict[str, list[float]]]:
    """Returns the samples of each figure, by allocator."""
    figures = call_all(workers, sample, name)[0]
    results: dict[str, dict[str, list[float]]] = {
        figure: {worker.allocator: [] for worker in workers} for figure in figures
    }
    order = random.Random(0)
    for _ in range(rounds):
        for worker in order.sample(workers, len(workers)):
            for figure, value in worker.call(sample, name).items():
                results[figure][worker.allocator].append(value)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS))
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=ALLOCATORS)
    parser.add_argument("--rounds", type=int, default=5, help="samples of each figure")
    parser.add_argument("--json", help="a file for the results")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("rounds must be at least 1")

    workers = [Worker(name) for name in dict.fromkeys(args.allocators)]
    gpu = call_all(workers, machine)[0]
    call_all(workers, gc.freeze)  # Later collections need not visit all of PyTorch.
    print(f"{gpu}; medians, with the range")
    print(" " * 38 + "".join(f"{worker.allocator:>30}" for worker in workers), flush=True)
    results = {}
    for name in args.only:
        for figure, samples in measure(workers, name, args.rounds).items():
            results[figure] = samples
            cells = (spread(each, 2 if max(each) < 100 else 0) for each in samples.values())
            print(f"{figure:38}" + "".join(f"{cell:>30}" for cell in cells), flush=True)
    stop(workers)
    save(args.json, gpu, results)


if __name__ == "__main__":
    main()
