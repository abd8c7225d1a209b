"""Users' own functions: as keys to compiled code, and as the culprits when tracing fails."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mlpfit.base.errors import InputError

_MISUSES = (
    TypeError,
    ValueError,
    IndexError,
    KeyError,
    AttributeError,
    NotImplementedError,
    OverflowError,
)
"""What JAX raises for code that it cannot trace."""
_TRACING_ADVICE = (
    "It is traced by JAX, so its arrays have no values yet: use jax.numpy in place of NumPy and "
    "float, and jnp.where in place of if and of masks as indices. "
)


def hashable(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` itself, or a wrapper if it is an object that cannot be hashed."""
    try:
        hash(function)
    except TypeError:
        return lambda *arguments: function(*arguments)
    return function


def is_library_function(function: Callable[..., Any]) -> bool:
    """Whether it is a function of optax's or ours that closes over nothing, as `optax.adamw` is."""
    if not inspect.isfunction(function) or function.__closure__:
        return False
    # `functools.wraps` copies `__module__`, but not the globals.
    return function.__globals__.get("__name__", "").startswith(("optax.", "mlpfit."))


def name_of_function(function: Callable[..., Any]) -> str:
    named = getattr(function, "func", function)  # A partial has the name of its function.
    return getattr(named, "__name__", type(function).__name__)


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turn what JAX chokes on into an `InputError`. Errors of a user's own classes pass."""
    try:
        yield
    except _MISUSES as error:
        needs_values = type(error).__module__ == "jax.errors"
        if type(error) not in _MISUSES and not needs_values:
            raise
        advice = _TRACING_ADVICE if needs_values else ""
        raise InputError(f"{culprit} failed. {advice}{type(error).__name__}: {error}") from error
