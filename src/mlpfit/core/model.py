"""`Model`: a net as a Flax module and its parameters."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from mlpfit.base import forks as backend
from mlpfit.base.errors import InputError
from mlpfit.base.types import Shape
from mlpfit.core import route
from mlpfit.core.outputs import Outputs
from mlpfit.net.dense import Dense
from mlpfit.net.init import draw_weights
from mlpfit.net.net import Net
from mlpfit.net.weights import flax_name, to_params

if TYPE_CHECKING:
    from mlpfit.core.stack import Stack


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A callable pytree whose leaves are the weights. Get one from `Net.to_flax`.

    `model(x)` is `model.module.apply({"params": model.params}, x)`. Models with the same layers
    share compiled code.
    """

    params: dict[str, dict[str, jax.Array]]
    layers: tuple[Dense, ...] = field(metadata={"static": True})
    _precision: str = field(default="highest", metadata={"static": True})

    @property
    def module(self) -> "Stack":
        # Flax is slow to import, and training on the CPU kernel does without it.
        from mlpfit.core.stack import Stack

        return Stack(self.layers, self._precision, parent=None)

    @property
    def sizes(self) -> list[int]:
        inputs = self.params[flax_name(0)]["kernel"].shape[-2]
        return [inputs, *(layer.units for layer in self.layers)]

    def __call__(self, x: Any, *, key: jax.Array | None = None) -> jax.Array:
        """Map `(..., in)` to `(..., out)`. Giving a `key` turns dropout on."""
        return outputs(self, x, key).values

    def reinit(self, key: jax.Array) -> "Model":
        """A model with fresh weights from the layers' initializers. It can be jitted or mapped."""
        weights = draw_weights(self.sizes[0], self.layers, _KeySource(key))
        params = to_params(self.layers, weights)
        return replace(self, params=jax.tree.map(lambda w: jnp.asarray(w, jnp.float32), params))

    def __repr__(self) -> str:
        return f"<Model of {list(self.layers)}>"


def outputs(model: Model, x: Any, key: jax.Array | None) -> Outputs:
    x = jnp.asarray(x, jnp.float32)
    if x.shape[-1:] != (inputs := model.sizes[0],):
        raise InputError(f"x has shape {x.shape}, but the model takes (..., {inputs}).")
    if model._precision != "bfloat16":
        from_kernel = route.kernel_outputs(model.layers, model.params, x, key)
        if from_kernel is not None:
            return from_kernel
    result: Any = model.module.apply({"params": model.params}, x, key, method="outputs")
    return result


def on_host(net: Net) -> Model:
    """A model whose leaves are the net's own read-only arrays."""
    return Model(to_params(net.layers, net.weights), net.layers)


def to_device(net: Net) -> Model:
    backend.claim()
    return jax.device_put(on_host(net))


def is_model(node: Any) -> bool:
    return isinstance(node, Model)


def map_models(function: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Apply `function` to each model of a tree. Other leaves are taken from the last tree."""
    return jax.tree.map(
        lambda *nodes: function(*nodes) if is_model(nodes[0]) else nodes[-1],
        tree,
        *rest,
        is_leaf=is_model,
    )


class _KeySource:
    def __init__(self, key: jax.Array) -> None:
        self._key = key

    def uniform(self, shape: Shape) -> jax.Array:
        return jax.random.uniform(self._next_key(), shape, jnp.float32)

    def normal(self, shape: Shape) -> jax.Array:
        return jax.random.normal(self._next_key(), shape, jnp.float32)

    def truncated(self, shape: Shape) -> jax.Array:
        return jax.random.truncated_normal(self._next_key(), -2, 2, shape, jnp.float32)

    def _next_key(self) -> jax.Array:
        self._key, key = jax.random.split(self._key)
        return key
