"""Puts CuPy on an arena of at most 256 MiB."""

import cupy

import holdfast

holdfast.cupy.install()
cupy.get_default_memory_pool().set_limit(256 << 20)

numbers = cupy.arange(1_000_000)
print(f"sum {numbers.sum()}; {holdfast.cupy.stats()}")

try:
    cupy.empty(1 << 30)
except cupy.cuda.memory.OutOfMemoryError as failure:
    print(failure.__cause__)
