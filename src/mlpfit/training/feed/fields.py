"""One field of a data set, such as `x`: in memory, on disk, in shards or on a device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from mlpfit.base.arrays import as_array, cast, checked
from mlpfit.base.blocks import Expanding
from mlpfit.base.errors import InputError
from mlpfit.base.rules import Rule
from mlpfit.base.types import (
    AnyArray,
    ArrayLike,
    DataLike,
    Doubles,
    DType,
    Indices,
    Rows,
    Shape,
)
from mlpfit.net.affine import Scaling, scaled_inputs
from mlpfit.training.feed.placement import Placement

SMALL_BYTES = 2**23
"""Up to this size a field is converted and checked at once. A larger one is never copied whole."""
_BLOCK_BYTES = 2**27
_CACHED_BYTES = 2**18
_MEASURED_ROWS = 4096


@dataclass(frozen=True)
class Intake:
    """The way from a caller's values to the device's: a rule to meet, after any scaling."""

    rule: Rule
    scaling: Scaling | None = None

    def prepare(self, values: AnyArray, name: str, rows: Rows | None = None) -> AnyArray:
        """The values, scaled, checked and cast."""
        if self.scaling is None:
            return checked(values, name, self.rule, rows)
        return scaled_inputs(values, self.scaling, name, rows)

    def convert(self, values: AnyArray) -> AnyArray:
        """What `prepare` gives if all is well, and otherwise nonsense of the right dtype."""
        if self.scaling is not None:
            values = self.scaling(values)
        return cast(values, self.rule.dtype)

    @cached_property
    def needs_doubles(self) -> bool:
        """Whether float32 would be too coarse for the scaling."""
        return self.scaling is not None and bool(self.scaling.coarse_inputs())

    def only_checks(self, dtype: DType) -> bool:
        """Whether values of this dtype pass unchanged."""
        return self.scaling is None and dtype == self.rule.dtype


@dataclass(frozen=True, eq=False)
class Shard:
    """One array that holds a field's rows, or a stretch of them."""

    name: str
    array: AnyArray
    is_ready: bool = False
    """Whether it has been through its `Intake`."""
    intake: Intake | None = None
    """In place of its field's, where that joins data sets that are scaled each in its own way."""

    def read(self, rows: Indices, intake: Intake, out: AnyArray) -> None:
        """Gather rows into `out`."""
        array, intake = self.array, self.intake or intake
        if self.is_ready:
            array.take(rows, axis=0, out=out, mode="clip")
            return
        # `take` is the faster, but would copy the whole of an array that is not contiguous.
        is_contiguous = type(array) is np.ndarray and array.flags.c_contiguous
        if not (is_contiguous and intake.only_checks(array.dtype)):
            out[...] = intake.prepare(np.asarray(array[rows]), self.name, rows)
            return
        # A piece at a time, so that it is checked while it is in the cache.
        length = max(1, _CACHED_BYTES // max(1, out[:1].nbytes))
        for start in range(0, len(rows), length):
            piece = slice(start, start + length)
            array.take(rows[piece], axis=0, out=out[piece], mode="clip")
            checked(out[piece], self.name, intake.rule, rows[piece])


@dataclass(frozen=True, eq=False)
class Field:
    """All the rows of one field, which are prepared as they are read."""

    shards: tuple[Shard, ...]
    intake: Intake
    row_shape: Shape
    on_disk: bool

    @cached_property
    def _starts(self) -> Indices:
        return np.cumsum([0, *(len(shard.array) for shard in self.shards)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def dtype(self) -> DType:
        return self.intake.rule.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @property
    def on_device(self) -> bool:
        return any(isinstance(shard.array, jax.Array) for shard in self.shards)

    def is_ready_on(self, placement: Placement) -> bool:
        """Whether those devices can use it where it lies, without a copy."""
        shard, *others = self.shards
        return (
            not others
            and isinstance(shard.array, jax.Array)
            and placement.holds(shard.array)
            and (shard.intake or self.intake).only_checks(shard.array.dtype)
        )

    def read(self, rows: Indices, out: AnyArray) -> None:
        """Fill the contiguous `out` with the rows of these numbers."""
        if len(self.shards) == 1:
            (shard,) = self.shards
            shard.read(rows, self.intake, out.reshape(len(rows), *shard.array.shape[1:]))
            return
        order = np.argsort(rows, kind="stable")
        ordered = rows[order]
        bounds = np.searchsorted(ordered, self._starts)
        for i in np.flatnonzero(np.diff(bounds)):
            shard, part = self.shards[i], slice(bounds[i], bounds[i + 1])
            found = np.empty((part.stop - part.start, *shard.array.shape[1:]), out.dtype)
            shard.read(ordered[part] - self._starts[i], self.intake, found)
            out[order[part]] = found.reshape(len(found), *self.row_shape)

    def rows(self, numbers: Indices) -> AnyArray:
        """A new array of the rows of these numbers."""
        out = np.empty((len(numbers), *self.row_shape), self.dtype)
        self.read(numbers, out)
        return out

    def blocks(self, placement: Placement | None = None) -> Iterator[AnyArray]:
        """All rows in order and prepared, in pieces of bounded size, on the host or the devices."""
        for shard in self.shards:
            intake = shard.intake or self.intake
            for rows, block in self._pieces_of(shard.array, intake):
                # A device checks a large block many times faster than the host would.
                if placement and not placement.spans_hosts and intake.only_checks(block.dtype):
                    block = placement.put(block)
                if not shard.is_ready:
                    block = intake.prepare(block, shard.name, rows)
                block = block.reshape(len(block), *self.row_shape)
                yield placement.put(block) if placement else np.asarray(block)

    def _pieces_of(self, array: AnyArray, intake: Intake) -> Iterator[tuple[range, AnyArray]]:
        # Cutting it would copy it. But scaling is done on the host, in float64.
        if isinstance(array, jax.Array) and len(array) and intake.scaling is None:
            yield range(len(array)), array
            return
        length = max(1, _BLOCK_BYTES // max(1, self.row_bytes))
        for start in range(0, len(array), length):
            yield range(start, len(array)), array[start : start + length]


Fields = dict[str, Field]


@dataclass(frozen=True, eq=False)
class GivenField:
    """A field as the caller gave it, before its `Intake` is known."""

    shards: tuple[Shard, ...]
    shape: Shape
    dtype: DType
    on_disk: bool

    @classmethod
    def of(cls, value: DataLike, name: str, placement: Placement, *, sharded: bool) -> "GivenField":
        parts = {f"{name}[{i}]": part for i, part in enumerate(value)} if sharded else {name: value}
        shards = tuple(Shard(key, as_data(part, key, placement)) for key, part in parts.items())
        shape = _joint_shape(shards) if sharded else shards[0].array.shape
        dtype = np.result_type(*{shard.array.dtype for shard in shards})
        return cls(shards, shape, dtype, on_disk=any(map(_is_mapped, parts.values())))

    def taken_in(self, intake: Intake, row_shape: Shape) -> Field:
        shards = self.shards
        if math.prod(self.shape) * intake.rule.dtype.itemsize <= SMALL_BYTES:
            arrays = [intake.prepare(np.asarray(shard.array), shard.name) for shard in shards]
            whole = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
            shards = (Shard(shards[0].name, np.ascontiguousarray(whole), is_ready=True),)
        return Field(shards, intake, row_shape, self.on_disk)

    def chosen_rows(self, chosen: AnyArray) -> Iterator[Doubles]:
        """The first rows, each as often as it is chosen, in small blocks with all their digits."""
        for shard in self.shards:
            own, chosen = chosen[: len(shard.array)], chosen[len(shard.array) :]
            for start in range(0, len(own), _MEASURED_ROWS):
                rows = range(start, min(len(own), start + _MEASURED_ROWS))
                block = np.asarray(shard.array[rows.start : rows.stop], np.float64)
                checked(block, shard.name, rows=rows)
                if own[rows.start : rows.stop].any():
                    yield block.repeat(own[rows.start : rows.stop], axis=0)


def as_data(value: ArrayLike, name: str, placement: Placement) -> AnyArray:
    """An array of any dtype. A large one that lies on an accelerator is left there."""
    if isinstance(value, Expanding):  # The table recipe's own. Rows are made as they are read.
        return value
    if (
        isinstance(value, jax.Array)
        and placement.accelerated
        and value.nbytes > SMALL_BYTES
        and value.is_fully_addressable
        and value.dtype.kind != "c"
    ):
        return value
    return as_array(value, name)


def _joint_shape(shards: tuple[Shard, ...]) -> Shape:
    first = shards[0]
    for shard in shards:
        if not shard.array.shape or shard.array.shape[1:] != first.array.shape[1:]:
            raise InputError(
                f"{shard.name} has shape {shard.array.shape} and {first.name} has "
                f"{first.array.shape}, but shards may differ only in their number of rows."
            )
    return (sum(len(shard.array) for shard in shards), *first.array.shape[1:])


def _is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.filename is not None:
            return True
        array = array.base
    return False
