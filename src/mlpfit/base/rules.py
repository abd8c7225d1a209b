"""What the elements of an array may be. `base.arrays.checked` holds an array to a rule."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from mlpfit.base.types import AnyArray, DType

FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class Rule:
    """A condition on every element of an array, and the dtype that the array is kept in."""

    wanted: str
    """The condition in words, to follow "must be"."""
    accepts: Callable[[AnyArray], AnyArray]
    dtype: DType = FLOAT32


def _is_finite(values: AnyArray) -> AnyArray:
    xp = np if type(values) is np.ndarray else values.__array_namespace__()
    return xp.isfinite(values)


FINITE = Rule("a finite float32 number", _is_finite)
FINITE_OR_MASK = Rule("a finite float32 number, or -inf in a mask", lambda v: v < np.inf)
WEIGHT = Rule("a finite weight, 0 or more", lambda w: (w >= 0) & (w < np.inf))
PROBABILITY = Rule("from 0 to 1, for cross-entropy", lambda y: (y >= 0) & (y <= 1))


@lru_cache(maxsize=64)
def index_below(limit: int) -> Rule:
    """Whole numbers from 0 up to, but not, `limit`. They may be given as floats."""

    def accepts(index: AnyArray) -> AnyArray:
        if index.dtype.kind in "iu":
            return (index >= 0) & (index <= min(limit - 1, _greatest(index.dtype)))
        index = index.astype(np.promote_types(index.dtype, np.float32))
        return (index >= 0) & (index < limit) & (index == index.round())

    return Rule(f"a whole number from 0 to {limit - 1}", accepts, np.dtype(np.int32))


@cache
def within(dtype: DType) -> Rule:
    """Integers or booleans that a cast to `dtype` leaves as they are."""
    return Rule(f"within the range of {dtype}", lambda v: v.astype(dtype) == v, dtype)


@cache
def _greatest(dtype: DType) -> int:
    return int(np.iinfo(dtype).max)
