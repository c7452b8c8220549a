"""CuPy on holdfast. No Python runs when an array is allocated or freed."""

import functools
import gc
import sys
from typing import Any

import cupy

from holdfast import _cupy
from holdfast._cupy import allocator
from holdfast._resource import Resource, Statistics, default, default_pinned

__all__ = ["allocator", "install", "stats"]

_PER_THREAD_STREAM = 2  # The handles of the other default streams are below it.


def _resource() -> Resource:
    return default(_cupy.open_current_device())


def _idle_blocks(resource: Resource) -> int:
    # Free neighbours merge, so all idle memory counts as one block.
    now = resource.stats()
    return int(now.reserved_bytes > now.used_bytes)


class _DevicePool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """The current device's default resource, together with what CuPy's pool held before."""

    __slots__ = ()
    malloc = staticmethod(allocator)

    def free_all_blocks(self, stream: Any = None) -> None:
        super().free_all_blocks(stream)
        _cupy.trim()

    def n_free_blocks(self) -> int:
        return int(super().n_free_blocks()) + _idle_blocks(_resource())

    def used_bytes(self) -> int:
        return int(super().used_bytes()) + _resource().stats().used_bytes

    def free_bytes(self) -> int:
        now = _resource().stats()
        return int(super().free_bytes()) + now.reserved_bytes - now.used_bytes

    def total_bytes(self) -> int:
        return int(super().total_bytes()) + _resource().stats().reserved_bytes

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        device = _cupy.open_current_device()
        super().set_limit(size, fraction)  # CuPy checks the arguments and works out the bytes.
        _cupy.set_limit(device, super().get_limit())

    def get_limit(self) -> int:
        return _cupy.limit(_cupy.open_current_device())


class _PinnedPool(cupy.cuda.PinnedMemoryPool):  # type: ignore[misc]
    """The pinned arena, together with what CuPy's pool held before."""

    __slots__ = ()
    malloc = staticmethod(_cupy.pinned_allocator)

    def free_all_blocks(self) -> None:
        super().free_all_blocks()  # This also frees the buffers of finished copies.
        default_pinned().trim()

    def n_free_blocks(self) -> int:
        return int(super().n_free_blocks()) + _idle_blocks(default_pinned())


def _free_unused_memory() -> None:
    gc.collect()  # Arrays in dead cycles may hold the memory.
    cupy.cuda.MemoryPool.free_all_blocks(cupy.get_default_memory_pool())


_cupy.set_shortage_handler(_free_unused_memory)


def _adopt_limit(device: int) -> None:
    # CuPy's pool answers for the current device, and has read CUPY_GPU_MEMORY_LIMIT itself.
    limit = cupy.cuda.MemoryPool.get_limit(cupy.get_default_memory_pool())
    if limit and not 0 < _cupy.limit(device) <= limit:
        _cupy.set_limit(device, limit)


def _watch_streams_end() -> None:
    destroy = cupy.cuda.Stream.__del__
    # These outlive the module's globals when the interpreter shuts down.
    end_stream, is_finalizing, last_default = (
        _cupy.end_stream,
        sys.is_finalizing,
        _PER_THREAD_STREAM,
    )

    def end_and_destroy(stream: Any) -> None:
        try:
            # A stream from `Stream.from_external` lives on in its own library.
            is_own = getattr(stream, "_foreign_stream_ref", None) is None
            if is_own and getattr(stream, "ptr", 0) > last_default and not is_finalizing():
                end_stream(stream.device_id, stream.ptr)
        finally:
            destroy(stream)

    cupy.cuda.Stream.__del__ = end_and_destroy


@functools.cache
def _take_over_pools() -> None:
    # The objects stay the same, because a program may have fetched them already.
    _cupy.set_class(cupy.get_default_memory_pool(), _DevicePool)
    _cupy.set_class(cupy.get_default_pinned_memory_pool(), _PinnedPool)
    _cupy.set_first_use_handler(_adopt_limit)
    _watch_streams_end()


def install() -> None:
    """Makes every later CuPy array come from its device's default resource.

    Pinned memory comes from the pinned arena, and CuPy's two default pools report on and control
    these resources. It may be called at any time, and again.
    """
    _cupy.expect_plain_peer_copies()
    _take_over_pools()
    cupy.cuda.set_allocator(allocator)
    cupy.cuda.set_pinned_memory_allocator(_cupy.pinned_allocator)


def stats(device: int | None = None) -> Statistics:
    """The statistics of a device's default resource; None is CuPy's current device."""
    return default(cupy.cuda.runtime.getDevice() if device is None else device).stats()
