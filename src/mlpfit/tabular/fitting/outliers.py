"""Finding outliers, which lie so far from all other values that they would set a scale alone."""

from dataclasses import replace

import numpy as np

from mlpfit.base.errors import quote
from mlpfit.base.types import Doubles, Indices
from mlpfit.net.names import firm
from mlpfit.tabular.blocks import Expanding, Matrix, blocks_of
from mlpfit.tabular.columns.data import TableData
from mlpfit.tabular.columns.inference import FEW
from mlpfit.tabular.reading.ranges import FAR_WIDTHS, Range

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
        margin = (MARGIN if has_rare_outliers else FAR_WIDTHS) * (high - low) or np.inf
        bounds.append((low - margin, high + margin))
        if not has_rare_outliers and inlier_range(values, counts, widths=_RUINOUS_WIDTHS) != whole:
            warnings.append(
                f"In {quote(names[i]) if names else f'input {i}'}, over {_RARE:.0%} of the values "
                "are far from all others, which a single net will then hardly tell apart. If they "
                "stand for gaps, mark them so. The default net, with no hidden layers given, can "
                "cope with them."
            )
    lows, highs = np.array(bounds).T

    def clipped(data: TableData) -> TableData:
        def clip(rows: Indices) -> Doubles:
            return np.clip(data.x[rows], lows, highs)

        return replace(data, x=Expanding(clip, np.arange(len(data)), len(lows)))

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
