"""Passes over data that train nothing: validation, `Trainer.evaluate` and `Trainer.predict`."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from mlpfit.base import forks
from mlpfit.base.arrays import FINITE, FLOAT32, is_shards
from mlpfit.base.types import DataLike, Doubles, Floats, Indices, PyTree
from mlpfit.core.packing import Packed
from mlpfit.net.net import Net
from mlpfit.net.rows import has_names
from mlpfit.training.devices import place, running
from mlpfit.training.engine import Engine
from mlpfit.training.feed.feeds import Feed, Resident, overlap
from mlpfit.training.feed.fields import Dataset, Field, Intake, as_data
from mlpfit.training.feed.schedule import BatchSchedule, padded_width
from mlpfit.training.history import PendingTallies
from mlpfit.training.states import PackedState

Scoring = list[tuple[Packed, Indices, int]]
"""The tallies of each chunk, which may still be being computed, with its rows and its steps."""
_CPU_ROWS, _DEVICE_ROWS = 256, 4096
MIN_PREDICTED_ROWS = 1024
_MIN_PRODUCTS = 5e7
"""Below this many multiplications, the host is done before the device would have its input."""
_BLOCK_BYTES = 2**28
"""The memory of an accelerator for a block's inputs and the values of two layers."""
_SMALL_BLOCK_ROWS = 2**14


class Scorer:
    """A way to score each of an engine's members on its own rows of the same fields, every one."""

    def __init__(
        self, engine: Engine, data: Sequence[Dataset], batch_size: int, resident: Resident
    ) -> None:
        placement, width = engine.placement, None
        if engine.rule.objective.allows_padding:  # Batches then change no figure: take fast ones.
            is_wide = placement.accelerated and not engine.stacked
            batch_size = _DEVICE_ROWS if is_wide else _CPU_ROWS
            width = padded_width(len(data[0].rows), batch_size, len(placement.devices))
        self._engine, self._schedule = engine, BatchSchedule(data, batch_size, width)
        self._capacities = self._schedule.capacities(1, engine.weights, placement)
        self._feed = Feed(
            self._schedule, placement, resident, engine.kernel, stacked=engine.stacked
        )

    def start(self, state: PackedState, context: PyTree) -> Scoring:
        """Set the device to work on a state, which may itself not be ready yet."""
        return [
            (self._engine.score(state, chunk, context), chunk.rows, chunk.steps)
            for chunk in self._feed.chunks(self._schedule.spans(1, self._capacities))
        ]

    def finish(self, started: Scoring) -> dict[str, Doubles]:
        """Wait for the figures. Each has one value a member."""
        tally = PendingTallies(self._engine.rule.objective)
        for tallies, rows, steps in started:
            tally.add(self._engine.fetch(tallies), rows, steps)
        return {key: values[:, 0] for key, values in tally.take(1, tally.steps).items()}


def evaluate(engine: Engine, data: Dataset, context: PyTree, batch_size: int) -> dict[str, float]:
    """What `Trainer.evaluate` gives for a lone member."""
    placement, rows = engine.placement, len(data.rows)
    placement.require_same(rows=rows, batch_size=batch_size)
    scorer = Scorer(engine, [data], batch_size, Resident(placement))
    scores = scorer.finish(scorer.start(engine.state, placement.put_all(context)))
    figures = {key: float(value) for key, (value,) in scores.items()}
    figures = {"loss": figures["loss"], "rows": rows, **figures}
    accuracies = [metric.key for metric in engine.rule.objective.metrics if metric.is_accuracy]
    if accuracies:
        correct = figures[accuracies[0]] * int(data.counting().sum())
        is_whole = abs(correct - round(correct)) < 1e-3  # Several labels can be half right.
        figures["correct"] = round(correct) if is_whole else correct
    return figures


def predict(engine: Engine, net: Net, x: DataLike) -> Floats:
    """What `net.predict` gives, where `net` is the engine's model as it is now.

    An accelerator computes a large batch.
    """
    if not engine.placement.accelerated or forks.has_inherited_jax() or has_names(x):
        return net.predict(x)
    with running():
        placement, sharded = place(engine.placement.local_devices[0]), is_shards(x)
        if not sharded:
            x = as_data(x, "x", placement)
        field = Field.of(x, "x", placement, sharded=sharded)
        inputs, *_, outputs = net.sizes
        leading_axes = field.shape[:-1]
        rows = math.prod(leading_axes)
        products = rows * sum(kernel.size for kernel, _ in net.weights)
        if field.shape[-1:] != (inputs,) or rows < MIN_PREDICTED_ROWS or products < _MIN_PRODUCTS:
            return net.predict(x)
        if len(leading_axes) > 1:
            field = Field.of(x.reshape(rows, inputs), "x", placement, sharded=False)
        field = field.taken_in(Intake(FINITE, net._encoding.scaling), (inputs,))

        # A net has two sizes of block, so it is compiled at most twice.
        large = max(1, _BLOCK_BYTES // (FLOAT32.itemsize * (inputs + 2 * max(net.sizes[1:]))))
        small = min(large, _SMALL_BLOCK_ROWS)
        block_rows = small if rows <= max(small, large // 4) else large
        schedule = BatchSchedule([Dataset({"x": field}, range(rows))], block_rows, block_rows)
        is_on_device = any(isinstance(shard.array, jax.Array) for shard in field.shards)
        feed = Feed(
            schedule, placement, Resident(placement) if is_on_device else None, stacked=False
        )
        chunks = feed.chunks(schedule.spans(1, capacities=[1]))
        out, start = np.empty((rows, outputs), np.float32), 0
        for chunk, result in overlap(chunks, engine.predictor(), ahead=True):
            count = chunk.rows[0, 0]
            out[start : start + count] = np.asarray(result)[0, :count]
            start += count
        return out.reshape(*leading_axes, outputs)
