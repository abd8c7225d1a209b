"""How one column of a table becomes inputs of a net, or comes out of its outputs."""

from dataclasses import dataclass

import numpy as np

from mlpfit.base.errors import quote
from mlpfit.base.types import Doubles, Label
from mlpfit.tables.cells import Cells

KINDS = ("number", "boolean", "date", "category")


@dataclass(frozen=True)
class Column:
    """The inputs are the value, a sine and a cosine for each period, and the flag.

    A category has one input for each level in place of the value. An unseen one is all zeros.
    """

    name: str
    kind: str = "number"
    fill: float | None = None
    """What stands for a gap. With None, a gap is an error, unless this is a category."""
    flag: bool = False
    """Whether a last input is 1 for a gap."""
    levels: tuple[Label, ...] = ()
    periods: tuple[float, ...] = ()
    """Of a date, in days."""
    missing: tuple[str, ...] = ()
    """More spellings of a gap."""

    @property
    def width(self) -> int:
        values = len(self.levels) if self.kind == "category" else 1
        return values + 2 * len(self.periods) + self.flag

    @property
    def input_names(self) -> list[str]:
        values = [f"{self.name}={level}" for level in self.levels] or [self.name]
        waves = [f"{wave}({self.name}/{p:g})" for p in self.periods for wave in ("sin", "cos")]
        return [*values, *waves, *[f"{self.name} is missing"] * self.flag]

    def read(self, cells: Cells) -> Doubles:
        """One number a row: the value, or a category's place among the levels. A gap is NaN."""
        cells = cells.with_gaps(self.missing)
        if self.kind == "category":
            places = cells.positions(self.levels)
            return np.where(places == -1, np.nan, places)
        readers = {"number": cells.numbers, "boolean": cells.booleans, "date": cells.days}
        values = readers[self.kind]()
        if self.fill is None and np.isnan(values).any():
            raise cells.fault(-1, "but this net has nothing to put in its place")
        return values

    def expand(self, values: Doubles) -> Doubles:
        """The inputs `(rows, width)` for what `read` gave."""
        gaps = np.isnan(values)
        if self.kind == "category":
            parts = [values[:, None] == np.arange(len(self.levels))]
        else:
            angles = [2 * np.pi * (values % period) / period for period in self.periods]
            waves = [np.where(gaps, 0, wave(a)) for a in angles for wave in (np.sin, np.cos)]
            parts = [np.where(gaps, self.fill or 0, values), *waves]
        return np.column_stack([*parts, *[gaps] * self.flag]).astype(np.float64, copy=False)


@dataclass(frozen=True)
class Target:
    """A number is one output. A label has one output, a logit, for each of its classes."""

    name: str
    classes: tuple[Label, ...] = ()
    missing: tuple[str, ...] = ()

    def read(self, cells: Cells) -> Doubles:
        """The value, or the class's place among the classes. A gap is NaN."""
        if not self.classes:
            return cells.with_gaps(self.missing).numbers()
        cells = cells.as_labels().with_gaps(self.missing)
        places = cells.positions(self.classes)
        if (unknown := places == -2).any():
            problem = f"but the net's classes are {quote(list(self.classes))}"
            raise cells.fault(cells.codes[unknown.argmax()], problem)
        return np.where(places < 0, np.nan, places)
