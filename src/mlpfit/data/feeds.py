"""Getting the rows of each chunk to the device while the chunk before it runs."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mlpfit.base.types import Indices
from mlpfit.data import hosts
from mlpfit.data.batching import Chunk, bucket
from mlpfit.data.fields import SMALL_BYTES, Field
from mlpfit.data.placement import Placement
from mlpfit.data.schema import Fields

Result = TypeVar("Result")
_RESIDENT_SHARE = 0.4
"""Of the free device memory. Uploading in blocks needs twice the data's size for a moment."""


class Load(NamedTuple):
    batches: dict[str, Any]
    """Arrays `(capacity, width, ...)`, or `(members, capacity, width, ...)` if stacked."""
    rows: Indices
    """The real rows of each step, `(members, capacity)`."""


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
        size = sum(len(f) * f.row_bytes for f in new if not f.on_device)
        too_large = size > _RESIDENT_SHARE * self.placement.free_bytes() or any(
            len(field) >= 2**31 for field in new
        )
        if hosts.greatest(self.placement, too_large):
            return None
        with hosts.together(self.placement):
            self._arrays |= {field: self._upload(field) for field in new}
        return {name: self._arrays[field] for name, field in fields.items()}

    def _upload(self, field: Field) -> jax.Array:
        if len(field) * field.row_bytes <= SMALL_BYTES:
            # Padded, so that a growing data set seldom compiles the gather again.
            length = 1 << max(13, (len(field) - 1).bit_length())
            length = length if length * field.row_bytes <= SMALL_BYTES else bucket(len(field))
            padded = np.zeros((length, *field.row_shape), field.rule.dtype)
            np.concatenate(list(field.blocks()), out=padded[: len(field)])
            return self.placement.put(padded)
        blocks = list(field.blocks(self.placement))
        return blocks[0] if len(blocks) == 1 else jnp.concatenate(blocks)


class Feed:
    """Batches are gathered on the device if the data is there, and else into two host buffers."""

    def __init__(
        self, fields: Fields, placement: Placement, resident: Resident | None, *, stacked: bool
    ) -> None:
        self._fields, self._placement, self._stacked = fields, placement, stacked
        self._on_device = resident and resident.hold(fields)
        self._buffers: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._turn = False

    def overlap(
        self, chunks: Sequence[Iterator[Chunk]], start: Callable[[Load], Result]
    ) -> Iterator[tuple[Load, Result]]:
        """Start each load, and gather the next before handing over the unfinished result.

        The caller must wait for that result before it asks for more, which reuses the buffer.
        """
        loads = map(self._load, zip_longest(*chunks))
        load = next(loads, None)
        while load is not None:
            result = start(load)
            upcoming = next(loads, None)
            yield load, result
            load = upcoming

    def _load(self, chunks: Sequence[Chunk | None]) -> Load:
        first = next(filter(None, chunks))
        shape: tuple[int, ...] = (len(chunks), first.capacity, first.numbers.shape[1])
        rows: Any = np.zeros(shape[:2], np.int32)
        for member, chunk in enumerate(chunks):
            if chunk is not None:
                rows[member, : len(chunk.rows)] = chunk.rows
        index = first.numbers
        if self._stacked or self._placement.accelerated:  # A fixed loop reads every step.
            index = np.zeros(shape, np.int32 if self._on_device else np.intp)
            for member, chunk in enumerate(chunks):
                if chunk is not None:
                    index[member, : len(chunk.rows)] = chunk.numbers
        shape = shape if self._stacked else shape[1:]
        if self._on_device:
            placed = self._placement.put_rows({"index": index.reshape(shape)}, len(shape) - 1)
            return Load(_gather(self._on_device, placed["index"]), rows)
        with hosts.together(self._placement):
            return Load(self._gather_on_host(index, shape), rows)

    def _gather_on_host(self, index: Indices, shape: tuple[int, ...]) -> dict[str, Any]:
        if self._placement.spans_hosts:  # Leave the other hosts' rows unread.
            index = index * self._placement.local_rows(shape[-1])
        self._turn = not self._turn
        if (self._turn, shape) not in self._buffers:
            self._buffers[self._turn, shape] = {
                name: _aligned((*shape, *field.row_shape), field.rule.dtype)
                for name, field in self._fields.items()
            }
        buffers = self._buffers[self._turn, shape]
        for name, field in self._fields.items():
            flat = buffers[name].reshape(math.prod(shape), *field.row_shape)
            field.read(index.ravel(), flat[: index.size])
        # On an accelerator, start the transfer now, while the chunk before is running.
        return self._placement.put_rows(buffers, len(shape) - 1, now=self._placement.accelerated)


@jax.jit
def _gather(arrays: dict[str, jax.Array], index: jax.Array) -> dict[str, jax.Array]:
    return {name: array.at[index].get(mode="promise_in_bounds") for name, array in arrays.items()}


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """JAX on a CPU uses an array in place if it starts on a 64-byte boundary."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
