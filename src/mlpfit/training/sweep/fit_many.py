"""Many nets in one call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from functools import partial
from itertools import chain

import jax
import numpy as np

from mlpfit.base.checks import whole
from mlpfit.base.errors import DivergedError, InputError
from mlpfit.base.files import as_path
from mlpfit.base.imports import exported_from
from mlpfit.base.types import ArrayLike, DataLike, FilePath, Floats, PyTree
from mlpfit.core import settings
from mlpfit.core.losses import Loss
from mlpfit.core.objectives import ObjectiveFunction, Supervised
from mlpfit.core.optimizers import Optimizer, Schedule
from mlpfit.core.rule import OrByPart
from mlpfit.net.affine import Scaling
from mlpfit.training import interrupts
from mlpfit.training.devices import Devices, Placement, place
from mlpfit.training.feed.fields import Dataset
from mlpfit.training.feed.labels import ClassWeight
from mlpfit.training.feed.source import DataSource, Schema
from mlpfit.training.feed.splits import Folds
from mlpfit.training.history import Ledger, kept_figures
from mlpfit.training.member import Member
from mlpfit.training.nets import as_models, encoding_of, ready_for, with_leaves
from mlpfit.training.options import Callback, FitOptions, Logger, Scalers
from mlpfit.training.progress import Progress
from mlpfit.training.runner import Runner, Stage
from mlpfit.training.sweep import fingerprint, grid
from mlpfit.training.sweep.checkpoint import Call, Checkpointer, read
from mlpfit.training.sweep.grid import GridPoint, StartingNets, Starts, Vary
from mlpfit.training.sweep.halving import Setting, keep_best, stretches
from mlpfit.training.sweep.members import Members, members_of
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
    halving: int | None = None,
    checkpoint: FilePath | None = None,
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
    scale_targets: Scalers | None = None,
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
        vary: Lists of values to try, by name. Each `"hidden"` lists all the layers between the
            inputs and the last layer of the sizes. `"dropout"` is set in every hidden layer that is
            trained. The other names are `"batch_size"`, `"clip_norm"` and the optimizer's own
            arguments, such as `"weight_decay"`.
        seeds: The seeds to try, each of which decides a member's weights and shuffling.
        seed: In place of `seeds`, one seed that all nets or data sets share. With neither, each
            gets a fresh one.
        folds: A number of shuffled folds. Or a list with each fold's validation rows, or with its
            `(train, validation)` rows, as a scikit-learn splitter gives them.
        halving: With 3, only the best third of the settings go on each time that the epochs have
            tripled. The others' members have the `stop_reason` `"halving"`. It needs held-out rows.
        checkpoint: A file that is kept up to date. If it exists, the call goes on from it, and is
            refused unless it has the same data and settings.
        scale: As in `Trainer.fit`. Each fold measures its own training rows.
        scale_targets: Likewise.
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
            factor = None if halving is None else whole(halving, "halving", least=2)
            path = None if checkpoint is None else as_path(checkpoint).absolute()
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
            placement.require_same(halving=factor or 0, checkpoint=path is not None)
            starts = _of_first_host(placement, starts)
            stored = read(path, placement) if path else None
            is_unseeded = seeds is None and seed is None
            if stored and is_unseeded and len(stored.call.seeds) == len(starts.seeds):
                starts = starts._replace(seeds=stored.call.seeds)
            with placement.together():
                encoding = encoding_of(starts.nets[0] if starts.nets else None)
                points = [GridPoint.of(arguments | {"lr": r}, v, encoding) for r, v in choices]
                rule = points[0].rule
                starts = starts._replace(nets=[ready_for(rule, own) for own in starts.nets])
                _, draw = starts.of(0, points[0].hidden)
                models = as_models(ready_for(rule, draw()), rule.objective)
                device = placement.local_devices[0]
                schema = Schema.of(rule.objective, models, place(device), encoding)
                sources = _sources(schema, own_data or [shared], options, are_listed=bool(own_data))
                schema = sources[0].schema
                names = None if schema.encoding is encoding else schema.encoding
                members = members_of(points, starts, sources, names)
                if factor and not all(member.validation for member in members):
                    raise InputError(
                        "halving compares val_loss: give folds, validation_data or "
                        "validation_split."
                    )
                context, keeper = schema.context(context), None
                if path:
                    parts = fingerprint.of_call(members, starts.nets, context, factor)
                    functions = fingerprint.of_functions(members, context, device.platform)
                    call = Call(starts.seeds, parts, functions)
                    keeper = Checkpointer(path, call, list(members), stored, placement)
            gather = partial(_sweep_of, members, None if own_data else sources[0])
            with keeper.writing_at_end() if keeper else nullcontext():
                _train(runner, list(members), len(points), context, factor, keeper)
        return gather()


def _of_first_host(placement: Placement, starts: Starts) -> Starts:
    """The first host's seeds and nets, as each may have drawn its own."""
    if not placement.spans_hosts:
        return starts
    numbers = {"the number of seeds": len(starts.seeds), "the number of nets": len(starts.nets)}
    placement.require_same(**numbers)
    # Trees travel as their leaves, as a caller's own containers may not pickle.
    own = starts.seeds, list(map(jax.tree.leaves, starts.nets))
    (seeds, leaves), *_ = placement.from_each(own if placement.is_first else ([], []))
    with placement.together():
        return starts._replace(seeds=seeds, nets=list(map(with_leaves, starts.nets, leaves)))


def _sources(
    schema: Schema, each: list[dict[str, DataLike]], options: FitOptions, *, are_listed: bool
) -> list[DataSource]:
    """One for each data set. Their schema has any names that the first gives the nets."""
    schema = schema.with_names_of(each[0]["x"], each[0]["y"], of_records=not are_listed)
    held_out: dict[Scaling | None, Dataset] = {}
    prefixes = [f"data[{i}]." for i in range(len(each))] if are_listed else [""]
    return [
        DataSource(schema, schema.name_fields(**data), options, prefix, held_out)
        for prefix, data in zip(prefixes, each, strict=True)
    ]


def _train(
    runner: Runner,
    members: list[Member],
    number_of_settings: int,
    context: PyTree,
    factor: int | None,
    keeper: Checkpointer | None,
) -> None:
    """Train stretch by stretch, each with the settings that halving has left."""
    options, each = members[0].options, len(members) // number_of_settings
    left: list[Setting] = [members[i : i + each] for i in range(0, len(members), each)]
    plan = stretches(options.epochs, factor, number_of_settings)
    work = [max(1, len(epochs)) * count for epochs, count in plan]
    earlier: list[Ledger] = []

    def show(number: int, ledgers: Sequence[Ledger], wanted: int) -> None:
        epochs, finished = plan[number][0], sum(int((~own.running).sum()) for own in ledgers)
        is_last = number == len(plan) - 1 and finished == wanted
        if finished == wanted:
            earlier.extend(ledgers)
        if not (wanted and progress.is_due(last=is_last)):
            return
        begun = sum(
            (own.steps[own.running] / own.steps_per_epoch - epochs.start).sum() for own in ledgers
        )
        share = (finished + begun / max(1, len(epochs))) / wanted
        where = f"{finished}/{wanted} nets" + (f" to epoch {epochs.stop}" if factor else "")
        rows = sum(int(own.rows.sum()) for own in {*earlier, *ledgers})
        done = sum(work[:number]) + share * work[number]
        progress.show(done / sum(work), where, rows, last=is_last)

    wants_bar = options.progress if runner.placement.is_first else False
    with closing(Progress(wants_bar, options.timeout)) as progress:
        for number, (epochs, count) in enumerate(plan):
            if number:
                left = keep_best(left, count, epochs.start)
            stage = Stage(epochs.stop, partial(show, number), keeper)
            runner.train(list(chain(*left)), context, stage)


def _sweep_of(members: Members, shared: DataSource | None) -> Sweep:
    """The members that have been trained so far. `shared` is their data, if they have the same."""
    done = {member: outcome for member in members if (outcome := member.outcome())}
    incomplete = {known["setting"] for member, known in members.items() if member not in done}
    trials = [
        Trial(
            **members[member],
            net=outcome.nets,
            history=outcome.history,
            figures=kept_figures(outcome.history),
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
