"""Updates on batches that the caller brings: `Trainer.step` and `Trainer.step_many`.

Each starts the update, checks the values meanwhile, and adopts the result only if they were
sound. It waits for that result, after which the call has let go of the caller's arrays.
"""

from collections.abc import Callable

import jax
import numpy as np

from mlpfit.base.errors import DivergedError
from mlpfit.base.types import AnyArray, Doubles, Floats, Indices, PyTree
from mlpfit.core.learning import Info
from mlpfit.core.objectives import Tallies
from mlpfit.training.compiling import Program
from mlpfit.training.engine import Engine, diverged
from mlpfit.training.feed.feeds import Chunk
from mlpfit.training.feed.fields import Arrays
from mlpfit.training.feed.schedule import bucket
from mlpfit.training.programs import ChunkResult


def step(engine: Engine, batch: Arrays, check_values: Callable[[], None], context: PyTree) -> Info:
    rows = len(next(iter(batch.values())))
    batch = _pad(batch, axis=0, size=_width(engine, rows))
    result = engine.step(engine.placement.put_rows(batch, axis=0), rows, context)
    check_values()
    (tallies, residuals, by_row), finite = result.measured.fetch()
    if not finite:
        raise _diverged(engine, result)
    engine.adopt(result)

    metrics: dict[str, float | Floats]
    if engine.rule.objective.metrics:
        as_steps = {key: tally[None] for key, tally in tallies.items()}
        metrics = {key: float(each[0]) for key, each in _metrics(engine, as_steps, rows).items()}
    else:  # Each tally is its own figure, which spares an RL loop the arithmetic.
        metrics = {key: float(tally) for key, tally in tallies.items() if key != "loss"}
    if by_row:
        metrics |= {key: values.copy() for key, values in by_row.items()}
    if residuals is not None:
        residuals = residuals[:rows].copy()
    return Info(float(tallies["loss"]), residuals, metrics, finite=True)


def step_many(
    engine: Engine, batches: Arrays, check_values: Callable[[], None], context: PyTree
) -> Info:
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
