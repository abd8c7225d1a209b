"""The formulas of TensorFlow.js's initializers, over any source of random numbers.

NumPy is the source for `mlpfit.init` and JAX for `Model.reinit`. The `seed` arguments are read by
whoever picks the source.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray, Shape

Seed = int | None


class Source(Protocol):
    """A stream of random numbers."""

    def uniform(self, shape: Shape) -> AnyArray:
        """Uniform on [0, 1)."""

    def normal(self, shape: Shape) -> AnyArray:
        """Standard normal."""

    def truncated(self, shape: Shape) -> AnyArray:
        """Standard normal, redrawn beyond 2 either way and not rescaled."""


class NumPySource:
    """A `Source` that draws from a NumPy generator of its own."""

    def __init__(self, seed: Seed) -> None:
        self._rng = np.random.default_rng(seed)

    def uniform(self, shape: Shape) -> AnyArray:
        return self._rng.random(shape)

    def normal(self, shape: Shape) -> AnyArray:
        return self._rng.standard_normal(shape)

    def truncated(self, shape: Shape) -> AnyArray:
        values = self._rng.standard_normal(math.prod(shape))
        outside = np.flatnonzero(np.abs(values) > 2)
        while outside.size:
            values[outside] = self._rng.standard_normal(outside.size)
            outside = outside[np.abs(values[outside]) > 2]
        return values.reshape(shape)


def zeros(source: Source, shape: Shape) -> AnyArray:
    return np.zeros(shape)


def ones(source: Source, shape: Shape) -> AnyArray:
    return np.ones(shape)


def constant(source: Source, shape: Shape, *, value: float) -> AnyArray:
    return np.full(shape, value)


def identity(source: Source, shape: Shape, *, gain: float = 1.0) -> AnyArray:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise InputError(f"identity needs a square matrix, but the shape is {shape}.")
    return gain * np.eye(shape[0])


def random_uniform(
    source: Source, shape: Shape, *, minval: float = -0.05, maxval: float = 0.05, seed: Seed = None
) -> AnyArray:
    return minval + (maxval - minval) * source.uniform(shape)


def random_normal(
    source: Source, shape: Shape, *, mean: float = 0.0, stddev: float = 0.05, seed: Seed = None
) -> AnyArray:
    return mean + stddev * source.normal(shape)


def truncated_normal(
    source: Source, shape: Shape, *, mean: float = 0.0, stddev: float = 0.05, seed: Seed = None
) -> AnyArray:
    return mean + stddev * source.truncated(shape)


def orthogonal(source: Source, shape: Shape, *, gain: float = 1.0, seed: Seed = None) -> AnyArray:
    if len(shape) < 2:
        raise InputError(f"orthogonal needs two or more axes, but the shape is {shape}.")
    rows, columns = math.prod(shape[:-1]), shape[-1]
    tall = source.normal((max(rows, columns), min(rows, columns)))
    xp = tall.__array_namespace__()
    q, r = xp.linalg.qr(tall)
    q = q * xp.sign(xp.diagonal(r))[None, :]  # Without this, QR favours some orientations.
    return gain * (q if rows >= columns else q.T).reshape(shape)


def variance_scaling(
    source: Source,
    shape: Shape,
    *,
    scale: float = 1.0,
    mode: str = "fan_in",
    distribution: str = "normal",
    seed: Seed = None,
) -> AnyArray:
    fan_in, fan_out = _fans(shape)
    fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode]
    deviation = math.sqrt(scale / max(1, fan))
    if distribution == "uniform":
        return math.sqrt(3) * deviation * (2 * source.uniform(shape) - 1)
    # TensorFlow.js does not correct for the truncation, so JAX's namesakes are 13.7% wider.
    return deviation * source.truncated(shape)


def _fans(shape: Shape) -> tuple[float, float]:
    if 2 <= len(shape) <= 5:
        receptive_field = math.prod(shape[:-2])
        return shape[-2] * receptive_field, shape[-1] * receptive_field
    root = math.sqrt(math.prod(shape))
    return root, root


NAMED_VARIANCES: dict[str, dict[str, Any]] = {
    f"{family}_{distribution}": {"scale": scale, "mode": mode, "distribution": distribution}
    for family, scale, mode in [
        ("glorot", 1.0, "fan_avg"),
        ("he", 2.0, "fan_in"),
        ("lecun", 1.0, "fan_in"),
    ]
    for distribution in ("normal", "uniform")
}
"""The settings of `variance_scaling` that have names of their own."""


def named_variance(name: str) -> Callable[..., AnyArray]:
    def draw(source: Source, shape: Shape, *, seed: Seed = None) -> AnyArray:
        return variance_scaling(source, shape, **NAMED_VARIANCES[name])

    return draw
