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


class Chunk(NamedTuple):
    numbers: Indices
    """Row numbers `(steps, width)`. A short batch is padded with its own last row."""
    rows: Indices
    """The real rows of each step."""
    capacity: int
    """The number of steps that the compiled call has room for."""


def bucket(size: int) -> int:
    """The next of 8, 12, 16, 24, 32, 48, ..., so that few shapes are ever compiled."""
    power = 1 << max(3, (size - 1).bit_length())
    return power * 3 // 4 if power > 8 and size <= power * 3 // 4 else power


def padded_width(rows: int, devices: int) -> int:
    return -(-rows // devices) * devices


class Plan:
    """The batches of a data set. If they may not be `padded`, a short one is a chunk by itself."""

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
        self.data, self._padded = data, padded
        length = len(data.rows)
        if drop_last and length < batch_size:
            raise InputError(
                f"drop_last leaves no batch: batch_size is {batch_size}, with only {length} rows."
            )
        self.width = self._batch_size = min(batch_size, length)
        if padded:
            self.width = padded_width(min(batch_size, max(_ALWAYS_PADDED, bucket(length))), devices)
        self.steps_per_epoch, tail = divmod(length, self._batch_size)
        self._has_tail = tail > 0 and not (not padded if drop_last is None else drop_last)
        self.steps_per_epoch += self._has_tail
        disk_row_bytes = sum(field.row_bytes for field in data.fields.values() if field.on_disk)
        self._order = Order(length, shuffler, disk_row_bytes)

    def chunks(self, epochs: int, capacity: int, pause_every: int | None = None) -> Iterator[Chunk]:
        """Chunks run on across epochs, but end at every `pause_every`-th one."""
        step, total = 0, epochs * self.steps_per_epoch
        lone_tail = self._has_tail and not self._padded
        stretch = self.steps_per_epoch * (1 if lone_tail else pause_every or epochs)
        while step < total:
            to_pause = stretch - step % stretch
            is_tail = lone_tail and to_pause == 1
            steps = 1 if is_tail else min(capacity, total - step, to_pause - lone_tail)
            index, rows = self._batches(step, steps)
            yield Chunk(index[:, : rows[0]], rows, 1) if is_tail else Chunk(index, rows, capacity)
            step += steps

    def forget_order(self) -> None:
        """Free the shuffled rows, of which a sweep would otherwise keep one set a member."""
        self._order.forget()

    def _batches(self, first: int, steps: int) -> tuple[Indices, Indices]:
        length = len(self.data.rows)
        first_epoch, first = divmod(first, self.steps_per_epoch)
        epoch, batch = np.divmod(np.arange(first, first + steps), self.steps_per_epoch)
        rows = np.minimum(self._batch_size, length - batch * self._batch_size)
        starts = epoch * length + batch * self._batch_size
        start, stop = (first_epoch * length + int(at) for at in (starts[0], starts[-1] + rows[-1]))
        index = self._order.between(start, stop)
        if len(index) == rows.sum() == steps * self.width:
            index = index.reshape(steps, self.width)
        else:
            columns = np.minimum(np.arange(self.width), rows[:, None] - 1)
            index = index[(starts - starts[0])[:, None] + columns]
        chosen = self.data.rows
        if not isinstance(chosen, range):
            return chosen[index], rows
        return index + chosen.start if chosen.start else index, rows
