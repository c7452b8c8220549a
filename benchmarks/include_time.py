#!/usr/bin/env python3
"""Compare the time to compile a small program, and to include the headers, with that on RMM."""

from __future__ import annotations

import argparse
import os
import resource
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

PROGRAM = """
int main() {
  holdfast::device_arena gpu;
  holdfast::stream stream;
  holdfast::buffer<float> values(stream, gpu, 1024);
  values.resize(2048);
  stream.synchronize();
  return values.data() == nullptr;
}
"""

PROGRAM_ON_RMM = """
#include <rmm/cuda_stream.hpp>
#include <rmm/device_uvector.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

int main() {
  rmm::mr::pool_memory_resource gpu(rmm::mr::cuda_memory_resource{}, 0);
  rmm::cuda_stream stream;
  rmm::device_uvector<float> values(1024, stream, gpu);
  values.resize(2048, stream);
  stream.synchronize();
  return values.data() == nullptr;
}
"""

COMPILED = "#define HOLDFAST_COMPILED\n"
OWN_HEADERS = "#include <holdfast/arena/arena.hpp>\n#include <holdfast/container/buffer.hpp>\n"
EVERY_HEADER = "#include <holdfast/holdfast.hpp>\n"


@dataclass(frozen=True)
class Case:
    name: str
    source: str
    bound: float | None = None
    """On its time over that of the first case in its group."""


def including(header: str, bound: float | None = None) -> Case:
    return Case(header, f"#include <{header}>\n", bound)


GROUPS = (
    (
        Case("a pool and a device_uvector on RMM", PROGRAM_ON_RMM),
        Case("an arena and a buffer, holdfast::compiled", COMPILED + OWN_HEADERS + PROGRAM, 0.5),
        Case("the same with holdfast.hpp", COMPILED + EVERY_HEADER + PROGRAM),
        Case("an arena and a buffer, header-only", OWN_HEADERS + PROGRAM),
    ),
    (
        including("rmm/mr/pool_memory_resource.hpp"),
        including("holdfast/holdfast.hpp"),
        including("holdfast/container/buffer.hpp", 0.5),
    ),
)


def cpu_seconds(command: list[str], source: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, input=source, text=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(command: list[str], cases: tuple[Case, ...], rounds: int) -> None:
    samples = [[cpu_seconds(command, case.source) for case in cases] for _ in range(rounds)]
    on_rmm = statistics.median(each[0] for each in samples)
    for case, times in zip(cases, zip(*samples, strict=True), strict=True):
        seconds = statistics.median(times)
        line = f"{case.name}: {seconds:.2f} s ({min(times):.2f} to {max(times):.2f})"
        line += f", {seconds / on_rmm:.2f}x"
        if case.bound is not None:
            line += f"; {case.bound}x is {'met' if seconds <= case.bound * on_rmm else 'MISSED'}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder that holds librmm and rapids_logger")
    parser.add_argument("--cuda", type=Path, default=Path("/usr/local/cuda"), help="the toolkit")
    parser.add_argument("--compiler", default=os.environ.get("CXX", "c++"))
    parser.add_argument("--rounds", type=int, default=5, help="the median counts")
    arguments = parser.parse_args()

    folders = (
        Path(__file__).resolve().parent.parent / "include",
        arguments.peers / "librmm/include",
        arguments.peers / "librmm/include/rapids",
        arguments.peers / "rapids_logger/include",
        arguments.cuda / "include",
    )
    command = [arguments.compiler, "-std=c++20", "-O2", *(f"-I{folder}" for folder in folders)]
    command += ["-x", "c++", "-c", "-", "-o", os.devnull]
    try:
        for cases in GROUPS:
            compare(command, cases, arguments.rounds)
    except (OSError, subprocess.CalledProcessError) as problem:
        sys.exit(f"include_time.py: {problem}")


if __name__ == "__main__":
    main()
