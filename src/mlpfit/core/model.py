"""`Model`: a net as a Flax module and its parameters."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mlpfit.base import forks
from mlpfit.base.errors import InputError
from mlpfit.base.exporting import exported_from
from mlpfit.base.types import ArrayLike, PyTree, Shape
from mlpfit.core import route
from mlpfit.core.outputs import Outputs
from mlpfit.net.dense import Dense
from mlpfit.net.flax_params import flax_name, to_params
from mlpfit.net.init import draw_weights
from mlpfit.net.net import Net

if TYPE_CHECKING:
    from mlpfit.core.stack import Stack


@exported_from("mlpfit")
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A callable pytree whose leaves are the weights. Get one from `Net.to_flax`.

    `model(x)` is `model.module.apply({"params": model.params}, x)`. Models with the same layers
    share compiled code.
    """

    params: dict[str, dict[str, Array]]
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

    def __call__(
        self, x: ArrayLike, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch out"]:
        """Map `(..., in)` to `(..., out)`. Giving a `key` turns dropout on."""
        return outputs(self, x, key).values

    def reinit(self, key: PRNGKeyArray) -> "Model":
        """A model with fresh weights from the layers' initializers. It can be jitted or mapped."""
        weights = draw_weights(self.sizes[0], self.layers, _KeySource(key))
        params = to_params(self.layers, weights)
        return replace(self, params=jax.tree.map(lambda w: jnp.asarray(w, jnp.float32), params))

    def __repr__(self) -> str:
        return f"<Model of {list(self.layers)}>"


def outputs(model: Model, x: ArrayLike, key: PRNGKeyArray | None) -> Outputs:
    x, inputs = jnp.asarray(x, jnp.float32), model.sizes[0]
    if x.shape[-1:] != (inputs,):
        raise InputError(f"x has shape {x.shape}, but the model takes (..., {inputs}).")
    if model._precision != "bfloat16":
        from_kernel = route.kernel_outputs(model.layers, model.params, x, key)
        if from_kernel is not None:
            return from_kernel
    return cast(Outputs, model.module.apply({"params": model.params}, x, key, method="outputs"))


def with_precision(models: PyTree, precision: str) -> PyTree:
    return map_models(lambda model: replace(model, _precision=precision), models)


def on_host(net: Net) -> Model:
    """A model whose leaves are the net's own read-only arrays."""
    return Model(to_params(net.layers, net.weights), net.layers)


def to_device(net: Net) -> Model:
    forks.claim_jax()
    return jax.device_put(on_host(net))


def is_model(node: object) -> bool:
    return isinstance(node, Model)


def models_in(tree: PyTree) -> list[Model]:
    return list(filter(is_model, jax.tree.leaves(tree, is_leaf=is_model)))


def map_models(function: Callable[..., PyTree], tree: PyTree, *rest: PyTree) -> PyTree:
    """Apply `function` to each model of a tree. Other leaves are taken from the last tree."""
    return jax.tree.map(
        lambda *nodes: function(*nodes) if is_model(nodes[0]) else nodes[-1],
        tree,
        *rest,
        is_leaf=is_model,
    )


class _KeySource:
    """A `Source` of random numbers for the initializers, which splits them off a JAX key."""

    def __init__(self, key: PRNGKeyArray) -> None:
        self._key = key

    def uniform(self, shape: Shape) -> Array:
        return jax.random.uniform(self._next_key(), shape, jnp.float32)

    def normal(self, shape: Shape) -> Array:
        return jax.random.normal(self._next_key(), shape, jnp.float32)

    def truncated(self, shape: Shape) -> Array:
        return jax.random.truncated_normal(self._next_key(), -2, 2, shape, jnp.float32)

    def _next_key(self) -> PRNGKeyArray:
        self._key, key = jax.random.split(self._key)
        return key
