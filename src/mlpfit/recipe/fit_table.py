"""From a table to a fitted net in one call."""

import os
from collections.abc import Sequence
from dataclasses import replace

from mlpfit.base.errors import InputError, warn
from mlpfit.base.exporting import exported_from
from mlpfit.base.types import FilePath, Names, TableLike
from mlpfit.core.losses import Loss, is_for_numbers, parse_loss
from mlpfit.core.model import NetLike, as_net
from mlpfit.core.optimizers import Optimizer, Schedule
from mlpfit.data.placement import Devices
from mlpfit.formats.load import load_start
from mlpfit.formats.superalgos import Setup
from mlpfit.net.dense import Dense
from mlpfit.net.net import Net, encoding_of
from mlpfit.recipe import fitting, scores
from mlpfit.recipe.choices import ColumnChoices, TrainingChoices
from mlpfit.recipe.reading import read_problem
from mlpfit.recipe.table_result import TableResult
from mlpfit.tables.options import ReadOptions
from mlpfit.tables.sources import as_table
from mlpfit.training.fit_options import Callback, Logger


@exported_from("mlpfit")
def fit_table(
    table: TableLike,
    target: Names | None = None,
    *,
    task: str | None = None,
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
    validation_split: float | None = None,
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
    missing: Names = (),
) -> TableResult:
    """Encode and scale a table, fit a net to it, and score that on held-out rows.

    >>> rows = [{"kind": "ab"[i % 2], "size": i % 7, "cost": i % 7 + i % 2 / 2} for i in range(99)]
    >>> result = fit_table(rows, target="cost", seed=0)
    >>> result.task, round(float(result.net.predict({"size": 3, "kind": "b"})[0]), 1)
    ('regression', 3.5)

    Args:
        table: A pandas, polars or Arrow frame, dict rows, records, a dict of columns, or the path
            of a CSV, TSV, xlsx, JSON Lines or Parquet file. Text may be gzipped, or be standard
            input, whose path is `-`.
        target: The column to predict, or several. By default the `net`'s, or the records' output.
        task: `"regression"` or `"classification"`. By default labels, booleans and a few whole
            numbers are classes.
        net: A net to continue from, or the path of one. Its encoding is kept. The path of a
            Superalgos tree also brings its scalers, and its choices for the options below.
        inputs: The columns to learn from. By default all but `ignore` and identifiers.
        categorical: Columns to read as categories, whatever they look like.
        hidden: The hidden layers. By default three of 128.
        lr: The peak of the default optimizer's schedule, or the rate of your own `optimizer`.
        validation_split: The share of rows held out, a tenth by default. 0 trains on them all.
        sep, decimal, header, encoding, sheet: How to read a file. `header` is the line of the
            names, counted from 1, or 0 for none.
        dayfirst: Whether 01/02/2024 is in February.
        missing: More spellings of an empty cell.

    The other options are those of `Trainer` and its `fit`.
    """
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
        target=target, task=task, inputs=inputs, ignore=ignore, categorical=categorical
    )
    training = TrainingChoices(
        hidden=hidden,
        seed=seed,
        validation_split=validation_split,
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
    return read_fit_and_score(table, net, reading, columns, training)


def read_fit_and_score(
    table: TableLike,
    net: NetLike | FilePath | None,
    reading: ReadOptions,
    columns: ColumnChoices,
    training: TrainingChoices,
) -> TableResult:
    """`fit_table`, with its options as records."""
    if net is not None and training.hidden is not None:
        raise InputError("Give net or hidden, not both: a net has its own layers.")
    origin = _origin(net, training.seed)
    if training.loss is not None:
        columns = replace(columns, loss_is_for_numbers=is_for_numbers(parse_loss(training.loss)))
    if isinstance(origin, Setup):
        table = as_table(table, reading)
        columns = replace(columns, target=columns.target or origin.labels or None)
        problem = read_problem(table, reading, columns, origin.net_for(table))
    else:
        problem = read_problem(table, reading, columns, origin)
    for message in problem.warnings:
        warn(message)
    notes = [*problem.notes, *problem.warnings]
    if isinstance(origin, Net) and encoding_of(origin).inputs:
        notes.append("If the net has seen this table, give the same seed, for the same split.")

    fit = fitting.fit(problem, origin, training)
    rows = fit.held_out if len(fit.held_out) else fit.training
    scored = scores.of_net(fit.net, problem, rows, guess_from=fit.training)
    return TableResult(
        net=fit.net,
        history=fit.history,
        scores=scored.scores,
        task="classification" if problem.targets.classes else "regression",
        notes=[*notes, *fit.notes],
        validation_rows=problem.rows[fit.held_out],
        _targets=problem.targets,
        _predicted=scored.predicted,
        _actual=scored.actual,
    )


def _origin(net: NetLike | FilePath | None, seed: int | None) -> Net | Setup | None:
    if isinstance(net, str | os.PathLike):
        return load_start(net, seed=seed)
    return None if net is None else as_net(net)
