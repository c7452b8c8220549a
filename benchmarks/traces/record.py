"""Records a PyTorch program's allocations as NAME.csv.xz, from PyTorch's own allocator history."""

import argparse
import lzma
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from programs import PROGRAMS

MAX_FILE_BYTES = 150_000


def rows_of(history: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """A block counts as freed once every stream has finished with it, so one stream can replay."""
    live: dict[int, str] = {}
    count = 0
    for event in history:
        if event["action"] == "alloc":
            live[event["addr"]] = f"{count},{event['size']}"
            count += 1
            yield f"alloc,{live[event['addr']]}\n"
        elif event["action"] == "free_completed" and event["addr"] in live:
            yield f"free,{live.pop(event['addr'])}\n"


def save(rows: list[str], file: Path) -> int:
    """Leaves rows off the end until the file is small enough. Returns how many it kept."""
    while len(packed := lzma.compress("".join(["op,id,bytes\n", *rows]).encode())) > MAX_FILE_BYTES:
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
    rows = list(rows_of(torch.cuda.memory._snapshot()["device_traces"][0]))
    kept = save(rows, arguments.out / f"{arguments.name}.csv.xz")
    peak = torch.cuda.max_memory_allocated() >> 20
    print(f"{arguments.name}: kept {kept} of {len(rows)} rows; {peak} MiB live at the peak")


if __name__ == "__main__":
    main()
