"""The learning curves of a `History` and of a `Sweep`, drawn with matplotlib."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mlpfit.base.errors import printable
from mlpfit.base.imports import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RANGE_FOR_A_LOG_SCALE = 10
"""On a linear scale, curves that fall by a greater factor are squeezed together at their end."""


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
