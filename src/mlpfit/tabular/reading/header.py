"""Telling a row of names from a row of data, by the rows below it."""

import math
from enum import Enum, auto

import numpy as np

from mlpfit.tabular.reading import dates, numerals
from mlpfit.tabular.reading.cells import CellArray
from mlpfit.tabular.reading.gaps import Gaps

_FEWEST_NUMBERED = 3
"""A row that counts 0, 1, 2 is a header. A mere 0, 1 may well be data."""
_FEWEST_COMPARED, _FEWEST_ROWS = 10, 3
"""Beside fewer numbers, a row may well stand out by chance."""
_MOST = 0.75
"""Whole numbers stand out above numbers of which this share have a fraction."""


class Verdict(Enum):
    """What a row is taken for."""

    NAMES = auto()
    EITHER = auto()
    DATA = auto()


def judge(row: CellArray, below: CellArray, gaps: Gaps) -> Verdict:
    """Whether `row` names the columns of `below`, which is `(rows, columns)`."""
    numbers: list[tuple[object, list[object]]] = []
    labels_recur = []
    has_date = False
    for given, column in zip(row, below.T, strict=True):
        cell = gaps.clean(given)
        if cell is None:
            continue
        values = [value for value in map(gaps.clean, column) if value is not None]
        kind = _kind(cell)
        if kind != "number" and _are_mostly(values, "number"):
            return Verdict.NAMES
        if kind == "number":
            numbers.append((cell, values))
        elif (kind == "date") != _are_mostly(values, "date"):
            return Verdict.NAMES
        elif kind == "date":
            has_date = True
        else:
            labels_recur.append(cell in values)

    if not numbers and not has_date:
        # Files that were joined end to end repeat their header, but far less often than a label.
        is_repeated = (below == row).all(axis=1).sum() == (below == row).sum(axis=0).max(initial=0)
        is_data = bool(labels_recur) and all(labels_recur) and not is_repeated
        return Verdict.EITHER if is_data else Verdict.NAMES
    if any(labels_recur):
        return Verdict.DATA
    if _is_numbering([cell for cell, _ in numbers]):
        return Verdict.NAMES
    if not labels_recur:
        return Verdict.EITHER if _are_unlike(numbers) else Verdict.DATA
    # Its text says nothing, as in `Ann,23,170` or `country,2023,2024`.
    stand_out = sum(_stands_out(cell, values) for cell, values in numbers)
    return Verdict.NAMES if 2 * stand_out > len(numbers) else Verdict.EITHER


def _are_unlike(numbers: list[tuple[object, list[object]]]) -> bool:
    """For a row of nothing but numbers, such as wavelengths or `0,1` above measurements."""
    below = np.array([_value(value) for _, values in numbers for value in values])
    if len(below) < _FEWEST_COMPARED or any(len(values) < _FEWEST_ROWS for _, values in numbers):
        return False
    own = np.array([_value(cell) for cell, _ in numbers])
    counts_up = len(own) > 1 and (own[1:] > own[:-1]).all() and (own == np.rint(own)).all()
    if counts_up and (below != np.rint(below)).mean() > _MOST:
        return True
    return all(_stands_out(cell, values) for cell, values in numbers)


def _kind(cell: object) -> str:
    if numerals.is_number(cell):
        return "number"
    return "date" if dates.is_date(cell) else "label"


def _are_mostly(values: list[object], kind: str) -> bool:
    return 2 * sum(_kind(value) == kind for value in values) > len(values)


def _value(cell: object) -> float:
    numeral = numerals.from_cell(cell, ".") or numerals.from_cell(cell, ",")
    return numeral.value if numeral else math.nan


def _stands_out(cell: object, values: list[object]) -> bool:
    """Whether the number is further from those below it than they are from each other."""
    others = [value for value in map(_value, values) if math.isfinite(value)]
    if not others:
        return True
    low, high = min(others), max(others)
    return not low - (high - low) <= _value(cell) <= high + (high - low)


def _is_numbering(cells: list[object]) -> bool:
    """Whether these count from 0, like the header of a saved frame whose columns had no names."""
    counts_up = all(str(cell) == str(i) for i, cell in enumerate(cells))
    return counts_up and len(cells) >= _FEWEST_NUMBERED
