"""Many nets in one call."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from mlpfit.base.errors import DivergedError, InputError
from mlpfit.base.exporting import exported_from
from mlpfit.base.types import ArrayLike, DataLike, Floats, PyTree
from mlpfit.core import settings as jax_settings
from mlpfit.core.losses import Loss
from mlpfit.core.objectives import ObjectiveFunction
from mlpfit.core.optimizers import Optimizer, Schedule
from mlpfit.core.rule import OrByPart, UpdateRule
from mlpfit.core.update import searches_line
from mlpfit.training import interrupts, replacing, trees
from mlpfit.training.feed import hosts
from mlpfit.training.feed.class_weights import ClassWeights
from mlpfit.training.feed.placement import Devices, place
from mlpfit.training.feed.schema import Schema
from mlpfit.training.feed.shuffling import Shuffler
from mlpfit.training.feed.splits import Folds
from mlpfit.training.feed.validation import Division, Validation
from mlpfit.training.fit_options import Callback, FitOptions, Logger
from mlpfit.training.member import Member
from mlpfit.training.scaling import Scalers
from mlpfit.training.seeds import Streams
from mlpfit.training.sweep import grid, sharing, workers
from mlpfit.training.sweep.grid import GivenData, StartingNets
from mlpfit.training.sweep.reading import Entry, Reader
from mlpfit.training.sweep.result import Fold, Sweep, Trial, best_trials
from mlpfit.training.sweep.settings import Setting, Vary, combinations, setting_of

_PREDICTED_ROWS = 2**14


@exported_from("mlpfit")
def fit_many(
    net: StartingNets,
    x: DataLike,
    y: DataLike = None,
    *,
    epochs: int,
    lr: OrByPart[float | Schedule] | Iterable[OrByPart[float | Schedule]] | None = None,
    vary: Vary | None = None,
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
    batch_size: int | None = None,
    shuffle: bool = True,
    drop_last: bool | None = None,
    sample_weight: ArrayLike = None,
    class_weight: ClassWeights | None = None,
    action: ArrayLike = None,
    context: PyTree = None,
    scale: Scalers | None = None,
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
    """Train many nets in one call: a member for each setting, seed and fold.

    A setting is one rate with one value from each list in `vary`. A member equals
    `Trainer(init(net, seed=seed), lr=lr, seed=seed).fit(x, y, ...)` to rounding. Each is clipped,
    stops and diverges by itself. It also takes the options of `Trainer` and `Trainer.fit`.

    Whatever it raises, Ctrl-C included, has the attribute `partial`: a `Sweep` of the members that
    had finished or were under way, or None.

    Args:
        net: Sizes and layers as for `init`, one net that all start from, or a list of nets. A list
            has an entry for each seed, or for each setting and seed.
        x: The inputs that all members share, or a list of data sets, which is matched to the
            members as a list of nets is. `y` and the other data are then lists too.
        lr: A rate, a schedule or a dict of them by part, or a list of those to try.
        vary: Lists of values to try, by name. `"dropout"` is set in every hidden layer that is
            trained. The other names are `"clip_norm"` and the optimizer's own arguments, such as
            `"weight_decay"`.
        seeds: The seeds to try, each of which decides a member's weights and shuffling.
        seed: In place of `seeds`, one seed that all nets or data sets share. With neither, each
            gets a fresh one.
        folds: A number of shuffled folds. Or a list with each fold's validation rows, or with its
            `(train, validation)` rows, as a scikit-learn splitter gives them.
        scale: As in `Trainer.fit`. Each fold measures its own training rows.
        devices: The devices to share the members out over. If they belong to several hosts, each
            host makes the same call and gets the whole result.

    Examples:
        >>> import numpy as np
        >>> import mlpfit
        >>> x = np.linspace(-1, 1, 200)[:, None]
        >>> grid = {"lr": [1e-5, 1e-2], "seeds": [0, 1], "folds": 2}
        >>> many = mlpfit.fit_many([1, 16, 1], x, x**2, epochs=200, **grid)
        >>> len(many), {row["lr"] for row in many.best().table()}
        (8, {0.01})
    """
    gather: Callable[[], Sweep] = partial(Sweep, [], [])  # It is replaced once there are members.
    with interrupts.carrying(lambda: gather() or None):
        started, placement = time.monotonic(), place(devices)
        with hosts.together(placement):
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
            choices = combinations(lr, vary)
            given = GivenData(x, y, action, sample_weight)
            own_data = grid.own_data(given)
            starts = grid.starts(
                net,
                settings=len(choices),
                seeds=seeds,
                seed=seed,
                data_sets=len(own_data or ()),
                is_tree=objective is not None,
            )
        with jax_settings.for_running():
            starts = sharing.first_hosts_starts(placement, starts)

        with hosts.together(placement):
            encoding = trees.encoding_of_tree(starts[0].nets)
            rule_with = partial(
                UpdateRule.of,
                optimizer=optimizer,
                loss=loss,
                metrics=metrics,
                objective=objective,
                clip_norm=clip_norm,
                targets=targets,
                every=every,
                precision=precision,
                class_counts=encoding.class_counts,
                positives=encoding.positives,
            )
            settings = [setting_of(rule_with, rate, varied) for rate, varied in choices]
            rule = settings[0].rule
            starts = [
                replace(
                    each, nets=replacing.with_targets(trees.with_own_arrays(each.nets, rule), rule)
                )
                for each in starts
            ]
            models = trees.as_models(starts[0].nets, rule.objective)
            schema = Schema(rule.objective, models, place(placement.local_device), encoding)
            first = own_data[0] if own_data else given
            schema = schema.with_keys_of(x).with_frame_names_of(first.x, first.y)
            if schema.encoding is not encoding:
                starts = [
                    replace(
                        each,
                        nets=each.nets._replace(
                            encoding=schema.encoding.with_numbers_of(each.nets._encoding)
                        ),
                    )
                    for each in starts
                ]
            reader = Reader(
                schema=schema,
                data={f"data[{i}].": own for i, own in enumerate(own_data)}
                if own_data
                else {"": given},
                validation=validation,
                class_weight=class_weight,
                scale=scale,
                joins=workers.is_stacked(placement, options),
            )
            with jax_settings.for_running():
                entries = reader.entries(starts)
                context = schema.context(context)
                takes_all_rows = searches_line(rule, models)
            jobs = [
                _job(number, entry, settings[entry.start.setting], options, takes_all_rows)
                for number, entry in enumerate(entries)
            ]

        outcomes = workers.Outcomes()
        gather = partial(
            _sweep_of,
            dict(zip(jobs, entries, strict=True)),
            settings,
            outcomes,
            has_folds=folds is not None,
            shares_data=own_data is None,
        )
        with jax_settings.for_running():
            sharing.train(jobs, placement, options, context, started, outcomes)
        return gather()


def _job(
    number: int, entry: Entry, setting: Setting, options: FitOptions, searches_line: bool
) -> workers.Job:
    streams = Streams.of(entry.start.seed)
    shuffler = Shuffler(streams.shuffle_seed.tolist())
    rule, nets = setting.applied(entry.nets)
    member = Member.of(
        rule.objective, entry.data, shuffler, options, searches_line=searches_line, number=number
    )
    return workers.Job(rule, nets, streams.key_data, member)


def _sweep_of(
    entries: Mapping[workers.Job, Entry],
    settings: Sequence[Setting],
    outcomes: workers.Outcomes,
    *,
    has_folds: bool,
    shares_data: bool,
) -> Sweep:
    """The members that have been trained so far."""
    done = outcomes.so_far()
    kept = [(entry, done[job]) for job, entry in entries.items() if job in done]
    incomplete = {entry.start.setting for job, entry in entries.items() if job not in done}
    trials = [
        Trial(
            setting=entry.start.setting,
            lr=settings[entry.start.setting].rule.lr_as_given,
            seed=entry.start.seed,
            fold=entry.fold if has_folds else None,
            net=outcome.nets,
            history=outcome.history,
            figures=outcome.figures,
            varied=settings[entry.start.setting].varied,
            has_whole_setting=entry.start.setting not in incomplete,
        )
        for entry, outcome in kept
    ]
    if not (trials and has_folds and shares_data):
        return Sweep(trials, folds=[])
    start = kept[0][0].start
    folds = [_fold_of(entry.data) for entry in entries.values() if entry.start is start]
    out_of_fold = None
    if settings[0].rule.objective.has_one_net:
        # Worked out now, as the caller is free to overwrite x once this call returns.
        with suppress(DivergedError, InputError, MemoryError):
            out_of_fold = _out_of_fold(trials, [entry for entry, _ in kept])
    return Sweep(trials, folds, out_of_fold)


def _fold_of(division: Division) -> Fold:
    return np.asarray(division.split.training), np.asarray(division.split.validation)


def _out_of_fold(trials: Sequence[Trial], entries: Sequence[Entry]) -> Floats | None:
    """Each row's mean prediction by the best members that held it out. None unless all have one."""
    best, length = set(map(id, best_trials(trials))), entries[0].length
    sums, counts = np.zeros((length, trials[0].net.sizes[-1])), np.zeros(length)
    for trial, entry in zip(trials, entries, strict=True):
        if id(trial) not in best or entry.data.validation is None:
            continue
        # The member's own fields, which have been through its own scaling.
        x, in_x = entry.data.validation.fields["x"], np.asarray(entry.data.validation.rows)
        held_out = np.asarray(entry.data.split.validation)
        for start in range(0, len(held_out), _PREDICTED_ROWS):
            block = slice(start, start + _PREDICTED_ROWS)
            sums[held_out[block]] += trial.net._forward.run(trial.net.weights, x.rows(in_x[block]))
            counts[held_out[block]] += 1
    return (sums / counts[:, None]).astype(np.float32) if counts.all() else None
