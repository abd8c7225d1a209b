"""Fields that are nested in dicts, tuples or dataclasses, as flat fields and back."""

import dataclasses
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
    """One entry for each array. Lists are rows, and so are tuples unless they cannot be."""
    if all(type(value) is np.ndarray for value in fields.values()):
        return dict(fields)
    lengths = {len(value) for value in fields.values() if getattr(value, "ndim", 0)}
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        if _parts(value, lengths):
            flat.update(_leaves(value, name, (_Step(dict, name),), lengths))
        else:
            flat[name] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The fields as they were before `flatten`."""
    leaves = [
        (name.steps if isinstance(name, NestedName) else (_Step(dict, name),), value)
        for name, value in flat.items()
    ]
    return _container_of(leaves)


def _parts(value: Any, lengths: set[int]) -> dict[Any, Any]:
    """`lengths` are the numbers of rows of the fields that are arrays."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if type(value) is tuple and len(value) > 1 and len(value) not in lengths:
        are_fields = all(getattr(part, "ndim", 0) and len(part) in lengths for part in value)
        return dict(enumerate(value)) if are_fields else {}
    return value._asdict() if hasattr(type(value), "_asdict") else {}


def _leaves(
    value: Any, text: str, steps: tuple[_Step, ...], lengths: set[int]
) -> Iterator[tuple[str, Any]]:
    if len(steps) > MAX_NESTING:
        raise InputError(f"The field {steps[0].key} is nested more than {MAX_NESTING} deep.")
    parts = _parts(value, lengths)
    if not parts:
        yield NestedName.of(text, steps), value
    for key, part in parts.items():
        container = dict if isinstance(value, Mapping) else type(value)
        place = f"{text}[{key!r}]" if container in (dict, tuple) else f"{text}.{key}"
        yield from _leaves(part, place, (*steps, _Step(container, key)), lengths)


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
    if container is tuple:
        return tuple(parts[i] for i in sorted(parts))
    return parts if container is dict else container(**parts)
