"""Checking options: single values, each given back as a plain object, and things chosen by name.

A `Vocabulary` is a table of functions, such as the activations or the losses. A function's
keyword-only parameters are the arguments that its name takes, and their defaults are written
nowhere else.
"""

import difflib
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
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


class WithArguments(Mapping[str, Any]):
    """A read-only, hashable `{"name": ..., argument: value}`."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return hash(frozenset(self._entries.items()))

    def __repr__(self) -> str:
        return repr(self._entries)


Spec = str | Mapping[str, Any]
"""A name, or a mapping of "name" and that name's arguments."""


def name_of(spec: Spec) -> str:
    return spec if isinstance(spec, str) else spec["name"]


def spec_to_json(spec: object) -> Json:
    """A spec with arguments as a plain dict. Anything else is passed on as it is."""
    return dict(spec) if isinstance(spec, Mapping) else spec


@dataclass(frozen=True)
class Vocabulary:
    """The accepted names of one kind of thing, with the function and the arguments of each."""

    functions: Mapping[str, Callable[..., Any]]
    aliases: Mapping[str, str] = field(default_factory=dict)
    checks: Mapping[str, Check] = field(default_factory=dict)
    """The check of each argument, whichever function takes it."""
    argument_aliases: Mapping[str, str] = field(default_factory=dict)
    ordered: tuple[str, str] | None = None
    """Two arguments of which the first may not exceed the second."""

    @cached_property
    def defaults(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                parameter.name: parameter.default
                for parameter in inspect.signature(function).parameters.values()
                if parameter.kind is parameter.KEYWORD_ONLY
            }
            for name, function in self.functions.items()
        }

    def _split(self, value: object, place: str) -> tuple[str, dict[str, Any]]:
        """The canonical name, and the checked arguments that `value` gives."""
        if isinstance(value, str):
            return choice(value, place, self.functions, self.aliases), {}
        if not isinstance(value, Mapping) or "name" not in value:
            raise InputError(
                f"{place} is {quote(value)}, but must be a name or a dict with a 'name'. "
                f"Accepted: {', '.join(self.functions)}."
            )
        given = dict(value)
        name = choice(given.pop("name"), place, self.functions, self.aliases)
        given = keywords(given, f"{place} {name!r}", self.defaults[name], self.argument_aliases)
        return name, {key: self.checks[key](v, f"{place}.{key}") for key, v in given.items()}

    def parse(self, value: object, place: str) -> Spec:
        """Check `value` and give its canonical form, in which defaults are left out."""
        name, given = self._split(value, place)
        defaults = self.defaults[name]
        arguments = defaults | given
        for key, argument in arguments.items():
            if argument is inspect.Parameter.empty:
                raise InputError(f"{place} needs a {key}: {{'name': {name!r}, {key!r}: ...}}.")
        if self.ordered and set(self.ordered) <= set(arguments):
            low, high = self.ordered
            if arguments[low] > arguments[high]:
                raise InputError(
                    f"{place}.{low} is {arguments[low]}, but must not exceed "
                    f"{high}, {arguments[high]}."
                )
        changed = {key: v for key, v in arguments.items() if v != defaults[key]}
        return WithArguments({"name": name, **changed}) if changed else name

    def arguments(self, spec: Spec) -> dict[str, Any]:
        """Every argument of a parsed spec, defaults included."""
        given = {} if isinstance(spec, str) else spec
        return {key: given.get(key, v) for key, v in self.defaults[name_of(spec)].items()}

    def bind(self, spec: Spec) -> Callable[..., Any]:
        """The function that a parsed spec names, with its arguments filled in."""
        function = self.functions[name_of(spec)]
        return function if isinstance(spec, str) else partial(function, **self.arguments(spec))
