"""Scaling, casting and checking a caller's arrays on the accelerator that they already lie on."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlpfit.base.rules import FLOAT32, Rule
from mlpfit.base.types import AnyArray, Shape
from mlpfit.core.model import scale_inputs
from mlpfit.core.packing import is_key
from mlpfit.net.affine import Float32Scaling, Scaling
from mlpfit.training.compiling import Program
from mlpfit.training.feed.batching import bucket
from mlpfit.training.feed.fields import Intake
from mlpfit.training.feed.placement import Placement

_MOST_ODD_SIZES = 8


class Unverified(NamedTuple):
    """Arrays of the right dtypes, whose values can be checked while the device works."""

    arrays: dict[str, AnyArray]
    check_values: Callable[[], None]


class BatchSizes:
    """Which sizes of batch a trainer takes in on the device, where each new one has to be compiled.

    The host pads a batch of any size at once, so it takes those of a size that keeps changing.
    """

    def __init__(self) -> None:
        self._odd: set[Shape] = set()

    def admit(self, size: Shape) -> bool:
        """`size` is `(rows,)` or `(steps, rows)`. Those that need no padding are always taken."""
        if all(length == bucket(length) for length in size):
            return True
        if len(self._odd) < _MOST_ODD_SIZES:
            self._odd.add(size)
        return size in self._odd


def can_stay(value: object, placement: Placement) -> bool:
    """Whether this is an array that `take_in` can handle. One of 64 bits needs the host."""
    return (
        placement.accelerated
        and not placement.spans_hosts
        and isinstance(value, jax.Array)
        and not isinstance(value, jax.core.Tracer)
        and value.is_fully_addressable
        and not is_key(value)
        and value.dtype.itemsize <= FLOAT32.itemsize
    )


def take_in(
    arrays: Mapping[str, jax.Array], intakes: Mapping[str, Intake], placement: Placement
) -> Unverified:
    """One compiled call does it all. Only a flag comes to the host, unless there is a fault."""
    arrays = placement.put_all(dict(arrays))
    scalers = {
        name: _scaler(scaling, placement) for name in arrays if (scaling := intakes[name].scaling)
    }
    rules = tuple((name, intakes[name].rule) for name in arrays)
    changed, is_sound = convert(arrays, scalers, rules=rules)
    is_sound.copy_to_host_async()

    def check_values() -> None:
        if not np.asarray(is_sound):
            for name, array in arrays.items():
                intakes[name].prepare(np.asarray(array), name)  # It finds the place, and raises.

    return Unverified(arrays | changed, check_values)


@Program
def convert(
    arrays: dict[str, jax.Array],
    scalers: dict[str, Float32Scaling],
    rules: tuple[tuple[str, Rule], ...],
) -> tuple[dict[str, jax.Array], jax.Array]:
    """Those of the arrays that change, and whether all meet their rules."""
    changed, verdicts = {}, []
    for name, rule in rules:
        values = given = arrays[name]
        if name in scalers:
            values = scale_inputs(scalers[name], values.astype(FLOAT32))
        cast = values.astype(rule.dtype)
        # As in `base.arrays.checked`, floats are judged after the cast and indices before it.
        verdicts.append(rule.accepts(cast if rule.dtype == FLOAT32 else values).all())
        if cast is not given:
            changed[name] = cast
    return changed, jnp.stack(verdicts).all()


@lru_cache(maxsize=16)
def _scaler(scaling: Scaling, placement: Placement) -> Float32Scaling:
    return placement.put_all(scaling.in_float32())
