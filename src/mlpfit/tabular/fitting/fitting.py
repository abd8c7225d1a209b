"""Fitting a net to a problem. `fit_table`, the estimators and the command line all come here."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mlpfit.base.errors import warn
from mlpfit.formats.superalgos import Setup
from mlpfit.net.net import Net
from mlpfit.tabular.columns import class_weights
from mlpfit.tabular.columns.dividing import Division
from mlpfit.tabular.columns.problem import Problem
from mlpfit.tabular.fitting import search, settings, starting
from mlpfit.tabular.fitting.choices import TrainingChoices
from mlpfit.tabular.fitting.examples import Examples
from mlpfit.tabular.fitting.net_fitter import FINISHED, BestSoFar, NetFitter, Trained
from mlpfit.tabular.fitting.settings import Setting
from mlpfit.tabular.fitting.standardizing import ScaledNet
from mlpfit.tabular.fitting.workers import Workers
from mlpfit.training.feed import hosts
from mlpfit.training.feed.placement import place
from mlpfit.training.history import History

_WHOLE = ("epochs", "patience")
"""The stop reasons of a member that was trained to its end."""
_WEIGHED = "With class_weight, probabilities lean towards the classes that it favours."


@dataclass(frozen=True, eq=False)
class Fit:
    """A fitted net, and how it came about."""

    net: Net
    """It takes raw numbers, and has the problem's encoding."""
    history: History
    """Of the first member, if the net is the mean of several."""
    scaled_net: ScaledNet
    """The same net as it was trained, to go on from."""
    notes: Sequence[str] = ()
    is_from_best_epoch: bool = False


def seeded(choices: TrainingChoices) -> TrainingChoices:
    """With a seed, which is the same on every host."""
    if choices.seed is not None:
        return choices
    drawn = np.random.default_rng().integers(2**31, dtype=np.int32)
    return replace(choices, seed=int(hosts.from_first(place(choices.devices), drawn)))


def fit(
    division: Division,
    origin: Net | Setup | None,
    choices: TrainingChoices,
    best_so_far: BestSoFar,
    *,
    is_rehearsal: bool = False,
) -> Fit:
    """Standardize, choose how to train, train, and give one net in raw units.

    `origin` is the net to go on from, or a Superalgos tree, whose choices override the recipe's
    as the caller's override them. A rehearsal is scored in place of a fit to all rows. So, like
    that fit, it keeps its last epoch, unless the caller gives `patience`.
    """
    if isinstance(origin, Setup):
        choices = choices.or_else(_choices_of(origin))
    fitter = _fitter(division, origin, choices, best_so_far)
    start = fitter.start
    searches = start.is_drawn and choices.epochs is None and choices.optimizer is None
    averages = start.is_drawn and choices.hidden is None and not fitter.searches_line
    workers = Workers(fitter.placement, settings.MOST_MEMBERS if searches or averages else 1)
    found = search.best_settings(fitter, workers) if searches else search.SearchResult()
    # A length that pilots have chosen is better than what a few held-out rows would say.
    keeps_best_epoch = not (found.settings or is_rehearsal) or choices.patience is not None
    members, history = _members(
        fitter, workers, found, averages=averages, keeps_best_epoch=keeps_best_epoch
    )
    scaled = start.finished(members)
    notes = [*start.notes, *_notes(found.settings, len(members), choices)]
    net = scaled.raw(start.training.encoding)
    best_so_far.finish(net)
    return Fit(net, history, scaled, notes, keeps_best_epoch)


def _members(
    fitter: NetFitter,
    workers: Workers,
    found: search.SearchResult,
    *,
    averages: bool,
    keeps_best_epoch: bool,
) -> tuple[list[Net], History]:
    """The nets whose mean is kept, and the history of the first."""
    chosen, count, pilots = found.settings or [settings.UNSEARCHED], 1, list[Net]()
    if averages:
        if not fitter.start.training.times:  # Pilots in time have not seen the latest rows.
            pilots += found.pilots
        count = settings.new_members(fitter.training.rows, fitter.flops(chosen[0]), len(pilots))

    finished: list[Net] = []

    def member(number: int) -> Trained:
        setting = chosen[number % len(chosen)]
        trained = fitter.member(setting, number, keeps_best_epoch=keeps_best_epoch)
        if trained.history.stop_reason in ("callback", "timeout"):
            workers.stop()
        elif trained.history.stop_reason in _WHOLE:
            finished.append(trained.net)
            fitter.offer(FINISHED, [*finished, *pilots][: settings.MOST_MEMBERS])
        return trained

    first, *others = workers.run([partial(member, number) for number in range(count)])
    if first.history.stop_reason == "callback":
        return [first.net], first.history
    whole = [net for net, history in others if history.stop_reason in _WHOLE]
    return [first.net, *whole, *pilots][: settings.MOST_MEMBERS], first.history


def _fitter(
    division: Division,
    origin: Net | Setup | None,
    choices: TrainingChoices,
    best_so_far: BestSoFar,
) -> NetFitter:
    started, by_class = time.monotonic(), None
    if choices.class_weight is not None:
        by_class = class_weights.of_each_class(choices.class_weight, division.training)
    start = starting.start(origin, division.training, division.held_out, choices)
    for message in start.training.warnings[len(division.training.warnings) :]:
        warn(message)
        start = replace(start, notes=[*start.notes, message])
    outputs = start.sizes[-1]

    def examples(problem: Problem) -> Examples:
        return Examples.of(
            problem, start.standardizer, outputs, ramps=start.ramps, class_weights=by_class
        )

    return NetFitter(
        start=start,
        choices=choices,
        training=examples(start.training),
        held_out=examples(start.held_out) if len(start.held_out) else None,
        placement=place(choices.devices),
        started=started,
        best_so_far=best_so_far,
    )


def _notes(chosen: Sequence[Setting], members: int, choices: TrainingChoices) -> list[str]:
    notes = []
    if chosen:
        level = settings.SETTINGS.index(chosen[0]) + 1
        notes.append(f"Validation chose regularisation {level} of {len(settings.SETTINGS)}.")
    if members > 1:
        notes.append(f"The net is the mean of {members} members. The history is that of the first.")
    if choices.class_weight is not None:
        notes.append(_WEIGHED)
    return notes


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
