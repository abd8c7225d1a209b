"""The recipe's optimizer, schedule and loss, as options of a `Trainer`.

They follow ideas of RealMLP (Holzmüller, Grinsztajn and Steinwart, 2024), moved from the
architecture into the optimizer, so that the net is a plain one at every step.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array

from mlpfit.base.checks import non_negative
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import PyTree
from mlpfit.core.losses import BINARY, CATEGORICAL, SPARSE, Loss, link_of, parse_loss
from mlpfit.core.optimizers import OPTIMIZERS, Number, Optimizer, parse_optimizer
from mlpfit.core.rule import UPDATE_OPTIONS
from mlpfit.net.flax_params import Params, flax_name
from mlpfit.net.head import Head
from mlpfit.tabular.fitting.fit import Fit
from mlpfit.tabular.fitting.settings import Options, Setting

_BIAS_RATE = 0.1
"""The rate of the biases, as a share of that of the kernels."""
_WARM_UP = 0.1
"""The share of the steps in which the rate rises to its peak."""
_LR_BATCH = 256
"""Batches below this size are noisier, so their rate falls with the root of their size."""
_STEADY_SHARE = 0.25
"""The rate of training that has no planned end, as a share of the peak rate."""


class GainState(NamedTuple):
    """The state of `adam_with_gains`."""

    gains: Array
    """One for each input. The first kernel is trained as if it were `gains[:, None] * base`."""
    adam: PyTree


def adam_with_gains(
    lr: Array, weight_decay: Number, last_rate: Number = 1.0
) -> optax.GradientTransformation:
    """Adam, with steps of `lr / sqrt(fan-in)`, slower biases, and a learned gain on each input.

    The last layer's steps are `last_rate` times as long.
    """
    adam, first = optax.scale_by_adam(b2=0.95), flax_name(0)

    def init(params: Params) -> GainState:
        gains = jnp.ones(len(params[first]["kernel"]))
        return GainState(gains, adam.init((params, gains)))

    def change(direction: Array, w: Array) -> Array:
        if w.ndim == 1:
            return -lr * _BIAS_RATE * direction
        return -lr * (direction / len(w) ** 0.5 + weight_decay * w)

    def update(grads: Params, state: GainState, params: Params) -> tuple[Params, GainState]:
        kernel = params[first]["kernel"]
        log_gain_grads = (grads[first]["kernel"] * kernel).sum(1)
        (directions, log_gain_directions), moments = adam.update(
            (grads, log_gain_grads), state.adam
        )
        growth = jnp.exp(-lr * log_gain_directions)
        directions[first]["kernel"] *= state.gains[:, None]
        last = next(name for i in reversed(range(len(params))) if (name := flax_name(i)) in params)
        directions[last] = jax.tree.map(lambda own: last_rate * own, directions[last])
        updates = jax.tree.map(change, directions, params)
        updates[first]["kernel"] = growth[:, None] * (kernel + updates[first]["kernel"]) - kernel
        return updates, GainState(state.gains * growth, moments)

    return optax.GradientTransformation(init, update)


def drawn_gains(lr: Array, weight_decay: Number, last_rate: Number) -> optax.GradientTransformation:
    """`adam_with_gains`, with each gain starting at its kernel row's size over He's usual size."""
    adam = adam_with_gains(lr, weight_decay, last_rate)

    def init(params: Params) -> GainState:
        kernel = params[flax_name(0)]["kernel"]
        gains = jnp.sqrt(jnp.square(kernel).mean(1) * len(kernel) / 2)
        return adam.init(params)._replace(gains=gains)

    return optax.GradientTransformation(init, adam.update)


def warm_cosine(step: Array, peak: Array, steps: Array) -> Array:
    """A warm-up and a cosine decay. Unlike optax's schedules, it takes its length as data."""
    done = jnp.minimum((step + 0.5) / steps, 1)
    return peak * jnp.minimum(done / _WARM_UP, 1) * (1 + jnp.cos(jnp.pi * done)) / 2


def epochs_as_far_as(epoch: int, epochs: int, options: Options) -> int:
    """The length of a run that learns as much as one of `epochs` has learnt by `epoch`.

    Under `warm_cosine` that is where the rates add up to the same, as the last ones are tiny.
    """
    if "optimizer" in options or callable(options.get("lr")):
        return epoch
    done = (np.arange(epochs) + 0.5) / epochs
    rates = np.minimum(done / _WARM_UP, 1) * (1 + np.cos(np.pi * done))
    return math.ceil(round(epochs * rates[:epoch].sum() / rates.sum(), 6))


def trainer_options(
    fit: Fit,
    setting: Setting,
    options: Options,
    batch_size: int,
    steps: int | None,
    last_rate: float = 1.0,
) -> dict[str, Any]:
    """The keywords of `Trainer` for a run of that many steps, or with None for one with no end."""
    lr = options.get("lr")
    if "optimizer" in options:
        optimizer = _with_decay(options["optimizer"], options.get("weight_decay"))
    else:
        # The numbers of a Partial are data, so another decay, rate or length compiles nothing.
        decay = float(options.get("weight_decay", setting.weight_decay))
        adam = drawn_gains if fit.ramps else adam_with_gains
        optimizer = Partial(adam, weight_decay=decay, last_rate=last_rate)
        if not callable(lr):
            usual = setting.lr * min(1, batch_size / _LR_BATCH) ** 0.5
            peak = usual if lr is None else non_negative(lr, "lr")
            lr = peak * _STEADY_SHARE
            if steps:
                lr = Partial(warm_cosine, peak=peak, steps=float(steps))
    loss = _loss(fit.net._head, options.get("loss"))
    given = {name: value for name, value in options.items() if name in UPDATE_OPTIONS}
    return given | {"optimizer": optimizer, "lr": lr, "loss": loss}


def has_usual_loss(fit: Fit, options: Options) -> bool:
    """Whether the loss of training is the one that a `Likelihood` computes."""
    loss = _loss(fit.net._head, options.get("loss"))
    return fit.has_softplus or parse_loss(loss) == parse_loss(_usual_loss(fit.net._head))


def _with_decay(optimizer: Optimizer, weight_decay: float | None) -> Optimizer:
    if weight_decay is None:
        return optimizer
    parsed, _ = parse_optimizer(optimizer, None)
    if not isinstance(parsed, str | Mapping) or "weight_decay" not in OPTIMIZERS.arguments(parsed):
        raise InputError(
            f"weight_decay goes with the default optimizer or with 'adamw', not {quote(optimizer)}."
        )
    named = optimizer if isinstance(optimizer, Mapping) else {"name": optimizer}
    return {**named, "weight_decay": weight_decay}


def _loss(head: Head, chosen: Loss | None) -> Loss:
    """The caller's loss if it suits the net's last layer, or else the usual one for that layer."""
    if chosen is None:
        return _usual_loss(head)
    loss = parse_loss(chosen)
    if head.is_exclusive and loss == SPARSE:
        return CATEGORICAL  # The same loss, for the one-hot labels that `TableData` holds.
    if link_of(loss) and head.link is None and head.activation == "linear":
        raise InputError(
            f"loss is {loss!r}, which would train logits, but the target is read as numbers. Give "
            "task='classification', or a net that ends in sigmoid or softmax."
        )
    return chosen


def _usual_loss(head: Head) -> Loss:
    if not head.is_exclusive:
        return "mse"
    if head.link == "sigmoid" and head.activation in ("sigmoid", "linear"):
        return BINARY
    if head.activation == "linear" or (head.logits_precede_activation and len(head.classes) == 1):
        return CATEGORICAL
    ending = head.activation or "a step after its activation"
    raise InputError(f"A last layer with {ending} cannot give these classes' chances.")
