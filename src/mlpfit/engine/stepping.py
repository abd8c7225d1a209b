"""Updates on batches that the caller brings: `Trainer.step` and `Trainer.step_many`.

Each starts the update, checks the values meanwhile, and adopts the result only if they were
sound. It waits for that result, after which the call has let go of the caller's arrays.
"""

import numpy as np

from mlpfit.base.errors import DivergedError
from mlpfit.base.types import AnyArray, Doubles, Indices, PyTree
from mlpfit.core.learning import Info
from mlpfit.core.objectives import Tallies
from mlpfit.data.batching import bucket, padded_width
from mlpfit.data.feeds import Batches, Chunk
from mlpfit.data.schema import Unverified
from mlpfit.engine.engine import Engine, finite_steps
from mlpfit.engine.programs import ChunkResult

ADVICE = "The trainer keeps its last finite state. Try a lower lr, clip_norm, or scaled data."


def step(engine: Engine, given: Unverified, context: PyTree) -> Info:
    rows = len(next(iter(given.arrays.values())))
    batch = _pad(given.arrays, axis=0, size=_width(engine, rows))
    result = engine.step(engine.placement.put_rows(batch, axis=0), rows, context)
    given.check_values()
    (tallies, residuals), finite = result.measured.fetch()
    if not finite:
        raise _diverged(engine)
    engine.adopt(result)

    metrics = {}
    if len(tallies) > 1:  # There is more than the loss.
        as_steps = {key: tally[None] for key, tally in tallies.items()}
        metrics = {key: float(each[0]) for key, each in _metrics(engine, as_steps, rows).items()}
    if residuals is not None:
        residuals = residuals[:rows].copy()
    return Info(float(tallies["loss"]), residuals, metrics, finite=True)


def step_many(engine: Engine, given: Unverified, context: PyTree) -> Info:
    steps, rows = next(iter(given.arrays.values())).shape[:2]
    chunk = _as_chunk(engine, given.arrays, steps, rows)
    result = engine.steps(chunk, context)
    given.check_values()
    (tallies, residuals), finite = result.measured.fetch()
    if not finite:
        _keep_finite_steps(engine, chunk, context)
        raise _diverged(engine)
    engine.adopt(result)

    tallies = {key: values[:steps] for key, values in tallies.items()}
    if residuals is not None:
        residuals = residuals[:steps, :rows].copy()
    return Info(tallies["loss"].copy(), residuals, _metrics(engine, tallies, rows), finite=True)


def _as_chunk(engine: Engine, arrays: dict[str, AnyArray], steps: int, rows: int) -> Chunk:
    capacity = bucket(steps)
    if engine.placement.accelerated and steps < bucket(1):
        capacity = steps  # Empty steps cost a CPU nothing, but a fixed loop runs them.
    batches = _pad(arrays, axis=1, size=_width(engine, rows))
    batches = _pad(batches, axis=0, size=capacity)
    counts: AnyArray = np.zeros((1, capacity), np.int32)
    counts[0, :steps] = rows
    return Chunk(Batches(engine.placement.put_rows(batches, axis=1)), counts)


def _keep_finite_steps(engine: Engine, chunk: Chunk, context: PyTree) -> None:
    def replay(steps: Indices) -> ChunkResult:
        return engine.steps(chunk.first_steps(steps), context)

    sound = finite_steps(engine, replay, chunk.steps, was_finite=np.array([False]))
    engine.adopt(replay(sound))
    chunk.batches.reclaim()  # They may be the caller's own arrays.


def _width(engine: Engine, rows: int) -> int:
    if not engine.objective.allows_padding:
        return rows
    return padded_width(bucket(rows), len(engine.placement.devices))


def _pad(batch: dict[str, AnyArray], axis: int, size: int) -> dict[str, AnyArray]:
    """Repeat the last entry along `axis` up to that size."""
    length = next(iter(batch.values())).shape[axis]
    if length == size:
        return batch
    index = np.minimum(np.arange(size), length - 1)
    return {name: values.take(index, axis=axis) for name, values in batch.items()}


def _metrics(engine: Engine, tallies: Tallies, rows: int) -> dict[str, Doubles]:
    """The metrics of each step, from tallies `(steps, ...)`. Each step counts as an epoch."""
    as_epochs = {key: values[:, None].astype(float) for key, values in tallies.items()}
    figures = engine.objective.figures(as_epochs, np.full(as_epochs["loss"].shape, rows))
    return {key: values for key, values in figures.items() if key != "loss"}


def _diverged(engine: Engine) -> DivergedError:
    number = int(engine.read_state().step) + 1
    return DivergedError(f"Training reached NaN or infinity in step {number}. {ADVICE}")
