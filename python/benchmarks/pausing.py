"""Times a pause and a resume of PyTorch tensors, on holdfast and on torch_memory_saver.

Each gets a process, and the processes take turns. The tensors are checked after every round that
keeps them. The goal is to be 4 times as fast as torch_memory_saver's default, which is "kept".
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from workers import Worker, call_all, machine, save, spread, stop

import holdfast

GIB = 1 << 30
TENSORS = 128
MODES = ("discarded", "kept", "retained")
GOAL = 4


class Pausable(NamedTuple):
    region: AbstractContextManager[Any]
    pause: Callable[[], None]
    resume: Callable[[], None]


def on_holdfast(mode: str, _: int) -> Pausable:
    resource = holdfast.Resource()
    return Pausable(
        holdfast.torch.use(resource),
        lambda: resource.pause(keep=mode != "discarded"),
        lambda: resource.resume(retain_host_copy=mode == "retained"),
    )


@functools.cache
def memory_saver() -> Any:
    from torch_memory_saver import torch_memory_saver

    torch_memory_saver.hook_mode = "torch"  # The other mode needs LD_PRELOAD, and pauses alike.
    return torch_memory_saver


def on_memory_saver(mode: str, gib: int) -> Pausable:
    # It never frees a region, so the two modes that keep the contents share one.
    saver, keeps = memory_saver(), mode != "discarded"
    tag = f"{gib} {keeps}"
    saver.retain_cpu_backup = mode == "retained"
    return Pausable(
        saver.region(tag=tag, enable_cpu_backup=keeps),
        lambda: saver.pause(tag),
        lambda: saver.resume(tag),
    )


def milliseconds(step: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def rounds_of(mode: str, gib: int, rounds: int) -> dict[str, list[float]]:
    is_holdfast = torch.cuda.get_allocator_backend() == "holdfast"
    region, pause, resume = (on_holdfast if is_holdfast else on_memory_saver)(mode, gib)
    with region:
        shape = (gib * GIB // TENSORS,)
        tensors = [torch.full(shape, i, dtype=torch.uint8, device="cuda") for i in range(TENSORS)]
    if mode == "retained":  # The first pause makes the host copy.
        pause()
        resume()
    times: dict[str, list[float]] = {"pause": [], "resume": []}
    for _ in range(rounds):
        before = torch.cuda.mem_get_info()[0]
        times["pause"].append(milliseconds(pause))
        if torch.cuda.mem_get_info()[0] - before < 0.95 * gib * GIB:
            raise SystemExit("the pause left memory on the device")
        times["resume"].append(milliseconds(resume))
        if mode != "discarded" and not all(t.min() == i == t.max() for i, t in enumerate(tensors)):
            raise SystemExit("a tensor has changed")
    if mode == "discarded":
        pause()  # This makes room for the next measurement.
    return times


def sample(mode: str, gib: int, rounds: int) -> dict[str, list[float]]:
    times = rounds_of(mode, gib, rounds)
    torch.cuda.empty_cache()
    return times


def report(title: str, mode: str, results: dict[str, dict[str, list[float]]]) -> None:
    totals = []
    for name, times in results.items():
        both = [a + b for a, b in zip(times["pause"], times["resume"], strict=True)]
        totals.append(statistics.median(both))
        cells = (f"{spread(each, 0):>26}" for each in (times["pause"], times["resume"], both))
        print(f"{title:18}{name:20}" + "".join(cells))
    ratio = totals[0] / totals[1]
    verdict = f"; the goal of {GOAL}x is {'met' if ratio >= GOAL else 'missed'}"
    print(f"{title:18}holdfast is {ratio:.2f}x as fast{verdict * (mode == 'kept')}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", nargs="+", type=int, default=[4, 32], help="sizes to pause")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--rounds", type=int, default=5, help="samples of each figure")
    parser.add_argument("--json", help="a file for the results")
    args = parser.parse_args()
    if min(*args.gib, args.rounds) < 1:
        parser.error("sizes and rounds must be at least 1")

    workers = {"torch_memory_saver": Worker("default"), "holdfast": Worker("holdfast")}
    gpu = call_all(list(workers.values()), machine)[0]
    print(f"{gpu}; medians in ms, with the range")
    print(" " * 38 + "".join(f"{name:>26}" for name in ("pause", "resume", "both")), flush=True)
    results = {}
    for gib in sorted(set(args.gib)):
        for mode in sorted(set(args.modes), key=MODES.index):
            title = f"{gib} GiB, {mode}"
            results[title] = {
                name: each.call(sample, mode, gib, args.rounds) for name, each in workers.items()
            }
            report(title, mode, results[title])
    stop(list(workers.values()))
    save(args.json, gpu, results)


if __name__ == "__main__":
    main()
