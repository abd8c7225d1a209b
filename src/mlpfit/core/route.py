"""Sending the calls of a `Model` to the CPU kernel, wherever that gives what Flax would.

The kernel can be differentiated once, in reverse, which is just what the update does. So a call
takes it only if it is made directly in the update's own trace. Inside any transformation or
control flow of an objective's, the trace is another, and the call goes to Flax.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from mlpfit.base.vocabulary import name_of
from mlpfit.core.activations import activate
from mlpfit.core.optimizers import MAX_FLAT_WEIGHTS
from mlpfit.core.outputs import Outputs
from mlpfit.kernel import passes
from mlpfit.kernel.choice import Kernel
from mlpfit.kernel.layers import is_supported
from mlpfit.net.dense import Dense
from mlpfit.net.weights import flax_name

Array = jax.Array
Layers = tuple[Dense, ...]
Params = Mapping[str, Mapping[str, Array]]

MAX_WORKING_BYTES = 2**28
"""The kernel pads its rows and keeps them all, so on a huge batch XLA needs far less memory."""


@dataclass(eq=False)
class Route:
    """The way to a kernel for one program as it is traced. It notes whether that takes it."""

    kernel: Kernel
    was_taken: bool = False
    obstacle: str = "the objective makes no direct call of a model that the kernel can compute"
    """Why it was not taken."""


_open: ContextVar[tuple[Route | None, object]] = ContextVar("route", default=(None, None))
"""The route that is open, and the trace that it is open to."""


@contextmanager
def opened(route: Route | None) -> Iterator[None]:
    """Let the model calls that are made directly in this block take the route."""
    token = _open.set((route, get_opaque_trace_state()))
    try:
        yield
    finally:
        _open.reset(token)


def suits_kernel(layers: Layers) -> bool:
    """Whether the kernel can compute these layers, in training and in prediction."""
    *hidden, last = layers
    return all(map(is_supported, hidden)) and (is_supported(last) or _ends_in_activation(last))


def kernel_outputs(layers: Layers, params: Params, x: Array, key: Array | None) -> Outputs | None:
    """What `Stack.outputs` would give, or None if this call has to be left to it."""
    route, trace = _open.get()
    if route is None or trace != get_opaque_trace_state() or not suits_kernel(layers):
        return None
    if key is None:
        layers = tuple(replace(layer, dropout=0) for layer in layers)
    *hidden, last = layers
    # A loss may want the logits, so an activation at the very end is left to JAX.
    computed = (
        (*hidden, replace(last, activation="linear")) if _ends_in_activation(last) else layers
    )
    rows = x.reshape(-1, x.shape[-1])
    weights = _weights(layers, params, inputs=x.shape[-1])
    key_data = _key_data(layers, key, len(rows))
    if weights is None or not len(rows):
        return None
    if key_data is None:
        route.obstacle = "the kernel cannot draw JAX's dropout masks with these keys or settings"
        return None
    if passes.working_bytes(computed, *rows.shape) > MAX_WORKING_BYTES:
        route.obstacle = f"a batch of {len(rows):,} rows would take the kernel too much memory"
        return None
    route.was_taken = True

    out = passes.apply(route.kernel, computed, weights, rows, key_data)
    out = out.reshape(*x.shape[:-1], last.units)
    if _ends_in_activation(last):
        return Outputs(activate(last.activation, out), out, name_of(last.activation))
    return Outputs(out, out, "linear" if last.activation == "linear" else None)


def _ends_in_activation(layer: Dense) -> bool:
    return not layer.dropout and not layer.residual


def _weights(layers: Layers, params: Params, inputs: int) -> list[Array] | None:
    """The arrays in the kernel's order, unless an objective has made them into something else."""
    weights = []
    for i, layer in enumerate(layers):
        if layer.residual and layer.units != inputs:
            return None
        shapes: dict[str, Any] = {"bias": (layer.units,)} if layer.use_bias else {}
        shapes["kernel"] = inputs, layer.units
        for role, shape in shapes.items():
            array = params.get(flax_name(i), {}).get(role)
            if array is None or array.shape != shape or array.dtype != jnp.float32:
                return None
            weights.append(array)
        inputs = layer.units
    if sum(array.size for array in weights) > MAX_FLAT_WEIGHTS:
        return weights
    # A small net is trained as this same vector, so XLA drops the joining and the cutting.
    return [jnp.concatenate([array.ravel() for array in weights])]


def _key_data(layers: Layers, key: Array | None, rows: int) -> Any:
    """The key's two words, or none if unused. None if the kernel's masks would not be JAX's."""
    mask_sizes = [rows * layer.units for layer in layers if layer.dropout]
    if key is None or not mask_sizes:
        return np.zeros(0, np.uint32)
    settings = jax.config.values
    draws_alike = (
        jax.random.key_impl(key) == "threefry2x32"
        and settings["jax_threefry_partitionable"]
        and not settings["jax_enable_x64"]
        and max(mask_sizes) < 2**32
    )
    key_data = jax.random.key_data(key)
    return key_data if draws_alike and key_data.shape == (2,) else None
