"""Compares the rows that holdfast-footprint printed with the goals, and prints Markdown."""

import argparse
import csv
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
GIB = 1 << 30
PEERS = ("torch_expandable", "driver_pool")
SEGMENT_ARENAS = ("classic_arena", "pinned_arena")


@dataclass(frozen=True)
class Run:
    """`peak` and `trimmed` are the larger of the contender's own count and the device's."""

    workload: str
    seed: int
    contender: str
    live: int
    peak: int
    trimmed: int
    seconds: float
    error: str


@dataclass(frozen=True)
class Check:
    goal: str
    run: Run
    value: float
    bound: float
    unit: str = "MiB"

    def share(self) -> float:
        return self.value / self.bound

    def row(self) -> str:
        scale = MIB if self.unit == "MiB" else 1e-3
        return (
            f"| {self.goal} | {self.run.workload} | {self.run.contender} | {self.run.seed} "
            f"| {self.value / scale:,.0f} {self.unit} | {self.bound / scale:,.0f} {self.unit} "
            f"| {self.share():.2f}{' **missed**' if self.share() > 1 else ''} |"
        )


def read_runs(files: Iterable[Path]) -> list[Run]:
    """A later file's row replaces an earlier one of the same workload, seed and contender."""
    runs = {}
    for file in files:
        for row in csv.DictReader(file.read_text().splitlines()):
            key = row["workload"], int(row["seed"]), row["contender"]
            runs[key] = Run(
                *key,
                live=int(row["peak_live"]),
                peak=max(int(row["peak_reserved"]), int(row["peak_taken"])),
                trimmed=max(int(row["trimmed_reserved"]), int(row["trimmed_taken"])),
                seconds=float(row["seconds"]),
                error=row["error"] and f"after {row['passes']} passes: {row['error']}",
            )
    return list(runs.values())


def checks(run: Run, peers: list[Run]) -> Iterator[Check]:
    if run.workload == "pipeline/staging":
        yield Check("host far ahead", run, run.peak, GIB)
    elif run.workload.startswith("pipeline/"):
        yield Check("host far ahead", run, run.peak, 4 * GIB)
        if peers:
            fastest = min(peer.seconds for peer in peers)
            yield Check("throughput", run, run.seconds, 1.05 * fastest, "ms")
    elif run.contender in SEGMENT_ARENAS:
        yield Check("four times live", run, run.peak, 4 * run.live)
    if peers and run.contender not in SEGMENT_ARENAS:
        yield Check("peak", run, run.peak, 1.02 * min(p.peak for p in peers) + 32 * MIB)
        yield Check("trimmed", run, run.trimmed, 1.02 * min(p.trimmed for p in peers) + 32 * MIB)


def waste_lines(runs: list[Run]) -> Iterator[str]:
    waste: dict[str, dict[str, float]] = defaultdict(dict)
    for run in runs:
        if run.workload.startswith("trace/"):
            waste[run.contender][run.workload] = run.peak / run.live - 1
    expandable = waste["torch_expandable"]
    for name, own in waste.items():
        if name not in PEERS and (traces := own.keys() & expandable.keys()):
            mean = statistics.mean(own[trace] for trace in traces)
            bound = statistics.mean(expandable[trace] for trace in traces) / 2
            yield (
                f"- {name}: mean waste of {mean:.1%} over {len(traces)} traces; "
                f"the goal is {bound:.1%}{', **missed**' if mean > bound else ''}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="CSV from holdfast-footprint")
    parser.add_argument("--all", action="store_true", help="also list the goals that are met")
    arguments = parser.parse_args()

    runs = read_runs(arguments.files)
    finished = [run for run in runs if not run.error]
    peers = defaultdict(list)
    for run in finished:
        if run.contender in PEERS:
            peers[run.workload, run.seed].append(run)
    own = [run for run in finished if run.contender not in PEERS]
    found = [check for run in own for check in checks(run, peers[run.workload, run.seed])]
    found.sort(key=Check.share)
    worst_seeds = {(check.goal, check.run.workload, check.run.contender): check for check in found}

    print("| Goal | Workload | Contender | Worst seed | Measured | Bound | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for check in sorted(worst_seeds.values(), key=Check.share, reverse=True):
        if arguments.all or check.share() > 1:
            print(check.row())
    print(f"\n- {sum(check.share() <= 1 for check in found)} of {len(found)} checks are met")
    if alone := sum(not peers[run.workload, run.seed] for run in own):
        print(f"- {alone} runs have no peer to compare with")
    for line in waste_lines(finished):
        print(line)
    for run in runs:
        if run.error:
            print(f"- {run.contender} **failed** {run.workload}, seed {run.seed}, {run.error:.90}")
        elif run.workload.startswith("limited/"):
            print(f"- {run.contender} completed {run.workload} in {run.seconds:.1f} s")


if __name__ == "__main__":
    main()
