"""A caller's rows as numbers in a net's order, by the net's names.

Frames of numbers, their rows, dicts and brain.js's records are matched here. A table whose cells
have to be read goes to `mlpfit.tabular`, which is imported only then.
"""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mlpfit.base.arrays import is_shards
from mlpfit.base.checks import finite
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import DataLike, Doubles, TableLike
from mlpfit.net.names import (
    AnyColumn,
    Columns,
    Encoding,
    Names,
    firm,
    plain_inputs,
    plain_outputs,
    spelling_key,
)

Records = Sequence[Mapping[str, DataLike]]
"""Rows as brain.js has them: `{"input": ..., "output": ...}`."""
RECORD_INPUTS = (Mapping, list, tuple, np.ndarray)
"""What a record's input is. A single value under "input" is the cell of an ordinary table."""

_LETTERS_COMPARED = 100
"""difflib is quadratic, so only the start of a long name is used to find the nearest."""
_MOST_ABSENT_FOR_TYPOS = 8
"""A row that lacks more names than this is sparse, as words are, so no typo is looked for."""
_SHORTEST_WITH_SLIP, _SHORTEST_WITH_TYPO = 3, 5
_SUBSCRIPTS = re.compile(r"[0-9]+|(?<![A-Z])(?:(?<![a-z])[a-z]|[A-Z])(?![A-Za-z])")
"""Numbers and lone letters, which tell the keys of one family apart: sensor12, pos_x, playerA."""


def read(side: Names[AnyColumn] | None, given: DataLike, name: str) -> DataLike:
    """Anything with names as numbers in the order of `side`. Arrays are passed on as they are."""
    if type(given) is np.ndarray:
        return given
    if side is None:
        if is_dict_rows(given):
            raise InputError(
                f"{name} is dict rows, but the net has no names for them. Give inputs= and "
                "outputs= to init, or fit it to records first."
            )
        return given
    if is_shards(given) or (isinstance(given, list) and given and hasattr(given[0], "columns")):
        return [read(side, part, f"{name}[{i}]") for i, part in enumerate(given)]
    if side.origin == "keys" and is_one_row(given):
        return _by_keys(side, [given], name)
    if side.origin == "keys" and is_dict_rows(given):
        return _by_keys(side, given, name)
    if side.origin == "table":
        given = as_dicts(given, side.names)
    is_frame_of_numbers = side.origin == "frame" and hasattr(given, "shape")
    if is_table(given) and not is_frame_of_numbers:
        from mlpfit.tabular.columns import encoder

        return encoder.encode(side, given)
    return given if side.origin == "table" else in_order(given, side.names, name)


def read_outputs(encoding: Encoding, y: DataLike, name: str) -> DataLike:
    """`read` for targets, where a Series is one column and its index names the rows."""
    if is_row(y):
        return y
    if encoding.has_unnamed_target and is_table(y):
        from mlpfit.tabular.columns import encoder

        encoding = encoder.with_target_of(encoding, y)
    return read(encoding.outputs, y, name)


def read_in_blocks(columns: Columns, table: TableLike) -> Iterator[Doubles]:
    """`read` for a table's columns, some rows at a time, as one-hot inputs dwarf their table."""
    from mlpfit.tabular.columns import encoder

    return encoder.encode_in_blocks(columns, table)


def with_keys_of(encoding: Encoding, x: DataLike, y: DataLike) -> Encoding:
    """With names learnt from dict rows, on each side that has no firm ones yet."""

    def keys(rows: Sequence[object], frame: Names[AnyColumn] | None, what: str) -> Sequence[str]:
        """In order of first appearance. A net that was fitted to a frame keeps that one's."""
        each = (str(key) for row in rows if isinstance(row, Mapping) for key in row)
        found = list(dict.fromkeys(each))
        if frame and not set(found) <= set(frame.names):
            require_names(found, frame.names, f"The records' {what}")
        return frame.names if frame else found

    inputs, outputs = encoding.inputs, encoding.outputs
    if not firm(inputs) and is_dict_rows(x):
        inputs = plain_inputs(keys(x, inputs, "input"), "keys")
    if not firm(outputs) and is_dict_rows(y):
        outputs = plain_outputs(keys(y, outputs, "output"), "keys")
    return replace(encoding, inputs=inputs, outputs=outputs)


def with_frame_names_of(encoding: Encoding, x: DataLike, y: DataLike, sizes: list[int]) -> Encoding:
    """With names learnt from frames, on each side that has none yet."""

    def learn(given: DataLike, width: int) -> list[str]:
        """The names of the frame, or of its first shard or row that has `width` distinct ones."""
        for part in given if _lists_named_rows(given, ()) else [given]:
            names = list(map(str, _labels_of(part)))
            if len(names) == len(set(names)) == width and not is_numbering(names):
                return names
        return []

    if encoding.inputs is None and (names := learn(x, sizes[0])):
        encoding = replace(encoding, inputs=plain_inputs(names, "frame"))
    # A lone output has no order to keep.
    if encoding.outputs is None and sizes[-1] > 1 and (names := learn(y, sizes[-1])):
        encoding = replace(encoding, outputs=plain_outputs(names, "frame"))
    return encoding


# What a caller has given


def is_table(value: object) -> bool:
    """Whether this is meant as a table, and not as an array of numbers."""
    if isinstance(value, list | tuple):
        return is_dict_rows(value)
    # This tells a `Table` of `mlpfit.tabular`, whose class this package does not import.
    has_been_read = "columns" in getattr(value, "__dict__", ())
    return isinstance(value, Mapping | str | os.PathLike) or is_frame(value) or has_been_read


def is_frame(value: object) -> bool:
    # The class is asked, because a lazy frame works out its schema to give its own `columns`.
    return hasattr(type(value), "columns")


def is_dict_rows(value: object) -> bool:
    """Whether this is a list of dicts, going by its first item."""
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], Mapping)


def is_records(value: DataLike) -> bool:
    return is_dict_rows(value) and isinstance(value[0].get("input"), RECORD_INPUTS)


def is_one_row(value: object) -> bool:
    """Whether this is a dict of single values, not of columns."""
    return isinstance(value, Mapping) and not any(map(is_column, value.values()))


def is_column(value: object) -> bool:
    is_single = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return hasattr(value, "__len__") and not is_single


def is_row(given: DataLike) -> bool:
    """Whether this is a pandas Series or a named tuple, as which a frame gives its rows."""
    if isinstance(given, tuple):
        return hasattr(given, "_fields")
    return getattr(given, "ndim", 0) == 1 and hasattr(given, "items")


def has_names(given: DataLike) -> bool:
    """Whether this is a table or a frame's row, or a list that holds any."""
    return any(is_table(part) or is_row(part) for part in (given, *_one_of_each_type(given)))


def is_numbering(names: Sequence[str]) -> bool:
    """Whether these are the names that a frame has when it is given none."""
    return all(name == str(i) for i, name in enumerate(names))


# Frames


def in_order(given: DataLike, names: Sequence[str], place: str) -> DataLike:
    """A frame or rows of one, with just the columns of `names` and in their order."""
    if not names:
        return given
    if _lists_named_rows(given, names):
        return [in_order(row, names, f"{place}[{i}]") for i, row in enumerate(given)]
    labels = _labels_of(given, names)
    found = list(map(str, labels))
    # These go by position: numbered columns, and one column, such as of classes, for many names.
    says_nothing = len(found) == 1 < len(names) or is_numbering(found)
    if found == list(names) or (says_nothing and not set(names) <= set(found)):
        return given
    require_names(found, names, place)
    if isinstance(given, tuple):
        return [getattr(given, name) for name in names]
    by_name = dict(zip(found, labels, strict=True))
    wanted = [by_name[name] for name in names]
    return given.select(wanted) if _is_arrow(given) else given[wanted]


def as_dicts(given: DataLike, names: Sequence[str]) -> DataLike:
    """A row of a frame as a dict, or a list of such rows as dict rows. All else is passed on."""
    if _lists_named_rows(given, names):
        return [as_dicts(row, names) for row in given]
    labels = _labels_of(given, names) if is_row(given) else ()
    return dict(zip(map(str, labels), given, strict=True)) if labels else given


def require_names(found: Sequence[str], names: Sequence[str], place: str) -> None:
    """Refuse columns that lack one of `names`."""
    present, wanted = set(found), set(names)
    absent = next((name for name in names if name not in present), None)
    if absent is None:
        return
    spare = {name[:_LETTERS_COMPARED].lower(): name for name in found if name not in wanted}
    nearest = difflib.get_close_matches(absent[:_LETTERS_COMPARED].lower(), spare, n=1)
    hint = f" Is it {quote(spare[nearest[0]])}?" if nearest else ""
    raise InputError(
        f"{place} has no column {quote(absent)}.{hint} It has {quote(list(found))}, and the net's "
        f"names are {quote(list(names))}. Rename it, or pass an array in the net's order."
    )


def _labels_of(given: DataLike, names: Sequence[str] = ()) -> Sequence[object]:
    """The columns of a frame or of a row of one, as it calls them. An array has none."""
    if isinstance(given, tuple):
        return getattr(given, "_fields", ())
    if is_row(given):
        # An index of numbers is taken for names only if the net has such names, as years may be.
        has_text = any(isinstance(label, str) for label in given.index)
        is_named = has_text or not set(names).isdisjoint(map(str, given.index))
        return list(given.index) if is_named else ()
    return given.column_names if _is_arrow(given) else list(getattr(given, "columns", ()))


def _lists_named_rows(given: DataLike, names: Sequence[str]) -> bool:
    return any(_labels_of(row, names) for row in _one_of_each_type(given))


def _one_of_each_type(given: DataLike) -> list[DataLike]:
    """Some items of a list or a plain tuple, by which to tell quickly whether any has names."""
    if isinstance(given, list | tuple) and not is_row(given):
        return list({type(item): item for item in given}.values())
    return []


def _is_arrow(given: DataLike) -> bool:
    return hasattr(type(given), "column_names")


# Dicts and records


def inputs_of(value: DataLike) -> DataLike:
    """The inputs of records or of one record. Anything else is passed on as it is."""
    if is_records(value):
        return side_of(value, "input")
    return value["input"] if is_records([value]) else value


def side_of(records: Records, key: str) -> list[DataLike]:
    """The "input" of every record, or the "output"."""
    for i, record in enumerate(records):
        if not isinstance(record, Mapping) or key not in record:
            raise InputError(f"Record {i} is {quote(record)}, but must be a dict with {key!r}.")
    return [record[key] for record in records]


def _by_keys(side: Names[AnyColumn], rows: Sequence[object], name: str) -> Doubles:
    """An absent key is 0. An unknown one is ignored, unless it misspells one that is absent."""
    numbers = np.zeros((len(rows), side.width))
    for i, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(f"{name}[{i}] is {quote(row)}, but must be a dict, as {name}[0].")
        unknown = []
        for key, value in row.items():
            place = side.place_of.get(str(key))
            if place is None:
                unknown.append(str(key))
                continue
            is_flag = isinstance(value, bool | np.bool_)
            numbers[i, place] = value if is_flag else finite(value, f"{name}[{i}][{key!r}]")
        if unknown and len(row) - len(unknown) < side.width:
            refuse_misspelt(side, unknown, row.keys(), f"{name}[{i}]")
    return numbers


def refuse_misspelt(
    side: Names[AnyColumn], unknown: Sequence[str], keys: Iterable[object], place: str
) -> None:
    """Refuse a row of `keys`, if an `unknown` one is a near spelling of a name that it lacks.

    `predict.js` has the same rules.
    """
    present = set(map(str, keys)).difference(unknown)
    lacks_few = len(side.names) - len(present) <= _MOST_ABSENT_FOR_TYPOS
    absent = [name for name in side.names if name not in present] if lacks_few else []
    for key in unknown:
        spelling = spelling_key(key)
        near = [name for name in side.by_spelling.get(spelling, ()) if name not in present]
        near += [
            name
            for name in absent
            if _is_typo(spelling, spelling_key(name)) and _subscripts(key) == _subscripts(name)
        ]
        if near:
            raise InputError(
                f"{place} has {quote(key)}, which the net does not know, and lacks "
                f"{quote(near[0])}. Correct the key, or give {quote(near[0])} as well."
            )


def _subscripts(key: str) -> list[str]:
    return [subscript.lower() for subscript in _SUBSCRIPTS.findall(key)]


def _is_typo(one: str, other: str) -> bool:
    """Whether one slip of a finger turns either into the other."""
    short, long = sorted((one, other), key=len)
    i = next((i for i, letter in enumerate(short) if letter != long[i]), len(short))
    if len(short) == len(long):
        is_slip = short[i:] == long[i : i + 2][::-1] + long[i + 2 :]  # Two letters are swapped.
        # Another first letter makes another word, as in height and weight.
        is_one_off = i > 0 and short[i + 1 :] == long[i + 1 :]
    else:
        is_one_off = short[i:] == long[i + 1 :]
        is_slip = is_one_off and i > 0 and long[i] == long[i - 1]  # A letter is doubled.
    return (is_slip and len(short) >= _SHORTEST_WITH_SLIP) or (
        is_one_off and len(long) >= _SHORTEST_WITH_TYPO
    )
