"""The two errors of the library, its warnings, and how a message quotes what it found."""

import inspect
import reprlib
import warnings
from collections.abc import Sequence

from mlpfit.base.imports import exported_from


@exported_from("mlpfit")
class InputError(ValueError):
    """Data, a file or an option cannot be used, or JAX cannot trace a function of yours.

    It is a `ValueError`. The message names the place, and the call has changed nothing.
    """


@exported_from("mlpfit")
class DivergedError(ArithmeticError):
    """Training reached NaN or infinity. The trainer keeps its last finite state.

    The message names the epoch or step, and if several nets are trained together, which one.
    """


def warn(message: str) -> None:
    """Give a `UserWarning` that points at the caller's own line, however deep the library is."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("mlpfit."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


_MOST_LISTED = 30
_brief = reprlib.Repr()
_brief.maxlevel = 2
_brief.maxstring = _brief.maxother = 60


def quote(value: object) -> str:
    """Show a value briefly and with control characters escaped, however large it is."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    return _brief.repr(value)


def listed(values: Sequence[object]) -> str:
    """Choices for a message, of which `quote` would show only six."""
    return (
        f"[{', '.join(map(quote, values[:_MOST_LISTED]))}{', ...' * (len(values) > _MOST_LISTED)}]"
    )


def printable(text: str) -> str:
    """A user's label as a terminal may safely show it."""
    return text if text.isprintable() else repr(text)


def told(error: Exception) -> str:
    """Another library's error, as a sentence of a message."""
    return f"{type(error).__name__}: {printable(str(error)[:300].rstrip('.'))}."
