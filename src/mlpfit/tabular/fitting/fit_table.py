"""`fit_table`: reading a table, fitting a net, and scoring it only on rows that can test it."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.files import about
from mlpfit.base.imports import exported_from
from mlpfit.base.types import ColumnNames, FilePath, TableLike
from mlpfit.core.losses import Loss, is_for_numbers, parse_loss
from mlpfit.core.model import NetLike, as_net
from mlpfit.core.optimizers import Optimizer, Schedule
from mlpfit.net.dense import Dense
from mlpfit.net.intervals import Errors, TargetErrors
from mlpfit.net.names import Encoding, Targets
from mlpfit.net.net import Net
from mlpfit.tabular.blocks import blocks_of
from mlpfit.tabular.columns import splitting
from mlpfit.tabular.columns.data import Positive, TableData, read_data, read_like, with_positive
from mlpfit.tabular.columns.learning import FEWEST_ROWS
from mlpfit.tabular.columns.roles import ColumnOptions
from mlpfit.tabular.columns.splitting import encode_split
from mlpfit.tabular.fitting import outliers, starting
from mlpfit.tabular.fitting.recipe import Recipe, Trial
from mlpfit.tabular.fitting.result import Sample, TableResult
from mlpfit.tabular.fitting.settings import Options, checked_options
from mlpfit.tabular.fitting.stages import Plan, Stages, unwatched
from mlpfit.tabular.reading.options import ReadOptions, Spellings
from mlpfit.tabular.reading.sources import as_table
from mlpfit.tabular.scores import Predictions
from mlpfit.training import interrupts
from mlpfit.training.devices import Devices, place
from mlpfit.training.feed import splits
from mlpfit.training.feed.labels import ClassWeight
from mlpfit.training.feed.splits import Folds
from mlpfit.training.options import Callback, Logger

_MAY_HAVE_SEEN = "The net that was given may have been trained on rows of this table"
_NOT_TESTED = (
    f"{_MAY_HAVE_SEEN}. So the scores are those of training rows, and there are no intervals. For "
    "both, give validation."
)
_REPEATS_TRAINING = (
    "Most rows of validation are also in the table. So the scores are those of training rows, and "
    "there are no intervals. For both, take those rows out of the table."
)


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
    missing: Spellings | None = None,
) -> TableResult:
    """Encode and scale a table, fit a net to all its rows, and score fits that held some out.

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
            the net is a linear model plus the mean of several, behind two layers that clip each
            number and set ramps between its quantiles. The units are relu, or under L-BFGS tanh.
        epochs: The number of passes over the rows. By default pilot fits choose it, and choose how
            much to regularise.
        batch_size: The rows in one update. By default 32 to 512, by the size of the table.
        lr: The peak of the default optimizer's schedule, or the rate of your own `optimizer`.
        dropout: The share of hidden units that training drops. By default pilot fits choose it.
        weight_decay: The optimizer's weight decay. By default pilot fits choose it.
        weight: A column that says how much each row counts, in training and in the scores. It is
            not an input.
        class_weight: `"balanced"`, a dict from labels to weights, or a list in the order of the
            classes. It counts in the losses that training watches, but not in the scores.
        validation_split: A share of rows to score on, and never to train on, unless there is a
            `group` or `time`. By default the net is trained on all rows. With 0, it is also
            scored on them.
        folds: Get the scores from this many more whole fits, which each hold some rows out. It
            may also be a list of `(train, validation)` row numbers.
        validation: Another table to score on.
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
    arguments = dict(locals())
    stages = Stages()
    with interrupts.carrying(stages.best_so_far):
        reading = ReadOptions.of(arguments)
        columns = ColumnOptions(
            target=target,
            task=task,
            inputs=inputs,
            ignore=ignore,
            categorical=categorical,
            weight=weight,
            group=group,
            time=time,
            loss_is_for_numbers=loss is not None and is_for_numbers(parse_loss(loss)),
        )
        ways = [n for n in ("validation_split", "folds", "validation") if arguments[n] is not None]
        if len(ways) > 1:
            raise InputError(f"Give {ways[0]} or {ways[1]}, not both: each picks rows to score.")
        options = checked_options(arguments)
        if net is not None and hidden is not None:
            raise InputError("Give net or hidden, not both: a net has its own layers.")
        if folds is not None and patience is not None:
            raise InputError(
                "patience watches held-out rows, but with folds the net trains on all."
            )
        if seed is None:  # Every host must have the same.
            drawn = np.random.default_rng().integers(2**31, dtype=np.int32)
            options["seed"] = int(place(devices).from_first(drawn))

        tree = None
        if isinstance(net, str | os.PathLike):
            from mlpfit.formats.files import load_with_options

            net, tree = load_with_options(net, seed=options["seed"])
        start = None if net is None else as_net(net)
        if start is not None and tree is not None:
            # The caller's options override a Superalgos tree's, as the tree's do the recipe's.
            columns = replace(columns, target=target or tree["target"] or None)
            options = checked_options(tree) | {"scale": tree["scale"]} | options
            # The formulas of a tree name its inputs. If none is a column, they go by their order.
            table = as_table(table, reading)
            is_named = any(map(table.find, start.inputs or ()))
            start = start._replace(encoding=Encoding(start._encoding.inputs if is_named else None))

        data = read_data(table, reading, columns, start)
        has_classes = start is not None and bool(start._encoding.classes)
        data = with_positive(data, positive, is_stored=has_classes)

        def read_validation(like: TableData) -> TableData:
            with about("validation"):
                return read_like(validation, reading, like, weight)

        read = None if validation is None else read_validation
        return _fit_and_score(data, start, options, read, stages)


def _fit_and_score(
    data: TableData,
    net: Net | None,
    options: Options,
    read_validation: Callable[[TableData], TableData] | None,
    stages: Stages,
) -> TableResult:
    """Fit the net that is shipped, and any others that it takes to score it.

    `read_validation` gives the table to validate on, encoded like the rows that it is given.
    """
    notes, seed = list(data.notes), options["seed"]

    def tell(warnings: Iterable[str]) -> None:
        for message in warnings:
            if message not in notes:
                warn(message)
                notes.append(message)

    tell([*data.warnings, *outliers.target_warnings(data)])
    plan, folds, may_have_seen = _plan(data, net, options, read_validation)
    first = plan.first
    notes += [note for note in plan.learnt.notes if note not in notes]
    tell([*plan.learnt.warnings, *first.scored.warnings])
    repeats_training = read_validation is not None and splitting.repeats_training(first)
    if may_have_seen or repeats_training:
        tell([_NOT_TESTED if may_have_seen else _REPEATS_TRAINING])

    more_fits = len(folds) + bool(plan.second)
    if "timeout" in options:
        options = options | {"timeout": options["timeout"] / (1 + more_fits)}
    watched, shipped = stages.run(plan, net, options)
    assert watched.history is not None

    def trials() -> Iterator[Trial]:
        """They come one at a time, as each fold's recipe holds much memory."""
        if may_have_seen:
            yield stages.recipes[-1].trial(data, data)
        elif plan.role == "cross-validated":
            yield from stages.recipes[0].trials_of_folds()
        elif not folds:
            yield stages.recipes[0].trial(first.scored, first.training)
        for fold in folds:
            own = encode_split(data, fold, seed)
            recipe = Recipe(own, net, unwatched(options), "blind rehearsal")
            recipe.run()
            yield recipe.trial(own.scored, own.training)

    of_trials, samples, rows = [], [], []
    for trial in trials():
        of_trials.append(Predictions.of(*trial))
        samples.append(Sample.of(trial.net, trial.scored, one_of=len(folds) or 1))
        rows.append(trial.scored.given_rows())
    predictions = Predictions.joined(of_trials)

    are_held_out = bool(folds or len(first.held_out)) or plan.role == "cross-validated"
    is_tested = are_held_out and not (may_have_seen or repeats_training)
    are_own_rows = is_tested and read_validation is None
    if are_own_rows:
        notes += _notes_on_rows(data, plan, len(of_trials), options)
    elif is_tested:
        notes.append("The scores are those of the validation table.")
    notes += _notes_on_classes(predictions, data.targets) if is_tested else []
    is_set_aside = are_own_rows and plan.role == "shipped" and not folds
    unseen = _hash_of(first.held_out) if is_set_aside else ""
    errors = _errors(predictions, data, unseen) if is_tested else None
    return TableResult(
        net=shipped.raw_net._replace(errors=errors),
        history=watched.history,
        scores=predictions.scores(data.targets),
        task="classification" if data.targets.classes else "regression",
        notes=[*notes, *shipped.notes],
        validation_rows=np.unique(np.concatenate(rows)) if are_own_rows else data.rows[:0],
        _targets=data.targets,
        _predicted=predictions.predicted,
        _actual=predictions.actual,
        _weights=predictions.weights,
        _folds=predictions.folds,
        _samples=tuple(samples),
        _is_held_out=is_tested,
    )


def _plan(
    data: TableData,
    net: Net | None,
    options: Options,
    read_validation: Callable[[TableData], TableData] | None,
) -> tuple[Plan, list[splits.Split], bool]:
    """The fits that give the net, and the folds of any more.

    The flag says whether `net` may have been trained on the rows that are held out.
    """
    seed, every_row = options["seed"], splits.none(len(data))
    is_trained = net is not None and "scale" not in options  # A tree's net has just been drawn.
    if read_validation:
        whole = encode_split(data, every_row, seed)
        return Plan(whole._replace(held_out=read_validation(whole.as_predicted))), [], False
    if "folds" in options:
        folds = splitting.scoring_folds(data, options["folds"], seed)
        if net is not None and is_trained and starting.may_have_seen(net, data):
            raise InputError(f"{_MAY_HAVE_SEEN}, so folds cannot score it. Give validation.")
        return Plan(encode_split(data, every_row, seed)), folds, False

    plan = Plan.of(data, net, options)
    held_out = plan.first.held_out
    if net is None or not (is_trained and len(held_out)):
        return plan, [], False
    were_held_out = net._errors is not None and net._errors.unseen == _hash_of(held_out)
    return plan, [], not were_held_out and starting.may_have_seen(net, data)


def _notes_on_rows(data: TableData, plan: Plan, fits: int, options: Options) -> list[str]:
    """Where the scores come from, if that is other fits than the one that is shipped."""
    if not (plan.second or "folds" in options):
        return []
    source = "another fit" if fits == 1 else f"{fits} more fits"
    notes = [f"The net is trained on all rows. The scores are from {source}."]
    if isinstance(options.get("folds"), Iterable):
        return notes
    if data.groups is not None:
        notes.append(f"Whole groups of {quote(data.split_by)} are held out.")
    elif data.times is not None:
        notes.append(f"The rows held out are later by {quote(data.split_by)} than the rest.")
    return notes


def _notes_on_classes(predictions: Predictions, targets: Targets) -> list[str]:
    if len(targets.classes) != 1:
        return []
    present = set(predictions.actual.argmax(1).tolist())
    absent = [label for i, label in enumerate(targets.classes[0]) if i not in present]
    if not absent:
        return []
    return [f"No scored row is of {quote(absent)}. With folds, more rows are scored."]


def _hash_of(held_out: TableData) -> str:
    """A net stores this, by which a later fit recognises the rows that it has never seen."""
    found = hashlib.sha256()
    for block in chain(blocks_of(held_out.x), blocks_of(held_out.y)):
        found.update(block.astype("<f4").tobytes())
    return found.hexdigest()[:16]


def _errors(predictions: Predictions, data: TableData, unseen: str) -> Errors | None:
    """What the net keeps of its held-out errors, for intervals."""
    if len(predictions.actual) < FEWEST_ROWS:
        return None
    if data.targets.classes:
        return Errors(unseen=unseen) if unseen else None
    all_targets = data.y[np.arange(len(data))]
    each = map(TargetErrors.of, predictions.predicted.T, predictions.actual.T, all_targets.T)
    return Errors(tuple(each), unseen)
