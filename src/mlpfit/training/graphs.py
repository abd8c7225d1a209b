"""Having a GPU run a whole loop by itself, as one CUDA graph.

By default XLA makes a graph only of a loop's body. The host then launches each turn, and waits for
the card to test any bound that is not a constant.
"""

import logging
import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mlpfit.base.types import Device, PyTree

Result = TypeVar("Result")
CompilerOptions = dict[str, str | bool]
_FLAG = "xla_gpu_enable_command_buffer"
CAPTURING: CompilerOptions = {
    # XLA's defaults for one card, and WHILE. As a compiler option, "+WHILE" is refused.
    _FLAG: "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE",
    # XLA would fuse a cuBLAS product with the slice that it reads, such as a step's batch. Before
    # CUDA 12.9 no graph can hold that fusion, so the whole loop would be left out of the graph.
    "xla_gpu_enable_dynamic_slice_fusion": False,
}
_log = logging.getLogger("mlpfit")


def options_for_loops(devices: Sequence[Device]) -> CompilerOptions | None:
    """The options with which these devices run a loop by themselves. None if there are none."""
    if devices[0].platform in ("cpu", "tpu"):
        return {}
    obstacle = _obstacle(devices)
    if obstacle is None:
        return CAPTURING
    _log.info("The host launches each turn of a loop, as %s.", obstacle)
    return None


class CapturedIfPossible(Generic[Result]):
    """A function that is jitted with options for its loops, and without them if XLA then fails.

    The trial is small, and a real program may hold something that no graph can.
    """

    def __init__(self, captured: Callable[..., Result], plain: Callable[..., Result]) -> None:
        self._current, self._plain = captured, plain

    def __call__(self, *arguments: PyTree) -> Result:
        try:
            return self._current(*arguments)
        except jax.errors.JaxRuntimeError as error:
            if self._current is self._plain:
                raise
            reason = str(error)
        result = self._plain(*arguments)
        _log.warning("The host launches each turn of a loop, as capturing it failed: %s", reason)
        self._current = self._plain
        return result


def _obstacle(devices: Sequence[Device]) -> str | None:
    backend = devices[0].client.platform_version.lower()
    if "cuda" not in backend and "nvidia" not in backend:
        return "only CUDA has graphs with loops"
    if len(devices) > 1:  # https://github.com/NVIDIA/nccl/issues/1986
        return "NCCL does not run inside a graph's loop"
    if _FLAG in os.environ.get("XLA_FLAGS", ""):
        return f"XLA_FLAGS sets {_FLAG}"
    return failure_of_trial(devices[0])


@cache
def failure_of_trial(device: Device) -> str | None:
    """Run a small captured loop, and say what went wrong, if anything did."""

    def double(matrix: jax.Array, times: jax.Array) -> jax.Array:
        factor = 2 * jnp.eye(len(matrix))
        return jax.lax.fori_loop(0, times, lambda _, so_far: so_far @ factor, matrix)

    # XLA makes a graph only of five kernels or more.
    def trial(matrices: list[jax.Array], times: jax.Array) -> list[jax.Array]:
        return [double(matrix, times) for matrix in matrices]

    captured = jax.jit(trial, compiler_options=CAPTURING)
    ones = jax.device_put([np.ones((size, size), np.float32) for size in (16, 32, 64)], device)
    try:
        # The graph is made in one of the first calls, and updated in those after it.
        for times in 3, 5, 0, 2:
            if any((np.asarray(found) != 2**times).any() for found in captured(ones, times)):
                return "a captured loop gave a wrong result"
    except jax.errors.JaxRuntimeError as error:
        return f"this jaxlib cannot capture one ({error})"
    return None
