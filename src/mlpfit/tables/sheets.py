"""Delimited text and Excel sheets: grids of cells, in which the table has to be found.

pandas parses them with explicit settings. Only the separator and the header row are decided here.
"""

import csv
import io
import math
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlpfit.base.errors import InputError, printable, quote
from mlpfit.base.extras import require
from mlpfit.base.files import MAX_FILE_BYTES
from mlpfit.tables import numerals
from mlpfit.tables.options import ReadOptions
from mlpfit.tables.table import Table, by_name

_SEPARATORS = "\t;|,"
"""Commas come last, as they also stand inside numbers and titles."""
_ROWS_LOOKED_AT = 200
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum):?", re.IGNORECASE)


def locator(path: Path, unit: str, numbers: Sequence[int] | NDArray[Any]) -> Callable[[int], str]:
    return lambda row: f"{printable(path.name)}, {unit} {numbers[row]}"


def read_delimited(content: str, path: Path, options: ReadOptions) -> Table:
    if "\0" in content:
        raise InputError(
            "This is not text. Tables are read from CSV, TSV, .xlsx, .jsonl and .parquet files. "
            "For UTF-16 without a byte-order mark, give encoding."
        )
    content = content.replace("\r\n", "\n").replace("\r", "\n")
    sep = options.sep
    if declared := re.match(r'"?sep=(.)"?[,;\t]*\n', content, re.IGNORECASE):
        sep, content = sep or declared[1], content[declared.end() - 1 :]
    sep = sep or max(_SEPARATORS, key=lambda candidate: _regularity(content, candidate))
    # pandas would pad a short row in silence and has no line numbers, so the rows are counted here.
    shape = [(line, len(cells)) for line, cells in _records(content, sep, strict=True)]
    lines, widths = np.array(shape, int).reshape(-1, 2).T
    if not content.strip():
        raise InputError("The file is empty.")
    if len(lines) * widths.max() > 10**6 + 20 * len(content):
        raise InputError(f"Line {lines[widths.argmax()]} has far more cells than the others.")
    frame = require("pandas", extra="table").read_csv(
        io.StringIO(content),
        sep=sep,
        header=None,
        names=range(widths.max()),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    table = _find_table(frame.to_numpy(), lines, widths, path, "line", options)
    table = replace(table, separator=sep)
    decimal = options.decimal or table.decimal or "."
    return replace(table, layout=f"separator {sep!r}, decimal mark {decimal!r}, {table.layout}")


def read_excel(path: Path, options: ReadOptions) -> Table:
    pandas, _ = require("pandas", extra="table"), require("openpyxl", extra="table")
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            unpacked = sum(entry.file_size for entry in zipfile.ZipFile(file).infolist())
            if unpacked > MAX_FILE_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_FILE_BYTES:,} bytes")
            sheets = pandas.read_excel(
                file, None, header=None, dtype=object, na_filter=False, engine="openpyxl"
            )
        except Exception as error:  # A damaged workbook fails in many ways, none documented.
            raise InputError(f"This cannot be read as an Excel workbook: {error}.") from None
    name = options.sheet or max(sheets, key=lambda name: sheets[name].size)
    if name not in sheets:
        raise InputError(f"sheet is {quote(name)}, but the workbook has {quote(list(sheets))}.")
    grid = sheets[name].to_numpy()
    rows = np.arange(len(grid)) + 1
    table = _find_table(grid, rows, np.full(len(grid), grid.shape[1]), path, "row", options)
    choice = ", the largest" if len(sheets) > 1 and not options.sheet else ""
    return replace(table, layout=f"sheet {quote(name)}{choice}, {table.layout}")


def _records(content: str, sep: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row, with the line that it starts on."""
    reader = csv.reader(io.StringIO(content), delimiter=sep, skipinitialspace=True)
    line, cells = 1, [""]
    try:
        for cells in reader:
            yield line, cells
            start, line = line, reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(
                f"Line {line} cannot be read. Is a quote left open? {error}."
            ) from None
    if strict and content.count('"') % 2 and cells and "\n" in cells[-1]:
        raise InputError(f"Line {start} opens a quote that is never closed.")


def _regularity(content: str, sep: str) -> int:
    """How many of the first rows have the same number of cells, if that is more than one."""
    rows = islice(_records(content[: 2**20], sep), _ROWS_LOOKED_AT)
    widths = Counter(len(cells) for _, cells in rows if cells)
    best = max(widths, key=lambda width: (widths[width], width), default=1)
    return 2 * widths[best] if best > 1 else int(sep == ",")


def _find_table(
    grid: NDArray[Any],
    lines: NDArray[Any],
    widths: NDArray[Any],
    path: Path,
    unit: str,
    options: ReadOptions,
) -> Table:
    filled = np.frompyfunc(lambda cell: not isinstance(cell, str) or bool(cell.strip()), 1, 1)(grid)
    rows = np.flatnonzero((filled := filled.astype(bool)).any(1))
    if not len(rows):
        raise InputError("The file is empty.")
    header = _header(grid, filled, rows, lines, options.header)
    if header is not None:
        rows = rows[rows > header]
    used = np.flatnonzero(filled[rows].any(0) | (header is not None and filled[header]))
    titles = [
        str(grid[header, i]) if header is not None and filled[header, i] else f"column {n}"
        for n, i in enumerate(used, start=1)
    ]
    # A row may end in empty cells that the others lack, but must reach every column and no more.
    first = rows[0] if header is None else header
    named = np.flatnonzero(filled[first])[-1] + 1
    is_odd = (widths[rows] < named) | filled[rows, widths[first] :].any(1)
    if is_odd.any():
        odd = rows[is_odd.argmax()]
        raise InputError(
            f"Line {lines[odd]} has {widths[odd]} cells, but line {lines[first]} has "
            f"{widths[first]}. If the separator or the header was misjudged, give sep or header."
        )
    layout = "no header" if header is None else f"header on {unit} {lines[header]}"
    if len(rows) > 2 and _ends_in_totals(grid, rows, used):
        layout += f", totals on {unit} {lines[rows[-1]]} left out"
        rows = rows[:-1]
    columns = by_name(titles, (grid[rows, i] for i in used))
    return Table(columns, len(rows), options, locator(path, unit, lines[rows]), layout=layout)


def _header(
    grid: NDArray[Any], filled: NDArray[Any], rows: NDArray[Any], lines: Any, line: int | None
) -> int | None:
    """Titles and notes fill few cells, so the header is the first full row, or text just above."""
    if line is not None:
        if line and line not in lines[rows]:
            raise InputError(f"header is {line}, but no row with any cells starts on that line.")
        return int(np.flatnonzero(lines == line)[0]) if line else None
    rows = rows[:_ROWS_LOOKED_AT]
    counts = filled[rows].sum(1)
    full = np.flatnonzero(counts >= np.median(counts[len(counts) // 2 :]))[0]
    has_data = [any(map(_is_number, grid[row, filled[row]])) for row in rows[: full + 1]]
    if has_data[full]:
        # A saved frame has no name for its index, and the first rows may have gaps.
        above = [i for i in range(full) if not has_data[i] and 2 * counts[i] >= counts[full]]
        if above:
            return int(rows[above[-1]])
        cells = grid[rows[full], filled[rows[full]]]
        is_numbering = [str(cell) for cell in cells] == [str(i) for i in range(len(cells))]
        if all(map(_is_number, cells)) and not (is_numbering and len(cells) > 2):
            return None
    return int(rows[full])


def _is_number(cell: Any) -> bool:
    if isinstance(cell, str):
        return any(numerals.parse(cell.strip(), mark) for mark in ".,")
    return isinstance(cell, int | float)


def _ends_in_totals(grid: NDArray[Any], rows: NDArray[Any], columns: NDArray[Any]) -> bool:
    """The label is not enough, as a firm may be called Total: the row must stand out, or add up."""
    above, (label, *cells) = grid[rows[-2], columns[0]], grid[rows[-1], columns]
    if not (isinstance(label, str) and _TOTAL.fullmatch(label.strip())):
        return False
    if label in grid[rows[:-1], columns[0]]:
        return False
    if _is_number(above) or "" in cells:
        return True
    for column, mark in product(columns[1:], ".,"):
        *parts, total = (numerals.parse(str(cell).strip(), mark) for cell in grid[rows, column])
        if total and math.isclose(sum(p.value for p in parts if p), total.value, rel_tol=1e-3):
            return True
    return False
