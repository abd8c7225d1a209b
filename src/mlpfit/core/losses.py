"""TensorFlow.js's losses. Each maps targets and predictions `(rows, out)` to `(rows,)`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from mlpfit.base.checks import positive
from mlpfit.base.errors import InputError
from mlpfit.base.vocabulary import Spec, Vocabulary, name_of
from mlpfit.core.activations import clip
from mlpfit.core.outputs import Outputs
from mlpfit.net.regularization import EPSILON, magnitude

Array = jax.Array
Loss = Spec | Callable[[Array, Array], Array]
BINARY = "binary_crossentropy"
CATEGORICAL = "categorical_crossentropy"
SPARSE = "sparse_categorical_crossentropy"


def mean_squared_error(y: Array, p: Array) -> Array:
    return optax.squared_error(p, y).mean(-1)


def mean_absolute_error(y: Array, p: Array) -> Array:
    return magnitude(p - y).mean(-1)


def mean_absolute_percentage_error(y: Array, p: Array) -> Array:
    return 100 * (magnitude(p - y) / clip(jnp.abs(y), EPSILON)).mean(-1)


def mean_squared_logarithmic_error(y: Array, p: Array) -> Array:
    return mean_squared_error(jnp.log1p(clip(y, EPSILON)), jnp.log1p(clip(p, EPSILON)))


def hinge(y: Array, p: Array) -> Array:
    return jax.nn.relu(1 - y * p).mean(-1)


def squared_hinge(y: Array, p: Array) -> Array:
    return jnp.square(jax.nn.relu(1 - y * p)).mean(-1)


def categorical_hinge(y: Array, p: Array) -> Array:
    return jax.nn.relu(1 + ((1 - y) * p).max(-1) - (y * p).sum(-1))


def logcosh(y: Array, p: Array) -> Array:
    return optax.log_cosh(p, y).mean(-1)


def huber(y: Array, p: Array, *, delta: float = 1.0) -> Array:
    return optax.huber_loss(p, y, delta=delta).mean(-1)


def categorical_crossentropy(y: Array, p: Array) -> Array:
    total = p.sum(-1, keepdims=True)  # After relu, it can be 0.
    return -(y * jnp.log(_probability(p / jnp.where(total == 0, 1, total)))).sum(-1)


def sparse_categorical_crossentropy(y: Array, p: Array) -> Array:
    """`y` has been made one-hot."""
    return categorical_crossentropy(y, _probability(p))


def binary_crossentropy(y: Array, p: Array) -> Array:
    q = _probability(p)
    return -(y * jnp.log(q) + (1 - y) * jnp.log1p(-q)).mean(-1)


def kullback_leibler_divergence(y: Array, p: Array) -> Array:
    return (y * jnp.log(clip(y, EPSILON, 1) / clip(p, EPSILON, 1))).sum(-1)


def poisson(y: Array, p: Array) -> Array:
    return (p - y * jnp.log(p + EPSILON)).mean(-1)


def cosine_proximity(y: Array, p: Array) -> Array:
    y, p = (v * jax.lax.rsqrt(clip((v * v).sum(-1, keepdims=True), EPSILON)) for v in (y, p))
    return -(y * p).sum(-1)


def _probability(p: Array) -> Array:
    return clip(p, EPSILON, 1 - EPSILON)


_FUNCTIONS: list[Callable[..., Array]] = [
    mean_squared_error,
    mean_absolute_error,
    mean_absolute_percentage_error,
    mean_squared_logarithmic_error,
    hinge,
    squared_hinge,
    categorical_hinge,
    logcosh,
    huber,
    categorical_crossentropy,
    sparse_categorical_crossentropy,
    binary_crossentropy,
    kullback_leibler_divergence,
    poisson,
    cosine_proximity,
]
LOSSES = Vocabulary(
    {function.__name__: function for function in _FUNCTIONS},
    aliases={
        "mse": "mean_squared_error",
        "mae": "mean_absolute_error",
        "mape": "mean_absolute_percentage_error",
        "msle": "mean_squared_logarithmic_error",
        "kld": "kullback_leibler_divergence",
        "kl_divergence": "kullback_leibler_divergence",
        "cosine": "cosine_proximity",
        "huber_loss": "huber",
    },
    checks={"delta": positive},
)


def loss_name(loss: Loss) -> str | None:
    return None if callable(loss) else name_of(loss)


def row_losses(loss: Loss, y: Array, out: Outputs) -> Array:
    """One value a row. Cross-entropy starts from the logits wherever there are any.

    The clipped form would have no gradient on the rows that are most confidently wrong.
    """
    if callable(loss):
        return _one_a_row(loss, y, out.values)
    name = name_of(loss)
    if name == BINARY and out.activation in ("sigmoid", "linear"):
        return optax.sigmoid_binary_cross_entropy(out.logits, y).mean(-1)
    if name in (CATEGORICAL, SPARSE) and out.activation in ("softmax", "log_softmax", "linear"):
        return optax.softmax_cross_entropy(out.logits, y)
    return LOSSES.bind(loss)(y, out.values)


def probabilities(loss: Loss, out: Outputs) -> Array:
    """The outputs as `loss` reads them."""
    name = loss_name(loss)
    if out.activation == "log_softmax" or (
        out.activation == "linear" and name in (CATEGORICAL, SPARSE)
    ):
        return jax.nn.softmax(out.logits)
    if out.activation == "linear" and name == BINARY:
        return jax.nn.sigmoid(out.logits)
    return out.values


def _one_a_row(function: Callable[..., Any], y: Array, p: Array) -> Array:
    values = function(y, p)
    shape = getattr(values, "shape", type(values).__name__)
    if shape not in ((len(y),), (len(y), 1)):
        raise InputError(
            f"The loss or metric {function!r} returned {shape} for predictions of shape "
            f"{p.shape}, but must return one value a row, ({len(y)},)."
        )
    return jnp.asarray(values, jnp.float32).reshape(len(y))
