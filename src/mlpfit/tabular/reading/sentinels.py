"""Refusing a value that unmistakably stands for a missing one, such as -999 or 9999-12-31.

It looks like a sentinel, lies at one end of its column, and is far from all else. A value that is
only one of these, such as the lowest setting of an experiment, is real.
"""

import re

import numpy as np

from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles
from mlpfit.tabular.reading import dates
from mlpfit.tabular.reading.table import Table

_NINES = re.compile(r"99+(\.9+)?|999\.25")
"""Well logs have -999.25."""
_SURVEY_CODES = re.compile(r"9+[78]|888+|777+")
"""For "refused" and "does not know". They count only if they repeat."""
_ENDS_OF_TYPES = (2**15 - 1, -(2**15), 2**16 - 1, 2**31 - 1, -(2**31), 2**32 - 1)
_FILL_VALUE, _FILL_WIDTHS = 1e20, 1e6
"""From here up, as NumPy's masked arrays and netCDF have, if it is so many widths away."""
_DATES = re.compile(r"(0001|1753|1800|1900|1970)-01-01|1899-12-3[01]|\d[09]99-(12-31|01-01|09-09)")
_MOST_SENTINELS = 3
"""At each end."""
_MOST_SETTINGS = 12
"""A column with no more distinct values may be an experiment's settings."""
REPEATED = 3

# How far from the rest a sentinel lies, in widths of the rest.
_APART, _FAR, _VERY_FAR = 1, 3, 10


def refuse(table: Table, name: str, values: Doubles, *, is_date: bool = False) -> None:
    """`values` are the numbers or days of the table's column, with NaN where there is none."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    found = [
        *_at_the_start(distinct, counts.tolist(), is_date=is_date),
        *_at_the_start(distinct[::-1], counts[::-1].tolist(), is_date=is_date),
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


def _at_the_start(distinct: Doubles, counts: list[int], *, is_date: bool) -> list[float]:
    """The sentinels among the first of a column's values, in either order."""
    for size in range(min(_MOST_SENTINELS, len(distinct) - 1), 0, -1):
        values, rest = distinct[:size].tolist(), distinct[size:]
        each = zip(values, counts, strict=False)
        if all(_is_sentinel(value, count, rest, is_date=is_date) for value, count in each):
            return values
    return []


def _is_sentinel(value: float, count: int, rest: Doubles, *, is_date: bool) -> bool:
    """`rest` is the column's other distinct values, the nearest first."""
    # By way of the middle, as the other end may have a sentinel of its own.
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
    """With no more digits of a fraction than float32 has."""
    return f"{value:.15g}" if value % 1 == 0 else f"{value:.7g}"
