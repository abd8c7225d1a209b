"""Batches that a compiled loop on a CPU gathers from NumPy's arrays, where those lie.

XLA is given only their addresses. So no data set is copied, and another length compiles nothing.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from mlpfit.base.arrays import ALIGNMENT, aligned
from mlpfit.base.types import AnyArray, DType, Shape
from mlpfit.kernel.xla import GATHER

MAX_ROWS = 2**31 - 1
_BYTES_PER_THREAD = 2**17


class _Memory(bytearray):
    """Memory that keeps some arrays alive."""

    held: list[AnyArray]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class InPlace:
    """Contiguous arrays of rows on the host. They stay alive while any program can read them."""

    addresses: AnyArray
    """For each array, its address and its length, as two uint32 each."""
    rows: tuple[tuple[str, Shape, DType], ...] = field(metadata={"static": True})
    """For each, its name and what one row is."""
    threads: int = field(metadata={"static": True})

    @classmethod
    def of(cls, arrays: Mapping[str, AnyArray], threads: int) -> "InPlace":
        # A call uses aligned addresses in place, and so holds their memory until it has ended.
        names = sorted(arrays)
        memory = _Memory(16 * len(names) + ALIGNMENT)
        memory.held = list(arrays.values())
        words = aligned((len(names), 2), np.dtype(np.uint64), np.frombuffer(memory, np.uint8))
        words[:] = [(arrays[name].ctypes.data, len(arrays[name])) for name in names]
        rows = tuple((name, arrays[name].shape[1:], arrays[name].dtype) for name in names)
        return cls(words.view(np.uint32), rows, threads)

    def take(self, numbers: jax.Array) -> dict[str, jax.Array]:
        """The rows of these int32 numbers."""
        results = [jax.ShapeDtypeStruct(numbers.shape + shape, own) for _, shape, own in self.rows]
        size = sum(math.prod(result.shape) * result.dtype.itemsize for result in results)
        threads = np.int64(max(1, min(self.threads, size // _BYTES_PER_THREAD)))
        found = jax.ffi.ffi_call(GATHER, results)(self.addresses, numbers, threads=threads)
        return {name: array for (name, *_), array in zip(self.rows, found, strict=True)}


class Numbered(NamedTuple):
    """Batches that are yet to be gathered."""

    source: InPlace
    numbers: AnyArray
    """Those of their rows, `(steps, rows)`."""
