"""RMM on holdfast, and so cuDF and the rest of RAPIDS."""

from typing import Any

import rmm.mr

from holdfast import _native
from holdfast._resource import Resource, given_or_default

__all__ = ["install", "memory_resource"]


def memory_resource(resource: Resource | None = None) -> Any:
    """An RMM resource that allocates from `resource`, by default the current device's."""
    source = given_or_default(resource)

    def allocate(size: int, stream: Any) -> int:
        return source.allocate(stream.__cuda_stream__()[1], size)

    def deallocate(block: int, size: int, stream: Any) -> None:
        source.deallocate(stream.__cuda_stream__()[1], block, size)

    made = rmm.mr.CallbackMemoryResource(allocate, deallocate)
    # The collector would clear the callbacks before a buffer in a dead cycle had used them.
    _native.hide_from_collector(made)
    return made


def install(resource: Resource | None = None) -> None:
    """Makes `resource`, by default the current device's, RMM's resource for its device."""
    source = given_or_default(resource)
    rmm.mr.set_per_device_resource(source.device, memory_resource(source))
