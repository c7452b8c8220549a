"""Numba on holdfast. `NUMBA_CUDA_MEMORY_MANAGER=holdfast.numba` does what `install` does."""

import ctypes
from typing import Any

from numba import cuda
from numba.cuda.cudadrv.driver import driver

from holdfast import _native
from holdfast._errors import Error, OutOfMemoryError
from holdfast._resource import Resource, default

__all__ = ["MemoryManager", "install"]


class MemoryManager(cuda.GetIpcHandleMixin, cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """Device arrays from each device's default resource.

    Numba names no stream, so a free must wait for the device, as on Numba's own allocator. Frees
    join Numba's own queue, which gathers several for each wait and obeys `defer_cleanup`.
    """

    interface_version = 1

    def initialize(self) -> None:
        self.deallocations.memory_capacity = self.get_memory_info().total

    def memalloc(self, size: int) -> Any:
        resource = default(int(self.context.device.id))
        try:
            block = resource.allocate_sync(size)
        except OutOfMemoryError:
            self.deallocations.clear()
            block = resource.allocate_sync(size)

        def queue_free() -> None:
            self.deallocations.add_item(_free, (resource, block, size), size)

        pointer = cuda.MemoryPointer(
            self.context, ctypes.c_void_p(block), size, finalizer=queue_free
        )
        pointer._finalizer.atexit = False  # Exit handlers may still use the array.
        return pointer

    def get_memory_info(self) -> Any:
        return cuda.MemoryInfo(*driver.cuMemGetInfo())


def _free(what: tuple[Resource, int, int]) -> None:
    resource, block, size = what
    _native.wait_for_device(resource._handle)
    resource.deallocate_sync(block, size)


_numba_memory_manager = MemoryManager


def install() -> None:
    """Makes Numba's device arrays come from the default resources. Call it before using Numba."""
    for device in driver.devices.values():
        context = device.primary_context
        if context is not None and not isinstance(context.memory_manager, MemoryManager):
            raise Error(
                "holdfast: Numba has a context already. Call holdfast.numba.install() earlier"
            )
    cuda.set_memory_manager(MemoryManager)
