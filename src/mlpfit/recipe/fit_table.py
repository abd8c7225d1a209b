"""From a table to a fitted net in one call."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from mlpfit.base.errors import InputError, warn
from mlpfit.base.exporting import exported_from
from mlpfit.base.files import about
from mlpfit.base.types import FilePath, Indices, Names, TableLike
from mlpfit.core.losses import Loss, is_for_numbers, parse_loss
from mlpfit.core.model import NetLike, as_net
from mlpfit.core.optimizers import Optimizer, Schedule
from mlpfit.data import splits
from mlpfit.data.placement import Devices
from mlpfit.data.splits import Folds
from mlpfit.encoding.blocks import blocks_of
from mlpfit.encoding.errors import Errors, TargetErrors
from mlpfit.formats.load import load_start
from mlpfit.formats.superalgos import Setup
from mlpfit.net.dense import Dense
from mlpfit.net.net import Net, encoding_of, errors_of, with_errors
from mlpfit.problem import dividing, wild
from mlpfit.problem.choices import ColumnChoices, ValidationChoices
from mlpfit.problem.class_weights import ClassWeight
from mlpfit.problem.dividing import Division
from mlpfit.problem.levels import FEWEST_ROWS
from mlpfit.problem.positive import Positive, with_positive
from mlpfit.problem.problem import Problem
from mlpfit.problem.reading import read_like, read_problem
from mlpfit.readers.sources import as_table
from mlpfit.recipe import fitting, starting
from mlpfit.recipe.choices import TrainingChoices
from mlpfit.recipe.net_fitter import BestSoFar
from mlpfit.recipe.table_result import TableResult
from mlpfit.scoring.importance import Sample
from mlpfit.scoring.scores import Predictions
from mlpfit.tables.options import ReadOptions
from mlpfit.training import interrupts
from mlpfit.training.fit_options import Callback, Logger

_MAY_HAVE_SEEN = "The net that was given may have been trained on rows of this table"
_NOT_SCORED = (
    f"{_MAY_HAVE_SEEN}. So the scores are those of training rows, and there are no intervals. For "
    "both, give validation."
)


@exported_from("mlpfit")
def fit_table(
    table: TableLike,
    target: Names | None = None,
    *,
    task: str | None = None,
    positive: Positive | None = None,
    net: NetLike | FilePath | None = None,
    seed: int | None = None,
    inputs: Names | None = None,
    ignore: Names = (),
    categorical: Names = (),
    hidden: Sequence[int | Dense] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    shuffle: bool | None = None,
    lr: float | Schedule | None = None,
    optimizer: Optimizer | None = None,
    loss: Loss | None = None,
    metrics: Sequence[Loss] | None = None,
    clip_norm: float | None = None,
    dropout: float | None = None,
    weight_decay: float | None = None,
    weight: str | None = None,
    class_weight: ClassWeight | None = None,
    validation_split: float | None = None,
    folds: Folds | None = None,
    validation: TableLike = None,
    group: str | None = None,
    time: str | None = None,
    patience: int | None = None,
    timeout: float | None = None,
    callback: Callback | None = None,
    log: bool | Logger | None = None,
    progress: bool | None = None,
    devices: Devices = None,
    precision: str = "highest",
    sep: str | None = None,
    decimal: str | None = None,
    header: int | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    dayfirst: bool | None = None,
    missing: Names | None = None,
) -> TableResult:
    """Encode and scale a table, fit a net to it, and score that net on held-out rows.

    It needs the extra `table`. Training options that you leave out are chosen for you, and
    `result.notes` gives the main decisions. It also takes many of the options of `Trainer` and
    `Trainer.fit`.

    Whatever it raises, Ctrl-C included, has the attribute `partial`: the best `Net` so far, which
    takes tables as the finished one would, or None.

    Args:
        table: A pandas, polars or Arrow frame, dict rows, records, a dict of columns, or the path
            of a CSV, TSV, xlsx, JSON, JSON Lines or Parquet file. Text may be packed as `.gz`,
            `.bz2`, `.xz` or `.zip`. The path `-` is standard input.
        target: The column to predict, or several. By default it is that of `net`, or the output of
            the records.
        task: `"regression"` or `"classification"`. By default labels, booleans and a few whole
            numbers are classes.
        positive: Of two classes, the one that thresholds, scores and plots are about. By default
            it is the rarer, or that of `net`. Several targets may each have theirs, in a list.
        net: A net to continue from, or the path of one. Its encoding is kept. The path of a
            Superalgos tree also brings that tree's scalers and training options. A trained net
            may have seen the rows, so give `validation` to score it.
        seed: Decides the split, the weights and the shuffling. None draws a fresh one.
        inputs: The columns to learn from. By default all are used, except identifiers.
        ignore: Columns to leave out.
        categorical: Columns to read as categories, whatever they look like.
        hidden: The hidden layers of a single net, each a number of units or a `Dense`. By default
            the net is the mean of several, behind two layers that clip each number and set ramps
            between its quantiles.
        epochs: The number of passes over the rows. By default pilot fits choose it, and choose how
            much to regularise.
        batch_size: The rows in one update. By default 32 to 512, by the size of the table.
        lr: The peak of the default optimizer's schedule, or the rate of your own `optimizer`.
        dropout: The share of hidden units that training drops. By default pilot fits choose it.
        weight_decay: The optimizer's weight decay. By default pilot fits choose it.
        weight: A column that says how much each row counts, in training and in the scores. It is
            not an input.
        class_weight: `"balanced"`, or a dict from labels to weights. It counts in training only.
        validation_split: The share of rows to hold out. By default it is a tenth, and at most
            20,000 rows. 0 trains on them all.
        folds: Train on all rows, and get the scores from this many more fits that each hold some
            out. It may also be a list of `(train, validation)` row numbers.
        validation: Another table to score on, so that all of this one is trained on.
        group: A column, such as a firm, whose groups are held out whole for the scores. The net
            then trains on all rows. It is not an input, unless `inputs` lists it.
        time: A column of dates or numbers. The latest rows are held out for the scores, and the
            net then trains on all rows.
        sep: The separator. `"space"` is for columns that are lined up with spaces and tabs. By
            default it is what a `sep=` line says, or else tab, semicolon, bar, comma or space,
            whichever gives even rows.
        decimal: The decimal mark, `"."` or `","`. By default it is the one that the numbers show.
        header: The line that holds the names, counted from 1, or 0 if none does. By default it is
            the row with the names that you ask for, or else the first full row if that differs
            from those below it. Without a header, the names are `column 1`, `column 2` and so on.
        encoding: The text encoding. By default Unicode and the common code pages are detected.
        sheet: The sheet of a workbook. By default it is the one that has the target.
        dayfirst: Whether 01/02/2024 is in February. By default the other dates decide.
        missing: More spellings of an empty cell, such as `"-999"`. They are saved with the net.
            `NA`, `N/A`, `#N/A`, `NaN`, `null`, `None`, `?`, `.`, `-` and the like are built in. An
            empty list says that a value such as -999 is real.

    Examples:
        >>> import mlpfit
        >>> kinds, sizes = [i % 2 for i in range(99)], [i % 7 for i in range(99)]
        >>> rows = [{"kind": "ab"[k], "size": s, "cost": s + k / 2} for k, s in zip(kinds, sizes)]
        >>> result = mlpfit.fit_table(rows, target="cost", seed=0)
        >>> result.task, round(float(result.net.predict({"size": 3, "kind": "b"})[0]), 1)
        ('regression', 3.5)
    """
    best = BestSoFar()
    with interrupts.carrying(best.net):
        reading = ReadOptions(
            sep=sep,
            decimal=decimal,
            header=header,
            encoding=encoding,
            sheet=sheet,
            dayfirst=dayfirst,
            missing=missing,
        )
        columns = ColumnChoices(
            target=target,
            task=task,
            positive=positive,
            inputs=inputs,
            ignore=ignore,
            categorical=categorical,
            weight=weight,
            group=group,
            time=time,
        )
        validating = ValidationChoices(share=validation_split, folds=folds, table=validation)
        training = TrainingChoices(
            hidden=hidden,
            seed=seed,
            dropout=dropout,
            weight_decay=weight_decay,
            class_weight=class_weight,
            optimizer=optimizer,
            lr=lr,
            loss=loss,
            metrics=metrics,
            clip_norm=clip_norm,
            devices=devices,
            precision=precision,
            epochs=epochs,
            batch_size=batch_size,
            shuffle=shuffle,
            patience=patience,
            timeout=timeout,
            callback=callback,
            log=log,
            progress=progress,
        )
        return read_fit_and_score(table, net, reading, columns, validating, training, best)


def read_fit_and_score(
    table: TableLike,
    net: NetLike | FilePath | None,
    reading: ReadOptions,
    columns: ColumnChoices,
    validating: ValidationChoices,
    training: TrainingChoices,
    best_so_far: BestSoFar,
) -> TableResult:
    """`fit_table`, with its options as records."""
    if net is not None and training.hidden is not None:
        raise InputError("Give net or hidden, not both: a net has its own layers.")
    if validating.folds is not None and training.patience is not None:
        raise InputError("patience watches held-out rows, but with folds the net trains on all.")
    training = fitting.seeded(training)
    origin = _origin(net, training.seed)
    if training.loss is not None:
        columns = replace(columns, loss_is_for_numbers=is_for_numbers(parse_loss(training.loss)))
    if isinstance(origin, Setup):
        table = as_table(table, reading)
        columns = replace(columns, target=columns.target or origin.labels or None)
        problem = read_problem(table, reading, columns, origin.net_for(table))
    else:
        problem = read_problem(table, reading, columns, origin)
    is_settled = isinstance(origin, Net) and bool(encoding_of(origin).classes)
    problem = with_positive(problem, columns.positive, is_settled=is_settled)
    notes = list(problem.notes)

    def tell(warnings: Iterable[str]) -> None:
        for message in warnings:
            if message not in notes:
                warn(message)
                notes.append(message)

    tell([*problem.warnings, *wild.target_warnings(problem)])
    seed = training.seed or 0
    folds = [] if validating.folds is None else dividing.in_folds(problem, validating.folds, seed)
    division = _division(problem, reading, columns, validating, seed)
    holds_out = validating.table is None and len(division.held_out) > 0
    is_tainted = (
        isinstance(origin, Net)
        and bool(folds or holds_out)
        and _may_have_seen(origin, problem, division)
    )
    if is_tainted and folds:
        raise InputError(f"{_MAY_HAVE_SEEN}, so folds cannot score it. Give validation.")
    # Whole groups and the latest rows are too much to lose, so a second fit has them all.
    is_rehearsal = holds_out and bool(problem.groups or problem.times)
    last = dividing.divide(problem, splits.none(len(problem)), seed) if is_rehearsal else division
    notes += [note for note in last.training.notes if note not in notes]
    tell([*last.training.warnings, *division.scored.warnings])
    tell([_NOT_SCORED] if is_tainted else [])

    more_fits = len(folds) + is_rehearsal
    if training.timeout is not None:
        training = replace(training, timeout=training.timeout / (1 + more_fits))
    quietly = replace(training, callback=None, log=False)
    first = fit = fitting.fit(division, origin, training, best_so_far, is_rehearsal=is_rehearsal)
    if is_rehearsal:
        fit = fitting.fit(last, origin, _as_long_as(first, quietly), best_so_far)

    def trial(net: Net, scored: Problem, guess_from: Problem) -> _Trial:
        predictions = Predictions.of(net, scored, guess_from)
        sample = Sample.of(net, scored, one_of=len(folds) or 1)
        return _Trial(predictions, sample, scored.given_rows())

    trials = []
    for fold in folds:
        each = dividing.divide(problem, fold, seed)
        of_fold = fitting.fit(each, origin, quietly, BestSoFar(), is_rehearsal=True)
        trials.append(trial(of_fold.net, each.scored, each.training))
    if is_tainted:
        trials = [trial(fit.net, problem, problem)]
    elif not folds:
        trials = [trial(first.net, division.scored, division.training)]
    of_trials, samples, rows = zip(*trials, strict=True)
    predictions = Predictions.joined(of_trials)
    is_held_out = bool(folds or len(division.held_out)) and not is_tainted
    errors = None
    if is_held_out and len(predictions.actual) >= FEWEST_ROWS:
        unseen = _hash_of(division.held_out) if holds_out and not is_rehearsal else ""
        errors = _errors(predictions, problem, unseen)
    if not is_tainted:
        notes += dividing.notes(problem, division.scored, more_fits, validating)
    has_rows = is_held_out and validating.table is None
    return TableResult(
        net=with_errors(fit.net, errors),
        history=first.history,
        scores=predictions.scores(problem.targets),
        task="classification" if problem.targets.classes else "regression",
        notes=[*notes, *fit.notes],
        validation_rows=np.unique(np.concatenate(rows)) if has_rows else problem.rows[:0],
        _targets=problem.targets,
        _predicted=predictions.predicted,
        _actual=predictions.actual,
        _weights=predictions.weights,
        _folds=predictions.folds,
        _samples=samples,
        _is_held_out=is_held_out,
        _is_from_best_epoch=first.is_from_best_epoch,
    )


def _may_have_seen(net: Net, problem: Problem, division: Division) -> bool:
    """It has not if it is fresh, or if its own fit held out the very same rows."""
    errors, held_out = errors_of(net), division.held_out
    if errors and len(held_out) and errors.unseen == _hash_of(held_out):
        return False
    return starting.may_have_seen(net, problem)


def _hash_of(problem: Problem) -> str:
    found = hashlib.sha256()
    for block in chain(blocks_of(problem.x), blocks_of(problem.y)):
        with np.errstate(over="ignore"):
            found.update(block.astype("<f4").tobytes())
    return found.hexdigest()[:16]


def _as_long_as(rehearsal: fitting.Fit, choices: TrainingChoices) -> TrainingChoices:
    """For the fit to all rows, which has nothing to watch, and so stops where the rehearsal did."""
    history, epochs = rehearsal.history, choices.epochs
    if choices.patience is not None:
        epochs = history.best_epoch or history.epochs
    elif history.stop_reason == "callback":
        epochs = history.epochs
    return replace(choices, epochs=epochs, patience=None)


def _errors(predictions: Predictions, problem: Problem, unseen: str) -> Errors | None:
    if problem.targets.classes:
        return Errors(unseen=unseen) if unseen else None
    all_targets = problem.y[np.arange(len(problem))]
    each = map(TargetErrors.of, predictions.predicted.T, predictions.actual.T, all_targets.T)
    return Errors(tuple(each), unseen)


class _Trial(NamedTuple):
    """How one net did on the rows that it was scored on."""

    predictions: Predictions
    sample: Sample
    rows: Indices


def _division(
    problem: Problem,
    reading: ReadOptions,
    columns: ColumnChoices,
    validating: ValidationChoices,
    seed: int,
) -> Division:
    """The rows that the net which is kept trains and validates on."""

    def read_validation(like: Problem) -> Problem:
        with about("validation"):
            return read_like(validating.table, reading, like, columns.weight)

    if validating.table is not None:
        return dividing.divide(problem, splits.none(len(problem)), seed, read_validation)
    share = validating.share if validating.folds is None else 0
    return dividing.divide(problem, dividing.holding_out(problem, share, seed), seed)


def _origin(net: NetLike | FilePath | None, seed: int | None) -> Net | Setup | None:
    if isinstance(net, str | os.PathLike):
        return load_start(net, seed=seed)
    return None if net is None else as_net(net)
