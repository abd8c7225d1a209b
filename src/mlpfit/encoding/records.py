"""Records as brain.js has them, `{"input": ..., "output": ...}`, and their sparse keys."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from mlpfit.base.checks import finite
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import DataLike, Doubles, TableLike
from mlpfit.encoding import doubts, frames
from mlpfit.encoding.part import Part
from mlpfit.encoding.spelling import Spelling
from mlpfit.tabular.reading import summaries
from mlpfit.tabular.reading.cells import GAP
from mlpfit.tabular.reading.options import Expected, ReadOptions
from mlpfit.tabular.reading.sources import as_table, is_dict_rows, is_one_row
from mlpfit.tabular.reading.table import Table

Records = Sequence[Mapping[str, DataLike]]
_ROW_TYPES = (Mapping, list, tuple, np.ndarray)
"""What a record's input is. A single value under "input" is the cell of an ordinary table."""


class Keys(Part, frozen=True):
    """One name for each input or output.

    In a dict row an absent key is 0, and an unknown one is ignored unless it is a near spelling of
    an absent one. Any other table must have every name.
    """

    names: tuple[str, ...]

    @classmethod
    def learn(cls, rows: Sequence[object]) -> "Keys":
        """The keys of dict rows, in order of first appearance."""
        keys = (str(key) for row in rows if isinstance(row, Mapping) for key in row)
        return cls(tuple(dict.fromkeys(keys)))

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def input_names(self) -> tuple[str, ...]:
        return self.names

    @property
    def marks(self) -> dict[str, str | None]:
        """As `Columns.marks`."""
        return dict.fromkeys(self.names)

    @property
    def expected(self) -> Expected:
        return Expected(self.names)

    def encode(self, given: TableLike, name: str) -> Doubles:
        """`(rows, width)`, from dict rows or any table."""
        if is_one_row(given):
            return self._of_rows([given], name)
        if isinstance(given, list | tuple):
            return self._of_rows(given, name)
        table = as_table(given, expected=self.expected).with_numbers_in(self.marks)
        numbers = self.read(table)
        columns = dict(zip(self.names, numbers.T, strict=True))
        rows = summaries.summary_rows(table, columns) if table.is_file else []
        doubts.warn([*table.warnings, *summaries.describe(table, rows, "get predictions too")])
        return numbers

    def read(self, table: Table) -> Doubles:
        """The numbers, as `(rows, width)`."""
        numbers = np.zeros((table.length, self.width))
        found = list(map(table.name_of, self.names))
        if len(set(found)) < len(found):  # Names such as a and A have both been given one column.
            frames.require(found, self.names, "The table")
        for i, name in enumerate(found):
            values = table[name].numbers()
            if np.isnan(values).any():
                raise table[name].fault(GAP, "but must be a number")
            numbers[:, i] = values
        return numbers

    def _of_rows(self, rows: Sequence[object], name: str) -> Doubles:
        numbers = np.zeros((len(rows), self.width))
        for i, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise InputError(f"{name}[{i}] is {quote(row)}, but must be a dict, as {name}[0].")
            unknown = []
            for key, value in row.items():
                place = self._places.get(str(key))
                if place is None:
                    unknown.append(str(key))
                    continue
                is_flag = isinstance(value, bool | np.bool_)
                numbers[i, place] = value if is_flag else finite(value, f"{name}[{i}][{key!r}]")
            if unknown and len(row) - len(unknown) < self.width:
                self._spelling.check(unknown, row.keys(), f"{name}[{i}]")
        return numbers

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self.names)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.names)}


def is_records(value: DataLike) -> bool:
    return is_dict_rows(value) and isinstance(value[0].get("input"), _ROW_TYPES)


def table_or_records(given: TableLike, options: ReadOptions, expected: Expected) -> Table | Records:
    """A table that holds records, as one from a JSON file may, gives those."""
    if is_records(given):
        return given
    table = as_table(given, options, expected)
    if table.length and {"input", "output"} <= table.columns.keys():
        inputs, outputs = table.columns["input"], table.columns["output"]
        if isinstance(inputs[0], _ROW_TYPES):
            return [{"input": x, "output": y} for x, y in zip(inputs, outputs, strict=True)]
    return table


def inputs_of(value: DataLike) -> DataLike:
    """The inputs of records or of one record. Anything else is passed on as it is."""
    if is_records(value):
        return _side(value, "input")
    return value["input"] if is_records([value]) else value


def sides(records: Records) -> tuple[list[DataLike], list[DataLike]]:
    """The input of every record, and the output of every record."""
    return _side(records, "input"), _side(records, "output")


def _side(records: Records, key: str) -> list[DataLike]:
    for i, record in enumerate(records):
        if not isinstance(record, Mapping) or key not in record:
            raise InputError(f"Record {i} is {quote(record)}, but must be a dict with {key!r}.")
    return [record[key] for record in records]
