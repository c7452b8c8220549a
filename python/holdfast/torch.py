"""PyTorch on holdfast. No Python runs when a tensor is allocated or freed."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch

from holdfast import _native, _torch_build
from holdfast._errors import Error
from holdfast._resource import Statistics, default

_PAGES_MAGIC = b"holdfast-"


def _require_cuda_build() -> None:
    if torch.version.cuda is None:
        raise Error("holdfast: this build of PyTorch has no CUDA support")


@functools.cache
def _backend() -> ctypes.PyDLL:
    _require_cuda_build()
    root = Path(torch.__file__).parent
    return ctypes.PyDLL(str(_torch_build.backend_for(root)))


def _call_backend(name: str) -> None:
    function = _backend()[f"holdfast_torch_{name}"]
    function.restype = ctypes.c_char_p
    if failure := function():
        raise Error(f"holdfast: {failure.decode(errors='replace')}")


class _PagesHandle(bytes):
    """A handle that only holdfast can open. Unpickling it prepares the receiver to do so."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (bytes(self),)


def _received(handle: bytes) -> bytes:
    _call_backend("prepare_to_receive")
    return _PagesHandle(handle)


def _share_cuda(storage: Any, *arguments: Any) -> tuple[Any, ...]:
    device, handle, *rest = torch._C.StorageBase._share_cuda_(storage, *arguments)
    is_ours = handle is not None and handle.startswith(_PAGES_MAGIC)
    return device, _PagesHandle(handle) if is_ours else handle, *rest


def install() -> None:
    """Makes every later CUDA tensor come from its device's default resource, for good.

    The first call for a release of PyTorch compiles the backend. Later calls do nothing.
    """
    _call_backend("install")
    torch.UntypedStorage._share_cuda_ = _share_cuda


# Cached, because a MemPool does not keep its allocator alive in every release.
@functools.cache
def _segment_allocator() -> Any:
    return torch._C._cuda_customAllocator(
        _native.address_of("hook_allocate_segment"), _native.address_of("hook_free_segment")
    )


def mem_pool(**options: Any) -> Any:
    """A `torch.cuda.MemPool(**options)` whose memory counts as the default resource's.

    It needs no `install`, and PyTorch's own allocator then stays in charge.
    """
    _require_cuda_build()
    backend = torch.cuda.get_allocator_backend()
    if backend == "holdfast":
        return torch.cuda.MemPool(**options)
    if backend != "native":
        raise Error(f"holdfast: a MemPool needs PyTorch's native allocator, not the {backend} one")
    return torch.cuda.MemPool(_segment_allocator(), **options)


def stats(device: Any = None) -> Statistics:
    """The statistics of a device's default resource. Takes a device as `torch.cuda` does."""
    return default(torch.cuda._get_device_index(device, optional=True)).stats()
