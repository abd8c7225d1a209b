"""The record of a run: the `Ledger` that the host keeps, and the `Status` and `History` made of it.

A ledger's arrays have a first axis of members, so Python's work does not grow with their number.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mlpfit.base import text
from mlpfit.base.checks import choice, count, optional
from mlpfit.base.errors import printable
from mlpfit.base.imports import exported_from
from mlpfit.base.types import AnyArray, Doubles, Indices, Json, Mask
from mlpfit.training import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from mlpfit.core.objectives import Objective, Tallies
    from mlpfit.training.feed.feeds import Chunk

_Curves = dict[str, Doubles]
"""Figures by key, each `(members, epochs)`, with room for more epochs."""
_STEPS_AT_ONCE = 2**17
"""So many tallies are summed at a time, over all members. More would not stay in the cache."""


@exported_from("mlpfit")
class History(Mapping[str, list[float]]):
    """The figures of a run: a mapping from each name to a list with one number for each epoch.

    The names are `"loss"` and those of the metrics. With validation, each also has a twin such as
    `"val_loss"`. A training figure is the mean over rows, each measured before its batch's update.
    A `val_` figure is measured after the epoch. An epoch that was cut short is left out.

    A net whose several targets are scaled also has `"val_scaled_loss"`, in which each counts alike.
    That then stands in for `"val_loss"` wherever epochs or settings are compared.
    """

    def __init__(
        self,
        figures: Mapping[str, Sequence[float] | Doubles],
        stop_reason: str | None,
        best_epoch: int | None = None,
        kept_epoch: int | None = None,
    ) -> None:
        epochs = min(map(len, figures.values()))
        self._figures = {key: np.array(values[:epochs], float) for key, values in figures.items()}
        self._stop_reason, self._best_epoch = stop_reason, best_epoch
        self._kept_epoch = kept_epoch

    @property
    def epochs(self) -> int:
        """The number of whole epochs that ran."""
        return len(self._figures["loss"])

    @property
    def stop_reason(self) -> str | None:
        """Why the run ended: `"epochs"`, `"target_loss"`, `"patience"`, `"timeout"`, `"callback"`.

        A run that raised has `"diverged"` or `"interrupted"`, and one still going has None. A
        member that a sweep has dropped has `"halving"`.
        """
        return self._stop_reason

    @property
    def best_epoch(self) -> int | None:
        """The epoch with the lowest `val_loss`, counted from 1. None without validation."""
        return self._best_epoch

    @property
    def kept_epoch(self) -> int | None:
        """The epoch that the net is from: the best with `patience`, and otherwise the last.

        It is None if no epoch ended, or if an earlier release stored the history without it.
        """
        # This reason settles it for an earlier release's history too.
        return self._best_epoch if self._stop_reason == "patience" else self._kept_epoch

    def plot(self, figure: str = "loss", *, ax: "Axes | None" = None) -> "Axes":
        """Draw a learning curve, and its `val_` twin if there is one. It needs the extra `plot`.

        With validation, a dotted line marks the `kept_epoch`.

        Args:
            figure: `"loss"`, or a metric's name.
            ax: The matplotlib axes to draw on. By default a new figure is made.
        """
        key = choice(figure, "figure", self)
        curves = {name: self[name] for name in (key, f"val_{key}") if name in self}
        return plots.learning_curves(curves, self._best_epoch and self.kept_epoch, ax)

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
            ending += f" The net is from epoch {self.kept_epoch}." if self.kept_epoch else ""
        rows = [(n, *(values[n - 1] for values in self._figures.values())) for n in sorted(shown)]
        return text.as_html([("epoch", *self._figures), *rows], [ending])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_kept_epoch": None} | state)


def deciding_figure(keys: Container[str]) -> str:
    """Of the figures with these keys, the one by which epochs and settings are compared."""
    return "val_scaled_loss" if "val_scaled_loss" in keys else "val_loss"


def stopped_by(reason: str, history: History) -> History:
    return History(history, reason, history.best_epoch, history.kept_epoch)


def kept_figures(history: History) -> dict[str, float]:
    """Those of the epoch that the net is from. They are NaN if it has none, or has diverged."""
    epoch = history.kept_epoch if history.stop_reason != "diverged" else None
    return {key: history[key][epoch - 1] if epoch else math.nan for key in history}


def to_stored(history: History) -> tuple[dict[str, Json], list[Doubles]]:
    """What a checkpoint holds of it: a description, and a curve for each key."""
    epochs = {"best_epoch": history.best_epoch, "kept_epoch": history.kept_epoch}
    description = {"keys": list(history), "stop_reason": history.stop_reason, **epochs}
    return description, [np.array(history[key], float) for key in history]


def from_stored(stored: Mapping[str, Json], curves: Sequence[Doubles]) -> History:
    epochs = (optional(count)(stored.get(key), key) for key in ("best_epoch", "kept_epoch"))
    return History(dict(zip(stored["keys"], curves, strict=True)), stored["stop_reason"], *epochs)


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


class Ledger:
    """The progress of members that share a schedule. All that still run are equally far.

    Its arrays are replaced and never changed, and its curves only grow. So a shallow copy stays
    true to the moment at which it was made.
    """

    def __init__(
        self,
        objective: "Objective",
        *,
        epochs: int,
        patience: int | None,
        target_loss: float | None,
        members: int,
        steps_per_epoch: int,
        validates: bool,
    ) -> None:
        self.steps_per_epoch = steps_per_epoch
        self.steps: Indices = np.zeros(members, np.intp)
        self.epochs: Indices = np.zeros(members, np.intp)
        """The number of whole epochs of each member."""
        self.rows: Indices = np.zeros(members, np.intp)
        self.running: Mask = np.ones(members, bool)
        """Which members still train."""
        self.divergences: dict[int, str] = {}
        """Where each member that diverged did so, in words."""
        self._latest_loss = math.nan
        """The mean over the last chunk, of the first member."""

        self._most_epochs, self._patience, self._target_loss = epochs, patience, target_loss
        self._tally = PendingTallies(objective)
        self._stop_reasons = np.full(members, None, object)
        self.best_epochs: Indices = np.zeros(members, np.intp)
        self._best_losses = np.full(members, np.inf)
        keys = ["loss", *(metric.key for metric in objective.metrics)]
        self._training: _Curves = {key: np.empty((members, 0)) for key in keys}
        self._validation: _Curves = {
            f"val_{key}": np.empty((members, 0)) for key in keys if validates
        }
        self._epochs_validated: Indices = np.zeros(members, np.intp)
        self._epochs_summed = 0
        if not epochs:
            self.stop("epochs")

    def resume(self, histories: Sequence[History | None]) -> None:
        """Go on after these histories, which are equally long. One that has stopped has none."""
        first = next(own for own in histories if own is not None)
        each = [first if own is None else own for own in histories]
        curves = {key: np.array([own[key] for own in each]) for key in first}
        self._training = {k: v for k, v in curves.items() if not k.startswith("val_")}
        self._validation = {k: v for k, v in curves.items() if k.startswith("val_")}
        self._epochs_summed, self.epochs = first.epochs, first.epochs * self.running
        self.steps = self.epochs * self.steps_per_epoch
        if self._validation:
            losses = curves[deciding_figure(curves)]
            self._epochs_validated, self._best_losses = self.epochs, losses.min(1)
            self.best_epochs = (losses.argmin(1) + 1) * self.running

    def record(
        self, tallies: "Tallies", chunk: "Chunk", sound: Indices, scores: _Curves | None
    ) -> Indices:
        """Take in a chunk, of which each member's first `sound` steps stayed finite.

        With validation, `scores` are the figures of the epochs that ended in it. The result is how
        many steps of each member stand: fewer, if an epoch has given it a reason to stop.
        """
        pending, before = self._tally.steps, self._epochs_summed
        self._tally.add(tallies, chunk.rows, chunk.steps)
        kept = sound * self.running
        if epochs := self._tally.steps // self.steps_per_epoch:
            figures = self._tally.take(epochs, self.steps_per_epoch)
            self._training = _written(self._training, before, figures)
            self._epochs_summed += epochs
            ends = np.arange(1, epochs + 1) * self.steps_per_epoch - pending
            if self._target_loss is not None:
                reached = (figures["loss"] <= self._target_loss) & (ends <= kept[:, None])
                kept = np.where(reached.any(1), ends[reached.argmax(1)], kept)
            if scores:
                kept = self._record_validation(scores, before, ends, kept)
            if self._target_loss is not None:
                is_last = reached & (ends == kept[:, None])
                # It counts for more than a patience that has run out in the same epoch.
                self._give("target_loss", is_last.any(1) & (self._stop_reasons != "diverged"))
        if kept[0]:
            self._latest_loss = float(tallies["loss"][0, : kept[0]].mean(dtype=float))
        self.steps = self.steps + kept
        self.rows = self.rows + chunk.rows_within(kept).sum(1)
        self.epochs = self.steps // self.steps_per_epoch
        return kept

    def _record_validation(
        self, scores: _Curves, before: int, ends: Indices, kept: Indices
    ) -> Indices:
        """For epochs that follow so many `before`, and whose `ends` are at these steps."""
        new = {f"val_{key}": values for key, values in scores.items()}
        self._validation = _written(self._validation, before, new)
        losses, numbers = new[deciding_figure(new)], before + 1 + np.arange(len(ends))
        has_run, is_finite = ends <= kept[:, None], np.isfinite(losses)
        counted = np.where(has_run & is_finite, losses, np.inf)
        # Each has a first column for how things stood before these epochs.
        lowest = np.minimum.accumulate(np.hstack([self._best_losses[:, None], counted]), axis=1)
        improved = counted < lowest[:, :-1]
        best = np.maximum.accumulate(np.hstack([self.best_epochs[:, None], improved * numbers]), 1)
        stops = ~is_finite
        if self._patience is not None:
            stops |= ~improved & (numbers - best[:, 1:] >= self._patience)
        stops &= has_run
        has_stopped, last = np.count_nonzero(stops, axis=1) > 0, stops.argmax(1)
        members, standing = np.arange(len(kept)), np.where(has_stopped, last + 1, has_run.sum(1))
        has_diverged = has_stopped & ~is_finite[members, last]
        self._best_losses, self.best_epochs = lowest[members, standing], best[members, standing]
        self._epochs_validated = self._epochs_validated + standing - has_diverged
        for i in np.flatnonzero(has_diverged).tolist():
            loss, epoch = losses[i, last[i]], numbers[last[i]]
            self.diverge(i, f"The validation loss was {loss} after epoch {epoch}")
        self.stop("patience", has_stopped)
        return np.where(has_stopped, ends[last], kept)

    def stop(self, reason: str, chosen: Mask | bool = True) -> None:
        """The first reason that a member is given is the one that holds."""
        self._give(reason, self.running & chosen)

    def diverge(self, member: int, where: str) -> None:
        self.divergences = self.divergences | {member: where}
        self._give("diverged", self.only(member))

    def _give(self, reason: str, chosen: Mask) -> None:
        if chosen.any():
            self._stop_reasons = np.where(chosen, np.array(reason, object), self._stop_reasons)
            self.running = self.running & ~chosen

    def only(self, member: int) -> Mask:
        return np.arange(len(self.running)) == member

    @property
    def going_back(self) -> Mask:
        """`ends_on_best` for every member."""
        return np.array(list(map(self.ends_on_best, range(len(self.running)))))

    def ends_on_best(self, member: int) -> bool:
        """Whether it has stopped in a way that takes it back to its best epoch."""
        ended_well = self._stop_reasons[member] not in (None, "diverged", "interrupted")
        return self._patience is not None and self.best_epochs[member] > 0 and ended_well

    def epochs_shuffled(self, member: int) -> int:
        """The epochs that its net has begun, after which a later run goes on."""
        if self.ends_on_best(member):
            return int(self.best_epochs[member])
        return math.ceil(self.steps[member] / self.steps_per_epoch)

    def figures_at(self, member: int, epoch: int) -> dict[str, float]:
        curves = self._curves(member)
        return {key: float(v[epoch - 1]) for key, v in curves.items() if len(v) >= epoch}

    def history(self, member: int) -> History:
        curves, best = self._curves(member), int(self.best_epochs[member])
        epochs = min(map(len, curves.values()))
        kept = min(best, epochs) if self.ends_on_best(member) else epochs
        return History(curves, self._stop_reasons[member], best or None, kept or None)

    def progress(self) -> tuple[float, str, int]:
        """For a lone member's bar: the share that is done, its state in words, and its rows."""
        steps, whole_epochs, epochs = int(self.steps[0]), int(self.epochs[0]), self._most_epochs
        each = self.steps_per_epoch
        epoch, batch = divmod(max(0, steps - 1), each)
        latest = self.figures_at(0, whole_epochs) if whole_epochs else {}
        has_just_ended_epoch = whole_epochs > 0 and steps == whole_epochs * each
        losses = {"loss": latest["loss"] if has_just_ended_epoch else self._latest_loss}
        if "val_loss" in latest:
            losses["val_loss"] = latest["val_loss"]
        where = f"epoch {epoch + 1}/{epochs}  batch {batch + 1}/{each}  {describe(losses)}"
        return steps / (each * epochs), where, int(self.rows[0])

    def _curves(self, member: int) -> dict[str, Doubles]:
        trained, validated = self.epochs[member], self._epochs_validated[member]
        curves = {key: values[member, :trained] for key, values in self._training.items()}
        return curves | {
            key: values[member, :validated] for key, values in self._validation.items()
        }


def _written(curves: _Curves, start: int, figures: Mapping[str, Doubles]) -> _Curves:
    """The curves with these figures from the epoch `start` on. Another thread may be reading."""
    for key, new in figures.items():
        values, stop = curves.get(key, new[:, :0]), start + new.shape[1]
        if stop > values.shape[1]:
            values = np.concatenate([values, np.empty((len(new), stop))], axis=1)
            curves = curves | {key: values}
        values[:, start:stop] = new
    return curves


class PendingTallies:
    """The tallies of the steps that have not yet been summed into an epoch, for all members."""

    def __init__(self, objective: "Objective") -> None:
        self._objective = objective
        self._tallies: list[Tallies] = []
        self._rows: list[Indices] = []
        self.steps = 0

    def add(self, tallies: "Tallies", rows: Indices, steps: int) -> None:
        """Take the first `steps` of a chunk's tallies and rows, each `(members, capacity, ...)`."""
        self._tallies.append({key: values[:, :steps] for key, values in tallies.items()})
        self._rows.append(rows[:, :steps])
        self.steps += steps

    def take(self, epochs: int, steps_each: int) -> dict[str, Doubles]:
        """The figures `(members, epochs)` of all whole epochs, summed in float64, and only here."""
        members, at_once = len(self._rows[0]), max(1, _STEPS_AT_ONCE // self.steps)
        blocks = [
            self._figures(slice(start, start + at_once), epochs, steps_each)
            for start in range(0, members, at_once)
        ]
        # An epoch has ended in the last chunk, so only that can have steps left over.
        self.steps -= epochs * steps_each
        left = slice(self._rows[-1].shape[1] - self.steps, None)
        self._tallies = [{key: values[:, left] for key, values in self._tallies[-1].items()}]
        self._rows = [self._rows[-1][:, left]]
        return {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}

    def _figures(self, members: slice, epochs: int, steps_each: int) -> dict[str, Doubles]:
        def by_epoch(parts: list[AnyArray], dtype: type | None = None) -> AnyArray:
            values = np.concatenate([part[members] for part in parts], axis=1, dtype=dtype)
            shape = len(values) * epochs, steps_each, *values.shape[2:]
            return values[:, : epochs * steps_each].reshape(shape)

        tallies = {
            key: by_epoch([part[key] for part in self._tallies], float) for key in self._tallies[0]
        }
        # A metric is free to be NaN or infinite, and a member that has stopped has no rows.
        with np.errstate(all="ignore"):
            figures = self._objective.figures(tallies, by_epoch(self._rows))
        return {key: values.reshape(-1, epochs) for key, values in figures.items()}
