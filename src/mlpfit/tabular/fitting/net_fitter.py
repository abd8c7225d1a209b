"""Training one of a fit's nets: a pilot that tries a setting, or a member of the final net."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mlpfit.base.errors import DivergedError
from mlpfit.net.net import Net
from mlpfit.tabular.fitting import optimizing, settings
from mlpfit.tabular.fitting.choices import TrainingChoices
from mlpfit.tabular.fitting.examples import Examples
from mlpfit.tabular.fitting.settings import Setting
from mlpfit.tabular.fitting.starting import Start
from mlpfit.training import programs
from mlpfit.training.chunk_size import flops_a_step
from mlpfit.training.feed import hosts
from mlpfit.training.feed.placement import Placement
from mlpfit.training.history import History, Status
from mlpfit.training.trainer import Trainer

_LINE_SEARCHES = 1000
_MOMENT = 1e-3
FINISHED = -math.inf
"""The loss to offer with a net whose training is over. Only a later such net replaces it."""


class BestSoFar:
    """The best net of a fit that is still going, for a caller whose fit is cut short.

    Any thread may offer one, with its loss on held-out rows. None is built until it is asked for.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._best: tuple[float, Callable[[], Net] | None] = math.inf, None
        self._followed: dict[Trainer[Net], Callable[[list[Net]], Net]] = {}

    def offer(self, loss: float, make: Callable[[], Net]) -> None:
        with self._lock:
            if loss < math.inf and loss <= self._best[0]:
                self._best = loss, make

    def follow(self, trainer: Trainer[Net], shipped: Callable[[list[Net]], Net]) -> None:
        """Count a trainer's latest net too, as it may be cut off before it has offered any."""
        self._followed[trainer] = shipped

    def forget(self, trainer: Trainer[Net]) -> None:
        del self._followed[trainer]

    def finish(self, net: Net) -> None:
        """Keep the fit's result, and let go of its trainers and their rows."""
        self._best, self._followed = (FINISHED, lambda: net), {}

    def net(self) -> Net | None:
        """That with the lowest held-out loss or, if none has been scored, with the most updates."""
        (lowest, make), most_updates = self._best, 0
        for trainer, shipped in self._followed.copy().items():
            history = trainer.history
            if history.stop_reason == "diverged":
                continue
            loss = (history.get("val_loss") or [math.inf])[-1]
            if loss < lowest:
                lowest, make = loss, partial(shipped, [trainer.net])
            elif lowest == math.inf and trainer.updates > most_updates:
                most_updates, make = trainer.updates, partial(shipped, [trainer.net])
        return make() if make else None


class Trained(NamedTuple):
    """One net in the units of training, and its run."""

    net: Net
    history: History


class PilotResult(NamedTuple):
    """A pilot's mean loss on rows that it has not seen, and its net if it got to the end."""

    loss: float
    net: Net | None


@dataclass(frozen=True, eq=False, kw_only=True)
class NetFitter:
    """Trains the pilots and members of one fit, and holds what they have in common."""

    start: Start
    choices: TrainingChoices
    training: Examples
    held_out: Examples | None
    placement: Placement
    started: float
    """When the fit began, on the clock of `time.monotonic`."""
    best_so_far: BestSoFar
    own_programs: programs.OwnPrograms = field(default_factory=dict)

    @cached_property
    def searches_line(self) -> bool:
        optimizer = self.choices.optimizer
        if optimizer is None:
            return False
        return optimizing.searches_line(optimizer, self.start.net(settings.UNSEARCHED, 0))

    @property
    def batch_size(self) -> int:
        rows = self.training.rows
        usual = rows if self.searches_line else settings.batch_size_for(rows)
        return self.choices.batch_size or usual

    def epochs(self, setting: Setting, rows: int) -> int:
        if self.choices.epochs is not None:
            return self.choices.epochs
        return _LINE_SEARCHES if self.searches_line else setting.epochs_for(rows, self.batch_size)

    def flops(self, setting: Setting) -> float:
        """The work of training one net on all the training rows."""
        weights = sum(map(math.prod, pairwise(self.start.sizes)))
        return self._steps(setting, self.training.rows) * flops_a_step(weights, self.batch_size)

    def has_used(self, share: float) -> bool:
        """Whether so much of the caller's `timeout` has gone."""
        timeout = self.choices.timeout
        is_late = timeout is not None and time.monotonic() >= self.started + share * timeout
        return hosts.on_any_host(self.placement, is_late)[0]

    def shipped(self, members: list[Net]) -> Net:
        """Their mean, which takes raw numbers and has the table's encoding."""
        return self.start.finished(members).raw(self.start.training.encoding)

    def offer(self, loss: float, members: list[Net]) -> None:
        """Put their mean forward as the net to keep, should the fit be cut short."""
        self.best_so_far.offer(loss, lambda: self.shipped(members))

    def pilot(
        self, setting: Setting, number: int, fold: tuple[Examples, Examples], share: float
    ) -> PilotResult:
        """Train on a fold's first part and check on its second, in that `share` of any timeout."""
        training, checking = fold
        trainer = self._trainer(setting, number, training.rows)
        try:
            self._fit(trainer, setting, training, timeout=self._seconds_left(share))
        except DivergedError:
            self.best_so_far.forget(trainer)
            return PilotResult(math.inf, None)
        loss = self._loss(trainer, checking)
        self.offer(self._loss(trainer, self.held_out) if self.held_out else loss, [trainer.net])
        self.best_so_far.forget(trainer)
        is_whole = trainer.history.stop_reason == "epochs"
        return PilotResult(
            loss if math.isfinite(loss) else math.inf, trainer.net if is_whole else None
        )

    def member(self, setting: Setting, number: int, *, keeps_best_epoch: bool) -> Trained:
        """Train on all training rows. The caller's callback, log and bar are about number 0."""
        choices, leads, patience = self.choices, number == 0, self.choices.patience
        if patience is None and self.held_out and keeps_best_epoch:
            patience = self.epochs(setting, self.training.rows)  # It never runs out.
        is_validated = leads or patience is not None
        # A run that validates pauses after each epoch anyway.
        is_watched = leads and (choices.callback or self.held_out)
        trainer = self._trainer(setting, number, self.training.rows)
        history = self._fit(
            trainer,
            setting,
            self.training,
            validation_data=self.held_out.fields if self.held_out and is_validated else None,
            patience=patience,
            timeout=self._seconds_left(1),
            callback=self._after_epoch if is_watched else None,
            log=choices.log if leads and choices.log else False,
            progress=choices.progress if leads else False,
        )
        return Trained(trainer.net, history)

    def _steps(self, setting: Setting, rows: int) -> int:
        return self.epochs(setting, rows) * math.ceil(rows / self.batch_size)

    def _trainer(self, setting: Setting, number: int, rows: int) -> Trainer[Net]:
        seed = self.choices.seed or 0
        if number:
            seed = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
        if self.searches_line:
            setting = setting._replace(dropout=0)
        with programs.sharing(self.own_programs):
            trainer = optimizing.trainer_for(
                self.start.net(setting, seed),
                setting,
                # Another thread would not see the caller's default device.
                replace(self.choices, seed=seed, devices=list(self.placement.devices)),
                batch_size=self.batch_size,
                steps=self._steps(setting, rows),
                has_gains=self.start.ramps is not None,
            )
        self.best_so_far.follow(trainer, self.shipped)
        return trainer

    def _fit(
        self, trainer: Trainer[Net], setting: Setting, examples: Examples, **options: Any
    ) -> History:
        return trainer.fit(
            examples.fields,
            epochs=self.epochs(setting, examples.rows),
            batch_size=self.batch_size,
            shuffle=True if self.choices.shuffle is None else self.choices.shuffle,
            context=self.start.standardizer.context,
            **{"progress": False, **options},
        )

    def _loss(self, trainer: Trainer[Net], examples: Examples) -> float:
        return trainer.evaluate(examples.fields, context=self.start.standardizer.context)["loss"]

    def _after_epoch(self, status: Status) -> object:
        self.offer(status.figures.get("val_loss", math.inf), [status.net])
        callback = self.choices.callback
        return callback and callback(replace(status, net=self.shipped([status.net])))

    def _seconds_left(self, share: float) -> float | None:
        timeout = self.choices.timeout
        if timeout is None:
            return None
        return max(_MOMENT, self.started + share * timeout - time.monotonic())
