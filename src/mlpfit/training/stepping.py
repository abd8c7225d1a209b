"""Updates on batches that the caller brings: `Trainer.step` and `Trainer.step_many`.

Each starts the update, checks the values meanwhile, and adopts the result only if they were
sound. It waits for that result, after which the call has let go of the caller's arrays.
"""

from collections.abc import Callable, Hashable, Iterable
from time import perf_counter
from typing import NamedTuple

import jax
import numpy as np

from mlpfit.base.errors import DivergedError
from mlpfit.base.types import AnyArray, Doubles, Floats, Indices, PyTree
from mlpfit.core.learning import Info
from mlpfit.core.objectives import Tallies
from mlpfit.kernel.library import give_way
from mlpfit.training.compiling import Program
from mlpfit.training.engine import Engine, diverged
from mlpfit.training.feed.feeds import Chunk
from mlpfit.training.feed.fields import Arrays, Intake
from mlpfit.training.feed.schedule import bucket
from mlpfit.training.feed.source import Given, Schema
from mlpfit.training.programs import ChunkResult

_MOST_SHORTCUTS = 16
_LONGEST_POLL = 500e-6
"""In seconds. A longer step may have a use for the core, and a sleep costs it little."""


class _Shortcut(NamedTuple):
    """What a step has settled for all batches of its kind."""

    schema: Schema
    intakes: dict[str, Intake]
    """In the order that the program takes the fields."""
    rows: int
    width: int
    start: Callable[[Iterable[AnyArray]], ChunkResult | None]


class Stepper:
    """The lone steps of an engine.

    A small net's update takes less time than the Python that leads up to it. So a batch of NumPy
    arrays whose names, shapes and dtypes have been met before takes a short cut to the program.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._shortcuts: dict[Hashable, _Shortcut] = {}
        self._may_poll = engine.kernel is not None and engine.kernel.threads > 1
        self._polls = False

    def __call__(self, schema: Schema, given: Given, context: PyTree) -> Info:
        kind = _kind_of(given) if context is None else None
        shortcut = self._shortcuts.get(kind)
        if shortcut and shortcut.schema is schema:
            _, intakes, rows, width, start = shortcut
            batch = {name: own.convert(given[name]) for name, own in intakes.items()}
            if result := start((batch if rows == width else _pad(batch, 0, width)).values()):
                for name, values in given.items():
                    intakes[name].prepare(values, name)
                return self._finish(result, rows)

        engine, placement = self._engine, schema.placement
        batch, check_values, context = _taken_in(schema, given, context, stacked=False)
        rows = len(next(iter(batch.values())))
        width = _width(engine, rows)
        batch = _pad(batch, axis=0, size=width)
        result = engine.step(placement.put_rows(batch, axis=0), rows, context)
        check_values()
        if kind and len(placement.devices) == 1:
            if len(self._shortcuts) >= _MOST_SHORTCUTS:
                self._shortcuts.clear()
            intakes = {name: schema.intake(name, given[name].dtype) for name in sorted(given)}
            start = engine.step_again(batch, rows, result.state)
            self._shortcuts[kind] = _Shortcut(schema, intakes, rows, width, start)
        return self._finish(result, rows)

    def _finish(self, result: ChunkResult, rows: int) -> Info:
        engine, deadline = self._engine, perf_counter() + _LONGEST_POLL
        # Waking this thread would take half as long as a small update, so it does not go to sleep.
        is_ready = result.measured.arrays[0].is_ready
        while self._polls and not is_ready() and perf_counter() < deadline:
            give_way()
        (tallies, residuals, by_row), finite = result.measured.fetch()
        self._polls = self._may_poll and perf_counter() < deadline
        if not finite:
            raise _diverged(engine, result)
        engine.adopt(result)

        metrics: dict[str, float | Floats]
        if engine.rule.objective.metrics:
            as_steps = {key: tally[None] for key, tally in tallies.items()}
            metrics = {key: float(own[0]) for key, own in _metrics(engine, as_steps, rows).items()}
        else:  # Each tally is its own figure, which spares an RL loop the arithmetic.
            metrics = {key: float(tally) for key, tally in tallies.items() if key != "loss"}
        if by_row:
            metrics |= {key: values.copy() for key, values in by_row.items()}
        if residuals is not None:
            residuals = residuals[:rows].copy()
        return Info(float(tallies["loss"]), residuals, metrics, True)


def _kind_of(given: Given) -> Hashable:
    """None unless all the fields are NumPy arrays of numbers."""
    kind: list[Hashable] = []
    for name, values in given.items():
        if type(values) is not np.ndarray or values.dtype.kind not in "fiub":
            return None
        kind += name, values.shape, values.dtype
    return tuple(kind)


def _taken_in(
    schema: Schema, given: Given, context: PyTree, *, stacked: bool
) -> tuple[Arrays, Callable[[], None], PyTree]:
    with schema.placement.together():
        return *schema.batch(given, stacked=stacked), schema.context(context)


def step_many(engine: Engine, schema: Schema, given: Given, context: PyTree) -> Info:
    batches, check_values, context = _taken_in(schema, given, context, stacked=True)
    steps, rows = next(iter(batches.values())).shape[:2]
    # Only a fixed loop runs its empty steps, so only that is worth compiling for a few steps.
    capacity = steps if engine.placement.needs_fixed_loops and steps < bucket(1) else bucket(steps)
    batches = _pad(_pad(batches, axis=1, size=_width(engine, rows)), axis=0, size=capacity)
    counts: AnyArray = np.zeros((1, capacity), np.int32)
    counts[0, :steps] = rows
    chunk, planned = Chunk(engine.placement.put_rows(batches, 1), counts, steps), np.array([steps])

    def train(first_steps: Indices) -> ChunkResult:
        return engine.train(engine.state, chunk, first_steps, context, by_row=True)

    result = train(planned)
    check_values()
    (tallies, residuals, by_row), finite = result.measured.fetch()
    if not finite:  # The steps before the one that diverged are kept.
        sound = engine.finite_steps(train, planned, was_finite=np.array([False]))
        failed = train(sound + 1)
        engine.adopt(train(sound))
        chunk.reclaim()  # Its arrays may be the caller's own.
        raise _diverged(engine, failed)
    engine.adopt(result)

    tallies = {key: values[:steps] for key, values in tallies.items()}
    if residuals is not None:
        residuals = residuals[:steps, :rows].copy()
    metrics = _metrics(engine, tallies, rows)
    metrics |= {key: values[:steps].copy() for key, values in (by_row or {}).items()}
    return Info(tallies["loss"].copy(), residuals, metrics, finite=True)


def _width(engine: Engine, rows: int) -> int:
    if not engine.rule.objective.allows_padding:
        return rows
    width = bucket(rows)
    return width + -width % len(engine.placement.devices)


def _pad(batch: Arrays, axis: int, size: int) -> Arrays:
    """Repeat the last entry along `axis` up to that size."""
    length = next(iter(batch.values())).shape[axis]
    if length == size:
        return batch
    on_device = {name: values for name, values in batch.items() if isinstance(values, jax.Array)}
    on_host = {name: values for name, values in batch.items() if name not in on_device}
    padded = _repeat_last(on_host, axis, length, size)
    if on_device:
        padded |= _repeat_last_on_device(on_device, axis=axis, length=length, size=size)
    return padded


def _repeat_last(batch: Arrays, axis: int, length: int, size: int) -> Arrays:
    index = np.minimum(np.arange(size), length - 1)
    return {name: values.take(index, axis=axis, mode="clip") for name, values in batch.items()}


_repeat_last_on_device = Program(_repeat_last)


def _metrics(engine: Engine, tallies: Tallies, rows: int) -> dict[str, Doubles]:
    """The metrics of each step, from tallies `(steps, ...)`. Each step counts as an epoch."""
    as_epochs = {key: values[:, None].astype(float) for key, values in tallies.items()}
    figures = engine.rule.objective.figures(as_epochs, np.full(as_epochs["loss"].shape, rows))
    return {key: values for key, values in figures.items() if key != "loss"}


def _diverged(engine: Engine, failed: ChunkResult) -> DivergedError:
    updates = engine.state.fetch_step()
    where = f"step {updates + 1}{engine.blamed_parts(failed)}"
    return diverged(f"Training reached NaN or infinity in {where}", updates)
