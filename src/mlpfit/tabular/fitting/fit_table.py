"""From a table to a fitted net in one call."""

import os
from collections.abc import Sequence
from dataclasses import replace

from mlpfit.base.errors import InputError
from mlpfit.base.exporting import exported_from
from mlpfit.base.files import about
from mlpfit.base.types import ColumnNames, FilePath, TableLike
from mlpfit.core.losses import Loss, is_for_numbers, parse_loss
from mlpfit.core.model import NetLike, as_net
from mlpfit.core.optimizers import Optimizer, Schedule
from mlpfit.formats.load import load_start
from mlpfit.formats.superalgos import Setup
from mlpfit.net.dense import Dense
from mlpfit.net.net import Net
from mlpfit.tabular.columns.choices import ColumnChoices, ValidationChoices
from mlpfit.tabular.columns.class_weights import ClassWeight
from mlpfit.tabular.columns.positive import Positive, with_positive
from mlpfit.tabular.columns.problem import Problem
from mlpfit.tabular.columns.reading import read_like, read_problem
from mlpfit.tabular.fitting import fitting
from mlpfit.tabular.fitting.choices import TrainingChoices
from mlpfit.tabular.fitting.net_fitter import BestSoFar
from mlpfit.tabular.fitting.table_result import TableResult
from mlpfit.tabular.fitting.validating import fit_and_score
from mlpfit.tabular.reading.options import ReadOptions
from mlpfit.tabular.reading.sources import as_table
from mlpfit.training import interrupts
from mlpfit.training.feed.placement import Devices
from mlpfit.training.feed.splits import Folds
from mlpfit.training.fit_options import Callback, Logger


@exported_from("mlpfit")
def fit_table(
    table: TableLike,
    target: ColumnNames | None = None,
    *,
    task: str | None = None,
    positive: Positive | None = None,
    net: NetLike | FilePath | None = None,
    seed: int | None = None,
    inputs: ColumnNames | None = None,
    ignore: ColumnNames = (),
    categorical: ColumnNames = (),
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
    missing: ColumnNames | None = None,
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
    is_settled = isinstance(origin, Net) and bool(origin._encoding.classes)
    problem = with_positive(problem, columns.positive, is_settled=is_settled)

    def read_validation(like: Problem) -> Problem:
        with about("validation"):
            return read_like(validating.table, reading, like, columns.weight)

    read = None if validating.table is None else read_validation
    return fit_and_score(problem, origin, validating, read, training, best_so_far)


def _origin(net: NetLike | FilePath | None, seed: int | None) -> Net | Setup | None:
    if isinstance(net, str | os.PathLike):
        return load_start(net, seed=seed)
    return None if net is None else as_net(net)
