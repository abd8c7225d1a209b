"""How well probabilities rank the rows of one class, and whether they are as sure as is right."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mlpfit.base.types import Doubles, Indices, Mask

_MOST_BINS, _ROWS_A_BIN = 10, 20
_POINTS_OF_A_MEAN = 501


class Ranking(NamedTuple):
    """The weight of other rows and of one class's that pass each threshold, from the highest."""

    wrong: Doubles
    right: Doubles

    @classmethod
    def of(cls, chances: Doubles, is_of_class: Mask, weights: Doubles) -> "Ranking":
        order = np.argsort(-chances)
        is_last_of_ties = np.append(np.diff(chances[order]) != 0, True)
        right = (weights * is_of_class)[order].cumsum()
        wrong = (weights * ~is_of_class)[order].cumsum()
        return cls(wrong[is_last_of_ties], right[is_last_of_ties])

    def roc(self) -> tuple[Doubles, Doubles]:
        return np.append(0, self.wrong / self.wrong[-1]), np.append(0, self.right / self.right[-1])


def rankings(
    chances: Doubles, y: Doubles, weights: Doubles, folds: Indices, positive: int
) -> dict[int, list[Ranking]]:
    """By class, one for each fold that has both it and others. Of two, only the `positive`'s.

    Folds are ranked apart, as each net's probabilities follow the shares in its own training rows.
    """
    found: dict[int, list[Ranking]] = {}
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds == fold)
        for i in [positive] if y.shape[1] == 2 else range(y.shape[1]):
            is_of_class = y[rows, i] == 1
            if is_of_class.any() and not is_of_class.all():
                ranking = Ranking.of(chances[rows, i], is_of_class, weights[rows])
                found.setdefault(i, []).append(ranking)
    return dict(sorted(found.items()))


def roc(of_folds: Sequence[Ranking]) -> tuple[Doubles, Doubles]:
    """The false and the true positive rates. For several folds it is the mean of their curves."""
    if len(of_folds) == 1:
        return of_folds[0].roc()
    wrong = np.linspace(0, 1, _POINTS_OF_A_MEAN)
    right = np.mean([np.interp(wrong, *ranking.roc()) for ranking in of_folds], axis=0)
    return np.append(0, wrong), np.append(0, right)


def precision_recall(of_folds: Sequence[Ranking]) -> tuple[Doubles, Doubles]:
    """The recall and the precision, in steps whose area is the average precision."""
    ends = np.unique(np.concatenate([right / right[-1] for _, right in of_folds]))
    precisions = [
        (right / (right + wrong))[np.searchsorted(right / right[-1], ends)]
        for wrong, right in of_folds
    ]
    return np.append(0, ends.repeat(2)[:-1]), np.mean(precisions, axis=0).repeat(2)


def auc(of_folds: Sequence[Ranking]) -> float:
    return fmean(np.trapezoid(right, wrong) for wrong, right in map(Ranking.roc, of_folds))


def average_precision(of_folds: Sequence[Ranking]) -> float:
    return fmean(
        np.diff(right, prepend=0) @ (right / (right + wrong)) / right[-1]
        for wrong, right in of_folds
    )


def calibration(chances: Doubles, is_of_class: Mask, weights: Doubles) -> tuple[Doubles, Doubles]:
    """The mean probability and the class's real share, in bins of equally many rows."""
    number = np.clip(len(chances) // _ROWS_A_BIN, 1, _MOST_BINS)
    bins = np.array_split(np.argsort(chances, kind="stable"), number)
    both = np.column_stack([chances, is_of_class])
    predicted, actual = np.array([np.average(both[rows], 0, weights[rows]) for rows in bins]).T
    return predicted, actual
