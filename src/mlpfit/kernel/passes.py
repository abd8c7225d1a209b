"""The C++ passes as one JAX function, which can be differentiated once, in reverse."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from mlpfit.base.types import AnyArray, PyTree
from mlpfit.kernel import library
from mlpfit.kernel.layers import FusedLayer, count_weights, describe
from mlpfit.kernel.library import Kernel

Array = jax.Array
Result = jax.ShapeDtypeStruct


class Masks(NamedTuple):
    """What decides the masks of dropout. It is data, so another rate compiles nothing."""

    key_data: AnyArray
    """A threefry key's."""
    keeps: AnyArray
    """For each fused layer, the float32 chance that a value is kept."""


NO_MASKS = Masks(np.zeros(0, np.uint32), np.zeros(0, np.float32))


def _floats(*shape: int) -> Result:
    return Result(shape, jnp.float32)


def _memory(floats: int) -> Result:
    """Its padding is never written. As integers, it is not searched by `jax_debug_nans`."""
    return Result((floats,), jnp.uint32)


@dataclass(frozen=True)
class _Calls:
    """The two custom calls for one stack of layers."""

    kernel: Kernel
    layers: tuple[FusedLayer, ...]

    def forward(self, x: Array, masks: Masks, weights: list[Array]) -> Sequence[Array]:
        """The outputs, and the tape for `backward`."""
        rows, inputs = x.shape
        records = describe(inputs, self.layers)
        tape_size = library.load().tape_size(records, rows)
        results = [_floats(rows, int(records[-1]["units"])), _memory(tape_size)]
        return self._call(library.FORWARD, results, x, *masks, *weights)

    def backward(self, saved: "_Saved", by_out: Array) -> tuple[Array | None, list[Array] | None]:
        """The gradients by `x` and by the weights, each if it is wanted."""
        rows, inputs = saved.x.shape
        scratch_size = library.load().scratch_size(describe(inputs, self.layers), rows)
        results = [_memory(scratch_size), _floats(rows if saved.wants_x else 0, inputs)]
        if saved.wants_weights:
            results += [_floats(*array.shape) for array in saved.weights]
        _, by_x, *by_weights = self._call(
            library.BACKWARD, results, saved.x, saved.tape, by_out, *saved.weights
        )
        return by_x if saved.wants_x else None, by_weights or None

    def _call(self, name: str, results: list[Result], x: Array, *rest: Array) -> Sequence[Array]:
        rows, inputs = x.shape
        records = describe(inputs, self.layers)
        return jax.ffi.ffi_call(name, results, vmap_method="sequential")(
            x,
            *rest,
            instruction_set=self.kernel.instruction_set,
            threads=np.int64(self.kernel.threads_for(rows * count_weights(records))),
            layers=records.view(np.int32),
        )


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["x", "weights", "tape"],
    meta_fields=["wants_x", "wants_weights"],
)
@dataclass(frozen=True)
class _Saved:
    """What the forward pass hands to the backward pass."""

    x: Array
    weights: list[Array]
    tape: Array
    wants_x: bool
    wants_weights: bool


def working_bytes(layers: tuple[FusedLayer, ...], rows: int, inputs: int) -> int:
    """The memory that both passes need, beside their arguments and results."""
    loaded, records = library.load(), describe(inputs, layers)
    return 4 * (loaded.tape_size(records, rows) + loaded.scratch_size(records, rows))


def apply(
    kernel: Kernel, layers: tuple[FusedLayer, ...], weights: list[Array], x: Array, masks: Masks
) -> Array:
    """Map `x` `(rows, in)` to `(rows, out)`.

    The float32 `weights` hold each layer's bias, if it has one, and then its kernel. For a norm
    those are its offset and its gain. Neighbours may be joined into one vector.
    """
    return _apply(_Calls(kernel, layers), weights, x, masks)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(calls: _Calls, weights: list[Array], x: Array, masks: Masks) -> Array:
    return calls.forward(x, masks, weights)[0]


def _forward(
    calls: _Calls, weights: list[CustomVJPPrimal], x: CustomVJPPrimal, masks: PyTree
) -> tuple[Array, _Saved]:
    values = [array.value for array in weights]
    out, tape = calls.forward(x.value, Masks(*(each.value for each in masks)), values)
    wants_weights = any(array.perturbed for array in weights)
    return out, _Saved(x.value, values, tape, x.perturbed, wants_weights)


def _backward(
    calls: _Calls, saved: _Saved, by_out: Array | SymbolicZero
) -> tuple[list[Array] | None, Array | None, None]:
    if isinstance(by_out, SymbolicZero):
        return None, None, None
    by_x, by_weights = calls.backward(saved, by_out)
    return by_weights, by_x, None


# With symbolic zeros, JAX says which gradients it needs. Data and frozen nets need none.
_apply.defvjp(_forward, _backward, symbolic_zeros=True)
