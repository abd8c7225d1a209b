"""Activations and norms in NumPy. `mlpfit.core.activations` and Flax have the same in JAX."""

import math

import numpy as np

from mlpfit.base.checks import Spec, Vocabulary, finite, number_check
from mlpfit.base.types import Floats

_ZERO = np.zeros((), np.float32)  # A Python 0 would be converted anew on every call.


def linear(x: Floats) -> Floats:
    return x


def relu(x: Floats) -> Floats:
    return np.maximum(x, _ZERO)


def relu6(x: Floats) -> Floats:
    return np.clip(x, 0, 6)


def leaky_relu(x: Floats, *, alpha: float = 0.01) -> Floats:
    return np.where(x >= 0, x, alpha * x)


def elu(x: Floats) -> Floats:
    return np.where(x > 0, x, np.expm1(np.minimum(x, 0)))


def selu(x: Floats) -> Floats:
    scale, alpha = np.float32(1.0507009873554805), np.float32(1.6732632423543772)
    return scale * np.where(x > 0, x, alpha * elu(x))


def sigmoid(x: Floats) -> Floats:
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def hard_sigmoid(x: Floats) -> Floats:
    return np.clip(0.2 * x + 0.5, 0, 1)


def tanh(x: Floats) -> Floats:
    return np.tanh(x)


def softplus(x: Floats) -> Floats:
    return np.logaddexp(x, _ZERO)


def softsign(x: Floats) -> Floats:
    return x / (1 + np.abs(x))


def swish(x: Floats) -> Floats:
    return x * sigmoid(x)


def mish(x: Floats) -> Floats:
    return x * np.tanh(softplus(x))


def gelu(x: Floats) -> Floats:
    from scipy.special import ndtr  # Slower to import than all the rest of the package.

    return x * ndtr(x)


def gelu_new(x: Floats) -> Floats:
    z = np.clip(x, -10, 10)  # tanh has long saturated here, and the cube cannot overflow.
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z * z * z)))


def sin(x: Floats) -> Floats:
    return np.sin(x)


def softmax(x: Floats) -> Floats:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def log_softmax(x: Floats) -> Floats:
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


ACTIVATIONS = Vocabulary(
    {
        function.__name__: function
        for function in (
            *(linear, relu, relu6, leaky_relu, elu, selu, sigmoid, hard_sigmoid, tanh),
            *(softplus, softsign, swish, mish, gelu, gelu_new, sin, softmax, log_softmax),
        )
    },
    aliases={"silu": "swish"},
    checks={"alpha": finite},
    argument_aliases={"slope": "alpha", "negative_slope": "alpha", "leakyReluAlpha": "alpha"},
)


def activate_in_numpy(spec: Spec, x: Floats) -> Floats:
    return ACTIVATIONS.bind(spec)(x)


def layer_norm(x: Floats, *, epsilon: float = 1e-5) -> Floats:
    return rms_norm(x - _mean(x), epsilon=epsilon)


def rms_norm(x: Floats, *, epsilon: float = 1e-5) -> Floats:
    return x / np.sqrt(_mean(x * x) + epsilon)


def _mean(x: Floats) -> Floats:
    """On one row, `x.mean` takes several times as long."""
    return np.add.reduce(x, axis=-1, keepdims=True) / x.shape[-1]


NORMS = Vocabulary(
    {"layer": layer_norm, "rms": rms_norm},
    aliases={"layer_norm": "layer", "rms_norm": "rms"},
    # A smaller one would be 0 in float32, and a row of equal values would then give NaN.
    checks={"epsilon": number_check("a number from 1e-30 up", lambda value: value >= 1e-30)},
    argument_aliases={"eps": "epsilon"},
)
