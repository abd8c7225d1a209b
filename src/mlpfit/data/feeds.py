"""Getting the rows of each chunk to the device while the chunk before it runs."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mlpfit.base.types import AnyArray, DType, Indices, Mask, PyTree, Shape
from mlpfit.data import hosts
from mlpfit.data.batching import ChunkIndex, bucket
from mlpfit.data.fields import SMALL_BYTES, Field, Fields
from mlpfit.data.placement import Placement

Result = TypeVar("Result")
Arrays = dict[str, AnyArray]
_RESIDENT_SHARE = 0.4
"""Of the free device memory. Uploading in blocks needs twice the data's size for a moment."""
_MAX_RESIDENT_ROWS = 2**31
"""On the device, row numbers are int32."""
_LEAST_PADDED_ROWS = 2**13
_ALIGNMENT = 64
"""JAX on a CPU uses an array in place if it starts at a multiple of this many bytes."""


class Batches:
    """Arrays `(capacity, width, ...)`, or `(members, capacity, width, ...)` if stacked.

    A compiled call reads them after it has returned, and they may lie in a buffer that is used
    again. So they can only be borrowed, which leaves a record of whom to wait for.
    """

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self._reader: PyTree = None

    def lend(self, start: Callable[[Arrays], Result]) -> Result:
        """Start some work on the arrays. It is taken to read them until its result is ready."""
        self.reclaim()
        self._reader = start(self._arrays)
        return self._reader

    def reclaim(self) -> None:
        """Wait until nothing reads the arrays."""
        if self._reader is not None:
            jax.block_until_ready(self._reader)
            self._reader = None


class Chunk(NamedTuple):
    """The batches that one compiled call works through."""

    batches: Batches
    rows: Indices
    """How many rows of each step are real, `(members, capacity)`."""

    @property
    def steps(self) -> Indices:
        """How many steps each member has."""
        return np.count_nonzero(self.rows, axis=1)

    def first_steps(self, steps: Indices) -> "Chunk":
        """The chunk with only the first `steps` of each member left in it."""
        is_kept = np.arange(self.rows.shape[1]) < steps[:, None]
        return Chunk(self.batches, self.rows * is_kept)

    def for_members(self, chosen: Mask) -> "Chunk":
        """The chunk with no steps left for the other members."""
        return Chunk(self.batches, self.rows * chosen[:, None])


class Resident:
    """The fields that have been put on a device. It lives for one call, so is never stale."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._arrays: dict[Field, jax.Array] = {}

    def hold(self, fields: Fields) -> dict[str, jax.Array] | None:
        """The fields on the device, or None if they are better streamed from the host."""
        if not self.placement.accelerated:
            return None
        new = [field for field in fields.values() if field not in self._arrays]
        size = sum(len(field) * field.row_bytes for field in new if not field.on_device)
        is_too_large = size > _RESIDENT_SHARE * self.placement.free_bytes()
        is_too_long = any(len(field) >= _MAX_RESIDENT_ROWS for field in new)
        if any(hosts.on_any_host(self.placement, is_too_large, is_too_long)):
            return None
        with hosts.together(self.placement):
            self._arrays.update({field: self._upload(field) for field in new})
        return {name: self._arrays[field] for name, field in fields.items()}

    def _upload(self, field: Field) -> jax.Array:
        if len(field) * field.row_bytes > SMALL_BYTES:
            blocks = list(field.blocks(self.placement))
            return blocks[0] if len(blocks) == 1 else jnp.concatenate(blocks)
        # Padded, so that a growing data set seldom compiles the gather again.
        length = max(_LEAST_PADDED_ROWS, 1 << (len(field) - 1).bit_length())
        if length * field.row_bytes > SMALL_BYTES:
            length = bucket(len(field))
        padded = np.zeros((length, *field.row_shape), field.dtype)
        np.concatenate(list(field.blocks()), out=padded[: len(field)])
        return self.placement.put(padded)


class Feed:
    """The source of a run's chunks.

    They are gathered on the device if the data is there, and else into two host buffers in turn.
    """

    def __init__(
        self, fields: Fields, placement: Placement, resident: Resident | None, *, stacked: bool
    ) -> None:
        self._fields = fields
        self._placement = placement
        self._stacked = stacked
        self._on_device = resident.hold(fields) if resident else None
        self._buffers: dict[tuple[int, Shape], Arrays] = {}
        self._latest: dict[int, Batches] = {}
        """What each turn's buffers were last filled with."""
        self._turn = 0

    def overlap(
        self, indexes: Sequence[Iterator[ChunkIndex]], start: Callable[[Chunk], Result]
    ) -> Iterator[tuple[Chunk, Result]]:
        """Start each chunk, and gather the next before handing over the unfinished result.

        `indexes` has an iterator for each member. A chunk is good until the next is asked for.
        """
        chunks = map(self._gather, zip_longest(*indexes))
        chunk = next(chunks, None)
        while chunk is not None:
            result = start(chunk)
            upcoming = next(chunks, None)
            yield chunk, result
            chunk = upcoming

    def _gather(self, indexes: Sequence[ChunkIndex | None]) -> Chunk:
        """One chunk for all members. Those that have run out of steps have None."""
        present = {member: index for member, index in enumerate(indexes) if index is not None}
        first = next(iter(present.values()))
        members, capacity, width = len(indexes), first.capacity, first.numbers.shape[1]
        rows: AnyArray = np.zeros((members, capacity), np.int32)
        for member, index in present.items():
            rows[member, : len(index.rows)] = index.rows

        numbers = first.numbers
        if self._stacked or self._placement.accelerated:  # A fixed loop reads every step.
            numbers = np.zeros((members, capacity, width), np.int32 if self._on_device else np.intp)
            for member, index in present.items():
                numbers[member, : len(index.rows)] = index.numbers
        shape = (members, capacity, width) if self._stacked else (capacity, width)
        if self._on_device:
            placed = self._placement.put_rows({"numbers": numbers.reshape(shape)}, len(shape) - 1)
            return Chunk(Batches(_gather_on_device(self._on_device, placed["numbers"])), rows)
        with hosts.together(self._placement):
            return Chunk(self._gather_on_host(numbers, shape), rows)

    def _gather_on_host(self, numbers: Indices, shape: Shape) -> Batches:
        if self._placement.spans_hosts:  # Leave the other hosts' rows unread.
            numbers = numbers * self._placement.local_rows(shape[-1])
        buffers = self._next_buffers(shape)
        for name, field in self._fields.items():
            flat = buffers[name].reshape(math.prod(shape), *field.row_shape)
            field.read(numbers.ravel(), flat[: numbers.size])
        # On an accelerator, start the transfer now, while the chunk before is running.
        placed = self._placement.put_rows(buffers, len(shape) - 1, now=self._placement.accelerated)
        self._latest[self._turn] = Batches(placed)
        return self._latest[self._turn]

    def _next_buffers(self, shape: Shape) -> Arrays:
        """The other buffers, once they are free to be filled."""
        self._turn = 1 - self._turn
        if self._turn in self._latest:
            self._latest[self._turn].reclaim()
        if (self._turn, shape) not in self._buffers:
            self._buffers[self._turn, shape] = {
                name: _aligned((*shape, *field.row_shape), field.dtype)
                for name, field in self._fields.items()
            }
        return self._buffers[self._turn, shape]


@jax.jit
def _gather_on_device(arrays: dict[str, jax.Array], numbers: jax.Array) -> dict[str, jax.Array]:
    return {name: array.at[numbers].get(mode="promise_in_bounds") for name, array in arrays.items()}


def _aligned(shape: Shape, dtype: DType) -> AnyArray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
