"""Reading one sheet of an Excel workbook."""

import warnings
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlpfit.base.errors import InputError, quote
from mlpfit.base.extras import require
from mlpfit.base.files import MAX_FILE_BYTES
from mlpfit.tables.cells import CellArray
from mlpfit.tables.grid import Grid, find_table
from mlpfit.tables.options import ReadOptions
from mlpfit.tables.table import Table


def read_excel(path: Path, options: ReadOptions) -> Table:
    """The table on the sheet that the options name, or else on the largest."""
    sheets = _read_sheets(path)
    name = options.sheet or max(sheets, key=lambda name: sheets[name].size)
    if name not in sheets:
        raise InputError(f"sheet is {quote(name)}, but the workbook has {quote(list(sheets))}.")
    height, width = sheets[name].shape
    grid = Grid(
        cells=sheets[name],
        widths=np.full(height, width),
        lines=np.arange(1, height + 1),
        unit="row",
    )
    table = find_table(grid, path, options)
    choice = f"sheet {quote(name)}"
    if len(sheets) > 1 and not options.sheet:
        choice += ", the largest"
    return replace(table, layout=f"{choice}, {table.layout}")


def _read_sheets(path: Path) -> dict[str, CellArray]:
    pandas = require("pandas", extra="table")
    require("openpyxl", extra="table")
    # openpyxl warns of styles and extensions that it skips, which do not touch the values.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            unpacked = sum(entry.file_size for entry in zipfile.ZipFile(file).infolist())
            if unpacked > MAX_FILE_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_FILE_BYTES:,} bytes")
            frames = pandas.read_excel(
                file, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
            )
        except Exception as error:  # A damaged workbook fails in many ways, none documented.
            raise InputError(f"This cannot be read as an Excel workbook: {error}.") from None
    return {name: frame.to_numpy() for name, frame in frames.items()}
