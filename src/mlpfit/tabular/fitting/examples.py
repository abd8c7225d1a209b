"""A problem's rows as the float32 arrays that a trainer is given."""

from typing import NamedTuple

import numpy as np

from mlpfit.base.blocks import Expanding, picked
from mlpfit.base.types import Doubles, Floats, Indices
from mlpfit.tabular.columns.problem import Problem
from mlpfit.tabular.fitting.ramps import Ramps
from mlpfit.tabular.fitting.standardizing import Standardizer

_MOST_HELD_CELLS = 2**26
"""More inputs than this are made again whenever they are read."""
_FLOAT = np.dtype(np.float32)


class Examples(NamedTuple):
    """Standardized inputs or their ramps, standardized targets, and weights with a mean of 1."""

    x: Floats | Expanding
    y: Floats
    weights: Floats | None

    @classmethod
    def of(
        cls,
        problem: Problem,
        standardizer: Standardizer,
        outputs: int,
        *,
        ramps: Ramps | None = None,
        class_weights: Doubles | None = None,
    ) -> "Examples":
        def inputs(rows: Indices) -> Floats:
            scaled = standardizer.x(problem, rows)
            return ramps.of(scaled) if ramps else scaled

        def targets(rows: Indices) -> Floats:
            return standardizer.y(problem, rows)[:, -outputs:]  # A lone one is the second class.

        rows, weights = np.arange(len(problem)), problem.weights
        if class_weights is not None:
            weights = class_weights[problem.strata()] * problem.row_weights()
        x = Expanding(inputs, rows, ramps.width if ramps else problem.x.shape[1], _FLOAT)
        return cls(_held(x), Expanding(targets, rows, outputs, _FLOAT).whole(), _even(weights))

    def pick(self, rows: Indices) -> "Examples":
        weights = None if self.weights is None else _even(self.weights[rows])
        return Examples(_held(picked(self.x, rows)), self.y[rows], weights)

    @property
    def rows(self) -> int:
        return len(self.y)

    @property
    def fields(self) -> dict[str, Floats | Expanding]:
        weights = {} if self.weights is None else {"sample_weight": self.weights}
        return {"x": self.x, "y": self.y, **weights}


def _held(x: Expanding) -> Floats | Expanding:
    return x.whole() if len(x) * x.width <= _MOST_HELD_CELLS else x


def _even(weights: Doubles | Floats | None) -> Floats | None:
    """None if all are the same."""
    if weights is None or not np.ptp(weights):
        return None
    return (weights / weights.mean(dtype=float)).astype(np.float32)
