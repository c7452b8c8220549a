"""Random programs that are correct under PyTorch's rules, on its allocator and on holdfast.

A program knows what each of its reads must see, so a block that is reused too early shows as a
wrong sum. HOLDFAST_SEEDS=100:200 runs other programs than the usual ones.
"""

import contextlib
import os
import random
import sys
from dataclasses import dataclass, field
from typing import Any

import pytest
from scenarios import compare
from tensors import release_memory, stall, torch

pytestmark = pytest.mark.needs("torch")
STEPS = 400
LENGTHS = (1, 60, 64, 1000, 1000, 40_000, 131_072, 131_073, 500_000, 500_000, 3_000_000)


@dataclass
class Constant:
    """A tensor that is filled once, with the stream that allocated it and those that read it."""

    tensor: Any
    value: int
    home: Any
    written: Any
    unrecorded_reads: list = field(default_factory=list)


@dataclass
class Graph:
    """Computes `source * factor`. Graphs of one pool share `replays`, and never run at once."""

    graph: Any
    source: Any
    output: Any
    factor: int
    replays: list


def allocated_bytes():
    """PyTorch's allocator also counts the unsplit rest of a block, which this leaves out."""
    if torch.cuda.get_allocator_backend() == "holdfast":
        return torch.cuda.memory_allocated()
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    sizes = [block["requested_size"] for block in blocks if block["state"] == "active_allocated"]
    return sum((size + 511) // 512 * 512 for size in sizes)


def figures():
    now = torch.cuda.memory_stats_as_nested_dict()
    return {
        "allocation": now["allocation"]["all"],
        "allocated_bytes": allocated_bytes(),
        "bytes ever requested": now["requested_bytes"]["all"]["allocated"],
    }


class Program:
    def __init__(self, seed, streams):
        self.random = random.Random(seed)
        self.streams, self.capturing, self.branch = streams[:-2], streams[-2], streams[-1]
        self.constants, self.graphs, self.pools = [], [], []
        self.sums = torch.zeros(2 * STEPS, dtype=torch.int64, device="cuda")
        self.expected, self.figures = [], {}
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()

    def run(self):
        weights = {
            self.allocate: 26,
            self.read: 24,
            self.free: 22,
            self.hold_back: 8,
            self.capture: 3,
            self.replay: 10,
            self.drop_graph: 2,
            self.add_pool: 1,
            self.drop_pool: 0.7,
            self.empty_cache: 0.7,
            self.wait: 1,
        }
        for step in range(STEPS):
            (action,) = self.random.choices(list(weights), list(weights.values()))
            with torch.cuda.stream(self.random.choice(self.streams)):
                action()
            self.figures[f"step {step}, {action.__name__}"] = figures()
        for constant in self.constants:
            self.observe_constant(constant)
        torch.cuda.synchronize()
        return self.sums[: len(self.expected)].tolist()

    def full(self, value):
        length = self.random.choice(LENGTHS)
        return torch.full((length,), value, dtype=torch.int64, device="cuda")

    def take(self, items):
        return items.pop(self.random.randrange(len(items)))

    def observe(self, tensor, value):
        torch.sum(tensor, 0, out=self.sums[len(self.expected)])
        self.expected.append(value * len(tensor))

    def observe_constant(self, constant):
        torch.cuda.current_stream().wait_event(constant.written)
        self.observe(constant.tensor, constant.value)

    def allocate(self):
        stream, value = torch.cuda.current_stream(), self.random.randrange(1, 1 << 30)
        pool = self.random.choice([None, None, *self.pools])
        with torch.cuda.use_mem_pool(pool) if pool else contextlib.nullcontext():
            tensor = self.full(value)
        self.constants.append(Constant(tensor, value, stream, stream.record_event()))

    def read(self):
        if not self.constants:
            return
        constant, stream = self.random.choice(self.constants), torch.cuda.current_stream()
        if self.random.random() < 0.3:
            self.hold_back()
        self.observe_constant(constant)
        if self.random.random() < 0.5:
            constant.tensor.record_stream(stream)
        else:
            constant.unrecorded_reads.append(stream.record_event())

    def free(self):
        if not self.constants:
            return
        constant = self.take(self.constants)
        del constant.tensor
        # The allocator cannot know of these waits, which come after the free.
        for read in constant.unrecorded_reads:
            constant.home.wait_event(read)

    def hold_back(self):
        stall(self.random.choice((0.002, 0.01)))

    def capture(self):
        partner = self.random.choice([None, *self.graphs])
        source, graph = self.full(0), torch.cuda.CUDAGraph()
        replays = partner.replays if partner else []
        replays.append(torch.cuda.current_stream().record_event())
        # torch.cuda.graph would wait for the device, and let the GPU catch up.
        with torch.cuda.stream(self.capturing):
            graph.capture_begin(pool=partner.graph.pool() if partner else None)
            output, factor = source * 2, 2
            for _ in range(self.random.randrange(4)):
                if self.random.random() < 0.3:
                    self.branch.wait_stream(self.capturing)
                    output.record_stream(self.branch)
                    with torch.cuda.stream(self.branch):
                        output = output + source
                    self.full(-1)
                    self.capturing.wait_stream(self.branch)
                    output.record_stream(self.capturing)
                else:
                    self.full(-1)
                    output = output + source
                factor += 1
            graph.capture_end()
        self.graphs.append(Graph(graph, source, output, factor, replays))

    def replay(self):
        if not self.graphs:
            return
        graph, stream = self.random.choice(self.graphs), torch.cuda.current_stream()
        while graph.replays:
            stream.wait_event(graph.replays.pop())
        value = self.random.randrange(1, 1 << 30)
        graph.source.fill_(value).record_stream(stream)
        graph.graph.replay()
        self.observe(graph.output, value * graph.factor)
        graph.replays.append(stream.record_event())

    def drop_graph(self):
        if self.graphs:
            self.take(self.graphs)

    def add_pool(self):
        self.pools.append(torch.cuda.MemPool())

    def drop_pool(self):
        if self.pools:
            self.take(self.pools)

    def empty_cache(self):
        torch.cuda.empty_cache()

    def wait(self):
        self.random.choice([torch.cuda, torch.cuda.current_stream()]).synchronize()


def random_programs():
    streams = [torch.cuda.current_stream(), *(torch.cuda.Stream() for _ in range(5))]
    results, wrong = {}, {}
    for seed in range(*map(int, os.environ.get("HOLDFAST_SEEDS", "0:20").split(":"))):
        print(f"seed {seed}", file=sys.stderr)  # A crash shows this.
        program = Program(seed, streams)
        sums = program.run()
        pairs = enumerate(zip(sums, program.expected, strict=True))
        if reads := [read for read, (seen, expected) in pairs if seen != expected]:
            wrong[seed] = reads
        results[f"seed {seed}"] = {"sums": sums, "figures": program.figures}
        del program
        release_memory()
    assert not wrong, f"the reads that saw wrong values, by seed: {wrong}"
    return results


def test_random_programs_give_the_same_sums_and_figures():
    compare(random_programs)
