"""Learning how to encode a column of categories from the training rows.

The commonest get an input each. Past a few, every one also gets statistics: how common it is, and
the mean of its targets. So many may be people, so the net keeps only their hashes.
"""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from mlpfit.base.types import Doubles, Indices
from mlpfit.net.names import Column
from mlpfit.tabular.reading.labels import UNKNOWN, hashes, storable

FEW_LEVELS = 16
"""Up to so many need no statistics, and are kept as text."""
MOST_WITH_INPUTS = 128
MOST_KNOWN = 50_000
FEWEST_ROWS = 5
"""No text and no statistic that a net keeps rests on fewer, as it would tell of single rows."""
_OPEN_SHARE = 0.01
"""A column is open if the values that it does not keep stand in this share of the rows."""
_DIGITS = 6


class Outcomes(NamedTuple):
    """What the means of levels are taken of, in the training rows.

    They are not weighted, as a mean might then be that of one heavy row.
    """

    y: Doubles
    parts: Indices
    """A row is trained on the means of the other parts, which know nothing of its own target."""


class Learnt(NamedTuple):
    """A category column as a net will keep it."""

    column: Column
    places: Doubles
    """What it reads of the whole table."""
    means_in_training: Doubles | None = None
    """For each training row, what stands in for the statistics after the first."""


def learn(column: Column, places: Doubles, training: Indices, outcomes: Outcomes) -> Learnt:
    """`column` has every level of the table, and `places` is what it read there."""
    own = places[training]
    counts = np.bincount(own[own >= 0].astype(np.intp), minlength=len(column.levels))
    known = min(np.count_nonzero(counts >= FEWEST_ROWS), MOST_KNOWN)
    commonest = np.argsort(-counts, kind="stable")[:known].tolist()
    are_many = len(column.levels) > FEW_LEVELS
    labels = hashes(column.levels) if are_many else list(map(storable, column.levels))
    order = labels.__getitem__ if are_many else None  # Their own order would hint at the text.
    with_inputs = sorted(commonest[:MOST_WITH_INPUTS], key=order)
    rare = sorted(commonest[MOST_WITH_INPUTS:], key=order)
    kept = np.array(with_inputs + rare, np.intp)
    column = replace(
        column,
        levels=tuple(labels[place] for place in with_inputs),
        rare=tuple(labels[place] for place in rare),
        hashed=are_many,
        open=bool(counts.sum() - counts[kept].sum() >= max(FEWEST_ROWS, _OPEN_SHARE * len(own))),
    )

    new_places = np.full(len(counts), float(UNKNOWN))
    new_places[kept] = np.arange(len(kept))
    places = places.copy()
    places[places >= 0] = new_places[places[places >= 0].astype(np.intp)]
    if not known:  # It still needs an input.
        return Learnt(replace(column, statistics=((0.0,),)), places)
    if not are_many:
        return Learnt(column, places)

    # Gaps and unknown levels share the last place, which has the mean of all rows.
    codes = np.where(places[training] >= 0, places[training], len(kept)).astype(np.intp)
    y, parts = outcomes
    prior = y.mean(0)
    means = prior + _effects(codes, y - prior, len(kept))
    in_training = np.empty_like(y)
    for part in np.unique(parts):
        is_own = parts == part
        effects = _effects(codes[~is_own], y[~is_own] - prior, len(kept))
        in_training[is_own] = prior + effects[codes[is_own]]
    sizes = np.log(counts[kept])
    # A net that has hardly seen an unknown value could make nothing of a size of its own.
    sizes = np.append(sizes, 0 if column.open else np.average(sizes, weights=counts[kept]))
    rounded = _rounded(sizes), *map(_rounded, means.T)
    return Learnt(replace(column, statistics=rounded), places, in_training)


def with_hashes(column: Column) -> Column:
    """A column of an older net, with the same inputs, but without the text of many levels."""
    if column.hashed or len(column.levels) + len(column.rare) <= FEW_LEVELS:
        return column
    labels, first = tuple(hashes(column.levels + column.rare)), len(column.levels)
    return replace(
        column, levels=labels[:first], rare=labels[first:], hashed=True, open=bool(column.rare)
    )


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
    """To a millionth of their range, which keeps a file short."""
    width = np.ptp(values)
    digits = _DIGITS - int(np.floor(np.log10(width))) if width else 15
    return tuple(round(value, digits) for value in values.tolist())
