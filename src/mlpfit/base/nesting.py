"""Fields that are nested in dicts or named tuples, as flat fields and back."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from mlpfit.base.checks import MAX_NESTING
from mlpfit.base.errors import InputError


class _Step(NamedTuple):
    """One step into a container."""

    container: type
    key: Any


class NestedName(str):
    """The name of a nested field, such as `obs['position']`, which remembers the way to it."""

    steps: tuple[_Step, ...]

    @classmethod
    def of(cls, text: str, steps: tuple[_Step, ...]) -> Self:
        name = cls(text)
        name.steps = steps
        return name


def flatten(fields: Mapping[str, Any]) -> dict[str, Any]:
    """One entry for each array. Lists and plain tuples are rows, and so are not looked into."""
    flat = {}
    for name, value in fields.items():
        if type(value) is np.ndarray or not _parts(value):
            flat[name] = value
        else:
            flat.update(_leaves(value, name, (_Step(dict, name),)))
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The fields as they were before `flatten`."""
    leaves = [
        (name.steps if isinstance(name, NestedName) else (_Step(dict, name),), value)
        for name, value in flat.items()
    ]
    return _container_of(leaves)


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    return value._asdict() if hasattr(type(value), "_asdict") else {}


def _leaves(value: Any, text: str, steps: tuple[_Step, ...]) -> Iterator[tuple[str, Any]]:
    if len(steps) > MAX_NESTING:
        raise InputError(f"The field {steps[0].key} is nested more than {MAX_NESTING} deep.")
    parts = _parts(value)
    if not parts:
        yield NestedName.of(text, steps), value
    for key, part in parts.items():
        if isinstance(value, Mapping):
            yield from _leaves(part, f"{text}[{key!r}]", (*steps, _Step(dict, key)))
        else:
            yield from _leaves(part, f"{text}.{key}", (*steps, _Step(type(value), key)))


def _container_of(leaves: list[tuple[tuple[_Step, ...], Any]]) -> Any:
    """Build what holds these values, each of which comes with the steps that lead to it."""
    first_steps, first_value = leaves[0]
    if not first_steps:
        return first_value
    by_key: dict[Any, list[tuple[tuple[_Step, ...], Any]]] = {}
    for steps, value in leaves:
        by_key.setdefault(steps[0].key, []).append((steps[1:], value))
    parts = {key: _container_of(inner) for key, inner in by_key.items()}
    container = first_steps[0].container
    return parts if container is dict else container(**parts)
