"""Making a `Table` of whatever a caller has: a frame, dict rows, a dict of columns or a path."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from mlpfit.base.errors import InputError, quote
from mlpfit.base.extras import require
from mlpfit.base.files import STANDARD_INPUT, about
from mlpfit.base.types import DataLike, TableLike
from mlpfit.net.rows import is_column, is_frame, is_one_row
from mlpfit.tabular.reading import dates, json_rows
from mlpfit.tabular.reading.cells import CellArray
from mlpfit.tabular.reading.delimited import read_delimited, tidied
from mlpfit.tabular.reading.excel import read_excel
from mlpfit.tabular.reading.options import Expected, ReadOptions
from mlpfit.tabular.reading.table import CellArrays, Table, file_name, fold_name, locator
from mlpfit.tabular.reading.text_files import read_text

if TYPE_CHECKING:
    import narwhals

_Frame: TypeAlias = Any
"""A data frame of any library that narwhals knows, such as pandas, polars or Arrow."""

_DEFAULTS, _NOTHING = ReadOptions(), Expected()


def as_table(
    value: TableLike, options: ReadOptions = _DEFAULTS, expected: Expected = _NOTHING
) -> Table:
    """Read or wrap `value`. A `Table` is passed through, and keeps its own options."""
    if isinstance(value, Table):
        return value
    table = _from_anything(value, options, expected)
    if options is not _DEFAULTS:
        table.warnings.extend(_idle_options(table))
    return table


def _idle_options(table: Table) -> list[str]:
    """A warning for each option that has been given, but means nothing for this kind of table."""
    is_delimited = table.separator is not None
    applies = {
        "sep": is_delimited,
        "header": bool(table.layout),
        "encoding": table.encoding is not None,
        "sheet": bool(table.layout) and not is_delimited,
    }
    return [
        f"The option {name} is not for this kind of table, so it has no effect."
        for name, is_used in applies.items()
        if not is_used and getattr(table.options, name) is not None
    ]


def _from_anything(value: TableLike, options: ReadOptions, expected: Expected) -> Table:
    if isinstance(value, str | os.PathLike):
        path = Path(value)
        with about("Standard input" if path == STANDARD_INPUT else value):
            return replace(_from_file(path, options, expected), is_file=True)
    if is_frame(value):
        return _from_frame(value, options)
    if is_one_row(value):
        return _from_rows([value], options)
    if isinstance(value, Mapping):
        return _from_columns(value, options)
    if isinstance(value, list | tuple):
        return _from_rows(value, options)
    raise InputError(
        f"The table is {quote(value)}, but must be a data frame, a list of dicts, a dict of "
        "columns or the path of a file."
    )


def _objects(cells: Sequence[object]) -> CellArray:
    """One dimension, even if the cells are lists, which `np.array` would take for a second."""
    return np.fromiter(cells, object, len(cells))


def _from_rows(rows: Sequence[DataLike], options: ReadOptions) -> Table:
    for i, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(f"Row {i} is {quote(row)}, but must be a dict of cells.")
    uses = Counter(chain.from_iterable(rows))
    absent = {
        str(key).strip(): next(i for i, row in enumerate(rows) if key not in row)
        for key, count in uses.items()
        if count < len(rows)
    }
    keys = list(uses)
    arrays = CellArrays(keys, lambda i: _objects([row.get(keys[i]) for row in rows]))
    return Table(arrays, len(rows), options, absent=absent)


def _from_columns(given: Mapping[object, Collection[object]], options: ReadOptions) -> Table:
    first = next(name for name, cells in given.items() if is_column(cells))
    length = len(given[first])
    for name, cells in given.items():
        if not is_column(cells):
            raise InputError(f"{quote(name)} is a single value, but {quote(first)} has {length}.")
        if len(cells) != length:
            raise InputError(
                f"{quote(name)} has {len(cells)} rows, but {quote(first)} has {length}."
            )
    columns = list(given.values())
    return Table(CellArrays(given, lambda i: _column_cells(columns[i])), length, options)


def _column_cells(cells: Collection[object]) -> CellArray:
    # A subclass, such as a masked array, may mean something other than its bare numbers.
    if type(cells) is np.ndarray and cells.ndim == 1 and cells.dtype.kind in "fiubM":
        return cells
    return _objects(list(cells))


def _from_frame(native: _Frame, options: ReadOptions) -> Table:
    nw = require("narwhals", extra="table")
    repeating = _repeated_names(native)
    if repeating:  # narwhals refuses those, even if they are never read.
        numbers = list(map(str, range(len(repeating))))
        is_arrow = hasattr(native, "rename_columns")
        native = native.rename_columns(numbers) if is_arrow else native.set_axis(numbers, axis=1)
    try:
        frame = nw.from_native(native)
    except TypeError as error:
        reason = " ".join(str(error).split())
        raise InputError(f"The frame cannot be read. {reason}") from None
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    series = [frame.get_column(name) for name in frame.columns]
    names = [str(name).strip() for name in repeating or frame.columns]
    dtypes = dict(zip(names, (own.dtype for own in series), strict=True))
    return Table(
        CellArrays(names, lambda i: _series_cells(series[i])),
        len(frame),
        options,
        categorical=frozenset(name for name in names if dtypes[name] in (nw.Categorical, nw.Enum)),
        zones={
            name: zone if dates.zone_named(zone) else dates.SEVERAL_ZONES
            for name in names
            if (zone := _zone_of(dtypes[name]))
        },
    )


def _repeated_names(native: _Frame) -> list[object]:
    """All the names of a pandas or Arrow frame, if any stands twice."""
    if hasattr(native, "rename_columns"):
        names = native.column_names
    else:
        names = list(native.columns) if hasattr(native, "set_axis") else []
    return names if len(set(names)) < len(names) else []


def _zone_of(dtype: object) -> str:
    zone = getattr(dtype, "time_zone", None) or ""
    return zone.removeprefix("UTC") or zone  # pandas calls an offset UTC+02:00.


def _series_cells(series: "narwhals.Series[Any]") -> CellArray:
    """An array of the series' own type if NumPy has one, and of Python objects if not."""
    nw = require("narwhals", extra="table")
    has_numpy_type = series.dtype.is_numeric() or series.dtype in (nw.Boolean, nw.Datetime, nw.Date)
    # Integers with gaps would come as floats, which round the large ones.
    would_round = series.dtype.is_integer() and series.null_count() > 0
    if has_numpy_type and not would_round:
        array = series.to_numpy()
        if array.dtype != object:
            return array
    return _objects(series.to_list())


def _from_file(path: Path, options: ReadOptions, expected: Expected) -> Table:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return _from_parquet(path, options, expected)
    if suffix in (".xlsx", ".xlsm"):
        return read_excel(path, options, expected)
    content, encoding, suffix = read_text(path, options.encoding, expected.encoding)
    if suffix in (".jsonl", ".ndjson", ".json") or json_rows.is_json(content):
        table = _from_json(content, path, options, is_lines=suffix in (".jsonl", ".ndjson"))
    else:
        content = tidied(content)  # Here, so that a large original is freed.
        table = read_delimited(content, path, options, expected)
    return replace(table, encoding=encoding)


def _from_parquet(path: Path, options: ReadOptions, expected: Expected) -> Table:
    """A file from pandas gives that frame's columns, and of its index only what is asked for."""
    arrow = require("pyarrow", extra="table")
    parquet = require("pyarrow.parquet", extra="table")
    with path.open("rb") as file:
        try:
            described = parquet.read_schema(file).pandas_metadata
            if not described:
                return _from_frame(parquet.ParquetFile(file).read(), options)
            frame = require("pandas", extra="table").read_parquet(file)
        except (arrow.ArrowException, OSError, ValueError, KeyError) as error:
            raise InputError(f"This is not a Parquet file, or it is damaged: {error}") from None
    wanted = set(map(fold_name, expected.names))
    for level, name in enumerate(described["index_columns"]):
        name = name["name"] if isinstance(name, dict) else name
        if name and fold_name(str(name)) in wanted and name not in frame:
            frame[name] = frame.index.get_level_values(level)
    table = _from_frame(frame, options)
    # Arrow restores only the categories that are text.
    declared = {c["name"] for c in described["columns"] if c["pandas_type"] == "categorical"}
    return replace(table, categorical=table.categorical | declared)


def _from_json(content: str, path: Path, options: ReadOptions, *, is_lines: bool) -> Table:
    """A key that a row leaves out is a gap."""
    rows, where = None, None
    if json_rows.is_one_document(content):
        rows = json_rows.of_document(content, may_be_one_row=is_lines)
    if rows is None:
        by_line = json_rows.by_line(content)
        rows, where = list(by_line.values()), locator(file_name(path), "line", list(by_line))
    table = _from_rows(rows, options)
    if len(set(map(fold_name, table.absent))) < len(table.absent):
        table = _from_rows(_with_keys_spelt_alike(rows), options)
    return replace(table, absent={}, where=where or table.where)


def _with_keys_spelt_alike(rows: list[dict[str, object]]) -> list[dict[str, object]]:
    """Keys such as area and Area get their first spelling, unless a row has both."""
    folded = {key: fold_name(key) for key in dict.fromkeys(chain.from_iterable(rows))}
    uses = (Counter(map(folded.get, row)) for row in rows)
    apart = {name for of_row in uses for name, count in of_row.items() if count > 1}
    first = {name: key for key, name in reversed(folded.items()) if name not in apart}
    return [{first.get(folded[key], key): cell for key, cell in row.items()} for row in rows]
