"""The optimizer, schedule and loss that `fit_table` uses.

They follow ideas of RealMLP (Holzmüller, Grinsztajn and Steinwart, 2024), moved from the
architecture into the optimizer, so that the net is a plain one at every step.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from mlpfit.base.types import PyTree
from mlpfit.core.losses import Batched, PerRow, mean_over_targets
from mlpfit.net.flax_params import Params, flax_name
from mlpfit.net.head import Head

_BIAS_RATE, _WEIGHT_DECAY = 0.1, 0.1
_WARM_UP = 0.1
_SMOOTHING = 0.1


class GainState(NamedTuple):
    """The state of `adam_with_gains`."""

    gains: Array
    """One for each input. The first kernel is trained as if it were `gains[:, None] * base`."""
    adam: PyTree


def adam_with_gains(lr: Array) -> optax.GradientTransformation:
    """Adam, with steps of `lr / sqrt(fan-in)`, slower biases, and a learned gain on each input."""
    adam, first = optax.scale_by_adam(b2=0.95), flax_name(0)

    def init(params: Params) -> GainState:
        gains = jnp.ones(len(params[first]["kernel"]))
        return GainState(gains, adam.init((params, gains)))

    def change(direction: Array, w: Array) -> Array:
        if w.ndim == 1:
            return -lr * _BIAS_RATE * direction
        return -lr * (direction / len(w) ** 0.5 + _WEIGHT_DECAY * w)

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


def warm_cosine(step: Array, peak: Array, steps: Array) -> Array:
    """Unlike optax's cosine schedules, this can have its length traced."""
    done = jnp.minimum((step + 0.5) / steps, 1)
    return peak * jnp.minimum(done / _WARM_UP, 1) * (1 + jnp.cos(jnp.pi * done)) / 2


@dataclass(frozen=True)
class SmoothedCrossEntropy:
    """A loss of logits and smoothed one-hot labels, as the mean over a head's targets."""

    head: Head

    def __call__(self, y: Batched, logits: Batched) -> PerRow:
        def of_target(hot: Array, logits: Array) -> Array:
            return optax.softmax_cross_entropy(logits, optax.smooth_labels(hot, _SMOOTHING))

        return mean_over_targets(of_target, y, logits, self.head)
