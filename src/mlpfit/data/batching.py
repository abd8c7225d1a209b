"""Cutting epochs into batches, and batches into the chunks that one compiled call works through."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mlpfit.base.errors import InputError
from mlpfit.base.types import Indices
from mlpfit.data.datasets import Dataset
from mlpfit.data.shuffling import Order, Shuffler

_ALWAYS_PADDED = 4096
"""Up to this batch size, the compiled width does not depend on the data at all."""


class ChunkIndex(NamedTuple):
    """Which rows make up the batches of one chunk."""

    numbers: Indices
    """Row numbers `(steps, width)`. A short batch is padded with its own last row."""
    rows: Indices
    """How many rows of each step are real."""
    capacity: int
    """The number of steps that the compiled call has room for."""


def bucket(size: int) -> int:
    """The next of 8, 12, 16, 24, 32, 48, ..., so that few shapes are ever compiled."""
    if size <= 8:
        return 8
    power = 1 << (size - 1).bit_length()
    three_quarters = power * 3 // 4
    return three_quarters if size <= three_quarters else power


def padded_width(rows: int, devices: int) -> int:
    """The next number of rows that the devices can share evenly."""
    return rows + -rows % devices


class Batching:
    """How a data set is cut into batches.

    An epoch's last batch may be short. If it may not be `padded`, it is a chunk by itself, and
    with `drop_last=None` it is dropped.
    """

    def __init__(
        self,
        data: Dataset,
        batch_size: int,
        *,
        padded: bool,
        devices: int = 1,
        drop_last: bool | None = False,
        shuffler: Shuffler | None = None,
    ) -> None:
        length = len(data.rows)
        if drop_last and length < batch_size:
            raise InputError(
                f"drop_last leaves no batch: batch_size is {batch_size}, with only {length} rows."
            )
        if drop_last is None:
            drop_last = not padded
        self.data = data
        self._batch_size = min(batch_size, length)
        self.width = self._batch_size
        """The rows that a batch is compiled for, padding included."""
        if padded:
            self.width = padded_width(min(batch_size, max(_ALWAYS_PADDED, bucket(length))), devices)

        full_batches, tail_rows = divmod(length, self._batch_size)
        has_tail = tail_rows > 0 and not drop_last
        self.steps_per_epoch = full_batches + int(has_tail)
        self._tail_goes_alone = has_tail and not padded
        disk_row_bytes = sum(field.row_bytes for field in data.fields.values() if field.on_disk)
        self._order = Order(length, shuffler, disk_row_bytes)

    def chunks(
        self, epochs: int, capacity: int, pause_every: int | None = None
    ) -> Iterator[ChunkIndex]:
        """Chunks run on across epochs, but end at every `pause_every`-th one."""
        if self._tail_goes_alone:
            pause_every = 1
        stretch = self.steps_per_epoch * (pause_every or epochs)
        step, total = 0, epochs * self.steps_per_epoch
        while step < total:
            before_pause = stretch - step % stretch
            if self._tail_goes_alone:
                before_pause -= 1
            if before_pause:
                numbers, rows = self._batches(step, min(capacity, total - step, before_pause))
                yield ChunkIndex(numbers, rows, capacity)
            else:  # The tail, in a width of its own.
                numbers, rows = self._batches(step, 1)
                yield ChunkIndex(numbers[:, : rows[0]], rows, capacity=1)
            step += len(rows)

    def forget_order(self) -> None:
        """Free the shuffled rows, of which a sweep would otherwise keep one set a member."""
        self._order.forget()

    def _batches(self, first_step: int, steps: int) -> tuple[Indices, Indices]:
        """The row numbers `(steps, width)` of these steps, and how many of each are real."""
        length = len(self.data.rows)
        first_epoch, first_batch = divmod(first_step, self.steps_per_epoch)
        epoch, batch = np.divmod(np.arange(first_batch, first_batch + steps), self.steps_per_epoch)
        rows = np.minimum(self._batch_size, length - batch * self._batch_size)
        # Places in the order are counted from this epoch's start, so that they cannot overflow.
        starts, origin = epoch * length + batch * self._batch_size, first_epoch * length
        places = self._order.between(origin + int(starts[0]), origin + int(starts[-1] + rows[-1]))
        if len(places) == rows.sum() == steps * self.width:  # Nothing is padded or dropped.
            places = places.reshape(steps, self.width)
        else:
            columns = np.minimum(np.arange(self.width), rows[:, None] - 1)
            places = places[(starts - starts[0])[:, None] + columns]
        return self._row_numbers(places), rows

    def _row_numbers(self, places: Indices) -> Indices:
        own = self.data.rows
        if not isinstance(own, range):
            return own[places]
        return places + own.start if own.start else places
