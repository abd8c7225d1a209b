"""Learning how to encode one column from the training rows.

A number or a date gets its median, its range and its cycles. A category gets an input for each of
its commonest levels. If it has more than a few, each also gets statistics: how common it is, and
the mean of its targets. So many levels may be people's names, so the net keeps only their hashes.
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from mlpfit.base.types import Doubles, Indices
from mlpfit.net.names import Column, Columns, Names
from mlpfit.tabular.reading.labels import UNKNOWN, hashes, storable
from mlpfit.tabular.reading.ranges import are_far, range_of

FEWEST_ROWS = 5
"""All that a net keeps of a table rests on this many rows or more, so it tells of no single row."""
FEW_LEVELS = 16
"""A column with up to this many levels needs no statistics, and keeps its levels as text."""
MOST_LEVELS = 50_000
_MOST_LEVELS_WITH_INPUTS = 128
_OPEN_SHARE = 0.01
"""A column is open if the values that it does not keep stand in this share of the rows."""
_DIGITS = 6
_PERIODS = (365.2425, 7.0, 1.0)
"""The year, the week and the day, in days."""
_SAME_PHASE = 1e-4
"""Moments this close in a cycle, in days, are at one point of it. It is about nine seconds."""


def learn_numbers(column: Column, values: Doubles, training: Indices) -> tuple[Column, Doubles]:
    """A column of numbers, booleans or dates as a net will keep it, and what that reads.

    `values` are those of the whole table. A column with too few in the `training` rows is taken
    for empty, unless the table itself is that small.
    """
    own = values[training]
    known = np.sort(own[~np.isnan(own)])
    if len(known) < FEWEST_ROWS and 2 * len(known) < len(own):
        empty = Column(column.name, column.kind, fill=0.0, missing=column.missing, range=(0.0, 0.0))
        return empty, np.full_like(values, np.nan)
    # The median of an odd number of rows would be the value of one, so it is the mean of three.
    outer = max(len(known) - 2, 0) // 2
    middle = known[outer : len(known) - outer]
    # A cycle counts if the dates span it, and are not all at one point of it.
    periods = tuple(
        period
        for period in (_PERIODS if column.kind == "date" else ())
        if np.ptp(known) >= period and np.ptp(known % period) > _SAME_PHASE
    )
    learnt = replace(
        column,
        fill=float(middle[0] + np.mean(middle - middle[0])),
        periods=periods,
        range=None if column.kind == "boolean" else range_of(known),
    )
    return learnt, values


def learn_levels(column: Column, places: Doubles, training: Indices) -> tuple[Column, Doubles]:
    """A column of categories with only the levels that a net will keep, and what that reads.

    `column` has every level of the table, and `places` says which of them each row has.
    """
    own = places[training]
    counts = np.bincount(own[own >= 0].astype(np.intp), minlength=len(column.levels))
    known = min(np.count_nonzero(counts >= FEWEST_ROWS), MOST_LEVELS)
    commonest = np.argsort(-counts, kind="stable")[:known].tolist()
    are_many = len(column.levels) > FEW_LEVELS
    labels = hashes(column.levels) if are_many else list(map(storable, column.levels))
    order = labels.__getitem__ if are_many else None  # The order of the text would hint at it.
    with_inputs = sorted(commonest[:_MOST_LEVELS_WITH_INPUTS], key=order)
    rare = sorted(commonest[_MOST_LEVELS_WITH_INPUTS:], key=order)
    kept = np.array(with_inputs + rare, np.intp)
    column = replace(
        column,
        levels=tuple(labels[place] for place in with_inputs),
        rare=tuple(labels[place] for place in rare),
        hashed=are_many,
        open=bool(counts.sum() - counts[kept].sum() >= max(FEWEST_ROWS, _OPEN_SHARE * len(own))),
    )
    if not known:  # Every column needs an input, so this one gets a constant.
        column = replace(column, statistics=((0.0,),))

    new_places = np.full(len(counts), float(UNKNOWN))
    new_places[kept] = np.arange(len(kept))
    places = places.copy()
    places[places >= 0] = new_places[places[places >= 0].astype(np.intp)]
    return column, places


def learn_statistics(column: Column, places: Doubles, y: Doubles) -> Column:
    """The column with each level's log count and mean targets.

    `places` and `y` are of the training rows. No mean is weighted, as it might then be the target
    of one heavy row.
    """
    codes, levels = _codes(column, places)
    means = y.mean(0) + _effects(codes, y - y.mean(0), levels)
    counts = np.bincount(codes, minlength=levels)[:levels]
    sizes = np.log(counts)
    # A net that has hardly met an unknown value could not read a low count, so it gets the mean.
    sizes = np.append(sizes, 0 if column.open else np.average(sizes, weights=counts))
    return replace(column, statistics=(_rounded(sizes), *map(_rounded, means.T)))


def means_apart(column: Column, places: Doubles, y: Doubles, parts: Indices) -> Doubles:
    """For each row, its level's mean targets in the other `parts`, which know nothing of its own.

    Nothing is learnt from the rows of part -1.
    """
    (codes, levels), prior = _codes(column, places), y[parts >= 0].mean(0)
    means = np.empty_like(y)
    for part in np.unique(parts):
        is_own, is_other = parts == part, (parts != part) & (parts >= 0)
        effects = _effects(codes[is_other], y[is_other] - prior, levels)
        means[is_own] = prior + effects[codes[is_own]]
    return means


def continued(inputs: Columns, readings: Sequence[Doubles], *, has_ranges: bool) -> Columns:
    """The columns of an existing net that goes on to learn from the values that they have read.

    A net that `has_ranges` keeps each, unless new values lie far outside it.
    """
    columns = []
    for column, own in zip(inputs.columns, readings, strict=True):
        if not has_ranges and column.kind == "number":
            column = replace(column, range=range_of(own))
        elif column.range and are_far(own, column.range).any():
            column = replace(column, range=range_of(np.append(own, column.range)))
        # An older net may keep the text of many levels. Hashes give the same inputs without it.
        if not column.hashed and len(column.levels) + len(column.rare) > FEW_LEVELS:
            labels, first = tuple(hashes(column.levels + column.rare)), len(column.levels)
            levels, rare = labels[:first], labels[first:]
            column = replace(column, levels=levels, rare=rare, hashed=True, open=bool(rare))
        columns.append(column)
    return Names(tuple(columns), encoding=inputs.encoding)


def _codes(column: Column, places: Doubles) -> tuple[Indices, int]:
    """Each row's level, and the number of levels, which stands for a missing or unknown one."""
    levels = len(column.levels) + len(column.rare)
    return np.where(places >= 0, places, levels).astype(np.intp), levels


def _effects(codes: Indices, y: Doubles, levels: int) -> Doubles:
    """The mean of centred `y` for each level, and a last row of 0.

    Each is drawn towards 0 by as much as it may be noise, which is the empirical Bayes estimate.
    """
    effects = np.zeros((levels + 1, y.shape[1]))
    is_known = codes < levels
    codes, y = codes[is_known], y[is_known]
    sizes = np.bincount(codes, minlength=levels)
    seen, total = np.count_nonzero(sizes), sizes.sum()
    if seen < 2 or seen == len(codes):
        return effects
    for i, values in enumerate(y.T):
        sums = np.bincount(codes, values, levels)
        means = sums / np.where(sizes, sizes, 1)
        within = np.square(values - means[codes]).sum() / (len(codes) - seen)
        between = (sums @ means - (seen - 1) * within) / (total - sizes @ sizes / total)
        if between > 0:
            effects[:levels, i] = sums / np.where(sizes, sizes + within / between, 1)
    return effects


def _rounded(values: Doubles) -> tuple[float, ...]:
    """The values to a millionth of their range, which keeps a file short."""
    width = np.ptp(values)
    digits = _DIGITS - int(np.floor(np.log10(width))) if width else 15
    return tuple(round(value, digits) for value in values.tolist())
