"""What a run reports: a `Status` as it goes, and a `History` at the end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mlpfit.base import text
from mlpfit.base.checks import choice
from mlpfit.base.errors import printable
from mlpfit.base.exporting import exported_from
from mlpfit.base.types import Doubles
from mlpfit.training import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@exported_from("mlpfit")
class History(Mapping[str, list[float]]):
    """The figures of a run: a mapping from each name to a list with one number for each epoch.

    The names are `"loss"` and those of the metrics. With validation, each also has a twin such as
    `"val_loss"`. A training figure is the mean over rows, each measured before its batch's update.
    A `val_` figure is measured after the epoch. An epoch that was cut short is left out.
    """

    def __init__(
        self,
        figures: Mapping[str, Sequence[float] | Doubles],
        stop_reason: str | None,
        best_epoch: int | None = None,
    ) -> None:
        epochs = min(map(len, figures.values()))
        self._figures = {key: np.array(values[:epochs], float) for key, values in figures.items()}
        self._stop_reason, self._best_epoch = stop_reason, best_epoch

    @property
    def epochs(self) -> int:
        """The number of whole epochs that ran."""
        return len(self._figures["loss"])

    @property
    def stop_reason(self) -> str | None:
        """Why the run ended: `"epochs"`, `"target_loss"`, `"patience"`, `"timeout"`, `"callback"`.

        A run that raised has `"diverged"` or `"interrupted"`, and one still going has None.
        """
        return self._stop_reason

    @property
    def best_epoch(self) -> int | None:
        """The epoch with the lowest `val_loss`, counted from 1. None without validation."""
        return self._best_epoch

    def plot(self, figure: str = "loss", *, ax: "Axes | None" = None) -> "Axes":
        """Draw a learning curve, and its `val_` twin if there is one. It needs the extra `plot`.

        Args:
            figure: `"loss"`, or a metric's name.
            ax: The matplotlib axes to draw on. By default a new figure is made.
        """
        key = choice(figure, "figure", self)
        curves = {name: self[name] for name in (key, f"val_{key}") if name in self}
        return plots.learning_curves(curves, self._best_epoch, ax)

    def __getitem__(self, key: str) -> list[float]:
        return self._figures[key].tolist()

    def __iter__(self) -> Iterator[str]:
        return iter(self._figures)

    def __len__(self) -> int:
        return len(self._figures)

    def __repr__(self) -> str:
        last = {key: values[-1] for key, values in self._figures.items() if len(values)}
        parts = [f"{self.epochs} epochs", f"stopped by {self._stop_reason}", describe(last)]
        return f"<History: {', '.join(filter(None, parts))}>"

    def _repr_html_(self) -> str:
        shown = set(np.linspace(1, self.epochs, min(self.epochs, 6), dtype=int).tolist())
        ending = f"{self.epochs} epochs, stopped by {self._stop_reason}."
        if self._best_epoch:
            shown.add(self._best_epoch)
            ending += f" The best was {self._best_epoch}."
        rows = [(n, *(values[n - 1] for values in self._figures.values())) for n in sorted(shown)]
        return text.as_html([("epoch", *self._figures), *rows], [ending])


@exported_from("mlpfit")
@dataclass(frozen=True)
class Status:
    """What a callback is given after an epoch. It does not change as training goes on."""

    epoch: int
    """The number of epochs that this run has finished."""
    figures: Mapping[str, float]
    """This epoch's entries of the history."""
    net: Any
    """The net after this epoch, or the tree of them."""
    member: int | None = None
    """In `fit_many`, the number of the member that this is about."""

    @property
    def loss(self) -> float:
        """This epoch's training loss."""
        return self.figures["loss"]


def describe(figures: Mapping[str, float]) -> str:
    return "  ".join(f"{printable(key)} {value:.4g}" for key, value in figures.items())
