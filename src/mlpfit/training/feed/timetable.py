"""Which rows each member of a run takes in each step, and which steps make up each chunk."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlpfit.base.types import AnyArray, Indices
from mlpfit.training.feed import shuffling
from mlpfit.training.feed.batching import Batching
from mlpfit.training.feed.fields import Fields

_MOST_EMPTY_SHARE = 1 / 8
"""Of the steps between two pauses. To save fewer, a shorter loop is not worth compiling."""


class Span(NamedTuple):
    """The steps of one chunk."""

    start: int
    """Counted from the first of the run."""
    steps: int
    capacity: int
    """The number of steps that the compiled call has room for."""
    width: int
    """The rows that a batch is compiled for, padding included."""


class Formula(NamedTuple):
    """What an accelerator needs to work out a timetable's rows. It is uploaded once a run.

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
        """`(members, steps, width)`, in NumPy or in JAX, from a `Timetable.position` on.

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


class Timetable:
    """The steps of members that train, or are scored, together, on rows of the same fields.

    All begin each epoch in the same step, and one with fewer batches sits out the end of it. So
    the host keeps one count for them all, however many they are.
    """

    def __init__(self, batchings: Sequence[Batching]) -> None:
        self.batchings = batchings
        self.fields = batchings[0].data.fields
        self.width = batchings[0].width
        self.steps_per_epoch = max(batching.steps_per_epoch for batching in batchings)
        self._batch_size = max(batching.batch_size for batching in batchings)
        self._rows_per_epoch = np.array([batching.rows_per_epoch for batching in batchings])

    def spans(
        self, epochs: int, capacities: Sequence[int], pause_every: int | None = None
    ) -> Iterator[Span]:
        """Chunks run on across epochs, but end at every `pause_every`-th one."""
        lone_tail = self.batchings[0].lone_tail
        stretch = self.steps_per_epoch * (1 if lone_tail else pause_every or epochs)
        step, total = 0, epochs * self.steps_per_epoch
        while step < total:
            left = min(total - step, stretch - step % stretch - bool(lone_tail))
            if left:
                capacity = _capacity_for(left, capacities, _MOST_EMPTY_SHARE * stretch)
                span = Span(step, min(left, capacity), capacity, self.width)
            else:
                span = Span(step, steps=1, capacity=1, width=lone_tail)
            yield span
            step += span.steps

    def rows(self, span: Span) -> AnyArray:
        """How many rows of each step are real, as int32 `(members, capacity)`."""
        batches = (span.start % self.steps_per_epoch + np.arange(span.steps)) % self.steps_per_epoch
        left = self._rows_per_epoch[:, None] - batches * self._batch_size
        rows = np.zeros((len(self.batchings), span.capacity), np.int32)
        rows[:, : span.steps] = np.minimum(np.maximum(left, 0), self._batch_size)
        return rows

    def drawn_row_numbers(self, span: Span, steps: int) -> Sequence[Indices]:
        """`(steps, width)` for each member, in the order that the host draws. Empty steps get 0."""
        epoch, batch = divmod(span.start, self.steps_per_epoch)
        batches = (batch + np.arange(span.steps)) % self.steps_per_epoch
        each = []
        for batching in self.batchings:
            own_steps = batching.steps_per_epoch
            real = np.flatnonzero(batches < own_steps)
            first = epoch * own_steps + min(batch, own_steps)
            if len(real) == steps:
                numbers = batching.row_numbers(first, steps)
            else:
                numbers = np.zeros((steps, self.width), np.intp)
                if len(real):
                    numbers[real] = batching.row_numbers(first, len(real))
            each.append(numbers[:, : span.width])
        return each

    def position(self, span: Span) -> AnyArray:
        """The epoch and the batch of a span's first step."""
        epoch, batch = divmod(span.start, self.steps_per_epoch)
        return np.array([epoch % 2**32, batch], np.uint32)

    @cached_property
    def formula(self) -> Formula:
        """For fields of which `is_within_formula` holds."""
        own_rows = [batching.data.rows for batching in self.batchings]
        orders = [batching.order for batching in self.batchings]
        shufflers = [order.shuffler for order in orders if order.shuffler]
        offsets, listed = _laid_out(own_rows)
        windows = _column([order.run for order in orders]), _column([o.window for o in orders])
        return Formula(
            lengths=_column(list(map(len, own_rows))),
            last_starts=_column([batching.last_start for batching in self.batchings]),
            offsets=_column(offsets),
            first_epochs=_column([shuffler.epoch for shuffler in shufflers] or [0]),
            keys=_column([shuffler.key for shuffler in shufflers]) if shufflers else None,
            windows=windows if any(order.has_windows for order in orders) else None,
            batch_size=np.uint32(self._batch_size),
            steps_per_epoch=np.uint32(self.steps_per_epoch),
            listed=listed,
        )


def is_within_formula(fields: Fields) -> bool:
    """Whether the fields are short enough for a `Formula` to number their rows."""
    return all(len(field) <= shuffling.MAX_SCRAMBLED_ROWS for field in fields.values())


def _capacity_for(steps: int, capacities: Sequence[int], most_empty: float) -> int:
    """The largest that leaves few enough steps empty, or else the smallest."""
    return max((c for c in capacities if c - steps <= most_empty), default=min(capacities))


def _laid_out(own_rows: Sequence[range | Indices]) -> tuple[list[int], AnyArray | None]:
    """`Formula.offsets` and `Formula.listed`. The members of a fold share one copy of its rows."""
    stretches = [rows for rows in own_rows if isinstance(rows, range)]
    if len(stretches) == len(own_rows):
        return [rows.start for rows in stretches], None
    different = {id(rows): rows for rows in own_rows}
    starts = np.cumsum([0, *map(len, different.values())]).tolist()
    start_of = dict(zip(different, starts, strict=False))
    listed = np.concatenate(list(different.values()), dtype=np.int32)
    return [start_of[id(rows)] for rows in own_rows], listed


def _column(numbers: Sequence[int]) -> AnyArray:
    return np.array(numbers).astype(np.uint32).reshape(-1, 1, 1)
