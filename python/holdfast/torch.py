"""PyTorch on holdfast. No Python runs when a tensor is allocated or freed."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from holdfast import _native, _torch_build
from holdfast._errors import Error
from holdfast._resource import Resource, Statistics, checked, default

_PAGES_MAGIC = b"holdfast-"


def _require_cuda_build() -> None:
    if torch.version.cuda is None:
        raise Error("holdfast: this build of PyTorch has no CUDA support")


@functools.cache
def _backend() -> ctypes.PyDLL:
    _require_cuda_build()
    root = Path(torch.__file__).parent
    return ctypes.PyDLL(str(_torch_build.backend_for(root)))


def _call_backend(name: str, *arguments: object) -> None:
    function = _backend()[f"holdfast_torch_{name}"]
    function.restype = ctypes.c_char_p
    if failure := function(*arguments):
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


@functools.cache
def _keep_random_state_in_default(device: int) -> Any:
    # In PyTorch 2.11 all graphs share two small tensors, which the first one allocates.
    if not torch.__version__.startswith("2.11."):
        return None
    with torch.cuda.device(device), torch.inference_mode(False):
        first = torch.cuda.CUDAGraph()
        first.register_generator_state(torch.cuda.default_generators[device])
    return first


@contextlib.contextmanager
def use(resource: Resource) -> Iterator[None]:
    """Sends this thread's new tensors on the resource's device to it, those of graphs included.

    Backward passes that begin in the block run on this thread, so they follow it too.
    """
    device = checked(resource).device
    if torch.cuda.get_allocator_backend() != "holdfast":
        raise Error("holdfast: call holdfast.torch.install() before holdfast.torch.use()")
    if default(device).paused:
        raise Error(
            "holdfast: the default resource is paused, and PyTorch keeps its own workspaces there. "
            "Give each model a resource of its own, and pause those"
        )
    torch.cuda.init()
    if not torch.cuda.is_current_stream_capturing():
        _keep_random_state_in_default(device)
    _call_backend("begin_choice", resource._handle)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _call_backend("end_choice")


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
