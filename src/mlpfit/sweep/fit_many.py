"""Many nets in one call."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mlpfit.base.errors import DivergedError, InputError
from mlpfit.base.types import Floats
from mlpfit.core import learning
from mlpfit.core.losses import Loss
from mlpfit.core.optimizers import Optimizer
from mlpfit.data.datasets import Dataset, hold_out, join, weigh_classes
from mlpfit.data.fields import Field
from mlpfit.data.placement import place
from mlpfit.data.schema import Schema
from mlpfit.data.shuffling import Shuffler
from mlpfit.data.splits import Fold, parse_folds
from mlpfit.encoding.records import is_records
from mlpfit.sweep import grid
from mlpfit.sweep import workers as spreading
from mlpfit.sweep.result import Sweep, Trial, best_trials
from mlpfit.training import trees
from mlpfit.training.fit_options import FitOptions
from mlpfit.training.history import Status
from mlpfit.training.member import Member
from mlpfit.training.seeds import streams


def fit_many(
    net: Any,
    x: Any,
    y: Any = None,
    *,
    epochs: int,
    lr: Any = None,
    seeds: Any = None,
    seed: int | None = None,
    folds: Any = None,
    optimizer: Optimizer = "adam",
    loss: Loss = "mse",
    metrics: Sequence[Loss] = (),
    objective: Callable[..., Any] | None = None,
    clip_norm: float | None = None,
    devices: Any = None,
    precision: str = "highest",
    batch_size: int = 256,
    shuffle: bool = True,
    drop_last: bool | None = None,
    sample_weight: Any = None,
    class_weight: Mapping[Any, float] | Sequence[float] | None = None,
    action: Any = None,
    context: Any = None,
    validation_data: Any = None,
    validation_split: float | None = None,
    patience: int | None = None,
    target_loss: float | None = None,
    timeout: float | None = None,
    callback: Callable[[Status], object] | None = None,
    callback_every: int = 1,
    log: bool | Callable[[str], object] = False,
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
        lr: A rate or schedule, or a list of them.
        seeds: The seeds. By default `seed`, once for each net or data set.
        folds: A number of shuffled folds, or the `(train, validation)` row numbers of each.
        devices: The devices to share the members out over.
    """
    options, started = FitOptions.pick(dict(locals())), time.monotonic()
    placement = place(devices)
    if placement.spans_hosts:
        raise InputError("fit_many takes one host's devices. Give each host its own seeds.")
    learners = [
        learning.learner(
            optimizer=optimizer,
            lr=rate,
            loss=loss,
            metrics=metrics,
            objective=objective,
            clip_norm=clip_norm,
            precision=precision,
        )
        for rate in grid.listed(lr, "lr")
    ]
    others = {"y": y, "action": action, "sample_weight": sample_weight}
    own = None if is_records(x) else grid.own_data(x, others)
    starts = grid.starts(net, len(learners), seeds, seed, len(own or ()), is_tree=bool(objective))

    models = trees.as_models(starts[0].nets)
    encoding = trees.encoding_of(starts[0].nets)
    schema = Schema(learners[0]._objective, models, place(placement.devices[0]), encoding)
    if (schema := schema.with_keys_of(x)).encoding is not encoding:
        starts = [replace(start, nets=start.nets._encoded(schema.encoding)) for start in starts]
    data_sets = [
        Dataset.whole(schema.fields(schema.name_fields(x, **rest), f"data[{i}]." if own else ""))
        for i, (x, rest) in enumerate(own or [(x, others)])
    ]
    if spreading.is_stacked(placement, options):
        data_sets = join(data_sets)
    splitter = _Splitter(schema, folds, validation_data, validation_split, class_weight)
    splits, context = [splitter.split(data) for data in data_sets], schema.context(context)

    jobs: list[spreading.Job] = []
    labels = []
    for start in starts:
        key, shuffle_seed = streams(start.seed)
        for fold, (training, validation) in enumerate(splits[start.data_set]):
            shuffler = Shuffler(shuffle_seed.tolist())
            member = Member(schema.objective, training, validation, shuffler, options, 1, len(jobs))
            jobs.append(spreading.Job(learners[start.setting], start.nets, key, member))
            labels.append((start, None if folds is None else fold))
    spreading.train(jobs, placement, options, context, started)

    trials = [
        Trial(
            start.setting,
            learning.lr_of(job.learner),
            start.seed,
            fold,
            job.nets,
            job.member.history(),
            _final_figures(job.member),
        )
        for (start, fold), job in zip(labels, jobs, strict=True)
    ]
    shared_folds = [] if own else splitter.folds
    out_of_fold = None
    if shared_folds and objective is None:
        # Worked out now, as the caller is free to overwrite x once this call returns.
        with suppress(DivergedError, InputError):
            out_of_fold = _out_of_fold(best_trials(trials), shared_folds, data_sets[0].fields["x"])
    return Sweep(trials, shared_folds, out_of_fold)


class _Splitter:
    """Gives the training and validation rows of each fold of a data set."""

    def __init__(
        self, schema: Schema, folds: Any, validation_data: Any, split: Any, class_weight: Any
    ) -> None:
        if folds is not None and (validation_data is not None or split is not None):
            raise InputError("folds choose the validation rows, so give no other validation.")
        self._schema, self._class_weight = schema, class_weight
        self._folds = list(folds) if isinstance(folds, Iterator) else folds
        self._validation_data, self._split = validation_data, split
        self._shared: Dataset | None = None
        self._weighted: dict[int, Any] = {}
        self.folds: list[Fold] = []

    def split(self, data: Dataset) -> list[tuple[Dataset, Dataset | None]]:
        if id(data.fields) not in self._weighted:
            weighted = weigh_classes(self._schema, data.fields, self._class_weight)
            self._weighted[id(data.fields)] = weighted
        training = Dataset(self._weighted[id(data.fields)], data.rows)
        if self._folds is not None:
            self.folds = parse_folds(self._folds, len(data.rows))
            return [(training.pick(rows), data.pick(held_out)) for rows, held_out in self.folds]
        if self._shared:
            return [(training, self._shared)]
        kept, validation = hold_out(self._schema, data, self._validation_data, self._split)
        self._shared = None if self._validation_data is None else validation
        return [(Dataset(training.fields, kept.rows), validation)]


def _final_figures(member: Member) -> dict[str, float]:
    blank = dict.fromkeys(member.history(), math.nan)
    epoch = member.best_epoch if member.ends_on_best else member.epochs
    return blank | member.figures_at(epoch) if epoch and not member.divergence else blank


def _out_of_fold(trials: Sequence[Trial], folds: Sequence[Fold], x: Field) -> Floats | None:
    sums, counts = np.zeros((len(x), trials[0].net.sizes[-1])), np.zeros(len(x))
    for fold, (_, held_out) in enumerate(folds):
        nets = [trial.net for trial in trials if trial.fold == fold]
        for rows in np.array_split(held_out, len(held_out) // 2**14 + 1):
            x.read(rows, block := np.empty((len(rows), *x.row_shape), np.float32))
            sums[rows] += sum(net._forward(block) for net in nets)
            counts[rows] += len(nets)
    return (sums / counts[:, None]).astype(np.float32) if counts.all() else None
