"""Many nets in one call."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mlpfit.backend import settings
from mlpfit.base.errors import DivergedError, InputError
from mlpfit.base.exporting import exported_from
from mlpfit.base.types import ArrayLike, DataLike, Floats, PyTree
from mlpfit.core.losses import Loss
from mlpfit.core.objectives import ObjectiveFunction
from mlpfit.core.optimizers import Optimizer, Schedule
from mlpfit.core.rule import OrByPart, UpdateRule
from mlpfit.data.class_weights import ClassWeights
from mlpfit.data.datasets import Dataset, join
from mlpfit.data.fields import Field
from mlpfit.data.placement import Devices, place
from mlpfit.data.schema import Schema
from mlpfit.data.shuffling import Shuffler
from mlpfit.data.splits import Folds
from mlpfit.data.validation import Division, Validation, divide
from mlpfit.net.net import apply_layers, with_names
from mlpfit.sweep import grid, workers
from mlpfit.sweep.grid import GivenData, StartingNets
from mlpfit.sweep.result import Fold, Sweep, Trial, best_trials
from mlpfit.training import replacing, trees
from mlpfit.training.fit_options import Callback, FitOptions, Logger
from mlpfit.training.member import Member
from mlpfit.training.seeds import Streams

_PREDICTED_ROWS = 2**14


@exported_from("mlpfit")
def fit_many(
    net: StartingNets,
    x: DataLike,
    y: DataLike = None,
    *,
    epochs: int,
    lr: OrByPart[float | Schedule] | Iterable[OrByPart[float | Schedule]] | None = None,
    seeds: Iterable[int] | None = None,
    seed: int | None = None,
    folds: Folds | None = None,
    optimizer: Optimizer = "adam",
    loss: Loss = "mse",
    metrics: Sequence[Loss] = (),
    objective: OrByPart[ObjectiveFunction] | None = None,
    clip_norm: OrByPart[float] | None = None,
    targets: Mapping[str, float] | None = None,
    every: Mapping[str, int] | None = None,
    devices: Devices = None,
    precision: str = "highest",
    batch_size: int = 256,
    shuffle: bool = True,
    drop_last: bool | None = None,
    sample_weight: ArrayLike = None,
    class_weight: ClassWeights | None = None,
    action: ArrayLike = None,
    context: PyTree = None,
    validation_data: DataLike = None,
    validation_split: float | None = None,
    patience: int | None = None,
    target_loss: float | None = None,
    timeout: float | None = None,
    callback: Callback | None = None,
    callback_every: int = 1,
    log: bool | Logger = False,
    log_every: int = 1,
    progress: bool | None = None,
) -> Sweep:
    """Train one member for each rate, seed and fold, with the options of `Trainer` and its `fit`.

    A member equals `Trainer(init(net, seed=seed), lr=lr, seed=seed).fit(x, y, ...)` to rounding.
    Each is clipped, stops and diverges by itself.

    >>> x = np.linspace(-1, 1, 200)[:, None]
    >>> many = fit_many([1, 16, 1], x, x**2, lr=[1e-5, 1e-2], seeds=[0, 1], folds=2, epochs=200)
    >>> len(many), {row["lr"] for row in many.best().table()}
    (8, {0.01})

    Args:
        net: Sizes and layers as for `init`, one net that all start from, or a list of nets.
        x: The rows that all share, or a list of data sets, and then `y` and the others are lists
            too. A list of nets or data sets has an entry for each seed, or each rate and seed.
        lr: A rate or schedule, or a dict of them by part, or a list of any of those.
        seeds: The seeds. By default `seed`, once for each net or data set.
        folds: A number of shuffled folds, or the `(train, validation)` row numbers of each.
        devices: The devices to share the members out over.
    """
    started = time.monotonic()
    options = FitOptions(
        epochs=epochs,
        batch_size=batch_size,
        shuffle=shuffle,
        drop_last=drop_last,
        patience=patience,
        target_loss=target_loss,
        timeout=timeout,
        callback=callback,
        callback_every=callback_every,
        log=log,
        log_every=log_every,
        progress=progress,
    )
    validation = Validation(data=validation_data, split=validation_split, folds=folds)
    placement = place(devices)
    if placement.spans_hosts:
        raise InputError("fit_many takes one host's devices. Give each host its own seeds.")
    rates = grid.listed(lr, "lr")
    given = GivenData(x, y, action, sample_weight)
    own_data = grid.own_data(given)
    starts = grid.starts(
        net,
        settings=len(rates),
        seeds=seeds,
        seed=seed,
        data_sets=len(own_data or ()),
        is_tree=objective is not None,
    )
    encoding = trees.encoding_of_tree(starts[0].nets)
    rules = [
        UpdateRule.of(
            optimizer=optimizer,
            lr=rate,
            loss=loss,
            metrics=metrics,
            objective=objective,
            clip_norm=clip_norm,
            targets=targets,
            every=every,
            precision=precision,
            class_counts=encoding.class_counts,
        )
        for rate in rates
    ]
    starts = [replace(each, nets=replacing.with_targets(each.nets, rules[0])) for each in starts]

    models = trees.as_models(starts[0].nets, rules[0].objective)
    schema = Schema(rules[0].objective, models, place(placement.devices[0]), encoding)
    first = own_data[0] if own_data else given
    schema = schema.with_keys_of(x).with_frame_names_of(first.x, first.y)
    if schema.encoding is not encoding:
        starts = [replace(each, nets=with_names(each.nets, schema.encoding)) for each in starts]
    with settings.for_running():
        if own_data is None:
            data_sets = [_read(schema, given, prefix="")]
        else:
            data_sets = [_read(schema, own, prefix=f"data[{i}].") for i, own in enumerate(own_data)]
        if workers.is_stacked(placement, options):
            data_sets = join(data_sets)
        divisions = divide(schema, data_sets, validation, class_weight)
        context = schema.context(context)

    members = [(start, fold) for start in starts for fold in range(len(divisions[start.data_set]))]
    jobs = [
        _job(number, start, rules[start.setting], divisions[start.data_set][fold], options)
        for number, (start, fold) in enumerate(members)
    ]
    workers.train(jobs, placement, options, context, started)
    trials = [
        _trial(job, start, None if folds is None else fold)
        for job, (start, fold) in zip(jobs, members, strict=True)
    ]
    if folds is None or own_data is not None:
        return Sweep(trials, folds=[])
    shared_folds = [_fold_of(division) for division in divisions[0]]
    out_of_fold = None
    if schema.objective.has_one_net:
        # Worked out now, as the caller is free to overwrite x once this call returns.
        with suppress(DivergedError, InputError):
            out_of_fold = _out_of_fold(best_trials(trials), shared_folds, data_sets[0].fields["x"])
    return Sweep(trials, shared_folds, out_of_fold)


def _read(schema: Schema, data: GivenData, prefix: str) -> Dataset:
    given = schema.name_fields(data.x, data.y, action=data.action, sample_weight=data.sample_weight)
    return schema.dataset(given, prefix)


def _job(
    number: int, start: grid.Start, rule: UpdateRule, data: Division, options: FitOptions
) -> workers.Job:
    streams = Streams.of(start.seed)
    shuffler = Shuffler(streams.shuffle_seed.tolist())
    member = Member(rule.objective, data, shuffler, options, number=number)
    return workers.Job(rule, start.nets, streams.key_data, member)


def _trial(job: workers.Job, start: grid.Start, fold: int | None) -> Trial:
    return Trial(
        setting=start.setting,
        lr=job.rule.lr_as_given,
        seed=start.seed,
        fold=fold,
        net=job.nets,
        history=job.member.history(),
        figures=job.member.final_figures(),
    )


def _fold_of(division: Division) -> Fold:
    return np.asarray(division.split.training), np.asarray(division.split.validation)


def _out_of_fold(trials: Sequence[Trial], folds: Sequence[Fold], x: Field) -> Floats | None:
    """Each row's mean prediction by the members that held it out. None unless every row has one."""
    sums, counts = np.zeros((len(x), trials[0].net.sizes[-1])), np.zeros(len(x))
    for fold, (_, held_out) in enumerate(folds):
        nets = [trial.net for trial in trials if trial.fold == fold]
        for rows in np.array_split(held_out, len(held_out) // _PREDICTED_ROWS + 1):
            block = x.rows(rows)
            sums[rows] += sum(apply_layers(net, block) for net in nets)
            counts[rows] += len(nets)
    return (sums / counts[:, None]).astype(np.float32) if counts.all() else None
