"""A batch whose fields are nested in dicts, tuples or dataclasses, as flat fields and back."""

import dataclasses
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from mlpfit.base.checks import MAX_NESTING
from mlpfit.base.errors import InputError

_Builder = Callable[[Mapping[str, Any]], Any]
"""It takes flat fields, and puts some of them back into their containers."""


class _NestedName(str):
    """The name of a nested field, such as `obs['position']`, with the way to nest it again."""

    top: str
    build: _Builder


def flatten_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """One entry for each array, though dicts, tuples or dataclasses hold it.

    `jax.tree` would not open a plain dataclass, and would open lists and tuples that are rows.
    """
    if all(type(value) is np.ndarray for value in fields.values()):
        return dict(fields)
    lengths = {len(value) for value in fields.values() if getattr(value, "ndim", 0)}

    def parts_of(value: Any) -> dict[Any, Any]:
        if isinstance(value, Mapping):
            return dict(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if type(value) is tuple and len(value) > 1 and len(value) not in lengths:
            are_fields = all(getattr(part, "ndim", 0) and len(part) in lengths for part in value)
            return dict(enumerate(value)) if are_fields else {}
        return value._asdict() if hasattr(type(value), "_asdict") else {}

    def take_apart(value: Any, name: str, arrays: dict[str, Any], depth: int) -> _Builder:
        if depth > MAX_NESTING:
            raise InputError(f"The field {top} is nested more than {MAX_NESTING} deep.")
        if not (parts := parts_of(value)):
            arrays[name] = value
            return itemgetter(name)
        kind, inner = dict if isinstance(value, Mapping) else type(value), {}
        for key, part in parts.items():
            place = f"{name}[{key!r}]" if kind in (dict, tuple) else f"{name}.{key}"
            inner[key] = take_apart(part, place, arrays, depth + 1)

        def build(flat: Mapping[str, Any]) -> Any:
            built = {key: own(flat) for key, own in inner.items()}
            if kind is tuple:
                return tuple(built.values())
            return built if kind is dict else kind(**built)

        return build

    flat: dict[str, Any] = {}
    for top, value in fields.items():
        arrays: dict[str, Any] = {}
        build = take_apart(value, top, arrays, depth=1)
        for name, array in arrays.items():
            if name != top:
                name = _NestedName(name)
                name.top, name.build = top, build
            flat[name] = array
    return flat


def nest_fields(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The fields as they were before `flatten_fields`."""
    plain = {name: value for name, value in flat.items() if not isinstance(name, _NestedName)}
    builders = {name.top: name.build for name in flat if isinstance(name, _NestedName)}
    return plain | {top: build(flat) for top, build in builders.items()}
