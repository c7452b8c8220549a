import copy
import csv
import ctypes
import gc
import re
import shutil
import sys
from pathlib import Path

import pytest
from processes import MIB, fresh, python

import holdfast

needs_driver = pytest.mark.needs("driver")


def test_the_package_has_the_projects_version():
    root = Path(__file__).parents[2]
    (version,) = re.findall(r'^version = "(.*)"', (root / "pyproject.toml").read_text(), re.M)
    assert f"project(holdfast VERSION {version} " in (root / "CMakeLists.txt").read_text()


def test_importing_loads_no_framework_and_no_driver():
    maps = python(
        "-c",
        "import sys, holdfast; assert not {'torch', 'cupy'} & set(sys.modules)\n"
        "print(open('/proc/self/maps').read())",
    )
    assert "libholdfast" in maps
    assert "libcuda" not in maps


def test_a_library_that_native_code_has_loaded_is_shared(tmp_path):
    pattern = r"/\S*libholdfast\.so\.0"
    (original,) = set(re.findall(pattern, Path("/proc/self/maps").read_text()))
    earlier = shutil.copy(original, tmp_path)
    maps = python(
        "-c",
        f"import ctypes; ctypes.CDLL({earlier!r}); import holdfast\n"
        "print(open('/proc/self/maps').read())",
    )
    assert set(re.findall(pattern, maps)) == {earlier}


@pytest.mark.parametrize(
    "options",
    [
        {"memory": "disk"},
        {"strategy": "stack"},
        {"device": -1},
        {"device": 1 << 32},
        {"limit": 0},
        {"limit": -1},
        {"initial_size": 1 << 64},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        holdfast.Resource(**options)


def test_only_a_resource_can_be_a_default():
    with pytest.raises(TypeError, match="NoneType"):
        holdfast.set_default(None)


@needs_driver
@pytest.mark.parametrize("memory", ["device", "pinned", "managed"])
@pytest.mark.parametrize("strategy", ["arena", "pool"])
def test_blocks_are_counted_and_come_back(memory, strategy):
    resource = holdfast.Resource(memory=memory, strategy=strategy, limit=64 * MIB)
    ordered = resource.allocate(0, MIB, alignment=4096)
    at_once = resource.allocate_sync(MIB)
    assert ordered % 4096 == 0
    assert resource.stats().reserved_bytes >= resource.stats().used_bytes >= 2 * MIB
    resource.record_use(0, ordered, MIB)
    resource.deallocate(0, ordered, MIB)
    resource.deallocate_sync(at_once, MIB)
    resource.trim()
    after = resource.stats()
    assert (after.used_bytes, after.reserved_bytes) == (0, 0)
    assert after.peak_used_bytes >= 2 * MIB


@needs_driver
def test_the_cpu_can_use_pinned_memory():
    resource = holdfast.Resource(memory="pinned")
    block = resource.allocate(0, 5)
    ctypes.memmove(block, b"hello", 5)
    assert ctypes.string_at(block, 5) == b"hello"
    resource.deallocate(0, block, 5)


@needs_driver
def test_failures_have_their_own_types():
    resource = holdfast.Resource(limit=8 * MIB)
    with pytest.raises(holdfast.OutOfMemoryError, match=f"limit {8 * MIB}") as failure:
        resource.allocate(0, 9 * MIB)
    assert isinstance(failure.value, MemoryError)
    with pytest.raises(ValueError, match="alignment"):
        resource.allocate(0, 1, alignment=3)
    with pytest.raises(ValueError, match="size"):
        resource.allocate(0, (1 << 64) + 1)
    with pytest.raises(TypeError):
        resource.allocate(0, 1.5)
    with pytest.raises(TypeError, match="copied"):
        copy.copy(resource)
    with pytest.raises(holdfast.DriverError, match="no device 99") as failure:
        holdfast.default(99)
    assert failure.value.code == 101
    assert resource.allocate(0, 0) == 0
    assert resource.stats().used_bytes == 0


@needs_driver
def test_a_failure_keeps_no_local_alive():
    def fail(held):
        holdfast.Resource(limit=2 * MIB).allocate(0, 4 * MIB)

    held = object()
    before = sys.getrefcount(held)
    gc.disable()
    try:
        try:
            fail(held)
        except holdfast.OutOfMemoryError:
            assert sys.getrefcount(held) > before
        assert sys.getrefcount(held) == before
    finally:
        gc.enable()


def free_from_a_dead_cycle():
    seen = []

    class Cyclic:
        def __init__(self):
            self.itself = self
            self.resource = holdfast.Resource(memory="pinned")
            self.block = self.resource.allocate_sync(MIB)

        def __del__(self):
            seen.append(self.resource.stats().used_bytes)
            self.resource.deallocate_sync(self.block, MIB)

    def is_mapped(address):
        spans = re.findall(r"^(\w+)-(\w+) rw", Path("/proc/self/maps").read_text(), re.M)
        return any(int(begin, 16) <= address < int(end, 16) for begin, end in spans)

    gc.disable()
    block = Cyclic().block
    before = is_mapped(block)
    gc.collect()
    return before, seen, is_mapped(block)


@needs_driver
def test_a_resource_in_a_dead_cycle_outlasts_the_cycles_finalizers():
    assert fresh(free_from_a_dead_cycle) == (True, [MIB], False)


def replace_the_default():
    first = holdfast.default()
    assert first == holdfast.default(0)
    block = first.allocate(0, MIB)
    second = holdfast.Resource(limit=8 * MIB)
    with pytest.raises(holdfast.InUseError, match="live blocks"):
        holdfast.set_default(second)
    first.deallocate(0, block, MIB)
    holdfast.set_default(second)
    assert holdfast.default() == second != first
    del second
    gc.collect()
    with pytest.raises(holdfast.OutOfMemoryError):
        holdfast.default().allocate(0, 9 * MIB)
    return first.stats().reserved_bytes


@needs_driver
def test_the_default_is_replaced_once_its_blocks_are_freed():
    assert fresh(replace_the_default) == 0


@needs_driver
def test_the_environment_switches_tracing_on(tmp_path):
    program = "import holdfast; r = holdfast.default(); r.deallocate(0, r.allocate(0, 777), 777)"
    python("-c", program, HOLDFAST_TRACE=str(tmp_path / "run.csv"))
    rows = csv.DictReader((tmp_path / "run.csv").read_text().splitlines()[1:])
    assert [(row["op"], row["bytes"]) for row in rows] == [("alloc", "777"), ("free", "777")]


@needs_driver
def test_exit_is_silent_with_blocks_live_and_frees_at_shutdown():
    program = """
import holdfast
class Late:
    def __init__(self):
        self.resource = holdfast.default()
        self.block = self.resource.allocate(0, 4096)
    def __del__(self):
        self.resource.deallocate(0, self.block, 4096)
late = Late()
own = holdfast.Resource()
own.allocate(0, 4096)
"""
    assert python("-c", program) == ""


@needs_driver
def test_an_arena_frees_by_address_and_its_limit_and_peaks_can_change():
    arena = holdfast.Resource()
    arena.deallocate_sync(arena.allocate_sync(32 * MIB))
    assert (arena.stats().used_bytes, arena.stats().peak_used_bytes) == (0, 32 * MIB)
    arena.set_limit(8 * MIB)
    arena.reset_peaks()
    assert arena.limit == 8 * MIB
    assert arena.stats().peak_used_bytes == 0
    assert arena.stats().peak_reserved_bytes <= 8 * MIB
    with pytest.raises(MemoryError):
        arena.allocate_sync(32 * MIB)
    arena.set_limit(None)
    assert arena.limit is None
    arena.deallocate_sync(arena.allocate_sync(32 * MIB))


@needs_driver
def test_a_pools_limit_cannot_change():
    with pytest.raises(ValueError, match="limit"):
        holdfast.Resource(strategy="pool").set_limit(MIB)
