"""Getting the rows of each chunk to the device while the chunk before it runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from mlpfit.base.types import AnyArray, DType, Indices, Mask, PyTree, Shape
from mlpfit.training.feed import hosts
from mlpfit.training.feed.placement import Placement
from mlpfit.training.feed.resident import DeviceGather, Resident
from mlpfit.training.feed.timetable import Span, Timetable, is_within_formula

Result = TypeVar("Result")
Arrays = dict[str, AnyArray]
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
    steps: int
    """How many steps are in use. In some of them, some members may have no rows."""

    def first_steps(self, steps: Indices) -> "Chunk":
        """The chunk with only the first `steps` of each member left in it."""
        is_kept = np.arange(self.rows.shape[1]) < steps[:, None]
        return Chunk(self.batches, self.rows * is_kept, int(steps.max()))

    def for_members(self, chosen: Mask) -> "Chunk":
        """The chunk with no steps left for the other members."""
        return self if chosen.all() else self._replace(rows=self.rows * chosen[:, None])


def overlap(
    chunks: Iterator[Chunk], start: Callable[[Chunk], Result], *, ahead: bool
) -> Iterator[tuple[Chunk, Result]]:
    """Start each chunk, and gather the next before handing over the unfinished result.

    With `ahead` the next is started too, so the device has work while the caller reads. A chunk is
    good until the next is asked for.
    """
    chunk = next(chunks, None)
    if chunk is None:
        return
    result = start(chunk)
    for upcoming in chunks:
        if ahead:
            early = start(upcoming)
            yield chunk, result
            chunk, result = upcoming, early
        else:
            yield chunk, result
            chunk, result = upcoming, start(upcoming)
    yield chunk, result


class Feed:
    """The source of a timetable's chunks.

    They are gathered on the device if the data is there, and else into two host buffers in turn.
    """

    def __init__(
        self,
        timetable: Timetable,
        placement: Placement,
        resident: Resident | None,
        *,
        stacked: bool,
    ) -> None:
        self._timetable = timetable
        self._fields = timetable.fields
        self._placement = placement
        self._members = (len(timetable.batchings),) if stacked else ()
        arrays = resident.hold(self._fields) if resident else None
        self._on_device = DeviceGather(arrays, timetable, placement) if arrays else None
        self._buffers: dict[tuple[int, Shape], Arrays] = {}
        self._latest: dict[int, Batches] = {}
        """What each turn's buffers were last filled with."""
        self._turn = 0

    def chunks(self, spans: Iterable[Span]) -> Iterator[Chunk]:
        for span in spans:
            shape = (*self._members, span.capacity, span.width)
            if self._on_device:
                batches = Batches(self._on_device.batches(span, shape))
            else:
                with hosts.together(self._placement):
                    batches = self._gather_on_host(span, shape)
            yield Chunk(batches, self._timetable.rows(span), span.steps)

    def _gather_on_host(self, span: Span, shape: Shape) -> Batches:
        buffers = self._next_buffers(shape)
        for member, numbers in enumerate(self._row_numbers(span)):
            if self._placement.spans_hosts:  # Leave the other hosts' rows unread.
                numbers = numbers * self._placement.local_rows(span.width)
            for name, field in self._fields.items():
                own = buffers[name][member] if self._members else buffers[name]
                flat = own.reshape(span.capacity * span.width, *field.row_shape)
                field.read(numbers.ravel(), flat[: numbers.size])
        # On an accelerator, start the transfer now, while the chunk before is running.
        placed = self._placement.put_rows(buffers, len(shape) - 1, now=self._placement.accelerated)
        self._latest[self._turn] = Batches(placed)
        return self._latest[self._turn]

    def _row_numbers(self, span: Span) -> Sequence[Indices]:
        """Each member's, for the steps that the loop reads. A fixed one reads them all."""
        timetable = self._timetable
        steps = span.capacity if self._placement.needs_fixed_loops else span.steps
        if self._placement.accelerated and is_within_formula(self._fields):
            return timetable.formula.row_numbers(timetable.position(span), steps, span.width)
        return timetable.drawn_row_numbers(span, steps)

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


def _aligned(shape: Shape, dtype: DType) -> AnyArray:
    size = prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
