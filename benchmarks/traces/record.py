"""Records a PyTorch program's allocations as NAME.csv.xz, from PyTorch's own allocator history."""

import argparse
import lzma
from pathlib import Path

import torch
from programs import PROGRAMS

from holdfast.snapshot import trace_of

MAX_FILE_BYTES = 150_000


def save(rows: list[str], file: Path) -> int:
    """Leaves rows off the end until the file is small enough. Returns how many it kept."""
    while len(packed := lzma.compress("".join(rows).encode())) > MAX_FILE_BYTES:
        rows = rows[: len(rows) * 9 // 10]
    file.write_bytes(packed)
    return len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=PROGRAMS)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, help="a folder")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.cuda.memory._record_memory_history(context=None, stacks="python", max_entries=2_000_000)
    PROGRAMS[arguments.name]("cuda")
    rows = trace_of(torch.cuda.memory._snapshot())
    kept = save(rows, arguments.out / f"{arguments.name}.csv.xz")
    peak = torch.cuda.max_memory_allocated() >> 20
    print(f"{arguments.name}: kept {kept} of {len(rows)} rows; {peak} MiB live at the peak")


if __name__ == "__main__":
    main()
