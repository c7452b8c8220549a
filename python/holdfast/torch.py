"""PyTorch on holdfast. No Python runs when a tensor is allocated or freed."""

import functools
from typing import Any

import torch

from holdfast._errors import Error
from holdfast._native import hook_address
from holdfast._resource import Statistics, default


def _require_cuda_build() -> None:
    if torch.version.cuda is None:
        raise Error("holdfast: this build of PyTorch has no CUDA support")


@functools.cache
def install() -> None:
    """Makes every CUDA tensor come from its device's default resource, for good.

    Call it before PyTorch first uses CUDA. Later calls do nothing.
    """
    _require_cuda_build()
    if torch.cuda.is_initialized():
        raise Error(
            "holdfast: PyTorch has used CUDA already, and keeps its allocator from then on. "
            "Call holdfast.torch.install() earlier, or use holdfast.torch.mem_pool()"
        )
    allocator = torch._C._cuda_customAllocator(
        hook_address("allocate_or_throw"), hook_address("free")
    )
    allocator.set_record_stream_fn(hook_address("record_stream"))
    allocator.set_reset_fn(hook_address("empty_cache"))
    torch._C._cuda_changeCurrentAllocator(allocator)


# Cached, because a MemPool does not keep its allocator alive in every release.
@functools.cache
def _segment_allocator() -> Any:
    return torch._C._cuda_customAllocator(
        hook_address("allocate_segment"), hook_address("free_segment")
    )


def mem_pool(**options: Any) -> Any:
    """A `torch.cuda.MemPool(**options)` whose segments come from the default resource.

    PyTorch's own allocator stays in charge, so this is the alternative to `install`.
    """
    _require_cuda_build()
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise Error(f"holdfast: a MemPool needs PyTorch's native allocator, not the {backend} one")
    return torch.cuda.MemPool(_segment_allocator(), **options)


def stats(device: Any = None) -> Statistics:
    """The statistics of a device's default resource. Takes a device as `torch.cuda` does."""
    return default(torch.cuda._get_device_index(device, optional=True)).stats()
