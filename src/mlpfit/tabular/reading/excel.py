"""Reading one sheet of an Excel workbook."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mlpfit.base.checks import as_int_if_whole
from mlpfit.base.errors import InputError, quote
from mlpfit.base.files import MAX_FILE_BYTES, about
from mlpfit.base.imports import require
from mlpfit.tabular.reading.cells import UNCOMPUTED, CellArray
from mlpfit.tabular.reading.grid import ROWS_LOOKED_AT, Grid, find_table, has_names
from mlpfit.tabular.reading.options import Expected, ReadOptions
from mlpfit.tabular.reading.table import Table, file_name

_Workbook: TypeAlias = Any
_Worksheet: TypeAlias = Any
_Place: TypeAlias = tuple[int, int]
"""A cell's row and column, counted from 0."""

_MERGED = re.compile(rb'mergeCell\s+ref="([A-Z]{1,3})([1-9]\d{0,6}):[A-Z]{1,3}(\d{1,7})"')
_MAX_CELLS = MAX_FILE_BYTES // 8
"""One cell in a far corner makes a sheet vast, and each empty one takes a pointer."""


class _Sheet(NamedTuple):
    """The cells of one sheet, with empty text for those that hold nothing."""

    cells: CellArray
    formulas: list[_Place]
    errors: list[_Place]
    """The cells with a value such as #DIV/0!. They read as missing."""


def read_excel(path: Path, options: ReadOptions, expected: Expected) -> Table:
    """The table on the sheet that the options name, or else on the one with the expected columns.

    Of several such sheets it is the largest, unless another has the same columns.
    """
    with _opened(path, computed=False) as book:
        sheets = {page.title: _read(page) for page in _candidates(book, options.sheet)}
        suitable = [
            name
            for name, sheet in sheets.items()
            if any(has_names(row, expected.names) for row in sheet.cells[:ROWS_LOOKED_AT])
        ] or list(sheets)
        name = max(suitable, key=lambda name: np.count_nonzero(sheets[name].cells != ""))
        merged = _merged_ranges(book[name])
    sheet = sheets[name]
    if sheet.formulas:  # openpyxl gives either the formulas or their values.
        with _opened(path, computed=True) as book:
            _fill_in_values(sheet, book[name])
            if all(sheet.cells[place] == 0 for place in sheet.formulas) and _awaits_computing(path):
                sheet.cells[tuple(zip(*sheet.formulas, strict=True))] = UNCOMPUTED

    # A cell that is merged down over rows of data is the value of each, but only the first has it.
    height, width = sheet.cells.shape
    is_data = (sheet.cells != "").any(axis=1)
    for (first, column), end in merged:
        if first < height and column < width:
            sheet.cells[first:end, column][is_data[first:end]] = sheet.cells[first, column]

    grid = Grid(
        cells=sheet.cells, widths=np.full(height, width), lines=np.arange(1, height + 1), unit="row"
    )
    choice = f"sheet {quote(name)}"
    source = f"{file_name(path)}, {choice}"
    with about(choice):
        table = find_table(grid, source, options, expected)
    alike = [other for other in suitable if other != name and _has_header(sheets[other], table)]
    if alike:
        raise InputError(f"The sheets {quote([name, *alike])} have the same columns. Give sheet.")
    if len(sheets) > 1:
        choice += f" of {quote(list(sheets))}"
    if sheet.errors:
        row, column = min(sheet.errors)
        letters = require("openpyxl.utils", extra="table").get_column_letter(column + 1)
        table.warnings.append(
            f"{source}: Errors such as #DIV/0! are read as gaps, {len(sheet.errors):,} in all. The "
            f"first is in cell {letters}{row + 1}."
        )
    return replace(table, layout=f"{choice}, {table.layout}")


@contextmanager
def _opened(path: Path, *, computed: bool) -> Iterator[_Workbook]:
    openpyxl = require("openpyxl", extra="table")
    # openpyxl warns of styles and extensions that it skips, which do not touch the values.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            unpacked = sum(entry.file_size for entry in zipfile.ZipFile(file).infolist())
            if unpacked > MAX_FILE_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_FILE_BYTES:,} bytes")
            book = openpyxl.load_workbook(
                file, read_only=True, data_only=computed, keep_links=False
            )
            with closing(book):
                yield book
        except InputError:
            raise
        except Exception as error:  # A damaged workbook fails in many ways, none documented.
            raise InputError(f"This cannot be read as an Excel workbook: {error}.") from None


def _candidates(book: _Workbook, wanted: str | None) -> list[_Worksheet]:
    names = [page.title for page in book.worksheets]
    if wanted:
        if wanted not in names:
            raise InputError(f"sheet is {quote(wanted)}, but the workbook has {quote(names)}.")
        return [book[wanted]]
    visible = [page for page in book.worksheets if page.sheet_state == "visible"]
    if not visible:
        raise InputError(f"No sheet is visible. Give sheet, one of {quote(names)}.")
    return visible


def _cells_of(page: _Worksheet) -> Iterator[tuple[_Place, Any]]:
    page.reset_dimensions()  # Some programs store a wrong size, which would cut the sheet short.
    for row, cells in enumerate(page.rows):
        for column, cell in enumerate(cells):
            yield (row, column), cell


def _read(page: _Worksheet) -> _Sheet:
    rows, columns, values = [], [], []
    formulas, errors = [], []
    for place, cell in _cells_of(page):
        if cell.value is None or cell.value == "":
            continue
        rows.append(place[0])
        columns.append(place[1])
        values.append(_value(cell))
        if cell.data_type == "f":
            formulas.append(place)
        elif cell.data_type == "e":
            errors.append(place)
    height, width = max(rows, default=-1) + 1, max(columns, default=-1) + 1
    if height * width > _MAX_CELLS:
        raise InputError(
            f"The sheet {quote(page.title)} has {height:,} rows of {width:,} cells, but the limit "
            f"is {_MAX_CELLS:,} cells."
        )
    cells = np.full((height, width), "", object)
    cells[rows, columns] = np.fromiter(values, object, len(values))
    return _Sheet(cells, formulas, errors)


def _value(cell: Any) -> object:
    return np.nan if cell.data_type == "e" else as_int_if_whole(cell.value)


def _fill_in_values(sheet: _Sheet, page: _Worksheet) -> None:
    """Put in each formula's place the value that was stored with it."""
    formulas = set(sheet.formulas)
    for place, cell in _cells_of(page):
        if place not in formulas:
            continue
        if cell.value is None:
            gave_empty_text = cell.data_type == "str"
            sheet.cells[place] = "" if gave_empty_text else UNCOMPUTED
        else:
            sheet.cells[place] = _value(cell)
        if cell.data_type == "e":
            sheet.errors.append(place)


def _merged_ranges(page: _Worksheet) -> list[tuple[_Place, int]]:
    """The first cell of each merged range, and the row after its last."""
    column_number = require("openpyxl.utils", extra="table").column_index_from_string
    # openpyxl tells of these only if it holds the whole workbook in memory.
    with page._get_source() as source:  # noqa: SLF001
        return [
            ((int(first) - 1, column_number(letters.decode()) - 1), int(last))
            for letters, first, last in _MERGED.findall(source.read())
        ]


def _awaits_computing(path: Path) -> bool:
    """Whether a program wrote the workbook, as XlsxWriter does with a 0 for each formula."""
    with zipfile.ZipFile(path) as archive:
        return b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")


def _has_header(sheet: _Sheet, table: Table) -> bool:
    """Whether one of the first rows names nearly all of the table's columns."""
    rows = ({str(cell).strip() for cell in row} for row in sheet.cells[:ROWS_LOOKED_AT])
    return any(len(row.intersection(table.columns)) > 0.8 * len(table.columns) for row in rows)
