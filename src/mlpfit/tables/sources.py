"""Making a `Table` of whatever a caller has: a frame, dict rows, a dict of columns or a path."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlpfit.base.errors import InputError, quote
from mlpfit.base.extras import require
from mlpfit.base.files import about, parse_json, read_text
from mlpfit.tables import sheets
from mlpfit.tables.options import ReadOptions
from mlpfit.tables.table import Table, by_name

MAX_CELLS = 10**9
_DEFAULTS = ReadOptions()


def is_table(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return is_dict_rows(value)
    return isinstance(value, Table | Mapping | str | os.PathLike) or _is_frame(value)


def is_dict_rows(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], Mapping)


def is_one_row(value: Any) -> bool:
    """Whether this is a dict of single values, not of columns."""
    return isinstance(value, Mapping) and not any(map(_is_column, value.values()))


def is_labelled_row(value: Any) -> bool:
    """Whether this is a pandas Series with names for its values, as a frame's row is."""
    is_series = getattr(value, "ndim", 0) == 1 and hasattr(value, "items")
    return is_series and any(isinstance(label, str) for label in value.index)


def as_table(value: Any, options: ReadOptions = _DEFAULTS) -> Table:
    if isinstance(value, Table):
        return value
    if isinstance(value, str | os.PathLike):
        with about(value):
            return _from_file(Path(value), options)
    if _is_frame(value):
        return _from_frame(value, options)
    if is_one_row(value):
        value = [value]
    if isinstance(value, Mapping):
        return _from_columns(value, options)
    if isinstance(value, list | tuple):
        return _from_rows(value, options)
    raise InputError(
        f"The table is {quote(value)}, but must be a data frame, a list of dicts, a dict of "
        "columns or the path of a file."
    )


def _is_frame(value: Any) -> bool:
    return hasattr(type(value), "columns")


def _is_column(value: Any) -> bool:
    is_single = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return hasattr(value, "__len__") and not is_single


def _objects(cells: Sequence[Any]) -> NDArray[Any]:
    return np.fromiter(cells, object, len(cells))


def _from_rows(rows: Sequence[Any], options: ReadOptions) -> Table:
    keys: dict[Any, None] = {}
    for i, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(f"Row {i} is {quote(row)}, but must be a dict of cells.")
        keys |= dict.fromkeys(row)
    if len(keys) * len(rows) > MAX_CELLS:
        raise InputError(f"{len(rows):,} rows with {len(keys):,} different keys are too many.")
    absent: dict[str, int] = {}
    for i, row in enumerate(rows):
        if len(row) < len(keys):
            absent = {str(key).strip(): i for key in keys.keys() - row.keys()} | absent
    columns = by_name(keys, (_objects([row.get(key) for row in rows]) for key in keys))
    return Table(columns, len(rows), options, absent=absent)


def _from_columns(given: Mapping[Any, Any], options: ReadOptions) -> Table:
    lengths = {name: len(cells) if _is_column(cells) else None for name, cells in given.items()}
    first = next(name for name, length in lengths.items() if length is not None)
    for name, length in lengths.items():
        if length != lengths[first]:
            found = "is a single value" if length is None else f"has {length} rows"
            raise InputError(f"{quote(name)} {found}, but {quote(first)} has {lengths[first]}.")
    arrays = (
        cells
        if type(cells) is np.ndarray and cells.ndim == 1 and cells.dtype.kind in "fiubM"
        else _objects(list(cells))
        for cells in given.values()
    )
    return Table(by_name(given, arrays), len(given[first]), options)


def _from_frame(native: Any, options: ReadOptions) -> Table:
    nw = require("narwhals", extra="table")
    try:
        frame = nw.from_native(native)
    except (TypeError, nw.exceptions.DuplicateError) as error:
        raise InputError(f"The frame cannot be read. {' '.join(str(error).split())}") from None
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    series = [frame.get_column(name) for name in frame.columns]

    def cells(column: Any) -> NDArray[Any]:
        is_plain = column.dtype.is_numeric() or column.dtype in (nw.Boolean, nw.Datetime, nw.Date)
        is_plain &= not (column.dtype.is_integer() and column.null_count())  # Floats would round.
        array = column.to_numpy() if is_plain else None
        return array if array is not None and array.dtype != object else _objects(column.to_list())

    declared = (str(s.name).strip() for s in series if s.dtype in (nw.Categorical, nw.Enum))
    columns = by_name(frame.columns, map(cells, series))
    return Table(columns, len(frame), options, categorical=frozenset(declared))


def _from_file(path: Path, options: ReadOptions) -> Table:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        arrow, parquet = (require(name, extra="table") for name in ("pyarrow", "pyarrow.parquet"))
        with path.open("rb") as file:
            try:
                return _from_frame(parquet.read_table(file), options)
            except (arrow.ArrowException, OSError) as error:
                raise InputError(f"This is not a Parquet file, or it is damaged: {error}") from None
    if suffix in (".xlsx", ".xlsm"):
        return sheets.read_excel(path, options)
    content, encoding = read_text(path, options.encoding)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _from_json(content, path, options)
    table = sheets.read_delimited(content, path, options)
    return replace(table, layout=f"encoding {encoding}, {table.layout}")


def _from_json(content: str, path: Path, options: ReadOptions) -> Table:
    """JSON Lines, or one list of objects. A key that a row leaves out is a gap."""
    if content.lstrip().startswith("["):
        return replace(_from_rows(parse_json(content), options), absent={})
    rows = {}
    for number, line in enumerate(io.StringIO(content, newline=None), start=1):
        if line.strip():
            try:
                rows[number] = parse_json(line)
            except InputError as error:
                raise InputError(f"Line {number}: {error}") from None
            if not isinstance(rows[number], dict):
                raise InputError(f"Line {number} is {quote(rows[number])}, but must be an object.")
    table = _from_rows(list(rows.values()), options)
    return replace(table, absent={}, where=sheets.locator(path, "line", list(rows)))
