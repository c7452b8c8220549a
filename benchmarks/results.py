"""Read the JSON output of holdfast-benchmarks."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PEER_PREFIXES = ("driver_", "rmm_", "torch")
NS_PER_UNIT = {"ns": 1.0, "us": 1e3, "ms": 1e6, "s": 1e9}
RATIOS = ("reserved", "taken", "reached", "peak", "over_baseline")
COUNTERS = (
    *RATIOS,
    "spread",
    "baseline_ns",
    "h2d_gb_per_s",
    "pause_ns",
    "median_ns",
    "slowest_ns",
    "refusals",
    "spare_mib",
)


@dataclass(frozen=True)
class Result:
    """One contender on one workload: its time as "ns" and its counters, or why it failed.

    With several repetitions, "range" is the slowest less the fastest, as a share of the median.
    """

    values: dict[str, float] = field(default_factory=dict)
    error: str | None = None


Results = dict[str, dict[str, Result]]
"""By workload, then by contender, in the order of registration."""


def read_json(path: Path) -> Any:
    text = path.read_text()
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return json.loads(text + "]}")  # A run that was cut short leaves its list open.


def nanoseconds(run: dict[str, Any]) -> float:
    return float(run["real_time"]) * NS_PER_UNIT[run["time_unit"]]


def combine(runs: Sequence[dict[str, Any]]) -> Result:
    """Take each figure's median over the repetitions. One failure fails them all."""
    for run in runs:
        if run.get("error_occurred"):
            return Result(error=run["error_message"])
    times = [nanoseconds(run) for run in runs]
    values = {"ns": statistics.median(times)}
    if len(times) > 1:
        values["range"] = (max(times) - min(times)) / values["ns"]
    for key in COUNTERS:
        if key in runs[0]:
            values[key] = statistics.median(run[key] for run in runs)
    if "baseline_ns" in values:
        values["over_baseline"] = statistics.median(nanoseconds(r) / r["baseline_ns"] for r in runs)
    return Result(values)


def collect(runs: Iterable[dict[str, Any]]) -> Results:
    repetitions = defaultdict(list)
    for run in sorted(runs, key=lambda run: run["family_index"]):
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


def show_time(result: Result) -> str:
    spread = f" ~{result.values['range']:.0%}" if "range" in result.values else ""
    return show(result.values["ns"]) + spread


def show(value: float, key: str = "ns") -> str:
    if key == "h2d_gb_per_s":
        return f"{value:.1f} GB/s"
    if key in RATIOS:
        return f"{value:.3f}"
    if key == "spare_mib":
        return f"{value:.1f} MiB"
    unit, scale = ("ms", 1e6) if value >= 1e6 else ("µs", 1e3) if value >= 1e3 else ("ns", 1.0)
    scaled = value / scale
    return f"{scaled:.3g} {unit}" if scaled < 100 else f"{scaled:.0f} {unit}"
