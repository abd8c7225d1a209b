"""The settings of JAX that the library works under, whatever its caller's are.

They are changed for one thread and one call, and only where they differ.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import jax

Argument = TypeVar("Argument")
Values = list[tuple[Any, object]]
"""Some of JAX's settings, each of which is also a context manager, with a value for each."""

# On NVIDIA cards "high" is TF32. JAX's own default would be that too, and bfloat16 on a TPU.
MATMUL_PRECISIONS = {"highest": "highest", "tf32": "high", "bfloat16": "high"}

_FOR_TRACING: Values = [
    (jax.threefry_partitionable, True),
    (jax.default_prng_impl, "threefry2x32"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.debug_key_reuse, False),
]
_FOR_RUNNING: Values = [
    *_FOR_TRACING,
    (jax.enable_x64, False),
    (jax.debug_nans, False),  # Divergence is found and reported by the run itself.
    (jax.debug_infs, False),
    (jax.transfer_guard_host_to_device, "allow"),
    (jax.transfer_guard_device_to_host, "allow"),
    (jax.transfer_guard_device_to_device, "allow"),
]
_UNCHANGED = nullcontext()


def for_tracing() -> AbstractContextManager[None]:
    """For pure functions, which may be part of a caller's own program."""
    differing = _differing(_FOR_TRACING)
    return _applied(differing) if differing else _UNCHANGED


def for_running() -> AbstractContextManager[None]:
    """For the work of a trainer, which has its own devices and so no use for a caller's mesh."""
    differing = _differing(_FOR_RUNNING)
    if not jax.sharding.get_abstract_mesh().empty:
        differing.append((jax.set_mesh, None))
    return _applied(differing) if differing else _UNCHANGED


def kept_for(function: Callable[[Argument], object]) -> Callable[[Argument], object]:
    """A caller's function that is called back under the settings as they are now."""
    now: Values = [(setting, setting.value) for setting, _ in _differing(_FOR_RUNNING)]
    if not jax.sharding.get_abstract_mesh().empty:
        now.append((jax.set_mesh, jax.sharding.get_mesh()))

    def call(argument: Argument) -> object:
        with _applied(now):
            return function(argument)

    return call


def _differing(wanted: Values) -> Values:
    # A guard that has never been set is None.
    return [(setting, value) for setting, value in wanted if setting.value not in (value, None)]


@contextmanager
def _applied(values: Values) -> Iterator[None]:
    with ExitStack() as stack:
        for setting, value in values:
            stack.enter_context(setting(value))
        yield
