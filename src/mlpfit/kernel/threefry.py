"""JAX's random bits from one custom call, in the programs that the library itself lowers.

On a CPU, JAX makes each draw, split and fold a loop of a dozen kernels. In an agent's update those
are a quarter of what is compiled, and up to a tenth of the time. The bits are the same either way.
"""

import inspect

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from mlpfit.kernel.xla import THREEFRY, Kernel


def lower(traced: jax.stages.Traced, kernel: Kernel) -> jax.stages.Lowered:
    """What `traced.lower()` gives, but drawing on the kernel. No other program is affected."""
    from jax.extend.random import threefry2x32_p  # `jax.extend` is slow to import.

    def draw(*words: jax.Array) -> list[jax.Array]:
        shape = jnp.broadcast_shapes(*(own.shape for own in words))
        given = (own if own.size == 1 else jnp.broadcast_to(own, shape) for own in words)
        call = jax.ffi.ffi_call(THREEFRY, [jax.ShapeDtypeStruct(shape, jnp.uint32)] * 2)
        return list(call(*given, instruction_set=kernel.instruction_set))

    if not _can_override():
        return traced.lower()
    rules = ((threefry2x32_p, mlir.lower_fun(draw)),)
    return traced.lower(_private_parameters=mlir.LoweringParameters(override_lowering_rules=rules))


def _can_override() -> bool:
    """JAX keeps this way in for `jax.export`, and may close it. Its own rule is then used."""
    has_rules = hasattr(getattr(mlir, "LoweringParameters", None), "override_lowering_rules")
    return (
        has_rules and "_private_parameters" in inspect.signature(jax.stages.Traced.lower).parameters
    )
