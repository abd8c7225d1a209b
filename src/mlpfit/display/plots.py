"""Plots, drawn with matplotlib."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from mlpfit.net.extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def learning_curves(
    curves: Mapping[str, Sequence[float]], best_epoch: int | None, ax: "Axes | None"
) -> "Axes":
    ax = ax or new_axes()
    for name, values in curves.items():
        marker = "o" if len(values) == 1 else None
        ax.plot(range(1, len(values) + 1), values, marker=marker, label=literal(name))
    if best_epoch is not None:
        ax.axvline(best_epoch, color="gray", linestyle=":", label="best epoch")
    values = [value for curve in curves.values() for value in curve]
    if values and 0 < 20 * min(values) < max(values):
        ax.set_yscale("log")
    ax.set_xlabel("epoch")
    ax.locator_params(axis="x", integer=True)
    ax.legend()
    return ax


def new_axes() -> "Axes":
    return require("matplotlib.pyplot", extra="plot").subplots(layout="constrained")[1]


def literal(text: str) -> str:
    """A label that matplotlib will not read as a formula."""
    return text.replace("$", r"\$")
