"""The recipe's optimizer, schedule and loss, and the trainer that has them.

They follow ideas of RealMLP (Holzmüller, Grinsztajn and Steinwart, 2024), moved from the
architecture into the optimizer, so that the net is a plain one at every step.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from mlpfit.base.checks import non_negative
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import PyTree
from mlpfit.core import optimizers
from mlpfit.core.losses import BINARY, CATEGORICAL, SPARSE, Loss, link_of, parse_loss
from mlpfit.core.model import on_host
from mlpfit.core.optimizers import (
    OPTIMIZERS,
    Decaying,
    Number,
    Optimizer,
    Schedule,
    Scheduled,
    parse_optimizer,
)
from mlpfit.net.flax_params import Params, flax_name
from mlpfit.net.head import Head
from mlpfit.net.net import Net
from mlpfit.tabular.fitting.choices import TrainingChoices
from mlpfit.tabular.fitting.settings import Setting
from mlpfit.training.trainer import Trainer

_BIAS_RATE = 0.1
_WARM_UP = 0.1
_LR_BATCH = 256
"""Smaller batches are noisier, so their rate falls with the root of their size."""
_STEADY_SHARE = 0.25
"""Of the peak rate, for training that has no planned end."""


class GainState(NamedTuple):
    """The state of `adam_with_gains`."""

    gains: Array
    """One for each input. The first kernel is trained as if it were `gains[:, None] * base`."""
    adam: PyTree


def adam_with_gains(lr: Array, weight_decay: Number) -> optax.GradientTransformation:
    """Adam, with steps of `lr / sqrt(fan-in)`, slower biases, and a learned gain on each input."""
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
        updates = jax.tree.map(change, directions, params)
        updates[first]["kernel"] = growth[:, None] * (kernel + updates[first]["kernel"]) - kernel
        return updates, GainState(state.gains * growth, moments)

    return optax.GradientTransformation(init, update)


def drawn_gains(lr: Array, weight_decay: Number) -> optax.GradientTransformation:
    """`adam_with_gains`, whose gains start as the first kernel's rows stand to He's initializer."""
    adam = adam_with_gains(lr, weight_decay)

    def init(params: Params) -> GainState:
        kernel = params[flax_name(0)]["kernel"]
        gains = jnp.sqrt(jnp.square(kernel).mean(1) * len(kernel) / 2)
        return adam.init(params)._replace(gains=gains)

    return optax.GradientTransformation(init, adam.update)


def warm_cosine(step: Array, peak: Array, steps: Array) -> Array:
    """Unlike optax's cosine schedules, this can have its length traced."""
    done = jnp.minimum((step + 0.5) / steps, 1)
    return peak * jnp.minimum(done / _WARM_UP, 1) * (1 + jnp.cos(jnp.pi * done)) / 2


def trainer_for(
    net: Net,
    setting: Setting,
    choices: TrainingChoices,
    *,
    batch_size: int,
    steps: int | None,
    has_gains: bool = False,
) -> Trainer[Net]:
    """For a run of that many steps, or with None for one that has no planned end."""
    if choices.optimizer is None:
        decay = setting.weight_decay if choices.weight_decay is None else choices.weight_decay
        optimizer: Optimizer = Decaying(drawn_gains if has_gains else adam_with_gains, decay)
        lr: float | Schedule | None = _rate(choices.lr, setting, batch_size, steps)
    else:
        optimizer, lr = _with_decay(choices.optimizer, choices.weight_decay), choices.lr
    return Trainer(
        net,
        optimizer=optimizer,
        lr=lr,
        loss=_loss(net._head, choices.loss),
        metrics=() if choices.metrics is None else choices.metrics,
        clip_norm=choices.clip_norm,
        seed=choices.seed,
        devices=choices.devices,
        precision="highest" if choices.precision is None else choices.precision,
    )


def searches_line(optimizer: Optimizer, net: Net) -> bool:
    """Whether a caller's optimizer needs all the rows in each batch."""
    return optimizers.searches_line(parse_optimizer(optimizer, None)[0], on_host(net).params)


def _rate(
    chosen: float | Schedule | None, setting: Setting, batch_size: int, steps: int | None
) -> float | Schedule:
    if callable(chosen):
        return chosen
    if chosen is None:
        peak = setting.lr * min(1, batch_size / _LR_BATCH) ** 0.5
    else:
        peak = non_negative(chosen, "lr")
    return Scheduled(warm_cosine, (peak, steps)) if steps else peak * _STEADY_SHARE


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
    if chosen is None:
        return _loss_for(head)
    loss = parse_loss(chosen)
    if head.is_exclusive and loss == SPARSE:
        return CATEGORICAL  # The same loss, for the one-hot labels that a problem holds.
    if link_of(loss) and head.link is None and head.activation == "linear":
        raise InputError(
            f"loss is {loss!r}, which would train logits, but the target is read as numbers. Give "
            "task='classification', or a net that ends in sigmoid or softmax."
        )
    return chosen


def _loss_for(head: Head) -> Loss:
    if not head.is_exclusive:
        return "mse"
    if head.link == "sigmoid" and head.activation in ("sigmoid", "linear"):
        return BINARY
    if head.activation == "linear" or (head.logits_precede_activation and len(head.classes) == 1):
        return CATEGORICAL
    ending = head.activation or "a step after its activation"
    raise InputError(f"A last layer with {ending} cannot give these classes' chances.")
