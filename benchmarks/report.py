#!/usr/bin/env python3
"""Turn the JSON output of holdfast-benchmarks into Markdown tables and an SVG chart."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ARENAS = ("device_arena", "pinned_arena", "managed_arena")
PEER_PREFIXES = ("driver_", "rmm_", "torch")
NS_PER_UNIT = {"ns": 1.0, "us": 1e3, "ms": 1e6, "s": 1e9}
COUNTERS = ("spread", "reserved", "taken", "launch_alone_ns", "h2d_gb_per_s", "added_ns")
UNTIMED = ("trace_footprint/", "trace_limit/")


@dataclass(frozen=True)
class Result:
    """One contender on one workload: its time as "ns" and its counters, or why it failed."""

    values: dict[str, float] = field(default_factory=dict)
    error: str | None = None


Results = dict[str, dict[str, Result]]
"""By workload, then by contender, in the order of the run."""


def read_json(path: Path) -> Any:
    text = path.read_text()
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return json.loads(text + "]}")  # A run that was cut short leaves its list open.


def combine(runs: Sequence[dict[str, Any]]) -> Result:
    """Take the median over a benchmark's repetitions. One failure fails them all."""
    for run in runs:
        if run.get("error_occurred"):
            return Result(error=run["error_message"])
    values = {key: statistics.median(r[key] for r in runs) for key in COUNTERS if key in runs[0]}
    values["ns"] = statistics.median(r["real_time"] * NS_PER_UNIT[r["time_unit"]] for r in runs)
    return Result(values)


def collect(runs: Iterable[dict[str, Any]]) -> Results:
    repetitions = defaultdict(list)
    for run in runs:
        if run["run_type"] == "iteration":
            workload, parameter, contender = run["name"].split("/")[:3]
            repetitions[f"{workload}/{parameter}", contender].append(run)
    results: Results = defaultdict(dict)
    for (workload, contender), repeated in repetitions.items():
        results[workload][contender] = combine(repeated)
    return dict(results)


def figures(results: Results, workload: str, key: str = "ns") -> dict[str, float]:
    """Each contender's value for `key`, leaving out those that failed."""
    return {n: r.values[key] for n, r in results.get(workload, {}).items() if key in r.values}


def family(results: Results, name: str) -> list[str]:
    return [workload for workload in results if workload.startswith(f"{name}/")]


def show(value: float, key: str = "ns") -> str:
    if key == "h2d_gb_per_s":
        return f"{value:.1f} GB/s"
    if key in ("reserved", "taken"):
        return f"{value:.3f}"
    unit, scale = ("ms", 1e6) if value >= 1e6 else ("µs", 1e3) if value >= 1e3 else ("ns", 1.0)
    scaled = value / scale
    return f"{scaled:.3g} {unit}" if scaled < 100 else f"{scaled:.0f} {unit}"


@dataclass(frozen=True)
class Goal:
    """A bound on holdfast's figure over that of the best of some rivals."""

    label: str
    ours: float | None
    rivals: dict[str, float]
    bound: float
    key: str = "ns"
    speed_up: bool = False
    """The ratio is the rival's figure over holdfast's, and `bound` is its minimum."""

    def row(self) -> list[str]:
        more_is_better = self.key == "h2d_gb_per_s"
        at_least = self.speed_up or more_is_better
        goal = f"{'≥' if at_least else '≤'} {self.bound:.3g}x"
        if self.ours is None:
            return [self.label, "failed", "", "", goal, "MISSED"]
        ours = show(self.ours, self.key)
        if not self.rivals:
            return [self.label, ours, "not measured", "", goal, "unknown"]
        name = (max if more_is_better else min)(self.rivals, key=self.rivals.__getitem__)
        best = self.rivals[name]
        ratio = best / self.ours if self.speed_up else self.ours / best
        met = ratio >= self.bound if at_least else ratio <= self.bound
        rival = f"{show(best, self.key)} {name}"
        return [
            self.label,
            ours,
            rival,
            f"{ratio:.{3 if ratio < 2 else 2}f}x",
            goal,
            "met" if met else "MISSED",
        ]


def against(
    results: Results,
    workload: str,
    ours: str,
    bound: float,
    *,
    rivals: str | tuple[str, ...] = PEER_PREFIXES,
    key: str = "ns",
    speed_up: bool = False,
    label: str | None = None,
) -> Iterator[Goal]:
    """Yield the goal, if the run included holdfast's side of it."""
    if ours in results.get(workload, {}):
        values = figures(results, workload, key)
        others = {name: value for name, value in values.items() if name.startswith(rivals)}
        yield Goal(label or workload, values.get(ours), others, bound, key, speed_up)


def speed_goals(results: Results) -> Iterator[Goal]:
    speed_ups = [
        ("pair/4KiB", "device_arena", 2),
        ("pair/4KiB_16threads", "device_arena", 30),
        ("pair/64MiB", "device_arena", 2),
        ("pair/4KiB_8streams", "device_arena", 2),
        ("handoff/4KiB", "device_arena", 2),
        ("churn/1000", "device_arena", 4),
        ("churn/100000", "device_arena", 2),
        *((workload, "device_arena", 2) for workload in family(results, "trace_warm")),
        ("pinned_pair/4KiB", "pinned_arena", 2),
        ("managed_pair/4KiB", "managed_arena", 2),
        ("pinned_first/1GiB", "pinned_arena", 3),
    ]
    for workload, ours, bound in speed_ups:
        yield from against(results, workload, ours, bound, speed_up=True)

    yield from against(
        results,
        "pinned_first/1GiB",
        "pinned_arena",
        0.95,
        key="h2d_gb_per_s",
        label="pinned H2D copy",
    )
    yield from against(
        results, "pair/4KiB", "device_pool", 1.15, rivals="driver_pool", label="device_pool pair"
    )
    for workload in family(results, "trace_cold"):
        yield from against(results, workload, "device_arena", 1, rivals="torch_expandable")


def overhead_goals(results: Results) -> Iterator[Goal]:
    """Goals that compare the arena with itself, or with no allocator."""
    if million := results.get("churn/1000000", {}).get("device_arena"):
        fewer = figures(results, "churn/100000").get("device_arena")
        rivals = {"itself at 100,000": fewer} if fewer else {}
        yield Goal("churn/1000000", million.values.get("ns"), rivals, 2)
    for workload in family(results, "launch"):
        if arena := results[workload].get("device_arena"):
            alone = arena.values.get("launch_alone_ns")
            rivals = {"launch alone": alone} if alone else {}
            yield Goal(workload, arena.values.get("ns"), rivals, 1.1)


def interface_goals(results: Results) -> Iterator[Goal]:
    for workload in family(results, "buffer"):
        yield from against(results, workload, "device_arena", 2, speed_up=True)
    for workload in family(results, "erased_call"):
        added = figures(results, workload, "added_ns").get("any_resource")
        yield Goal(f"{workload}, added time", added, {"allowed": 10}, 1)
    for workload in family(results, "pair"):
        times = figures(results, workload)
        if {"c_abi", "device_arena"} <= times.keys():
            added = (times["c_abi"] - times["device_arena"]) / 2
            yield Goal(f"{workload}, time that the C ABI adds to a call", added, {"allowed": 10}, 1)
    for workload in (*family(results, "thrust_sort"), *family(results, "thrust_scan")):
        # The kernels are the same, so "no slower" can only mean within the noise.
        tolerance = max(0.02, figures(results, workload, "spread").get("rmm_pool", 0))
        yield from against(results, workload, "device_arena", 1 + tolerance)


def footprint_goals(results: Results) -> Iterator[Goal]:
    traces = family(results, "trace_footprint")
    if not any("device_arena" in results[trace] for trace in traces):
        return
    for key, source in (("reserved", "own count"), ("taken", "cuMemGetInfo")):
        by_trace = [figures(results, trace, key) for trace in traces]
        means = {
            name: statistics.mean(values[name] for values in by_trace)
            for name in by_trace[0]
            if all(name in values for values in by_trace)
        }
        peers = {name: mean for name, mean in means.items() if name.startswith(PEER_PREFIXES)}
        yield Goal(f"mean reserved / live, {source}", means.get("device_arena"), peers, 1, key)


def graph_goals(results: Results) -> Iterator[Goal]:
    def bounded(workload: str, bound: float) -> Iterator[Goal]:
        return against(results, workload, "holdfast_graph", bound, rivals="preallocated")

    for replay in family(results, "graph_replay"):
        tolerance = max(0.02, figures(results, replay, "spread").get("preallocated", 0))
        yield from bounded(replay, 1 + tolerance)

        # The host runs ahead by a replay less the launch call, so that lead gets the same
        # tolerance: the call may be longer by that share of a replay.
        call = replay.replace("graph_replay", "graph_launch_call")
        replay_ns = figures(results, replay).get("preallocated")
        call_ns = figures(results, call).get("preallocated")
        if replay_ns and call_ns:
            yield from bounded(call, 1 + tolerance * replay_ns / call_ns)
    yield from bounded("graph_build/128", 1.15)


def limit_rows(results: Results) -> Iterator[list[str]]:
    for workload in family(results, "trace_limit"):
        if arena := results[workload].get("device_arena"):
            peers = [name for name in figures(results, workload) if name.startswith(PEER_PREFIXES)]
            ours, verdict = ("failed", "MISSED") if arena.error else ("completes", "met")
            yield [workload, ours, ", ".join(peers) or "none completes", "", "completes", verdict]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def goal_table(results: Results) -> str:
    kinds = (speed_goals, overhead_goals, interface_goals, graph_goals, footprint_goals)
    rows = [goal.row() for kind in kinds for goal in kind(results)] + list(limit_rows(results))
    return table(["Goal", "holdfast", "Best peer", "Ratio", "Bound", "Verdict"], rows)


def cell(workload: str, result: Result | None) -> str:
    if result is None:
        return ""
    if result.error is not None:
        return "failed"
    values = result.values
    if workload.startswith("trace_footprint/"):
        return f"{values['reserved']:.3f} ({values['taken']:.3f})"
    if workload.startswith("trace_limit/"):
        return f"{values['reserved']:.3f}" if "reserved" in values else "completes"
    text = show(values["ns"])
    if "launch_alone_ns" in values:
        return f"{text} ({values['ns'] / values['launch_alone_ns']:.2f}x)"
    if "h2d_gb_per_s" in values:
        return f"{text}, {show(values['h2d_gb_per_s'], 'h2d_gb_per_s')}"
    if workload.startswith("graph_"):
        return f"{text} ({values['spread']:.1%})"
    return text


def contender_tables(results: Results) -> Iterator[str]:
    """One table for each kind of memory and one for graphs, since their contenders differ."""
    groups = defaultdict(list)
    for workload in results:
        kind = workload.split("_")[0]
        groups[kind if kind in ("pinned", "managed", "graph") else "device"].append(workload)
    for workloads in groups.values():
        names = list(dict.fromkeys(name for w in workloads for name in results[w]))
        rows = ([w, *(cell(w, results[w].get(name)) for name in names)] for w in workloads)
        yield table(["Workload", *names], rows)


def failures(results: Results) -> list[str]:
    """One line for each contender's first failure in a family of workloads."""
    first: dict[tuple[str, str], str] = {}
    for workload, contenders in results.items():
        for name, result in contenders.items():
            if result.error is not None:
                line = f"- {workload}/{name}: {result.error[:100]}"
                first.setdefault((workload.split("/")[0], name), line)
    return list(first.values())


def markdown(results: Results, gpu: str) -> str:
    parts = [
        "## All contenders",
        (
            f"GPU: {gpu}. Times are medians. Footprint and limit rows give peak reserved over peak "
            "live bytes. In brackets: the same by `cuMemGetInfo` (footprint), the ratio to a "
            "launch alone (launch), the interquartile range (graphs)."
        ),
        *contender_tables(results),
    ]
    if failed := failures(results):
        parts += ["## Failures", "\n".join(failed)]
    return "\n\n".join([*parts, "## Goals", goal_table(results)])


def draw_chart(results: Results, gpu: str, path: Path) -> None:
    """Draw a bar for each workload: how much faster holdfast's arena is than the fastest peer."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    bars = []
    for workload in results:
        times = figures(results, workload)
        ours = next((times[name] for name in ARENAS if name in times), None)
        peers = {name: ns for name, ns in times.items() if name.startswith(PEER_PREFIXES)}
        if ours and peers and not workload.startswith(UNTIMED):
            fastest = min(peers, key=peers.__getitem__)
            note = f"{show(ours)} against {show(peers[fastest])} ({fastest})"
            bars.append((workload, peers[fastest] / ours, note))
    if not bars:
        print("report.py: no chart, since no workload has an arena and a peer", file=sys.stderr)
        return

    workloads, ratios, notes = zip(*bars, strict=True)
    figure = Figure(figsize=(10, 1.2 + 0.28 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#1f6fb2" if ratio >= 1 else "#c8553d" for ratio in ratios]
    axes.barh(workloads, [ratio - 1 for ratio in ratios], left=1, color=colours, height=0.7)
    for row, ratio in enumerate(ratios):
        axes.text(max(ratio, 1) * 1.04, row, f"{ratio:.1f}x", va="center", fontsize=9)
    axes.secondary_yaxis("right").set_yticks(range(len(bars)), notes, fontsize=8)
    axes.set_xscale("log")
    axes.set_xlim(min(1, *ratios) / 1.2, max(2, *ratios) ** 1.15 * 1.1)
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("The fastest peer's time over holdfast's")
    figure.suptitle(f"holdfast's arenas on {gpu}")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "holdfast"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the file that --benchmark_out wrote")
    parser.add_argument("--chart", type=Path, help="where to write the chart (needs matplotlib)")
    arguments = parser.parse_args()
    try:
        output = read_json(arguments.results)
    except (OSError, json.JSONDecodeError) as problem:
        sys.exit(f"report.py: cannot read {arguments.results}: {problem}")

    results = collect(output["benchmarks"])
    gpu = output["context"].get("gpu", "unknown")
    print(markdown(results, gpu), flush=True)
    if arguments.chart:
        try:
            draw_chart(results, gpu, arguments.chart)
        except ModuleNotFoundError as problem:
            print(f"report.py: no chart: {problem}", file=sys.stderr)


if __name__ == "__main__":
    main()
