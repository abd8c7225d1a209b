"""What the range of a column in training says of its later values."""

import math
from typing import TypeAlias

import numpy as np

from mlpfit.base.types import Doubles, Mask

Range: TypeAlias = tuple[float, float]
"""A low and a high end."""

FAR_WIDTHS = 5
"""How many widths of a range away is far. Rows held out of real tables seldom get so far."""
_FAR_RATIO = 100
"""So many times too small is far as well, as 250 is for prices from 100,000 to 900,000."""
_MARGIN, _TINY = 0.02, 1e-300
_STEPS = 4
"""A rounded range has ends that are multiples of a step, of which it spans at least so many."""


def rounded_outwards(low: float, high: float, margin: float) -> Range:
    """Round numbers that lie beyond these two by at least `margin` of their distance.

    They tell of a column's extremes, which are those of single rows, only to within a tenth of its
    range.
    """
    width = high - low
    power = math.floor(math.log10(width / _STEPS))
    digit = max(digit for digit in (1, 2, 5) if digit == 1 or digit * 10.0**power <= width / _STEPS)
    step = digit * 10.0**power
    steps = math.floor((low - margin * width) / step), math.ceil((high + margin * width) / step)
    below, above = (float(f"{count * digit}e{power}") for count in steps)
    return below, above


def range_of(values: Doubles) -> Range | None:
    """A rounded range around them all, which keeps their sign. Gaps are passed over."""
    known = values[~np.isnan(values)]
    if not len(known):
        return None
    least, most = float(known.min()), float(known.max())
    if most - least < _TINY:
        return least, least
    low, high = rounded_outwards(least, most, _MARGIN)
    if low <= 0 < least:
        low = _below(least)
    if most < 0 <= high:
        high = -_below(-most)
    return low, high


def are_far(values: Doubles, known: Range) -> Mask:
    """Which values are far outside the range. A gap is not."""
    low, high = known
    margin = FAR_WIDTHS * (high - low)
    far = (values < low - margin) | (values > high + margin)
    # A column that goes over many orders of magnitude may well go over a few more, or cross zero.
    if 0 < high < _FAR_RATIO * low:
        is_sentinel = (values < 0) & (values == np.rint(values))  # Such as -1 among ages.
        far |= is_sentinel | ((values != 0) & (np.abs(values) < low / _FAR_RATIO))
    return far


def _below(positive: float) -> float:
    """A round number between 0 and this one."""
    return rounded_outwards(positive, 2 * positive, _MARGIN)[0] if positive > _TINY else 0.0
