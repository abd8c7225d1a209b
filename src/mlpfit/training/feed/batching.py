"""Cutting one data set's epochs into batches."""

import numpy as np

from mlpfit.base.errors import InputError
from mlpfit.base.types import Indices
from mlpfit.training.feed.datasets import Dataset
from mlpfit.training.feed.shuffling import Order, Shuffler

_ALWAYS_PADDED = 4096
"""Up to this batch size, the compiled width does not depend on the data at all."""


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

    An epoch's last batch may be short. If it may not be `padded`, then with `drop_last=None` it
    reaches back into the batch before it for the rows that it lacks. With False it stays short, and
    is a chunk by itself.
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
        width: int | None = None,
    ) -> None:
        """`width` is that of padded batches, if it is not to depend on the number of rows."""
        length = len(data.rows)
        if drop_last and length < batch_size:
            raise InputError(
                f"drop_last leaves no batch: batch_size is {batch_size}, with only {length} rows."
            )
        self.data = data
        self.batch_size = min(batch_size, length)
        self.width = self.batch_size
        """The rows that a batch is compiled for, padding included."""
        if padded:
            width = width or min(batch_size, max(_ALWAYS_PADDED, bucket(length)))
            self.width = padded_width(width, devices)

        full_batches, tail_rows = divmod(length, self.batch_size)
        has_tail = tail_rows > 0 and not drop_last
        self.steps_per_epoch = full_batches + int(has_tail)
        reaches_back = drop_last is None and not padded
        are_full = drop_last or reaches_back
        self.rows_per_epoch = self.steps_per_epoch * self.batch_size if are_full else length
        self.last_start = length - self.batch_size if reaches_back else length
        """The furthest place in an epoch's order at which a batch starts."""
        self.lone_tail = tail_rows if has_tail and not padded and not reaches_back else 0
        """The rows of a last batch that needs a width of its own."""
        disk_row_bytes = sum(field.row_bytes for field in data.fields.values() if field.on_disk)
        self.order = Order(length, shuffler, disk_row_bytes)

    def row_numbers(self, first_step: int, steps: int) -> Indices:
        """Those of these steps, `(steps, width)`. A short batch is padded with its own last row."""
        length = len(self.data.rows)
        first_epoch, first_batch = divmod(first_step, self.steps_per_epoch)
        epoch, batch = np.divmod(np.arange(first_batch, first_batch + steps), self.steps_per_epoch)
        starts = np.minimum(batch * self.batch_size, self.last_start)
        rows = np.minimum(self.batch_size, length - starts)
        # Places in the order are counted from this epoch's start, so that they cannot overflow.
        starts, origin = epoch * length + starts, first_epoch * length
        places = self.order.between(origin + int(starts[0]), origin + int(starts[-1] + rows[-1]))
        if len(places) == rows.sum() == steps * self.width:  # No row is repeated or dropped.
            places = places.reshape(steps, self.width)
        else:
            columns = np.minimum(np.arange(self.width), rows[:, None] - 1)
            places = places[(starts - starts[0])[:, None] + columns]
        return self._rows_at(places)

    def _rows_at(self, places: Indices) -> Indices:
        own = self.data.rows
        if not isinstance(own, range):
            return own[places]
        return places + own.start if own.start else places
