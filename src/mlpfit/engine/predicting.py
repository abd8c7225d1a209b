"""Predicting large batches on a device."""

import math
from typing import Any

import jax
import numpy as np

from mlpfit.base import forks as backend
from mlpfit.base.arrays import is_shards
from mlpfit.base.types import Floats
from mlpfit.data.batching import Plan
from mlpfit.data.datasets import Dataset
from mlpfit.data.feeds import Feed, Resident
from mlpfit.data.fields import as_data, unchecked
from mlpfit.data.placement import memory_advice, place
from mlpfit.engine.engine import Engine
from mlpfit.net.net import Net
from mlpfit.tables.sources import is_labelled_row, is_table

MIN_ROWS = 1024
_MIN_PRODUCTS = 5e7
"""Below this many multiplications, NumPy is done before the device would have its input."""


def predict(engine: Engine, net: Net, x: Any) -> Floats:
    """Always in blocks of one size, so that there is one compile whatever the number of rows."""
    if backend.is_inherited() or is_table(x) or is_labelled_row(x):
        return net.predict(x)
    placement = place(engine.placement.local_device)
    sharded = is_shards(x)
    x = x if sharded else as_data(x, "x", placement)
    given = unchecked(x, "x", placement, sharded=sharded)
    inputs, *_, outputs = net.sizes
    rows = math.prod(given.shape[:-1])
    products = rows * sum(kernel.size for kernel, _ in net.weights)
    if given.shape[-1:] != (inputs,) or rows < MIN_ROWS or products < _MIN_PRODUCTS:
        return net.predict(x)
    flat = given if sharded else unchecked(x.reshape(rows, inputs), "x", placement, sharded=False)
    fields = {"x": flat.under(net._encoding.rule, (inputs,))}

    model = jax.tree.map(lambda leaf: leaf.addressable_data(0), engine.state.model)
    block = 4096 if placement.accelerated else MIN_ROWS
    plan = Plan(Dataset.whole(fields), block, padded=True)
    out, start = np.empty((rows, outputs), np.float32), 0
    with memory_advice():
        feed = Feed(
            fields, placement, Resident(placement) if fields["x"].on_device else None, stacked=False
        )
        for load, result in feed.overlap(
            [plan.chunks(1, 1)], lambda load: engine.programs.predict(model, load.batches["x"])
        ):
            count = load.rows[0, 0]
            out[start : start + count] = np.asarray(result)[0, :count]
            start += count
    return out.reshape(*given.shape[:-1], outputs)
