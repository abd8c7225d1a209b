"""The named losses. Each maps targets and predictions `(rows, out)` to `(rows,)`.

All but `quantile` and `gaussian` are TensorFlow.js's. Those two have several outputs a target.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from mlpfit.base.checks import Spec, Vocabulary, name_of, number_check, positive
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray
from mlpfit.core.activations import activate, clip
from mlpfit.core.functions import blaming, hashable, name_of_function
from mlpfit.net.dense import EPSILON, magnitude
from mlpfit.net.head import Head, Link, Outputs

Batched = Float[Array, "batch out"]
Targets = Float[Array, "batch targets"]
"""As many as the outputs, unless the loss has several of those for each."""
PerRow = Float[Array, " batch"]
Loss = Spec | Callable[[Array, Array], Array]
"""A name with any arguments, or a function `(y_true, y_pred)` that gives one value for each row."""
BINARY = "binary_crossentropy"
CATEGORICAL = "categorical_crossentropy"
SPARSE = "sparse_categorical_crossentropy"
_LINKS: dict[str | None, Link] = {BINARY: "sigmoid", CATEGORICAL: "softmax", SPARSE: "softmax"}
_OF_PROBABILITIES = (*_LINKS, "kullback_leibler_divergence")
_POWERS = ("mean_squared_error", "mean_absolute_error", "quantile")
_LINEAR_IN_THE_END = ("huber", "logcosh")
DISTANCES = (*_POWERS, *_LINEAR_IN_THE_END)
"""The losses that still make sense of standardized targets."""
_SMALL_ERROR, _FAINT_LOSS = 0.01, 1e-4
_TRIAL_ROWS = 1009
"""A number of rows that no other axis is likely to have."""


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
    # Near 0, float32 would round away all that the usual form has beside log(2).
    near = clip(p - y, -_SMALL_ERROR, _SMALL_ERROR)
    return jnp.where(jnp.abs(p - y) < _SMALL_ERROR, near**2 / 2, optax.log_cosh(p, y)).mean(-1)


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


def quantile(y: Targets, p: Batched, *, q: tuple[float, ...] = (0.5,)) -> PerRow:
    """The pinball loss. `p` has each quantile of the first target, then those of the next."""
    under, levels = y[..., None] - p.reshape(*y.shape, len(q)), jnp.array([[q]], jnp.float32)
    return jnp.maximum(levels * under, (levels - 1) * under).mean((1, 2))


def gaussian(y: Targets, p: Batched) -> PerRow:
    """The negative log-likelihood. `p` has the means, then the logarithms of the deviations."""
    mean, log_deviation = jnp.split(p, 2, axis=-1)
    squares = jnp.square((y - mean) * jnp.exp(-log_deviation))
    return (log_deviation + (squares + math.log(2 * math.pi)) / 2).mean(-1)


def _quantiles(value: object, name: str) -> tuple[float, ...]:
    check = number_check("a number between 0 and 1", lambda level: 0 < level < 1)
    if not isinstance(value, Iterable) or isinstance(value, str) or getattr(value, "ndim", 1) == 0:
        return (check(value, name),)
    levels = tuple(check(level, f"{name}[{i}]") for i, level in enumerate(value))
    if not levels:
        raise InputError(f"{name} is {quote(value)}, but must list one quantile or more.")
    return levels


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
    quantile,
    gaussian,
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
    checks={"delta": positive, "q": _quantiles},
)


def parse_loss(loss: Loss) -> Loss:
    return hashable(loss) if callable(loss) else LOSSES.parse(loss, "loss")


def loss_name(loss: Loss) -> str | None:
    return None if callable(loss) else name_of(loss)


def is_for_numbers(loss: Loss) -> bool:
    """Whether choosing this loss says that the targets are amounts, and not classes."""
    relative = ("mean_absolute_percentage_error", "mean_squared_logarithmic_error")
    return loss_name(loss) in (*DISTANCES, *relative, "poisson", "gaussian")


def outputs_a_target(loss: Loss) -> int:
    return 2 if loss_name(loss) == "gaussian" else len(_levels(loss))


def by_target(loss: Loss, values: AnyArray) -> AnyArray:
    """Outputs `(rows, out)` as `(rows, targets, outputs_a_target)`."""
    if loss_name(loss) == "gaussian":
        return values.reshape(len(values), 2, -1).swapaxes(1, 2)
    return values.reshape(len(values), -1, outputs_a_target(loss))


def central(loss: Loss, values: AnyArray) -> AnyArray:
    """Of each target's outputs, the mean, or the quantile that is nearest to the median."""
    if outputs_a_target(loss) == 1:
        return values
    distances = [abs(level - 0.5) for level in _levels(loss)]
    return by_target(loss, values)[..., distances.index(min(distances))]


def _levels(loss: Loss) -> tuple[float, ...]:
    """The quantiles of that loss. Any other has one central output."""
    if callable(loss) or name_of(loss) != "quantile":
        return (0.5,)
    return LOSSES.arguments(loss)["q"]


def link_of(loss: Loss) -> Link | None:
    """How a cross-entropy reads logits. Other losses take the outputs as they are."""
    return _LINKS.get(loss_name(loss))


def row_losses(loss: Loss, y: Targets, out: Outputs, head: Head) -> PerRow:
    """One value a row. Cross-entropy starts from the logits wherever there are any.

    The clipped form would have no gradient on the rows that are most confidently wrong.
    """
    if callable(loss):
        return _one_a_row(loss, y, out.values)
    link = link_of(loss)
    head = head.read_with(link)
    logits = out.logits(head)
    if logits is not None and link == head.link == "softmax":
        return mean_over_targets(lambda y, z: optax.softmax_cross_entropy(z, y), y, logits, head)
    if logits is not None and link == head.link and not head.shares_sigmoids:
        return optax.sigmoid_binary_cross_entropy(logits, y).mean(-1)
    if not head.is_judged_by_probabilities and loss_name(loss) not in _OF_PROBABILITIES:
        return LOSSES.bind(loss)(y, out.values)
    chances = probabilities(out, head)
    if head.is_exclusive or link == "softmax":
        y, chances = head.of_every_class(y), head.of_every_class(chances)
    return mean_over_targets(LOSSES.bind(loss), y, chances, head)


def stand_ins(
    loss: Loss, y: Targets, out: Outputs, head: Head, deviation: Array | None
) -> PerRow | None:
    """What is minimised in place of `row_losses`, if anything. It has the same best predictions.

    `deviation` is that of the target of each output, if the net was trained on standardized ones.
    """
    name = loss_name(loss)
    if name == BINARY and head.shares_sigmoids:
        # Each sigmoid is then a probability too, which readers of the bare outputs rely on.
        return row_losses(loss, y, out, replace(head, is_exclusive=False))
    if deviation is None or head.is_judged_by_probabilities:
        return None
    if callable(loss):
        return _one_a_row(loss, y, out.values) / _faintness(
            loss, jnp.broadcast_to(deviation, y.shape)
        )
    if name not in DISTANCES:
        return None
    if name in _POWERS:
        return row_losses(loss, y / central(loss, deviation), Outputs(out.values / deviation), head)
    # These are squares up to a bend, which stays where it is in raw units.
    bend = LOSSES.arguments(loss).get("delta", 1.0)
    each = LOSSES.bind(loss)(y[..., None], out.values[..., None])
    return (each / deviation / jnp.minimum(deviation, bend)).mean(-1)


def _faintness(function: Callable[[Array, Array], Array], deviation: Batched) -> Array:
    """What an error of one deviation costs under a caller's loss if that is tiny, and otherwise 1.

    Its gradient would then be lost beside an optimizer's epsilon. The result is the same for every
    batch, so dividing by it changes no best prediction.
    """
    right, wrong = (_one_a_row(function, deviation, n * deviation)[0] for n in (1, 2))
    cost = jnp.abs(wrong - right)
    return jnp.where((cost > 0) & (cost < _FAINT_LOSS), cost, 1)


def probabilities(out: Outputs, head: Head) -> Batched:
    return head.probabilities(out.values, activate)


def mean_over_targets(
    figure: Callable[[Array, Array], Array], y: Batched, values: Batched, head: Head
) -> Array:
    """A figure of each row, worked out for the classes of each target in turn."""
    each = list(map(figure, head.by_target(y), head.by_target(values)))
    return each[0] if len(each) == 1 else jnp.stack(each).mean(0)


def _one_a_row(function: Callable[[Array, Array], Array], y: Targets, p: Batched) -> PerRow:
    culprit = f"The loss or metric {name_of_function(function)}"
    with blaming(culprit):
        try:
            with jax.numpy_rank_promotion("raise"):
                values = function(y, p)
        except ValueError as error:
            if not is_rank_promotion(error):
                raise
            # A weight for each output, `(out,)` against `(rows, out)`, is as it should be.
            with jax.numpy_rank_promotion("allow"):
                if _pairs_rows(function, y.shape[1]):
                    raise rank_promotion_refusal(culprit, error) from error
                values = function(y, p)
    shape = getattr(values, "shape", type(values).__name__)
    if shape not in ((len(y),), (len(y), 1)):
        raise InputError(
            f"{culprit} returned {shape} for predictions of shape {p.shape}, but must return one "
            f"value a row, ({len(y)},)."
        )
    return jnp.asarray(values, jnp.float32).reshape(len(y))


def is_rank_promotion(error: ValueError) -> bool:
    return "rank_promotion" in str(error)


def rank_promotion_refusal(culprit: str, error: ValueError) -> InputError:
    return InputError(
        f"{culprit} combines arrays of different ranks, which is how (n,) and (n, 1) silently "
        "become (n, n). Add or drop the axis, or allow it inside "
        f"`with jax.numpy_rank_promotion('allow')`. JAX says: {error}"
    )


def _pairs_rows(function: Callable[[Array, Array], Array], width: int) -> bool:
    """Whether the function sets every row against every other, as `(n,)` minus `(n, 1)` does.

    Refusing every broadcast between ranks would also refuse a loss that weighs its outputs.
    """
    from jax.extend.core import Jaxpr, subjaxprs  # It is slow to import, and seldom needed.

    def has_pairs(jaxpr: Jaxpr) -> bool:
        shapes = (getattr(made.aval, "shape", ()) for step in jaxpr.eqns for made in step.outvars)
        is_here = any(shape.count(_TRIAL_ROWS) > 1 for shape in shapes)
        return is_here or any(map(has_pairs, subjaxprs(jaxpr)))

    rows = jax.ShapeDtypeStruct((_TRIAL_ROWS, width), jnp.float32)
    with suppress(TypeError, ValueError):  # It may be made for one size of batch.
        return has_pairs(jax.make_jaxpr(lambda y, p: function(y, p))(rows, rows).jaxpr)
    return False
