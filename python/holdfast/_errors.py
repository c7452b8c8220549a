class Error(RuntimeError):
    """The base of holdfast's exceptions. Bad arguments raise ValueError or TypeError instead."""


class OutOfMemoryError(Error, MemoryError):
    """The request does not fit. The message says where the resource's bytes are."""


class InUseError(Error):
    """The default resource cannot be replaced now, or a resource cannot pause now."""


class DriverError(Error):
    """A driver call failed, or there is no driver or no such device."""

    code: int = 0
    """The CUresult."""
