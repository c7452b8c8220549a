#!/usr/bin/env python3
"""Turn the JSON output of holdfast-benchmarks into Markdown tables and an SVG chart."""

from __future__ import annotations

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from goals import goal_rows
from results import PEER_PREFIXES, Result, Results, collect, figures, read_json, show, show_time

ARENAS = ("device_arena", "pinned_arena", "managed_arena")
UNTIMED = ("trace_footprint/", "trace_limit/", "largest_buffer/")
GROUPS = ("pinned", "managed", "graph", "tail", "pause", "growth", "largest")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def goal_table(results: Results) -> str:
    return table(["Goal", "holdfast", "Best peer", "Ratio", "Bound", "Verdict"], goal_rows(results))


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
    if workload.startswith("largest_buffer/"):
        return f"{values['reached']:.3f} ({values['peak']:.3f})"
    text = show_time(result)
    if "over_baseline" in values:
        return f"{text} ({values['over_baseline']:.2f}x)"
    if "pause_ns" in values:
        return f"{text} ({show(values['pause_ns'])})"
    if "refusals" in values:
        refused = f", {values['refusals']:.0f} refused" if values["refusals"] else ""
        return f"{text} ({show(values['median_ns'])}, {show(values['slowest_ns'])}{refused})"
    if "h2d_gb_per_s" in values:
        return f"{text}, {show(values['h2d_gb_per_s'], 'h2d_gb_per_s')}"
    if workload.startswith("graph_"):
        return f"{text} ({values['spread']:.1%})"
    return text


def contender_tables(results: Results) -> Iterator[str]:
    """One table for each group of workloads that has contenders of its own."""
    groups = defaultdict(list)
    for workload in results:
        kind = workload.split("/")[0].split("_")[0]
        groups[kind if kind in GROUPS else "device"].append(workload)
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
            f"GPU: {gpu}. Figures are medians over the repetitions. After a time, ~ gives its "
            "spread: the slowest repetition less the fastest, over the median. "
            "Footprint and limit rows give peak reserved over peak "
            "live bytes, tail rows the 99.9th percentile, and the largest buffer is a share of the "
            "limit. In brackets: the same by `cuMemGetInfo` (footprint), the ratio to no "
            "allocator (launch, queries) or to a direct call (erased call), the median and the "
            "slowest call (tail), the pause alone (pause), the peak over the size (largest "
            "buffer), the interquartile range (graphs)."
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
        label = f"{ratio:.{1 if ratio >= 1 else 2}f}x"
        axes.text(max(ratio, 1) * 1.04, row, label, va="center", fontsize=9)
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
