"""Values far from the rest of a column: outside its range in training, or sentinels.

A sentinel stands for a missing value, as -999 or 9999-12-31 does. It has such a form, lies at one
end of its column, and is far from all else. A value that is only one of these, such as the lowest
setting of an experiment, is real.
"""

import math
import re
from typing import TypeAlias

import numpy as np

from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles, Mask
from mlpfit.tabular.reading import dates
from mlpfit.tabular.reading.table import Table

Range: TypeAlias = tuple[float, float]
"""A low and a high end."""

FAR_WIDTHS = 5
"""How many widths of a range away is far. Rows held out of real tables seldom get so far."""
_FAR_RATIO = 100
"""So many times too small is far as well, as 250 is for prices from 100,000 to 900,000."""
_MARGIN, _TINY = 0.02, 1e-300
_STEPS = 4
"""A rounded range has ends that are multiples of a step, of which it spans at least so many."""

_NINES = re.compile(r"99+(\.9+)?|999\.25")
"""Well logs have -999.25."""
_SURVEY_CODES = re.compile(r"9+[78]|888+|777+")
"""For "refused" and "does not know". They count only if they repeat."""
_ENDS_OF_TYPES = (2**15 - 1, -(2**15), 2**16 - 1, 2**31 - 1, -(2**31), 2**32 - 1)
_FILL_VALUE, _FILL_WIDTHS = 1e20, 1e6
"""NumPy's masked arrays and netCDF fill with numbers this large. One lies so many widths away."""
_DATES = re.compile(r"(0001|1753|1800|1900|1970)-01-01|1899-12-3[01]|\d[09]99-(12-31|01-01|09-09)")
_MOST_SENTINELS = 3
"""How many are looked for at each end of a column."""
_MOST_SETTINGS = 12
"""A column with no more distinct values may be an experiment's settings."""
REPEATED = 3
"""So many rows with one odd value are no accident."""

# How far from the rest a sentinel lies, in widths of the rest.
_APART, _FAR, _VERY_FAR = 1, 3, 10


def rounded_outwards(low: float, high: float, margin: float) -> Range:
    """Round numbers that lie beyond these two by at least `margin` of their distance.

    A column's extremes are the values of single rows, and a stored range must not give them away.
    These ends show them only to within a tenth of the range.
    """
    width = high - low
    power = math.floor(math.log10(width / _STEPS))
    digit = max(digit for digit in (1, 2, 5) if digit == 1 or digit * 10.0**power <= width / _STEPS)
    step = digit * 10.0**power
    steps = math.floor((low - margin * width) / step), math.ceil((high + margin * width) / step)
    below, above = (float(f"{count * digit}e{power}") for count in steps)
    return below, above


def range_of(values: Doubles) -> Range | None:
    """A rounded range around all values, which keeps their sign. NaN is passed over."""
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
    """Which values are far outside the range. NaN is not."""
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


def refuse_sentinels(table: Table, name: str, values: Doubles, *, is_date: bool = False) -> None:
    """`values` are the numbers or days of the table's column, with NaN where there is none."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    found = [
        *_sentinels_at_start(distinct, counts.tolist(), is_date=is_date),
        *_sentinels_at_start(distinct[::-1], counts[::-1].tolist(), is_date=is_date),
    ]
    if found:
        show = dates.as_text if is_date else _as_text
        is_found = np.isin(values, found)
        raise InputError(
            f"{table.where(int(is_found.argmax()))}, column {quote(name)}: {is_found.sum():,} of "
            f"{len(values):,} rows have {' and '.join(map(show, sorted(found)))}, far from all "
            "other values. If that stands for a gap, list it in missing. If it is real, give an "
            "empty list for missing, or add empty text to yours. A net keeps the missing of its "
            "fit."
        )


def _sentinels_at_start(distinct: Doubles, counts: list[int], *, is_date: bool) -> list[float]:
    """The sentinels among the first of a column's values, in either order."""
    for size in range(min(_MOST_SENTINELS, len(distinct) - 1), 0, -1):
        values, rest = distinct[:size].tolist(), distinct[size:]
        each = zip(values, counts, strict=False)
        if all(_is_sentinel(value, count, rest, is_date=is_date) for value, count in each):
            return values
    return []


def _is_sentinel(value: float, count: int, rest: Doubles, *, is_date: bool) -> bool:
    """`rest` is the column's other distinct values, the nearest first."""
    # The width is measured from the median, as the other end may have a sentinel too.
    width = 2 * abs(rest[0] - np.median(rest))
    size, is_repeated = abs(value), count >= REPEATED
    is_only_negative, is_nines = value < 0 <= rest[0], _NINES.fullmatch(_as_text(size))
    is_no_refund = size > 100 or (is_repeated and len(rest) > _MOST_SETTINGS)
    if is_only_negative and is_nines and is_no_refund and not is_date:
        return True
    widths = abs(value - rest[0]) / width if width else 0
    if is_date:
        return widths > _APART and _DATES.fullmatch(dates.as_text(value)) is not None
    if size >= _FILL_VALUE and not is_nines:
        return widths > _FILL_WIDTHS
    is_code = is_repeated and _SURVEY_CODES.fullmatch(_as_text(size))
    if not (is_nines or is_code or value in _ENDS_OF_TYPES):
        # Such as -200 among concentrations
        is_odd = is_only_negative and value % 1 == 0 and len(rest) > _MOST_SETTINGS
        return is_odd and is_repeated and widths > _FAR
    end_in_nine = [_as_text(other).endswith("9") for other in rest[:_MOST_SETTINGS]]
    if 2 * sum(end_in_nine) > len(end_in_nine) and value > 0:  # Prices such as 49, 99 and 999
        return widths > _VERY_FAR**2
    if size < 100 and value > 0:
        return is_repeated and widths > _VERY_FAR
    if not is_repeated:
        return widths > (_VERY_FAR if len(rest) > _MOST_SETTINGS else _VERY_FAR**2)
    return widths > (_APART if value < 0 else _FAR)


def _as_text(value: float) -> str:
    """A number with no more digits of a fraction than float32 has."""
    return f"{value:.15g}" if value % 1 == 0 else f"{value:.7g}"
