"""Turning what callers pass into checked arrays, with errors that name the faulty element."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import starmap
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from mlpfit.base.checks import FLOAT32_MAX
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray, ArrayLike, Doubles, DType, Floats, Rows, Shape

MAX_RANK = 32
_FLOATS = list[float]
_FEW_ELEMENTS = 32
FLOAT32 = np.dtype(np.float32)
ALIGNMENT = 64
"""JAX on a CPU uses an array in place if it starts at a multiple of this many bytes."""


@dataclass(frozen=True)
class ElementRule:
    """A condition on every element of an array, and the dtype that the array is kept in."""

    wanted: str
    """The condition in words, to follow "must be"."""
    accepts: Callable[[AnyArray], AnyArray]
    dtype: DType = FLOAT32


def _is_finite(values: AnyArray) -> AnyArray:
    xp = np if type(values) is np.ndarray else values.__array_namespace__()
    return xp.isfinite(values)


FINITE = ElementRule("a finite float32 number", _is_finite)
FINITE_OR_MASK = ElementRule("a finite float32 number, or -inf in a mask", lambda v: v < np.inf)
WEIGHT = ElementRule("a finite weight, 0 or more", lambda w: (w >= 0) & (w < np.inf))
PROBABILITY = ElementRule("from 0 to 1, for cross-entropy", lambda y: (y >= 0) & (y <= 1))


@lru_cache(maxsize=64)
def index_below(limit: int) -> ElementRule:
    """Whole numbers from 0 up to, but not, `limit`. They may be given as floats."""

    def accepts(index: AnyArray) -> AnyArray:
        if index.dtype.kind in "iu":
            return (index >= 0) & (index <= min(limit - 1, _greatest(index.dtype)))
        index = index.astype(np.promote_types(index.dtype, np.float32))
        return (index >= 0) & (index < limit) & (index == index.round())

    return ElementRule(f"a whole number from 0 to {limit - 1}", accepts, np.dtype(np.int32))


@cache
def within(dtype: DType) -> ElementRule:
    """Integers or booleans that a cast to `dtype` leaves as they are."""
    return ElementRule(f"within the range of {dtype}", lambda v: v.astype(dtype) == v, dtype)


@cache
def _greatest(dtype: DType) -> int:
    return int(np.iinfo(dtype).max)


def as_array(value: ArrayLike, name: str) -> NDArray[Any]:
    """`value` as a real-valued NumPy array of any dtype. An array is not copied."""
    if type(value) is np.ndarray and value.dtype.kind in "fiub":
        return value
    if isinstance(value, list):
        packed = pack_floats(value)
        if packed is not None:
            return packed
    if isinstance(value, Iterator):
        raise InputError(
            f"{name} is {quote(value)}, which can be read only once, but must be an array or a "
            "list. To train on a stream of batches, give each to Trainer.step."
        )
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise InputError(f"{_place(name, np.argwhere(value.mask)[0])} is masked, not a number.")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:  # The first is for JAX's random keys.
        if isinstance(error, ValueError):
            _find_fault(value, name)
        raise InputError(f"{name} cannot be read as an array: {error}") from None
    if array.dtype.kind in "fiub" or np.can_cast(array.dtype, np.float32):
        return array
    if array.dtype.kind in "OUS":
        _find_fault(value if isinstance(value, list | tuple) else array.tolist(), name)
        return array.astype(np.float64)
    raise InputError(f"{name} has dtype {array.dtype}, but must hold real numbers.")


def checked(
    array: AnyArray,
    name: str,
    rule: ElementRule = FINITE,
    rows: Rows | None = None,
    *,
    quoting: AnyArray | None = None,
) -> AnyArray:
    """An array in the rule's dtype, once every element is known to meet the rule.

    An error is about the caller's own data. So where `array` is a selection from that, `rows` has
    the rows' original numbers, and where it was computed from that, `quoting` has the originals.
    """
    # Floats are judged after the cast, which may overflow, and indices before it, which may wrap.
    judged = cast(array, FLOAT32) if rule.dtype == FLOAT32 else array
    accepted = rule.accepts(judged)
    if _all(accepted):
        return judged.astype(rule.dtype, copy=False)
    index = np.unravel_index(int(accepted.argmin()), array.shape)
    place = _place(name, index if rows is None else (rows[index[0]], *index[1:]))
    found = array[index] if quoting is None else quoting[index]
    raise InputError(f"{place} is {found.item()}, but must be {rule.wanted}.")


def cast(array: AnyArray, dtype: DType) -> AnyArray:
    """The array in that dtype, with no warning for what does not fit: `checked` reports that."""
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype)


def as_floats(value: ArrayLike, name: str) -> Floats:
    """`value` as finite float32 numbers."""
    array = as_array(value, name)
    # For the single rows of an RL loop, this is several times faster than any ufunc.
    if array.size <= _FEW_ELEMENTS and math.hypot(*array.ravel().tolist()) < FLOAT32_MAX:
        return array.astype(FLOAT32, copy=False)
    return checked(array, name)


def is_shards(value: object) -> bool:
    """Whether `value` is a list of matrices, which stand for their rows one after another."""
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(getattr(shard, "ndim", 0) == 2 for shard in value)
    )


def read_only(array: AnyArray, dtype: DType = FLOAT32) -> AnyArray:
    """A contiguous copy that cannot be made writable again."""
    content = array.astype(dtype, copy=False).tobytes()
    return np.frombuffer(content, dtype).reshape(array.shape)


def aligned(shape: Shape, dtype: DType, memory: AnyArray | None = None) -> AnyArray:
    """An array of any values that JAX can use in place. `memory` has `ALIGNMENT` bytes to spare."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8) if memory is None else memory
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def next_power_of_two(size: int) -> int:
    """The least that is at least `size`."""
    return 1 << (size - 1).bit_length()


def _all(mask: AnyArray) -> bool:
    """NumPy counts several times faster than it reduces, on arrays the size of a batch."""
    if type(mask) is np.ndarray:
        return int(np.count_nonzero(mask)) == mask.size
    return mask.all()


def pack_floats(values: list[ArrayLike]) -> Doubles | None:
    """Read a list of floats, or of rows of them, at two or three times `np.array`'s speed.

    It gives None for any other list, and for a flat one with a boolean in it.
    """
    first = values[0] if values else None
    with suppress(struct.error, msgspec.ValidationError, TypeError, OverflowError):
        if type(first) is float:
            floats = msgspec.convert(values, _FLOATS)
            return np.frombuffer(struct.pack(f"{len(floats)}d", *floats))
        if type(first) is list and float in map(type, first) and set(map(type, values)) == {list}:
            rows = starmap(struct.Struct(f"{len(first)}d").pack, values)
            return np.frombuffer(b"".join(rows)).reshape(len(values), -1)
    return None


def _find_fault(value: ArrayLike, place: str, depth: int = 0) -> Shape:
    """Raise for the first element that is ragged or no number; otherwise give the shape."""
    if depth > MAX_RANK:
        raise InputError(f"{place} is nested more than {MAX_RANK} deep.")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        if hasattr(value, "__float__"):
            with suppress(TypeError, ValueError, OverflowError):
                float(value)
                return ()
        raise InputError(f"{place} is {quote(value)}, but must be a finite number.")
    first: Shape = ()
    for i, element in enumerate(value):
        shape = _find_fault(element, f"{place}[{i}]", depth + 1)
        if i == 0:
            first = shape
        elif shape != first:
            raise InputError(
                f"{place}[{i}] has {_describe(shape)}, but {place}[0] has {_describe(first)}."
            )
    return (len(value), *first)


def _describe(shape: Shape) -> str:
    if not shape:
        return "a bare number"
    return f"length {shape[0]}" if len(shape) == 1 else f"shape {shape}"


def _place(name: str, index: Iterable[object]) -> str:
    return name + "".join(f"[{i}]" for i in index)
