"""Loads libholdfast and declares its functions."""

import contextlib
import ctypes
import operator
import os
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from holdfast._errors import DriverError, Error, InUseError, OutOfMemoryError

CURRENT_DEVICE = -1
_SONAME = "libholdfast.so.0"
_FAILURES: dict[int, type[Exception]] = {
    1: OutOfMemoryError,
    2: ValueError,
    3: DriverError,
    4: InUseError,
}


class Options(ctypes.Structure):
    _fields_ = (
        ("memory", c_int),
        ("strategy", c_int),
        ("device", c_int),
        ("limit", c_size_t),
        ("initial_size", c_size_t),
        ("budget", c_void_p),
    )


def _load() -> ctypes.CDLL:
    # A second copy of the library would have defaults of its own.
    with contextlib.suppress(OSError):
        return ctypes.CDLL(_SONAME, mode=os.RTLD_NOLOAD)
    packaged = Path(__file__).with_name(_SONAME)
    try:
        return ctypes.CDLL(str(packaged) if packaged.exists() else _SONAME)
    except OSError as failure:
        raise ImportError(
            f"holdfast cannot load its library ({failure}). Install the package with pip, "
            f"or add the folder that holds {_SONAME} to LD_LIBRARY_PATH"
        ) from failure


_library = _load()


def _declare(name: str, result: Any, *parameters: Any) -> Any:
    function = _library[f"holdfast_{name}"]
    function.restype = result
    function.argtypes = parameters
    return function


def _raise_on_failure(status: int, *_: object) -> None:
    if status == 0:
        return
    failure = _FAILURES.get(status, Error)(_last_error().decode(errors="replace"))
    if isinstance(failure, DriverError):
        failure.code = _last_driver_error()
    try:
        raise failure
    finally:
        del failure  # A cycle through this frame would keep the callers' arrays alive.


def _checked(name: str, *parameters: Any) -> Any:
    function = _declare(name, c_int, *parameters)
    function.errcheck = _raise_on_failure
    return function


def _in_range(value: int, name: str, bits: int) -> int:
    # ctypes would wrap a number that does not fit.
    number = operator.index(value)
    if not 0 <= number < 1 << bits:
        raise ValueError(f"holdfast: `{name}` is out of range: {number}")
    return number


def unsigned(value: int, name: str) -> int:
    return _in_range(value, name, 64)


def ordinal(device: int | None) -> int:
    return CURRENT_DEVICE if device is None else _in_range(device, "device", 31)


def address_of(function: str) -> int:
    return ctypes.cast(_library[f"holdfast_{function}"], c_void_p).value or 0


# The collector runs a dead cycle's finalizers in no useful order. An object that it does not track
# ends only with its last reference, after all of them, and until then keeps what it refers to.
hide_from_collector = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_GC_UnTrack", ctypes.pythonapi)
)

_last_error = _declare("last_error", c_char_p)
_last_driver_error = _declare("last_driver_error", c_int)
budget_create = _checked("budget_create", c_size_t, POINTER(c_void_p))
budget_destroy = _declare("budget_destroy", None, c_void_p)
budget_reserved = _checked("budget_reserved", c_void_p, POINTER(c_size_t))
create = _checked("create_sized", POINTER(Options), c_size_t, POINTER(c_void_p))
destroy = _declare("destroy", None, c_void_p)
locate = _checked("locate", c_void_p, POINTER(c_int), POINTER(c_int))
default = _checked("default", c_int, POINTER(c_void_p))
default_pinned = _checked("default_pinned", POINTER(c_void_p))
set_default = _checked("set_default", c_void_p)
allocate = _checked("allocate", c_void_p, c_void_p, c_size_t, c_size_t, POINTER(c_void_p))
deallocate = _declare("deallocate", None, c_void_p, c_void_p, c_void_p, c_size_t)
free = _declare("free", None, c_void_p, c_void_p, c_void_p)
allocate_sync = _checked("allocate_sync", c_void_p, c_size_t, c_size_t, POINTER(c_void_p))
deallocate_sync = _declare("deallocate_sync", None, c_void_p, c_void_p, c_size_t)
free_sync = _declare("free_sync", None, c_void_p, c_void_p)
record_use = _checked("record_use", c_void_p, c_void_p, c_void_p, c_size_t)
stats = _checked("stats", c_void_p, POINTER(c_size_t))
reset_peaks = _checked("reset_peaks", c_void_p)
limit = _checked("limit", c_void_p, POINTER(c_size_t))
set_limit = _checked("set_limit", c_void_p, c_size_t)
trim = _checked("trim", c_void_p, c_size_t)
grant_access = _checked("grant_access", c_void_p, c_int)
pause = _checked("pause", c_void_p, c_int)
resume = _checked("resume", c_void_p, c_int)
paused = _checked("paused", c_void_p, POINTER(c_int))
wait_for_device = _checked("wait_for_device", c_void_p)
allocate_growable = _checked("allocate_growable", c_void_p, c_void_p, c_size_t, POINTER(c_void_p))
resize_growable = _checked(
    "resize_growable", c_void_p, c_void_p, c_void_p, c_size_t, POINTER(c_size_t)
)
free_growable = _declare("free_growable", None, c_void_p, c_void_p, c_void_p)
