"""Fitting a net to a problem. `fit_table`, the estimators and the command line all come here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlpfit.base.checks import count, function, whole
from mlpfit.base.types import Indices
from mlpfit.data import splits
from mlpfit.formats.superalgos import Setup
from mlpfit.net.net import Net, with_names
from mlpfit.recipe import defaults, starting
from mlpfit.recipe.choices import TrainingChoices
from mlpfit.recipe.problem import Problem
from mlpfit.recipe.starting import ScaledNet
from mlpfit.training.fit_options import Callback
from mlpfit.training.history import History, Status
from mlpfit.training.trainer import Trainer


@dataclass(frozen=True, eq=False)
class Fit:
    """A fitted net, and how it came about."""

    net: Net
    """It takes raw numbers, and has the problem's encoding."""
    history: History
    scaled_net: ScaledNet
    """The same net as it was trained, to go on from."""
    training: Indices
    held_out: Indices
    notes: Sequence[str] = ()


def fit(problem: Problem, origin: Net | Setup | None, choices: TrainingChoices) -> Fit:
    """Hold some rows out, standardize, train, and give the net in raw units.

    `origin` is the net to go on from, or a Superalgos tree, whose choices override the recipe's
    as the caller's override them.
    """
    if isinstance(origin, Setup):
        choices = choices.or_else(_choices_of(origin))
    split = splits.at_random(problem.strata(), choices.validation_split, choices.seed)
    training, held_out = np.asarray(split.training), np.asarray(split.validation)
    start, notes = starting.start(origin, problem, training, choices)

    def finish(trained: Net) -> Net:
        net = start.standardizer.raw(trained)
        if origin is None:
            net = problem.with_unseen_levels_as_average(net, training)
        return with_names(net, problem.encoding)

    batch_size = _batch_size(choices, len(training))
    steps_per_epoch = math.ceil(len(training) / batch_size)
    epochs = defaults.epochs_for(steps_per_epoch)
    if choices.epochs is not None:
        epochs = count(choices.epochs, "epochs")
    validation_data, patience = None, choices.patience
    if len(held_out):
        validation_data = start.data(problem, held_out)
        if patience is None:  # It never runs out, but it makes the run end on its best epoch.
            patience = epochs
    callback: Callback | None = None
    if choices.callback is not None:
        given = function(choices.callback, "callback")

        def callback(status: Status) -> object:
            return given(replace(status, net=finish(status.net)))

    trainer = defaults.trainer_for(start, choices, batch_size, epochs * steps_per_epoch)
    history = trainer.fit(
        *start.data(problem, training),
        epochs=epochs,
        batch_size=batch_size,
        shuffle=True if choices.shuffle is None else choices.shuffle,
        context=start.standardizer.targets,
        validation_data=validation_data,
        patience=patience,
        timeout=choices.timeout,
        callback=callback,
        log=False if choices.log is None else choices.log,
        progress=choices.progress,
    )
    trained = replace(start, net=trainer.net)
    return Fit(finish(trainer.net), history, trained, training, held_out, notes)


class Stream:
    """A fit that goes on over rows as they come, one pass at a time and at a steady rate."""

    def __init__(self, scaled_net: ScaledNet | None = None) -> None:
        self.scaled_net = scaled_net
        """The net so far. The first rows decide the scaling, if there is none yet."""
        self._trainer: Trainer[Net] | None = None
        self._trained_with: tuple[object, object] | None = None

    def fit(self, problem: Problem, choices: TrainingChoices, draw_seed: Callable[[], int]) -> Fit:
        """One pass over these rows. A seed is drawn only to make a net or a trainer."""
        rows = np.arange(len(problem.x))
        batch_size = _batch_size(choices, len(rows))
        start = self.scaled_net
        if start is None:
            start, _ = starting.start(None, problem, rows, replace(choices, seed=draw_seed()))
        start = replace(start, standardizer=start.standardizer.keeping_constants())
        if self._trainer is None or self._trained_with != (choices.optimizer, choices.lr):
            seeded = replace(choices, seed=draw_seed())
            self._trainer = defaults.trainer_for(start, seeded, batch_size, steps=None)
            self._trained_with = choices.optimizer, choices.lr
        history = self._trainer.fit(
            *start.data(problem, rows), epochs=1, batch_size=batch_size, progress=choices.progress
        )
        self.scaled_net = replace(start, net=self._trainer.net)
        net = with_names(start.standardizer.raw(self.scaled_net.net), problem.encoding)
        return Fit(net, history, self.scaled_net, training=rows, held_out=rows[:0])


def _batch_size(choices: TrainingChoices, rows: int) -> int:
    if choices.batch_size is None:
        return defaults.batch_size_for(rows)
    return whole(choices.batch_size, "batch_size")


def _choices_of(setup: Setup) -> TrainingChoices:
    return TrainingChoices(
        optimizer=setup.optimizer,
        lr=setup.lr,
        loss=setup.loss,
        metrics=setup.metrics,
        epochs=setup.epochs,
        batch_size=setup.batch_size,
        shuffle=setup.shuffle,
        log=setup.log,
    )
