"""Plots, drawn with matplotlib."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mlpfit.base.errors import printable
from mlpfit.base.extras import require
from mlpfit.base.types import Doubles, Indices, Label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELLED = 30
_MOST_IN_A_LEGEND = 10
_RANGE_FOR_A_LOG_SCALE = 10
"""Curves that fall by more would be squeezed together just where they are compared."""


def learning_curves(
    curves: Mapping[str, Sequence[float]], best_epoch: int | None, ax: "Axes | None"
) -> "Axes":
    ax = ax or new_axes()
    for name, values in curves.items():
        marker = "o" if len(values) == 1 else None
        ax.plot(range(1, len(values) + 1), values, marker=marker, label=literal(name))
    if best_epoch is not None:
        ax.axvline(best_epoch, color="gray", linestyle=":", label="best epoch")
    _over_epochs(ax, curves.values())
    return ax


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
    ax = ax or new_axes()
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (actual, predicted), 1)
    ax.imshow(counts, cmap="Blues")
    if len(classes) <= _MOST_LABELLED:
        labels = [literal(str(label)) for label in classes]
        slant: Any = {"rotation": 45, "ha": "right"} if sum(map(len, labels)) > 40 else {}
        ax.set_xticks(range(len(labels)), labels, **slant)
        ax.set_yticks(range(len(labels)), labels)
        for row, column in np.argwhere(counts):
            color = "white" if counts[row, column] > counts.max() / 2 else "black"
            ax.text(column, row, str(counts[row, column]), ha="center", va="center", color=color)
    ax.set(xlabel=literal(f"predicted {name}"), ylabel=literal(f"actual {name}"))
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
    names = list(values)[:_MOST_LABELLED]
    ax.barh(range(len(names)), [values[name] for name in names])
    ax.set_yticks(range(len(names)), list(map(literal, names)))
    ax.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
    return ax


def sweep(
    settings: Sequence[tuple[str, Sequence[Sequence[float]]]], figure: str, ax: "Axes | None"
) -> "Axes":
    """Each setting is a label and the curves of its members, which share a colour."""
    ax = ax or new_axes()
    for i, (label, curves) in enumerate(settings):
        for n, curve in enumerate(curves):
            style: Any = {"color": f"C{i}", "alpha": 0.6, "marker": "o" if len(curve) == 1 else ""}
            ax.plot(range(1, len(curve) + 1), curve, label=None if n else literal(label), **style)
    _over_epochs(ax, [curve for _, curves in settings for curve in curves])
    ax.set_ylabel(literal(figure))
    return ax


def _over_epochs(ax: "Axes", curves: Iterable[Sequence[float]]) -> None:
    values = [value for curve in curves for value in curve]
    if values and 0 < _RANGE_FOR_A_LOG_SCALE * min(values) < max(values):
        ax.set_yscale("log")
    ax.set_xlabel("epoch")
    ax.locator_params(axis="x", integer=True)
    ax.legend()


def new_axes() -> "Axes":
    return require("matplotlib.pyplot", extra="plot").subplots(layout="constrained")[1]


def literal(text: str) -> str:
    """A label that matplotlib will not read as a formula."""
    return printable(text).replace("$", r"\$")
