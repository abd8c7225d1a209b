"""An `Encoding` as it stands under `"mlpfit"` in a file."""

import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields
from typing import Any

from mlpfit.base.checks import Check, choice, finite, flag, keywords, positive, text
from mlpfit.base.errors import InputError, quote
from mlpfit.encoding.columns import KINDS, Column, Target
from mlpfit.encoding.encoding import Columns, Encoding, Targets
from mlpfit.encoding.records import Keys
from mlpfit.encoding.scaling import Scaling
from mlpfit.tables.cells import label_key

SECTIONS = ("inputs", "outputs", "scaling")


def encode(encoding: Encoding) -> dict[str, Any]:
    parts = {section: getattr(encoding, section) for section in SECTIONS}
    return {section: _plain(part) for section, part in parts.items() if part is not None}


def decode(ours: Mapping[str, Any]) -> Encoding:
    def read(section: str, *kinds: Any) -> Any:
        if section not in ours:
            return None
        data = ours[section]
        first = next(iter(data), None) if isinstance(data, Mapping) else None
        kind = next((kind for kind in kinds if fields(kind)[0].name == first), kinds[0])
        return _record(kind)(data, f"mlpfit.{section}")

    encoding = Encoding(
        read("inputs", Keys, Columns), read("outputs", Keys, Targets), read("scaling", Scaling)
    )
    for column in getattr(encoding.inputs, "columns", ()):
        is_odd = column.periods and column.kind != "date"
        if is_odd or bool(column.levels) != (column.kind == "category"):
            raise InputError(
                f"The column {quote(column.name)} is of kind {column.kind}, but levels go with a "
                "category, which needs them, and periods with a date."
            )
    if encoding.heads and len(encoding.heads) != len(encoding.outputs.names):  # type: ignore[union-attr]
        raise InputError("mlpfit.outputs has targets with classes and without, but must not.")
    return encoding


def _plain(value: Any) -> Any:
    """Records as dicts that leave out their defaults, and tuples as lists."""
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if type(value) in _CHECKS:
        pairs = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: _plain(item) for field, item in pairs if item != field.default}
    return value


def _record(kind: Any) -> Check:
    def check(data: Any, place: str) -> Any:
        if not isinstance(data, Mapping):
            raise InputError(f"{place} is {quote(data)}, but must be an object.")
        checks = _CHECKS[kind]
        given = keywords(data, place, checks)
        for field in fields(kind):
            if field.default is MISSING and field.name not in given:
                raise InputError(f"{place} needs {field.name!r}.")
        return kind(**{key: checks[key](value, f"{place}.{key}") for key, value in given.items()})

    return check


def _each(check: Check) -> Callable[[Any, str], tuple[Any, ...]]:
    def check_all(items: Any, place: str) -> tuple[Any, ...]:
        if not isinstance(items, list | tuple):
            raise InputError(f"{place} is {quote(items)}, but must be a list.")
        return tuple(check(item, f"{place}[{i}]") for i, item in enumerate(items))

    return check_all


def _double(value: Any, place: str) -> float:
    if isinstance(value, float) and math.isfinite(value):
        return value
    return finite(value, place)


def labels(items: Any, place: str) -> tuple[Any, ...]:
    found = _each(lambda v, at: v if isinstance(v, str | int) else _double(v, at))(items, place)
    if len(set(map(label_key, found))) < len(found):
        raise InputError(f"{place} lists a label twice.")
    return found


_CHECKS: dict[type, dict[str, Check]] = {
    Keys: {"names": _each(text)},
    Columns: {"columns": _each(_record(Column))},
    Targets: {"targets": _each(_record(Target))},
    Scaling: {"offset": _each(_double), "scale": _each(_double)},
    Target: {"name": text, "classes": labels, "missing": _each(text)},
    Column: {
        "name": text,
        "kind": lambda value, place: choice(value, place, KINDS),
        "fill": finite,
        "flag": flag,
        "levels": labels,
        "periods": _each(positive),
        "missing": _each(text),
    },
}
