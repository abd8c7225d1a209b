"""What a net's inputs and outputs stand for: names, a table's columns, classes and scaling."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlpfit.base.arrays import FINITE, Rule
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles
from mlpfit.encoding.columns import Column, Target
from mlpfit.encoding.records import Keys
from mlpfit.encoding.scaling import Scaling
from mlpfit.tables.sources import as_table, is_dict_rows, is_table
from mlpfit.tables.table import Table

_BLOCK_CELLS = 2**22


@dataclass(frozen=True)
class Columns:
    """Inputs from a table. Columns are matched by name, and an absent one is an error."""

    columns: tuple[Column, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    def encode(self, given: Any, name: str) -> Doubles:
        return np.concatenate(list(self.blocks(as_table(given))))

    def blocks(self, table: Table) -> Iterator[Doubles]:
        """The inputs, some rows at a time, as one-hot columns are far larger than their table."""
        values = [column.read(table[column.name]) for column in self.columns]
        for column in self.columns:
            row = table.absent.get(table[column.name].name)
            if row is not None and not column.flag:
                raise InputError(f"Row {row} has no {quote(column.name)}. For a gap, give None.")
        step = max(1, _BLOCK_CELLS // self.width)
        for start in range(0, table.length or 1, step):
            pairs = zip(self.columns, values, strict=True)
            yield np.hstack([column.expand(v[start : start + step]) for column, v in pairs])


@dataclass(frozen=True)
class Targets:
    """Outputs for a table: all numbers, or all labels."""

    targets: tuple[Target, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(target.name for target in self.targets)

    @property
    def heads(self) -> tuple[int, ...]:
        """The number of classes of each label. Numbers have none."""
        return tuple(len(target.classes) for target in self.targets if target.classes)

    @property
    def width(self) -> int:
        return sum(self.heads) or len(self.targets)

    def read(self, table: Table) -> Doubles:
        """`(rows, targets)`: values or class numbers, with NaN for a gap."""
        return np.column_stack([target.read(table[target.name]) for target in self.targets])

    def expand(self, values: Doubles) -> Doubles:
        """The outputs `(rows, width)` for what `read` gave. Classes become one-hot."""
        hot = [values[:, i, None] == np.arange(size) for i, size in enumerate(self.heads)]
        return np.hstack(hot, dtype=np.float64) if hot else values

    def encode(self, given: Any, name: str) -> Doubles:
        values = self.read(table := as_table(given))
        if (gaps := np.isnan(values).any(0)).any():
            raise table[self.names[gaps.argmax()]].fault(-1, "but a target must have a value")
        return self.expand(values)


@dataclass(frozen=True)
class Encoding:
    inputs: Keys | Columns | None = None
    outputs: Keys | Targets | None = None
    scaling: Scaling | None = None

    @property
    def heads(self) -> tuple[int, ...]:
        return self.outputs.heads if isinstance(self.outputs, Targets) else ()

    @property
    def rule(self) -> Rule:
        """What makes raw numbers the first layer's inputs."""
        return self.scaling.rule if self.scaling else FINITE

    def input_name(self, index: int) -> str:
        """How a message names one input."""
        names = self.inputs.names if self.inputs else ()
        if isinstance(self.inputs, Columns):
            names = tuple(name for column in self.inputs.columns for name in column.input_names)
        return f"the input {quote(names[index])}" if names else f"input {index}"

    def check_sizes(self, sizes: list[int]) -> None:
        for what, names, size in self._sides(sizes):
            is_binary = what == "outputs" and size == 1 and self.heads == (2,)
            if names is not None and names.width != size and not is_binary:
                raise InputError(
                    f"The net has {size} {what}, but {quote(list(names.names))} call for "
                    f"{names.width}."
                )
            if names is not None and len(set(names.names)) < len(names.names):
                twice = next(name for name in names.names if names.names.count(name) > 1)
                raise InputError(f"Two of the {what} are called {quote(twice)}.")
        if self.scaling and {len(self.scaling.offset), len(self.scaling.scale)} != {sizes[0]}:
            raise InputError(f"The scaling must have an offset and a scale for {sizes[0]} inputs.")

    def with_keys_of(self, x: Any, y: Any) -> "Encoding":
        """With names learnt from dict rows, on each side that has none yet."""
        inputs = self.inputs or (Keys.learn(x) if is_dict_rows(x) else None)
        outputs = self.outputs or (Keys.learn(y) if is_dict_rows(y) else None)
        return replace(self, inputs=inputs, outputs=outputs)

    def _sides(self, sizes: list[int]) -> list[tuple[str, Keys | Columns | Targets | None, int]]:
        return [("inputs", self.inputs, sizes[0]), ("outputs", self.outputs, sizes[-1])]


def by_names(names: Keys | Columns | Targets | None, given: Any, name: str) -> Any:
    """A table or dict rows as numbers. Anything else is passed on as it is."""
    if names is not None and is_table(given):
        return names.encode(given, name)
    if is_dict_rows(given):
        raise InputError(
            f"{name} is dict rows, but the net has no names for them. Give inputs= and outputs= "
            "to init, or fit it to records first."
        )
    return given


NO_ENCODING = Encoding()
