"""Times small CuPy calls on CuPy's own pool and on holdfast.

The allocators take turns in one process, so that they meet the machine in the same state. The
figures are host time for a call: the median of the rounds, and their first and third quartiles.
"""

import statistics
import timeit
from collections.abc import Callable
from typing import Any

import cupy

import holdfast.cupy

ROUNDS = 101
CALLS = 500  # Few enough that the launch queue never fills.


def microseconds(statement: str, allocator: Callable[[int], Any]) -> float:
    with cupy.cuda.using_allocator(allocator):
        timer = timeit.Timer(statement, globals={"cupy": cupy, "x": cupy.ones(256, cupy.float32)})
        timer.timeit(10)
        cupy.cuda.Device().synchronize()
        return timer.timeit(CALLS) / CALLS * 1e6


def compare(statement: str, allocators: dict[str, Callable[[int], Any]]) -> None:
    times: dict[str, list[float]] = {name: [] for name in allocators}
    for turn in range(ROUNDS):
        for name in sorted(allocators, reverse=turn % 2 == 1):
            times[name].append(microseconds(statement, allocators[name]))
    cells = []
    for samples in times.values():
        low, median, high = statistics.quantiles(samples)
        cells.append(f"{median:.2f} ({low:.2f} to {high:.2f})")
    print(f"| `{statement}` | {' | '.join(cells)} |")


def main() -> None:
    allocators = {"CuPy's pool": cupy.cuda.MemoryPool().malloc, "holdfast": holdfast.cupy.allocator}
    gpu = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"].decode()
    print(f"{gpu}, CuPy {cupy.__version__}; microseconds a call\n")
    print(f"| Call | {' | '.join(allocators)} |\n|---|---|---|")
    for statement in ("cupy.empty(256)", "cupy.empty(1 << 20)", "x + x"):
        compare(statement, allocators)


if __name__ == "__main__":
    main()
