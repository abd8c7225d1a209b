"""Updates on batches that the caller brings: `Trainer.step` and `Trainer.step_many`.

Each starts the update, checks the values meanwhile, and adopts the result only if they were
sound. It waits for that result, after which the call has let go of the caller's arrays.
"""

from typing import Any

import jax
import numpy as np

from mlpfit.base.errors import DivergedError
from mlpfit.core.learning import Info
from mlpfit.data.batching import bucket, padded_width
from mlpfit.data.schema import Unverified
from mlpfit.engine.engine import Engine, finite_steps
from mlpfit.engine.programs import Outcome

ADVICE = "The trainer keeps its last finite state. Try a lower lr, clip_norm, or scaled data."


def step(engine: Engine, given: Unverified, context: Any) -> Info:
    rows = len(next(iter(given.arrays.values())))
    batch = engine.placement.put_rows(_pad(given.arrays, 0, _width(engine, rows)), axis=0)
    outcome = engine.programs.step(engine.numbers, engine.state, batch, np.int32(rows), context)
    given.check_values()
    (tallies, residuals), finite = outcome.results.fetch()
    if not finite:
        raise _diverged(engine)
    engine.adopt(outcome)
    metrics = {}
    if len(tallies) > 1:
        figures = _figures(engine, {key: v[None] for key, v in tallies.items()}, rows)
        metrics = {key: float(values[0]) for key, values in figures.items()}
    residuals = None if residuals is None else residuals[:rows].copy()
    return Info(float(tallies["loss"]), residuals, metrics, True)


def step_many(engine: Engine, given: Unverified, context: Any) -> Info:
    steps, rows = next(iter(given.arrays.values())).shape[:2]
    # Empty steps cost a CPU nothing, but a fixed loop runs them.
    capacity = steps if engine.placement.accelerated and steps < 8 else bucket(steps)
    batches = _pad(_pad(given.arrays, 1, _width(engine, rows)), 0, capacity)
    batches = engine.placement.put_rows(batches, axis=1)

    def first(count: Any) -> Outcome:
        counts = np.where(np.arange(capacity) < count, rows, 0).astype(np.int32)
        return engine.programs.steps(engine.numbers, engine.state, batches, counts, context)

    outcome = first(steps)
    given.check_values()
    (tallies, residuals), finite = outcome.results.fetch()
    if not finite:
        sound = finite_steps(lambda n: first(n).results.fetch()[1], np.array(steps), False)
        engine.adopt(jax.block_until_ready(first(sound)))
        raise _diverged(engine)
    engine.adopt(outcome)
    tallies = {key: values[:steps] for key, values in tallies.items()}
    residuals = None if residuals is None else residuals[:steps, :rows].copy()
    return Info(tallies["loss"].copy(), residuals, _figures(engine, tallies, rows), True)


def _width(engine: Engine, rows: int) -> int:
    return padded_width(bucket(rows), len(engine.placement.devices)) if engine.is_padded else rows


def _pad(batch: dict[str, Any], axis: int, size: int) -> dict[str, Any]:
    length = next(iter(batch.values())).shape[axis]
    if length == size:
        return batch
    index = np.minimum(np.arange(size), length - 1)
    return {name: values.take(index, axis=axis) for name, values in batch.items()}


def _figures(engine: Engine, tallies: dict[str, Any], rows: int) -> dict[str, Any]:
    """The metrics of each step, from tallies `(steps, ...)`."""
    alone = {key: values[:, None].astype(float) for key, values in tallies.items()}
    figures = engine.learner._objective.figures(alone, np.full(alone["loss"].shape, rows))
    return {key: values for key, values in figures.items() if key != "loss"}


def _diverged(engine: Engine) -> DivergedError:
    number = int(engine.read_state().step) + 1
    return DivergedError(f"Training reached NaN or infinity in step {number}. {ADVICE}")
