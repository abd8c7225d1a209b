"""Records as brain.js has them, `{"input": ..., "output": ...}`, and their sparse keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mlpfit.base.checks import finite
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles
from mlpfit.tables.sources import as_table, is_dict_rows, is_one_row
from mlpfit.tables.table import ReadOptions, Table


@dataclass(frozen=True)
class Keys:
    """One name for each input or output. An absent key is 0, and an unknown one is ignored."""

    names: tuple[str, ...]

    @classmethod
    def learn(cls, rows: Sequence[Any]) -> "Keys":
        """In order of first appearance."""
        keys = (str(key) for row in rows if isinstance(row, Mapping) for key in row)
        return cls(tuple(dict.fromkeys(keys)))

    @property
    def width(self) -> int:
        return len(self.names)

    def encode(self, given: Any, name: str) -> Doubles:
        """`(rows, width)`, from dict rows or any table."""
        rows = [given] if is_one_row(given) else given
        if not isinstance(rows, list | tuple):
            return self._of_table(given)
        numbers = np.zeros((len(rows), self.width))
        for i, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise InputError(f"{name}[{i}] is {quote(row)}, but must be a dict, as {name}[0].")
            for key, value in row.items():
                if (place := self._places.get(str(key))) is not None:
                    is_flag = isinstance(value, bool | np.bool_)
                    number = value if is_flag else finite(value, f"{name}[{i}][{key!r}]")
                    numbers[i, place] = number
        return numbers

    def _of_table(self, given: Any) -> Doubles:
        table = as_table(given)
        numbers = np.zeros((table.length, self.width))
        # A table with none of the names is a mistake, which looking one up reports.
        for name in [name for name in self.names if table.find(name)] or self.names:
            numbers[:, self._places[name]] = values = table[name].numbers()
            if np.isnan(values).any():
                raise table[name].fault(-1, "but must be a number")
        return numbers

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.names)}


def is_records(value: Any) -> bool:
    return is_dict_rows(value) and isinstance(value[0].get("input"), _SIDES)


def table_or_records(given: Any, options: ReadOptions) -> Table | Sequence[Any]:
    """A table that holds records, as one from a JSON file may, gives those."""
    if is_records(given):
        return given
    table = as_table(given, options)
    sides: list[Any] = [table.columns.get(key, ()) for key in ("input", "output")]
    if not (all(map(len, sides)) and isinstance(sides[0][0], _SIDES)):
        return table
    return [{"input": x, "output": y} for x, y in zip(*sides, strict=True)]


def inputs_of(value: Any) -> Any:
    """The inputs of records or of one record. Anything else is passed on as it is."""
    if is_records(value):
        return side(value, "input")
    return value["input"] if is_records([value]) else value


def side(records: Sequence[Any], key: str) -> list[Any]:
    """The "input" or the "output" of every record."""
    for i, record in enumerate(records):
        if not isinstance(record, Mapping) or key not in record:
            raise InputError(f"Record {i} is {quote(record)}, but must be a dict with {key!r}.")
    return [record[key] for record in records]


_SIDES = (Mapping, list, tuple, np.ndarray)
