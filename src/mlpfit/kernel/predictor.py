"""The kernel on NumPy's arrays. It needs no JAX and keeps no state, so it is safe in forks."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from mlpfit.base.arrays import FLOAT32
from mlpfit.base.types import Floats
from mlpfit.kernel import library

_MOST_COPIED = 4096
"""Copying so many floats takes less time than asking NumPy where they are."""
_by_reference = ctypes.byref
_start_of: Callable[..., ctypes.c_char] = ctypes.c_char.from_buffer


class Predictor:
    """One stack of layers on one instruction set."""

    def __init__(self, instruction_set: str, records: library.Records) -> None:
        loaded = library.load()
        self._native = loaded.exports.mlpfit_predict
        self._header = loaded.routines[instruction_set], len(records)
        self._records, self._outputs = records.tobytes(), int(records["units"][-1])

    def with_weights(self, arrays: Sequence[Floats]) -> Callable[[Floats], Floats | None]:
        """A function of float32 `(in,)` or `(rows, in)`. It gives None unless all is finite.

        `arrays` are each layer's bias, if it has one, and then its kernel.
        """
        held = [np.ascontiguousarray(array, FLOAT32) for array in arrays]
        words = *self._header, *(array.ctypes.data for array in held)
        return partial(self._predict, struct.pack(f"{len(words)}P", *words), held)

    def _predict(self, plan: bytes, held: object, x: Floats) -> Floats | None:
        """`held` keeps alive the arrays whose addresses are in the `plan`."""
        if x.ndim == 1:
            rows, out = 1, np.empty(self._outputs, FLOAT32)
        else:
            rows, out = len(x), np.empty((len(x), self._outputs), FLOAT32)
        # One row takes under a microsecond, so each argument is one that ctypes need not convert.
        given = x.tobytes() if x.size <= _MOST_COPIED else np.require(x, None, ["C", "A"]).ctypes
        if rows and self._native(plan, self._records, given, rows, _by_reference(_start_of(out))):
            return out
        return None
