"""TensorFlow.js's initializers: their formulas, their names and their `{className, config}` form.

They draw from any source of random numbers: NumPy for `mlpfit.init`, and JAX for `Model.reinit`.
The `seed` arguments are read by whoever picks the source.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from mlpfit.base.arrays import checked
from mlpfit.base.checks import (
    Spec,
    Vocabulary,
    choice,
    count,
    finite,
    name_of,
    non_negative,
    optional,
    positive,
)
from mlpfit.base.errors import InputError, quote
from mlpfit.base.imports import exported_from
from mlpfit.base.types import AnyArray, Floats, Shape

Seed = int | None


class Source(Protocol):
    """A stream of random numbers."""

    def uniform(self, shape: Shape) -> AnyArray:
        """Uniform on [0, 1)."""

    def normal(self, shape: Shape) -> AnyArray:
        """Standard normal."""

    def truncated(self, shape: Shape) -> AnyArray:
        """Standard normal, redrawn beyond 2 either way and not rescaled."""

    def orthonormal(self, shape: Shape) -> AnyArray:
        """Uniform among the matrices with orthonormal columns. It has at least as many rows."""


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

    def orthonormal(self, shape: Shape) -> AnyArray:
        q, r = np.linalg.qr(self.normal(shape))
        return q * np.sign(np.diagonal(r))  # Without this, QR favours some orientations.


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
    q = source.orthonormal((max(rows, columns), min(rows, columns)))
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


INITIALIZERS = Vocabulary(
    {
        "zeros": zeros,
        "ones": ones,
        "constant": constant,
        "identity": identity,
        "random_uniform": random_uniform,
        "random_normal": random_normal,
        "truncated_normal": truncated_normal,
        "variance_scaling": variance_scaling,
        **{name: named_variance(name) for name in NAMED_VARIANCES},
        "orthogonal": orthogonal,
    },
    checks={
        **dict.fromkeys(["value", "gain", "minval", "maxval", "mean"], finite),
        "stddev": non_negative,
        "scale": positive,
        "mode": partial(choice, accepted=["fan_in", "fan_out", "fan_avg"]),
        "distribution": partial(choice, accepted=["normal", "truncated_normal", "uniform"]),
        "seed": optional(count),
    },
    ordered=("minval", "maxval"),
)


@exported_from("mlpfit")
@dataclass(frozen=True)
class Initializer:
    """A distribution of starting weights. Make one with `mlpfit.initializer`."""

    _spec: Spec

    def __call__(self, shape: Sequence[int], *, seed: int | None = None) -> Floats:
        """Draw a float32 array.

        Args:
            shape: The array's shape.
            seed: Overrides the initializer's own seed.
        """
        if not isinstance(shape, list | tuple):
            raise InputError(f"shape is {quote(shape)}, but must be a tuple of sizes.")
        sizes = tuple(count(size, f"shape[{i}]") for i, size in enumerate(shape))
        if seed is None:
            values = draw(self._spec, sizes, NumPySource(None))
        else:
            values = INITIALIZERS.bind(self._spec)(NumPySource(count(seed, "seed")), sizes)
        return checked(np.asarray(values), "The drawn weight")

    def to_json(self) -> dict[str, Any]:
        """The `{"className", "config"}` that TensorFlow.js gives for this initializer."""
        name, config = name_of(self._spec), INITIALIZERS.arguments(self._spec)
        if name in NAMED_VARIANCES:
            name, config = "variance_scaling", NAMED_VARIANCES[name] | config
        return {
            "className": name.title().replace("_", ""),
            "config": {
                key: _camel_case(value) if isinstance(value, str) else value
                for key, value in config.items()
                if value is not None
            },
        }

    def __repr__(self) -> str:
        return f"initializer({self._spec!r})"

    def __reduce__(self) -> tuple[Callable[[Spec], "Initializer"], tuple[Spec]]:
        return initializer, (self.to_json(),)


@exported_from("mlpfit")
def initializer(spec: Spec | Initializer, **arguments: float | str | None) -> Initializer:
    """Make an initializer that can be called on any shape.

    Args:
        spec: A name, a dict `{"name": ..., argument: value}`, or TensorFlow.js's
            `{"className": ..., "config": ...}`.
        **arguments: More of that initializer's arguments, such as `stddev` or `seed`.

    Examples:
        >>> import mlpfit
        >>> draw = mlpfit.initializer("randomUniform", minval=0, maxval=1)
        >>> draw((3, 2), seed=0).shape
        (3, 2)
        >>> mlpfit.initializer(draw.to_json()) == draw
        True
    """
    named = _named(spec, "initializer")
    if isinstance(named, Mapping):
        named = {**named, **arguments}
    elif arguments:
        named = {"name": named, **arguments}
    return Initializer(parse_initializer(named, "initializer"))


def parse_initializer(value: object, place: str) -> Spec:
    spec = INITIALIZERS.parse(_named(value, place), place)
    if name_of(spec) == "variance_scaling":
        settings = INITIALIZERS.arguments(spec)
        seed = settings.pop("seed")
        for name, named_settings in NAMED_VARIANCES.items():
            if settings == named_settings:
                return INITIALIZERS.parse({"name": name, "seed": seed}, place)
    return spec


def constant_of(initializer: Spec | Initializer) -> float | None:
    """The value that every weight starts with, if there is one."""
    spec = parse_initializer(initializer, "initializer")
    if name_of(spec) == "constant":
        return INITIALIZERS.arguments(spec)["value"]
    return {"zeros": 0.0, "ones": 1.0}.get(name_of(spec))


def draw(spec: Spec, shape: Shape, source: Source) -> AnyArray:
    """Draw from `source`, unless the initializer has a seed of its own."""
    seed = INITIALIZERS.arguments(spec).get("seed")
    return INITIALIZERS.bind(spec)(source if seed is None else NumPySource(seed), shape)


def _named(value: object, place: str) -> object:
    """TensorFlow.js's form as `{"name": ..., argument: value}`. Anything else is passed on."""
    if isinstance(value, Initializer):
        value = value.to_json()
    for key in ("className", "class_name"):
        if isinstance(value, Mapping) and key in value:
            config = value.get("config", {})
            if not isinstance(config, Mapping) or set(value) - {key, "config"}:
                raise InputError(f"{place} must hold just {key} and a dict, config.")
            return {**config, "name": value[key]}
    return value


def _camel_case(name: str) -> str:
    return name[0] + name.title().replace("_", "")[1:]
