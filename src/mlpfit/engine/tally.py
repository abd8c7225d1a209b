"""Summing the tallies of single steps into the figures of whole epochs."""

import numpy as np

from mlpfit.base.types import AnyArray, Doubles, Indices
from mlpfit.core.objectives import Objective, Tallies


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
        """The figures `(members, epochs)` of the next epochs, summed in float64, and only here."""
        rows = np.concatenate(self._rows, axis=1)
        tallies = {
            key: np.concatenate([part[key] for part in self._tallies], axis=1, dtype=float)
            for key in self._tallies[0]
        }
        used = epochs * steps_each
        self.steps -= used
        self._tallies, self._rows = [], []
        if self.steps:
            self._tallies.append({key: values[:, used:] for key, values in tallies.items()})
            self._rows.append(rows[:, used:])

        def by_epoch(values: AnyArray) -> AnyArray:
            return values[:, :used].reshape(len(rows) * epochs, steps_each, *values.shape[2:])

        # A metric is free to be NaN or infinite, and a member that has stopped has no rows.
        with np.errstate(all="ignore"):
            figures = self._objective.figures(
                {key: by_epoch(values) for key, values in tallies.items()}, by_epoch(rows)
            )
        return {key: values.reshape(len(rows), epochs) for key, values in figures.items()}
