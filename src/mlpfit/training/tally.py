"""Summing the tallies of single steps into the figures of whole epochs."""

import numpy as np

from mlpfit.base.types import AnyArray, Doubles, Indices
from mlpfit.core.objectives import Objective, Tallies

_STEPS_AT_ONCE = 2**17
"""Of all members together. More would not stay in the cache, and long epochs would cost extra."""


class Tally:
    """The tallies of the steps that have not yet been summed into an epoch, for all members."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._tallies: list[Tallies] = []
        self._rows: list[Indices] = []
        self.steps = 0

    def add(self, tallies: Tallies, rows: Indices, steps: int) -> None:
        """Take the first `steps` of a chunk's tallies and rows, each `(members, capacity, ...)`."""
        self._tallies.append({key: values[:, :steps] for key, values in tallies.items()})
        self._rows.append(rows[:, :steps])
        self.steps += steps

    def take(self, epochs: int, steps_each: int) -> dict[str, Doubles]:
        """The figures `(members, epochs)` of all whole epochs, summed in float64, and only here."""
        members, at_once = len(self._rows[0]), max(1, _STEPS_AT_ONCE // self.steps)
        blocks = [
            self._figures(slice(start, start + at_once), epochs, steps_each)
            for start in range(0, members, at_once)
        ]
        # An epoch has ended in the last chunk, so only that can have steps left over.
        self.steps -= epochs * steps_each
        left = slice(self._rows[-1].shape[1] - self.steps, None)
        self._tallies = [{key: values[:, left] for key, values in self._tallies[-1].items()}]
        self._rows = [self._rows[-1][:, left]]
        return {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}

    def _figures(self, members: slice, epochs: int, steps_each: int) -> dict[str, Doubles]:
        def by_epoch(parts: list[AnyArray], dtype: type | None = None) -> AnyArray:
            values = np.concatenate([part[members] for part in parts], axis=1, dtype=dtype)
            shape = len(values) * epochs, steps_each, *values.shape[2:]
            return values[:, : epochs * steps_each].reshape(shape)

        tallies = {
            key: by_epoch([part[key] for part in self._tallies], float) for key in self._tallies[0]
        }
        # A metric is free to be NaN or infinite, and a member that has stopped has no rows.
        with np.errstate(all="ignore"):
            figures = self._objective.figures(tallies, by_epoch(self._rows))
        return {key: values.reshape(-1, epochs) for key, values in figures.items()}
