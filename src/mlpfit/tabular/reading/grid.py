"""Finding the table in a grid of cells, among titles, empty rows and columns, and totals."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from mlpfit.base.errors import InputError
from mlpfit.base.types import Indices, Mask
from mlpfit.tabular.reading import numerals
from mlpfit.tabular.reading.cells import NOT_COMPUTED, UNCOMPUTED, CellArray
from mlpfit.tabular.reading.gaps import Gaps
from mlpfit.tabular.reading.header import Verdict, judge
from mlpfit.tabular.reading.options import Expected, ReadOptions
from mlpfit.tabular.reading.table import CellArrays, Table, fold_name, locator
from mlpfit.tabular.reading.texts import TEXT

ROWS_LOOKED_AT = 200
"""A file's layout is judged by so many of its first rows."""
_TOTALS_LABEL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)
_TOTALS_TOLERANCE = 1e-3
"""Relative. The cells may have been rounded after they were added up."""
_FEWEST_SUMMED = 2
"""A row of totals has at least so many rows above it."""
_NUMBERED = re.compile(r"column\d+")
"""The folded name of a column in a file that has no header."""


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
        flat = np.fromiter(map(_is_filled, self.cells.flat), bool, self.cells.size)
        return flat.reshape(self.cells.shape)

    def contents(self, row: int) -> CellArray:
        """The filled cells of a row."""
        return self.cells[row, self.filled[row]]


def find_table(grid: Grid, source: str, options: ReadOptions, expected: Expected) -> Table:
    """The table in a grid, which messages call `source`. Its `layout` says what was decided."""
    rows = np.flatnonzero(grid.filled.any(axis=1))
    if not len(rows):
        raise InputError("The file is empty.")
    place = locator(source, grid.unit, grid.lines)
    warnings: list[str] = []
    if options.header is None:
        header = _find_header(grid, rows[:ROWS_LOOKED_AT], options, expected.names)
        warnings += _data_above(grid, header or 0, place)
    else:
        header = _given_header(grid, rows, options.header)

    if header is None:
        first = start = rows[0]
        layout = "no header"
    else:
        first, start = header, header + 1
        rows = rows[rows > header]
        layout = f"header on {grid.unit} {grid.lines[header]}"
    _check_widths(grid, rows, first)
    columns = np.flatnonzero(grid.filled[first:].any(axis=0))
    has_totals = _ends_in_totals(grid.cells, rows, columns)
    if has_totals:
        layout += f", totals on {grid.unit} {grid.lines[rows[-1]]} left out"
        warnings.append(f"{place(rows[-1])} holds totals, so it is left out.")
        rows = rows[:-1]
    if header is None and _skips_columns(grid, columns):
        warnings.append(
            f"{source} has no header, and its empty columns are not counted: the last of "
            f"{columns[-1] + 1} is called 'column {len(columns)}'."
        )

    # Empty cells are a row of gaps, so that predictions line up with the file. A blank line is
    # one only if there is a single column, and a spreadsheet may pad its end with either.
    numbers, end = np.arange(len(grid.cells)), rows[-1] + 1 if len(rows) else start
    has_cells = grid.widths >= min(2, len(columns))
    is_among = (numbers < end) & (has_cells | (len(columns) == 1))
    is_last = (numbers >= end) & has_cells & expected.has_blank_rows & (not has_totals)
    filled, rows = rows, np.union1d(rows, numbers[(numbers >= start) & (is_among | is_last)])

    is_one_run = len(rows) and rows[-1] - rows[0] < len(rows)
    chosen = slice(rows[0], rows[-1] + 1) if is_one_run else rows  # A slice copies nothing.
    return Table(
        CellArrays(_column_names(grid, header, columns), lambda i: grid.cells[chosen, columns[i]]),
        len(rows),
        options,
        locator(source, grid.unit, grid.lines[rows]),
        blank_rows=np.flatnonzero(~np.isin(rows, filled)).tolist(),
        layout=layout,
        warnings=warnings,
    )


def has_names(cells: CellArray, names: Sequence[str]) -> bool:
    """Whether a row has all of these. No file spells out a name such as `column 2`."""
    wanted = {name for name in map(fold_name, names) if not _NUMBERED.fullmatch(name)}
    return bool(wanted) and wanted <= {fold_name(str(cell)) for cell in cells}


def _given_header(grid: Grid, rows: Indices, line: int) -> int | None:
    """The one of `rows` that starts on that line. Line 0 says that there is no header."""
    if line == 0:
        return None
    if line not in grid.lines[rows]:
        raise InputError(f"header is {line}, but no row with any cells starts on that line.")
    return int(np.flatnonzero(grid.lines == line)[0])


def _find_header(
    grid: Grid, rows: Indices, options: ReadOptions, expected: Sequence[str]
) -> int | None:
    """The one of `rows` that has the names, if any does."""
    gaps = Gaps().adding(options.missing)
    row, verdict = _first_row(grid, rows, gaps)
    if has_names(grid.contents(row), expected):
        return row
    for i, other in enumerate(rows.tolist()):
        is_half_full = 2 * grid.filled[other].sum() > grid.filled[row].sum()
        if is_half_full and has_names(grid.contents(other), expected):
            if judge(grid.cells[other], grid.cells[rows[i + 1 :]], gaps) is not Verdict.DATA:
                return other
            break
    if verdict is not Verdict.EITHER:
        return row if verdict is Verdict.NAMES else None
    if expected:  # Names that it lacks, such as `column 2`, say that it is no header.
        return None
    raise InputError(
        f"{grid.unit.capitalize()} {grid.lines[row]} may be the header or data. Give "
        f"{grid.lines[row]} for header if it has names, and otherwise 0."
    )


def _first_row(grid: Grid, rows: Indices, gaps: Gaps) -> tuple[int, Verdict]:
    """The row that the table starts with, and what it is.

    Titles and notes fill few cells, so the header is the first full row, or names just above it.
    """
    counts = grid.filled[rows].sum(axis=1)
    later = slice(len(rows) // 2, None)  # This half is clear of titles.
    is_full = counts >= np.median(counts[later])
    if any(map(numerals.is_number, grid.contents(rows[-1]))):
        # Spaces may split a title into more cells than a row has. Above numbers, names stand out.
        is_full &= counts <= grid.widths[rows[later]].max()
    full = int(np.argmax(is_full))
    verdict = judge(grid.cells[rows[full]], grid.cells[rows[full + 1 :]], gaps)
    if verdict is Verdict.NAMES and _is_text(grid, rows[full]):
        return int(rows[full]), verdict
    # A header need not be full: a saved frame has no name for its index. The rows between it and
    # the first full one are then data with gaps.
    for above in reversed(range(full)):
        is_half_full = 2 * counts[above] >= counts[full]
        if is_half_full:
            found = judge(grid.cells[rows[above]], grid.cells[rows[full:]], gaps)
            if found is Verdict.NAMES:
                while (
                    above and counts[above - 1] >= counts[above] and _is_text(grid, rows[above - 1])
                ):
                    above -= 1  # That was a row of units, below the names.
                return int(rows[above]), found
    return int(rows[full]), verdict


def _is_text(grid: Grid, row: int) -> bool:
    return not any(map(numerals.is_number, grid.contents(row)))


def _data_above(grid: Grid, header: int, place: Callable[[int], str]) -> Iterator[str]:
    is_half_full = 2 * grid.filled[:header].sum(axis=1) > grid.filled[header].sum()
    for above in np.flatnonzero(is_half_full).tolist():
        if not _is_text(grid, above):
            yield (
                f"{place(above)} has numbers, but is left out with all else above the header on "
                f"{grid.unit} {grid.lines[header]}."
            )
            return


def _skips_columns(grid: Grid, columns: Indices) -> bool:
    """Whether an empty column stands before a filled one. A sheet's table may start anywhere."""
    start = columns[0] if grid.unit == "row" else 0
    return bool(columns[-1] + 1 - start > len(columns))


def _column_names(grid: Grid, header: int | None, columns: Indices) -> list[str]:
    names = []
    for number, column in enumerate(columns, start=1):
        if header is not None and grid.cells[header, column] == UNCOMPUTED:
            raise InputError(f"The name of column {number} {NOT_COMPUTED}")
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
    stands_out = numerals.is_number(above_label[-1]) or any(
        total in ("", UNCOMPUTED) and total not in cells[rows[:-1], column]
        for total, column in zip(totals, columns[1:], strict=True)
    )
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
