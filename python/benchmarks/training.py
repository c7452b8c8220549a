"""Times PyTorch training steps on inputs of varying shape, on its own allocator and on holdfast.

Each allocator gets a process, and the processes take turns at the same steps, so that they meet
the GPU in the same state. A first pass over the shapes warms up, and counts only for the peak.
A sample is the mean step of one pass in one process.
"""

import argparse
import functools
import gc
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from workers import ALLOCATORS, Worker, call_all, machine, save, spread, stop

Workload = tuple[Any, Callable[[random.Random], Any]]  # a model, and its loss on a random batch


def gpt2(layers: int, width: int, batch: int, longest: int) -> Workload:
    import transformers

    config = transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=width // 64)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"

    def loss(shapes: random.Random) -> Any:
        tokens = torch.randint(config.vocab_size, (batch, shapes.randint(longest // 8, longest)))
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    return model, loss


def resnet(name: str, batch: int, largest: int) -> Workload:
    import torchvision

    model = torchvision.models.get_model(name).to(memory_format=torch.channels_last)

    def loss(shapes: random.Random) -> Any:
        side = shapes.randrange(largest // 2, largest + 1, 16)
        images = torch.randn(batch, side, side, 3).permute(0, 3, 1, 2)
        return torch.nn.functional.cross_entropy(model(images), torch.randint(1000, (batch,)))

    return model, loss


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "gpt2_2_layers": lambda: gpt2(layers=2, width=256, batch=4, longest=256),
    "resnet18": lambda: resnet("resnet18", batch=16, largest=128),
    "resnet50": lambda: resnet("resnet50", batch=96, largest=256),
    "gpt2_124m": lambda: gpt2(layers=12, width=768, batch=8, longest=1024),
}


@functools.cache
def prepare(workload: str) -> tuple[Callable[[random.Random], Any], Any]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, loss_of = WORKLOADS[workload]()
    return loss_of, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def step_ms(workload: str, shape: int) -> float:
    loss_of, optimizer = prepare(workload)
    start = time.perf_counter()
    with torch.device("cuda"), torch.autocast("cuda", torch.bfloat16):
        loss = loss_of(random.Random(shape))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def peaks_in_mib() -> dict[str, float]:
    return {
        "peak_allocated_mib": torch.cuda.max_memory_allocated() / 2**20,
        "peak_reserved_mib": torch.cuda.max_memory_reserved() / 2**20,
    }


def forget_workload() -> None:
    prepare.cache_clear()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def measure(workers: list[Worker], workload: str, shapes: int, passes: int) -> dict[str, Any]:
    for shape in range(shapes):
        call_all(workers, step_ms, workload, shape)
    results: dict[str, Any] = {worker.allocator: {"step_ms": []} for worker in workers}
    order = random.Random(0)
    for _ in range(passes):
        totals = dict.fromkeys(workers, 0.0)
        for shape in range(shapes):
            for worker in order.sample(workers, len(workers)):
                totals[worker] += worker.call(step_ms, workload, shape)
        for worker, total in totals.items():
            results[worker.allocator]["step_ms"].append(total / shapes)
    for worker in workers:
        results[worker.allocator].update(worker.call(peaks_in_mib))
    call_all(workers, forget_workload)
    return results


def report(workload: str, results: dict[str, Any]) -> None:
    base = next(iter(results.values()))
    for name, own in results.items():
        slower = statistics.median(own["step_ms"]) / statistics.median(base["step_ms"]) - 1
        larger = own["peak_reserved_mib"] / base["peak_reserved_mib"] - 1
        print(
            f"{workload:14} {name:10} step {spread(own['step_ms'], 2):>24} ms ({slower:+6.1%})"
            f"  peak allocated {own['peak_allocated_mib']:6.0f} MiB"
            f"  peak reserved {own['peak_reserved_mib']:6.0f} MiB ({larger:+6.1%})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=ALLOCATORS)
    parser.add_argument("--shapes", type=int, default=12, help="steps in a pass")
    parser.add_argument("--passes", type=int, default=5, help="timed passes")
    parser.add_argument("--processes", type=int, default=1, help="for each allocator")
    parser.add_argument("--json", help="a file for the results")
    args = parser.parse_args()
    if min(args.shapes, args.passes, args.processes) < 1:
        parser.error("shapes, passes and processes must be at least 1")

    workers = [Worker(name) for name in args.allocators for _ in range(args.processes)]
    gpu = call_all(workers, machine)[0]
    print(f"{gpu}; medians, with the range", flush=True)
    results = {}
    for workload in args.workloads:
        results[workload] = measure(workers, workload, args.shapes, args.passes)
        report(workload, results[workload])
    stop(workers)
    save(args.json, gpu, results)


if __name__ == "__main__":
    main()
