"""Finding values that may stand for a missing value, such as -200, 999999 or 9999-12-31.

They lie at one end of their column, apart from the rest. The more one looks like a marker, the
smaller a distance is enough.
"""

import re
from collections.abc import Iterator

import numpy as np

from mlpfit.base.errors import quote
from mlpfit.base.types import Doubles, Indices
from mlpfit.tables import dates

_NINES = re.compile(r"9+(\.9+)?|9+[78]")
"""Surveys count down from 99 for "refused" and "does not know"."""
_MOST_MARKERS = 3
"""At each end."""
_MANY_VALUES = 12
"""A column with no more distinct values may be settings such as 1, 10 and 1,000."""
_FEWEST_REPEATS = 3

# How far from the rest a marker lies, in widths of the rest.
_LONG_NINES_WIDTHS = 0.25
_ODD_WIDTHS = 1
_REPEATED_WIDTHS = 3
_ANY_WIDTHS = 100


def marker_warnings(name: str, values: Doubles, *, is_date: bool = False) -> list[str]:
    """One that names the likely markers in a column of numbers or dates, or none."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    found = {
        **dict(_at_the_start(distinct, counts)),
        **dict(_at_the_start(distinct[::-1], counts[::-1])),
    }
    if not found:
        return []
    show = dates.as_text if is_date else "{:.15g}".format
    listed = " and ".join(map(show, sorted(found)))
    return [
        f"In {quote(name)}, {sum(found.values()):,} of {len(values):,} rows have {listed}, far "
        "from all other values. If that stands for a gap, list it in missing."
    ]


def _at_the_start(distinct: Doubles, counts: Indices) -> Iterator[tuple[float, int]]:
    """The markers among the first of a column's values, in either order, each with its count."""
    for size in range(_MOST_MARKERS, 0, -1):
        rest = distinct[size:]
        if len(rest) < max(2, size + 1):
            continue
        group = list(zip(distinct[:size].tolist(), counts[:size].tolist(), strict=True))
        if all(_is_marker(value, count, rest, counts[size]) for value, count in group):
            yield from group
            return


def _is_marker(value: float, count: int, rest: Doubles, count_of_nearest: int) -> bool:
    """`rest` is the column's other distinct values, the nearest first."""
    # By way of the middle, as the other end may have a marker of its own.
    width = 2 * abs(rest[0] - np.median(rest))
    distance = abs(value - rest[0])
    digits = f"{abs(value):.7g}"
    if _NINES.fullmatch(digits) and (len(digits) > 1 or value < 0):
        is_long = abs(value) > 100
        if distance > width * (_LONG_NINES_WIDTHS if is_long else _ODD_WIDTHS):
            return True
    if len(rest) <= _MANY_VALUES and value >= 0:
        return False
    if distance > width * _ANY_WIDTHS:
        return True
    if value % 1:
        return False
    is_repeated = count >= _FEWEST_REPEATS
    if value < 0 <= rest[0]:
        # -1 among ages, but not as the tail of whole numbers that thin out towards it.
        is_heaped = is_repeated and len(rest) > _MANY_VALUES and count > 2 * count_of_nearest
        return is_heaped or (distance > width * _ODD_WIDTHS and (is_repeated or len(digits) > 1))
    return is_repeated and distance > width * _REPEATED_WIDTHS
