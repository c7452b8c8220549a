"""A buffer that grows in place, for any framework that takes DLPack."""

import threading
import weakref
from ctypes import c_size_t, c_void_p
from dataclasses import dataclass
from typing import NoReturn

from holdfast import _dlpack, _native
from holdfast._native import unsigned
from holdfast._resource import Resource, destroy_with, given_or_default

_DLPACK_CUDA = 2
# Tensors may use the buffer on any stream, so pages go only after a wait for the whole device. The
# calls still need a stream, and the thread's own is the one that disturbs no capture.
_STREAM = 2


def _free(resource: c_void_p, block: int | None) -> None:
    _native.wait_for_device(resource)
    _native.free_growable(resource, _STREAM, block)


@dataclass(eq=False)
class _Export:
    """Lives as long as a tensor, and keeps the first `size` bytes mapped."""

    buffer: "GrowableBuffer"
    size: int


class GrowableBuffer:
    """Up to `max_size` bytes at an address that never changes, for use on any stream.

    It starts empty, and takes pages from `resource`, by default the current device's, as it grows.
    `from_dlpack` gives a `uint8` tensor of its present size, which keeps those bytes.
    """

    def __init__(self, max_size: int, resource: Resource | None = None) -> None:
        self._resource = given_or_default(resource)
        self._max_size = unsigned(max_size, "max_size")
        self._size = self._capacity = 0
        self._exports: weakref.WeakSet[_Export] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._block = c_void_p()
        _native.allocate_growable(self._resource._handle, _STREAM, self._max_size, self._block)
        destroy_with(self._block, _free, self._resource._handle)

    def __reduce__(self) -> NoReturn:
        raise TypeError("holdfast: a GrowableBuffer cannot be copied or pickled")

    @property
    def address(self) -> int:
        return self._block.value or 0

    @property
    def size(self) -> int:
        return self._size

    @property
    def capacity(self) -> int:
        """The bytes that have pages."""
        return self._capacity

    @property
    def max_size(self) -> int:
        return self._max_size

    def resize(self, size: int) -> None:
        """Keeps the contents and all pages. New bytes are not set. A failure changes nothing."""
        size = unsigned(size, "size")
        with self._lock:
            if size > self._capacity:
                self._map(size)
            self._size = size

    def shrink_to_fit(self) -> None:
        """Waits for the device, and gives up the pages beyond `size` that no tensor covers."""
        with self._lock:
            needed = max([self._size, *(each.size for each in self._exports)])
            _native.wait_for_device(self._resource._handle)
            self._map(needed)

    def _map(self, size: int) -> None:
        usable = c_size_t()
        _native.resize_growable(self._resource._handle, _STREAM, self._block, size, usable)
        self._capacity = usable.value

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._resource.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("holdfast: a GrowableBuffer is exported in place, and never copied")
        if self._resource.paused:
            raise BufferError("holdfast: the buffer's resource is paused")
        with self._lock:
            export = _Export(self, self._size)
            self._exports.add(export)
        if stream is not None and stream > 0 and export.size:
            # A graph that is being captured will use the pages after the tensor is gone.
            self._resource.record_use(stream, self.address, export.size)
        address = self.address if export.size else 0
        return _dlpack.capsule(export, address, export.size, self._resource.device)
