"""Many nets in one call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from mlpfit.base.errors import DivergedError, InputError
from mlpfit.base.imports import exported_from
from mlpfit.base.types import ArrayLike, DataLike, Floats, PyTree
from mlpfit.core import settings
from mlpfit.core.losses import Loss
from mlpfit.core.objectives import ObjectiveFunction, Supervised
from mlpfit.core.optimizers import Optimizer, Schedule
from mlpfit.core.rule import OrByPart
from mlpfit.core.update import searches_line
from mlpfit.net.affine import Scaling
from mlpfit.training import interrupts
from mlpfit.training.devices import Devices, Placement, place
from mlpfit.training.feed.fields import Dataset
from mlpfit.training.feed.labels import ClassWeight
from mlpfit.training.feed.shuffling import streams_of
from mlpfit.training.feed.source import DataSource, Schema
from mlpfit.training.feed.splits import Folds
from mlpfit.training.nets import as_models, encoding_of, ready_for, with_leaves
from mlpfit.training.options import Callback, FitOptions, Logger, Scalers
from mlpfit.training.run import Member
from mlpfit.training.runner import Runner
from mlpfit.training.scaling import Measurement, scaled
from mlpfit.training.sweep import grid
from mlpfit.training.sweep.grid import GridPoint, StartingNets, Vary
from mlpfit.training.sweep.result import Sweep, Trial, best_trials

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
    optimizer: OrByPart[Optimizer] = "adam",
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
    class_weight: ClassWeight | None = None,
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
    arguments = dict(locals())
    gather: Callable[[], Sweep] = partial(Sweep, [], [])  # It is replaced once there are members.
    with interrupts.carrying(lambda: gather() or None):
        runner = Runner(devices)
        placement = runner.placement
        with placement.together():
            options, choices = FitOptions.of(arguments), grid.combinations(lr, vary)
            shared = {"x": x, "y": y, "action": action, "sample_weight": sample_weight}
            own_data = grid.data_sets(shared)
            starts = grid.starts(
                net,
                settings=len(choices),
                seeds=seeds,
                seed=seed,
                data_sets=len(own_data),
                is_tree=objective is not None,
            )
        with settings.for_running():
            starts = _of_first_host(placement, starts)
            with placement.together():
                encoding = encoding_of(starts[0][1])
                points = [GridPoint.of(arguments | {"lr": r}, v, encoding) for r, v in choices]
                rule = points[0].rule
                starts = [(seed, ready_for(rule, nets)) for seed, nets in starts]
                models = as_models(starts[0][1], rule.objective)
                schema = Schema.of(
                    rule.objective, models, place(placement.local_devices[0]), encoding
                )
                first, *_ = own_data or [shared]
                schema = schema.with_names_of(first["x"], first["y"], of_records=not own_data)
                held_out: dict[Scaling | None, Dataset] = {}
                by_prefix = {f"data[{i}].": data for i, data in enumerate(own_data)} or {"": shared}
                sources = [
                    DataSource(schema, schema.name_fields(**data), options, prefix, held_out)
                    for prefix, data in by_prefix.items()
                ]
                members = _members(
                    points, starts, sources, is_named=schema.encoding is not encoding
                )
                context = schema.context(context)
            gather = partial(_sweep_of, members, None if own_data else sources[0])
            runner.train(list(members), context)
        return gather()


def _of_first_host(
    placement: Placement, starts: list[tuple[int, PyTree]]
) -> list[tuple[int, PyTree]]:
    """The first host's seeds and nets, as each may have drawn its own."""
    if not placement.spans_hosts:
        return starts
    placement.require_same(**{"the number of settings times seeds": len(starts)})
    # Trees travel as their leaves, as a caller's own containers may not pickle.
    own = [(seed, jax.tree.leaves(nets)) for seed, nets in starts]
    first, *_ = placement.from_each(own if placement.is_first else [])
    with placement.together():
        return [
            (seed, with_leaves(nets, leaves))
            for (_, nets), (seed, leaves) in zip(starts, first, strict=True)
        ]


def _members(
    points: Sequence[GridPoint],
    starts: Sequence[tuple[int, PyTree]],
    sources: Sequence[DataSource],
    *,
    is_named: bool,
) -> dict[Member, dict[str, Any]]:
    """One for each start and fold, with the fields of its `Trial` that are known beforehand.

    `is_named` says that the data has given the nets names.
    """
    schema, options = sources[0].schema, sources[0].options
    takes_all = searches_line(points[0].rule, schema.models)
    measure = cache(partial(Measurement.of, options.scale)) if options.scale is not None else None
    members: dict[Member, dict[str, Any]] = {}
    for i, (seed, start) in enumerate(starts):
        setting, source = i * len(points) // len(starts), sources[i % len(sources)]
        point, streams = points[setting], streams_of(seed)
        if is_named:
            start = start._replace(encoding=schema.encoding.with_numbers_of(start._encoding))
        for fold in range(len(source.splits)):
            own = scaled(start, measure(source, fold), source, fold) if measure else start
            rule, nets = point.applied(own)
            member = Member.of(
                rule, nets, streams, source, searches_line=takes_all, fold=fold, number=len(members)
            )
            members[member] = {
                "setting": setting,
                "lr": rule.lr_as_given,
                "seed": seed,
                "fold": None if options.folds is None else fold,
                "varied": point.varied,
            }
    return members


def _sweep_of(members: Mapping[Member, dict[str, Any]], shared: DataSource | None) -> Sweep:
    """The members that have been trained so far. `shared` is their data, if they have the same."""
    done = {member: outcome for member in members if (outcome := member.outcome())}
    incomplete = {known["setting"] for member, known in members.items() if member not in done}
    trials = [
        Trial(
            **members[member],
            net=outcome.nets,
            history=outcome.history,
            figures=outcome.figures,
            has_whole_setting=members[member]["setting"] not in incomplete,
        )
        for member, outcome in done.items()
    ]
    if not trials or shared is None or shared.options.folds is None:
        return Sweep(trials, folds=[])
    folds = [(np.asarray(training), np.asarray(held_out)) for training, held_out in shared.splits]
    out_of_fold = None
    if isinstance(shared.schema.objective, Supervised):
        # Worked out now, as the caller is free to overwrite x once this call returns.
        with suppress(DivergedError, InputError, MemoryError):
            out_of_fold = _out_of_fold(trials, [own.validation for own in done], shared.length)
    return Sweep(trials, folds, out_of_fold)


def _out_of_fold(
    trials: Sequence[Trial], held_out: Sequence[Dataset | None], length: int
) -> Floats | None:
    """Each row's mean prediction by the best members that held it out. None unless all have one."""
    best = set(map(id, best_trials(trials)))
    sums, counts = np.zeros((length, trials[0].net.sizes[-1])), np.zeros(length)
    for trial, data in zip(trials, held_out, strict=True):
        if id(trial) not in best or data is None:
            continue
        for start in range(0, len(data.rows), _PREDICTED_ROWS):
            rows = np.asarray(data.rows[start : start + _PREDICTED_ROWS])
            # The member's own field, which has been through its own scaling.
            sums[rows] += trial.net._forward.run(trial.net.weights, data.fields["x"].rows(rows))
            counts[rows] += 1
    return (sums / counts[:, None]).astype(np.float32) if counts.all() else None
