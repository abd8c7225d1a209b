"""`Trainer`: a net, its optimizer state and its random state."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mlpfit.base import forks as backend
from mlpfit.base.checks import whole
from mlpfit.base.errors import DivergedError, InputError
from mlpfit.base.files import write_atomically
from mlpfit.base.types import FilePath, Floats
from mlpfit.core import learning
from mlpfit.core.learning import Info, Schedule
from mlpfit.core.losses import Loss
from mlpfit.core.optimizers import Optimizer
from mlpfit.data import hosts
from mlpfit.data.datasets import Dataset, hold_out, weigh_classes
from mlpfit.data.feeds import Resident
from mlpfit.data.placement import cores, memory_advice, place
from mlpfit.data.schema import Schema
from mlpfit.data.shuffling import Shuffler
from mlpfit.engine import predicting, stepping
from mlpfit.engine.engine import Engine
from mlpfit.engine.programs import PackedState
from mlpfit.engine.scoring import Scorer
from mlpfit.net.net import Net
from mlpfit.net.summary import Summary
from mlpfit.training import checkpoint, interrupts, trees
from mlpfit.training.fit_options import FitOptions
from mlpfit.training.history import History, Status
from mlpfit.training.member import Member
from mlpfit.training.run import Run
from mlpfit.training.seeds import streams


class Trainer:
    """Trains a net, and carries on from where it was at every call.

    >>> import mlpfit
    >>> trainer = Trainer(mlpfit.init([2, 16, 1], seed=0), lr=0.01, seed=0)
    >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    >>> trainer.fit(x, y, epochs=5000, target_loss=0.005).stop_reason
    'target_loss'

    Args:
        net: A `Net`, a `Model` or MlpJson. With `objective`, any pytree of those and of arrays.
        optimizer: A name, `{"name": ..., argument: value}`, an optax factory such as
            `optax.adamw`, or a ready optax transformation.
        lr: The learning rate, or an optax schedule counted in updates. By default the optimizer's.
        loss: A name, or a function `(y_true, y_pred)` that gives one value a row.
        metrics: Names or functions like `loss`, reported and not trained on.
        objective: In place of `loss`, a function `(models, batch, context, key)` that gives a
            scalar, or a scalar and a dict of scalar metrics. `model(x, key=key)` applies dropout.
        clip_norm: The largest norm that the gradient, taken over all weights, may have.
        seed: Decides shuffling, dropout and an objective's keys. None draws a fresh one.
        devices: A JAX device, a platform's name or a list of devices to split batches over.
        precision: `"highest"`, or for faster training on accelerators `"tf32"` or `"bfloat16"`.
    """

    def __init__(
        self,
        net: Any,
        *,
        optimizer: Optimizer = "adam",
        lr: float | Schedule | None = None,
        loss: Loss = "mse",
        metrics: Sequence[Loss] = (),
        objective: Callable[..., Any] | None = None,
        clip_norm: float | None = None,
        seed: int | None = None,
        devices: Any = None,
        precision: str = "highest",
    ) -> None:
        placement = place(devices)
        with hosts.together(placement):
            learner = learning.learner(
                optimizer=optimizer,
                lr=lr,
                loss=loss,
                metrics=metrics,
                objective=objective,
                clip_norm=clip_norm,
                precision=precision,
            )
            self._nets = trees.as_net(net) if objective is None else trees.as_nets(net)
            key, shuffle_seed = streams(seed)
        models = trees.as_models(self._nets)
        hosts.require_same(placement, weights=sum(leaf.size for leaf in jax.tree.leaves(models)))
        models, key, shuffle_seed = hosts.from_first(placement, (models, key, shuffle_seed))
        with memory_advice():
            self._engine = Engine(
                [(learner, models, key)], placement, stacked=False, threads=cores()
            )
        self._schema = Schema(learner._objective, models, placement, trees.encoding_of(self._nets))
        self._shuffler = Shuffler(shuffle_seed.tolist())
        self._history = History({"loss": []}, None)
        self._running: Member | None = None
        self._snapshot: tuple[PackedState | None, Any] = (None, None)
        self._training = _Exclusive()

    @property
    def net(self) -> Any:
        """The `Net` as it is now, or the tree of nets and arrays. Training does not change it."""
        state, nets = self._snapshot
        if state is not self._engine.state:
            state = self._engine.state
            nets = trees.snapshot(self._nets, state.model.fetch())
            self._snapshot = state, nets
        return nets if isinstance(nets, Net) else jax.tree.map(lambda leaf: leaf, nets)

    @property
    def model(self) -> Any:
        """The `Model` as it is now, or the tree of models and arrays, on the trainer's devices."""
        if self._schema.encoding.scaling:
            return self.net.to_flax()
        return self._engine.programs.unpack(self._engine.state.model)

    @property
    def kernel(self) -> str:
        """What computes the layers: the CPU kernel's `"avx512"`, `"avx2"` or `"neon"`, or `"xla"`.

        The variable `MLPFIT_KERNEL` picks one as a trainer is made. From the first update on, this
        tells what the latest one ran on. The reason for `"xla"` goes to the logger `mlpfit`, at
        level INFO.
        """
        return self._engine.kernel_name

    @property
    def history(self) -> History:
        """The latest run's history, even if it was interrupted or is still going."""
        running = self._running
        return self._history if running is None else running.history()

    @property
    def lr(self) -> float | Schedule | None:
        """The learning rate or its schedule. Setting a new number compiles nothing."""
        return learning.lr_of(self._engine.learner)

    @lr.setter
    def lr(self, lr: float | Schedule) -> None:
        self._engine.use(learning.with_lr(self._engine.learner, lr))

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int,
        batch_size: int = 256,
        shuffle: bool = True,
        drop_last: bool | None = None,
        sample_weight: Any = None,
        class_weight: Mapping[Any, float] | Sequence[float] | None = None,
        action: Any = None,
        context: Any = None,
        scale: Any = None,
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
    ) -> History:
        """Train for up to `epochs` passes over the data.

        Args:
            x: `(rows, in)` as lists, an array, a memory-mapped array or a list of such shards.
                Or a table if the net names its inputs. Or, with no `y`, records, or a dict of
                all the fields, which is what an objective takes.
            y: `(rows, out)`. It may be `(rows,)` for one output, the sparse loss or `action`.
            drop_last: Skip each epoch's short batch. By default only an objective does.
            sample_weight: Multiplies each row's loss. The mean still divides by the rows.
            class_weight: The same by class, for the training rows only.
            action: The one output of each row that is trained.
            context: A pytree of numbers for the objective. New values compile nothing.
            scale: For a new net: `"standard"`, `"min_max"`, or one of them or None an input. The
                first fit measures the training rows, and from then on the net scales raw inputs.
            validation_data: `(x, y)`, `(x, y, sample_weight)`, records or a dict of fields.
            validation_split: The share of rows, taken from the end, to validate on.
            patience: Stop after this many epochs without a lower `val_loss`. However the run
                stops, weights and optimizer then go back to the best epoch.
            target_loss: Stop at the first epoch whose training loss is at most this.
            timeout: Stop after about this many seconds, compiling included.
            callback: Given a `Status` every `callback_every` epochs. Returning True stops the run.
            log: Print a line every `log_every` epochs, or pass it to this function.
            progress: Show a bar. By default only on an interactive run of over a second.
        """
        arguments, started = dict(locals()), time.monotonic()
        engine, placement = self._engine, self._engine.placement
        with self._training:
            with hosts.together(placement):
                options = FitOptions.pick(arguments)
                schema = self._schema.with_keys_of(x)
                given = schema.name_fields(x, y, action=action, sample_weight=sample_weight)
                data = Dataset.whole(schema.fields(given))
                if scale is not None and schema.encoding.scaling is None:
                    rows = hold_out(schema, data, None, validation_split)[0].rows
                    schema = schema.with_scaling(scale, given.get("x"), len(rows))
                    data = Dataset.whole(schema.fields(given))
                data, validation = hold_out(schema, data, validation_data, validation_split)
                data = Dataset(weigh_classes(schema, data.fields, class_weight), data.rows)
                context = schema.context(context)
                member = Member(
                    schema.objective,
                    data,
                    validation,
                    self._shuffler,
                    options,
                    len(placement.devices),
                )
            hosts.require_same(
                placement,
                rows=len(data.rows),
                validation_rows=len(validation.rows) if validation else 0,
                epochs=options.epochs,
                batch_size=options.batch_size,
                callback_every=options.callback_every if options.callback else 0,
            )
            resident = Resident(placement)
            run = Run(engine, [member], options, context, resident, started, lambda _: self.net)
            self._run(run, schema)
        if member.divergence:
            raise DivergedError(f"{member.divergence}. {stepping.ADVICE}")
        return self._history

    async def fit_async(self, x: Any, y: Any = None, **options: Any) -> History:
        """`fit` in a thread, where its callback runs too. Cancelling keeps the updates made."""
        return await interrupts.in_thread(lambda: self.fit(x, y, **options))

    def step(
        self,
        x: Any,
        y: Any = None,
        *,
        action: Any = None,
        sample_weight: Any = None,
        context: Any = None,
    ) -> Info:
        """Make one update on one batch, given as to `fit`.

        The result has `loss`, `metrics` and `residuals`, all from before the update.
        """
        given = self._schema.name_fields(x, y, action=action, sample_weight=sample_weight)
        return self._update(stepping.step, given, context)

    def step_many(
        self,
        xs: Any,
        ys: Any = None,
        *,
        action: Any = None,
        sample_weight: Any = None,
        context: Any = None,
    ) -> Info:
        """Make one update for each of K batches `(K, rows, ...)` in one compiled call.

        The result is `step`'s, with a first axis of K.
        """
        given = self._schema.name_fields(xs, ys, action=action, sample_weight=sample_weight)
        return self._update(stepping.step_many, given, context)

    def predict(self, x: Any) -> Floats:
        """`self.net.predict(x)`, but on the device when the batch is large."""
        state, net = self._snapshot
        if state is not self._engine.state or type(net) is not Net:  # Spares an RL loop two calls.
            net = self._only_net("predict")
        if type(x) is np.ndarray and x.size < predicting.MIN_ROWS:
            return net.predict(x)
        return predicting.predict(self._engine, net, x)

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        *,
        action: Any = None,
        sample_weight: Any = None,
        context: Any = None,
        batch_size: int = 256,
    ) -> dict[str, float]:
        """The `loss`, the number of `rows` and the metrics, with `correct` beside an accuracy.

        Every row counts. Dropout and penalties are left out. `batch_size` matters only to an
        objective, which sees the data in batches of that size.
        """
        backend.claim()
        schema, placement = self._schema, self._engine.placement
        with hosts.together(placement):
            given = schema.name_fields(x, y, action=action, sample_weight=sample_weight)
            data, context = Dataset.whole(schema.fields(given)), schema.context(context)
            batch_size = whole(batch_size, "batch_size")
        hosts.require_same(placement, rows=(rows := len(data.rows)), batch_size=batch_size)
        with memory_advice():
            (figures,) = Scorer(self._engine, [data], batch_size, Resident(placement))(context)
        figures = {"loss": figures["loss"], "rows": rows, **figures}
        for metric in getattr(schema.objective, "metrics", ()):
            if metric.is_accuracy:
                correct = figures[metric.key] * rows  # A row of several labels can be half right.
                is_whole = abs(correct - round(correct)) < 1e-3
                figures.setdefault("correct", round(correct) if is_whole else correct)
        return figures

    def summary(self) -> Summary:
        return self._only_net("summary").summary()

    def save(self, path: FilePath) -> None:
        """Write a checkpoint atomically. Training resumed from it gives the same bytes."""
        engine = self._engine
        with hosts.together(engine.placement):
            if hosts.is_first(engine.placement):
                content = checkpoint.encode(
                    self._nets, engine.learner, engine.read_state(), self._shuffler, self.history
                )
                write_atomically(path, content)

    @classmethod
    def load(cls, path: FilePath, **options: Any) -> "Trainer":
        """Resume from a checkpoint. It holds no code, so functions are passed again.

        `options` are the constructor's, such as `objective=`, `lr=` for a schedule or `devices=`,
        and override the stored ones. `net=` gives the structure of a tree that has containers
        other than dicts, lists and tuples.
        """
        with hosts.together(place(options.get("devices"))):
            saved = checkpoint.read(path, options)
        trainer = cls(saved.nets, **saved.options)
        trainer._engine.write_state(saved.fill(trainer._engine.read_state()))
        trainer._shuffler, trainer._history = saved.shuffler, saved.history
        return trainer

    def __reduce__(self) -> Any:
        raise TypeError("A Trainer cannot be pickled or copied. Use its save, or pickle its net.")

    def __repr__(self) -> str:
        return f"<Trainer of {self._nets!r} after {self._engine.read_state().step} updates>"

    def _use(self, schema: Schema) -> None:
        if schema is not self._schema:
            self._schema, self._nets = schema, self._nets._encoded(schema.encoding)
            self._snapshot = None, None

    def _run(self, run: Run, schema: Schema) -> None:
        before, old_schema = (self._engine.state, self._shuffler.epoch, self._history), self._schema
        self._use(schema)
        (self._running,) = run.members
        try:
            run()
        except InputError:
            # Large data is checked as it is read, so its faults can turn up after some updates.
            if not run.has_called_back:
                self._running = None
                self._engine.state, self._shuffler.epoch, self._history = before
                self._use(old_schema)
            raise
        finally:
            self._history, self._running = self.history, None

    def _update(self, update: Callable[..., Info], given: dict[str, Any], context: Any) -> Info:
        schema, placement = self._schema, self._engine.placement
        with self._training, memory_advice():
            with hosts.together(placement):
                batch = schema.batch(given, stacked=update is stepping.step_many)
                context = schema.context(context)
            return update(self._engine, batch, context)

    def _only_net(self, method: str) -> Net:
        if not isinstance(net := self.net, Net):
            raise InputError(f"This trainer holds a tree. Pick a net: trainer.net[...].{method}.")
        return net


class _Exclusive:
    """Held for the length of a training call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        backend.claim()
        if not self._lock.acquire(blocking=False):
            raise RuntimeError("This trainer is already training. Wait for that call to end.")

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
