"""Predicting large batches on a device."""

import math

import numpy as np

from mlpfit.base import forks
from mlpfit.base.arrays import is_shards
from mlpfit.base.rules import FINITE, FLOAT32
from mlpfit.base.types import DataLike, Floats
from mlpfit.core import settings
from mlpfit.net.net import Net
from mlpfit.net.rows import has_names
from mlpfit.training.engine import Engine
from mlpfit.training.feed.batching import Batching
from mlpfit.training.feed.datasets import Dataset
from mlpfit.training.feed.feeds import Feed, overlap
from mlpfit.training.feed.fields import Field, GivenField, Intake, as_data
from mlpfit.training.feed.placement import Placement, memory_advice, place
from mlpfit.training.feed.resident import Resident
from mlpfit.training.feed.timetable import Timetable

MIN_ROWS = 1024
_MIN_PRODUCTS = 5e7
"""Below this many multiplications, NumPy is done before the device would have its input."""
_BLOCK_BYTES = 2**28
"""Of an accelerator's memory, for a block's inputs and the values of two layers."""
_SMALL_BLOCK_ROWS = 2**14


def predict(engine: Engine, net: Net, x: DataLike) -> Floats:
    """What `net.predict` gives, where `net` is the engine's model as it is now."""
    if forks.has_inherited_jax() or has_names(x):
        return net.predict(x)
    with settings.for_running():
        return _predict_array(engine, net, x)


def _predict_array(engine: Engine, net: Net, x: DataLike) -> Floats:
    placement = place(engine.placement.local_device)
    sharded = is_shards(x)
    if not sharded:
        x = as_data(x, "x", placement)
    given = GivenField.of(x, "x", placement, sharded=sharded)
    inputs, *_, outputs = net.sizes
    leading_axes = given.shape[:-1]
    rows = math.prod(leading_axes)
    products = rows * sum(kernel.size for kernel, _ in net.weights)
    if given.shape[-1:] != (inputs,) or rows < MIN_ROWS or products < _MIN_PRODUCTS:
        return net.predict(x)
    if not sharded:
        given = GivenField.of(x.reshape(rows, inputs), "x", placement, sharded=False)
    field = given.taken_in(Intake(FINITE, net._encoding.scaling), (inputs,))
    with memory_advice():
        return _in_blocks(engine, field, net.sizes, placement).reshape(*leading_axes, outputs)


def _in_blocks(engine: Engine, x: Field, sizes: list[int], placement: Placement) -> Floats:
    block_rows = _accelerator_rows(len(x), sizes) if placement.accelerated else MIN_ROWS
    blocks = Batching(Dataset.whole({"x": x}), block_rows, padded=True, width=block_rows)
    timetable = Timetable([blocks])
    feed = Feed(timetable, placement, Resident(placement) if x.on_device else None, stacked=False)
    chunks = feed.chunks(timetable.spans(1, capacities=[1]))
    out, start = np.empty((len(x), sizes[-1]), np.float32), 0
    for chunk, result in overlap(chunks, engine.predictor(), ahead=placement.accelerated):
        count = chunk.rows[0, 0]
        out[start : start + count] = np.asarray(result)[0, :count]
        start += count
    return out


def _accelerator_rows(rows: int, sizes: list[int]) -> int:
    """The rows of a block. A net has two sizes of block, so that it is compiled at most twice."""
    row_bytes = FLOAT32.itemsize * (sizes[0] + 2 * max(sizes[1:]))
    large = max(1, _BLOCK_BYTES // row_bytes)
    small = min(large, _SMALL_BLOCK_ROWS)
    return small if rows <= max(small, large // 4) else large
