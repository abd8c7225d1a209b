"""Data that stays on an accelerator, which then also shuffles it and gathers its batches."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from mlpfit.base.types import AnyArray, Shape
from mlpfit.data import hosts
from mlpfit.data.batching import bucket
from mlpfit.data.fields import SMALL_BYTES, Field, Fields
from mlpfit.data.placement import Placement
from mlpfit.data.timetable import Formula, Span, Timetable, is_within_formula

_RESIDENT_SHARE = 0.4
"""Of the free device memory. Uploading in blocks needs twice the data's size for a moment."""
_LEAST_PADDED_ROWS = 2**13


class Resident:
    """The fields that have been put on a device. It lives for one call, so is never stale."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._arrays: dict[Field, jax.Array] = {}

    def hold(self, fields: Fields) -> dict[str, jax.Array] | None:
        """The fields on the device, or None if they are better streamed from the host."""
        if not self.placement.accelerated:
            return None
        new = [field for field in fields.values() if field not in self._arrays]
        copied = [field for field in new if not field.is_ready_on(self.placement)]
        size = sum(len(field) * field.row_bytes for field in copied)
        is_too_large = size > _RESIDENT_SHARE * self.placement.free_bytes()
        if any(hosts.on_any_host(self.placement, is_too_large, not is_within_formula(fields))):
            return None
        with hosts.together(self.placement):
            self._arrays.update({field: self._upload(field) for field in new})
        return {name: self._arrays[field] for name, field in fields.items()}

    def _upload(self, field: Field) -> jax.Array:
        if len(field) * field.row_bytes > SMALL_BYTES:
            blocks = list(field.blocks(self.placement))
            return blocks[0] if len(blocks) == 1 else jnp.concatenate(blocks)
        # Padded, so that a growing data set seldom compiles the gather again.
        length = max(_LEAST_PADDED_ROWS, 1 << (len(field) - 1).bit_length())
        if length * field.row_bytes > SMALL_BYTES:
            length = bucket(len(field))
        padded = np.zeros((length, *field.row_shape), field.dtype)
        np.concatenate(list(field.blocks()), out=padded[: len(field)])
        return self.placement.put(padded)


class DeviceGather:
    """The batches of a timetable, from arrays on the device. The host sends only a position."""

    def __init__(
        self, arrays: dict[str, jax.Array], timetable: Timetable, placement: Placement
    ) -> None:
        self._arrays, self._timetable, self._placement = arrays, timetable, placement
        formula = timetable.formula
        if formula.listed is not None:  # As for the fields, so that few lengths are compiled.
            padding = bucket(len(formula.listed)) - len(formula.listed)
            formula = formula._replace(listed=np.pad(formula.listed, (0, padding)))
        self._formula = placement.put_all(formula)

    def batches(self, span: Span, shape: Shape) -> dict[str, jax.Array]:
        """`shape` ends in the span's capacity and width."""
        sharding = self._placement.split(shape, len(shape) - 1)
        numbers = row_numbers(self._formula, self._timetable.position(span), shape, sharding)
        return gather(self._arrays, numbers)


# These are two programs, so that only the second is compiled again for data of another size.
@partial(jax.jit, static_argnames=("shape", "sharding"))
def row_numbers(
    formula: Formula, position: AnyArray, shape: Shape, sharding: Sharding
) -> jax.Array:
    numbers = formula.row_numbers(position, *shape[-2:]).reshape(shape)
    return jax.lax.with_sharding_constraint(numbers, sharding)


@jax.jit
def gather(arrays: dict[str, jax.Array], numbers: jax.Array) -> dict[str, jax.Array]:
    return {name: array.at[numbers].get(mode="promise_in_bounds") for name, array in arrays.items()}
