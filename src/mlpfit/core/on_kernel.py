"""A call of a `Model` as the CPU kernel's primitive, with the Flax stack as its reference."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mlpfit.base.types import AnyArray
from mlpfit.core import settings
from mlpfit.core.activations import activate
from mlpfit.kernel.library import UnusedError, cores, count_weights
from mlpfit.kernel.passes import NO_MASKS, Passes
from mlpfit.kernel.xla import Kernel, explain_xla
from mlpfit.net import graph
from mlpfit.net.dense import Dense
from mlpfit.net.flax_params import Params
from mlpfit.net.fusing import Fusion, fuse
from mlpfit.net.head import Outputs

Value = TypeVar("Value")
_chosen: ContextVar[Kernel | None] = ContextVar("kernel")
_most_joined: ContextVar[int] = ContextVar("joined", default=0)


@contextmanager
def _setting(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def using(kernel: Kernel | None) -> AbstractContextManager[None]:
    """A block whose models take a trainer's kernel. Elsewhere, each call chooses for itself."""
    return _setting(_chosen, kernel)


def joining(most_weights: int) -> AbstractContextManager[None]:
    """A block in which the kernel gets a model of up to so many weights as one vector.

    That pays where they are trained as this same vector, as XLA then drops the joining and cutting.
    """
    return _setting(_most_joined, most_weights)


def largest_layer(layers: tuple[Dense, ...], inputs: int) -> int:
    """Its weights, if the kernel can compute these layers in training. Otherwise 0."""
    reference = _reference_for(layers, inputs, training=True)
    return reference.largest_layer if reference else 0


def kernel_outputs(
    layers: tuple[Dense, ...],
    params: Params,
    x: Float[Array, "*batch in"],
    key: PRNGKeyArray | None,
    rates: Mapping[int, Array | float],
) -> Outputs | None:
    """What `Stack.outputs` would give, or None if this call is left to it.

    `rates` has that of each layer with dropout.
    """
    reference = _reference_for(layers, x.shape[-1], training=key is not None)
    if reference is None or (kernel := _kernel_for(reference)) is None:
        return None
    from mlpfit.kernel import primitive  # It brings `jax.extend`, which a padded net does without.

    rows = x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    weights = reference.weights_in(params)
    if weights is None or not primitive.can_take([rows, *weights]) or not rows.size:
        return None
    masks = reference.masks(key, rates, len(rows))
    if masks is None or not primitive.can_take([rows, *masks]):
        return None
    if sum(array.size for array in weights) <= _most_joined.get():
        weights = [jnp.concatenate([array.ravel() for array in weights])]
    passes = Passes(kernel, reference.fusion.records.tobytes())
    out = primitive.apply(primitive.Layers(passes, reference, len(weights)), rows, *masks, *weights)
    out = out if x.ndim == 2 else out.reshape(*x.shape[:-1], out.shape[-1])
    ending = reference.fusion.ending
    return Outputs(out) if ending is None else Outputs(activate(ending.spec, out), out)


def _kernel_for(reference: "_Reference") -> Kernel | None:
    with suppress(LookupError):
        return _chosen.get()
    # The primitive could run anywhere. But its derivative takes the outputs' values afresh, which
    # an accelerator is spared by having the Flax stack from the start.
    device = jax.default_device.value or jax.default_backend()
    if getattr(device, "platform", device) != "cpu":
        return None
    with suppress(UnusedError):
        return replace(Kernel.choose(cores(), reference.largest_layer), takes_trifles=False)
    return None


@dataclass(frozen=True, eq=False)
class _Reference:
    """The Flax stack as a function of the kernel's arrays, and where a model has those."""

    layers: tuple[Dense, ...]
    fusion: Fusion
    largest_layer: int

    def weights_in(self, params: Params) -> list[Array] | None:
        """None if a caller has made them into something else."""
        weights = []
        for (module, name), shape in self.fusion.shapes.items():
            array = params.get(module, {}).get(name)
            if array is None or array.shape != shape or array.dtype != jnp.float32:
                return None
            weights.append(array)
        return weights

    def masks(
        self, key: PRNGKeyArray | None, rates: Mapping[int, Array | float], rows: int
    ) -> tuple[AnyArray, AnyArray] | None:
        """The key's data and each fused layer's rate. None if the masks would not be JAX's."""
        records = self.fusion.records
        if key is None or not records["drops"].any():
            return NO_MASKS
        key_data, entries = jax.random.key_data(key), rows * int(records["units"].max())
        if jax.random.key_impl(key) != "threefry2x32" or key_data.shape != (2,) or entries >> 32:
            explain_xla("the kernel cannot draw JAX's dropout masks with this kind of key")
            return None
        each = [rates[int(record["number"])] if record["drops"] else 0 for record in records]
        return key_data, jax.lax.stop_gradient(jnp.array(each, jnp.float32))

    def __call__(self, x: Array, key_data: Array, rates: Array, *weights: Array) -> Array:
        from mlpfit.core.stack import Stack  # Flax is slow to import, and often not needed.

        if len(weights) < len(self.fusion.shapes):
            ends = np.cumsum(list(map(math.prod, self.fusion.shapes.values())))
            weights = tuple(jnp.split(weights[0], ends[:-1]))
        params: Params = {}
        for ((module, name), shape), array in zip(self.fusion.shapes.items(), weights, strict=True):
            params.setdefault(module, {})[name] = array.reshape(shape)
        records = self.fusion.records
        dropout = {int(own["number"]): rates[i] for i, own in enumerate(records) if own["drops"]}
        with settings.for_tracing():
            key = jax.random.wrap_key_data(key_data, impl="threefry2x32") if dropout else None
            stack = Stack(self.layers, parent=None)
            found: Any = stack.apply({"params": params}, x, key, dropout, method="outputs")
        return found.before_activation if self.fusion.ending else found.values


@lru_cache(maxsize=256)
def _reference_for(layers: tuple[Dense, ...], inputs: int, *, training: bool) -> _Reference | None:
    fusion = fuse(graph.lower(layers, training=training), inputs)
    return fusion and _Reference(layers, fusion, int(count_weights(fusion.records).max()))
