"""The optimizer, schedule and loss that `fit_table` uses.

They follow ideas of RealMLP (Holzmüller, Grinsztajn and Steinwart, 2024), moved from the
architecture into the optimizer, so that the net is a plain one at every step.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from mlpfit.core.losses import Loss, row_losses
from mlpfit.core.outputs import Outputs
from mlpfit.net.head import by_target
from mlpfit.net.weights import flax_name

Array = jax.Array
_BIAS_RATE, _WEIGHT_DECAY = 0.1, 0.1
_WARM_UP = 0.1
_SMOOTHING = 0.1


class GainState(NamedTuple):
    gains: Array
    """One for each input. The first kernel is trained as if it were `gains[:, None] * base`."""
    adam: Any


def adam_with_gains(lr: Array) -> optax.GradientTransformation:
    """Adam, with steps of `lr / sqrt(fan-in)`, slower biases, and a learned gain on each input."""
    adam, first = optax.scale_by_adam(b2=0.95), flax_name(0)

    def init(params: Any) -> GainState:
        gains = jnp.ones(len(params[first]["kernel"]))
        return GainState(gains, adam.init((params, gains)))

    def change(direction: Array, w: Array) -> Array:
        if w.ndim == 1:
            return -lr * _BIAS_RATE * direction
        return -lr * (direction / len(w) ** 0.5 + _WEIGHT_DECAY * w)

    def update(grads: Any, state: GainState, params: Any) -> tuple[Any, GainState]:
        kernel, of_kernel = params[first]["kernel"], grads[first]["kernel"]
        of_log_gains = (of_kernel * kernel).sum(1)
        (directions, toward), moments = adam.update((grads, of_log_gains), state.adam)
        growth = jnp.exp(-lr * toward)
        directions[first]["kernel"] *= state.gains[:, None]
        updates = jax.tree.map(change, directions, params)
        updates[first]["kernel"] = growth[:, None] * (kernel + updates[first]["kernel"]) - kernel
        return updates, GainState(state.gains * growth, moments)

    return optax.GradientTransformation(init, update)


def warm_cosine(step: Array, peak: Array, steps: Array) -> Array:
    """Unlike optax's cosine schedules, this can have its length traced."""
    done = jnp.minimum((step + 0.5) / steps, 1)
    return peak * jnp.minimum(done / _WARM_UP, 1) * (1 + jnp.cos(jnp.pi * done)) / 2


@dataclass(frozen=True)
class CrossEntropy:
    """The mean over targets, whose logits and one-hot labels stand side by side."""

    heads: tuple[int, ...]

    def __call__(self, y: Array, logits: Array) -> Array:
        pairs = zip(by_target(logits, self.heads), by_target(y, self.heads), strict=True)
        each = [
            optax.softmax_cross_entropy(z, optax.smooth_labels(hot, _SMOOTHING)) for z, hot in pairs
        ]
        return jnp.stack(each).mean(0)


@dataclass(frozen=True)
class InRawUnits:
    """A loss or metric of targets and predictions that have been standardized."""

    loss: Loss
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    __name__: str
    """Its key in a history."""

    def __call__(self, y: Array, predicted: Array) -> Array:
        y, p = (v * jnp.array([self.deviation]) + jnp.array([self.mean]) for v in (y, predicted))
        return row_losses(self.loss, y, Outputs(p, p, "linear"))
