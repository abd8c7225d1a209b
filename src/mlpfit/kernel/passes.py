"""The passes as XLA custom calls on a CPU.

They take `x`, a threefry key's data, each layer's rate of dropout, and the float32 weights: each
layer's bias, if it has one, and then its kernel. For a norm those are its offset and its gain.
Neighbours may be joined into one vector. Without dropout, the key and the rates are empty.

Every array starts with the same axes of members, which are nets or batches that have nothing to do
with each other. `x` is `(*members, rows, in)`. An axis of length 1 is shared by all along it.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from mlpfit.base.types import Shape
from mlpfit.kernel import library
from mlpfit.kernel.library import RECORD, Records, count_weights

Array = jax.Array
Result = jax.ShapeDtypeStruct
PASSES = INFER, FORWARD, BACKWARD = "mlpfit_infer", "mlpfit_forward", "mlpfit_backward"
GATHER = "mlpfit_gather"
_SMALL_TAPE = 2**18


@dataclass(frozen=True)
class Kernel:
    """How to run the passes. No field changes a bit of any result."""

    instruction_set: str
    threads: int
    """The most that one pass may use."""
    work_per_thread: int = 500_000
    """The multiplications that pay for a further thread, if the last pass has left it awake."""

    @classmethod
    def choose(cls, threads: int, largest_layer: int) -> "Kernel":
        """Raises `UnusedError` if XLA is to do the work."""
        instruction_set = library.choose(largest_layer)
        if refusal := register_once(library.load()):
            raise library.cannot_run(refusal)
        return cls(instruction_set, threads)

    def from_rest(self) -> "Kernel":
        """For a lone step, which finds the other threads asleep and their caches cold."""
        return replace(self, work_per_thread=4 * self.work_per_thread)

    def threads_for(self, multiplications: int) -> int:
        return max(1, min(self.threads, multiplications // self.work_per_thread))


def explain_xla(reason: object) -> None:
    logging.getLogger("mlpfit").info("Training runs on XLA, as %s.", reason)


@cache
def register_once(loaded: library.Library) -> str | None:
    """Hand the custom calls to XLA. If it refuses them, say so."""
    # Once the backend runs, XLA checks a handler's version as it is registered. Before that, a
    # refusal would come later, and stop the backend from starting.
    jax.devices("cpu")
    try:
        for name in *PASSES, GATHER:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(loaded.exports[name]), "cpu")
    except RuntimeError as error:
        return f"this jaxlib refuses its library ({error}). Install the newest mlpfit"
    return None


def members_of(arrays: Sequence[Array]) -> Shape:
    """The full length of each axis of members. The first array is `x`."""
    return np.broadcast_shapes(*(array.shape[: arrays[0].ndim - 2] for array in arrays))


@dataclass(frozen=True)
class Passes:
    """The custom calls for one stack of layers."""

    kernel: Kernel
    layers: bytes
    """Its `Records`, in a form that can be hashed."""

    @property
    def records(self) -> Records:
        return np.frombuffer(self.layers, RECORD)

    def outputs_for(self, arrays: Sequence[Array]) -> Result:
        rows, units = arrays[0].shape[-2], int(self.records["units"][-1])
        return Result((*members_of(arrays), rows, units), jnp.float32)

    def tape_for(self, arrays: Sequence[Array]) -> Result:
        return self._memory("tape", members_of(arrays), arrays)

    def working_bytes(self, arrays: Sequence[Array]) -> int:
        """The memory that `forward` and `backward` need, beside their arguments and results."""
        return 4 * (self.tape_for(arrays).size + self._scratch_for(arrays).size)

    def infer(self, *arrays: Array) -> Array:
        """The outputs, in memory that does not grow with the rows."""
        if self.tape_for(arrays).size <= _SMALL_TAPE:
            # XLA makes this call only once, if the same outputs are also differentiated.
            return self.forward(*arrays)[0]
        memory = self._memory("inference", (self._team_for(arrays)[0],), arrays)
        return self._call(INFER, arrays, [self.outputs_for(arrays), memory])[0]

    def forward(self, *arrays: Array) -> Sequence[Array]:
        """The outputs, and the tape for `backward`."""
        return self._call(FORWARD, arrays, [self.outputs_for(arrays), self.tape_for(arrays)])

    def backward(self, *arrays: Array, wanted: Sequence[int]) -> list[Array]:
        """Each member's gradients by the arrays at the `wanted` places.

        The arrays are those of `forward`, its tape, and the gradient by its outputs. In place of
        the tape there may be zeros, and then `forward` is run again.
        """
        (x, _, _, *weights, _, _), members = arrays, members_of(arrays)
        rows, inputs = x.shape[-2:]
        by_x = Result((*members, rows if 0 in wanted else 0, inputs), jnp.float32)
        results = [by_x, self._scratch_for(arrays)]
        if any(wanted):
            results += [Result(members + own.shape[len(members) :], own.dtype) for own in weights]
        found_by_x, _, *by_weights = self._call(BACKWARD, arrays, results)
        return [by_weights[place - 3] if place else found_by_x for place in wanted]

    def _scratch_for(self, arrays: Sequence[Array]) -> Result:
        threads, by_member = self._team_for(arrays)
        return self._memory("scratch", (threads if by_member else 1,), arrays)

    def _memory(self, kind: str, copies: Shape, arrays: Sequence[Array]) -> Result:
        """Its padding is never written. As integers, it is not searched by `jax_debug_nans`."""
        floats = library.load().floats_in(kind, self.records, arrays[0].shape[-2])
        return Result((*copies, floats), jnp.uint32)

    def _team_for(self, arrays: Sequence[Array]) -> tuple[int, bool]:
        """The threads, and whether each takes whole members, so that none waits for another."""
        members = math.prod(members_of(arrays))
        work = arrays[0].shape[-2] * int(count_weights(self.records).sum())
        within, across = self.kernel.threads_for(work), self.kernel.threads_for(members * work)
        return (min(across, members), True) if members >= within else (within, False)

    def _call(self, name: str, arrays: Sequence[Array], results: list[Result]) -> Sequence[Array]:
        (x, key, rates, *rest), (threads, by_member) = arrays, self._team_for(arrays)
        return jax.ffi.ffi_call(name, results)(
            *(x, key, 1 - rates, *rest),
            instruction_set=self.kernel.instruction_set,
            threads=np.int64(threads),
            by_member=by_member,
            layers=self.records.view(np.int32),
        )
