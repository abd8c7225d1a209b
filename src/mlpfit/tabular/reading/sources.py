"""Making a `Table` of whatever a caller has: a frame, dict rows, a dict of columns or a path."""

import io
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from mlpfit.base.errors import InputError, quote
from mlpfit.base.files import STANDARD_INPUT, about, parse_json
from mlpfit.base.imports import require
from mlpfit.base.types import DataLike, Json, TableLike
from mlpfit.net.rows import is_column, is_frame, is_one_row
from mlpfit.tabular.reading import dates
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
_JSON_ROWS = re.compile(r'\s*(\[\s*)?\{\s*"')
"""The start of an object, or of a list of them. Standard input has no name that could say JSON."""
_JSON_OPENING = re.compile(r"\s*[\[{]")
_LINE_AFTER_OBJECT = re.compile(r"\}[ \t]*[\r\n]\s*[^\s,\]}]")
"""Within one document, only a comma or a closing bracket can follow an object."""
_DEEPEST = 3
"""How far down in a JSON object its rows are looked for."""


def as_table(
    value: TableLike, options: ReadOptions = _DEFAULTS, expected: Expected = _NOTHING
) -> Table:
    """Read or wrap `value`. A `Table` is passed through, and keeps its own options."""
    if isinstance(value, Table):
        return value
    if isinstance(value, str | os.PathLike):
        path = Path(value)
        with about("Standard input" if path == STANDARD_INPUT else value):
            table = replace(_from_file(path, options, expected), is_file=True)
    elif is_frame(value):
        table = _from_frame(value, options)
    elif is_one_row(value):
        table = _from_rows([value], options)
    elif isinstance(value, Mapping):
        table = _from_columns(value, options)
    elif isinstance(value, list | tuple):
        table = _from_rows(value, options)
    else:
        raise InputError(
            f"The table is {quote(value)}, but must be a data frame, a list of dicts, a dict of "
            "columns or the path of a file."
        )
    if options is not _DEFAULTS:
        applies = {
            "sep": table.separator is not None,
            "header": bool(table.layout),
            "encoding": table.encoding is not None,
            "sheet": bool(table.layout) and table.separator is None,
        }
        table.warnings.extend(
            f"The option {name} is not for this kind of table, so it has no effect."
            for name, is_used in applies.items()
            if not is_used and getattr(options, name) is not None
        )
    return table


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

    def column(place: int) -> CellArray:
        cells = columns[place]
        # A subclass, such as a masked array, may mean something other than its bare numbers.
        if type(cells) is np.ndarray and cells.ndim == 1 and cells.dtype.kind in "fiubM":
            return cells
        return _objects(list(cells))

    return Table(CellArrays(given, column), length, options)


def _from_frame(native: _Frame, options: ReadOptions) -> Table:
    nw = require("narwhals", extra="table")
    is_arrow, is_pandas = hasattr(native, "rename_columns"), hasattr(native, "set_axis")
    given = native.column_names if is_arrow else list(native.columns) if is_pandas else []
    has_repeats = len(set(given)) < len(given)
    if has_repeats:  # narwhals refuses a repeated name, even if that column is never read.
        numbers = list(map(str, range(len(given))))
        native = native.rename_columns(numbers) if is_arrow else native.set_axis(numbers, axis=1)
    try:
        frame = nw.from_native(native)
    except TypeError as error:
        reason = " ".join(str(error).split())
        raise InputError(f"The frame cannot be read. {reason}") from None
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    series = [frame.get_column(name) for name in frame.columns]
    names = [str(name).strip() for name in (given if has_repeats else frame.columns)]
    dtypes = dict(zip(names, (own.dtype for own in series), strict=True))
    zones = {}
    for name, dtype in dtypes.items():
        if zone := getattr(dtype, "time_zone", None):
            zone = zone.removeprefix("UTC") or zone  # pandas calls an offset UTC+02:00.
            zones[name] = zone if dates.zone_named(zone) else dates.SEVERAL_ZONES
    return Table(
        CellArrays(names, lambda i: _series_cells(series[i])),
        len(frame),
        options,
        categorical=frozenset(name for name in names if dtypes[name] in (nw.Categorical, nw.Enum)),
        zones=zones,
    )


def _series_cells(series: "narwhals.Series[Any]") -> CellArray:
    """An array of the series' own type if NumPy has one, and of Python objects if not."""
    nw = require("narwhals", extra="table")
    has_numpy_type = series.dtype.is_numeric() or series.dtype in (nw.Boolean, nw.Datetime, nw.Date)
    # Integers with missing cells would come as floats, which round the large ones.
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
    if suffix in (".jsonl", ".ndjson", ".json") or _JSON_ROWS.match(content):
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
    """From JSON Lines or one document. A key that a row leaves out is a missing cell."""
    rows, where = None, None
    if _JSON_OPENING.match(content) and not _LINE_AFTER_OBJECT.search(content):
        rows = _rows_of_document(content, may_be_one_row=is_lines)
    if rows is None:
        rows, numbers = [], []
        for number, line in enumerate(io.StringIO(content, newline=None), start=1):
            if not line.strip():
                continue
            try:
                row = parse_json(line)
            except InputError as error:
                raise InputError(f"Line {number}: {error}") from None
            if not isinstance(row, dict):
                raise InputError(f"Line {number} is {quote(row)}, but must be an object.")
            rows.append(row)
            numbers.append(number)
        where = locator(file_name(path), "line", numbers)
    table = _from_rows(rows, options)
    if len(set(map(fold_name, table.absent))) < len(table.absent):
        # Keys such as area and Area get their first spelling, unless a row has both.
        folded = {key: fold_name(key) for key in dict.fromkeys(chain.from_iterable(rows))}
        uses = (Counter(map(folded.get, row)) for row in rows)
        apart = {name for of_row in uses for name, count in of_row.items() if count > 1}
        first = {name: key for key, name in reversed(folded.items()) if name not in apart}
        rows = [{first.get(folded[key], key): cell for key, cell in row.items()} for row in rows]
        table = _from_rows(rows, options)
    return replace(table, absent={}, where=where or table.where)


def _rows_of_document(content: str, *, may_be_one_row: bool) -> list[Json] | None:
    """A list's items, or those of the list of rows in an object, or else that object as one row.

    None leaves a single line of JSON Lines to be read as such.
    """
    document = parse_json(content)
    if isinstance(document, list):
        return document
    rows = None if may_be_one_row else _rows_of_saved_frame(document)
    if rows is not None:
        return rows
    lists = _lists_of_rows(document, _DEEPEST)
    is_wrapper = bool(lists) and (len(document) == 1 or "data" in lists or not may_be_one_row)
    if not is_wrapper:
        return [document] if "\n" in content.strip() else None
    if "data" in lists:
        return lists["data"]
    if len(lists) == 1:
        return lists.popitem()[1]
    raise InputError(f"There are lists of rows under {quote(list(lists))}, but must be only one.")


def _rows_of_saved_frame(document: dict[str, Json]) -> list[Json] | None:
    """The rows of a frame that was saved as columns and data, by its index, or by its columns."""
    names, data = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(data, list):
        is_even = all(isinstance(row, list) and len(row) == len(names) for row in data)
        if is_even and len(set(map(str, names))) == len(names):
            return [dict(zip(map(str, names), row, strict=True)) for row in data]
    if not document or {"input", "output"} <= document.keys():  # That is one record.
        return None
    parts = [dict(enumerate(v)) if isinstance(v, list) else v for v in document.values()]
    if not all(_holds_cells(part) and part.keys() == parts[0].keys() for part in parts):
        return None
    if all(map(str.isdecimal, document)) and not all(str(key).isdecimal() for key in parts[0]):
        return parts
    return [
        {name: part[key] for name, part in zip(document, parts, strict=True)} for key in parts[0]
    ]


def _holds_cells(part: Json) -> bool:
    return isinstance(part, dict) and not any(isinstance(v, dict | list) for v in part.values())


def _lists_of_rows(holder: dict[str, Json], depth: int) -> dict[str, list[Json]]:
    """Each list of objects by its path, such as result.records."""
    found = {}
    for key, value in holder.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            found[key] = value
        elif isinstance(value, dict) and depth > 1:
            inner = _lists_of_rows(value, depth - 1)
            found |= {f"{key}.{path}": rows for path, rows in inner.items()}
    return found
