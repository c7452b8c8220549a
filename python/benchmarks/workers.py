"""A process for each allocator, since a process can have only one."""

import json
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch

import holdfast.torch

ALLOCATORS = ("default", "expandable", "holdfast")


def _serve(allocator: str, parent: Connection) -> None:
    if allocator == "holdfast":
        holdfast.torch.install()
    while (call := parent.recv()) is not None:
        function, arguments = call
        parent.send(function(*arguments))


class Worker:
    """Calls functions in a process of its own, on one of the allocators."""

    def __init__(self, allocator: str) -> None:
        self.allocator = allocator
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        # The new process reads this when it imports PyTorch.
        os.environ.pop("PYTORCH_CUDA_ALLOC_CONF", None)
        os.environ["PYTORCH_ALLOC_CONF"] = f"expandable_segments:{allocator == 'expandable'}"
        self._process = context.Process(target=_serve, args=(allocator, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._pipe.send((function, arguments))

    def result(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise SystemExit(f"the {self.allocator} worker failed; its error is above") from None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self.begin(function, *arguments)
        return self.result()


def call_all(workers: Sequence[Worker], function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Makes a call in all workers at once, so it is not for timing."""
    for worker in workers:
        worker.begin(function, *arguments)
    return [worker.result() for worker in workers]


def stop(workers: Sequence[Worker]) -> None:
    for worker in workers:
        worker._pipe.send(None)
    for worker in workers:
        worker._process.join()


def machine() -> str:
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"


def save(path: str | None, gpu: str, results: object) -> None:
    """Writes the results as JSON, if there is a path."""
    if path:
        with open(path, "w") as file:
            json.dump({"gpu": gpu, "results": results}, file, indent=1)


def spread(samples: Sequence[float], digits: int) -> str:
    """The median, then the least and the greatest sample."""
    median, low, high = statistics.median(samples), min(samples), max(samples)
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"
