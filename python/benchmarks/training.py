"""Times PyTorch training steps on inputs of varying shape, on its own allocator and on holdfast.

Each allocator gets a process, and the processes take turns at the same steps, so that they meet
the GPU in the same state. A first pass over the shapes warms up, and counts only for the peak.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

import holdfast.torch

ALLOCATORS = ("pytorch", "expandable", "holdfast")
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


def peaks_in_mib(allocator: str) -> dict[str, float]:
    if allocator == "holdfast":
        now = holdfast.torch.stats()
        used, reserved = now.peak_used_bytes, now.peak_reserved_bytes
    else:
        used, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return {"peak_used_mib": used / 2**20, "peak_reserved_mib": reserved / 2**20}


def serve(allocator: str, workload: str, parent: Connection) -> None:
    """Runs the step whose number it is sent, and answers with its seconds and the peaks."""
    os.environ.pop("PYTORCH_CUDA_ALLOC_CONF", None)
    os.environ["PYTORCH_ALLOC_CONF"] = f"expandable_segments:{allocator == 'expandable'}"
    if allocator == "holdfast":
        holdfast.torch.install()

    torch.manual_seed(0)
    with torch.device("cuda"):
        model, loss_of = WORKLOADS[workload]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    torch.cuda.synchronize()
    parent.send(torch.cuda.get_device_name())
    while (step := parent.recv()) is not None:
        start = time.perf_counter()
        with torch.device("cuda"), torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(random.Random(step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        parent.send((time.perf_counter() - start, peaks_in_mib(allocator)))


def start_worker(allocator: str, workload: str) -> Connection:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(allocator, workload, theirs), daemon=True).start()
    theirs.close()
    return ours


def measure(workers: dict[str, list[Connection]], shapes: int, passes: int) -> dict[str, Any]:
    """Takes each shape's median over the passes, then the mean over shapes and workers."""
    turns = [(name, worker) for name, group in workers.items() for worker in group]
    seconds: dict[Connection, list[list[float]]] = {
        worker: [[] for _ in range(shapes)] for _, worker in turns
    }
    for shape in range(shapes):
        for _, worker in turns:
            worker.send(shape)
        for _, worker in turns:
            worker.recv()
    peaks = {}
    order = random.Random(0)
    for _ in range(passes):
        for shape in range(shapes):
            order.shuffle(turns)
            for name, worker in turns:
                worker.send(shape)
                taken, peaks[name] = worker.recv()
                seconds[worker][shape].append(taken)
    results = {}
    for name, group in workers.items():
        warm = [
            1e3 * statistics.mean(statistics.median(each) for each in seconds[worker])
            for worker in group
        ]
        results[name] = {
            "step_ms": statistics.mean(warm),
            "step_ms_by_process": warm,
            **peaks[name],
        }
    return results


def report(workload: str, results: dict[str, Any]) -> None:
    base = next(iter(results.values()))
    for name, own in results.items():
        slower = own["step_ms"] / base["step_ms"] - 1
        larger = own["peak_reserved_mib"] / base["peak_reserved_mib"] - 1
        print(
            f"{workload:14} {name:10} step {own['step_ms']:7.2f} ms ({slower:+6.1%})"
            f"  peak used {own['peak_used_mib']:6.0f} MiB"
            f"  peak reserved {own['peak_reserved_mib']:6.0f} MiB ({larger:+6.1%})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=ALLOCATORS)
    parser.add_argument("--shapes", type=int, default=12, help="steps in a pass")
    parser.add_argument("--passes", type=int, default=3, help="timed passes")
    parser.add_argument("--processes", type=int, default=1, help="for each allocator")
    parser.add_argument("--json", help="a file for the results")
    args = parser.parse_args()
    if min(args.shapes, args.passes, args.processes) < 1:
        parser.error("shapes, passes and processes must be at least 1")

    # Importing takes longer than measuring, so all processes start at once.
    workers = {
        workload: {
            name: [start_worker(name, workload) for _ in range(args.processes)]
            for name in args.allocators
        }
        for workload in args.workloads
    }
    everyone = [each for teams in workers.values() for team in teams.values() for each in team]
    (gpu,) = {worker.recv() for worker in everyone}
    print(f"{gpu}, PyTorch {torch.__version__}", flush=True)
    results = {}
    for workload, teams in workers.items():
        results[workload] = measure(teams, args.shapes, args.passes)
        report(workload, results[workload])
        for team in teams.values():
            for worker in team:
                worker.send(None)
        for team in teams.values():
            for worker in team:
                worker.poll(30)  # Returns when the process has ended.
    if args.json:
        with open(args.json, "w") as file:
            json.dump({"gpu": gpu, "results": results}, file, indent=1)


if __name__ == "__main__":
    try:
        main()
    except EOFError:
        raise SystemExit("a worker failed; its error is above") from None
