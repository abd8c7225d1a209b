"""How the columns of a table become the inputs of a net, or come out of its outputs."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise, zip_longest
from typing import Annotated

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from mlpfit.base.checks import FLOAT32_MAX
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles, Indices, Label, Mask, TableLike
from mlpfit.encoding import doubts
from mlpfit.encoding.blocks import Expanding, check_size
from mlpfit.encoding.part import Part
from mlpfit.encoding.spelling import Spelling
from mlpfit.tabular.reading import numerals, ranges, sentinels, summaries
from mlpfit.tabular.reading.cells import GAP, GAPS_OR_CLASSES, Cells
from mlpfit.tabular.reading.date_cells import DateCells
from mlpfit.tabular.reading.labels import UNKNOWN, Labels
from mlpfit.tabular.reading.notation import UNSETTLED, Notation
from mlpfit.tabular.reading.options import NO_SENTINELS, Expected
from mlpfit.tabular.reading.sources import as_table
from mlpfit.tabular.reading.table import Table

KINDS = ("number", "boolean", "date", "category")
Classes = tuple[tuple[Label, ...], ...]
"""The labels of each target's classes."""
_MOST_LEVELS_OF_0_1 = 256
"""A net stored by 0.1.0 has no more, so a column with so many may have had others in training."""
Finite = Annotated[float, Meta(ge=-FLOAT32_MAX, le=FLOAT32_MAX)]


class Column(Part, frozen=True):
    """One column that a net reads, and the inputs that it gives.

    They are the value, a sine and a cosine for each period, and the flag. A category has one input
    for each level in place of the value, which are all 0 for any other, and one for each statistic.
    """

    name: str
    kind: str = "number"
    fill: Finite | None = None
    """What stands for a gap. With None, a gap is an error, unless this is a category."""
    flag: bool = False
    """Whether a last input is 1 for a gap."""
    levels: tuple[Label, ...] = ()
    periods: tuple[Annotated[float, Meta(gt=0, le=FLOAT32_MAX)], ...] = ()
    """The cycles of a date, in days."""
    missing: tuple[str, ...] = ()
    """More spellings of a gap."""
    range: tuple[float, float] | None = None
    """Round numbers around those of training. It changes no input."""
    rare: tuple[Label, ...] = ()
    """More categories, which have statistics but no input of their own."""
    statistics: tuple[tuple[Finite, ...], ...] = ()
    """Each has a number for every level, then for every rare one, and a last for all else."""
    hashed: bool = False
    """Whether `levels` and `rare` hold hashes, which recognise a value but do not give it away."""
    open: bool = False
    """Whether training often had values that are not kept. Among many, they are no surprise."""
    notation: Notation = UNSETTLED

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.levels + self.rare, are_hashed=self.hashed)

    @cached_property
    def _statistics_by_place(self) -> Doubles:
        return np.array(self.statistics).T

    @property
    def was_empty(self) -> bool:
        """Whether training had nothing but gaps here, or zeros, so that it has no effect."""
        return self.range == (0, 0) and self.fill == 0 and not self.flag

    @property
    def width(self) -> int:
        values = len(self.levels) if self.kind == "category" else 1
        return values + len(self.statistics) + 2 * len(self.periods) + int(self.flag)

    @property
    def input_names(self) -> list[str]:
        names = [f"{self.name}={level}" for level in self.levels]
        names += [self.name] * (self.kind != "category")
        names += [f"statistic {i} of {self.name}" for i in range(len(self.statistics))]
        for period in self.periods:
            names += [f"sin({self.name}/{period:g})", f"cos({self.name}/{period:g})"]
        if self.flag:
            names.append(f"{self.name} is missing")
        return names

    def in_order_of(self, model: "Column") -> "Column":
        """This column, with its inputs in the order of one that has the same."""
        place_of = {str(level): i for i, level in enumerate(self.levels)}
        places = [place_of[str(level)] for level in model.levels]
        statistics = tuple(
            (*(numbers[i] for i in places), *numbers[len(places) :]) for numbers in self.statistics
        )
        return replace(self, levels=model.levels, periods=model.periods, statistics=statistics)

    def read(self, cells: Cells) -> Doubles:
        """One number a row: the value, or a category's place among the levels. A gap is NaN."""
        cells = cells.with_gaps(self.missing)
        if self.kind == "category":
            places = cells.positions(self.labels, self.notation)
            return np.where(places == GAP, np.nan, places)
        try:
            values = self._values(cells)
        except InputError:
            if not self.was_empty:
                raise
            return np.full(len(cells.array), np.nan)  # Nothing showed that it was for numbers.
        if self.fill is None and np.isnan(values).any():
            raise cells.fault(GAP, "but this net has nothing to put in its place")
        return values

    def expand(self, values: Doubles) -> Doubles:
        """The inputs `(rows, width)` for what `read` gave."""
        gaps = np.isnan(values)
        if self.kind == "category":
            parts = [values[:, None] == np.arange(len(self.levels))]
        else:
            parts = [np.where(gaps, self.fill or 0, values)]
        if self.statistics:
            parts.append(self._statistics_by_place[np.where(values >= 0, values, -1).astype(int)])
        for period in self.periods:
            angle = 2 * np.pi * (values % period) / period
            parts += [np.where(gaps, 0, np.sin(angle)), np.where(gaps, 0, np.cos(angle))]
        if self.flag:
            parts.append(gaps)
        return np.column_stack(parts).astype(np.float64, copy=False)

    def doubt(self, cells: Cells, values: Doubles) -> str | None:
        """How what `read` gave is unlike the column in training, if it is."""
        if self.was_empty or not len(values) or (self.kind == "category" and not self.levels):
            return None
        if self.range and len(values) == 1 and self.range[0] <= values[0] <= self.range[1]:
            return None  # A bot asks at every move, and this saves it the calls to NumPy.
        found = doubts.of_gaps(cells, values, are_usual=self.flag)
        if self.kind == "category":
            # Before there were hashes, a net did not say whether it knew all its values.
            may_be_open = self.rare or len(self.levels) >= _MOST_LEVELS_OF_0_1
            are_usual = bool(self.open if self.hashed else may_be_open)
            return found or doubts.of_unknown(cells, values, are_usual=are_usual)
        if self.range:
            is_date = self.kind == "date"
            return found or doubts.far_outside(cells, values, self.range, is_date=is_date)
        return found

    def refuse_sentinels(self, table: Table, values: Doubles) -> None:
        """Unless the caller has said, now or in the fit, that such values are real."""
        are_real = NO_SENTINELS in (*self.missing, *(table.options.missing or ()))
        if self.kind in ("number", "date") and not are_real:
            sentinels.refuse(table, self.name, values, is_date=self.kind == "date")

    def is_often_far(self, values: Doubles) -> bool:
        """Whether several values are far outside a range, of a column that has an effect."""
        if self.range is None or self.range[0] == self.range[1]:
            return False
        return bool(ranges.are_far(values, self.range).sum() >= sentinels.REPEATED)

    def _values(self, cells: Cells) -> Doubles:
        if self.kind == "boolean":
            return cells.booleans()
        if self.kind == "date":
            return DateCells(cells).days(self.notation)
        values = cells.numbers(self.notation)
        is_duration = self.notation.unit in (numerals.DURATION, numerals.SHORT_DURATION)
        if is_duration and cells.context.is_file and not (cells.unit() or np.isnan(values).all()):
            # pandas writes durations as days in a workbook, and as milliseconds in JSON.
            problem = "but training had durations. Write it as one, such as 76:05:06"
            raise cells.fault_in_row(int(np.isnan(values).argmin()), problem)
        if self.range and self.notation.unit == "%" and cells.unit(self.notation) != "%":
            is_large = np.abs(values) > max(1, -self.range[0], self.range[1])
            if is_large.any():
                problem = "but training had percentages. Write 40% as that, or as 0.4"
                raise cells.fault_in_row(int(is_large.argmax()), problem)
        if self.range and not self.notation.decimal and cells.is_taken_at_face_value:
            is_far = ranges.are_far(values, self.range) & cells.spread(cells.are_ambiguous, False)
            if is_far.any():
                raise cells.open_mark(cells.codes[is_far.argmax()])
        return values


class Columns(Part, frozen=True):
    """The columns that a net reads. They are matched by name, and an absent one is an error."""

    columns: tuple[Column, ...]
    encoding: str | None = None
    """That of the file that they were learnt from, if it was neither Unicode nor Western."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(name for column in self.columns for name in column.input_names)

    @property
    def places(self) -> list[slice]:
        """Where the inputs of each column stand among all."""
        ends = accumulate((column.width for column in self.columns), initial=0)
        return [slice(start, stop) for start, stop in pairwise(ends)]

    @property
    def marks(self) -> dict[str, str | None]:
        """The columns of numbers, each with its decimal mark if training settled one."""
        return {one.name: one.notation.decimal for one in self.columns if one.kind == "number"}

    @cached_property
    def expected(self) -> Expected:
        return Expected(self.names, self.encoding, all(column.flag for column in self.columns))

    def in_order_of(self, model: "Columns") -> "Columns":
        """These columns, with their inputs in the order of others that have the same."""
        own = {frozenset(column.input_names): column for column in self.columns}
        columns = (own.get(frozenset(c.input_names), c).in_order_of(c) for c in model.columns)
        return replace(self, columns=tuple(columns))

    def encode(self, given: TableLike, name: str) -> Doubles:
        table = as_table(given, expected=self.expected)
        check_size(table.length, inputs=self.width)
        return self.inputs_of(table).whole()

    def inputs_of(self, table: Table) -> Expanding:
        """The inputs, with one warning of all that is in doubt.

        A caller that reports doubts in its own way uses `read`, `doubts` and `expanding`.
        """
        table = table.with_numbers_in(self.marks)
        values = self.read(table)
        found = self.doubts(table, values)
        for column, own in self._each(values) if found else ():
            # Without a notation, the net's fit never asked what such a value is.
            if column.notation != UNSETTLED and column.is_often_far(own):
                column.refuse_sentinels(table, own)
        if table.is_file:
            rows = summaries.summary_rows(table, self.of_kind("number", values))
            found += summaries.describe(table, rows, "get predictions too")
        doubts.warn([*table.warnings, *found])
        return self.expanding(values, np.arange(table.length))

    def read(self, table: Table) -> list[Doubles]:
        """What each column reads: one number a row."""
        values = [column.read(table[column.name]) for column in self.columns]
        for column in self.columns:
            row = table.absent.get(table.name_of(column.name))
            if row is not None and not (column.flag or column.was_empty):
                raise InputError(f"Row {row} has no {quote(column.name)}. For a gap, give None.")
        if table.absent:  # A key that a row misspells must not pass for a gap.
            own = set(map(table.name_of, self.names))
            others = [key for key in table.absent if key not in own]
            Spelling([key for key in table.absent if key in own]).check(others, (), "A row")
        return values

    def expanding(self, values: Sequence[Doubles], rows: Indices) -> Expanding:
        """The inputs of these rows, from what `read` gave."""

        def expand(block: Indices) -> Doubles:
            return np.hstack([column.expand(own[block]) for column, own in self._each(values)])

        return Expanding(expand, rows, self.width)

    def of_kind(self, kind: str, values: Sequence[Doubles]) -> dict[str, Doubles]:
        """Of what `read` gave, the columns of one kind, by name."""
        return {column.name: own for column, own in self._each(values) if column.kind == kind}

    def doubts(self, table: Table, values: Sequence[Doubles]) -> list[str]:
        """Warnings of the columns and the rows that are unlike those of training."""
        each = (column.doubt(table[column.name], own) for column, own in self._each(values))
        unlike = "; ".join(filter(None, each))
        found = [f"Unlike in training, {unlike}."] if unlike else []
        # A net of one column that had gaps in training has seen rows with no value.
        are_blanks_usual = len(self.columns) == 1 and self.columns[0].flag
        if table.length > 1 and not are_blanks_usual:
            found += doubts.rows_of_nothing(table, self._are_blank(values))
        return found

    def _are_blank(self, values: Sequence[Doubles]) -> Mask:
        """The rows that have a gap, and else only gaps and unknown categories."""
        has_gap = np.zeros(len(values[0]), bool)
        has_value = np.zeros_like(has_gap)
        for column, own in self._each(values):
            is_gap = np.isnan(own)
            has_gap |= is_gap
            has_value |= own >= 0 if column.kind == "category" else ~is_gap
        return has_gap & ~has_value

    def _each(self, values: Sequence[Doubles]) -> Iterator[tuple[Column, Doubles]]:
        return zip(self.columns, values, strict=True)


class Target(Part, frozen=True):
    """One column that a net predicts. A number is one output, and a label one for each class."""

    name: str
    classes: tuple[Label, ...] = ()
    missing: tuple[str, ...] = ()
    """More spellings of a gap."""
    notation: Notation = UNSETTLED
    positive: Label | None = None
    """Of two classes, the one that thresholds and scores are about, if that is not the second."""

    def read(self, cells: Cells) -> Doubles:
        """The value, or the class's place among the classes. A gap is NaN."""
        cells = cells.with_gaps(self.missing)
        if not self.classes:
            return cells.numbers(self.notation)
        if any(isinstance(label, str | bool) for label in self.classes):
            cells = cells.with_labels(GAPS_OR_CLASSES)
        places = cells.positions(Labels(self.classes), self.notation)
        is_unknown = places == UNKNOWN
        if is_unknown.any():
            problem = f"but the net's classes are {quote(list(self.classes))}"
            raise cells.fault_in_row(int(is_unknown.argmax()), problem)
        return np.where(places == GAP, np.nan, places)


class Targets(Part, frozen=True):
    """The columns that a net predicts: all numbers, or all labels."""

    targets: tuple[Target, ...]

    @classmethod
    def numbered(cls, class_counts: tuple[int, ...], positives: tuple[int, ...] = ()) -> "Targets":
        """Labels whose names and classes are just 0, 1, 2 and so on."""
        return cls(
            tuple(
                Target(str(i), tuple(range(count)), positive=0 if positive == 0 else None)
                for i, (count, positive) in enumerate(zip_longest(class_counts, positives))
            )
        )

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(target.name for target in self.targets)

    @property
    def classes(self) -> Classes:
        """Numbers have none."""
        return tuple(target.classes for target in self.targets if target.classes)

    @property
    def class_counts(self) -> tuple[int, ...]:
        return tuple(map(len, self.classes))

    @property
    def positives(self) -> tuple[int, ...]:
        """The place of each target's positive class. It matters only if there are two classes."""
        labelled = (target for target in self.targets if target.classes)
        return tuple(1 if t.positive is None else t.classes.index(t.positive) for t in labelled)

    @property
    def marks(self) -> dict[str, str | None]:
        """As `Columns.marks`."""
        return {one.name: one.notation.decimal for one in self.targets if not one.classes}

    @property
    def width(self) -> int:
        return sum(self.class_counts) or len(self.targets)

    def read(self, table: Table) -> Doubles:
        """`(rows, targets)`: values or class numbers, with NaN for a gap."""
        return np.column_stack([target.read(table[target.name]) for target in self.targets])

    def expand(self, values: Doubles) -> Doubles:
        """The outputs `(rows, width)` for what `read` gave. Classes become one-hot."""
        if not self.classes:
            return values
        hot = [values[:, i, None] == np.arange(count) for i, count in enumerate(self.class_counts)]
        return np.hstack(hot, dtype=np.float64)

    def encode(self, given: TableLike, name: str) -> Doubles:
        table = as_table(given, expected=Expected(self.names)).with_numbers_in(self.marks)
        values = self.read(table)
        doubts.warn(table.warnings)
        has_gaps = np.isnan(values).any(0)
        if has_gaps.any():
            raise table[self.names[has_gaps.argmax()]].fault(GAP, "but a target must have a value")
        return self.expand(values)
