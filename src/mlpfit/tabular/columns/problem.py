"""The numbers that a net is fitted to or scored on, with what they stand for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from mlpfit.base.blocks import Matrix, blocks_of, picked
from mlpfit.base.types import AnyArray, Doubles, Indices
from mlpfit.net.names import Encoding, Targets


class Role(NamedTuple):
    """The column that is named for groups or for time, as one number a row."""

    name: str
    values: AnyArray


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    """A table's inputs and targets, encoded but not scaled."""

    x: Matrix
    y: Matrix
    """Values, or one-hot classes."""
    rows: Indices
    """The table's numbers for the rows of `x` and `y`."""
    table_length: int
    left_out: Sequence[int] = ()
    """The blank and summary rows of the caller's table. `rows` and `table_length` skip them."""
    encoding: Encoding
    """The names that a fitted net is given."""
    targets: Targets
    """What the columns of `y` are, even if a fitted net is not told."""
    readings: Sequence[Doubles] | None = None
    """While the columns are still to be learnt from training rows, what each read of the table."""
    weights: Doubles | None = None
    """All are above 0."""
    groups: Role | None = None
    times: Role | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    def pick(self, rows: Indices) -> "Problem":
        """Some of the rows, counted from this problem's first."""
        return replace(
            self,
            x=picked(self.x, rows),
            y=picked(self.y, rows),
            rows=self.rows[rows],
            weights=None if self.weights is None else self.weights[rows],
            groups=self.groups and self.groups._replace(values=self.groups.values[rows]),
            times=self.times and self.times._replace(values=self.times.values[rows]),
        )

    def given_rows(self) -> Indices:
        """The `rows` as the caller numbers them."""
        return np.delete(np.arange(self.table_length + len(self.left_out)), list(self.left_out))[
            self.rows
        ]

    def row_weights(self) -> Doubles:
        """The `weights`, or without any 1 for every row."""
        return np.ones(len(self)) if self.weights is None else self.weights

    def strata(self) -> Indices:
        """What a split should keep in proportion: each row's class of the first target, or 0."""
        if not self.targets.classes:
            return np.zeros(len(self), np.intp)
        first = slice(self.targets.class_counts[0])
        return np.concatenate([block[:, first].argmax(1) for block in blocks_of(self.y)])
