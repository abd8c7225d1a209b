"""One field of a data set, such as `x`: in memory, on disk, in shards or on a device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mlpfit.base.arrays import Rule, as_array, checked
from mlpfit.base.errors import InputError
from mlpfit.base.types import Indices, Shape
from mlpfit.data.placement import Placement

SMALL_BYTES = 2**23
"""Up to this size a field is converted and checked at once. A larger one is never copied whole."""
_BLOCK_BYTES = 2**27
_CACHED_BYTES = 2**18


@dataclass(frozen=True, eq=False)
class Shard:
    name: str
    array: Any
    is_checked: bool = False

    def read(self, rows: Indices, rule: Rule, out: Any) -> None:
        """Gather rows into `out`. They are checked here, while they are in the cache."""
        array = self.array
        # `take` is the faster, but would copy the whole of an array that is not contiguous.
        is_ready = array.dtype == out.dtype and (self.is_checked or rule.prepare is None)
        if is_ready and type(array) is np.ndarray and array.flags.c_contiguous:
            length = len(rows) if self.is_checked else _CACHED_BYTES // max(1, out[:1].nbytes)
            for start in range(0, len(rows), length := max(1, length)):
                part = slice(start, start + length)
                array.take(rows[part], axis=0, out=out[part], mode="clip")
                if not self.is_checked:
                    checked(out[part], self.name, rule, rows[part])
        else:
            out[...] = checked(np.asarray(array[rows]), self.name, rule, rows)


@dataclass(frozen=True, eq=False)
class Field:
    shards: tuple[Shard, ...]
    rule: Rule
    row_shape: Shape
    on_disk: bool

    @cached_property
    def _starts(self) -> Indices:
        return np.cumsum([0, *(len(shard.array) for shard in self.shards)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def row_bytes(self) -> int:
        return int(np.prod(self.row_shape)) * self.rule.dtype.itemsize

    @property
    def on_device(self) -> bool:
        return any(isinstance(shard.array, jax.Array) for shard in self.shards)

    def read(self, rows: Indices, out: Any) -> None:
        """Fill the contiguous `out` with the rows of these numbers."""
        if len(self.shards) == 1:
            (shard,) = self.shards
            shard.read(rows, self.rule, out.reshape(len(rows), *shard.array.shape[1:]))
            return
        order = np.argsort(rows, kind="stable")
        ordered = rows[order]
        bounds = np.searchsorted(ordered, self._starts)
        for i in np.flatnonzero(np.diff(bounds)):
            shard, part = self.shards[i], slice(bounds[i], bounds[i + 1])
            found = np.empty((part.stop - part.start, *shard.array.shape[1:]), out.dtype)
            shard.read(ordered[part] - self._starts[i], self.rule, found)
            out[order[part]] = found.reshape(len(found), *self.row_shape)

    def blocks(self, placement: Placement | None = None) -> Iterator[Any]:
        """All rows in order and checked, in pieces of bounded size, on the host or the devices."""
        length = max(1, _BLOCK_BYTES // max(1, self.row_bytes))
        for shard in self.shards:
            total = len(shard.array)
            step = total if isinstance(shard.array, jax.Array) else length
            for start in range(0, total, step or 1):
                block = shard.array if step >= total else shard.array[start : start + step]
                # A device checks a large block many times faster than the host would.
                is_ready = block.dtype == self.rule.dtype and self.rule.prepare is None
                if placement and not placement.spans_hosts and is_ready:
                    block = placement.put(block)
                if not shard.is_checked:
                    block = checked(block, shard.name, self.rule, range(start, total))
                block = block.reshape(len(block), *self.row_shape)
                yield placement.put(block) if placement else np.asarray(block)


def as_data(value: Any, name: str, placement: Placement) -> Any:
    """An array of any dtype. A large one that lies on an accelerator is left there."""
    if (
        isinstance(value, jax.Array)
        and placement.accelerated
        and value.nbytes > SMALL_BYTES
        and value.is_fully_addressable
        and value.dtype.kind != "c"
    ):
        return value
    return as_array(value, name)


@dataclass(frozen=True, eq=False)
class Unchecked:
    """A field as the caller gave it, before its rule is known."""

    shards: tuple[Shard, ...]
    shape: Shape
    dtype: np.dtype[Any]
    on_disk: bool

    def under(self, rule: Rule, row_shape: Shape) -> Field:
        shards = self.shards
        if np.prod(self.shape) * rule.dtype.itemsize <= SMALL_BYTES:
            arrays = [checked(np.asarray(shard.array), shard.name, rule) for shard in shards]
            whole = np.concatenate(arrays) if len(arrays) > 1 else np.ascontiguousarray(arrays[0])
            shards = (replace(shards[0], array=whole, is_checked=True),)
        return Field(shards, rule, row_shape, self.on_disk)


def unchecked(value: Any, name: str, placement: Placement, *, sharded: bool) -> Unchecked:
    parts = {f"{name}[{i}]": part for i, part in enumerate(value)} if sharded else {name: value}
    shards = tuple(Shard(place, as_data(part, place, placement)) for place, part in parts.items())
    shape = shards[0].array.shape
    if sharded:
        for shard in shards:
            if not shard.array.shape or shard.array.shape[1:] != shape[1:]:
                raise InputError(
                    f"{shard.name} has shape {shard.array.shape} and {name}[0] has {shape}, but "
                    "shards may differ only in their number of rows."
                )
        shape = (sum(len(shard.array) for shard in shards), *shape[1:])
    dtype = np.result_type(*{shard.array.dtype for shard in shards})
    return Unchecked(shards, shape, dtype, any(map(_is_mapped, parts.values())))


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.filename is not None:
            return True
        array = array.base
    return False
