"""Turns a PyTorch memory snapshot into a trace that holdfast-trace can plot and replay.

The snapshot comes from `torch.cuda.memory._dump_snapshot`, after `_record_memory_history`. It is
read as plain data, so a file from a stranger runs no code. PyTorch need not be installed.
"""

import argparse
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

__all__ = ["load", "trace_of"]


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(
            f"it names the class or function {f'{module}.{name}'!r}, and only plain data is loaded"
        )


def load(path: str | Path) -> Any:
    """Raises ValueError for all but a pickle of plain data."""
    with open(path, "rb") as file:
        try:
            return _PlainData(file).load()
        except Exception as failure:  # A damaged pickle can raise almost anything.
            raise ValueError(f"holdfast: cannot load {path} as a snapshot: {failure}") from failure


def _calls(snapshot: Any, device: int) -> Iterator[tuple[str, int, int]]:
    """A block counts as freed once every stream has finished with it, so one stream can replay."""
    ops = {"alloc": "alloc", "free_completed": "free"}
    history = [
        (ops[event["action"]], int(event["addr"]), int(event["size"]))
        for event in snapshot["device_traces"][device]
        if event["action"] in ops
    ]
    # Undoing the history from its end leaves the blocks that are older than it.
    older = {}
    for segment in snapshot["segments"]:
        address = segment["address"]
        for block in segment["blocks"] if segment["device"] == device else ():
            if block["state"] != "inactive":
                older[address] = int(block["requested_size"])
            address += block["size"]
    for op, address, size in reversed(history):
        if op == "free":
            older[address] = size
        else:
            older.pop(address, None)
    yield from (("alloc", address, size) for address, size in sorted(older.items()))
    yield from history


def _busiest_device(snapshot: Any) -> int:
    lengths = [len(history) for history in snapshot["device_traces"]]
    return lengths.index(max(lengths)) if lengths else 0


def trace_of(snapshot: Any, device: int | None = None) -> list[str]:
    """The lines of a three-column trace. None stands for the device with the longest history."""
    lines = ["op,id,bytes\n"]
    live: dict[int, str] = {}
    count = 0
    try:
        device = _busiest_device(snapshot) if device is None else device
        if (
            not 0 <= device < len(snapshot["device_traces"])
            or not snapshot["device_traces"][device]
        ):
            raise LookupError(
                f"it has no history for device {device}. Call "
                "torch.cuda.memory._record_memory_history() before the work"
            )
        for op, address, size in _calls(snapshot, device):
            if address in live:  # A history can be told to leave frees out.
                lines.append(f"free,{live.pop(address)}\n")
            if op == "alloc":
                live[address] = f"{count},{size}"
                count += 1
                lines.append(f"alloc,{live[address]}\n")
    except (LookupError, TypeError, ValueError, OverflowError) as failure:
        reason = f"it has no {failure}" if isinstance(failure, KeyError) else failure
        raise ValueError(f"holdfast: cannot convert the snapshot: {reason}") from failure
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m holdfast.snapshot", description=__doc__)
    parser.add_argument("snapshot", type=Path, help="a pickle from PyTorch")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the trace to write")
    parser.add_argument("--device", type=int, help="by default, the one with the longest history")
    arguments = parser.parse_args()
    try:
        if arguments.output.exists() and arguments.output.samefile(arguments.snapshot):
            parser.error("the output would replace the snapshot")
        arguments.output.write_text("".join(trace_of(load(arguments.snapshot), arguments.device)))
    except (OSError, ValueError) as failure:
        raise SystemExit(failure) from None


if __name__ == "__main__":
    main()
