"""The order of the rows. It depends on the seed and the epoch's number and on nothing else, so a
run gives the same bytes however it is cut into calls.

For a CPU, NumPy draws it: that is an `Order`, which stored checkpoints rely on. It would take the
host too long for a thousand members, so an accelerator has `scramble`: a formula in uint32 for the
row at each place. NumPy gets the same numbers from the same code, for data that is streamed.
"""

from dataclasses import dataclass, replace
from functools import reduce
from operator import xor

import numpy as np

from mlpfit.base.types import AnyArray, Indices

_TRAINING = 0x7472
"""Sets a trainer's random streams apart from those of `mlpfit.init` with the same seed."""
_ROWS_A_DRAW = 4096
"""Tiny data sets are shuffled for many epochs at once, as a generator takes 20 µs to seed."""
WINDOW_BYTES = 2**28
_WINDOW_ROWS = 2**21
_RUNS_A_WINDOW = 1024
MAX_SCRAMBLED_ROWS = 2**31 - 1
"""Up to this many rows, a negative difference of places is known in uint32 by its size."""
_ROUNDS = 16
"""Each round halves the chance that two rows are still as far apart as they began."""
_GOLDEN = np.uint32(0x9E3779B9)
_FIRST_FACTOR, _SECOND_FACTOR = np.uint32(0x7FEB352D), np.uint32(0x846CA68B)


@dataclass(frozen=True)
class Shuffler:
    """How far a trainer has got in its endless sequence of shuffled epochs."""

    seed: list[int]
    epoch: int = 0
    """The number of epochs begun, over all of a trainer's runs."""

    @property
    def key(self) -> int:
        """The seed in 32 bits, for `scramble`."""
        return reduce(xor, self.seed, 0)

    def after(self, epochs: int) -> "Shuffler":
        return replace(self, epoch=self.epoch + epochs)


def streams_of(seed: int | None) -> tuple[AnyArray, Shuffler]:
    """What a seed stands for: key data for dropout and an objective, and the order of the rows."""
    words = np.random.SeedSequence(seed, spawn_key=(_TRAINING,)).generate_state(6)
    return words[:2], Shuffler(words[2:].tolist())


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
        self.has_windows = length * disk_row_bytes > WINDOW_BYTES
        self.run = self.window = length
        """The rows in a run of neighbours, and in a window."""
        if self.has_windows:
            self.run = max(1, min(WINDOW_BYTES // disk_row_bytes, _WINDOW_ROWS) // _RUNS_A_WINDOW)
            self.window = self.run * _RUNS_A_WINDOW
        self._start, self._piece = 0, np.empty(0, np.intp)
        """The piece that was drawn last, and where it starts."""

    def between(self, start: int, stop: int) -> Indices:
        if self._seed is None:
            return (start % self._length + np.arange(stop - start)) % self._length
        position, stop = start + self._origin, stop + self._origin
        draw_piece = self._window if self.has_windows else self._epochs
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
        if epochs == 1:  # The same order, in less time.
            return draw * self._length, self._generator(draw).permutation(self._length)
        rows = np.tile(np.arange(self._length), (epochs, 1))
        self._generator(draw).permuted(rows, axis=1, out=rows)
        return draw * rows.size, rows.ravel()

    def _window(self, position: int) -> tuple[int, Indices]:
        """The window around a position, and where it starts."""
        epoch, within = divmod(position, self._length)
        size = self.window
        start = within - within % size
        rng, whole_runs = self._generator(epoch), self._length // self.run
        # The short run comes last. The offset makes it, and the runs' edges, move between epochs.
        runs = np.append(rng.permutation(whole_runs), whole_runs)
        offset = rng.integers(self._length)
        run, row = np.divmod(np.arange(start, min(start + size, self._length)), self.run)
        rows = (runs[run] * self.run + row + offset) % self._length
        self._generator(epoch, 1 + start // size).shuffle(rows)
        return epoch * self._length + start, rows

    def _generator(self, *key: int) -> "np.random.Generator":
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))


def key_for(key: AnyArray, number: AnyArray) -> AnyArray:
    """Another key for each number."""
    return _hash(key ^ _hash(number + _GOLDEN))


def scramble(places: AnyArray, length: AnyArray, key: AnyArray) -> AnyArray:
    """Where a permutation of `range(length)` takes each place. The arguments broadcast.

    It is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012). Each round pairs the places
    by mirroring them in a random pivot, and a coin that a pair shares says whether they swap.
    """
    xp = places.__array_namespace__()
    for _ in range(_ROUNDS):
        key = _hash(key + _GOLDEN)
        partners = key % length - places
        partners = xp.minimum(partners, partners + length)
        coins = _hash(xp.maximum(places, partners) ^ key) >> 31
        places = places + coins * (partners - places)
    return places


def scramble_in_windows(
    places: AnyArray, length: AnyArray, key: AnyArray, run: AnyArray, window: AnyArray
) -> AnyArray:
    """For data on disk, as in `Order`: each window mixes runs from all over.

    `run` and `window` are numbers of rows. Where both are the `length`, this is `scramble`.
    """
    xp = places.__array_namespace__()
    start = places // window * window
    places = start + scramble(places - start, xp.minimum(window, length - start), key)
    which, whole_runs = places // run, length // run
    moved = scramble(which, whole_runs, ~key) * run + places % run
    return xp.where(which < whole_runs, moved, places)  # A short run stays last.


def _hash(word: AnyArray) -> AnyArray:
    """With the constants of Chris Wellons's "lowbias32"."""
    word = (word ^ word >> 16) * _FIRST_FACTOR
    word = (word ^ word >> 15) * _SECOND_FACTOR
    return word ^ word >> 16
