"""The host's record of a run: each member's figures so far, and whether it should stop.

Everything is an array with a first axis of members, so Python's work does not grow with them.
"""

import math
from collections.abc import Mapping

import numpy as np

from mlpfit.base.types import Doubles, Indices, Mask
from mlpfit.core.objectives import Objective, Tallies
from mlpfit.training.feed.feeds import Chunk
from mlpfit.training.fit_options import FitOptions
from mlpfit.training.history import History
from mlpfit.training.tally import Tally


class _Curves:
    """Figures by key, member and epoch. Another thread may read them while they grow."""

    def __init__(self, keys: list[str], members: int) -> None:
        self._values = {key: np.empty((members, 0)) for key in keys}
        self.epochs: Indices = np.zeros(members, np.intp)
        """How many of each member's count. What comes after those is of no meaning."""

    def write(self, start: int, figures: Mapping[str, Doubles]) -> None:
        """Figures `(members, epochs)`, from the epoch `start` on."""
        for key, new in figures.items():
            values, stop = self._values.get(key, new[:, :0]), start + new.shape[1]
            if stop > values.shape[1]:
                values = np.concatenate([values, np.empty((len(new), stop))], axis=1)
                self._values = self._values | {key: values}
            values[:, start:stop] = new

    def of(self, member: int) -> dict[str, Doubles]:
        epochs = self.epochs[member]
        return {key: values[member, :epochs] for key, values in self._values.items()}


class Ledger:
    """The progress of members that share a timetable. All that still run are equally far."""

    def __init__(
        self,
        objective: Objective,
        options: FitOptions,
        *,
        members: int,
        steps_per_epoch: int,
        validates: bool,
    ) -> None:
        self.steps_per_epoch = steps_per_epoch
        self.steps: Indices = np.zeros(members, np.intp)
        self.rows: Indices = np.zeros(members, np.intp)
        self.running: Mask = np.ones(members, bool)
        """It is replaced and never changed, so an earlier one can be kept."""
        self.divergences: dict[int, str] = {}
        """Where each member that diverged did so, in words."""
        self.latest_loss = math.nan
        """The mean over the last chunk, of the first member."""

        self._options = options
        self._tally = Tally(objective)
        self._stop_reasons = np.full(members, None, object)
        self._best_epochs: Indices = np.zeros(members, np.intp)
        self._best_losses = np.full(members, np.inf)
        keys = ["loss", *(metric.key for metric in objective.metrics)]
        self._training = _Curves(keys, members)
        self._validation = _Curves([f"val_{key}" for key in keys if validates], members)
        self._epochs_summed = 0
        if not options.epochs:
            self.stop("epochs")

    @property
    def epochs(self) -> Indices:
        """The number of whole epochs of each member."""
        return self._training.epochs

    def record(self, tallies: Tallies, chunk: Chunk, sound: Indices) -> Indices:
        """Take in a chunk, of which each member's first `sound` steps stayed finite.

        The result is how many steps of each stand: fewer if it reached the target.
        """
        pending = self._tally.steps
        self._tally.add(tallies, chunk.rows, chunk.steps)
        kept = sound * self.running
        if epochs := self._tally.steps // self.steps_per_epoch:
            figures = self._tally.take(epochs, self.steps_per_epoch)
            self._training.write(self._epochs_summed, figures)
            self._epochs_summed += epochs
            if self._options.target_loss is not None:
                ends = np.arange(1, epochs + 1) * self.steps_per_epoch - pending
                reached = (figures["loss"] <= self._options.target_loss) & (ends <= kept[:, None])
                has_reached = np.count_nonzero(reached, axis=1) > 0
                kept = np.where(has_reached, ends[reached.argmax(1)], kept)
                self.stop("target_loss", has_reached)
        if kept[0]:
            self.latest_loss = float(tallies["loss"][0, : kept[0]].mean(dtype=float))
        self.steps = self.steps + kept
        self.rows = self.rows + chunk.first_steps(kept).rows.sum(1)
        self._training.epochs = self.steps // self.steps_per_epoch
        return kept

    def record_validation(self, figures: Mapping[str, Doubles], ended: Mask) -> Mask:
        """Take in the figures of those that have `ended` an epoch. Say which are at their best."""
        epoch, losses = self._epochs_summed, figures["loss"]
        is_finite = np.isfinite(losses)
        for i in np.flatnonzero(ended & ~is_finite).tolist():
            self.diverge(i, f"The validation loss was {losses[i]} after epoch {epoch}")
        ended = ended & is_finite
        self._validation.write(epoch - 1, {f"val_{k}": v[:, None] for k, v in figures.items()})
        self._validation.epochs = self._validation.epochs + ended
        improved = ended & (losses < self._best_losses)
        self._best_losses = np.where(improved, losses, self._best_losses)
        self._best_epochs = np.where(improved, epoch, self._best_epochs)
        if self._options.patience is not None:
            has_waited = epoch - self._best_epochs >= self._options.patience
            self.stop("patience", ended & ~improved & has_waited)
        return improved

    def stop(self, reason: str, chosen: Mask | bool = True) -> None:
        """The first reason that a member is given is the one that holds."""
        stopping = self.running & chosen
        self._stop_reasons[stopping] = reason
        self.running = self.running & ~stopping

    def diverge(self, member: int, where: str) -> None:
        self.stop("diverged", self.only(member))
        self._stop_reasons[member] = "diverged"
        self.divergences[member] = where

    def only(self, member: int) -> Mask:
        return np.arange(len(self.running)) == member

    def ending_on_best(self) -> Mask:
        """The members that go back to their best epoch, now that the run is over."""
        return np.array(list(map(self._ends_on_best, range(len(self.running)))))

    def epochs_shuffled(self, member: int) -> int:
        """The epochs that its net has begun, after which a later run goes on."""
        if self._ends_on_best(member):
            return int(self._best_epochs[member])
        return math.ceil(self.steps[member] / self.steps_per_epoch)

    def figures_at(self, member: int, epoch: int) -> dict[str, float]:
        curves = self._curves(member)
        return {key: float(v[epoch - 1]) for key, v in curves.items() if len(v) >= epoch}

    def final_figures(self, member: int) -> dict[str, float]:
        """Those of the epoch that its net is from. They are NaN if it has none, or diverged."""
        figures = dict.fromkeys(self._curves(member), math.nan)
        epochs = self._best_epochs if self._ends_on_best(member) else self.epochs
        if epochs[member] and member not in self.divergences:
            figures.update(self.figures_at(member, epochs[member]))
        return figures

    def history(self, member: int) -> History:
        best_epoch = int(self._best_epochs[member]) or None
        return History(self._curves(member), self._stop_reasons[member], best_epoch)

    def _curves(self, member: int) -> dict[str, Doubles]:
        return self._training.of(member) | self._validation.of(member)

    def _ends_on_best(self, member: int) -> bool:
        ended_well = self._stop_reasons[member] not in (None, "diverged", "interrupted")
        return self._options.patience is not None and self._best_epochs[member] > 0 and ended_well
