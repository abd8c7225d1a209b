"""Data that stays on an accelerator, which then also shuffles it and gathers its batches."""

import logging
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from mlpfit.base.types import AnyArray, Shape
from mlpfit.training.compiling import Program
from mlpfit.training.feed import hosts
from mlpfit.training.feed.batching import bucket
from mlpfit.training.feed.fields import SMALL_BYTES, Field, Fields
from mlpfit.training.feed.placement import Placement, is_out_of_memory
from mlpfit.training.feed.timetable import Formula, Span, Timetable, is_within_formula

Arrays = TypeVar("Arrays")
_RESIDENT_SHARE = 0.4
"""Of the free device memory. Uploading in blocks needs twice the data's size for a moment."""
_LEAST_PADDED_ROWS = 2**13
_log = logging.getLogger("mlpfit")


class Resident:
    """The fields that have been put on a device. It lives for one call, so is never stale."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._arrays: dict[Field, jax.Array] = {}
        self._has_run_out = False
        """Whether an upload ran out of memory. Another would take the room that streaming needs."""

    def hold(self, fields: Fields) -> dict[str, jax.Array] | None:
        """The fields on the device, or None if they are better streamed from the host."""
        if not self.placement.accelerated:
            return None
        new = [field for field in fields.values() if field not in self._arrays]
        if new and self._has_run_out:
            return None
        copied = [field for field in new if not field.is_ready_on(self.placement)]
        size = sum(len(field) * field.row_bytes for field in copied)
        is_too_large = size > _RESIDENT_SHARE * self.placement.free_bytes()
        if any(hosts.on_any_host(self.placement, is_too_large, not is_within_formula(fields))):
            return None
        # Joining blocks is a program, which all hosts must run or none. So they agree before it.
        blocks = self._unless_memory_runs_out(lambda: [self._upload(field) for field in new])
        if blocks is None:
            return None
        arrays = self._unless_memory_runs_out(
            lambda: [own[0] if len(own) == 1 else jnp.concatenate(own) for own in blocks]
        )
        if arrays is None:
            return None
        self._arrays.update(zip(new, arrays, strict=True))
        return {name: self._arrays[field] for name, field in fields.items()}

    def _unless_memory_runs_out(self, make: Callable[[], Arrays]) -> Arrays | None:
        """The arrays once they are ready, or None on every host if any host has no room for them.

        JAX's figure of free memory leaves out what other programs have taken of a shared card.
        """
        with hosts.together(self.placement):
            try:
                arrays = make()
                for array in jax.tree.leaves(arrays):
                    array.block_until_ready()  # A device may report its failure only now.
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                arrays = None
        (self._has_run_out,) = hosts.on_any_host(self.placement, arrays is None)
        if self._has_run_out:
            _log.info("The data is streamed, as uploading it ran out of memory.")
            return None
        return arrays

    def _upload(self, field: Field) -> list[jax.Array]:
        """The field on the device, in blocks."""
        if len(field) * field.row_bytes > SMALL_BYTES:
            return list(field.blocks(self.placement))
        # Padded, so that a growing data set seldom compiles the gather again.
        length = max(_LEAST_PADDED_ROWS, 1 << (len(field) - 1).bit_length())
        if length * field.row_bytes > SMALL_BYTES:
            length = bucket(len(field))
        padded = np.zeros((length, *field.row_shape), field.dtype)
        np.concatenate(list(field.blocks()), out=padded[: len(field)])
        return [self.placement.put(padded)]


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
        position = self._timetable.position(span)
        numbers = row_numbers(self._formula, position, shape=shape, sharding=sharding)
        return gather(self._arrays, numbers)


# These are two programs, so that only the second is compiled again for data of another size.
@Program
def row_numbers(
    formula: Formula, position: AnyArray, shape: Shape, sharding: Sharding
) -> jax.Array:
    numbers = formula.row_numbers(position, *shape[-2:]).reshape(shape)
    return jax.lax.with_sharding_constraint(numbers, sharding)


@Program
def gather(arrays: dict[str, jax.Array], numbers: jax.Array) -> dict[str, jax.Array]:
    return {name: array.at[numbers].get(mode="promise_in_bounds") for name, array in arrays.items()}
