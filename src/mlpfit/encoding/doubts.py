"""Telling a caller where a table is not like the one that a net was fitted to.

What is said of a single row holds none of its numbers. Python then shows it once, and not at every
move of a bot.
"""

from collections.abc import Sequence

import numpy as np

from mlpfit.base import errors
from mlpfit.base.errors import quote
from mlpfit.base.types import Doubles, Mask
from mlpfit.tabular.reading import dates, ranges
from mlpfit.tabular.reading.cells import Cells
from mlpfit.tabular.reading.labels import UNKNOWN
from mlpfit.tabular.reading.ranges import Range
from mlpfit.tabular.reading.table import Table

_MANY_ROWS = 10
"""In fewer rows, a column may by chance have nothing but gaps, or rare categories."""


def far_outside(cells: Cells, values: Doubles, known: Range, *, is_date: bool) -> str | None:
    """What to say of a column's values that are far outside its range, if it has any."""
    low, high = known
    if low == high:  # A constant column has no effect.
        return None
    is_far = ranges.are_far(values, known)
    if not is_far.any():
        return None
    show = dates.as_text if is_date else "{:.6g}".format
    said = f"{quote(cells.name)} is far outside its range of {show(low)} to {show(high)}"
    if len(values) == 1:
        return said
    row = int(is_far.argmax())
    first = f"{cells.context.where(row)}, has {show(values[row])}"
    return f"{said} in {is_far.sum():,} of {len(values):,} rows ({first})"


def of_gaps(cells: Cells, values: Doubles, *, are_usual: bool) -> str | None:
    """What to say of a column that has only gaps, or mostly gaps where training had none."""
    is_gap = np.isnan(values)
    if is_gap.all() and (len(values) >= _MANY_ROWS or not are_usual):
        return f"{quote(cells.name)} has only gaps"
    if _are_most(is_gap) and not are_usual:
        return f"{quote(cells.name)} has gaps in {is_gap.sum():,} of {len(values):,} rows"
    return None


def of_unknown(cells: Cells, places: Doubles, *, are_usual: bool) -> str | None:
    """What to say of unknown categories: any if training had none, and else a column full."""
    is_unknown = places == UNKNOWN
    are_all = len(places) >= _MANY_ROWS and not (places >= 0).any()
    if not is_unknown.any() or (are_usual and not are_all):
        return None
    unknown = list(dict.fromkeys(map(cells.gaps.clean, cells.array[is_unknown])))
    said = f"{quote(cells.name)} has the unknown categories {quote(unknown)}"
    return said if len(places) == 1 else f"{said} in {is_unknown.sum():,} of {len(places):,} rows"


def _are_most(rows: Mask) -> bool:
    return len(rows) >= _MANY_ROWS and 2 * int(rows.sum()) > len(rows)


def rows_of_nothing(table: Table, is_blank: Mask) -> list[str]:
    """A warning of the rows that give a net nothing to go by, as a row of units may, or none."""
    if not is_blank.any() or is_blank.all():  # If all do, each column is named.
        return []
    return [
        f"{is_blank.sum():,} of {table.length:,} rows have no value for any input. The first: "
        f"{table.where(int(is_blank.argmax()))}."
    ]


def warn(messages: Sequence[str]) -> None:
    """Give them as one warning."""
    if messages:
        errors.warn(" ".join(messages))
