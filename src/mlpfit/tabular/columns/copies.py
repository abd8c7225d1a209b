"""Rows that are copies of others, as after oversampling or a faulty join.

A fold that scored a copy of one of its training rows would reward learning by heart.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from mlpfit.base.types import AnyArray, Doubles, Indices
from mlpfit.tabular.blocks import Matrix, blocks_of

_FEWEST_ORIGINALS, _LEAST_SHARE = 20, 0.05
"""Fewer originals could not fill the folds, and a smaller share of copies hardly moves a score."""
_MOST_BY_CHANCE = 0.01
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def originals(columns: Sequence[Doubles], y: Matrix) -> Indices | None:
    """A number for each row that its copies share, or None if there are too few to matter.

    Where columns have few values, rows are equal by chance, and new rows will equal them too. So
    equal rows count as copies only if chance would not make them, and their targets agree as well.
    """
    rows = len(y)
    keys = _keys(columns, rows)
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    copies = rows - len(firsts)
    if len(firsts) < _FEWEST_ORIGINALS or copies < _LEAST_SHARE * rows:
        return None
    of_targets = np.concatenate([_keys(block.T, len(block)) for block in blocks_of(y)])
    disagreeing = np.count_nonzero(of_targets != of_targets[firsts[numbers]])
    shares = (np.unique(own[firsts], return_counts=True)[1] / len(firsts) for own in columns)
    equal_by_chance = rows**2 / 2 * np.prod([own @ own for own in shares])
    return numbers if max(disagreeing, equal_by_chance) <= _MOST_BY_CHANCE * copies else None


def _keys(columns: Iterable[AnyArray], rows: int) -> AnyArray:
    """A hash of each row."""
    keys = np.zeros(rows, np.uint64)
    for values in columns:
        keys = (keys ^ np.asarray(values, np.float64).view(np.uint64)) * _MIXER
        keys ^= keys >> np.uint64(32)
    return keys
