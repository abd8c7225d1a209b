"""`Model`: a net as a Flax module and its parameters."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mlpfit.base import forks
from mlpfit.base.errors import InputError, quote
from mlpfit.base.imports import exported_from
from mlpfit.base.types import ArrayLike, MlpJson, PyTree, Shape
from mlpfit.core import on_kernel, settings
from mlpfit.net.affine import Float32Scaling, Scaling
from mlpfit.net.dense import Dense
from mlpfit.net.flax_params import flax_name, to_params
from mlpfit.net.folding import float32_scaling
from mlpfit.net.head import Outputs
from mlpfit.net.init import draw_weights
from mlpfit.net.net import Net
from mlpfit.net.stacked import StackedNets, is_stacked

if TYPE_CHECKING:
    from mlpfit.core.stack import Stack

_ANY_RATE = 0.5
"""It marks a layer as one with dropout, where the real rate is in `Model._dropout`."""
_REFLECTIONS_AT_ONCE = 32


@exported_from("mlpfit")
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A net as a callable JAX pytree, whose leaves are the weights. Get one from `Net.to_flax`.

    `model(x)` is `model.module.apply({"params": model.params}, x)`. Models with the same layers
    share compiled code.

    Attributes:
        params: The weights, as Flax keeps them.
        layers: The `Dense` of each layer.
    """

    params: dict[str, dict[str, Array]]
    layers: tuple[Dense, ...] = field(metadata={"static": True})
    _precision: str = field(default="highest", metadata={"static": True})
    _fixed_scaling: Scaling | None = field(default=None, metadata={"static": True})
    """The scaling of a model that a caller holds, where no optimizer of theirs can move it."""
    _scaler: Float32Scaling | None = None
    """The scaling of a model inside an update, where a new one must not compile anything."""
    _dropout: dict[int, Array | float] | None = None
    """Likewise inside an update, the rate of each layer with dropout, in place of its own."""

    @property
    def module(self) -> "Stack":
        """The Flax module: a stack of `flax.linen.Dense`."""
        # Flax is slow to import, and training on the CPU kernel does without it.
        from mlpfit.core.stack import Stack

        scaler = _scaler_in(self)
        scale = None if scaler is None else partial(scale_inputs, scaler)
        return Stack(self.layers, self._precision, scale, parent=None)

    @property
    def sizes(self) -> list[int]:
        """The number of inputs, then the units of each layer."""
        inputs = self.params[flax_name(0)]["kernel"].shape[-2]
        return [inputs, *(layer.units for layer in self.layers)]

    def __call__(
        self, x: ArrayLike, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch out"]:
        """Compute the outputs, `(..., out)`.

        Args:
            x: The inputs, `(..., in)`.
            key: A random key, which turns dropout on.
        """
        forks.claim_jax()
        if key is not None:
            _check_key(key)
        with settings.for_tracing():
            return outputs(self, x, key).values

    def reinit(self, key: PRNGKeyArray) -> "Model":
        """A model with fresh weights from the layers' initializers. It can be jitted or mapped.

        Args:
            key: The random key to draw them with.
        """
        forks.claim_jax()
        _check_key(key)
        with settings.for_tracing():
            weights = draw_weights(self.sizes[0], self.layers, _KeySource(key))
            params = to_params(self.layers, weights)
        return replace(self, params=jax.tree.map(lambda w: jnp.asarray(w, jnp.float32), params))

    def __getstate__(self) -> dict[str, Any]:
        scaling = self._fixed_scaling  # As plain data, so that a pickle names nothing private.
        return vars(self) | {"_fixed_scaling": scaling and scaling.to_json()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._fixed_scaling, Mapping):
            vars(self).update(_fixed_scaling=Scaling(**self._fixed_scaling))
        let_flax_serialize()

    def __repr__(self) -> str:
        scaled = "" if _scaler_in(self) is None else ", inputs scaled"
        return f"<Model of {list(self.layers)}{scaled}>"


NetLike: TypeAlias = Net | Model | MlpJson
"""A net in any of its three forms."""


def outputs(model: Model, x: ArrayLike, key: PRNGKeyArray | None) -> Outputs:
    x, inputs = jnp.asarray(apart_from_caller(x), jnp.float32), model.sizes[0]
    if member_axes(model):
        raise InputError(
            "These are several models, stacked by vmap. Call each by itself, as in "
            "jax.vmap(lambda model: model(x))(models)."
        )
    if x.shape[-1:] != (inputs,):
        raise InputError(f"x has shape {x.shape}, but the model takes (..., {inputs}).")
    scaler = _scaler_in(model)
    if scaler is not None:
        x, model = scale_inputs(scaler, x), without_scaler(model)
    rates = model._dropout or dropout_rates(model)
    if model._precision != "bfloat16":
        from_kernel = on_kernel.kernel_outputs(model.layers, model.params, x, key, rates)
        if from_kernel is not None:
            return from_kernel
    variables = {"params": model.params}
    return cast(Outputs, model.module.apply(variables, x, key, rates, method="outputs"))


def dropout_rates(model: Model) -> dict[int, Array | float]:
    """By the number of each layer that has dropout."""
    return {i: layer.dropout for i, layer in enumerate(model.layers) if layer.dropout}


def with_dropout(model: Model, rates: dict[int, Array | float]) -> Model:
    """The model with dropout in just these layers, at rates that may be traced, and may be 0."""
    layers = tuple(
        replace(layer, dropout=_ANY_RATE if i in rates else 0)
        for i, layer in enumerate(model.layers)
    )
    return replace(model, layers=layers, _dropout=rates or None)


def apart_from_caller(value: PyTree) -> PyTree:
    """A copy of a NumPy array, which JAX would go on reading in place after a call has returned."""
    return value.copy() if isinstance(value, np.ndarray) else value


def with_precision(models: PyTree, precision: str) -> PyTree:
    return map_models(lambda model: replace(model, _precision=precision), models)


def on_host(net: Net) -> Model:
    """The net's layers, with its own read-only arrays as leaves. They take scaled inputs."""
    return Model(to_params(net.layers, net.weights), net.layers)


def for_objective(net: Net) -> Model:
    """`on_host`, but taking raw inputs."""
    return replace(on_host(net), _scaler=float32_scaling(net, "An objective"))


def for_caller(net: Net) -> Model:
    """`on_host`, but taking raw inputs, and with only weights as leaves."""
    float32_scaling(net, "A Model")  # It raises for a scaling that float32 cannot apply.
    return replace(on_host(net), _fixed_scaling=net._encoding.scaling)


def with_scaling_of(model: Model, other: Model) -> Model:
    return replace(model, _fixed_scaling=other._fixed_scaling, _scaler=other._scaler)


def without_scaler(model: Model) -> Model:
    return replace(model, _fixed_scaling=None, _scaler=None)


def _scaler_in(model: Model) -> Float32Scaling | None:
    return model._fixed_scaling.in_float32() if model._fixed_scaling else model._scaler


def scale_inputs(scaler: Float32Scaling, x: Float[Array, "*batch in"]) -> Float[Array, "*batch in"]:
    offset, remainder, scale = (jnp.broadcast_to(vector, x.shape) for vector in scaler[:3])
    scaled = (x - offset - remainder) * scale
    if scaler.clip is None:
        return scaled
    return jnp.where(jnp.isinf(x), scaled, jnp.clip(scaled, -scaler.clip, scaler.clip))


def to_device(net: Net) -> Model:
    forks.claim_jax()
    let_flax_serialize()
    with jax.transfer_guard("allow"):
        return jax.device_put(for_caller(net))


@cache
def let_flax_serialize() -> None:
    """Tell Flax of `Model` as a caller is handed one. Any sooner, all would wait for its import."""
    from flax import serialization

    def to_state(model: Model) -> dict[str, PyTree]:
        return {"params": serialization.to_state_dict(model.params)}

    def from_state(model: Model, state: dict[str, PyTree]) -> Model:
        return replace(model, params=serialization.from_state_dict(model.params, state["params"]))

    serialization.register_serialization_state(Model, to_state, from_state, override=True)


def is_net(node: object) -> bool:
    """Whether this is a net in any of its three forms."""
    if isinstance(node, Mapping):
        keys = list(node)  # In Flax 0.12.1, `in` raises for a key that an `nnx.Dict` lacks.
        return "sizes" in keys and ("layers" in keys or "dense" in keys)
    return isinstance(node, Net | Model)


def as_net(value: NetLike, name: str = "net") -> Net:
    if isinstance(value, Net):
        return value
    if isinstance(value, Model):
        return Net.from_flax(value)
    if isinstance(value, Mapping):
        if "sizes" not in value and any(map(is_net, jax.tree.leaves(dict(value), is_leaf=is_net))):
            raise InputError(
                f"{name} is a dict of nets, but must be one net. To train several together, or "
                "with targets, give a Trainer an objective in place of a loss."
            )
        return Net.from_json(value)
    raise InputError(
        f"{name} is {quote(value)}, but must be a Net, a Model or MlpJson. mlpfit.init makes a "
        "net from sizes, and mlpfit.load from a file."
    )


def with_nets_as_models(context: PyTree) -> PyTree:
    """A context with a `Model` for each `Net`, each MlpJson and each `StackedNets` in it."""

    def convert(node: PyTree) -> PyTree:
        if is_stacked(node):
            return stack_models(list(map(convert, node)))
        if is_model(node) and node._fixed_scaling:
            # The scaling becomes leaves, and `vmap` needs the axes of members on every leaf.
            axes, scaler = member_axes(node), node._fixed_scaling.in_float32()
            scaler = jax.tree.map(lambda own: np.broadcast_to(own, axes + own.shape), scaler)
            return replace(node, _fixed_scaling=None, _scaler=scaler)
        if is_model(node) or not is_net(node):
            return node
        return for_objective(as_net(node))

    return jax.tree.map(convert, context, is_leaf=lambda node: is_net(node) or is_stacked(node))


jax.tree_util.register_pytree_with_keys(
    StackedNets,
    lambda nets: ([(jax.tree_util.SequenceKey(i), net) for i, net in enumerate(nets)], None),
    lambda _, nets: StackedNets(nets),
    lambda nets: (nets, None),
)


def member_axes(model: Model) -> Shape:
    """The axes in front of each leaf of a stacked model. Any other model has none."""
    return np.shape(model.params[flax_name(0)]["kernel"])[:-2]


def stack_models(models: list[Model]) -> Model:
    """One stacked model on the host, of models with the same layers."""
    return cast(Model, jax.tree.map(lambda *leaves: np.stack(leaves), *models))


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


def _check_key(key: object) -> None:
    if not hasattr(key, "dtype"):
        raise InputError(f"key is {quote(key)}, but must be one that jax.random.key gives.")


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

    def orthonormal(self, shape: Shape) -> Array:
        return _orthonormal(self.normal(shape))

    def _next_key(self) -> PRNGKeyArray:
        self._key, key = jax.random.split(self._key)
        return key


@jax.jit
def _orthonormal(normal: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """Uniformly distributed orthonormal columns, from a tall matrix of standard normal numbers.

    Householder's QR reflects each column of such a matrix onto an axis, which leaves the columns
    after it normal and independent. So Q has the same distribution if each reflection is taken
    straight from its column, and nothing is decomposed (Stewart, 1980).

    `jnp.linalg.qr` hangs under `vmap` on a CPU: jaxlib shares a batch out over XLA's pool, and
    waits for it on a thread of that pool, so as many batches as threads leave none to do the work.
    """
    rows, columns = normal.shape
    axes, x = jnp.eye(columns, rows, dtype=normal.dtype), jnp.triu(normal.T)
    signs = jnp.where((x * axes).sum(1, keepdims=True) < 0, -1, 1).astype(normal.dtype)
    v = x + axes * signs * jnp.linalg.norm(x, axis=1, keepdims=True)
    # Each reflection is then I - v'v. A row of zeros, as in the padding, reflects nothing.
    v *= jax.lax.rsqrt(jnp.maximum((v * v).sum(1, keepdims=True) / 2, 1e-30))
    size = min(_REFLECTIONS_AT_ONCE, columns)
    v = jnp.pad(v, ((0, -columns % size), (0, 0))).reshape(math.ceil(columns / size), size, rows)

    def apply_block(q: Array, block: Array) -> tuple[Array, None]:
        # The block's reflections together are I - V'TV, where T is the inverse of I + overlaps.
        # Each turn of the loop settles one more row of T.
        overlaps, identity = jnp.triu(block @ block.T, 1), jnp.eye(size, dtype=normal.dtype)
        t = jax.lax.fori_loop(2, size, lambda _, t: identity - overlaps @ t, identity - overlaps)
        return q - block.T @ (t @ (block @ q)), None

    with jax.default_matmul_precision("highest"):
        # Without the signs, some orientations would be favoured.
        q, _ = jax.lax.scan(apply_block, (-signs * axes).T, v, reverse=True)
    return q
