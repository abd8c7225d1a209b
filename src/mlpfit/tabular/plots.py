"""Plots of how a net does on a table's rows, and the curves that they show."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mlpfit.base.types import Doubles, Indices, Label, Mask
from mlpfit.tabular.scores import Ranking
from mlpfit.training.plots import literal, new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BARS = 30
_MOST_IN_A_MATRIX, _CONFUSED_PAIRS = 20, 15
_MOST_IN_A_LEGEND = 10
_MOST_BINS, _ROWS_A_BIN = 10, 20
_POINTS_OF_A_MEAN = 501


def parity(actual: Doubles, predicted: Doubles, name: str, ax: "Axes | None") -> "Axes":
    ax = ax or new_axes()
    crowding = min(1.0, max(0.1, 300 / len(actual)))
    ax.scatter(actual, predicted, s=12, alpha=crowding, linewidths=0, rasterized=True)
    ax.axline((actual[0], actual[0]), slope=1, color="gray", linestyle=":")
    ax.set(xlabel=literal(f"actual {name}"), ylabel=literal(f"predicted {name}"))
    return ax


def confusion(
    actual: Indices, predicted: Indices, classes: Sequence[Label], name: str, ax: "Axes | None"
) -> "Axes":
    """The matrix, or for more classes than it could name, the pairs that are confused most."""
    if len(classes) > _MOST_IN_A_MATRIX:
        return _confused_pairs(actual, predicted, classes, name, ax)
    ax = ax or new_axes()
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (actual, predicted), 1)
    ax.imshow(counts, cmap="Blues")
    labels = [literal(str(label)) for label in classes]
    slant: Any = {"rotation": 45, "ha": "right"} if sum(map(len, labels)) > 40 else {}
    ax.set_xticks(range(len(labels)), labels, **slant)
    ax.set_yticks(range(len(labels)), labels)
    for row, column in np.argwhere(counts):
        color = "white" if counts[row, column] > counts.max() / 2 else "black"
        ax.text(column, row, str(counts[row, column]), ha="center", va="center", color=color)
    ax.set(xlabel=literal(f"predicted {name}"), ylabel=literal(f"actual {name}"))
    return ax


def _confused_pairs(
    actual: Indices, predicted: Indices, classes: Sequence[Label], name: str, ax: "Axes | None"
) -> "Axes":
    is_wrong = actual != predicted
    pairs = Counter(zip(actual[is_wrong].tolist(), predicted[is_wrong].tolist(), strict=True))
    most = {f"{classes[a]} → {classes[p]}": n for (a, p), n in pairs.most_common(_CONFUSED_PAIRS)}
    ax = bars(most, f"rows, of {is_wrong.sum():,} wrong among {len(actual):,}", ax)
    ax.set_ylabel(literal(f"actual → predicted {name}"))
    ax.locator_params(axis="x", integer=True)
    return ax


def shares(
    curves: Mapping[str, tuple[Doubles, Doubles]],
    axes: tuple[str, str],
    ax: "Axes | None",
    *,
    marker: str | None = None,
    has_diagonal: bool = True,
) -> "Axes":
    """Named curves of one share against another, as in a ROC or a calibration plot."""
    ax = ax or new_axes()
    for name, (x, y) in curves.items():
        ax.plot(x, y, marker=marker, label=literal(name))
    if has_diagonal:
        ax.axline((0, 0), slope=1, color="gray", linestyle=":")
    else:
        ax.set_ylim(0, 1.05)
    ax.set(xlabel=axes[0], ylabel=axes[1])
    if len(curves) <= _MOST_IN_A_LEGEND:
        ax.legend()
    return ax


def bars(values: Mapping[str, float], label: str, ax: "Axes | None") -> "Axes":
    """The first values, from the top down."""
    ax = ax or new_axes()
    names = list(values)[:_MOST_BARS]
    ax.barh(range(len(names)), [values[name] for name in names])
    ax.set_yticks(range(len(names)), list(map(literal, names)))
    ax.set(xlabel=label, ylim=(max(1, len(names)) - 0.5, -0.5))
    return ax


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


def calibration(chances: Doubles, is_of_class: Mask, weights: Doubles) -> tuple[Doubles, Doubles]:
    """The mean probability and the class's real share, in bins of equally many rows."""
    number = np.clip(len(chances) // _ROWS_A_BIN, 1, _MOST_BINS)
    bins = np.array_split(np.argsort(chances, kind="stable"), number)
    both = np.column_stack([chances, is_of_class])
    predicted, actual = np.array([np.average(both[rows], 0, weights[rows]) for rows in bins]).T
    return predicted, actual
