"""Learning the columns' medians, ranges, cycles and levels, from the training rows alone."""

import dataclasses

import numpy as np
from msgspec.structs import replace

from mlpfit.base.blocks import Expanding, check_size
from mlpfit.base.errors import quote
from mlpfit.base.types import Doubles, Indices
from mlpfit.net.names import Column
from mlpfit.tabular.columns import encoder, levels
from mlpfit.tabular.columns.problem import Problem
from mlpfit.tabular.reading.labels import UNKNOWN
from mlpfit.tabular.reading.ranges import range_of
from mlpfit.training.feed import splits

_PERIODS = (365.2425, 7.0, 1.0)
"""The year, the week and the day, in days."""
_SAME_PHASE = 1e-4
"""Moments this close in a cycle, in days, are at one point of it. It is about nine seconds."""
_PARTS = 5
_MOST_MEANS = 8
"""For each column. With more outputs, a column of categories has only counts."""


class Encoder:
    """A table's columns, as they have been learnt from some of its rows."""

    def __init__(self, training: Problem, seed: int) -> None:
        provisional, readings = training.encoding.inputs, training.readings
        assert provisional is not None
        assert readings is not None
        has_many_levels = any(len(c.levels) > levels.FEW_LEVELS for c in provisional.columns)
        outcomes = _outcomes(training, seed) if has_many_levels else _NO_OUTCOMES
        self._before = provisional.columns
        self._each = [
            levels.learn(column, values, training.rows, outcomes)
            if column.kind == "category"
            else _of_numbers(column, values, training.rows)
            for column, values in zip(provisional.columns, readings, strict=True)
        ]
        self._columns = dataclasses.replace(
            provisional, columns=tuple(one.column for one in self._each)
        )
        check_size(training.table_length, inputs=self._columns.width)

    def encoded(self, problem: Problem) -> Problem:
        """Any rows of the table, as a fitted net will read them."""
        return dataclasses.replace(
            problem,
            x=encoder.expanding(
                self._columns, [learnt.places for learnt in self._each], problem.rows
            ),
            encoding=dataclasses.replace(problem.encoding, inputs=self._columns),
            readings=None,
        )

    def for_training(self, training: Problem) -> Problem:
        """The rows that were learnt from, with target means that leave out each row's own."""
        encoded = self.encoded(training)
        stand_ins = [
            (place.start + len(learnt.column.levels) + 1, learnt.means_in_training)
            for learnt, place in zip(self._each, self._columns.slices, strict=True)
            if learnt.means_in_training is not None
        ]

        def expand(rows: Indices) -> Doubles:
            x = encoded.x[rows]
            for start, means in stand_ins:
                x[:, start : start + means.shape[1]] = means[rows]
            return x

        notes, warnings = list(training.notes), list(training.warnings)
        for (column, places, _), before in zip(self._each, self._before, strict=True):
            name, lost = quote(column.name), np.count_nonzero(places[training.rows] == UNKNOWN)
            if len(column.levels) + len(column.rare) == levels.MOST_KNOWN:
                warnings.append(
                    f"Only the {levels.MOST_KNOWN:,} commonest values of {name} are known."
                )
            elif column.kind == "category" and not column.levels:
                warnings.append(
                    f"No value of {name} is in five training rows, so it has no effect."
                )
            elif column.kind == "category" and lost:
                notes.append(
                    f"The net keeps no value of {name} that is in fewer than five training rows. "
                    f"Such values are in {lost:,} of {len(training):,}."
                )
            elif np.isnan(places).all() and not before.was_empty:
                warnings.append(
                    f"Under five training rows have a value for {name}, so it has no effect."
                )
        x = Expanding(expand, np.arange(len(training)), self._columns.width)
        return dataclasses.replace(encoded, x=x, notes=notes, warnings=warnings)


_NO_OUTCOMES = levels.Outcomes(np.zeros((0, 0)), np.zeros(0, np.intp))


def _outcomes(training: Problem, seed: int) -> levels.Outcomes:
    rows, counts = np.arange(len(training)), training.targets.class_counts
    outputs = np.arange(training.y.shape[1])
    # Of two classes, the first says nothing that the second does not.
    firsts = np.cumsum([0, *counts])[:-1]
    outputs = np.setdiff1d(outputs, firsts[np.equal(counts, 2)])
    y = training.y[rows][:, outputs] if len(outputs) <= _MOST_MEANS else np.zeros((len(rows), 0))
    if training.groups:
        parts = splits.parts_by_group(training.groups.values, _PARTS, seed)
    else:
        parts = splits.parts_by_class(np.zeros_like(rows), _PARTS, seed + 1)
    return levels.Outcomes(y, parts)


def _of_numbers(column: Column, values: Doubles, training: Indices) -> levels.Learnt:
    """A column with too few values is taken for empty, unless the table itself is that small."""
    own = values[training]
    known = np.sort(own[~np.isnan(own)])
    if len(known) < levels.FEWEST_ROWS and 2 * len(known) < len(own):
        empty = Column(column.name, column.kind, fill=0.0, missing=column.missing, range=(0.0, 0.0))
        return levels.Learnt(empty, np.full_like(values, np.nan))
    # The median of an odd number of rows would be the value of one, so it is the mean of three.
    outer = max(len(known) - 2, 0) // 2
    middle = known[outer : len(known) - outer]
    learnt = replace(
        column,
        fill=float(middle[0] + np.mean(middle - middle[0])),
        periods=_periods(known) if column.kind == "date" else (),
        range=None if column.kind == "boolean" else range_of(known),
    )
    return levels.Learnt(learnt, values)


def _periods(days: Doubles) -> tuple[float, ...]:
    """The cycles that the dates go through, at more than one point."""
    span = np.ptp(days)
    return tuple(
        period for period in _PERIODS if span >= period and np.ptp(days % period) > _SAME_PHASE
    )
