"""Reading CSV and other delimited text.

The csv module parses it, because pandas pads a short row in silence and has no line numbers.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlpfit.base.errors import InputError
from mlpfit.tabular.reading import numerals, separators, texts
from mlpfit.tabular.reading.cells import CellArray
from mlpfit.tabular.reading.grid import ROWS_LOOKED_AT, Grid, find_table
from mlpfit.tabular.reading.options import Expected, ReadOptions
from mlpfit.tabular.reading.separators import csv
from mlpfit.tabular.reading.table import Table, file_name

_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t]*(?=\n)', re.IGNORECASE)
"""A first line that Excel understands."""
_OTHER_FORMATS = {
    "an ARFF file": re.compile(r"(?:%.*\n|[ \t]*\n)*@relation\s", re.IGNORECASE),
    "a libsvm (svmlight) file": re.compile(
        r"(?:#.*\n)*[-+\d.,e]+(?: qid:\d+)?[ \t]+\d+:[-+\d.e]+(?:[ \t]+\d+:[-+\d.e]+)*[ \t]*[#\n]"
    ),
}
_FEWEST_LINES = 3
"""With fewer, the first line is no likelier to be the odd one than the second."""

# One very long row among many short ones would take far more memory, padded, than its file does.
_CELLS_ALWAYS_ALLOWED = 10**6
_CELLS_ALLOWED_PER_CHARACTER = 20


class _Row(NamedTuple):
    """One row of cells, and the text that it was read from."""

    line: int
    """The number of its first line."""
    cells: list[str]
    lines: list[str]
    """More than one only if a quote holds a line break."""


def tidied(content: str) -> str:
    """A file's text, with one kind of line end."""
    # Decoding took one byte-order mark off, but a file that was saved again may have two.
    return content.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_delimited(content: str, path: Path, options: ReadOptions, expected: Expected) -> Table:
    """The table in `content`, which is the `tidied` text of the file at `path`."""
    if "\0" in content:
        raise InputError(
            "This is not text, as it has a NUL character. Tables are read from CSV, TSV, JSON, "
            ".xlsx and .parquet files."
        )
    sep = options.sep
    for kind, start in _OTHER_FORMATS.items():
        if sep is None and start.match(content):
            raise InputError(f"This is {kind}. Read it into a frame, or save it as CSV.")
    declared = _DECLARED_SEPARATOR.match(content)
    if declared:
        sep = sep or declared[1]
        # Its line is emptied and not removed, so that the others keep their numbers.
        content = content[declared.end() :]
    if sep is None:
        sep = separators.guess_separator(content)
    grid, warnings = _parse(content, sep), []
    if options.header != 0 and sep in (separators.SPACES, "\t"):
        warnings = _line_up_header(grid, path)
    table = find_table(grid, file_name(path), options, expected)
    if grid.cells.size < texts.MANY_CELLS:
        table = replace(table, columns=table.columns.changed(texts.as_objects))
    return replace(table, separator=sep, warnings=[*warnings, *table.warnings])


def _line_up_header(grid: Grid, path: Path) -> list[str]:
    """Move a first line that is one cell off every other, and give a warning if that is a guess.

    NumPy starts it with a lone #, and R and pandas give no name to the column of row names.
    """
    rows = np.flatnonzero(grid.widths)[:ROWS_LOOKED_AT]
    if len(rows) < _FEWEST_LINES or len(set(grid.widths[rows[1:]])) > 1:
        return []
    first, width = rows[0], grid.widths[rows[1]]
    names = grid.cells[first, : grid.widths[first]].tolist()
    are_names = not any(map(numerals.is_number, names))
    doubts = []
    if len(names) == width + 1 and names[0] == "#":
        names = [*names[1:], ""]
    elif (
        len(names) == width - 1 > 1 and are_names and _are_named_rows(grid.cells[rows[1:], :width])
    ):
        names = ["", *names]
        doubts.append(
            f"{file_name(path)}, line {grid.lines[first]} is one cell short, so the first column "
            "is taken for the names of the rows."
        )
    else:
        return []
    grid.cells[first, : len(names)] = names
    grid.widths[first] = width
    return doubts


def _are_named_rows(cells: CellArray) -> bool:
    """Whether these are all data, each with a first cell of its own and none with one to spare."""
    are_distinct = len(set(cells[:, 0])) == len(cells)
    starts_with_data = any(map(numerals.is_number, cells[0, 1:]))
    return are_distinct and starts_with_data and any(cells[:, -1])


def _rows(content: str, sep: str) -> Iterator[_Row]:
    taken: list[str] = []

    def feed() -> Iterator[str]:
        for text in separators.lines(content, sep):
            taken.append(text)
            yield text
        # The reader would take the end of the text for a closing quote, unless it is strict, and
        # then it refuses much else. Only inside a quote does it want more lines for one row.
        if taken:
            raise _open_quote(line)

    line = 1
    try:
        for cells in csv.reader(feed(), delimiter=sep, skipinitialspace=True):
            yield _Row(line, cells, taken)
            line += len(taken)
            taken = []
    except csv.Error as error:
        raise InputError(f"Line {line} cannot be read. Is a quote left open? {error}.") from None


def _open_quote(line: int) -> InputError:
    return InputError(f"Line {line} opens a quote that is never closed.")


def _refuse_joined_rows(row: _Row, sep: str, width: int) -> None:
    """Refuse a row of several lines, if stray quotes or ditto marks have made it of whole rows."""
    if not _is_well_quoted(row.lines, sep):
        raise _open_quote(row.line)  # It ended at the quote that was to open a later cell.
    at = " +" if sep == separators.SPACES else re.escape(sep)
    split = [re.split(at, line.strip("\n")) for line in row.lines if line.strip()]
    if width < 2 or len(split) < 2 or any(len(cells) != width for cells in split):
        return
    has_numbers = any(all(map(numerals.is_number, column)) for column in zip(*split, strict=True))
    if has_numbers or '"' in split[0]:
        raise InputError(
            f"Lines {row.line} to {row.line + len(row.lines) - 1} look like rows, but quotes make "
            "them one. Replace any stray quotes or ditto marks."
        )


def _is_well_quoted(lines: Iterable[str], sep: str) -> bool:
    """Whether each closing quote ends its cell, but for spaces."""
    if sep != separators.SPACES:
        lines = (re.sub('" +', '"', line) for line in lines)
    try:
        list(csv.reader(lines, delimiter=sep, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _parse(content: str, sep: str) -> Grid:
    cells = np.empty((content.count("\n") + 1, 0), texts.TEXT)
    most_width = (_CELLS_ALWAYS_ALLOWED + _CELLS_ALLOWED_PER_CHARACTER * len(content)) // len(cells)
    lines = []
    widths = []
    last_width = 0
    for i, row in enumerate(_rows(content, sep)):
        width = len(row.cells)
        if width > most_width:
            raise InputError(f"Line {row.line} has far more cells than the others.")
        if width > cells.shape[1]:  # By half at least, so that it is seldom copied.
            wider = np.empty((len(cells), max(width, cells.shape[1] * 3 // 2)), texts.TEXT)
            wider[:i, : cells.shape[1]] = cells[:i]
            cells = wider
        cells[i, :width] = row.cells
        lines.append(row.line)
        widths.append(width)
        if len(row.lines) > 1:
            _refuse_joined_rows(row, sep, last_width or width)
        elif width > 1:  # Titles and blank lines say nothing of the table's width.
            last_width = width
    return Grid(
        cells=cells[: len(lines), : max(widths, default=0)],
        widths=np.array(widths, np.intp),
        lines=np.array(lines, np.intp),
        unit="line",
    )
