"""The fields of a data set, such as `x`: in memory, on disk, in shards or on a device.

A field goes through its `Intake` before a device computes with it. A small one does so at once, and
a large one as its rows are read, so that it is never copied whole.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from weakref import WeakSet

import jax
import jax.numpy as jnp
import numpy as np

from mlpfit.base.arrays import FLOAT32, ElementRule, as_array, cast, checked
from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray, DataLike, Doubles, DType, Indices, Mask, Rows, Shape
from mlpfit.core.model import scale_inputs
from mlpfit.core.packing import is_key
from mlpfit.net.affine import Float32Scaling, Scaling, scaled_inputs
from mlpfit.training.compiling import Program
from mlpfit.training.devices import Placement

Arrays = dict[str, AnyArray]
SMALL_BYTES = 2**23
"""Up to this size a field is converted and checked at once."""
_BLOCK_BYTES = 2**27
_CACHED_BYTES = 2**18
_MEASURED_ROWS = 4096


@dataclass(frozen=True)
class Intake:
    """The way from a caller's values to the device's: a rule to meet, after any scaling."""

    rule: ElementRule
    scaling: Scaling | None = None

    def prepare(self, values: AnyArray, name: str, rows: Rows | None = None) -> AnyArray:
        """The values, scaled, checked and cast."""
        if self.scaling is None:
            return checked(values, name, self.rule, rows)
        return scaled_inputs(values, self.scaling, name, rows)

    def convert(self, values: AnyArray) -> AnyArray:
        """What `prepare` gives if all is well, and otherwise nonsense of the right dtype."""
        return cast(values if self.scaling is None else self.scaling(values), self.rule.dtype)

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
    intake: Intake | None = None
    """What its rows go through as they are read. With None, they are taken as they are."""

    def read(self, rows: Indices, out: AnyArray) -> None:
        """Gather rows into `out`."""
        array, intake = self.array, self.intake
        if intake is None:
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
    """All the rows of one field. `shape` and `dtype` are those that reading gives."""

    shards: tuple[Shard, ...]
    shape: Shape
    dtype: DType
    on_disk: bool = False

    @classmethod
    def of(cls, value: DataLike, name: str, placement: Placement, *, sharded: bool) -> "Field":
        """As the caller gave it, before it is `taken_in`."""
        parts = {f"{name}[{i}]": part for i, part in enumerate(value)} if sharded else {name: value}
        shards = tuple(Shard(key, as_data(part, key, placement)) for key, part in parts.items())
        first, shape = shards[0], shards[0].array.shape
        if sharded:
            for shard in shards:
                if not shard.array.shape or shard.array.shape[1:] != shape[1:]:
                    raise InputError(
                        f"{shard.name} has shape {shard.array.shape} and {first.name} has "
                        f"{shape}, but shards may differ only in their number of rows."
                    )
            shape = (sum(len(shard.array) for shard in shards), *shape[1:])
        dtype = np.result_type(*{shard.array.dtype for shard in shards})
        return cls(shards, shape, dtype, on_disk=any(map(_is_mapped, parts.values())))

    def taken_in(self, intake: Intake, row_shape: Shape, *, may_copy: bool = True) -> "Field":
        if not may_copy or math.prod(self.shape) * intake.rule.dtype.itemsize > SMALL_BYTES:
            shards = tuple(replace(shard, intake=intake) for shard in self.shards)
        else:
            arrays = [intake.prepare(_in_memory(shard.array), shard.name) for shard in self.shards]
            whole = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
            shards = (Shard(self.shards[0].name, np.ascontiguousarray(whole)),)
        return Field(shards, (len(self), *row_shape), intake.rule.dtype, self.on_disk)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @cached_property
    def identity(self) -> Hashable:
        """What two fields share if they read the same arrays in the same way."""
        return tuple((id(shard.array), shard.intake) for shard in self.shards)

    @cached_property
    def in_place(self) -> AnyArray | None:
        """All its rows, if they lie in memory as a batch has them. They may be unchecked."""
        (shard, *others), array = self.shards, self.shards[0].array
        if others or self.on_disk or type(array) is not np.ndarray or not array.flags.c_contiguous:
            return None
        is_ready = shard.intake is None or shard.intake.only_checks(array.dtype)
        return array.reshape(self.shape) if is_ready else None

    def check(self) -> None:
        """Check all the rows of a field that is `in_place`, unless that has been done."""
        (shard,) = self.shards
        if shard.intake is None or self in _checked:
            return
        length = max(1, _CACHED_BYTES // max(1, self.row_bytes))
        for start in range(0, len(self), length):
            rows = range(start, start + length)
            shard.intake.prepare(shard.array[start : rows.stop], shard.name, rows)
        _checked.add(self)

    def is_ready_on(self, placement: Placement) -> bool:
        """Whether those devices can use it where it lies, without a copy."""
        shard, *others = self.shards
        if others or shard.intake is None or not isinstance(shard.array, jax.Array):
            return False
        return placement.holds(shard.array) and shard.intake.only_checks(shard.array.dtype)

    def read(self, rows: Indices, out: AnyArray) -> None:
        """Fill the contiguous `out` with the rows of these numbers."""
        if len(self.shards) == 1:
            (shard,) = self.shards
            shard.read(rows, out.reshape(len(rows), *shard.array.shape[1:]))
            return
        order = np.argsort(rows, kind="stable")
        ordered = rows[order]
        bounds = np.searchsorted(ordered, self._starts)
        for i in np.flatnonzero(np.diff(bounds)):
            shard, part = self.shards[i], slice(bounds[i], bounds[i + 1])
            found = np.empty((part.stop - part.start, *shard.array.shape[1:]), out.dtype)
            shard.read(ordered[part] - self._starts[i], found)
            out[order[part]] = found.reshape(len(found), *self.shape[1:])

    def rows(self, numbers: Indices) -> AnyArray:
        """A new array of the rows of these numbers."""
        out = np.empty((len(numbers), *self.shape[1:]), self.dtype)
        self.read(numbers, out)
        return out

    def blocks(self, placement: Placement | None = None) -> Iterator[AnyArray]:
        """All rows in order and prepared, in pieces of bounded size, on the host or the devices."""
        for shard in self.shards:
            array, intake = shard.array, shard.intake
            # Cutting a device's array would copy it. But scaling is done on the host, in float64.
            stays_whole = isinstance(array, jax.Array) and not (intake and intake.scaling)
            length = max(1, len(array) if stays_whole else _BLOCK_BYTES // max(1, self.row_bytes))
            for start in range(0, len(array), length):
                block = array if stays_whole else array[start : start + length]
                if intake is not None:
                    # A device checks a large block many times faster than the host would.
                    if placement and not placement.spans_hosts and intake.only_checks(block.dtype):
                        block = placement.put(block)
                    block = intake.prepare(block, shard.name, range(start, len(array)))
                block = block.reshape(len(block), *self.shape[1:])
                yield placement.put(block) if placement else np.asarray(block)

    def repeated(self, times: AnyArray) -> Iterator[Doubles]:
        """The first rows as they were given, each so many times, in small blocks of float64."""
        for shard in self.shards:
            own, times = times[: len(shard.array)], times[len(shard.array) :]
            for start in range(0, len(own), _MEASURED_ROWS):
                rows = range(start, min(len(own), start + _MEASURED_ROWS))
                block = np.asarray(shard.array[rows.start : rows.stop], np.float64)
                checked(block, shard.name, rows=rows)
                if own[rows.start : rows.stop].any():
                    yield block.repeat(own[rows.start : rows.stop], axis=0)

    @cached_property
    def _starts(self) -> Indices:
        return np.cumsum([0, *(len(shard.array) for shard in self.shards)])


Fields = dict[str, Field]
_checked: WeakSet[Field] = WeakSet()


@dataclass(frozen=True, eq=False)
class Dataset:
    """Fields, and the numbers of those of their rows that belong to this data set."""

    fields: Fields
    rows: Rows

    def counting(self) -> Mask:
        """Which of the rows count. Those of weight 0 do not."""
        if "sample_weight" not in self.fields:
            return np.broadcast_to(True, len(self.rows))
        weights = np.concatenate(list(self.fields["sample_weight"].blocks()))
        return weights[np.asarray(self.rows)] != 0


def as_data(value: DataLike, name: str, placement: Placement) -> AnyArray:
    """An array of any dtype. A lazy one stays so, and a large one stays on its accelerator."""
    if type(value) is not np.ndarray and (
        _is_lazy(value)
        or (
            isinstance(value, jax.Array)
            and placement.accelerated
            and value.nbytes > SMALL_BYTES
            and value.is_fully_addressable
            and value.dtype.kind != "c"
        )
    ):
        return value
    return as_array(value, name)


def _is_lazy(value: object) -> bool:
    """Whether this is a matrix that makes its rows when it is indexed, as a large table's does.

    It says so by a method `whole`, which makes them all. A caller's sequence of rows may also have
    a shape and a dtype, and yet take no array as an index.
    """
    return hasattr(type(value), "whole")


def _in_memory(array: AnyArray) -> AnyArray:
    return array.whole() if _is_lazy(array) else np.asarray(array)


def _is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.filename is not None:
            return True
        array = array.base
    return False


def can_stay(value: object, placement: Placement) -> bool:
    """Whether `take_in_on_device` can handle this array. One of 64 bits needs the host."""
    return (
        placement.accelerated
        and not placement.spans_hosts
        and isinstance(value, jax.Array)
        and not isinstance(value, jax.core.Tracer)
        and value.is_fully_addressable
        and not is_key(value)
        and value.dtype.itemsize <= FLOAT32.itemsize
    )


def take_in_on_device(
    arrays: Arrays, intakes: Mapping[str, Intake], placement: Placement
) -> tuple[Arrays, Callable[[], None]]:
    """Scale and cast arrays on the accelerator that they lie on, in one compiled call.

    The second result raises if a value broke its rule. Until then only a flag comes to the host.
    """
    arrays = placement.put_all(arrays)
    scalers = {
        name: _scaler(scaling, placement) for name in arrays if (scaling := intakes[name].scaling)
    }
    rules = tuple((name, intakes[name].rule) for name in arrays)
    changed, is_sound = _convert(arrays, scalers, rules=rules)
    is_sound.copy_to_host_async()

    def check_values() -> None:
        if not np.asarray(is_sound):
            for name, array in arrays.items():
                intakes[name].prepare(np.asarray(array), name)  # It finds the place, and raises.

    return arrays | changed, check_values


@Program
def _convert(
    arrays: Arrays, scalers: dict[str, Float32Scaling], rules: tuple[tuple[str, ElementRule], ...]
) -> tuple[Arrays, jax.Array]:
    """Those of the arrays that change, and whether all meet their rules."""
    changed, verdicts = {}, []
    for name, rule in rules:
        values = given = arrays[name]
        if name in scalers:
            values = scale_inputs(scalers[name], values.astype(FLOAT32))
        converted = values.astype(rule.dtype)
        # As in `base.arrays.checked`, floats are judged after the cast and indices before it.
        verdicts.append(rule.accepts(converted if rule.dtype == FLOAT32 else values).all())
        if converted is not given:
            changed[name] = converted
    return changed, jnp.stack(verdicts).all()


@lru_cache(maxsize=16)
def _scaler(scaling: Scaling, placement: Placement) -> Float32Scaling:
    return placement.put_all(scaling.in_float32())
