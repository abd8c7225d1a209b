"""Finding the table in a grid of cells: its header, among titles and empty rows and columns."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from mlpfit.base.errors import InputError
from mlpfit.base.types import Indices, Mask
from mlpfit.tabular.reading import dates, numerals, summaries
from mlpfit.tabular.reading.cells import NOT_COMPUTED, UNCOMPUTED, CellArray, Missing
from mlpfit.tabular.reading.options import Expected, ReadOptions
from mlpfit.tabular.reading.table import TEXT, CellArrays, Table, fold_name, locator

_Verdict: TypeAlias = Literal["names", "data", "either"]
"""What a row is taken for."""

ROWS_LOOKED_AT = 200
"""A file's layout is judged by so many of its first rows."""
_NUMBERED = re.compile(r"column\d+")
"""The folded name of a column in a file that has no header."""
_FEWEST_NUMBERED = 3
"""A row that counts 0, 1, 2 is a header. A mere 0, 1 may well be data."""
_FEWEST_COMPARED, _FEWEST_ROWS = 10, 3
"""Above fewer numbers in all, or in one column, a row may well stand out by chance."""
_SHARE_OF_FRACTIONS = 0.75
"""Whole numbers stand out above numbers of which this share have a fraction."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Grid:
    """Every cell of a delimited file or of a sheet, and where each row stands in it."""

    cells: CellArray
    """Objects or NumPy strings, `(rows, columns)`. Short rows are padded with empty text."""
    widths: Indices
    """How many cells each row had before the padding."""
    lines: Indices
    """The line of the file, or the row of the sheet, that each row starts on, counted from 1."""
    unit: str
    """What a message calls one of `lines`: "line" or "row"."""

    @cached_property
    def filled(self) -> Mask:
        """Which cells hold more than white space."""
        if self.cells.dtype == TEXT:
            return (self.cells != "") & ~np.strings.isspace(self.cells)
        flat = (not isinstance(cell, str) or bool(cell.strip()) for cell in self.cells.flat)
        return np.fromiter(flat, bool, self.cells.size).reshape(self.cells.shape)

    def contents(self, row: int) -> CellArray:
        """The filled cells of a row."""
        return self.cells[row, self.filled[row]]

    def has_numbers(self, row: int) -> bool:
        return any(map(numerals.is_number, self.contents(row)))


def find_table(grid: Grid, source: str, options: ReadOptions, expected: Expected) -> Table:
    """The table in a grid, which messages call `source`. Its `layout` says what was decided."""
    rows = np.flatnonzero(grid.filled.any(axis=1))
    if not len(rows):
        raise InputError("The file is empty.")
    place = locator(source, grid.unit, grid.lines)
    warnings: list[str] = []
    header = None
    if options.header is None:
        header = _find_header(grid, rows[:ROWS_LOOKED_AT], options, expected.names)
        if header is not None:
            is_half_full = 2 * grid.filled[:header].sum(axis=1) > grid.filled[header].sum()
            lost = next(filter(grid.has_numbers, np.flatnonzero(is_half_full).tolist()), None)
            if lost is not None:
                warnings.append(
                    f"{place(lost)} has numbers, but is left out with all else above the header "
                    f"on {grid.unit} {grid.lines[header]}."
                )
    elif options.header:  # 0 says that there is none.
        if options.header not in grid.lines[rows]:
            raise InputError(
                f"header is {options.header}, but no row with any cells starts on that line."
            )
        header = int(np.flatnonzero(grid.lines == options.header)[0])

    if header is None:
        first = start = rows[0]
        layout = "no header"
    else:
        first, start = header, header + 1
        rows = rows[rows > header]
        layout = f"header on {grid.unit} {grid.lines[header]}"
    _check_widths(grid, rows, first)
    columns = np.flatnonzero(grid.filled[first:].any(axis=0))
    has_totals = summaries.ends_in_totals(grid.cells, rows, columns)
    if has_totals:
        layout += f", totals on {grid.unit} {grid.lines[rows[-1]]} left out"
        warnings.append(f"{place(rows[-1])} holds totals, so it is left out.")
        rows = rows[:-1]
    left = columns[0] if grid.unit == "row" else 0  # A sheet's table may start anywhere.
    if header is None and columns[-1] + 1 - left > len(columns):
        warnings.append(
            f"{source} has no header, and its empty columns are not counted: the last of "
            f"{columns[-1] + 1} is called 'column {len(columns)}'."
        )

    # A row of empty cells is kept, so that predictions line up with the file. A blank line is
    # such a row only if there is a single column. A spreadsheet may pad its end with either.
    numbers, end = np.arange(len(grid.cells)), rows[-1] + 1 if len(rows) else start
    has_cells = grid.widths >= min(2, len(columns))
    is_among = (numbers < end) & (has_cells | (len(columns) == 1))
    is_last = (numbers >= end) & has_cells & expected.has_blank_rows & (not has_totals)
    filled, rows = rows, np.union1d(rows, numbers[(numbers >= start) & (is_among | is_last)])

    names = [f"column {number}" for number in range(1, len(columns) + 1)]
    if header is not None:
        for i, cell in enumerate(grid.cells[header, columns]):
            if cell == UNCOMPUTED:
                raise InputError(f"The name of column {i + 1} {NOT_COMPUTED}")
            if grid.filled[header, columns[i]]:
                names[i] = str(cell)
    is_one_run = len(rows) and rows[-1] - rows[0] < len(rows)
    chosen = slice(rows[0], rows[-1] + 1) if is_one_run else rows  # A slice copies nothing.
    return Table(
        CellArrays(names, lambda i: grid.cells[chosen, columns[i]]),
        len(rows),
        options,
        locator(source, grid.unit, grid.lines[rows]),
        blank_rows=np.flatnonzero(~np.isin(rows, filled)).tolist(),
        layout=layout,
        warnings=warnings,
    )


def has_names(cells: CellArray, names: Sequence[str]) -> bool:
    """Whether a row has all of these names. No file spells out a name such as `column 2`."""
    wanted = {name for name in map(fold_name, names) if not _NUMBERED.fullmatch(name)}
    return bool(wanted) and wanted <= {fold_name(str(cell)) for cell in cells}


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


def _find_header(
    grid: Grid, rows: Indices, options: ReadOptions, expected: Sequence[str]
) -> int | None:
    """The one of `rows` that has the names, if any does."""
    missing = Missing().adding(options.missing)
    row, verdict = _first_row(grid, rows, missing)
    if has_names(grid.contents(row), expected):
        return row
    for i, other in enumerate(rows.tolist()):
        is_half_full = 2 * grid.filled[other].sum() > grid.filled[row].sum()
        if is_half_full and has_names(grid.contents(other), expected):
            if _judge(grid.cells[other], grid.cells[rows[i + 1 :]], missing) != "data":
                return other
            break
    if verdict != "either":
        return row if verdict == "names" else None
    if expected:  # The row lacks the expected names, such as `column 2`, so it is no header.
        return None
    raise InputError(
        f"{grid.unit.capitalize()} {grid.lines[row]} may be the header or data. Give "
        f"{grid.lines[row]} for header if it has names, and otherwise 0."
    )


def _first_row(grid: Grid, rows: Indices, missing: Missing) -> tuple[int, _Verdict]:
    """The row that the table starts with, and what it is.

    Titles and notes fill few cells, so the header is the first full row, or names just above it.
    """
    counts = grid.filled[rows].sum(axis=1)
    later = slice(len(rows) // 2, None)  # This half is clear of titles.
    is_full = counts >= np.median(counts[later])
    if grid.has_numbers(rows[-1]):
        # Spaces may split a title into more cells than a row has. Above numbers, names stand out.
        is_full &= counts <= grid.widths[rows[later]].max()
    full = int(np.argmax(is_full))
    verdict = _judge(grid.cells[rows[full]], grid.cells[rows[full + 1 :]], missing)
    if verdict == "names" and not grid.has_numbers(rows[full]):
        return int(rows[full]), verdict
    # A header need not be full: a saved frame has no name for its index. The rows between it and
    # the first full one are then data with missing cells.
    for above in reversed(range(full)):
        if 2 * counts[above] < counts[full]:
            continue
        if _judge(grid.cells[rows[above]], grid.cells[rows[full:]], missing) == "names":
            while above and counts[above - 1] >= counts[above]:
                if grid.has_numbers(rows[above - 1]):
                    break
                above -= 1  # That was a row of units, below the names.
            return int(rows[above]), "names"
    return int(rows[full]), verdict


def _judge(row: CellArray, below: CellArray, missing: Missing) -> _Verdict:
    """Whether `row` names the columns of `below`, which is `(rows, columns)`."""
    numbers: list[tuple[object, list[object]]] = []  # Each number of the row, and the cells below
    labels_recur = []
    has_date = False
    for given, column in zip(row, below.T, strict=True):
        cell = missing.clean(given)
        if cell is None:
            continue
        values = [value for value in map(missing.clean, column) if value is not None]
        kind = _kind(cell)
        if kind == "number":
            numbers.append((cell, values))
            continue
        kinds = list(map(_kind, values))
        are_numbers, are_dates = (2 * kinds.count(each) > len(kinds) for each in ("number", "date"))
        if are_numbers or are_dates != (kind == "date"):
            return "names"
        if kind == "date":
            has_date = True
        else:
            labels_recur.append(cell in values)

    if not numbers and not has_date:
        # Files that were joined end to end repeat their header, but far less often than a label.
        is_repeated = (below == row).all(axis=1).sum() == (below == row).sum(axis=0).max(initial=0)
        is_data = bool(labels_recur) and all(labels_recur) and not is_repeated
        return "either" if is_data else "names"
    if any(labels_recur):
        return "data"
    counts_from_0 = all(str(cell) == str(i) for i, (cell, _) in enumerate(numbers))
    if counts_from_0 and len(numbers) >= _FEWEST_NUMBERED:  # A saved frame that had no names
        return "names"
    own = np.array([_value(cell) for cell, _ in numbers])
    columns = [list(map(_value, values)) for _, values in numbers]
    standing_out = sum(map(_stands_out, own, columns))
    if labels_recur:  # The labels say nothing, as in `Ann,23,170` or `country,2023,2024`.
        return "names" if 2 * standing_out > len(numbers) else "either"

    # The row has no label. It may still be names, such as wavelengths or `0,1` above measurements.
    others = np.array([value for column in columns for value in column])
    if len(others) < _FEWEST_COMPARED or min(map(len, columns)) < _FEWEST_ROWS:
        return "data"
    counts_up = len(own) > 1 and (own[1:] > own[:-1]).all() and (own == np.rint(own)).all()
    is_above_fractions = counts_up and (others != np.rint(others)).mean() > _SHARE_OF_FRACTIONS
    return "either" if is_above_fractions or standing_out == len(numbers) else "data"


def _kind(cell: object) -> str:
    if numerals.is_number(cell):
        return "number"
    return "date" if dates.is_date(cell) else "label"


def _value(cell: object) -> float:
    numeral = numerals.from_cell_with_either_mark(cell)
    return numeral.value if numeral else math.nan


def _stands_out(number: float, below: list[float]) -> bool:
    """Whether the number is further from those below it than they are from each other."""
    others = list(filter(math.isfinite, below))
    if not others:
        return True
    low, high = min(others), max(others)
    return not low - (high - low) <= number <= high + (high - low)
