"""Finding the table in a grid of cells, among titles, empty rows and columns, and totals."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np

from mlpfit.base.errors import InputError
from mlpfit.base.types import Indices, Mask
from mlpfit.tables import numerals
from mlpfit.tables.cells import CellArray
from mlpfit.tables.options import ReadOptions
from mlpfit.tables.table import Table, by_name, locator

ROWS_LOOKED_AT = 200
"""A file's layout is judged by so many of its first rows."""
_TOTALS_LABEL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)
_TOTALS_TOLERANCE = 1e-3
"""Relative. The cells may have been rounded after they were added up."""
_FEWEST_SUMMED = 2
"""A row of totals has at least so many rows above it."""
_FEWEST_NUMBERED = 3
"""A row that counts 0, 1, 2 is a header. A mere 0, 1 may well be data."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Grid:
    """Every cell of a delimited file or of a sheet, and where each row stands in it."""

    cells: CellArray
    """Objects, `(rows, columns)`. Short rows are padded with empty text."""
    widths: Indices
    """How many cells each row had before the padding."""
    lines: Indices
    """The line of the file, or the row of the sheet, that each row starts on, counted from 1."""
    unit: str
    """What a message calls one of `lines`: "line" or "row"."""

    @cached_property
    def filled(self) -> Mask:
        """Which cells hold more than white space."""
        flat = np.fromiter(map(_is_filled, self.cells.flat), bool, self.cells.size)
        return flat.reshape(self.cells.shape)

    def contents(self, row: int) -> CellArray:
        """The filled cells of a row."""
        return self.cells[row, self.filled[row]]


def find_table(grid: Grid, path: Path, options: ReadOptions) -> Table:
    """The table in the grid of the file at `path`. Its `layout` says what was decided."""
    rows = np.flatnonzero(grid.filled.any(axis=1))
    if not len(rows):
        raise InputError("The file is empty.")
    if options.header is None:
        header = _guess_header(grid, rows[:ROWS_LOOKED_AT])
    else:
        header = _given_header(grid, rows, options.header)

    if header is None:
        first = rows[0]
        layout = "no header"
    else:
        first = header
        rows = rows[rows > header]
        layout = f"header on {grid.unit} {grid.lines[header]}"
    _check_widths(grid, rows, first)
    columns = np.flatnonzero(grid.filled[first:].any(axis=0))
    if _ends_in_totals(grid.cells, rows, columns):
        layout += f", totals on {grid.unit} {grid.lines[rows[-1]]} left out"
        rows = rows[:-1]

    arrays = (grid.cells[rows, column] for column in columns)
    named = by_name(_column_names(grid, header, columns), arrays)
    where = locator(path, grid.unit, grid.lines[rows])
    return Table(named, len(rows), options, where, layout=layout)


def _given_header(grid: Grid, rows: Indices, line: int) -> int | None:
    """The one of `rows` that starts on that line. Line 0 says that there is no header."""
    if line == 0:
        return None
    if line not in grid.lines[rows]:
        raise InputError(f"header is {line}, but no row with any cells starts on that line.")
    return int(np.flatnonzero(grid.lines == line)[0])


def _guess_header(grid: Grid, rows: Indices) -> int | None:
    """Titles and notes fill few cells, so the header is the first full row, or text just above."""
    counts = grid.filled[rows].sum(axis=1)
    usual_count = np.median(counts[len(counts) // 2 :])  # The later half is clear of titles.
    full = int(np.argmax(counts >= usual_count))
    cells = grid.contents(rows[full])
    if not any(map(_is_number, cells)):
        return int(rows[full])
    # A header need not be full: a saved frame has no name for its index. The rows between it and
    # the first full one are then data with gaps.
    for above in reversed(range(full)):
        is_half_full = 2 * counts[above] >= counts[full]
        if is_half_full and not any(map(_is_number, grid.contents(rows[above]))):
            return int(rows[above])
    if all(map(_is_number, cells)) and not _is_numbering(cells):
        return None
    return int(rows[full])


def _is_numbering(cells: CellArray) -> bool:
    """Whether these count from 0, like the header of a saved frame whose columns had no names."""
    counts_up = all(str(cell) == str(i) for i, cell in enumerate(cells))
    return counts_up and len(cells) >= _FEWEST_NUMBERED


def _column_names(grid: Grid, header: int | None, columns: Indices) -> list[str]:
    names = []
    for number, column in enumerate(columns, start=1):
        if header is not None and grid.filled[header, column]:
            names.append(str(grid.cells[header, column]))
        else:
            names.append(f"column {number}")
    return names


def _check_widths(grid: Grid, rows: Indices, first: int) -> None:
    """Rows must match the `first` one, though any may end in empty cells that others lack."""
    least_width = np.flatnonzero(grid.filled[first])[-1] + 1
    is_short = grid.widths[rows] < least_width
    is_long = grid.filled[rows, grid.widths[first] :].any(axis=1)
    misfits = rows[is_short | is_long]
    if len(misfits):
        row = misfits[0]
        raise InputError(
            f"Line {grid.lines[row]} has {grid.widths[row]} cells, but line {grid.lines[first]} "
            f"has {grid.widths[first]}. If the separator or the header was misjudged, give sep or "
            "header."
        )


def _ends_in_totals(cells: CellArray, rows: Indices, columns: Indices) -> bool:
    """Whether the last of `rows` holds totals.

    The label is not enough, as a firm may be called Total: the row must stand out, or add up.
    """
    if len(rows) <= _FEWEST_SUMMED:
        return False
    label, *totals = cells[rows[-1], columns]
    if not (isinstance(label, str) and _TOTALS_LABEL.fullmatch(label.strip())):
        return False
    above_label = cells[rows[:-1], columns[0]]
    if label in above_label:
        return False
    stands_out = _is_number(above_label[-1]) or "" in totals
    return stands_out or any(
        _adds_up(cells[rows, column], mark) for column, mark in product(columns[1:], numerals.MARKS)
    )


def _adds_up(column: CellArray, decimal: str) -> bool:
    """Whether the last cell is the sum of the numbers above it."""
    *parts, total = (numerals.parse(str(cell).strip(), decimal) for cell in column)
    if total is None:
        return False
    summed = sum(part.value for part in parts if part)
    return math.isclose(summed, total.value, rel_tol=_TOTALS_TOLERANCE)


def _is_filled(cell: object) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())


def _is_number(cell: object) -> bool:
    if isinstance(cell, str):
        return any(numerals.parse(cell.strip(), mark) for mark in numerals.MARKS)
    return isinstance(cell, int | float)
