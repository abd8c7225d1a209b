"""Things chosen by name: activations, initializers, losses, optimizers and the rest.

Each kind is a table of functions. A function's keyword-only parameters are the arguments that its
name takes, and their defaults are written nowhere else.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from mlpfit.base.checks import Check, choice, keywords
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Json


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
