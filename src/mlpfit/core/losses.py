"""TensorFlow.js's losses. Each maps targets and predictions `(rows, out)` to `(rows,)`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from mlpfit.base.checks import positive
from mlpfit.base.errors import InputError
from mlpfit.base.hashing import hashable
from mlpfit.base.vocabulary import Spec, Vocabulary, name_of
from mlpfit.core.activations import activate, clip
from mlpfit.core.outputs import Outputs
from mlpfit.net.head import Head, Link
from mlpfit.net.regularization import EPSILON, magnitude

Batched = Float[Array, "batch out"]
PerRow = Float[Array, " batch"]
Loss = Spec | Callable[[Array, Array], Array]
BINARY = "binary_crossentropy"
CATEGORICAL = "categorical_crossentropy"
SPARSE = "sparse_categorical_crossentropy"
_LINKS: dict[str | None, Link] = {BINARY: "sigmoid", CATEGORICAL: "softmax", SPARSE: "softmax"}


def mean_squared_error(y: Batched, p: Batched) -> PerRow:
    return optax.squared_error(p, y).mean(-1)


def mean_absolute_error(y: Batched, p: Batched) -> PerRow:
    return magnitude(p - y).mean(-1)


def mean_absolute_percentage_error(y: Batched, p: Batched) -> PerRow:
    return 100 * (magnitude(p - y) / clip(jnp.abs(y), EPSILON)).mean(-1)


def mean_squared_logarithmic_error(y: Batched, p: Batched) -> PerRow:
    return mean_squared_error(jnp.log1p(clip(y, EPSILON)), jnp.log1p(clip(p, EPSILON)))


def hinge(y: Batched, p: Batched) -> PerRow:
    return jax.nn.relu(1 - y * p).mean(-1)


def squared_hinge(y: Batched, p: Batched) -> PerRow:
    return jnp.square(jax.nn.relu(1 - y * p)).mean(-1)


def categorical_hinge(y: Batched, p: Batched) -> PerRow:
    return jax.nn.relu(1 + ((1 - y) * p).max(-1) - (y * p).sum(-1))


def logcosh(y: Batched, p: Batched) -> PerRow:
    return optax.log_cosh(p, y).mean(-1)


def huber(y: Batched, p: Batched, *, delta: float = 1.0) -> PerRow:
    return optax.huber_loss(p, y, delta=delta).mean(-1)


def categorical_crossentropy(y: Batched, p: Batched) -> PerRow:
    total = p.sum(-1, keepdims=True)  # After relu, it can be 0.
    return -(y * jnp.log(_probability(p / jnp.where(total == 0, 1, total)))).sum(-1)


def sparse_categorical_crossentropy(y: Batched, p: Batched) -> PerRow:
    """`y` has been made one-hot."""
    return categorical_crossentropy(y, _probability(p))


def binary_crossentropy(y: Batched, p: Batched) -> PerRow:
    q = _probability(p)
    return -(y * jnp.log(q) + (1 - y) * jnp.log1p(-q)).mean(-1)


def kullback_leibler_divergence(y: Batched, p: Batched) -> PerRow:
    return (y * jnp.log(clip(y, EPSILON, 1) / clip(p, EPSILON, 1))).sum(-1)


def poisson(y: Batched, p: Batched) -> PerRow:
    return (p - y * jnp.log(p + EPSILON)).mean(-1)


def cosine_proximity(y: Batched, p: Batched) -> PerRow:
    return -(_unit_length(y) * _unit_length(p)).sum(-1)


def _unit_length(rows: Batched) -> Batched:
    return rows * jax.lax.rsqrt(clip((rows * rows).sum(-1, keepdims=True), EPSILON))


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


def parse_loss(loss: Loss) -> Loss:
    return hashable(loss) if callable(loss) else LOSSES.parse(loss, "loss")


def loss_name(loss: Loss) -> str | None:
    return None if callable(loss) else name_of(loss)


def link_of(loss: Loss) -> Link | None:
    """How a cross-entropy reads logits. Other losses take the outputs as they are."""
    return _LINKS.get(loss_name(loss))


def row_losses(loss: Loss, y: Batched, out: Outputs, head: Head) -> PerRow:
    """One value a row. Cross-entropy starts from the logits wherever there are any.

    The clipped form would have no gradient on the rows that are most confidently wrong.
    """
    if callable(loss):
        return _one_a_row(loss, y, out.values)
    link = link_of(loss)
    if link is None:
        return LOSSES.bind(loss)(y, out.values)
    head = head.read_with(link)
    logits = out.logits(head)
    if logits is None or head.link != link:
        return mean_over_targets(LOSSES.bind(loss), y, probabilities(out, head), head)
    if link == "sigmoid":
        return optax.sigmoid_binary_cross_entropy(logits, y).mean(-1)
    return mean_over_targets(lambda y, z: optax.softmax_cross_entropy(z, y), y, logits, head)


def probabilities(out: Outputs, head: Head) -> Batched:
    return head.probabilities(out.values, activate)


def mean_over_targets(
    figure: Callable[[Array, Array], Array], y: Batched, values: Batched, head: Head
) -> Array:
    """A figure of each row, worked out for the classes of each target in turn."""
    each = list(map(figure, head.by_target(y), head.by_target(values)))
    return each[0] if len(each) == 1 else jnp.stack(each).mean(0)


def _one_a_row(function: Callable[[Array, Array], Array], y: Batched, p: Batched) -> PerRow:
    values = function(y, p)
    shape = getattr(values, "shape", type(values).__name__)
    if shape not in ((len(y),), (len(y), 1)):
        raise InputError(
            f"The loss or metric {function!r} returned {shape} for predictions of shape "
            f"{p.shape}, but must return one value a row, ({len(y)},)."
        )
    return jnp.asarray(values, jnp.float32).reshape(len(y))
