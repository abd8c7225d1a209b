"""The host's record of one net's run: its figures so far, and whether it should stop."""

import math
from array import array

from mlpfit.base.types import Indices
from mlpfit.core.objectives import Custom, Supervised, Tallies
from mlpfit.data.batching import Plan
from mlpfit.data.datasets import Dataset
from mlpfit.data.shuffling import Shuffler
from mlpfit.engine.tally import Tally
from mlpfit.training.fit_options import FitOptions
from mlpfit.training.history import History


class Member:
    def __init__(
        self,
        objective: Supervised | Custom,
        training: Dataset,
        validation: Dataset | None,
        shuffler: Shuffler,
        options: FitOptions,
        devices: int,
        number: int | None = None,
    ) -> None:
        self.number = number
        """Its place in a sweep."""
        options.check_validation(validates=validation is not None)
        self.plan = Plan(
            training,
            options.batch_size,
            padded=isinstance(objective, Supervised),
            devices=devices,
            drop_last=options.drop_last,
            shuffler=shuffler if options.shuffle else None,
        )
        self.validation = validation
        self.steps = self.epochs = self.rows = 0
        self.latest_loss = math.nan
        self.stop_reason: str | None = None if options.epochs else "epochs"
        self.divergence = ""
        self.best_epoch: int | None = None
        self._options, self._shuffler, self._first_epoch = options, shuffler, shuffler.epoch
        self._tally = Tally(objective)
        keys = ["loss", *(metric.key for metric in getattr(objective, "metrics", ()))]
        keys += [f"val_{key}" for key in keys if validation is not None]
        self._figures = {key: array("d") for key in keys}

    def record(self, tallies: Tallies, member: int, rows: Indices) -> int:
        """Take in a chunk, and say how many of its steps stand: fewer if the target was reached."""
        each, earlier = self.plan.steps_per_epoch, self._tally.steps
        self._tally.add(tallies, member, rows)
        steps = self._tally.steps - earlier
        if epochs := self._tally.steps // each:
            figures = self._tally.take(epochs, each)
            target = self._options.target_loss
            if target is not None and (reached := figures["loss"] <= target).any():
                epochs, self.stop_reason = int(reached.argmax()) + 1, "target_loss"
                steps = epochs * each - earlier
            for key, values in figures.items():
                self._figures.setdefault(key, array("d")).extend(values[:epochs].tolist())
            self.epochs += epochs
        if steps:
            self.latest_loss = float(tallies["loss"][member, :steps].mean(dtype=float))
        self.steps += steps
        self.rows += int(rows[:steps].sum())
        self._shuffler.epoch = self._first_epoch - (-self.steps // each)
        return steps

    def record_validation(self, figures: dict[str, float]) -> bool:
        """Take in the last epoch's validation, and say whether it is the best so far."""
        if not math.isfinite(figures["loss"]):
            self.diverge(f"The validation loss was {figures['loss']} after epoch {self.epochs}")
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

    def diverge(self, what: str | None = None) -> None:
        batch = self.steps % self.plan.steps_per_epoch + 1
        self.stop_reason = "diverged"
        self.divergence = what or (
            f"Training reached NaN or infinity in epoch {self.epochs + 1}, at batch {batch}"
        )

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

    def history(self) -> History:
        return History(self._figures, self.stop_reason, self.best_epoch)
