"""What the PyTorch scenarios have in common."""

import contextlib
import ctypes
import gc
import hashlib
import importlib

import holdfast

CYCLES_IN_A_SECOND = 2_000_000_000  # roughly


class _Torch:
    """Imports PyTorch at first use, so that collecting the tests neither needs nor loads it."""

    def __getattr__(self, name):
        if name.startswith(("__", "_pytest")):
            raise AttributeError(name)
        return getattr(importlib.import_module("torch"), name)


torch = _Torch()


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def filled(size, value):
    """A tensor of `size` bytes that all equal `value`."""
    return empty(size).fill_(value)


def values(*tensors):
    """The least and greatest elements of the tensors, so {7} if all elements are 7."""
    return set(torch.stack([end for tensor in tensors for end in tensor.aminmax()]).tolist())


def digest(*tensors):
    """A string that changes with any bit of the tensors, which must be finite."""
    bits = hashlib.sha256()
    for tensor in tensors:
        on_host = tensor.detach().cpu()
        assert on_host.isfinite().all()
        bits.update(on_host.numpy().tobytes())
    return bits.hexdigest()


def stall(seconds=0.25):
    """Holds the current stream back, so that the host runs ahead of the GPU."""
    torch.cuda._sleep(int(seconds * CYCLES_IN_A_SECOND))


def load_kernels():
    """A kernel's first launch may wait for the device, which would hide a race."""
    stall(0)
    tensor = filled(1 << 20, 1)
    assert values(torch.add(tensor, 1, out=tensor)) == {2}
    torch.cuda.synchronize()


def release_memory():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def limit(size):
    holdfast.default().set_limit(size)
    try:
        yield
    finally:
        holdfast.default().set_limit(None)


def room_for(size):
    """Limits the default resource to `size` bytes more than it needs now."""
    release_memory()
    return limit(torch.cuda.memory_reserved() + size)


def driver(function, *arguments):
    """Calls the CUDA driver, and requires success."""
    status = getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments)
    assert status == 0, f"{function} returned {status}"


def new_handle(function, *arguments):
    """Calls a driver function whose first parameter receives a handle."""
    handle = ctypes.c_void_p()
    driver(function, ctypes.byref(handle), *arguments)
    return handle
