"""The kernel on NumPy's arrays. It needs no JAX and keeps no state, so it is safe in forks."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from mlpfit.base.arrays import FLOAT32
from mlpfit.base.types import AnyArray, Floats
from mlpfit.kernel import library

Function = Callable[[AnyArray], Floats | None]
"""It maps float32 `(in,)`, or one block `(rows, in)`, if that and its outputs are finite. For
anything else it gives None."""
_MOST_COPIED = 4096
"""Copying so many floats takes less time than asking NumPy where they are."""
_by_reference = ctypes.byref
_start_of: Callable[..., ctypes.c_char] = ctypes.c_char.from_buffer


class Predictor:
    """One stack of layers on one instruction set.

    Its arrays of weights are each layer's bias, if it has one, and then its kernel.
    """

    def __init__(self, instruction_set: str, records: library.Records, block_rows: int) -> None:
        loaded = library.load()
        self.block_rows, self._native = block_rows, loaded.exports.mlpfit_predict
        self._routines, self._records = loaded.routines[instruction_set], records
        self._row, self._outputs = (int(records["inputs"][0]),), int(records["units"][-1])

    def plan(self, starts: Sequence[int]) -> bytes:
        """For arrays that start at so many bytes: what `mlpfit_predict` reads."""
        words = self._routines, len(self._records), len(starts), *starts
        return struct.pack(f"{len(words)}P", *words) + self._records.tobytes()

    def with_arrays(self, arrays: Sequence[Floats]) -> Function:
        held = [np.ascontiguousarray(array, FLOAT32) for array in arrays]
        return partial(self._predict, self.plan([own.ctypes.data for own in held]), None, held)

    def with_vector(self, vector: Floats, plan: bytes) -> Function:
        """For arrays that all lie in one vector, at the places in the plan."""
        held = np.ascontiguousarray(vector, FLOAT32)
        return partial(self._predict, plan, ctypes.c_void_p(held.ctypes.data), held)

    def _predict(self, plan: bytes, origin: object, held: object, x: AnyArray) -> Floats | None:
        """`held` keeps the weights alive."""
        shape = x.shape
        if x.dtype != FLOAT32:
            return None
        if shape == self._row:
            rows, out = 1, np.empty(self._outputs, FLOAT32)
        elif shape[1:] == self._row and 0 < (rows := shape[0]) <= self.block_rows:
            out = np.empty((rows, self._outputs), FLOAT32)
        else:
            return None
        # One row takes under a microsecond, so each argument is one that ctypes need not convert.
        given = x.tobytes() if x.size <= _MOST_COPIED else np.require(x, None, ["C", "A"]).ctypes
        return (
            out if self._native(plan, origin, given, rows, _by_reference(_start_of(out))) else None
        )
