"""cuda.core on holdfast."""

from typing import Any

import cuda.core

from holdfast._resource import Resource, given_or_default

__all__ = ["MemoryResource", "install"]


def _handle_of(stream: Any) -> int:
    # A graph builder stands for the stream that it captures.
    return int(getattr(stream, "stream", stream).handle)


class MemoryResource(cuda.core.MemoryResource):  # type: ignore[misc]
    """Buffers from `resource`, by default the current device's, in stream order."""

    def __init__(self, resource: Resource | None = None) -> None:
        self.resource = given_or_default(resource)

    def allocate(self, size: int, *, stream: Any) -> Any:
        block = self.resource.allocate(_handle_of(stream), size)
        try:
            return cuda.core.Buffer.from_handle(block, size, self, stream=stream)
        except BaseException:
            self.deallocate(block, size, stream=stream)
            raise

    def deallocate(self, ptr: Any, size: int, *, stream: Any) -> None:
        self.resource.deallocate(_handle_of(stream), int(ptr), size)

    @property
    def is_device_accessible(self) -> bool:
        return True

    @property
    def is_host_accessible(self) -> bool:
        return self.resource.memory != "device"

    @property
    def is_managed(self) -> bool:
        return self.resource.memory == "managed"

    @property
    def device_id(self) -> int:
        return -1 if self.resource.memory == "pinned" else self.resource.device


def install(resource: Resource | None = None) -> None:
    """Makes `resource`, by default the current device's, serve `Device.allocate`.

    Each thread has `Device` objects of its own, so this affects only the calling thread.
    """
    adapter = MemoryResource(resource)
    cuda.core.Device(adapter.resource.device).memory_resource = adapter
