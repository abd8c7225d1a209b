"""Finding outliers, which lie so far from all other values that they would set a scale alone."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlpfit.base.errors import quote
from mlpfit.base.types import Doubles, Indices, Mask
from mlpfit.net.names import firm
from mlpfit.tabular.blocks import Expanding, Matrix, blocks_of
from mlpfit.tabular.columns.data import TableData
from mlpfit.tabular.columns.inference import FEW
from mlpfit.tabular.columns.learning import FEWEST_ROWS
from mlpfit.tabular.reading.ranges import FAR_WIDTHS, Range, range_of

MARGIN = 0.25
"""How far beyond the range of the other values an outlier is clipped, in widths of that range."""
_OUTER_SHARE = 0.05
"""At each end of a column, at most this share of the distinct values may be outliers."""
_RARE = 0.01
"""Outliers are rare if they are in at most this share of the rows."""
_RUINOUS_WIDTHS = 20
"""Standardized beside outliers this far away, the other values can hardly be told apart."""
_SAMPLED_CELLS = 2**22


def value_counts(matrix: Matrix) -> list[tuple[Doubles, Indices]]:
    """For each column, its distinct values in order and the number of rows that have each.

    Of a large matrix, only a sample of the rows is counted, with each column's extremes.
    """
    stride = len(matrix) * matrix.shape[1] // _SAMPLED_CELLS + 1
    rows = np.arange(len(matrix))
    if stride > 1:  # At random, as evenly spaced rows could fall in with a cycle of the table.
        rows = np.sort(np.random.default_rng(0).choice(rows, len(rows) // stride + 1, False))
    parts = list(blocks_of(matrix, rows))
    if stride > 1:
        ends = np.array([[block.min(0), block.max(0)] for block in blocks_of(matrix)])
        parts.append(np.array([ends[:, 0].min(0), ends[:, 1].max(0)]))
    return [np.unique(column, return_counts=True) for column in np.concatenate(parts).T]


def inlier_range(
    values: Doubles, counts: Indices, *, widths: float = FAR_WIDTHS, share: float = 1
) -> Range:
    """The least and the greatest of a column's `value_counts` that are not outliers.

    Outliers lie beyond an empty stretch of so many `widths` of the other values' range. They are
    in one row, or in at most this `share` of the rows.
    """
    rows = counts.sum()
    if len(values) > FEW:
        outer = aside = max(1, int(_OUTER_SHARE * len(values)))
        most_rows = max(1, share * rows)
    else:  # A few values may be settings, such as 1, 10 and 1,000, so an outlier has to be rare.
        outer, aside, most_rows = 1, 0, min(share, _RARE) * rows

    def last_inlier(rising: Doubles, counts: Indices) -> float:
        """The greatest inlier. The lowest values are left aside, as they may be outliers too."""
        rising, rows_after = rising[aside:], (rows - counts.cumsum())[aside:-1]
        spans = rising[:-1] - rising[0]
        is_last = (np.diff(rising) > widths * spans) & (spans > 0) & (rows_after <= most_rows)
        is_last[:-outer] = False
        return float(rising[is_last.argmax() if is_last.any() else -1])

    return -last_inlier(-values[::-1], counts[::-1]), last_inlier(values, counts)


class Reach(NamedTuple):
    """How far the default net follows each input. Each array has the low ends, then the high ones.

    Its members see an input clipped to the `near` ends. Its line follows it to the `far` ends. A
    value beyond those is taken for a mistake, and counts as if it were at the near end.
    """

    near: Doubles
    far: Doubles
    outliers: Indices
    """How many training rows are beyond each far end."""
    middles: Doubles
    """A usual value of each input."""

    def __call__(self, x: Doubles) -> Doubles:
        """The inputs as the line sees them."""
        return _reached(x, self.near, self.far)

    def open_ends(self) -> Indices:
        """The side and the input of each end where the line goes further than the members."""
        return np.argwhere(self.far != self.near)

    def widened(self, side: int, i: int, last_real: float, rest: Doubles) -> "Reach":
        """With an end of input `i` past `last_real`, and short of the `rest` of its outliers."""
        far, outliers = self.far.copy(), self.outliers.copy()
        real = np.append(self.near[:, i], last_real)
        far[side, i], outliers[side, i] = far_end(side, self.near[side, i], real, rest), len(rest)
        return self._replace(far=far, outliers=outliers)

    def closed(self, ends: Mask) -> "Reach":
        """With no trend at these ends."""
        return self._replace(far=np.where(ends, self.near, self.far))

    def without_mistakes(self, training: TableData) -> TableData:
        """The rows with a usual value in place of each rare outlier.

        At the near end, a net would fit that one row, and so bend the start of the trend.
        """
        are_rare = (self.outliers > 0) & (self.outliers < FEWEST_ROWS)
        if not are_rare.any():
            return training
        widths = np.diff(self.near, axis=0)[0]  # At a closed end, inliers may be beyond it too.
        lows = np.where(are_rare[0], np.minimum(self.far[0], self.near[0] - widths), -np.inf)
        highs = np.where(are_rare[1], np.maximum(self.far[1], self.near[1] + widths), np.inf)

        def mended(rows: Indices) -> Doubles:
            x = training.x[rows]
            return np.where((x < lows) | (x > highs), self.middles, x)

        return replace(training, x=Expanding(mended, np.arange(len(training)), len(lows)))


def _reached(x: Doubles, near: Doubles, far: Doubles) -> Doubles:
    is_beyond = (x < far[0]) | (x > far[1])
    return np.where(is_beyond, x.clip(*near), x) if is_beyond.any() else x


def far_end(side: int, near: float, real: Doubles, outliers: Doubles) -> float:
    """Where values get so far from the `real` ones that a prediction would warn of them.

    It is short of the first of the `outliers`, but too round to give that away.
    """
    ends, sign = range_of(real), 1 if side else -1
    assert ends is not None
    least = max(sign * (ends[side] - near), 0)
    distance = least + FAR_WIDTHS * (ends[1] - ends[0])
    if len(outliers):
        short = 2.0 ** math.floor(math.log2(0.9 * abs(outliers[0] - near)))
        distance = min(distance, max(least, short))
    return near + sign * distance


def winsorized(training: TableData, held_out: TableData) -> tuple[TableData, TableData, list[str]]:
    """The training and held-out rows with rare outliers clipped, for a net that has no ramps.

    Common outliers stay, as the net will meet them unclipped when it predicts. Each input that has
    such gets one of the warnings that are returned.
    """
    names = training.encoding.input_names if firm(training.encoding.inputs) else ()
    bounds, warnings, clips_training = [], [], False
    for i, (values, counts) in enumerate(value_counts(training.x)):
        whole = values[0], values[-1]
        low, high = inlier_range(values, counts, share=_RARE)
        has_rare_outliers = (low, high) != whole
        clips_training |= has_rare_outliers
        # Held-out rows may have outliers where the training rows have none.
        margin, reach = (widths * (high - low) or np.inf for widths in (MARGIN, FAR_WIDTHS))
        reach = margin if has_rare_outliers else reach
        bounds.append([[low - margin, high + margin], [low - reach, high + reach]])
        if not has_rare_outliers and inlier_range(values, counts, widths=_RUINOUS_WIDTHS) != whole:
            warnings.append(
                f"In {quote(names[i]) if names else f'input {i}'}, over {_RARE:.0%} of the values "
                "are far from all others, which a single net will then hardly tell apart. If they "
                "stand for gaps, mark them so. The default net, with no hidden layers given, can "
                "cope with them."
            )
    near, far = np.transpose(bounds, (1, 2, 0))

    def clipped(data: TableData) -> TableData:
        def clip(rows: Indices) -> Doubles:
            return _reached(data.x[rows], near, far)

        return replace(data, x=Expanding(clip, np.arange(len(data)), len(bounds)))

    return clipped(training) if clips_training else training, clipped(held_out), warnings


def target_warnings(data: TableData) -> list[str]:
    """A warning for each target that has outliers. They are trained on as they are."""
    if data.targets.classes:
        return []
    warnings = []
    for name, (values, counts) in zip(data.targets.names, value_counts(data.y), strict=True):
        low, high = inlier_range(values, counts, widths=_RUINOUS_WIDTHS, share=_RARE)
        if (low, high) != (values[0], values[-1]):
            furthest = values[0 if low - values[0] > values[-1] - high else -1]
            warnings.append(
                f"The target {quote(name)} has a few values far from all others, such as "
                f"{furthest:.6g}. They count in full, so correct any that is a mistake."
            )
    return warnings
