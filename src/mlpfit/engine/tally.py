"""Summing the tallies of single steps into the figures of whole epochs."""

import numpy as np

from mlpfit.base.types import Doubles, Indices
from mlpfit.core.objectives import Objective, Tallies


class Tally:
    """One member's tallies of the steps that have not yet been summed into an epoch."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._tallies: list[Tallies] = []
        self._rows: list[Indices] = []
        self.steps = 0

    def add(self, tallies: Tallies, member: int, rows: Indices) -> None:
        """Take one member's share of a chunk's results. `rows` has the real rows of each step."""
        steps = int(np.count_nonzero(rows))
        if steps:
            self._tallies.append({key: values[member, :steps] for key, values in tallies.items()})
            self._rows.append(rows[:steps])
            self.steps += steps

    def take(self, epochs: int, steps_each: int) -> dict[str, Doubles]:
        """The figures of the next whole epochs. They are summed in float64, and only here."""
        rows = np.concatenate(self._rows)
        tallies = {
            key: np.concatenate([part[key] for part in self._tallies], dtype=float)
            for key in self._tallies[0]
        }
        used = epochs * steps_each
        self.steps -= used
        self._tallies, self._rows = [], []
        if self.steps:
            self._tallies.append({key: values[used:] for key, values in tallies.items()})
            self._rows.append(rows[used:])

        by_epoch = {
            key: values[:used].reshape(epochs, steps_each, *values.shape[1:])
            for key, values in tallies.items()
        }
        with np.errstate(invalid="ignore"):  # A metric is free to be NaN or infinite.
            return self._objective.figures(by_epoch, rows[:used].reshape(epochs, steps_each))
