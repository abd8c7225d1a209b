"""The passes as XLA custom calls on a CPU.

They take `x`, a threefry key's data, each layer's rate of dropout, and the float32 weights: each
layer's bias, if it has one, and then its kernel. For a norm those are its offset and its gain.
Neighbours may be joined into one vector. Without dropout, the key and the rates are empty.

Every array starts with the same axes of members, which are nets or batches that have nothing to do
with each other. `x` is `(*members, rows, in)`. An axis of length 1 is shared by all along it.

The layers reach a call as an array too, its plan. `Passes` makes that a constant of the program.
`PlannedPasses` makes it an argument, so that one program serves many architectures.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlpfit.base.arrays import next_power_of_two
from mlpfit.base.types import AnyArray, Shape
from mlpfit.kernel import library
from mlpfit.kernel.library import RECORD, Records, count_weights
from mlpfit.kernel.xla import BACKWARD, FORWARD, INFER, Kernel

Array = jax.Array
Result = jax.ShapeDtypeStruct
RATES, FIRST_WEIGHT = 2, 3
"""Their positions among the arrays."""
NO_MASKS: tuple[AnyArray, AnyArray] = np.zeros(0, np.uint32), np.zeros(0, np.float32)
"""The key and the rates of layers with no dropout."""
MAX_WORKING_BYTES = 2**28
"""The tape pads its rows and keeps them all, so on a huge batch XLA needs far less memory."""
_SMALL_TAPE = 2**18
_LEAST_WORK_OF_ROW, _LEAST_WORK_OF_MANY, _MANY_MEMBERS = 4096, 1024, 32
_LEAST_DEPTH, _ROOM_A_ROW, _MOST_SPARE_ROOM = 32, 2048, 2**22
"""The layers and the floats of working memory that `PlannedPasses` has room for in any case."""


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

    def is_trifling(self, arrays: Sequence[Array]) -> bool:
        """Whether XLA's fused loops would be done before each member's pass had been set up."""
        if self.kernel.takes_trifles:
            return False
        if arrays[0].shape[-2] == 1:
            return self._work(arrays) < _LEAST_WORK_OF_ROW
        has_many = math.prod(members_of(arrays)) >= _MANY_MEMBERS
        return has_many and self._work(arrays) < _LEAST_WORK_OF_MANY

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
        """Each member's gradients by the arrays at the `wanted` positions: `x`, or weights.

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
        return [by_weights[i - FIRST_WEIGHT] if i else found_by_x for i in wanted]

    def planned(self, rows: int) -> "PlannedPasses | None":
        """Those of one member on so many rows, with the layers as data. None if it has too many."""
        x: Any = Result((rows, int(self.records["inputs"][0])), jnp.float32)
        if self.working_bytes([x]) > MAX_WORKING_BYTES:
            return None
        needed = max(self.tape_for([x]).size, self._scratch_for([x]).size)
        room = max(min(rows * _ROOM_A_ROW, _MOST_SPARE_ROOM), next_power_of_two(needed))
        depth = max(_LEAST_DEPTH, next_power_of_two(len(self.records)))
        plan = np.pad(self._plan_for([x]), (0, (depth - len(self.records)) * RECORD.itemsize // 4))
        outputs = int(self.records["units"][-1])
        return PlannedPasses(plan, self.kernel.instruction_set, depth, outputs, room)

    def _work(self, arrays: Sequence[Array]) -> int:
        """One member's multiplications in a forward pass."""
        return arrays[0].shape[-2] * int(count_weights(self.records).sum())

    def _scratch_for(self, arrays: Sequence[Array]) -> Result:
        threads, by_member = self._team_for(arrays)
        return self._memory("scratch", (threads if by_member else 1,), arrays)

    def _memory(self, kind: str, copies: Shape, arrays: Sequence[Array]) -> Result:
        """Its padding is never written. As integers, it is not searched by `jax_debug_nans`."""
        floats = library.load().floats_in(kind, self.records, arrays[0].shape[-2])
        return Result((*copies, floats), jnp.uint32)

    def _team_for(self, arrays: Sequence[Array]) -> tuple[int, bool]:
        """The threads, and whether each takes whole members, so that none waits for another."""
        members, work = math.prod(members_of(arrays)), self._work(arrays)
        within, across = self.kernel.threads_for(work), self.kernel.threads_for(members * work)
        return (min(across, members), True) if members >= within else (within, False)

    def _plan_for(self, arrays: Sequence[Array]) -> AnyArray:
        """`Plan` in `native/handlers.cc`."""
        header = np.array([*self._team_for(arrays), len(self.records)], np.int32)
        return np.concatenate([header, self.records.view(np.int32)])

    def _call(self, name: str, arrays: Sequence[Array], results: list[Result]) -> Sequence[Array]:
        return _call(name, self.kernel.instruction_set, self._plan_for(arrays), arrays, results)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PlannedPasses:
    """The custom calls for whichever layers its plan has, on one member.

    The weights are one vector. Any padding at its end is not read, and has a gradient of 0.
    """

    plan: AnyArray
    instruction_set: str = field(metadata={"static": True})
    depth: int = field(metadata={"static": True})
    """The layers that the plan has room for."""
    outputs: int = field(metadata={"static": True})
    room: int = field(metadata={"static": True})
    """The floats of the tape, and likewise of the scratch. What is not used is never touched."""

    def __call__(self, x: Array, key: AnyArray, rates: AnyArray, weights: Array) -> Array:
        """The outputs, which have a gradient by the weights and no other derivative."""
        outputs: Array = _planned_outputs(self, x, key, rates, weights)
        return outputs


def _planned_forward(passes: PlannedPasses, *arrays: Array) -> tuple[Array, Any]:
    results = [Result((len(arrays[0]), passes.outputs), jnp.float32), _room_of(passes)]
    out, tape = _call(FORWARD, passes.instruction_set, passes.plan, arrays, results)
    return out, (passes, *arrays, tape)


def _planned_backward(kept: Any, by_out: Array) -> tuple[Array | None, ...]:
    passes, x, key, rates, weights, tape = kept
    by_x, by_weights = Result((0, x.shape[1]), jnp.float32), Result(weights.shape, jnp.float32)
    arrays, results = [x, key, rates, weights, tape, by_out], [by_x, _room_of(passes), by_weights]
    found = _call(BACKWARD, passes.instruction_set, passes.plan, arrays, results)
    return None, None, None, None, found[-1]


@jax.custom_vjp
def _planned_outputs(
    passes: PlannedPasses, x: Array, key: Array, rates: Array, weights: Array
) -> Array:
    return _planned_forward(passes, x, key, rates, weights)[0]


_planned_outputs.defvjp(_planned_forward, _planned_backward)


def _room_of(passes: PlannedPasses) -> Result:
    return Result((passes.room,), jnp.uint32)


def _call(
    name: str, instruction_set: str, plan: AnyArray, arrays: Sequence[Array], results: list[Result]
) -> Sequence[Array]:
    x, key, rates, *rest = arrays
    call = jax.ffi.ffi_call(name, results)
    return call(plan, x, key, 1 - rates, *rest, instruction_set=instruction_set)
