"""The order of the rows. It depends on the seed and the epoch's number and on nothing else, so a
run gives the same bytes however it is cut into calls."""

from dataclasses import dataclass

import numpy as np

from mlpfit.base.types import Indices

_ROWS_A_DRAW = 4096
"""Tiny data sets are shuffled for many epochs at once, as a generator takes 20 µs to seed."""
WINDOW_BYTES = 2**28
_WINDOW_ROWS = 2**21
_RUNS_A_WINDOW = 1024


@dataclass
class Shuffler:
    """How far a trainer has got in its endless sequence of shuffled epochs."""

    seed: list[int]
    epoch: int = 0
    """The number of epochs begun, over all of a trainer's runs."""


class Order:
    """The rows of one epoch after another, as one endless sequence that can be sliced.

    Data on disk that is larger than a window is read a window at a time. A window is made of 1024
    runs of neighbouring rows from all over the file, and is shuffled within itself, so the disk
    sees long reads, the page cache serves the rest, and sorted data still mixes.
    """

    def __init__(self, length: int, shuffler: Shuffler | None, disk_row_bytes: int = 0) -> None:
        self._length = length
        self._seed = None if shuffler is None else shuffler.seed
        self._origin = 0 if shuffler is None else shuffler.epoch * length
        self._run = 0
        """The rows in a run, or 0 if the data is not read in windows."""
        if length * disk_row_bytes > WINDOW_BYTES:
            self._run = max(1, min(WINDOW_BYTES // disk_row_bytes, _WINDOW_ROWS) // _RUNS_A_WINDOW)
        self.forget()

    def forget(self) -> None:
        """Drop the piece of the order that was drawn last. It can be drawn again."""
        self._start, self._piece = 0, np.empty(0, np.intp)

    def between(self, start: int, stop: int) -> Indices:
        if self._seed is None:
            return (start % self._length + np.arange(stop - start)) % self._length
        position, stop = start + self._origin, stop + self._origin
        draw_piece = self._window if self._run else self._epochs
        parts = []
        while position < stop:
            if not self._start <= position < self._start + len(self._piece):
                self._start, self._piece = draw_piece(position)
            parts.append(self._piece[position - self._start : stop - self._start])
            position += len(parts[-1])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _epochs(self, position: int) -> tuple[int, Indices]:
        """The whole epochs around a position, and where they start."""
        epochs = max(1, _ROWS_A_DRAW // self._length)
        draw = position // (epochs * self._length)
        rows = np.tile(np.arange(self._length), (epochs, 1))
        self._generator(draw).permuted(rows, axis=1, out=rows)
        return draw * rows.size, rows.ravel()

    def _window(self, position: int) -> tuple[int, Indices]:
        """The window around a position, and where it starts."""
        epoch, within = divmod(position, self._length)
        size = self._run * _RUNS_A_WINDOW
        start = within - within % size
        rng, whole_runs = self._generator(epoch), self._length // self._run
        # The short run comes last. The offset makes it, and the runs' edges, move between epochs.
        runs = np.append(rng.permutation(whole_runs), whole_runs)
        offset = rng.integers(self._length)
        run, row = np.divmod(np.arange(start, min(start + size, self._length)), self._run)
        rows = (runs[run] * self._run + row + offset) % self._length
        self._generator(epoch, 1 + start // size).shuffle(rows)
        return epoch * self._length + start, rows

    def _generator(self, *key: int) -> "np.random.Generator":
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))
