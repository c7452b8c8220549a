"""Tests skip, and say why, where the machine lacks what their marker names."""

import ctypes
import functools
import importlib.util
import os

import pytest


@functools.cache
def driver():
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    if hasattr(library, "holdfastSimControls"):
        return "simulated"
    return "gpu" if library.cuInit(0) == 0 else None


def lack(need):
    if need == "driver":
        return None if driver() else "needs a GPU, or the simulated driver on LD_LIBRARY_PATH"
    if driver() != "gpu":
        return f"needs {need} and a GPU"
    return None if importlib.util.find_spec(need) else f"needs {need}"


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*what): 'driver', or packages that need a GPU")
    config.addinivalue_line("markers", "whole_gpu: fills the GPU, so run it with no other test")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        for reason in filter(None, map(lack, marker.args)):
            required = os.environ.get("HOLDFAST_REQUIRE_GPU", "").upper() in ("1", "ON")
            (pytest.fail if required else pytest.skip)(reason)
