"""A net whose architecture is data, so that other widths and depths compile nothing.

Its weights are one vector, padded with zeros to one of a few capacities, and the kernel is told the
layers as it runs. The update is the usual one. It trains that vector as it would any bare array,
and the loss gets the `Architecture` as its context. The padding has a gradient of 0 and is never
read, so it adds nothing to a result or a norm.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mlpfit.base.types import AnyArray, PyTree
from mlpfit.core.activations import activate
from mlpfit.core.model import Model
from mlpfit.core.optimizers import Number
from mlpfit.core.packing import MAX_FLAT_WEIGHTS, Layout, Packed
from mlpfit.core.weights import layout_of_models
from mlpfit.kernel.passes import NO_MASKS, Passes, PlannedPasses
from mlpfit.kernel.xla import Kernel
from mlpfit.net import graph
from mlpfit.net.dense import Dense
from mlpfit.net.flax_params import Params
from mlpfit.net.fusing import Fusion, fuse
from mlpfit.net.head import Outputs

_SMALL_CAPACITIES = tuple(3 * 2**power for power in range(9, 15))
"""Layers tend to be a power of 2 wide, so nets have a little over a power of 2 of weights."""
_LARGE_CAPACITIES = (*(times * 2**power for power in range(15, 19) for times in (2, 3)), 2**20)
"""Past the last, compiling is a small part of any fit."""
_LARGE_BATCH = 256
_OF_TRAINING = (
    *("trainable", "lr_scale", "kernel_constraint", "bias_constraint"),
    *("kernel_regularizer", "bias_regularizer"),
)
"""The options of a layer that treat its weights unlike the others."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Architecture:
    """What makes a net of a padded vector. Only its two ends are compiled in."""

    passes: PlannedPasses
    rates: AnyArray | None
    """The rate of dropout of each of the kernel's layers, if any has dropout."""
    sizes: tuple[int, int] = field(metadata={"static": True})
    """The inputs and the outputs."""
    layers: tuple[Dense] = field(metadata={"static": True})
    """As much of the last layer as says what the outputs mean."""
    gives_logits: bool = field(metadata={"static": True})
    """Whether the kernel leaves that layer's activation out."""

    def outputs(self, weights: Array, x: Float[Array, "batch in"], key: PRNGKeyArray) -> Outputs:
        key_data, rates = NO_MASKS if self.rates is None else (jax.random.key_data(key), self.rates)
        out = self.passes(x.astype(np.float32), key_data, rates, weights)
        if not self.gives_logits:
            return Outputs(out)
        return Outputs(activate(self.layers[0].activation, out), out)


class Padding:
    """How the nets of one architecture go into padded vectors on the host, and come out again."""

    def __init__(self, layers: tuple[Dense, ...], fusion: Fusion) -> None:
        self._layers, self._inputs = layers, int(fusion.records["inputs"][0])
        self.ends = self._inputs, _last_of(layers)
        """What its programs are compiled for, beside a capacity."""
        params: dict[str, dict[str, Any]] = {}
        for (module, name), shape in fusion.shapes.items():
            params.setdefault(module, {})[name] = jax.ShapeDtypeStruct(shape, np.float32)
        names = sorted(fusion.shapes)  # As a pytree has them.
        self.layout = Layout.in_order(Model(params, layers), list(map(names.index, fusion.shapes)))
        """Where each of the model's arrays lies in the vector: in the kernel's order."""
        self._flat = Layout.of(params, [0] * len(names))
        self.weights = self._flat.slots[-1].stop

    def capacity(self, least_rows: int = _LARGE_BATCH) -> int:
        """The length of its vectors, for steps on at least so many rows.

        The optimizer works on the padding too. That is a smaller share of a step on a large batch,
        which therefore makes do with every other capacity.
        """
        small = _SMALL_CAPACITIES[1::2] if least_rows >= _LARGE_BATCH else _SMALL_CAPACITIES
        return next(size for size in small + _LARGE_CAPACITIES if size >= self.weights)

    def packed(self, model: Model | Params, capacity: int) -> Packed:
        """The model's padded vector."""
        (joined,), vector = self.layout.join(model), np.zeros(capacity, np.float32)
        vector[: self.weights] = joined
        return Packed((vector,), _layout_of_vector(capacity))

    def pad(self, model: Model, opt_state: PyTree, capacity: int) -> tuple[AnyArray, PyTree]:
        """A vector for the model, and one for each of its optimizer's moments."""

        def padded(node: Model | Params | AnyArray) -> AnyArray:
            if isinstance(node, Model | dict):
                return self.packed(node, capacity).arrays[0]
            return padded(self._flat.cut([node])) if node.ndim else node

        moments = jax.tree.map(padded, opt_state, is_leaf=lambda node: isinstance(node, dict))
        return padded(model), moments

    def strip(self, weights: AnyArray, opt_state: PyTree) -> tuple[Model, PyTree]:
        """The model and its optimizer's state, as they would be had they never been padded."""

        def moment(vector: AnyArray) -> Params | AnyArray:
            params = self.layout.cut([vector]).params
            return self._flat.join(params)[0] if self.weights <= MAX_FLAT_WEIGHTS else params

        opt_state = jax.tree.map(lambda leaf: moment(leaf) if leaf.ndim else leaf, opt_state)
        return self.layout.cut([weights]), opt_state

    def architecture(
        self, kernel: Kernel, rows: int, dropout: Mapping[int, Number]
    ) -> Architecture | None:
        """For so many rows, with these rates by layer. None if the kernel cannot take the rows."""
        rates = tuple((layer, float(rate)) for layer, rate in dropout.items())
        return _architecture(self._layers, self._inputs, kernel, rows, rates)


def padding_of(model: Model) -> Padding | None:
    """None unless an update treats all its weights alike, and they fit a capacity."""
    return _padding_of(model.layers, model.sizes[0])


@lru_cache(maxsize=256)
def _padding_of(layers: tuple[Dense, ...], inputs: int) -> Padding | None:
    for layer in layers:
        if any(getattr(layer, option) != getattr(Dense, option) for option in _OF_TRAINING):
            return None
    fusion = fuse(graph.lower(layers), inputs)
    if fusion is None or sum(map(math.prod, fusion.shapes.values())) > _LARGE_CAPACITIES[-1]:
        return None
    return Padding(layers, fusion)


@cache
def _layout_of_vector(capacity: int) -> Layout:
    return layout_of_models(jax.ShapeDtypeStruct((capacity,), np.float32))


@lru_cache(maxsize=256)
def _architecture(
    layers: tuple[Dense, ...],
    inputs: int,
    kernel: Kernel,
    rows: int,
    dropout: tuple[tuple[int, float], ...],
) -> Architecture | None:
    rate_of, last = dict(dropout), _last_of(layers)
    marked = [replace(layer, dropout=0.5 * (i in rate_of)) for i, layer in enumerate(layers)]
    fusion = fuse(graph.lower(marked, training=True), inputs)
    assert fusion
    passes, rates = Passes(kernel, fusion.records.tobytes()).planned(rows), None
    if passes is None:
        return None
    if dropout:
        rates = np.zeros(passes.depth, np.float32)
        rates[: len(fusion.records)] = [rate_of.get(i, 0) for i in fusion.records["number"]]
    return Architecture(passes, rates, (inputs, last.units), (last,), fusion.ending is not None)


def _last_of(layers: tuple[Dense, ...]) -> Dense:
    last = layers[-1]
    return Dense(last.units, last.activation, residual=bool(last.residual))
