"""Sending the calls of a `Model` to the CPU kernel, wherever that gives what Flax would.

The kernel can be differentiated once, in reverse, which is just what the update does. So a call
takes it only if it is made directly in the update's own trace. Inside any transformation or
control flow of an objective's, the trace is another, and the call goes to Flax.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Float, PRNGKeyArray

from mlpfit.base.types import Shape
from mlpfit.core.activations import activate
from mlpfit.core.packing import MAX_FLAT_WEIGHTS
from mlpfit.kernel import passes
from mlpfit.kernel.layers import FusedLayer, Records, describe, fuse
from mlpfit.kernel.library import Kernel
from mlpfit.net import graph
from mlpfit.net.dense import Dense
from mlpfit.net.flax_params import Params, flax_name
from mlpfit.net.head import Outputs

Fused = tuple[FusedLayer, ...]

MAX_WORKING_BYTES = 2**28
"""The kernel pads its rows and keeps them all, so on a huge batch XLA needs far less memory."""


@dataclass(eq=False)
class Route:
    """The way to a kernel for one program as it is traced. It notes whether that takes it."""

    kernel: Kernel
    was_taken: bool = False
    obstacle: str = "the objective makes no direct call of a model that the kernel can compute"
    """Why it was not taken."""


class _Opening(NamedTuple):
    """A route that is open."""

    route: Route
    trace: object
    """The one that it is open to."""
    joins_weights: bool


_open: ContextVar[_Opening | None] = ContextVar("route", default=None)


@contextmanager
def opened(route: Route | None, *, joins_weights: bool) -> Iterator[None]:
    """Let the model calls that are made directly in this block take the route.

    `joins_weights` has even a large model's go as one vector, as they are trained as one.
    """
    trace = get_opaque_trace_state()
    token = _open.set(None if route is None else _Opening(route, trace, joins_weights))
    try:
        yield
    finally:
        _open.reset(token)


def suits_kernel(layers: tuple[Dense, ...]) -> bool:
    """Whether the kernel can compute these layers, in training and so in prediction."""
    fused, _ = _divide(graph.lower(layers, training=True))
    return fused is not None


def kernel_outputs(
    layers: tuple[Dense, ...],
    params: Params,
    x: Float[Array, "*batch in"],
    key: PRNGKeyArray | None,
    rates: Mapping[int, Array | float],
) -> Outputs | None:
    """What `Stack.outputs` would give, or None if this call has to be left to it.

    `rates` has that of each layer with dropout.
    """
    opening = _open.get()
    if opening is None or opening.trace != get_opaque_trace_state() or not suits_kernel(layers):
        return None
    route = opening.route
    fused, ending = _divide(graph.lower(layers, training=key is not None))
    rows = x.reshape(-1, x.shape[-1])
    if fused is None or not len(rows):
        return None
    records = describe(x.shape[-1], fused)
    weights = _weights(fused, records, params)
    if weights is None:
        return None
    masks = _masks(records, key, rates, len(rows))
    if masks is None:
        route.obstacle = "the kernel cannot draw JAX's dropout masks with this kind of key"
        return None
    if passes.working_bytes(fused, *rows.shape) > MAX_WORKING_BYTES:
        route.obstacle = f"a batch of {len(rows):,} rows would take the kernel too much memory"
        return None
    route.was_taken = True

    if opening.joins_weights or sum(array.size for array in weights) <= MAX_FLAT_WEIGHTS:
        # They are trained as this same vector, so XLA drops the joining and the cutting.
        weights = [jnp.concatenate([array.ravel() for array in weights])]
    out = passes.apply(route.kernel, fused, weights, rows, masks)
    out = out.reshape(*x.shape[:-1], out.shape[-1])
    return Outputs(out) if ending is None else Outputs(activate(ending.spec, out), out)


def _divide(operations: graph.Graph) -> tuple[Fused | None, graph.Activation | None]:
    """The kernel's part, and JAX's: an activation at the very end, as a loss may want logits."""
    last = operations[-1]
    if isinstance(last, graph.Activation):
        return fuse(operations[:-1]), last
    return fuse(operations), None


def _weights(layers: Fused, records: Records, params: Params) -> list[Array] | None:
    """The arrays in the kernel's order, unless an objective has made them into something else."""
    weights = []
    for i, (layer, record) in enumerate(zip(layers, records, strict=True)):
        start, units = layer.start, record["units"]
        if layer.link and records[i + 1 - layer.link]["inputs"] != units:
            return None
        shapes: dict[str, Shape] = {"bias": (units,)} if record["has_bias"] else {}
        if isinstance(start, graph.Norm):
            name, shapes["scale"] = flax_name(start.layer, start.role), (units,)
        else:
            name, shapes["kernel"] = flax_name(start.layer), (record["inputs"], units)
        for role, shape in shapes.items():
            array = params.get(name, {}).get(role)
            if array is None or array.shape != shape or array.dtype != jnp.float32:
                return None
            weights.append(array)
    return weights


def _masks(
    records: Records, key: PRNGKeyArray | None, rates: Mapping[int, Array | float], rows: int
) -> passes.Masks | None:
    """None if the kernel's masks would not be JAX's."""
    mask_sizes = [rows * int(record["units"]) for record in records if record["drops"]]
    if key is None or not mask_sizes:
        return passes.NO_MASKS
    draws_alike = jax.random.key_impl(key) == "threefry2x32" and max(mask_sizes) < 2**32
    key_data = jax.random.key_data(key)
    if not draws_alike or key_data.shape != (2,):
        return None
    each = [rates[int(record["number"])] if record["drops"] else 0 for record in records]
    return passes.Masks(key_data, 1 - jnp.array(each, jnp.float32))
