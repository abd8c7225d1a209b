"""`Trainer`: a net, its optimizer state and its random state."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Generic, NoReturn, TypedDict, Unpack, overload

import jax
import numpy as np
from typing_extensions import TypeVar

from mlpfit.base import forks
from mlpfit.base.checks import whole
from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.files import as_path
from mlpfit.base.imports import exported_from
from mlpfit.base.saving import write_atomically
from mlpfit.base.types import ArrayLike, DataLike, FilePath, Floats, MlpJson, PyTree
from mlpfit.core import settings
from mlpfit.core.learning import Info
from mlpfit.core.losses import Loss
from mlpfit.core.model import Model, let_flax_serialize
from mlpfit.core.objectives import ObjectiveFunction
from mlpfit.core.optimizers import Optimizer, Schedule
from mlpfit.core.rule import OrByPart, UpdateRule
from mlpfit.core.update import searches_line
from mlpfit.kernel.library import cores
from mlpfit.net.net import Net
from mlpfit.net.summary import Summary
from mlpfit.training import interrupts, scaling, scoring, stepping
from mlpfit.training.devices import Devices, place, running
from mlpfit.training.engine import Engine, diverged
from mlpfit.training.feed.feeds import Resident
from mlpfit.training.feed.labels import ClassWeight
from mlpfit.training.feed.shuffling import Shuffler, streams_of
from mlpfit.training.feed.source import DataSource, Given, Schema
from mlpfit.training.history import History, Ledger
from mlpfit.training.member import Member
from mlpfit.training.nets import (
    as_callers_models,
    as_models,
    as_nets,
    encoding_of,
    has_scaling,
    nets_in,
    ready_for,
    replaced,
    units_of,
    with_part,
)
from mlpfit.training.options import Callback, FitOptions, Logger, Scalers, checked
from mlpfit.training.run import Run
from mlpfit.training.scaling import Measurement
from mlpfit.training.states import PackedState

Nets = TypeVar("Nets", default=Net)
"""What `Trainer.net` gives: a `Net`, or with an objective a tree of nets and arrays."""
_ENDINGS_OF_NETS = (".json", ".onnx", ".h", ".js", ".mjs")


class TrainerOptions(TypedDict, total=False):
    """The options of `Trainer`, other than `objective`, for the signatures that pass them on."""

    optimizer: OrByPart[Optimizer]
    lr: OrByPart[float | Schedule] | None
    loss: Loss
    metrics: Sequence[Loss]
    clip_norm: OrByPart[float] | None
    targets: Mapping[str, float] | None
    every: Mapping[str, int] | None
    seed: int | None
    devices: Devices
    precision: str


class _Rates(dict[str, Any]):
    """Rates by part. Changing this copy would change nothing, so that is refused."""

    def __setitem__(self, part: str, lr: object) -> NoReturn:
        raise TypeError(f"Set the rate with trainer.lr = {{{part!r}: {lr!r}}}.")

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)


@exported_from("mlpfit")
class Trainer(Generic[Nets]):
    """A net in training, with its optimizer and random state. Each call carries on from the last.

    With `objective`, a trainer can hold a dict of nets, whose keys are called its parts.
    `objective`, `optimizer`, `lr` and `clip_norm` can then each be a dict by part. The optimizer
    sees one part at a time if any of them is, or if `every` names a part that is trained. Otherwise
    it sees the whole tree at once, except for the targets.

    Args:
        net: A `Net`, a `Model` or MlpJson. With `objective`, any pytree of those and of arrays.
            There a `Model` may be stacked, with a first axis of members on its leaves.
        optimizer: A name, a dict `{"name": ..., argument: value}`, an optax factory such as
            `optax.adamw`, or a ready optax transformation. A dict with no `"name"` has one of those
            for each part that is trained.
        lr: The learning rate, or an optax schedule over the number of updates. A dict by part
            must name every part that is trained, unless its optimizer was given a rate. By default
            it is the optimizer's own rate, or 0.001 for a factory that has none.
        loss: A name, or a function `(y_true, y_pred)` that gives one value for each row.
        metrics: Names or functions like `loss`, which are reported and not trained on. Two more
            names report on the update, and also work with an objective: `"grad_norm"`, taken
            before clipping, and `"lr"`.
        objective: Your own training goal, in place of `loss`: a function
            `(models, batch, context, key)`. It returns a scalar, or a scalar and a dict of
            metrics, each a scalar or one value for each row. A third value is a dict of new values
            for parts that nothing trains. In a dict by part, the objectives run in the order given,
            and each trains only its own part.
        clip_norm: The largest norm that each objective's gradient may have. A dict bounds only the
            parts that it names.
        targets: Target networks. `{"critics": tau}` adds the part `"critics_target"`, a copy that
            `polyak` moves at the end of each update. If the tree already has that part, the
            target starts from there.
        every: Parts or targets that move less often. With `{"actor": 2}`, the actor moves only in
            updates 2, 4, 6 and so on. In between it is not computed, and reports its latest loss.
        seed: Decides shuffling, dropout and an objective's keys. None draws a fresh one.
        devices: A JAX device, a platform's name such as `"cpu"`, or a list of devices to split
            each batch over. By default it is JAX's default device.
        precision: How exact the matrix products of training are. `"highest"` is float32. `"tf32"`
            and `"bfloat16"` give up digits for speed on an accelerator.

    Examples:
        >>> import mlpfit
        >>> trainer = mlpfit.Trainer(mlpfit.init([2, 16, 1], seed=0), lr=0.01, seed=0)
        >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
        >>> trainer.fit(x, y, epochs=5000, target_loss=0.005).stop_reason
        'target_loss'
    """

    @overload
    def __init__(
        self: "Trainer[Net]",
        net: Net | Model,
        *,
        objective: ObjectiveFunction | None = None,
        **options: Unpack[TrainerOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Trainer[Net]",
        net: MlpJson,
        *,
        objective: None = None,
        **options: Unpack[TrainerOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "Trainer[PyTree]",
        net: PyTree,
        *,
        objective: OrByPart[ObjectiveFunction],
        **options: Unpack[TrainerOptions],
    ) -> None: ...
    def __init__(
        self,
        net: Nets | PyTree,
        *,
        optimizer: OrByPart[Optimizer] = "adam",
        lr: OrByPart[float | Schedule] | None = None,
        loss: Loss = "mse",
        metrics: Sequence[Loss] = (),
        objective: OrByPart[ObjectiveFunction] | None = None,
        clip_norm: OrByPart[float] | None = None,
        targets: Mapping[str, float] | None = None,
        every: Mapping[str, int] | None = None,
        seed: int | None = None,
        devices: Devices = None,
        precision: str = "highest",
    ) -> None:
        arguments, placement = dict(locals()), place(devices)
        with running():
            with placement.together():
                nets = as_nets(net, is_tree=objective is not None)
                rule = UpdateRule.of(arguments, encoding_of(nets))
                nets = ready_for(rule, nets)
                key_data, shuffler = streams_of(checked("seed", seed))
            if placement.spans_hosts:  # The engine likewise takes the first host's weights and key.
                shuffler = placement.from_each(shuffler)[0]
            start = rule, nets, key_data
            self._engine = Engine([start], placement, threads=cores(), takes_steps=True)
        self._stepper = stepping.Stepper(self._engine)
        self._nets = nets
        """The nets as they were given. They lend their layers and names to each snapshot."""
        models = self._engine.first_models
        self._schema = Schema.of(rule.objective, models, placement, encoding_of(nets))
        self._measured: Measurement | None = None
        """What the option `scale` last gave the net."""
        self._key_data, self._shuffler = key_data, shuffler
        self._history = History({"loss": []}, None)
        self._running: Ledger | None = None
        self._snapshot: tuple[PackedState | None, PyTree] = (None, None)
        """The latest state that was read, and its nets. They are one value, for other threads."""
        self._lock = threading.Lock()
        self._extra: Any = None

    @property
    def net(self) -> Nets:
        """A snapshot of the `Net`, or of the tree of nets and arrays. Training does not change it.

        Set it to go on from other weights, or another scaling, with the same layers and optimizer
        state. A target that you leave out becomes a new copy of its part. A stacked model is here
        a list of its members' nets.
        """
        state, nets = self._snapshot
        if state is not self._engine.state:
            state = self._engine.state
            with settings.for_running():
                nets = self._engine.nets(self._nets, state)
            self._snapshot = state, nets
        if type(nets) is not Net:  # The caller gets containers of its own.
            nets = jax.tree.map(lambda leaf: leaf, nets)
        return nets

    @net.setter
    def net(self, net: Nets | PyTree) -> None:
        with running(self._lock):
            with self._engine.placement.together():
                nets = replaced(self._nets, net, self._engine.rule)
                models = as_models(nets, self._engine.rule.objective)
            self._go_on_from(nets, models)

    @property
    def extra(self) -> Any:
        """What `save` was given as `extra`, if this trainer was loaded. Otherwise None.

        Its arrays are NumPy's, and are yours to write to. A later `save` stores only what you pass.
        """
        return self._extra

    @property
    def updates(self) -> int:
        """The number of updates made, which is what a schedule is given."""
        with settings.for_running():
            return self._engine.state.fetch_step()

    @property
    def model(self) -> PyTree:
        """The `Model` as it is now, or the tree of models and arrays, on the trainer's devices."""
        forks.claim_jax()
        let_flax_serialize()
        with settings.for_running():
            if not has_scaling(self._nets):
                return self._engine.models_on_device()
            return jax.tree.map(self._engine.placement.put, as_callers_models(self.net))

    @property
    def kernel(self) -> str:
        """What computes the layers: the CPU kernel's `"avx512"`, `"avx2"` or `"neon"`, or `"xla"`.

        After the first update, it is what the latest update ran on. The environment variable
        `MLPFIT_KERNEL` picks one when a trainer is made. The reason for `"xla"` goes to the logger
        `mlpfit`, at level INFO.
        """
        return self._engine.kernel_name

    @property
    def history(self) -> History:
        """The latest run's history, even if it was interrupted or is still going."""
        ledger = self._running
        return self._history if ledger is None else ledger.history(0)

    @property
    def lr(self) -> OrByPart[float | Schedule] | None:
        """The learning rate or its schedule, or a dict of them by part.

        It can be set, and a new number compiles nothing. A dict changes only the parts it names.
        """
        lr = self._engine.rule.lr_as_given
        return _Rates(lr) if isinstance(lr, dict) else lr

    @lr.setter
    def lr(self, lr: OrByPart[float | Schedule]) -> None:
        rule = self._engine.rule
        self._engine.use(rule.with_lr(lr, rule.trained_parts(self._nets)))

    def fit(
        self,
        x: DataLike,
        y: DataLike = None,
        *,
        epochs: int,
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
    ) -> History:
        """Train on the data, and return the figures of each epoch.

        Args:
            x: The inputs, `(rows, in)`: lists, an array, a frame, a memory-mapped array or a list
                of such shards. A net that names its inputs also takes a table. With no `y`, this
                is records, or a dict of all the fields, which is what an objective takes.
            y: The targets, `(rows, out)`. They may be `(rows,)` for one output, for the sparse
                loss, or with `action`.
            epochs: The number of passes over the data, unless the run stops earlier.
            batch_size: The rows in one update. By default 256, or all of them for L-BFGS and any
                other optimizer with a line search.
            shuffle: Take the rows in a new order in each epoch.
            drop_last: True skips each epoch's short last batch, and False keeps it short. By
                default it stays short under a loss. An objective's is filled up with rows of the
                batch before it, so that it needs no code of its own.
            sample_weight: A factor for each row's loss. The mean still divides by the number of
                rows. Metrics and `scale` leave out a row of weight 0.
            class_weight: A factor for the loss of each class, in the training rows only. A dict's
                keys are read as `y` is, and a class that it lacks has 1. `"balanced"` gives every
                class the same weight in all.
            action: For each row, the number of the one output that is trained.
            context: A pytree of numbers and nets for the objective. New values compile nothing.
            scale: `"standard"` or `"min_max"`, or a list with one of those or None for each input.
                The first fit with this option measures the training rows. From then on the net
                takes raw inputs, and scales them itself.
            scale_targets: Likewise for the targets, if they are far from 1 in size. The net is
                trained as if they had been scaled, but it and the figures are in raw units.
            validation_data: Rows to score after each epoch: `(x, y)`, `(x, y, sample_weight)`,
                records or a dict of fields.
            validation_split: The share of rows to validate on. They are taken from the end.
            patience: Stop after this many epochs without a lower `val_loss`. Unless the run is
                interrupted or diverges, weights and optimizer then go back to the best epoch.
            target_loss: Stop at the first epoch whose training loss is at most this.
            timeout: Stop after about this many seconds, compiling included, even inside an epoch.
            callback: A function that is given a `Status`. Returning True stops the run.
            callback_every: The number of epochs between its calls.
            log: True prints a line of figures. A function is given that line instead.
            log_every: The number of epochs between those lines.
            progress: Show a bar. By default one appears in a terminal or notebook, once a run has
                lasted a second.

        Raises:
            InputError: The data or an option cannot be used.
            DivergedError: Training reached NaN or infinity.
        """
        arguments, started = dict(locals()), time.monotonic()
        engine, placement = self._engine, self._engine.placement
        with placement.together():
            options = FitOptions.of(arguments)
        with running(self._lock):
            # All is read and checked before anything of the trainer's changes. On several hosts,
            # `together` passes an error of one on to the others.
            with placement.together():
                schema = self._schema.with_names_of(x, y, of_records=True)
                given = schema.name_fields(x, y, action=action, sample_weight=sample_weight)
                source = DataSource(schema, given, options)
                named = self._named_by(schema)
                nets, measured = self._scaled(named, source)
                if nets is not named:
                    schema = schema.with_encoding(nets._encoding)
                streams = self._key_data, self._shuffler
                member = Member.of(
                    engine.rule, nets, streams, source, options, searches_line=self._searches_line
                )
                context = schema.context(context)

            run = Run(engine, [member], options, context, Resident(placement), started)
            before = engine.snapshot(), self._nets, self._schema, self._measured
            if nets is not named:
                self._adapt_state_to(nets)
            self._take_on(nets, schema)
            self._measured, self._running = measured, run.ledger
            try:
                run.train()
            except InputError:
                # Large data is checked as it is read, so its faults can turn up after some updates.
                # They are undone, unless a callback has seen them.
                if not run.has_called_back:
                    snapshot, nets, schema, self._measured = before
                    engine.go_back_to(snapshot)
                    self._take_on(nets, schema)
                    self._running = None
                raise
            finally:
                self._history = self.history
                self._shuffler, self._running = self._shuffler_now(), None
        if run.ledger.divergences:
            raise diverged(run.ledger.divergences[0], self.updates)
        if self._history.epochs and scaling.has_unusual_targets(nets, source):
            scaling.warn_if_not_learnt(self._only_net("fit"), source)
        return self._history

    async def fit_async(self, x: DataLike, y: DataLike = None, **options: Any) -> History:
        """Run `Trainer.fit` in a thread, and leave the event loop free.

        The callback runs in that thread too. Cancelling keeps the updates that were made.

        Args:
            **options: Those of `Trainer.fit`.
        """
        return await interrupts.in_thread(lambda: self.fit(x, y, **options))

    def step(
        self,
        x: DataLike,
        y: DataLike = None,
        *,
        action: ArrayLike = None,
        sample_weight: ArrayLike = None,
        context: PyTree = None,
    ) -> Info:
        """Make one update on one batch. The arguments are those of `Trainer.fit`.

        Returns:
            The `loss`, `metrics` and `residuals`, all from before the update. With an objective
                for each part, `loss` is their sum, and `metrics` has each as `"part/loss"`.
        """
        schema = self._schema.with_names_of(x, y)
        given = schema.name_fields(x, y, action=action, sample_weight=sample_weight)
        return self._update(self._stepper, schema, given, context)

    def step_many(
        self,
        xs: DataLike,
        ys: DataLike = None,
        *,
        action: ArrayLike = None,
        sample_weight: ArrayLike = None,
        context: PyTree = None,
    ) -> Info:
        """Make K updates in one compiled call. The other options are those of `Trainer.fit`.

        Args:
            xs: K batches of inputs, `(K, rows, in)`, or a dict of fields stacked in that way.
            ys: Their targets. These, `action` and `sample_weight` also have a first axis of K.

        Returns:
            What `step` does, with a first axis of K.
        """
        schema = self._schema.with_names_of(xs, ys)
        given = schema.name_fields(xs, ys, action=action, sample_weight=sample_weight)
        return self._update(partial(stepping.step_many, self._engine), schema, given, context)

    def reset(self, part: str, net: PyTree) -> None:
        """Start one part again, from new weights and a fresh optimizer state.

        Its target becomes a copy of it. The other parts carry on, and so does `updates`.

        Args:
            part: A key of the tree.
            net: What that part is to hold, with the same layers and shapes as it has now.
        """
        engine = self._engine
        with running(self._lock):
            with engine.placement.together():
                nets = with_part(self.net, part, net, engine.rule)
                models = as_models(nets, engine.rule.objective)
            engine.set_apart(part)
            self._go_on_from(nets, models)
            engine.restart_part(part)

    def predict(self, x: DataLike) -> Floats:
        """The same as `self.net.predict(x)`, but an accelerator computes a large batch.

        Args:
            x: The rows, as for `Net.predict`.
        """
        state, net = self._snapshot
        if state is not self._engine.state or type(net) is not Net:  # Spares an RL loop two calls.
            net = self._only_net("predict")
        if type(x) is np.ndarray and x.size < scoring.MIN_PREDICTED_ROWS:
            return net.predict(x)
        return scoring.predict(self._engine, net, x)

    def evaluate(
        self,
        x: DataLike,
        y: DataLike = None,
        *,
        action: ArrayLike = None,
        sample_weight: ArrayLike = None,
        context: PyTree = None,
        batch_size: int = 256,
    ) -> dict[str, float]:
        """Score the net, without dropout or penalties. The data is given as to `Trainer.fit`.

        Row weights count as they do there.

        Args:
            batch_size: The rows that an objective sees at a time. It makes no difference to a loss.

        Returns:
            The `loss`, the number of `rows` and each metric, with `correct` beside an accuracy.
        """
        schema = self._schema
        with running():
            with schema.placement.together():
                given = schema.name_fields(x, y, action=action, sample_weight=sample_weight)
                data, context = schema.dataset(given), schema.context(context)
                batch_size = whole(batch_size, "batch_size")
            return scoring.evaluate(self._engine, data, context, batch_size)

    def summary(self) -> Summary:
        """The net's table of layers, as `Net.summary` gives it."""
        return self._only_net("summary").summary()

    def save(self, path: FilePath, *, extra: object = None) -> None:
        """Write a checkpoint, with the weights, the optimizer's state and the random state.

        Training that is resumed from it gives the same bytes as training that went on.

        Args:
            path: Where to write. If the save fails, an old file there is left whole.
            extra: The rest of your run, such as a replay buffer, counters and a generator's state.
                It may nest dicts, lists and tuples of arrays, nets, numbers, text and None.
                `Trainer.load(path).extra` gives it back.
        """
        from mlpfit.training import checkpoint  # A program that saves none does not load it.

        engine = self._engine
        with settings.for_running(), engine.placement.together():
            if not engine.placement.is_first:
                return
            if as_path(path).suffix.lower() in _ENDINGS_OF_NETS:
                warn(
                    f"{quote(as_path(path).name)} gets a binary checkpoint, which only mlpfit "
                    "reads. To write the net in the format of that ending, use trainer.net.save."
                )
            state, shuffler = engine.state, self._shuffler_now()
            content = checkpoint.encode(
                engine.nets(self._nets, state),
                engine.rule,
                engine.read(state),
                shuffler,
                self.history,
                self._measured,
                extra,
            )
            write_atomically(path, content)

    @classmethod
    def load(cls, path: FilePath, **options: Any) -> "Trainer[PyTree]":
        """Resume from a checkpoint. It holds no code, so pass your functions again.

        Args:
            path: A file that `Trainer.save` wrote.
            **options: Options of `Trainer`, such as `objective`, a schedule as `lr`, or `devices`.
                They override the stored ones, and a dict overrides only the parts that it names.
                If the tree has containers other than dicts, lists and tuples, pass one of the
                same structure as `net`.
        """
        from mlpfit.training import checkpoint

        with place(options.get("devices")).together():
            saved = checkpoint.read(path, options)
        trainer = cls(saved.nets, **saved.options)
        engine = trainer._engine
        with settings.for_running():
            if saved.was_divided and not engine.rule.is_divided and engine.rule.is_elementwise:
                engine.divide()
            saved.check_parts(engine.rule.trained_parts(trainer._nets))
            engine.check_takes_new_rates(saved.has_new_rate)
            engine.write_state(saved.fill(engine.read(engine.state), engine.rule))
        trainer._shuffler, trainer._history = saved.shuffler, saved.history
        trainer._measured, trainer._extra = saved.measured, saved.extra
        return trainer

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Trainer cannot be pickled or copied. Use its save, or pickle its net.")

    def __repr__(self) -> str:
        return f"<Trainer of {self._nets!r} after {self.updates} updates>"

    @cached_property
    def _searches_line(self) -> bool:
        return searches_line(self._engine.rule, self._schema.models)

    def _scaled(self, nets: PyTree, source: DataSource) -> tuple[PyTree, Measurement | None]:
        """The nets after a fit's `scale` and `scale_targets`, and what the former has measured."""
        options, measured = source.options, self._measured
        if options.scale is None and options.scale_targets is None:
            return nets, measured
        scaling.check_has_loss(source)
        new = old = self._only_net("fit")._replace(encoding=nets._encoding)
        if options.scale is not None:
            asked = Measurement.of(options.scale, source, fold=0)
            new = scaling.for_inputs(old, asked, source, 0, measured, self.updates)(old)
            measured = measured if new is old else asked
        if options.scale_targets is not None:
            units = scaling.measure_targets(options.scale_targets, old, source, fold=0)
            new = scaling.for_targets(old, units, source, 0, self.updates)(new)
        return nets if new is old else new, measured

    def _adapt_state_to(self, net: Net) -> None:
        """For a net that `_scaled` has given."""
        old, engine = self._only_net("fit"), self._engine
        units, old_units = net._encoding.units, old._encoding.units
        if net.weights is not old.weights or (units.outputs and not old_units.outputs):
            engine.restart(net)  # The moments are those of other weights, or of another loss.
        elif units != old_units:
            models = as_models(net, engine.rule.objective)
            engine.replace_models(*engine.placement.from_first((models, units_of(net))))

    def _go_on_from(self, nets: PyTree, models: PyTree) -> None:
        """Take on other weights, and any other scaling, with the same optimizer state."""
        engine = self._engine
        before, after = ([n._encoding.units for n in nets_in(t)] for t in (self._nets, nets))
        units = None if before == after else units_of(nets)
        engine.replace_models(*engine.placement.from_first((models, units)))
        encoding = encoding_of(nets)
        if encoding.scaling != self._schema.encoding.scaling:
            self._measured = None
        self._nets, self._schema = nets, self._schema.with_encoding(encoding)
        self._snapshot = None, None

    def _named_by(self, schema: Schema) -> PyTree:
        """The nets, with any names that the schema has learnt from a call's data."""
        if schema is self._schema:
            return self._nets
        return self._nets._replace(encoding=schema.encoding)

    def _take_on(self, nets: PyTree, schema: Schema) -> None:
        """Keep the names or the scaling that a call has given the nets."""
        if nets is not self._nets:
            self._nets, self._schema, self._snapshot = nets, schema, (None, None)

    def _shuffler_now(self) -> Shuffler:
        shuffler, ledger = self._shuffler, self._running
        return shuffler if ledger is None else shuffler.after(ledger.epochs_shuffled(0))

    def _update(
        self,
        update: Callable[[Schema, Given, PyTree], Info],
        schema: Schema,
        given: Given,
        context: PyTree,
    ) -> Info:
        with running(self._lock):
            info = update(schema, given, context)
            if schema is not self._schema:
                self._take_on(self._named_by(schema), schema)
        return info

    def _only_net(self, method: str) -> Net:
        net = self.net
        if not isinstance(net, Net):
            raise InputError(f"This trainer holds a tree. Pick a net: trainer.net[...].{method}.")
        return net
