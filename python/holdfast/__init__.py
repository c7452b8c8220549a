"""Fast CUDA memory for PyTorch and CuPy that never breaks a graph capture."""

import importlib
from types import ModuleType

from holdfast._errors import DriverError, Error, InUseError, OutOfMemoryError
from holdfast._growable import GrowableBuffer
from holdfast._resource import Budget, Resource, Statistics, default, default_pinned, set_default

__all__ = [
    "Budget",
    "DriverError",
    "Error",
    "GrowableBuffer",
    "InUseError",
    "OutOfMemoryError",
    "Resource",
    "Statistics",
    "default",
    "default_pinned",
    "set_default",
]


def __getattr__(name: str) -> ModuleType:
    # Each of these imports its framework, so they load at first use.
    if name in ("cuda_core", "cupy", "numba", "rmm", "snapshot", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
