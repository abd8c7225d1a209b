"""Which rows each member of a run takes in each step, and which steps make up each chunk.

A chunk is what one compiled call works through. It should stay in the cache, and end in well under
a second, for Ctrl-C and time limits.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlpfit.base.arrays import next_power_of_two
from mlpfit.base.types import AnyArray, Indices
from mlpfit.training.devices import Placement
from mlpfit.training.feed import shuffling
from mlpfit.training.feed.fields import Dataset
from mlpfit.training.feed.shuffling import Order, Shuffler

CPU_BYTES, CPU_FLOPS, _CPU_STEPS = 2**23, 2e10, 1024
"""The most that one chunk may hold and do."""
_DEVICE_BYTES, _DEVICE_FLOPS, _DEVICE_STEPS = 2**28, 1e12, 256
_STACKED_BYTES = 2**30
"""Each member has batches of its own, so on an accelerator a chunk of many may be larger."""
_SHARE_OF_DEVICE = 1 / 16
"""Three chunks can be there at once: one that is read, one that runs and one that waits."""
_ROWS_A_MEMBER = 2**17
"""An accelerator gathers a chunk's whole capacity. Wide batches need no great one to be fast."""
_FLOPS_A_WEIGHT_AND_ROW = 6
_FLOPS_A_WEIGHT_UPDATE = 100
"""More than its arithmetic, as an update is bound by memory."""
UNROLL = 4
"""The steps in one turn of an accelerator's loop. Four take twice as long to compile as one."""
_FIXED_LENGTHS = (1, UNROLL, 32, 128)
"""A fixed loop pays for its empty steps, but each length is compiled anew. So there are a few."""
_SHORT_STACKS = (UNROLL, 32)
"""Capacities that spare a sweep with short epochs the gathering of batches that it never reads."""
_MOST_EMPTY_SHARE = 1 / 8
"""The share of the steps between two pauses that may be empty before a shorter loop is compiled."""
_LEAN_GAIN, _BYTES_TO_DRAW_A_ROW = 16, 32
"""A chunk whose rows are not copied may be so many times as long, but their order takes memory."""
_FIRST_ROWS = 2**15
"""A first chunk that starts soon has one epoch, or this many rows if that is more."""
_ALWAYS_PADDED = 4096
"""Up to this batch size, the compiled width does not depend on the data at all."""


def flops_a_step(weights: int, rows: int) -> int:
    return weights * (_FLOPS_A_WEIGHT_AND_ROW * rows + _FLOPS_A_WEIGHT_UPDATE)


def bucket(size: int) -> int:
    """The next of 8, 12, 16, 24, 32, 48, ..., so that few shapes are ever compiled."""
    if size <= 8:
        return 8
    power = next_power_of_two(size)
    three_quarters = power * 3 // 4
    return three_quarters if size <= three_quarters else power


def padded_width(rows: int, batch_size: int, devices: int = 1) -> int:
    """The rows that the padded batches of a data set are compiled for. The devices share them."""
    width = min(batch_size, max(_ALWAYS_PADDED, bucket(rows)))
    return width + -width % devices


class Span(NamedTuple):
    """The steps of one chunk."""

    start: int
    """Counted from the first of the run."""
    steps: int
    capacity: int
    """The number of steps that the compiled call has room for."""
    width: int
    """The rows that a batch is compiled for, padding included."""


class Cuts(NamedTuple):
    """Where a run's chunks end, other than where they are full."""

    pause_every: int | None = None
    """They run on across epochs, but end at every so many."""
    most_epochs: int | None = None
    """The most that may end in one chunk."""
    patience: int | None = None
    """A run may stop after so many epochs, and the rest of that chunk is wasted. So none is longer
    than this, or than half of what has gone before."""
    starts_soon: bool = False
    """Whether the first is short, as nothing runs until the host has drawn its rows."""
    ends_on_epochs: bool = False
    """Whether a chunk stops at the end of its last whole epoch, where the run can be saved."""


class BatchSchedule:
    """The steps of members that train, or are scored, together, on rows of the same fields.

    All begin each epoch in the same step, and one with fewer batches sits out the end of it. So
    the host keeps one count for them all, however many they are.
    """

    def __init__(
        self,
        data: Sequence[Dataset],
        batch_size: int,
        width: int | None,
        *,
        drop_last: bool | None = False,
        shufflers: Sequence[Shuffler] = (),
    ) -> None:
        """Batches are padded to `width` rows. With None they are not, and all data is as long.

        An epoch's short last batch then stays short, and is a chunk by itself. But with
        `drop_last=None`, it reaches back into the batch before it for the rows that it lacks.
        """
        self.data, self.fields, self._shufflers = data, data[0].fields, shufflers
        self._lengths = lengths = np.array([len(own.rows) for own in data])
        self._batch_size = size = min(batch_size, int(lengths.max()))
        self.width = width or size
        reaches_back = drop_last is None and not width
        self._steps = lengths // size if drop_last else -(-lengths // size)
        self.steps_per_epoch = int(self._steps.max())
        self._rows_per_epoch = self._steps * size if drop_last or reaches_back else lengths
        self._last_starts = lengths - size if reaches_back else lengths
        """The furthest place in an epoch's order at which a batch of each member starts."""
        self._lone_tail = 0 if width else int(self._rows_per_epoch[0]) % size
        """The rows of a last batch that needs a width of its own."""
        disk_row_bytes = sum(field.row_bytes for field in self.fields.values() if field.on_disk)
        self._orders = [
            Order(len(own.rows), shufflers[i] if shufflers else None, disk_row_bytes)
            for i, own in enumerate(data)
        ]

    def capacities(
        self, epochs: int, weights: int, placement: Placement, *, is_lean: bool = False
    ) -> list[int]:
        """The numbers of steps that chunks may be compiled for.

        The run has to pause after so many `epochs`, and its members have so many `weights` in all.
        It `is_lean` if its rows are not copied, and only those weights work on them. An objective
        may do anything with a row, so the row's bytes are all that bounds its time.
        """
        members, width = len(self.data), self.width
        most_bytes: float = CPU_BYTES
        most_flops, most = CPU_FLOPS, _CPU_STEPS
        if placement.accelerated:
            wanted_bytes = _DEVICE_BYTES if members == 1 else _STACKED_BYTES
            most_bytes = min(wanted_bytes, _SHARE_OF_DEVICE * placement.total_bytes())
            most_flops = _DEVICE_FLOPS
            most = min(_DEVICE_STEPS, max(UNROLL, _ROWS_A_MEMBER // width))
        row_bytes = sum(field.row_bytes for field in self.fields.values())
        if is_lean:
            row_bytes = max(row_bytes // _LEAN_GAIN, _BYTES_TO_DRAW_A_ROW)
        by_bytes = most_bytes / max(1, members * width * row_bytes)
        most = max(1, int(min(by_bytes, most_flops / flops_a_step(weights, width), most)))
        if placement.accelerated and most > UNROLL:
            most -= most % UNROLL
        if placement.needs_fixed_loops:
            return [min(length, most) for length in _FIXED_LENGTHS]
        if placement.accelerated and members > 1:
            wanted = epochs * self.steps_per_epoch
            return [min([most, *(length for length in _SHORT_STACKS if length >= wanted)])]
        return [most]

    def spans(
        self, epochs: int | range, capacities: Sequence[int], cuts: Cuts | None = None
    ) -> Iterator[Span]:
        """The chunks of these epochs, or of the first so many."""
        epochs = range(epochs) if isinstance(epochs, int) else epochs
        cuts, each = cuts or Cuts(), self.steps_per_epoch
        stretch = each * (1 if self._lone_tail else cuts.pause_every or epochs.stop)
        step, total = epochs.start * each, epochs.stop * each
        first = max(each, _FIRST_ROWS // self.width)
        while step < total:
            left = min(total - step, stretch - step % stretch - bool(self._lone_tail))
            if left:
                fitting = (c for c in capacities if c - left <= _MOST_EMPTY_SHARE * stretch)
                capacity = max(fitting, default=min(capacities))
                steps = min(left, capacity, each * (cuts.most_epochs or epochs.stop))
                if cuts.starts_soon and not step:
                    steps = min(steps, first)
                if cuts.patience is not None:
                    steps = min(steps, max(first, each * cuts.patience, step // 2))
                if cuts.ends_on_epochs and steps > (step + steps) % each:
                    steps -= (step + steps) % each
                span = Span(step, steps, capacity, self.width)
            else:
                span = Span(step, steps=1, capacity=1, width=self._lone_tail)
            yield span
            step += span.steps

    def rows(self, span: Span) -> AnyArray:
        """How many rows of each step are real, as int32 `(members, capacity)`."""
        batches = (span.start % self.steps_per_epoch + np.arange(span.steps)) % self.steps_per_epoch
        left = self._rows_per_epoch[:, None] - batches * self._batch_size
        rows = np.zeros((len(self.data), span.capacity), np.int32)
        rows[:, : span.steps] = np.minimum(np.maximum(left, 0), self._batch_size)
        return rows

    def drawn_row_numbers(self, span: Span, steps: int) -> Iterator[Indices]:
        """`(steps, width)` for each member, in the order that the host draws. Empty steps get 0."""
        epoch, batch = divmod(span.start, self.steps_per_epoch)
        batches = (batch + np.arange(span.steps)) % self.steps_per_epoch
        for member, own_steps in enumerate(self._steps.tolist()):
            real = np.flatnonzero(batches < own_steps)
            first = epoch * own_steps + min(batch, own_steps)
            if len(real) == steps:
                numbers = self._drawn(member, first, steps)
            else:
                numbers = np.zeros((steps, self.width), np.intp)
                if len(real):
                    numbers[real] = self._drawn(member, first, len(real))
            yield numbers[:, : span.width]

    def _drawn(self, member: int, first_step: int, steps: int) -> Indices:
        """The rows of some of a member's own steps. A short batch is padded with its last row."""
        own, steps_per_epoch = self.data[member].rows, int(self._steps[member])
        first_epoch, first_batch = divmod(first_step, steps_per_epoch)
        epoch, batch = np.divmod(np.arange(first_batch, first_batch + steps), steps_per_epoch)
        starts = np.minimum(batch * self._batch_size, self._last_starts[member])
        rows = np.minimum(self._batch_size, len(own) - starts)
        # Places in the order are counted from this epoch's start, so that they cannot overflow.
        starts, origin = epoch * len(own) + starts, first_epoch * len(own)
        start, stop = origin + int(starts[0]), origin + int(starts[-1] + rows[-1])
        places = self._orders[member].between(start, stop)
        if len(places) == rows.sum() == steps * self.width:  # No row is repeated or dropped.
            places = places.reshape(steps, self.width)
        else:
            columns = np.minimum(np.arange(self.width), rows[:, None] - 1)
            places = places[(starts - starts[0])[:, None] + columns]
        if not isinstance(own, range):
            return own[places]
        return places + own.start if own.start else places

    def position(self, span: Span) -> AnyArray:
        """The epoch and the batch of a span's first step."""
        epoch, batch = divmod(span.start, self.steps_per_epoch)
        return np.array([epoch % 2**32, batch], np.uint32)

    @property
    def has_formula(self) -> bool:
        """Whether the fields are short enough for a `RowFormula` to number their rows."""
        return all(len(field) <= shuffling.MAX_SCRAMBLED_ROWS for field in self.fields.values())

    @cached_property
    def formula(self) -> "RowFormula":
        def column(numbers: Sequence[int] | Indices) -> AnyArray:
            return np.array(numbers).astype(np.uint32).reshape(-1, 1, 1)

        each, orders, shufflers = [own.rows for own in self.data], self._orders, self._shufflers
        offsets, listed = [rows.start for rows in each if isinstance(rows, range)], None
        if len(offsets) < len(each):  # The members of a fold share one copy of its rows.
            different = {id(rows): rows for rows in each}
            starts = np.cumsum([0, *map(len, different.values())]).tolist()
            start_of = dict(zip(different, starts, strict=False))
            offsets = [start_of[id(rows)] for rows in each]
            listed = np.concatenate(list(different.values()), dtype=np.int32)
        windows = column([order.run for order in orders]), column([o.window for o in orders])
        return RowFormula(
            lengths=column(self._lengths),
            last_starts=column(self._last_starts),
            offsets=column(offsets),
            first_epochs=column([shuffler.epoch for shuffler in shufflers] or [0]),
            keys=column([shuffler.key for shuffler in shufflers]) if shufflers else None,
            windows=windows if any(order.has_windows for order in orders) else None,
            batch_size=np.uint32(self._batch_size),
            steps_per_epoch=np.uint32(self.steps_per_epoch),
            listed=listed,
        )


class RowFormula(NamedTuple):
    """What an accelerator needs to work out a schedule's rows. It is uploaded once a run.

    The first six are `(members, 1, 1)`, and all but the last are uint32.
    """

    lengths: AnyArray
    last_starts: AnyArray
    offsets: AnyArray
    """Where a member's rows start: in `listed` if there is one, and otherwise in the fields."""
    first_epochs: AnyArray
    keys: AnyArray | None
    """None if the rows are not shuffled."""
    windows: tuple[AnyArray, AnyArray] | None
    """The rows in a run and in a window, if any member's data is shuffled in windows."""
    batch_size: AnyArray
    steps_per_epoch: AnyArray
    listed: AnyArray | None
    """The row numbers of every different data set, unless each is a stretch of the fields."""

    def row_numbers(self, position: AnyArray, steps: int, width: int) -> AnyArray:
        """`(members, steps, width)`, in NumPy or in JAX, from a `BatchSchedule.position` on.

        Padding repeats the last row of its batch, and an empty step that of its epoch.
        """
        xp = position.__array_namespace__()
        batches = position[1] + xp.arange(steps, dtype=np.uint32).reshape(1, -1, 1)
        epochs = self.first_epochs + position[0] + batches // self.steps_per_epoch
        columns = xp.minimum(xp.arange(width, dtype=np.uint32), self.batch_size - 1)
        starts = xp.minimum(batches % self.steps_per_epoch * self.batch_size, self.last_starts)
        places = xp.minimum(starts + columns.reshape(1, 1, -1), self.lengths - 1)
        if self.keys is not None:
            keys = shuffling.key_for(self.keys, epochs)
            if self.windows is None:
                places = shuffling.scramble(places, self.lengths, keys)
            else:
                places = shuffling.scramble_in_windows(places, self.lengths, keys, *self.windows)
        places = (self.offsets + places).astype(np.int32)
        return places if self.listed is None else self.listed[places]
