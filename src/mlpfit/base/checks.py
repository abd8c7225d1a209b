"""Checks for single options. Each returns the value as a plain Python object."""

import difflib
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, SupportsFloat

import numpy as np

from mlpfit.base.errors import InputError, printable, quote
from mlpfit.base.types import Json

Check = Callable[[Any, str], Any]
"""Takes a value and what a message should call it. Gives the value back, or raises."""
MAX_NESTING = 100
FLOAT32_MAX = float(np.finfo(np.float32).max)


def whole(value: Any, name: str, least: int = 1) -> int:
    if not isinstance(value, bool):
        with suppress(TypeError):
            number = operator.index(value)
            if number >= least:
                return number
    raise InputError(f"{name} is {quote(value)}, but must be a whole number, {least} or more.")


def as_int_if_whole(value: Json) -> Json:
    """JSON has one kind of number, so 4.0 is 4."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def count(value: object, name: str) -> int:
    return whole(value, name, least=0)


def number_check(wanted: str, accepts: Callable[[float], bool]) -> Callable[[Any, str], float]:
    """Make the check for a float32 number that meets a condition."""

    def check(value: Any, name: str) -> float:
        number = math.nan
        is_scalar = getattr(value, "shape", ()) == () and hasattr(value, "__float__")
        if is_scalar and not isinstance(value, bool | str | np.bool_ | np.complexfloating):
            with suppress(TypeError, ValueError, OverflowError):
                number = float(value)
        if abs(number) <= FLOAT32_MAX and accepts(number):
            return number
        raise InputError(f"{name} is {quote(value)}, but must be {wanted}.")

    return check


finite = number_check("a finite number", lambda value: True)
positive = number_check("a finite number above 0", lambda value: value > 0)
non_negative = number_check("a finite number, 0 or more", lambda value: value >= 0)
proportion = number_check("a number from 0 to 1", lambda value: 0 <= value <= 1)
below_one = number_check("a number from 0 up to, but not, 1", lambda value: 0 <= value < 1)


def flag(value: object, name: str) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    raise InputError(f"{name} is {quote(value)}, but must be True or False.")


def text(value: object, name: str) -> str:
    if isinstance(value, str):
        return str(value)
    raise InputError(f"{name} is {quote(value)}, but must be text.")


def names(value: object, option: str) -> tuple[str, ...]:
    """One name or several, as text. Frames may number their columns."""
    listed = [value]
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        listed = list(value)
    if not all(isinstance(name, str) or hasattr(name, "__index__") for name in listed):
        raise InputError(f"{option} is {quote(value)}, but must be a name or a list of names.")
    return tuple(map(str, listed))


def function(value: object, name: str) -> Callable[..., Any]:
    if callable(value):
        return value
    raise InputError(f"{name} is {quote(value)}, but must be a function.")


def json_value(value: object, name: str, path: tuple[str | int, ...] = ()) -> Json:
    """`value` in exactly JSON's own types. Other kinds of number, text and list become those."""
    if len(path) > MAX_NESTING:
        raise InputError(f"{name} is nested more than {MAX_NESTING} deep.")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return {key: json_value(inner, name, (*path, key)) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(inner, name, (*path, i)) for i, inner in enumerate(value)]
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # A subclass, such as an enum, may show itself otherwise.
    if isinstance(value, int):
        return int(value)
    with suppress(TypeError, ValueError, OverflowError):
        # Nearly all are floats, and the test of a protocol is slow.
        if isinstance(value, (float, SupportsFloat)) and math.isfinite(value):
            return float(value)
    steps = (f"[{step}]" if isinstance(step, int) else f".{printable(step[:60])}" for step in path)
    raise InputError(f"{name}{''.join(steps)} is {quote(value)}, which JSON cannot store.")


def optional(check: Check) -> Check:
    return lambda value, name: None if value is None else check(value, name)


def choice(
    value: object, name: str, accepted: Iterable[str], aliases: Mapping[str, str] | None = None
) -> str:
    """The accepted name that `value` spells, in camelCase, snake_case or any letter case."""
    accepted = list(accepted)
    if isinstance(value, str) and value in accepted:
        return str(value)
    spellings = {_fold(k): known for k, known in (aliases or {}).items() if known in accepted}
    spellings |= {_fold(known): known for known in accepted}
    hint = ""
    if isinstance(value, str):
        if _fold(value) in spellings:
            return spellings[_fold(value)]
        nearest = difflib.get_close_matches(_fold(value)[:100], spellings, n=1)
        if nearest:
            hint = f" Did you mean {spellings[nearest[0]]!r}?"
    listed = ", ".join(accepted) or "none"
    raise InputError(f"{name} is {quote(value)}, which is unknown.{hint} Accepted: {listed}.")


def keywords(
    given: Mapping[Any, Any],
    name: str,
    accepted: Iterable[str],
    aliases: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """`given` under the accepted spelling of each key."""
    found: dict[str, Any] = {}
    for key, value in given.items():
        known = choice(key, f"A key of {name}", accepted, aliases)
        if known in found:
            raise InputError(f"{name} gives {known} twice, the second time as {quote(key)}.")
        found[known] = value
    return found


def _fold(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()
