"""The host's record of one net's run: its figures so far, and whether it should stop."""

import math
from array import array

from mlpfit.base.errors import InputError
from mlpfit.base.types import Indices
from mlpfit.core.objectives import Objective, Tallies
from mlpfit.data.batching import Batching
from mlpfit.data.shuffling import Shuffler
from mlpfit.data.validation import Division
from mlpfit.engine.tally import Tally
from mlpfit.training.fit_options import FitOptions
from mlpfit.training.history import History


class Member:
    """One net's progress through a run. A `fit` has one member, and a sweep many."""

    def __init__(
        self,
        objective: Objective,
        data: Division,
        shuffler: Shuffler,
        options: FitOptions,
        *,
        devices: int = 1,
        number: int | None = None,
    ) -> None:
        if options.patience is not None and data.validation is None:
            raise InputError("patience watches val_loss: give validation_data or validation_split.")
        self.number = number
        """Its place in a sweep."""
        self.batching = Batching(
            data.training,
            options.batch_size,
            padded=objective.allows_padding,
            devices=devices,
            drop_last=options.drop_last,
            shuffler=shuffler if options.shuffle else None,
        )
        self.validation = data.validation
        self.steps = self.epochs = self.rows = 0
        self.latest_loss = math.nan
        self.stop_reason: str | None = None if options.epochs else "epochs"
        self.divergence = ""
        """Where it diverged, in words."""
        self.best_epoch: int | None = None

        self._options = options
        self._shuffler = shuffler
        self._first_epoch = shuffler.epoch
        self._tally = Tally(objective)
        keys = ["loss", *(metric.key for metric in objective.metrics)]
        if data.validation is not None:
            keys += [f"val_{key}" for key in keys]
        self._figures = {key: array("d") for key in keys}

    def record(self, tallies: Tallies, member: int, rows: Indices) -> int:
        """Take in a chunk, and say how many of its steps stand: fewer if the target was reached."""
        steps_per_epoch, pending = self.batching.steps_per_epoch, self._tally.steps
        self._tally.add(tallies, member, rows)
        steps = self._tally.steps - pending
        epochs = self._tally.steps // steps_per_epoch
        if epochs:
            figures = self._tally.take(epochs, steps_per_epoch)
            target = self._options.target_loss
            if target is not None and (figures["loss"] <= target).any():
                self.stop_reason = "target_loss"
                epochs = int((figures["loss"] <= target).argmax()) + 1
                steps = epochs * steps_per_epoch - pending
            for key, values in figures.items():
                self._figures.setdefault(key, array("d")).extend(values[:epochs].tolist())
            self.epochs += epochs
        if steps:
            self.latest_loss = float(tallies["loss"][member, :steps].mean(dtype=float))
        self.steps += steps
        self.rows += int(rows[:steps].sum())
        epochs_begun = math.ceil(self.steps / steps_per_epoch)
        self._shuffler.epoch = self._first_epoch + epochs_begun
        return steps

    def record_validation(self, figures: dict[str, float]) -> bool:
        """Take in the last epoch's validation, and say whether it is the best so far."""
        if not math.isfinite(figures["loss"]):
            self._diverge(f"The validation loss was {figures['loss']} after epoch {self.epochs}")
            return False
        for key, value in figures.items():
            self._figures.setdefault(f"val_{key}", array("d")).append(value)
        best, patience = self.best_epoch, self._options.patience
        if best is None or figures["loss"] < self._figures["val_loss"][best - 1]:
            self.best_epoch = self.epochs
            return True
        if patience is not None and self.epochs - best >= patience:
            self.stop("patience")
        return False

    def stop(self, reason: str) -> None:
        """The first reason given is the one that holds."""
        self.stop_reason = self.stop_reason or reason

    def diverge_on_next_step(self, parts: str) -> None:
        """`parts` is the words that name those to blame."""
        batch = self.steps % self.batching.steps_per_epoch + 1
        where = f"epoch {self.epochs + 1}, at batch {batch}{parts}"
        self._diverge(f"Training reached NaN or infinity in {where}")

    @property
    def ends_on_best(self) -> bool:
        ended_well = self.stop_reason not in ("diverged", "interrupted")
        return self._options.patience is not None and self.best_epoch is not None and ended_well

    def go_back_to_best(self) -> bool:
        """Say whether the run should end on its best epoch, and if so rewind its shuffling."""
        if self.ends_on_best:
            self._shuffler.epoch = self._first_epoch + (self.best_epoch or 0)
        return self.ends_on_best

    def figures_at(self, epoch: int) -> dict[str, float]:
        return {key: v[epoch - 1] for key, v in self._figures.items() if len(v) >= epoch}

    def final_figures(self) -> dict[str, float]:
        """Those of the epoch that its net is from. They are NaN if it has none, or diverged."""
        figures = dict.fromkeys(self._figures, math.nan)
        epoch = self.best_epoch if self.ends_on_best else self.epochs
        if epoch and not self.divergence:
            figures.update(self.figures_at(epoch))
        return figures

    def history(self) -> History:
        return History(self._figures, self.stop_reason, self.best_epoch)

    def _diverge(self, where: str) -> None:
        self.stop_reason = "diverged"
        self.divergence = where
