"""Passes over data that train nothing: validation, `Trainer.evaluate` and `Trainer.predict`."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from mlpfit.base import forks
from mlpfit.base.arrays import FINITE, FLOAT32, is_shards
from mlpfit.base.types import AnyArray, DataLike, Doubles, Floats, Indices, PyTree
from mlpfit.core.loops import Epochs
from mlpfit.core.objectives import SCALED_LOSS
from mlpfit.core.packing import Packed
from mlpfit.net.net import Net
from mlpfit.net.rows import has_names
from mlpfit.training.devices import place, running
from mlpfit.training.engine import Engine, HeldOut
from mlpfit.training.feed.feeds import Chunk, Feed, Resident, overlap
from mlpfit.training.feed.fields import Dataset, Field, Intake, as_data
from mlpfit.training.feed.schedule import BatchSchedule, padded_width
from mlpfit.training.history import PendingTallies
from mlpfit.training.programs import ChunkResult
from mlpfit.training.states import PackedState

Scoring = list[tuple[Packed, Indices, int]]
"""The tallies of each chunk, which may still be being computed, with its rows and its steps."""
Figures = dict[str, Doubles]
"""Each is `(members, epochs)`."""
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
        capacities = self._schedule.capacities(1, engine.weights, placement)
        self.spans = list(self._schedule.spans(1, capacities))
        self._feed = Feed(
            self._schedule, placement, resident, engine.kernel, stacked=engine.stacked
        )

    def start(self, state: PackedState, context: PyTree) -> Scoring:
        """Set the device to work on a state, which may itself not be ready yet."""
        return [
            (self._engine.score(state, chunk, context), chunk.rows, chunk.steps)
            for chunk in self.chunks()
        ]

    def finish(self, started: Scoring) -> Figures:
        """Wait for the figures."""
        tally = PendingTallies(self._engine.rule.objective)
        for tallies, rows, steps in started:
            tally.add(self._engine.fetch(tallies), rows, steps)
        return tally.take(1, tally.steps)

    def chunks(self) -> Iterator[Chunk]:
        return self._feed.chunks(self.spans)


class Scores(NamedTuple):
    """The validation of the epochs that have ended in a chunk."""

    figures: Figures
    best: PackedState | None
    """Each member's state after the epoch that the device took for its best in the chunk."""
    best_steps: AnyArray | None
    """The steps of the chunk that led to that state."""


class Validator:
    """Trains chunks, and scores the held-out rows after each epoch.

    That is done inside the compiled loop, so a chunk can run on across epochs. But rows that are
    too many for one chunk are scored by calls of their own, and so are any if the host drives the
    loops. A chunk must then end with its epoch.
    """

    def __init__(
        self,
        engine: Engine,
        scorer: Scorer,
        training: BatchSchedule,
        patience: int | None,
        *,
        is_apart: bool,
    ) -> None:
        self._engine, self._scorer, self._each = engine, scorer, training.steps_per_epoch
        self._patience = None if patience is None else np.int32(min(patience, 2**31 - 1))
        first, *others = scorer.spans
        has_one_of_each_width = all(span.width != first.width for span in others)
        fits = has_one_of_each_width and engine.can_validate(training.width, first.width)
        self.is_inside = fits and not is_apart
        if self.is_inside:
            self._chunks = chunks = list(scorer.chunks())
            put = engine.placement.put_all
            self._held_out = HeldOut(
                [(own.keep(), put(own.rows if engine.stacked else own.rows[0])) for own in chunks],
                put([np.array(own.steps, np.int32) for own in chunks]),
                first.width,
            )

    def most_epochs(self, capacity: int) -> int:
        """How many a chunk of that capacity has room to score."""
        return min(max(capacity, span.capacity) // span.steps for span in self._scorer.spans)

    def train(
        self, state: PackedState, chunk: Chunk, steps: Indices, context: PyTree
    ) -> ChunkResult:
        """As `Engine.train`."""
        if not self.is_inside:
            return self._engine.train(state, chunk, steps, context)
        # To a chunk, all that ends after it is alike. So even the longest epoch fits into int32.
        first_end = min(self._each - chunk.start % self._each, chunk.steps + 1)
        length = min(self._each, chunk.steps + 1)
        epochs = Epochs(
            np.int32(steps.max()), np.int32(first_end), np.int32(length), self._patience
        )
        return self._engine.train(state, chunk, steps, context, validation=(self._held_out, epochs))

    def start(
        self, result: ChunkResult, chunk: Chunk, context: PyTree
    ) -> Callable[[], Scores | None]:
        """Begin any scoring that `train` has left. The function waits for the chunk's scores."""
        epochs = (chunk.start % self._each + chunk.steps) // self._each
        if not epochs:
            return lambda: None
        if self.is_inside:
            return partial(self._read, result, epochs)
        scoring = self._scorer.start(result.state, context)
        steps = np.full(len(chunk.rows), chunk.steps)
        return lambda: Scores(self._scorer.finish(scoring), result.state, steps)

    def _read(self, result: ChunkResult, epochs: int) -> Scores:
        assert result.scores is not None
        of_chunks, best_steps = self._engine.fetch(result.scores)
        members, steps = len(self._chunks[0].rows), [chunk.steps for chunk in self._chunks]

        def in_turn(*each: AnyArray) -> AnyArray:
            """From those of each chunk for all the epochs, to those of each epoch for all."""
            parts = [
                own[:, : epochs * n].reshape(members, epochs, n, *own.shape[2:])
                for own, n in zip(each, steps, strict=True)
            ]
            return np.concatenate(parts, axis=2).reshape(members, -1, *each[0].shape[2:])

        rows = np.hstack([chunk.rows[:, : chunk.steps] for chunk in self._chunks])
        tally = PendingTallies(self._engine.rule.objective)
        tallies = {key: in_turn(*(own[key] for own in of_chunks)) for key in of_chunks[0]}
        tally.add(tallies, np.tile(rows, epochs), epochs * sum(steps))
        return Scores(tally.take(epochs, sum(steps)), result.best, best_steps)


def evaluate(engine: Engine, data: Dataset, context: PyTree, batch_size: int) -> dict[str, float]:
    """What `Trainer.evaluate` gives for a lone member."""
    placement, rows = engine.placement, len(data.rows)
    placement.require_same(rows=rows, batch_size=batch_size)
    scorer = Scorer(engine, [data], batch_size, Resident(placement))
    scores = scorer.finish(scorer.start(engine.state, placement.put_all(context)))
    figures = {key: value.item() for key, value in scores.items() if key != SCALED_LOSS}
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
