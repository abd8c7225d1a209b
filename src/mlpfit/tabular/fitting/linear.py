"""A table's linear model. The default net starts from it, and every score has its twin.

The rest of the default net is level outside the range of training. So it is the line that follows
a trend, for as far as its `Reach` goes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlpfit.base.blas import on_one_thread
from mlpfit.base.types import Doubles, Floats, Indices
from mlpfit.net import affine
from mlpfit.net.affine import UNSCALED, Scaling, reciprocal
from mlpfit.tabular.blocks import Expanding, Matrix, blocks_of
from mlpfit.tabular.columns import splitting
from mlpfit.tabular.columns.data import TableData
from mlpfit.tabular.fitting import trends
from mlpfit.tabular.fitting.likelihood import Likelihood
from mlpfit.tabular.fitting.outliers import Reach
from mlpfit.tabular.fitting.regression import Axes, Regression, Tuning, tune
from mlpfit.training.feed.splits import Split

_MOST_CELLS = 2**25
"""Past this many inputs and targets in all, the line is fitted to a sample of the rows."""
_ENOUGH_HELD_OUT = 800
"""The penalty is chosen on as many folds as it takes to hold out this many rows."""


class Line(NamedTuple):
    """A linear function from a table's encoded inputs to a net's standardized outputs."""

    kernel: Doubles
    bias: Doubles
    trend: Doubles
    """The kernel for the part of each input that lies beyond the near ends of a `Reach`."""

    @on_one_thread()
    def parts(self, x: Matrix, reach: Reach | None) -> tuple[Doubles, Doubles]:
        """Its outputs for the inputs within the near ends, and what the trend adds to those."""
        inside, beyond = [], []
        for block in blocks_of(x):
            near = block if reach is None else block.clip(*reach.near)
            inside.append(near @ self.kernel + self.bias)
            reached = block if reach is None else reach(block)
            beyond.append((reached - near) @ self.trend)
        return np.concatenate(inside), np.concatenate(beyond)

    def trend_only(self) -> "Line":
        return Line(np.zeros_like(self.kernel), np.zeros_like(self.bias), self.trend)


class LinearModel(NamedTuple):
    """The line of all the training rows, and that of each fold."""

    line: Line
    of_folds: list[Line]
    reach: Reach | None
    likelihood: Likelihood
    y_scaling: Scaling | None
    at_mean: Doubles
    """The outputs that predict the mean target."""

    def predict(self, line: Line, x: Matrix) -> Doubles:
        """What one of its lines gives: values in the targets' own units, or probabilities."""
        out = np.add(*line.parts(x, self.reach))
        if self.y_scaling is None:
            return self.likelihood.probabilities(out)
        values = self.y_scaling(out)
        return np.logaddexp(0, values) if self.likelihood.to_counts else values


@on_one_thread()
def fit(
    training: TableData,
    splits: Sequence[Split],
    *,
    y_scaling: Scaling | None,
    are_counts: bool,
    row_weights: Doubles,
    reach: Reach | None,
    deadline: float,
) -> LinearModel:
    """`splits` are folds of the training rows. Without a `reach`, every input counts as it is."""
    likelihood = Likelihood(training.targets.class_counts, y_scaling if are_counts else None)
    rows = np.arange(len(training))
    if len(rows) > (most := _MOST_CELLS // (training.x.shape[1] + training.y.shape[1]) + 2):
        rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
    to_standard = y_scaling.keeping_constants().inverse() if y_scaling else UNSCALED
    y = to_standard(training.y[rows]).astype(np.float32)
    weights = (row_weights[rows] / row_weights.mean()).astype(np.float32)

    is_widened = np.zeros((2, training.x.shape[1]), bool)
    if reach is not None:
        if reach.outliers.any() and likelihood.is_squared:
            before, reach = reach, _as_borne_out(reach, training, rows, y, weights)
            is_widened = reach.outliers < before.outliers
        training = reach.without_mistakes(training)
    inputs = _Standardized(training, rows, reach)
    whole = Regression(inputs.z, y, weights, likelihood, inputs.axes)

    def of_fold(split: Split) -> tuple[Regression, Indices]:
        own = weights * np.isin(rows, split.training)
        z = inputs.z_of(splitting.blind_to(training, split))
        regression = Regression(z, y, own if own.any() else weights, likelihood, inputs.axes)
        return regression, np.flatnonzero(np.isin(rows, split.validation) & (weights > 0))

    held_out = np.cumsum([len(split.validation) for split in splits])
    trials = list(map(of_fold, splits[: 1 + int(np.sum(held_out < _ENOUGH_HELD_OUT))]))
    tuning, solutions = Tuning(), list[tuple[Doubles, Doubles]]()
    if any(len(scored) for _, scored in trials):
        tuning, solutions = tune(trials, y, weights, likelihood, deadline)

    def as_line(regression: Regression, solution: tuple[Doubles, Doubles]) -> Line:
        kernel, bias = (tuning.gain * array for array in solution)
        kernel, bias = affine.fold(kernel, regression.at_mean + bias, before=inputs.scaling)
        return Line(kernel, bias, kernel)

    of_folds = [as_line(own, found) for (own, _), found in zip(trials, solutions, strict=False)]
    for regression, _ in map(of_fold, splits[len(of_folds) :]):
        of_folds.append(as_line(regression, regression.solve(tuning.penalty)))
    kernel, bias = whole.solve(tuning.penalty)
    if reach is not None and likelihood.is_squared:
        residuals = y - whole.effects(kernel, whole.at_mean + bias)
        reach = reach.closed(trends.level_ends(inputs.z, kernel, residuals, weights) & ~is_widened)
    elif reach is not None:
        # One wrong certainty in a long tail would cost more than a trend there could gain.
        reach = reach.closed(trends.long_tails(inputs.z))
    line = as_line(whole, (kernel, bias))
    return LinearModel(line, of_folds, reach, likelihood, y_scaling, whole.at_mean)


class _Standardized:
    """The inputs of some rows as a `Regression` takes them, and the scaling that makes them so."""

    def __init__(self, training: TableData, rows: Indices, reach: Reach | None) -> None:
        self._training, self._rows, self._reach = training, rows, reach
        self.scaling = self._standard()
        self.z = self._made_of(training.x)
        self.axes = Axes.of(self.z)

    def z_of(self, data: TableData) -> Floats:
        """The same for a `blind_to` of the training rows."""
        return self.z if data is self._training else self._made_of(data.x)

    def _standard(self) -> Scaling:
        training = self._training
        # Until the mean is known, the first row stands in for it, so that squares keep the digits.
        first = self._reached(training.x[self._rows[:1]])[0]
        total, squares, low, high = np.zeros((4, len(first)))
        for block in blocks_of(training.x, self._rows):
            x = self._reached(block) - first
            total += x.sum(0)
            squares += np.einsum("ri,ri->i", x, x)
            low, high = np.minimum(low, x.min(0)), np.maximum(high, x.max(0))
        mean = total / len(self._rows)
        variance = (squares / len(self._rows) - mean**2).clip(0)
        # Only a column of two values has this variance. Standardized, a rare flag would escape the
        # penalty.
        is_flag = variance >= (1 - 1e-6) * (high - mean) * (mean - low)
        scale = reciprocal(np.where(is_flag, high - low, np.sqrt(variance)))
        scale[splitting.redundant_means(training)] = 0
        return Scaling(first + mean, scale)

    def _made_of(self, x: Matrix) -> Floats:
        def standardized(rows: Indices) -> Doubles:
            return self.scaling(self._reached(x[rows]))

        return Expanding(standardized, self._rows, x.shape[1], np.dtype(np.float32)).whole()

    def _reached(self, x: Doubles) -> Doubles:
        return x if self._reach is None else self._reach(x)


def _as_borne_out(
    reach: Reach, training: TableData, rows: Indices, y: Floats, weights: Floats
) -> Reach:
    """The reach, widened to those outliers whose targets show that they are real."""
    inputs = _Standardized(training, rows, reach)
    regression = Regression(inputs.z, y, weights, Likelihood(), inputs.axes)
    kernel, bias = regression.solve(Tuning().penalty)
    residuals = y - regression.effects(kernel, regression.at_mean + bias)
    places = np.flatnonzero(reach.outliers.any(0) & (inputs.scaling.scale != 0))
    columns = np.concatenate([block[:, places] for block in blocks_of(training.x, rows)])
    for i, values in zip(places.tolist(), columns.T, strict=True):
        z = inputs.z[:, i].astype(float)
        left_to_it = residuals + z[:, None] * kernel[i]
        for side in np.flatnonzero(reach.outliers[:, i]).tolist():
            distances = (values - reach.near[side, i]) * (1 if side else -1)
            outliers = np.flatnonzero(distances > abs(reach.far[side, i] - reach.near[side, i]))
            outliers = outliers[np.argsort(distances[outliers])]
            moves = (values[outliers] - reach.near[side, i]) * inputs.scaling.scale[i]
            if count := trends.outliers_borne_out(z, left_to_it, weights, outliers, moves):
                reach = reach.widened(
                    side, i, values[outliers[count - 1]], values[outliers[count:]]
                )
    return reach
