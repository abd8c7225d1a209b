"""The activations of `mlpfit.net.activations` in JAX, with TensorFlow.js's gradients at kinks."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from mlpfit.base.checks import Spec, name_of
from mlpfit.net.activations import ACTIVATIONS


def clip(x: jax.Array, low: float, high: float = jnp.inf) -> jax.Array:
    """Unlike `jnp.clip`, this passes on the whole gradient at a bound, not half."""
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "linear": lambda x: x,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": lambda x, alpha: jax.nn.leaky_relu(x, alpha),
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "sigmoid": jax.nn.sigmoid,
    "hard_sigmoid": lambda x: clip(0.2 * x + 0.5, 0, 1),  # JAX's namesake has slope 1/6.
    "tanh": jnp.tanh,
    "softplus": jax.nn.softplus,
    "softsign": lambda x: x / (1 + jnp.abs(x)),  # At infinity, JAX's depends on its release.
    "swish": jax.nn.swish,
    "mish": jax.nn.mish,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": partial(jax.nn.gelu, approximate=True),
    "sin": jnp.sin,
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
}


def activate(spec: Spec, x: jax.Array) -> jax.Array:
    return _FUNCTIONS[name_of(spec)](x, **ACTIVATIONS.arguments(spec))
