"""Updates on batches that the caller brings: `Trainer.step` and `Trainer.step_many`.

Each starts the update, checks the values meanwhile, and adopts the result only if they were
sound. It waits for that result, after which the call has let go of the caller's arrays.
"""

import jax
import numpy as np

from mlpfit.base.errors import DivergedError
from mlpfit.base.types import AnyArray, Doubles, Floats, Indices, PyTree
from mlpfit.core.learning import Info
from mlpfit.core.objectives import Tallies
from mlpfit.training.compiling import Program
from mlpfit.training.divergence import blamed_parts, diverged, finite_steps
from mlpfit.training.engine import Engine
from mlpfit.training.feed.batching import bucket, padded_width
from mlpfit.training.feed.device_intake import Unverified
from mlpfit.training.feed.feeds import Batches, Chunk
from mlpfit.training.programs import ChunkResult


def step(engine: Engine, given: Unverified, context: PyTree) -> Info:
    rows = len(next(iter(given.arrays.values())))
    batch = _pad(given.arrays, axis=0, size=_width(engine, rows))
    result = engine.step(engine.placement.put_rows(batch, axis=0), rows, context)
    given.check_values()
    (tallies, residuals, by_row), finite = result.measured.fetch()
    if not finite:
        raise _diverged(engine, result)
    engine.adopt(result)

    metrics: dict[str, float | Floats]
    if engine.objective.metrics:
        as_steps = {key: tally[None] for key, tally in tallies.items()}
        metrics = {key: float(each[0]) for key, each in _metrics(engine, as_steps, rows).items()}
    else:  # Each tally is its own figure, which spares an RL loop the arithmetic.
        metrics = {key: float(tally) for key, tally in tallies.items() if key != "loss"}
    if by_row:
        metrics |= {key: values.copy() for key, values in by_row.items()}
    if residuals is not None:
        residuals = residuals[:rows].copy()
    return Info(float(tallies["loss"]), residuals, metrics, finite=True)


def step_many(engine: Engine, given: Unverified, context: PyTree) -> Info:
    steps, rows = next(iter(given.arrays.values())).shape[:2]
    chunk = _as_chunk(engine, given.arrays, steps, rows)
    result = engine.steps(chunk, context)
    given.check_values()
    (tallies, residuals, by_row), finite = result.measured.fetch()
    if not finite:
        raise _diverged(engine, _keep_finite_steps(engine, chunk, context))
    engine.adopt(result)

    tallies = {key: values[:steps] for key, values in tallies.items()}
    if residuals is not None:
        residuals = residuals[:steps, :rows].copy()
    metrics = _metrics(engine, tallies, rows)
    metrics |= {key: values[:steps].copy() for key, values in (by_row or {}).items()}
    return Info(tallies["loss"].copy(), residuals, metrics, finite=True)


def _as_chunk(engine: Engine, arrays: dict[str, AnyArray], steps: int, rows: int) -> Chunk:
    capacity = bucket(steps)
    if engine.placement.needs_fixed_loops and steps < bucket(1):
        capacity = steps  # Only a fixed loop runs empty steps.
    batches = _pad(arrays, axis=1, size=_width(engine, rows))
    batches = _pad(batches, axis=0, size=capacity)
    counts: AnyArray = np.zeros((1, capacity), np.int32)
    counts[0, :steps] = rows
    return Chunk(Batches(engine.placement.put_rows(batches, axis=1)), counts, steps)


def _keep_finite_steps(engine: Engine, chunk: Chunk, context: PyTree) -> ChunkResult:
    """Adopt the steps before the one that diverged, and give the result of that one."""

    def replay(steps: Indices) -> ChunkResult:
        return engine.steps(chunk.first_steps(steps), context)

    sound = finite_steps(engine, replay, np.array([chunk.steps]), was_finite=np.array([False]))
    failed = replay(sound + 1)
    engine.adopt(replay(sound))
    chunk.batches.reclaim()  # They may be the caller's own arrays.
    return failed


def _width(engine: Engine, rows: int) -> int:
    if not engine.objective.allows_padding:
        return rows
    return padded_width(bucket(rows), len(engine.placement.devices))


def _pad(batch: dict[str, AnyArray], axis: int, size: int) -> dict[str, AnyArray]:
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


def _repeat_last(
    batch: dict[str, AnyArray], axis: int, length: int, size: int
) -> dict[str, AnyArray]:
    index = np.minimum(np.arange(size), length - 1)
    return {name: values.take(index, axis=axis, mode="clip") for name, values in batch.items()}


_repeat_last_on_device = Program(_repeat_last)


def _metrics(engine: Engine, tallies: Tallies, rows: int) -> dict[str, Doubles]:
    """The metrics of each step, from tallies `(steps, ...)`. Each step counts as an epoch."""
    as_epochs = {key: values[:, None].astype(float) for key, values in tallies.items()}
    figures = engine.objective.figures(as_epochs, np.full(as_epochs["loss"].shape, rows))
    return {key: values for key, values in figures.items() if key != "loss"}


def _diverged(engine: Engine, failed: ChunkResult) -> DivergedError:
    where = f"step {engine.read_step() + 1}{blamed_parts(engine, failed)}"
    return diverged(engine, f"Training reached NaN or infinity in {where}")
