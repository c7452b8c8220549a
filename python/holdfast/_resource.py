"""Resources, and the process's default for each device."""

import weakref
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_void_p, sizeof
from typing import Literal, NamedTuple, NoReturn

from holdfast import _native
from holdfast._native import ordinal, unsigned

# In the order of holdfast.h's constants.
_MEMORIES = ("device", "pinned", "managed")
_STRATEGIES = ("arena", "pool", "classic_arena")


class Statistics(NamedTuple):
    """Where a resource's bytes are. Blocks count with their rounded size."""

    used_bytes: int
    reserved_bytes: int
    peak_used_bytes: int
    peak_reserved_bytes: int
    cached_bytes: int
    pending_bytes: int
    graph_bytes: int


def _choice(value: str, name: str, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise ValueError(f"holdfast: `{name}` is {value!r}, and not one of {', '.join(choices)}")
    return choices.index(value)


def destroy_with(handle: c_void_p, destroy: Callable[..., None], *first: object) -> None:
    """Calls `destroy(*first, handle.value)` once `handle` is gone."""
    _native.hide_from_collector(handle)  # Finalizers in a dead cycle may still use it.
    # At exit other threads may still be using it.
    weakref.finalize(handle, destroy, *first, handle.value).atexit = False


def _limit_or_zero(limit: int | None) -> int:
    if limit == 0:
        raise ValueError("holdfast: `limit` is 0; pass None for no limit")
    return 0 if limit is None else unsigned(limit, "limit")


class Budget:
    """Bounds the sum of its arenas' reserved bytes. Each may take the others' idle memory."""

    def __init__(self, limit: int) -> None:
        self._limit = unsigned(limit, "limit")
        self._handle = c_void_p()
        _native.budget_create(self._limit, self._handle)
        destroy_with(self._handle, _native.budget_destroy)

    def __reduce__(self) -> NoReturn:
        raise TypeError("holdfast: a Budget cannot be copied or pickled")

    @property
    def limit(self) -> int:
        return self._limit

    @property
    def reserved_bytes(self) -> int:
        found = c_size_t()
        _native.budget_reserved(self._handle, found)
        return found.value


class Resource:
    """An arena or a pool. Blocks and streams are integers; stream 0 is the legacy stream.

    A resource's memory goes with the object, unless it has been a default or has tensors.
    """

    def __init__(
        self,
        *,
        memory: Literal["device", "pinned", "managed"] = "device",
        strategy: Literal["arena", "pool", "classic_arena"] = "arena",
        device: int | None = None,
        limit: int | None = None,
        initial_size: int = 0,
        budget: Budget | None = None,
    ) -> None:
        if not isinstance(budget, Budget | None):
            raise TypeError(f"holdfast: `budget` must be a Budget, not {type(budget).__name__}")
        options = _native.Options(
            _choice(memory, "memory", _MEMORIES),
            _choice(strategy, "strategy", _STRATEGIES),
            ordinal(device),
            _limit_or_zero(limit),
            unsigned(initial_size, "initial_size"),
            budget._handle if budget else None,
        )
        self._handle = c_void_p()
        _native.create(options, sizeof(options), self._handle)
        destroy_with(self._handle, _native.destroy)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Resource) and self._handle.value == other._handle.value

    def __hash__(self) -> int:
        return hash(self._handle.value)

    def __reduce__(self) -> NoReturn:
        raise TypeError("holdfast: a Resource cannot be copied or pickled")

    def _locate(self) -> tuple[int, int]:
        memory, device = c_int(), c_int()
        _native.locate(self._handle, memory, device)
        return memory.value, device.value

    @property
    def memory(self) -> str:
        return _MEMORIES[self._locate()[0]]

    @property
    def device(self) -> int:
        return self._locate()[1]

    def allocate(self, stream: int, size: int, alignment: int = 256) -> int:
        """Returns a block for work on `stream` from here on."""
        block = c_void_p()
        _native.allocate(
            self._handle,
            unsigned(stream, "stream"),
            unsigned(size, "size"),
            unsigned(alignment, "alignment"),
            block,
        )
        return block.value or 0

    def deallocate(self, stream: int, block: int, size: int | None = None) -> None:
        """All work on the block must be ordered before this point of `stream`.

        An arena needs no `size`.
        """
        where = (self._handle, unsigned(stream, "stream"), unsigned(block, "block"))
        if size is None:
            _native.free(*where)
        else:
            _native.deallocate(*where, unsigned(size, "size"))

    def allocate_sync(self, size: int, alignment: int = 256) -> int:
        """Returns a block for any stream at once."""
        block = c_void_p()
        _native.allocate_sync(
            self._handle, unsigned(size, "size"), unsigned(alignment, "alignment"), block
        )
        return block.value or 0

    def deallocate_sync(self, block: int, size: int | None = None) -> None:
        """All work on the block must have finished. An arena needs no `size`."""
        if size is None:
            _native.free_sync(self._handle, unsigned(block, "block"))
        else:
            _native.deallocate_sync(self._handle, unsigned(block, "block"), unsigned(size, "size"))

    def record_use(self, stream: int, block: int, size: int) -> None:
        """The block's free will also wait for the work that `stream` has queued so far."""
        _native.record_use(
            self._handle,
            unsigned(stream, "stream"),
            unsigned(block, "block"),
            unsigned(size, "size"),
        )

    def stats(self) -> Statistics:
        figures = (c_size_t * len(Statistics._fields))()
        _native.stats(self._handle, figures)
        return Statistics(*figures)

    def reset_peaks(self) -> None:
        """Both peaks start again from the present figures."""
        _native.reset_peaks(self._handle)

    @property
    def limit(self) -> int | None:
        found = c_size_t()
        _native.limit(self._handle, found)
        return found.value or None

    def set_limit(self, limit: int | None) -> None:
        """Changes an arena's limit. To get below it, the arena may wait for the device."""
        _native.set_limit(self._handle, _limit_or_zero(limit))

    def trim(self, keep: int = 0) -> None:
        """Returns unused memory to the driver, down to `keep` bytes. May wait for the device."""
        _native.trim(self._handle, unsigned(keep, "keep"))

    def grant_access(self, peer: int) -> None:
        """Lets kernels on another device use every block, later ones too."""
        _native.grant_access(self._handle, ordinal(peer))

    def pause(self, keep: bool = True) -> None:
        """Waits for the arena's work, and gives all its pages to the driver.

        With `keep`, the contents wait in host memory. Nothing may touch a block until `resume`.
        """
        _native.pause(self._handle, not keep)

    def resume(self, *, retain_host_copy: bool = False) -> None:
        """Restores every block at its address. If that fails, the arena stays paused, intact.

        A retained host copy makes the next pause faster, and goes with `trim`.
        """
        _native.resume(self._handle, bool(retain_host_copy))

    @property
    def paused(self) -> bool:
        found = c_int()
        _native.paused(self._handle, found)
        return bool(found.value)


def _immortal(find: Callable[[c_void_p], None]) -> Resource:
    found = Resource.__new__(Resource)
    found._handle = c_void_p()
    find(found._handle)
    return found


def default(device: int | None = None) -> Resource:
    """The resource that PyTorch, CuPy and native code share. None is the current device."""
    return _immortal(lambda handle: _native.default(ordinal(device), handle))


def default_pinned() -> Resource:
    """The arena that PyTorch's and CuPy's pinned memory comes from."""
    return _immortal(_native.default_pinned)


def checked(resource: Resource) -> Resource:
    if not isinstance(resource, Resource):
        raise TypeError(f"holdfast: expected a Resource, not {type(resource).__name__}")
    return resource


def given_or_default(resource: Resource | None) -> Resource:
    return default() if resource is None else checked(resource)


def set_default(resource: Resource) -> None:
    """Makes a resource the default of its device.

    Raises InUseError if the present default has live blocks, or has served PyTorch or CuPy.
    """
    _native.set_default(checked(resource)._handle)
