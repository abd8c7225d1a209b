"""The rows that a pilot or a member is trained or validated on, and the line that it adds to."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlpfit.base.types import Doubles, Floats
from mlpfit.net.net import Net
from mlpfit.tabular.blocks import blocks_of
from mlpfit.tabular.columns.data import TableData
from mlpfit.tabular.fitting.fit import Arrays
from mlpfit.tabular.fitting.linear import Line
from mlpfit.tabular.fitting.outliers import Reach
from mlpfit.tabular.fitting.settings import Method


class Rows:
    """Some rows, as a table's numbers and as the arrays of training."""

    def __init__(
        self, data: TableData, arrays: Arrays, line: Line | None, reach: Reach | None
    ) -> None:
        """Only the members of the default net have a `line`."""
        self.data, self.arrays, self._line, self._reach = data, arrays, line, reach

    def line_for(self, method: Method) -> Line | None:
        """What is added to a net's outputs. Even one that starts from the mean gets the trend."""
        return self._line if method.is_from_line or not self._line else self._line.trend_only()

    def arrays_for(self, method: Method) -> Arrays:
        if self._line is None:
            return self.arrays
        return self.arrays | {"offset": self._offset(method)}

    def outputs(self, net: Net, method: Method) -> Doubles:
        """What a net that was trained by this method gives, with its line."""
        own = np.concatenate([net.predict(block) for block in blocks_of(self.arrays["x"])])
        return own.astype(float) + self._offset(method)

    @property
    def of_line(self) -> Floats:
        return self._of_line_and_trend[0]

    def left_by_line(self) -> float:
        """The line's RMSE, in the units of training."""
        squares = np.square(self.arrays["y"] - self.of_line, dtype=float).mean(1)
        return float(np.sqrt(np.average(squares, weights=self.arrays.get("sample_weight"))))

    def _offset(self, method: Method) -> Floats:
        return self._of_line_and_trend[0 if method.is_from_line else 1]

    @cached_property
    def _of_line_and_trend(self) -> tuple[Floats, Floats]:
        assert self._line is not None
        inside, beyond = self._line.parts(self.data.x, self._reach)
        return (inside + beyond).astype(np.float32), beyond.astype(np.float32)


class Fold(NamedTuple):
    training: Rows
    held_out: Rows | None
