"""Getting the rows of each chunk to the device while the chunk before it runs.

An accelerator keeps the data if there is room, and gathers the batches itself. On the CPU
kernel, a lone member's loop gathers each from the caller's own arrays, if those need no converting.
Otherwise the host gathers them, into two buffers in turn.
"""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from mlpfit.base.arrays import aligned, next_power_of_two
from mlpfit.base.types import AnyArray, Indices, PyTree, Rows, Shape
from mlpfit.kernel.gathering import MAX_ROWS, InPlace, Numbered
from mlpfit.kernel.xla import Kernel
from mlpfit.training.compiling import Program
from mlpfit.training.devices import Placement, is_out_of_memory
from mlpfit.training.feed.fields import SMALL_BYTES, Arrays, Dataset, Field
from mlpfit.training.feed.schedule import BatchSchedule, RowFormula, Span, bucket

Result = TypeVar("Result")
_NUMBER = np.dtype(np.int32)
_RESIDENT_SHARE = 0.4
"""The share of free device memory that data may take. Uploading needs twice its size at first."""
_LEAST_PADDED_ROWS = 2**13


@dataclass(eq=False)
class Chunk:
    """The batches that one compiled call works through.

    The call reads them after it has returned, and they may lie in a buffer that is used again. So
    they can only be borrowed, which leaves a record of whom to wait for.
    """

    _arrays: Arrays | Numbered
    """Each is `(capacity, width, ...)`, or `(members, capacity, width, ...)` if stacked. A loop
    that gathers for itself is given only the numbers of the rows."""
    rows: Indices
    """How many rows of each step are real, `(members, capacity)`."""
    steps: int
    """How many steps are in use. In some of them, some members may have no rows."""
    start: int = 0
    """The number of its first step in the run."""
    _reader: PyTree = None

    @property
    def width(self) -> int:
        """The rows that a lone member's batch has room for."""
        arrays = self._arrays
        first = arrays.numbers if isinstance(arrays, Numbered) else next(iter(arrays.values()))
        return int(first.shape[1])

    def lend(self, start: Callable[[Any], Result]) -> Result:
        """Start some work on the arrays. It is taken to read them until its result is ready."""
        self.reclaim()
        self._reader = start(self._arrays)
        return self._reader

    def keep(self) -> Arrays | Numbered:
        """The arrays for good. Its feed must then not be asked for a chunk in the same buffer."""
        return self._arrays

    def reclaim(self) -> None:
        """Wait until nothing reads the arrays."""
        if self._reader is not None:
            jax.block_until_ready(self._reader)
            self._reader = None

    def rows_within(self, steps: Indices) -> Indices:
        """`rows`, with only the first `steps` of each member left in it."""
        if min(steps.tolist()) >= self.steps:
            return self.rows
        return self.rows * (np.arange(self.rows.shape[1]) < steps[:, None])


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
    """The chunks of a schedule: gathered on a device, in the loop, or else on the host."""

    def __init__(
        self,
        schedule: BatchSchedule,
        placement: Placement,
        resident: "Resident | None",
        kernel: Kernel | None = None,
        *,
        stacked: bool,
    ) -> None:
        self._schedule, self._placement = schedule, placement
        self._members = (len(schedule.data),) if stacked else ()
        self._held = resident.hold(schedule) if resident else None
        if self._held:
            formula = schedule.formula
            if formula.listed is not None:  # As for the fields, so that few lengths are compiled.
                padding = bucket(len(formula.listed)) - len(formula.listed)
                formula = formula._replace(listed=np.pad(formula.listed, (0, padding)))
            self._formula = placement.put_all(formula)
        self._in_place = None
        arrays = {name: field.in_place for name, field in schedule.fields.items()}
        is_ready = all(own is not None and len(own) <= MAX_ROWS for own in arrays.values())
        if kernel and is_ready and not stacked:
            self._in_place = InPlace.of(arrays, kernel.threads)
        self._buffers: dict[tuple[int, Shape], Arrays] = {}
        self._latest: dict[int, Chunk] = {}
        """The chunk that lies in the buffers of each turn."""
        self._turn = 0

    @property
    def is_in_place(self) -> bool:
        """Whether a chunk is only the numbers of its rows."""
        return self._in_place is not None

    def chunks(self, spans: Iterable[Span]) -> Iterator[Chunk]:
        schedule, placement = self._schedule, self._placement
        for span in spans:
            shape = (*self._members, span.capacity, span.width)
            steps = schedule.rows(span), span.steps, span.start
            if self._held:  # The host sends only a position.
                sharding = placement.split(shape, len(shape) - 1)
                position = schedule.position(span)
                numbers = row_numbers(self._formula, position, shape=shape, sharding=sharding)
                yield Chunk(gather(self._held, numbers), *steps)
                continue
            if self._in_place:
                numbers = aligned(shape, _NUMBER)
                (numbers[: span.steps],) = schedule.drawn_row_numbers(span, span.steps)
                yield Chunk(Numbered(self._in_place, numbers), *steps)
                # While the first chunk runs, and before anyone has its results.
                for field in schedule.fields.values():
                    field.check()
                continue
            with placement.together():
                arrays = self._gather_on_host(span, shape)
            self._latest[self._turn] = Chunk(arrays, *steps)
            yield self._latest[self._turn]

    def _gather_on_host(self, span: Span, shape: Shape) -> Arrays:
        schedule, placement, fields = self._schedule, self._placement, self._schedule.fields
        self._turn = turn = 1 - self._turn
        if turn in self._latest:
            self._latest[turn].reclaim()
        if (turn, shape) not in self._buffers:
            self._buffers[turn, shape] = {
                name: aligned((*shape, *field.shape[1:]), field.dtype)
                for name, field in fields.items()
            }
        buffers = self._buffers[turn, shape]
        steps = span.capacity if placement.needs_fixed_loops else span.steps  # Those that are read.
        if placement.accelerated and schedule.has_formula:
            each = schedule.formula.row_numbers(schedule.position(span), steps, span.width)
        else:
            each = schedule.drawn_row_numbers(span, steps)
        for member, numbers in enumerate(each):
            if placement.spans_hosts:  # Leave the other hosts' rows unread.
                numbers = numbers * placement.local_rows(span.width)
            for name, field in fields.items():
                own = buffers[name][member] if self._members else buffers[name]
                flat = own.reshape(span.capacity * span.width, *field.shape[1:])
                field.read(numbers.ravel(), flat[: numbers.size])
        # On an accelerator, start the transfer now, while the chunk before is running.
        return placement.put_rows(buffers, len(shape) - 1, now=placement.accelerated)


class Resident:
    """The fields that a device has been given. It lives for one call, so it is never stale."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._arrays: dict[Field, jax.Array] = {}
        self._joined: dict[Hashable, Field] = {}
        self._ranks: dict[Hashable, int] = {}
        """The order in which data sets were first met. Every run joins them in that order."""
        self._has_run_out = False
        """Whether an upload ran out of memory. Another would take the room that streaming needs."""

    def join(self, data: Sequence[Dataset]) -> Sequence[Dataset]:
        """Data sets as rows of the same fields, so that one gather serves them all."""
        if all(own.fields is data[0].fields for own in data):
            return data
        keys = [tuple(field.identity for field in own.fields.values()) for own in data]
        by_key = {key: own.fields for key, own in zip(keys, data, strict=True)}
        if len(by_key) == 1:
            return data
        for key in by_key:
            self._ranks.setdefault(key, len(self._ranks))
        different = {key: by_key[key] for key in sorted(by_key, key=self._ranks.__getitem__)}
        fields = {}
        for name, first in data[0].fields.items():
            each = [own[name] for own in different.values()]
            shards = tuple(shard for field in each for shard in field.shards)
            whole = replace(first, shards=shards, shape=(sum(map(len, each)), *first.shape[1:]))
            fields[name] = self._joined.setdefault(whole.identity, whole)
        lengths = (len(next(iter(own.values()))) for own in different.values())
        start_of = dict(zip(different, accumulate(lengths, initial=0), strict=False))
        moved: dict[tuple[int, int], Rows] = {}  # The members of a fold go on sharing its rows.
        joined = []
        for key, own in zip(keys, data, strict=True):
            rows, start = own.rows, start_of[key]
            if isinstance(rows, range):
                rows = range(rows.start + start, rows.stop + start)
            elif (id(rows), start) in moved:
                rows = moved[id(rows), start]
            else:
                rows = moved[id(own.rows), start] = rows + start
            joined.append(Dataset(fields, rows))
        return joined

    def drop_joined_except(self, data: Sequence[Dataset]) -> None:
        """Let go of what earlier runs have joined, or each would leave its own copy of the rows."""
        in_use = {field for own in data for field in own.fields.values()}
        for identity, field in list(self._joined.items()):
            if field not in in_use:
                del self._joined[identity]
                self._arrays.pop(field, None)

    def hold(self, schedule: BatchSchedule) -> Arrays | None:
        """A schedule's fields on the device, or None if they are better streamed from the host."""
        placement, fields = self.placement, schedule.fields
        if not placement.accelerated:
            return None
        new = [field for field in fields.values() if field not in self._arrays]
        if new and self._has_run_out:
            return None
        size = sum(len(own) * own.row_bytes for own in new if not own.is_ready_on(placement))
        is_too_large = size > _RESIDENT_SHARE * placement.free_bytes()
        if placement.on_any_host(is_too_large or not schedule.has_formula):
            return None
        # Joining blocks is a program, which all hosts must run or none. So they agree before it.
        blocks = self._unless_memory_runs_out(lambda: [self._upload(field) for field in new])
        if blocks is None:
            return None
        arrays = self._unless_memory_runs_out(
            lambda: [own[0] if len(own) == 1 else jnp.concatenate(own) for own in blocks]
        )
        if arrays is None:
            return None
        self._arrays.update(zip(new, arrays, strict=True))
        return {name: self._arrays[field] for name, field in fields.items()}

    def _unless_memory_runs_out(self, make: Callable[[], Result]) -> Result | None:
        """The arrays once they are ready, or None on every host if any host has no room for them.

        JAX's figure of free memory leaves out what other programs have taken of a shared card.
        """
        with self.placement.together():
            try:
                arrays = make()
                for array in jax.tree.leaves(arrays):
                    array.block_until_ready()  # A device may report its failure only now.
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                arrays = None
        self._has_run_out = self.placement.on_any_host(arrays is None)
        if self._has_run_out:
            message = "The data is streamed, as uploading it ran out of memory."
            logging.getLogger("mlpfit").info(message)
            return None
        return arrays

    def _upload(self, field: Field) -> list[jax.Array]:
        """The field on the device, in blocks."""
        if len(field) * field.row_bytes > SMALL_BYTES:
            return list(field.blocks(self.placement))
        # Padded, so that a growing data set seldom compiles the gather again.
        length = max(_LEAST_PADDED_ROWS, next_power_of_two(len(field)))
        if length * field.row_bytes > SMALL_BYTES:
            length = bucket(len(field))
        padded = np.zeros((length, *field.shape[1:]), field.dtype)
        np.concatenate(list(field.blocks()), out=padded[: len(field)])
        return [self.placement.put(padded)]


# These are two programs, so that only the second is compiled again for data of another size.
@Program
def row_numbers(
    formula: RowFormula, position: AnyArray, shape: Shape, sharding: Sharding
) -> jax.Array:
    numbers = formula.row_numbers(position, *shape[-2:]).reshape(shape)
    return jax.lax.with_sharding_constraint(numbers, sharding)


@Program
def gather(arrays: Arrays, numbers: jax.Array) -> Arrays:
    return {name: array.at[numbers].get(mode="promise_in_bounds") for name, array in arrays.items()}
