"""Fitting a table's net, and scoring it only on rows that can test it."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from mlpfit.base.blocks import blocks_of
from mlpfit.base.errors import InputError, warn
from mlpfit.base.types import Indices
from mlpfit.formats.superalgos import Setup
from mlpfit.net.intervals import Errors, TargetErrors
from mlpfit.net.net import Net
from mlpfit.tabular.columns import dividing, wild
from mlpfit.tabular.columns.choices import ValidationChoices
from mlpfit.tabular.columns.dividing import Division
from mlpfit.tabular.columns.levels import FEWEST_ROWS
from mlpfit.tabular.columns.problem import Problem
from mlpfit.tabular.fitting import fitting, starting
from mlpfit.tabular.fitting.choices import TrainingChoices
from mlpfit.tabular.fitting.net_fitter import BestSoFar
from mlpfit.tabular.fitting.table_result import TableResult
from mlpfit.tabular.importance import Sample
from mlpfit.tabular.scores import Predictions
from mlpfit.training.feed import splits
from mlpfit.training.feed.splits import Split

_MAY_HAVE_SEEN = "The net that was given may have been trained on rows of this table"
_NOT_TESTED = (
    f"{_MAY_HAVE_SEEN}. So the scores are those of training rows, and there are no intervals. For "
    "both, give validation."
)
_REPEATS_TRAINING = (
    "Most rows of validation are also in the table. So the scores are those of training rows, and "
    "there are no intervals. For both, take those rows out of the table."
)


class _Plan(NamedTuple):
    """The rows of each fit."""

    first: Division
    """Of the fit whose history is kept."""
    second: Division | None
    """All rows, if the first fit holds out whole groups or the latest rows: too much to lose."""
    folds: list[Split]
    may_have_seen: bool
    """Whether the fits start from a net that may have been trained on the rows held out."""


class _Trial(NamedTuple):
    """How one net did on the rows that it was scored on."""

    predictions: Predictions
    sample: Sample
    rows: Indices


def fit_and_score(
    problem: Problem,
    origin: Net | Setup | None,
    validating: ValidationChoices,
    read_validation: Callable[[Problem], Problem] | None,
    choices: TrainingChoices,
    best_so_far: BestSoFar,
) -> TableResult:
    """`read_validation` gives the table to validate on, encoded like the problem it is given."""
    notes, seed = list(problem.notes), choices.seed or 0

    def tell(warnings: Iterable[str]) -> None:
        for message in warnings:
            if message not in notes:
                warn(message)
                notes.append(message)

    tell([*problem.warnings, *wild.target_warnings(problem)])
    first, second, folds, may_have_seen = _plan(problem, origin, validating, read_validation, seed)
    learnt = (second or first).training
    notes += [note for note in learnt.notes if note not in notes]
    tell([*learnt.warnings, *first.scored.warnings])

    more_fits = len(folds) + bool(second)
    if may_have_seen:
        tell([_NOT_TESTED])
    elif first.repeats_training:
        tell([_REPEATS_TRAINING])
    else:
        notes += dividing.notes(problem, first.scored, more_fits, validating)
    if choices.timeout is not None:
        choices = replace(choices, timeout=choices.timeout / (1 + more_fits))
    quietly = replace(choices, callback=None, log=False)
    watched = shipped = fitting.fit(first, origin, choices, best_so_far, is_rehearsal=bool(second))
    if second:
        shipped = fitting.fit(second, origin, _as_long_as(watched, quietly), best_so_far)

    def trial(net: Net, scored: Problem, guess_from: Problem) -> _Trial:
        sample = Sample.of(net, scored, one_of=len(folds) or 1)
        return _Trial(Predictions.of(net, scored, guess_from), sample, scored.given_rows())

    def of_fold(fold: Split) -> _Trial:
        own = dividing.divide(problem, fold, seed)
        fit = fitting.fit(own, origin, quietly, BestSoFar(), is_rehearsal=True)
        return trial(fit.net, own.scored, own.training)

    if may_have_seen:
        trials = [trial(shipped.net, problem, problem)]
    else:
        trials = list(map(of_fold, folds)) or [trial(watched.net, first.scored, first.training)]
    of_trials, samples, rows = zip(*trials, strict=True)
    predictions = Predictions.joined(of_trials)

    is_tested = bool(folds or len(first.held_out)) and not (may_have_seen or first.repeats_training)
    are_own_rows = is_tested and read_validation is None
    unseen = _hash_of(first.held_out) if are_own_rows and not more_fits else ""
    return TableResult(
        net=shipped.net._replace(
            errors=_errors(predictions, problem, unseen) if is_tested else None
        ),
        history=watched.history,
        scores=predictions.scores(problem.targets),
        task="classification" if problem.targets.classes else "regression",
        notes=[*notes, *shipped.notes],
        validation_rows=np.unique(np.concatenate(rows)) if are_own_rows else problem.rows[:0],
        _targets=problem.targets,
        _predicted=predictions.predicted,
        _actual=predictions.actual,
        _weights=predictions.weights,
        _folds=predictions.folds,
        _samples=samples,
        _is_held_out=is_tested,
        _is_from_best_epoch=watched.is_from_best_epoch,
    )


def _plan(
    problem: Problem,
    origin: Net | Setup | None,
    validating: ValidationChoices,
    read_validation: Callable[[Problem], Problem] | None,
    seed: int,
) -> _Plan:
    def all_rows() -> Division:
        return dividing.divide(problem, splits.none(len(problem)), seed, read_validation)

    if read_validation:
        return _Plan(all_rows(), None, [], may_have_seen=False)
    if validating.folds is not None:
        folds = dividing.in_folds(problem, validating.folds, seed)
        if isinstance(origin, Net) and starting.may_have_seen(origin, problem):
            raise InputError(f"{_MAY_HAVE_SEEN}, so folds cannot score it. Give validation.")
        return _Plan(all_rows(), None, folds, may_have_seen=False)
    first = dividing.divide(problem, dividing.holding_out(problem, validating.share, seed), seed)
    if not len(first.held_out):
        return _Plan(first, None, [], may_have_seen=False)
    may_have_seen = False
    if isinstance(origin, Net):
        errors = origin._errors
        were_held_out = errors is not None and errors.unseen == _hash_of(first.held_out)
        may_have_seen = not were_held_out and starting.may_have_seen(origin, problem)
    return _Plan(first, all_rows() if problem.groups or problem.times else None, [], may_have_seen)


def _as_long_as(rehearsal: fitting.Fit, choices: TrainingChoices) -> TrainingChoices:
    """For the fit to all rows, which has nothing to watch, and so stops where the rehearsal did."""
    history, epochs = rehearsal.history, choices.epochs
    if choices.patience is not None:
        epochs = history.best_epoch or history.epochs
    elif history.stop_reason == "callback":
        epochs = history.epochs
    return replace(choices, epochs=epochs, patience=None)


def _hash_of(held_out: Problem) -> str:
    found = hashlib.sha256()
    for block in chain(blocks_of(held_out.x), blocks_of(held_out.y)):
        found.update(block.astype("<f4").tobytes())
    return found.hexdigest()[:16]


def _errors(predictions: Predictions, problem: Problem, unseen: str) -> Errors | None:
    if len(predictions.actual) < FEWEST_ROWS:
        return None
    if problem.targets.classes:
        return Errors(unseen=unseen) if unseen else None
    all_targets = problem.y[np.arange(len(problem))]
    each = map(TargetErrors.of, predictions.predicted.T, predictions.actual.T, all_targets.T)
    return Errors(tuple(each), unseen)
