"""The performance goals, and the verdict on each."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from results import PEER_PREFIXES, Results, family, figures, show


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
        more_is_better = self.key in ("h2d_gb_per_s", "reached")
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
        ("churn_first/1000", "device_arena", 4),
        ("churn_first/100000", "device_arena", 2),
        ("churn/4MiB_16threads", "device_arena", 10),
        ("pair/256MiB", "device_arena", 1),
        ("pair/1GiB", "device_arena", 1),
        ("churn/above_128MiB", "device_arena", 1),
        *((workload, "device_arena", 2) for workload in family(results, "tail")),
        *((workload, "device_arena", 2) for workload in family(results, "trace_warm")),
        ("pinned_pair/4KiB", "pinned_arena", 2),
        ("pinned_pair/1MiB", "pinned_arena", 2),
        ("managed_pair/4KiB", "managed_arena", 2),
        ("pinned_first/1GiB", "pinned_arena", 3),
    ]
    for workload, ours, bound in speed_ups:
        yield from against(results, workload, ours, bound, speed_up=True)

    label = "pair/4KiB on a holdfast::stream"
    yield from against(results, "pair/4KiB", "arena_own_stream", 4, speed_up=True, label=label)
    safe_for_cpu = ("driver_pinned_pool_synced", "rmm_pinned_pool_synced")
    for workload in ("pinned_pair/16MiB", "pinned_pair/256MiB"):
        yield from against(results, workload, "pinned_arena", 1, rivals=safe_for_cpu, speed_up=True)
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


def backend_goals(results: Results) -> Iterator[Goal]:
    """The PyTorch backend beside the better of PyTorch's two variants, called in the same way."""
    for size in ("4KiB", "64MiB"):
        for workload, bound in ((f"pair/{size}", 4), (f"pair/{size}_16threads", 30)):
            times = figures(results, workload)
            for suffix, calls in (("", "raw calls"), ("_dataptr", "DataPtr")):
                if (ours := f"backend{suffix}") in results.get(workload, {}):
                    names = (f"torch{suffix}", f"torch_expandable{suffix}")
                    rivals = {name: times[name] for name in names if name in times}
                    label = f"{workload}, PyTorch backend, {calls}"
                    yield Goal(label, times.get(ours), rivals, bound, speed_up=True)


def overhead_goals(results: Results) -> Iterator[Goal]:
    """Goals that compare the arena with itself, or with no allocator."""
    if million := results.get("churn/1000000", {}).get("device_arena"):
        fewer = figures(results, "churn/100000").get("device_arena")
        rivals = {"itself at 100,000": fewer} if fewer else {}
        yield Goal("churn/1000000", million.values.get("ns"), rivals, 2)
    for name, bound in (("launch", 1.1), ("queries", 1.05)):
        for workload in family(results, name):
            if arena := results[workload].get("device_arena"):
                ratio = arena.values.get("over_baseline")
                yield Goal(workload, ratio, {"no allocator": 1}, bound, "over_baseline")


def steadiness_goals(results: Results) -> Iterator[Goal]:
    """An aged arena, and the other ways to call one, beside a fresh one that is given sizes."""
    variants = {
        "arena_aged": "device_arena",
        "arena_by_address": "device_arena",
        "arena_aligned_512": "device_arena",
        "pinned_arena_aged": "pinned_arena",
        "managed_arena_aged": "managed_arena",
    }
    for ours, fresh in variants.items():
        for workload in results:
            if ours in results[workload]:
                times = figures(results, workload)
                rivals = {fresh: times[fresh]} if fresh in times else {}
                yield Goal(f"{workload}, {ours}", times.get(ours), rivals, 1.25)


def page_goals(results: Results) -> Iterator[Goal]:
    """Pausing and growing in place, beside the driver calls that they cannot do without."""
    for workload in family(results, "pause_retained"):
        yield from against(results, workload, "device_arena", 1.1, rivals="bare_copies")
    for workload in family(results, "pause_discarded"):
        yield from against(results, workload, "device_arena", 1.25, rivals="bare_16MiB_pages")
    for workload in family(results, "growth_step"):
        if workload == "growth_step/no_new_page":
            yield Goal(workload, figures(results, workload).get("growable"), {"allowed": 20}, 1)
        else:
            yield from against(results, workload, "growable", 1.25, rivals="bare_calls")
    for workload in family(results, "largest_buffer"):
        if ours := results[workload].get("growable"):
            yield Goal(workload, ours.values.get("reached"), {"limit": 1}, 0.99, "reached")
            spare = ours.values.get("spare_mib")
            yield Goal(f"{workload}, most spare", spare, {"one page": 2}, 1, "spare_mib")


def interface_goals(results: Results) -> Iterator[Goal]:
    for workload in family(results, "buffer"):
        for ours in ("device_arena", "arena_own_stream"):
            label = f"{workload}, {ours}"
            bound = 30 if workload.endswith("16threads") else 4
            yield from against(results, workload, ours, bound, speed_up=True, label=label)
    for workload in family(results, "erased_call"):
        values = results[workload]["any_resource"].values
        added = values["ns"] - values["baseline_ns"] if values else None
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
        for owner in ("holdfast_graph", "owned_capture"):
            yield from against(results, workload, owner, bound, rivals="preallocated")

    for replay in family(results, "graph_replay"):
        if replay_ns := figures(results, replay).get("preallocated"):
            yield from bounded(replay, 1 + max(0.02, 300 / replay_ns))
    yield from bounded("graph_build/128", 1.15)


def limit_rows(results: Results) -> Iterator[list[str]]:
    for workload in family(results, "trace_limit"):
        if arena := results[workload].get("device_arena"):
            peers = [name for name in figures(results, workload) if name.startswith(PEER_PREFIXES)]
            ours, verdict = ("failed", "MISSED") if arena.error else ("completes", "met")
            yield [workload, ours, ", ".join(peers) or "none completes", "", "completes", verdict]


def goal_rows(results: Results) -> list[list[str]]:
    kinds = (
        speed_goals,
        backend_goals,
        overhead_goals,
        steadiness_goals,
        page_goals,
        interface_goals,
        graph_goals,
        footprint_goals,
    )
    return [goal.row() for kind in kinds for goal in kind(results)] + list(limit_rows(results))
