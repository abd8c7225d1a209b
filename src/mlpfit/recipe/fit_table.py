"""From a table to a fitted net in one call."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mlpfit.base.checks import function, optional
from mlpfit.base.errors import InputError
from mlpfit.core.learning import Schedule
from mlpfit.core.losses import Loss
from mlpfit.core.optimizers import Optimizer
from mlpfit.formats.load import load_start
from mlpfit.formats.superalgos import Setup
from mlpfit.net.dense import Dense
from mlpfit.net.net import Net
from mlpfit.recipe import recipe, scores
from mlpfit.recipe.problem import Problem
from mlpfit.recipe.table_result import TableResult
from mlpfit.tables.sources import as_table
from mlpfit.tables.table import ReadOptions
from mlpfit.training import trees
from mlpfit.training.history import Status

Names = str | Sequence[str]


def fit_table(
    table: Any,
    target: Names | None = None,
    *,
    task: str | None = None,
    net: Any = None,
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
    callback: Callable[[Status], object] | None = None,
    log: bool | Callable[[str], object] | None = None,
    progress: bool | None = None,
    devices: Any = None,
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
            of a CSV, TSV, xlsx, JSON Lines or Parquet file.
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
    if net is not None and hidden is not None:
        raise InputError("Give net or hidden, not both: a net has its own layers.")
    read = ReadOptions(
        sep=sep,
        decimal=decimal,
        header=header,
        encoding=encoding,
        sheet=sheet,
        dayfirst=dayfirst,
        missing=missing,
    )
    net = load_start(net, seed=seed) if isinstance(net, str | os.PathLike) else net
    if isinstance(net, Setup):
        table = as_table(table, read)
        start: Net | None = net.net_for(table)
        target = target or net.labels or None
    else:
        start = None if net is None else trees.as_net(net)
    problem = Problem.read(table, read, target, task, start, inputs, ignore, categorical)
    for message in problem.warnings:
        warnings.warn(message, stacklevel=2)

    x, y, heads = problem.x, problem.y, problem.targets.heads
    training, held_out = recipe.split(y, heads, validation_split, seed)
    if start is None:
        plan = recipe.fresh(x, y, heads, training, hidden, seed)
    elif isinstance(net, Setup):
        plan = recipe.described(x, y, heads, training, net)
    else:
        plan = recipe.continuing(x, y, heads, training, start)

    notes = [*problem.notes, *problem.warnings]
    if start is not None and start.inputs and not isinstance(net, Setup):
        notes.append("If the net has seen this table, give the same seed, for the same split.")

    def finish(inner: Net) -> Net:
        return problem.finish(plan.standardizer.raw(inner), training, is_fresh=start is None)

    def report(status: Status) -> object:
        return callback and callback(replace(status, net=finish(status.net)))

    trainer = plan.train(
        training,
        held_out,
        {"epochs": epochs, "batch_size": batch_size, "patience": patience, "timeout": timeout}
        | {"callback": optional(function)(callback, "callback") and report}
        | {"shuffle": shuffle, "log": log, "progress": progress},
        {"optimizer": optimizer, "lr": lr, "loss": loss, "metrics": metrics, "seed": seed}
        | {"clip_norm": clip_norm, "devices": devices, "precision": precision},
    )
    fitted, scored = finish(trainer.net), held_out if len(held_out) else training
    predicted = scores.predictions(fitted, problem.targets, x[scored])
    figures = scores.score(problem.targets, predicted, y[scored], y[training].mean(0))
    return TableResult(
        fitted,
        trainer.history,
        figures,
        "classification" if heads else "regression",
        notes,
        problem.rows[held_out],
        _targets=problem.targets,
        _predicted=predicted,
        _actual=y[scored],
    )
