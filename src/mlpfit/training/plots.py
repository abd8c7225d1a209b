"""The learning curves of a `History` and of a `Sweep`, drawn with matplotlib."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mlpfit.base.errors import printable
from mlpfit.base.imports import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RANGE_FOR_A_LOG_SCALE = 10
"""On a linear scale, curves that fall by a greater factor are squeezed together at their end."""
_MOST_COLOURED, _BEST_COLOURED = 5, 3
"""Of more settings than the first, only so many of the best are told apart."""


def learning_curves(
    curves: Mapping[str, Sequence[float]], kept_epoch: int | None, ax: "Axes | None"
) -> "Axes":
    ax = ax or new_axes()
    for name, values in curves.items():
        marker = "o" if len(values) == 1 else None
        ax.plot(range(1, len(values) + 1), values, marker=marker, label=literal(name))
    if kept_epoch is not None:
        ax.axvline(kept_epoch, color="gray", linestyle=":", label="kept epoch")
    _over_epochs(ax, curves.values())
    return ax


def sweep(
    settings: Sequence[tuple[str, Sequence[Sequence[float]]]], figure: str, ax: "Axes | None"
) -> "Axes":
    """Each setting is a label and the curves of its members. The best come first."""
    ax = ax or new_axes()
    settings = [(label, curves) for label, curves in settings if curves]
    coloured = len(settings) if len(settings) <= _MOST_COLOURED else _BEST_COLOURED
    for i, (label, curves) in enumerate(settings):
        style: Any = {"color": f"C{i}", "alpha": 0.8, "linewidth": 1.2, "zorder": 3 - i / coloured}
        if i >= coloured:
            style = {"color": "0.75", "linewidth": 0.8, "zorder": 1}
            label = f"{len(settings) - coloured} other settings" if i == coloured else ""
        for n, curve in enumerate(curves):
            marker, name = "o" if len(curve) == 1 else "", None if n else literal(label) or None
            ax.plot(range(1, len(curve) + 1), curve, marker=marker, label=name, **style)
    _over_epochs(ax, [curve for _, curves in settings for curve in curves])
    ax.set_ylabel(literal(figure))
    # Labels are long, and the curves fill the axes, so the legend stands above them.
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), fontsize="small", frameon=False)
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
