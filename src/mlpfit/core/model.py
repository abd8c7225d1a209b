"""`Model`: a net as a Flax module and its parameters."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from mlpfit.core import backend
from mlpfit.core.activations import activate
from mlpfit.net.dense import Dense
from mlpfit.net.distributions import Shape
from mlpfit.net.errors import InputError
from mlpfit.net.init import draw_weights
from mlpfit.net.net import Net
from mlpfit.net.vocabulary import name_of
from mlpfit.net.weights import flax_name, to_params

# On NVIDIA cards "high" is TF32. JAX's own default would be that too, and bfloat16 on a TPU.
MATMUL_PRECISIONS = {"highest": "highest", "tf32": "high", "bfloat16": "high"}


class Outputs(NamedTuple):
    """What a loss needs to know of the last layer: `values` is `activation` of `logits`."""

    values: jax.Array
    logits: jax.Array
    activation: str | None


class Stack(nn.Module):
    """One `flax.linen.Dense` for each layer, named `Dense_0`, `Dense_1` and so on."""

    layers: tuple[Dense, ...]
    precision: str = "highest"

    def __call__(self, x: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        return self.outputs(x, key).values

    @nn.compact
    def outputs(self, x: jax.Array, key: jax.Array | None) -> Outputs:
        for i, layer in enumerate(self.layers):
            # The last layer stays float32: bfloat16 outputs would have under three digits.
            is_half = self.precision == "bfloat16" and i < len(self.layers) - 1
            logits = nn.Dense(
                layer.units,
                use_bias=layer.use_bias,
                dtype=jnp.bfloat16 if is_half else jnp.float32,
                precision=MATMUL_PRECISIONS[self.precision],
                name=flax_name(i),
            )(x)
            activated = out = activate(layer.activation, logits)
            if layer.dropout and key is not None:
                dropout = nn.Dropout(layer.dropout, deterministic=False)
                out = dropout(out, rng=jax.random.fold_in(key, i))
            x = x + out if layer.residual else out
        if layer.activation == "linear":
            return Outputs(x, x, "linear")
        return Outputs(x, logits, name_of(layer.activation) if x is activated else None)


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
    def module(self) -> Stack:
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
