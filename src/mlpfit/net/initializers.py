"""Initializers by name, and in TensorFlow.js's `{className, config}` form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mlpfit.base.arrays import checked
from mlpfit.base.checks import choice, count, finite, non_negative, optional, positive
from mlpfit.base.errors import InputError, quote
from mlpfit.base.exporting import exported_from
from mlpfit.base.types import AnyArray, Floats, Shape
from mlpfit.base.vocabulary import Spec, Vocabulary, name_of
from mlpfit.net import distributions

INITIALIZERS = Vocabulary(
    {
        "zeros": distributions.zeros,
        "ones": distributions.ones,
        "constant": distributions.constant,
        "identity": distributions.identity,
        "random_uniform": distributions.random_uniform,
        "random_normal": distributions.random_normal,
        "truncated_normal": distributions.truncated_normal,
        "variance_scaling": distributions.variance_scaling,
        **{name: distributions.named_variance(name) for name in distributions.NAMED_VARIANCES},
        "orthogonal": distributions.orthogonal,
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
        """Draw a float32 array. A `seed` given here overrides the initializer's own."""
        if not isinstance(shape, list | tuple):
            raise InputError(f"shape is {quote(shape)}, but must be a tuple of sizes.")
        sizes = tuple(count(size, f"shape[{i}]") for i, size in enumerate(shape))
        if seed is None:
            values = draw(self._spec, sizes, distributions.NumPySource(None))
        else:
            values = INITIALIZERS.bind(self._spec)(
                distributions.NumPySource(count(seed, "seed")), sizes
            )
        return checked(np.asarray(values), "The drawn weight")

    def to_json(self) -> dict[str, Any]:
        """The `{"className", "config"}` that TensorFlow.js gives for this initializer."""
        name, config = name_of(self._spec), INITIALIZERS.arguments(self._spec)
        if name in distributions.NAMED_VARIANCES:
            name, config = "variance_scaling", distributions.NAMED_VARIANCES[name] | config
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
    """The initializer given by a name, a `{"name", ...}` or a `{"className", "config"}`.

    >>> draw = initializer("randomUniform", minval=0, maxval=1)
    >>> draw((3, 2), seed=0).shape
    (3, 2)
    >>> initializer(draw.to_json()) == draw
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
        for name, named_settings in distributions.NAMED_VARIANCES.items():
            if settings == named_settings:
                return INITIALIZERS.parse({"name": name, "seed": seed}, place)
    return spec


def constant_of(initializer: Spec | Initializer) -> float | None:
    """The value that every weight starts with, if there is one."""
    spec = parse_initializer(initializer, "initializer")
    if name_of(spec) == "constant":
        return INITIALIZERS.arguments(spec)["value"]
    return {"zeros": 0.0, "ones": 1.0}.get(name_of(spec))


def draw(spec: Spec, shape: Shape, source: distributions.Source) -> AnyArray:
    """Draw from `source`, unless the initializer has a seed of its own."""
    seed = INITIALIZERS.arguments(spec).get("seed")
    return INITIALIZERS.bind(spec)(
        source if seed is None else distributions.NumPySource(seed), shape
    )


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
