"""Encoding a table as the columns that a net has stored, with warnings of what is unlike training.

A warning about a single row holds none of its numbers. Python then shows it once, and not at every
call of a program that predicts one row at a time.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.types import Doubles, Indices, Mask, TableLike
from mlpfit.net.names import (
    UNSETTLED,
    AnyColumn,
    Column,
    Columns,
    Encoding,
    Names,
    Targets,
    plain_inputs,
)
from mlpfit.net.rows import refuse_misspelt, require_names
from mlpfit.tabular.blocks import Expanding, blocks_of, check_size
from mlpfit.tabular.reading import dates, numerals, ranges, summaries
from mlpfit.tabular.reading.cells import MISSING, MISSING_OR_CLASSES, Cells
from mlpfit.tabular.reading.date_cells import DateCells
from mlpfit.tabular.reading.labels import UNKNOWN, Labels
from mlpfit.tabular.reading.options import NO_SENTINELS, Expected
from mlpfit.tabular.reading.sources import as_table
from mlpfit.tabular.reading.table import Table

_MOST_LEVELS_OF_0_1 = 256
"""Release 0.1.0 kept no more levels, so a column with this many may have had others in training."""
_MANY_ROWS = 10
"""In fewer rows, a column may by chance have only missing values, or rare categories."""


def encode(side: Names[Any], given: TableLike) -> Doubles:
    """A table as `(rows, width)`, for either side of a net."""
    if side.origin == "frame":
        side = plain_inputs(side.names, "table")
    table = as_table(given, expected=expected_for(side))
    if side.origin == "table" and isinstance(side.columns[0], Column):
        check_size(table.length, inputs=side.width)
        return inputs_of(side, table).whole()

    table = table.with_numbers_in(decimal_marks(side))
    if side.origin == "keys":
        numbers = read_numbers(side.names, table)
        columns = dict(zip(side.names, numbers.T, strict=True))
        rows = summaries.summary_rows(table, columns) if table.is_file else []
        _warn_once([*table.warnings, *summaries.describe(table, rows, "get predictions too")])
        return numbers

    values = read_targets(side, table)
    _warn_once(table.warnings)
    has_missing = np.isnan(values).any(0)
    if has_missing.any():
        raise table[side.names[has_missing.argmax()]].fault(
            MISSING, "but a target must have a value"
        )
    return expand_targets(side, values)


def encode_in_blocks(columns: Columns, given: TableLike) -> Iterator[Doubles]:
    return blocks_of(inputs_of(columns, as_table(given, expected=expected_for(columns))))


def with_target_of(encoding: Encoding, y: TableLike) -> Encoding:
    """A target that has no name of its own takes that of a table's only column."""
    names = list(as_table(y).columns)
    return encoding.with_target_named(names[0]) if len(names) == 1 else encoding


def expected_for(side: Names[AnyColumn]) -> Expected:
    """What a net's names tell the reader about a file before it is read."""
    all_have_flags = all(isinstance(column, Column) and column.flag for column in side.columns)
    return Expected(side.names, side.encoding, all_have_flags)


def decimal_marks(side: Names[AnyColumn]) -> dict[str, str | None]:
    """The columns of numbers, each with its decimal mark if training settled one."""
    return {
        column.name: column.notation.decimal
        for column in side.columns
        if (column.kind == "number" if isinstance(column, Column) else not column.classes)
    }


def _warn_once(messages: Sequence[str]) -> None:
    if messages:
        warn(" ".join(messages))


# Inputs


def inputs_of(columns: Columns, table: Table) -> Expanding:
    """A table's encoded inputs, with one warning that names all that is unlike training.

    A caller that gathers its warnings uses `read_inputs`, `unlike_training` and `expanding`.
    """
    table = table.with_numbers_in(decimal_marks(columns))
    values = read_inputs(columns, table)
    each = list(zip(columns.columns, values, strict=True))
    warnings = unlike_training(columns, table, values)
    for column, own in each if warnings else ():
        # A net with no notation is from a release that never asked what a sentinel is.
        if column.notation == UNSETTLED or not column.range or column.range[0] == column.range[1]:
            continue
        if ranges.are_far(own, column.range).sum() >= ranges.REPEATED:
            refuse_sentinels(column, table, own)
    if table.is_file:
        numbers = {column.name: own for column, own in each if column.kind == "number"}
        rows = summaries.summary_rows(table, numbers)
        warnings += summaries.describe(table, rows, "get predictions too")
    _warn_once([*table.warnings, *warnings])
    return expanding(columns, values, np.arange(table.length))


def read_inputs(columns: Columns, table: Table) -> list[Doubles]:
    """What `read_column` gives for each column."""
    values = [read_column(column, table[column.name]) for column in columns.columns]
    for column in columns.columns:
        row = table.absent.get(table.name_of(column.name))
        if row is not None and not (column.flag or column.was_empty):
            raise InputError(f"Row {row} has no {quote(column.name)}. For a gap, give None.")
    if table.absent:  # A key that a row misspells must not pass for a missing value.
        own = set(map(table.name_of, columns.names))
        others = [key for key in table.absent if key not in own]
        lacking = plain_inputs((key for key in table.absent if key in own), "keys")
        refuse_misspelt(lacking, others, (), "A row")
    return values


def read_column(column: Column, cells: Cells) -> Doubles:
    """One number a row: the value, a category's place among the levels, or NaN if it is missing."""
    cells = cells.with_missing(column.missing)
    if column.kind == "category":
        lookup = vars(column)
        if "labels" not in lookup:
            lookup["labels"] = Labels(column.levels + column.rare, are_hashed=column.hashed)
        places = cells.positions(lookup["labels"], column.notation)
        return np.where(places == MISSING, np.nan, places)
    try:
        if column.kind == "boolean":
            values = cells.booleans()
        elif column.kind == "date":
            values = DateCells(cells).days(column.notation)
        else:
            values = _read_numbers_like_training(column, cells)
    except InputError:
        if not column.was_empty:
            raise
        return np.full(len(cells.array), np.nan)  # It was empty in training, so may be text.
    if column.fill is None and np.isnan(values).any():
        raise cells.fault(MISSING, "but this net has nothing to put in its place")
    return values


def _read_numbers_like_training(column: Column, cells: Cells) -> Doubles:
    """Numbers that are plainly in another unit or notation than those of training are refused."""
    notation, known = column.notation, column.range
    values = cells.numbers(notation)
    is_duration = notation.unit in (numerals.DURATION, numerals.SHORT_DURATION)
    if is_duration and cells.context.is_file and not (cells.unit() or np.isnan(values).all()):
        # pandas writes durations as days in a workbook, and as milliseconds in JSON.
        problem = "but training had durations. Write it as one, such as 76:05:06"
        raise cells.fault_in_row(int(np.isnan(values).argmin()), problem)
    if known and notation.unit == "%" and cells.unit(notation) != "%":
        is_large = np.abs(values) > max(1, -known[0], known[1])
        if is_large.any():
            problem = "but training had percentages. Write 40% as that, or as 0.4"
            raise cells.fault_in_row(int(is_large.argmax()), problem)
    if known and not notation.decimal and cells.is_taken_at_face_value:
        is_far = ranges.are_far(values, known) & cells.spread(cells.are_ambiguous, False)
        if is_far.any():
            raise cells.open_mark(cells.codes[is_far.argmax()])
    return values


def expanding(columns: Columns, values: Sequence[Doubles], rows: Indices) -> Expanding:
    """The inputs of these rows, from what `read_inputs` gave."""

    def expand(block: Indices) -> Doubles:
        each = zip(columns.columns, values, strict=True)
        return np.hstack([_expand_column(column, own[block]) for column, own in each])

    return Expanding(expand, rows, columns.width)


def _expand_column(column: Column, values: Doubles) -> Doubles:
    is_missing = np.isnan(values)
    if column.kind == "category":
        parts = [values[:, None] == np.arange(len(column.levels))]
    else:
        parts = [np.where(is_missing, column.fill or 0, values)]
    if column.statistics:
        lookup = vars(column)
        if "by_place" not in lookup:
            lookup["by_place"] = np.array(column.statistics).T
        parts.append(lookup["by_place"][np.where(values >= 0, values, -1).astype(int)])
    for period in column.periods:
        angle = 2 * np.pi * (values % period) / period
        parts += [np.where(is_missing, 0, np.sin(angle)), np.where(is_missing, 0, np.cos(angle))]
    if column.flag:
        parts.append(is_missing)
    return np.column_stack(parts).astype(np.float64, copy=False)


def read_numbers(names: Sequence[str], table: Table) -> Doubles:
    """The columns of a net whose names are keys, as `(rows, names)`. None may be missing."""
    numbers = np.zeros((table.length, len(names)))
    found = list(map(table.name_of, names))
    if len(set(found)) < len(found):  # Names such as a and A have both been given one column.
        require_names(found, names, "The table")
    for i, name in enumerate(found):
        values = table[name].numbers()
        if np.isnan(values).any():
            raise table[name].fault(MISSING, "but must be a number")
        numbers[:, i] = values
    return numbers


def refuse_sentinels(column: Column, table: Table, values: Doubles) -> None:
    """Refuse a value such as -999, unless the caller says, now or in the fit, that it is real."""
    are_real = NO_SENTINELS in (*column.missing, *(table.options.missing or ()))
    if column.kind in ("number", "date") and not are_real:
        ranges.refuse_sentinels(table, column.name, values, is_date=column.kind == "date")


# Targets


def read_targets(targets: Targets, table: Table) -> Doubles:
    """`(rows, targets)`: values or the places of classes, with NaN where one is missing."""
    columns = []
    for target in targets.columns:
        cells = table[target.name].with_missing(target.missing)
        if not target.classes:
            columns.append(cells.numbers(target.notation))
            continue
        if any(isinstance(label, str | bool) for label in target.classes):
            cells = cells.with_labels(MISSING_OR_CLASSES)
        places = cells.positions(Labels(target.classes), target.notation)
        is_unknown = places == UNKNOWN
        if is_unknown.any():
            problem = f"but the net's classes are {quote(list(target.classes))}"
            raise cells.fault_in_row(int(is_unknown.argmax()), problem)
        columns.append(np.where(places == MISSING, np.nan, places))
    return np.column_stack(columns)


def expand_targets(targets: Targets, values: Doubles) -> Doubles:
    """The outputs `(rows, width)` for what `read_targets` gave. Classes become one-hot."""
    if not targets.classes:
        return values
    hot = [values[:, i, None] == np.arange(count) for i, count in enumerate(targets.class_counts)]
    return np.hstack(hot, dtype=np.float64)


# Warnings


def unlike_training(columns: Columns, table: Table, values: Sequence[Doubles]) -> list[str]:
    """Warnings of the columns and the rows that are unlike those of training."""
    each = list(zip(columns.columns, values, strict=True))
    of_columns = (_how_unlike(column, table[column.name], own) for column, own in each)
    unlike = "; ".join(filter(None, of_columns))
    warnings = [f"Unlike in training, {unlike}."] if unlike else []

    # A net of one column that had missing values in training has seen rows with no value.
    if table.length <= 1 or (len(each) == 1 and columns.columns[0].flag):
        return warnings
    has_missing, has_value = np.zeros((2, table.length), bool)
    for column, own in each:
        has_missing |= np.isnan(own)
        has_value |= own >= 0 if column.kind == "category" else ~np.isnan(own)
    is_blank: Mask = has_missing & ~has_value  # As a row of units under the header may be.
    if is_blank.any() and not is_blank.all():  # If all are blank, each column has its warning.
        warnings.append(
            f"{is_blank.sum():,} of {table.length:,} rows have no value for any input. The first: "
            f"{table.where(int(is_blank.argmax()))}."
        )
    return warnings


def _how_unlike(column: Column, cells: Cells, values: Doubles) -> str | None:
    """A clause that says how the values differ from those of training, if they do."""
    rows, known = len(values), column.range
    if column.was_empty or not rows or (column.kind == "category" and not column.levels):
        return None
    if known and rows == 1 and known[0] <= values[0] <= known[1]:
        return None  # A shortcut past NumPy, for programs that predict one row at a time.

    is_missing = np.isnan(values)
    if is_missing.all() and (rows >= _MANY_ROWS or not column.flag):
        return f"{quote(cells.name)} has only gaps"
    if rows >= _MANY_ROWS and 2 * int(is_missing.sum()) > rows and not column.flag:
        return f"{quote(cells.name)} has gaps in {is_missing.sum():,} of {rows:,} rows"

    if column.kind == "category":
        # Only a hashed column stores whether training met values that it does not keep.
        may_be_open = column.rare or len(column.levels) >= _MOST_LEVELS_OF_0_1
        are_usual = column.open if column.hashed else may_be_open
        is_unknown = values == UNKNOWN
        are_all = rows >= _MANY_ROWS and not (values >= 0).any()
        if not is_unknown.any() or (are_usual and not are_all):
            return None
        unknown = list(dict.fromkeys(map(cells.missing.clean, cells.array[is_unknown])))
        said = f"{quote(cells.name)} has the unknown categories {quote(unknown)}"
        return said if rows == 1 else f"{said} in {is_unknown.sum():,} of {rows:,} rows"

    if not known or known[0] == known[1]:  # A constant column has no effect.
        return None
    is_far = ranges.are_far(values, known)
    if not is_far.any():
        return None
    show = dates.as_text if column.kind == "date" else "{:.6g}".format
    said = f"{quote(cells.name)} is far outside its range of {show(known[0])} to {show(known[1])}"
    if rows == 1:
        return said
    row = int(is_far.argmax())
    first = f"{cells.context.where(row)}, has {show(values[row])}"
    return f"{said} in {is_far.sum():,} of {rows:,} rows ({first})"
