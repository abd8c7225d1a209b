"""An `Encoding` as it stands under `"mlpfit"` in a file."""

import codecs
import json
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

import msgspec

from mlpfit.base.checks import choice, json_value, keywords
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Json, Label
from mlpfit.encoding.columns import KINDS, Column, Columns, Target, Targets
from mlpfit.encoding.encoding import NO_ENCODING, Encoding
from mlpfit.encoding.errors import Errors, TargetErrors
from mlpfit.encoding.frames import NO_FRAME_NAMES, FrameNames
from mlpfit.encoding.part import Part
from mlpfit.encoding.records import Keys
from mlpfit.encoding.scaling import NO_UNITS, Scaling, Units
from mlpfit.tabular.reading.cells import GAPS_OR_CLASSES
from mlpfit.tabular.reading.gaps import GAPS
from mlpfit.tabular.reading.labels import label_key
from mlpfit.tabular.reading.notation import UNSETTLED

SECTIONS = ("inputs", "outputs", "scaling", "units", "frame")
_LISTED: dict[type[Part], type[Part]] = {Columns: Column, Targets: Target, Errors: TargetErrors}
"""Parts that are just a list of others."""
AnyPart = TypeVar("AnyPart", bound=Part)


def plain(part: Part | dict[str, Part]) -> Json:
    """In JSON's own types."""
    return json.loads(json.dumps(msgspec.to_builtins(part)))  # Which makes tuples lists.


def encode(encoding: Encoding) -> dict[str, Json]:
    parts = {section: getattr(encoding, section) for section in SECTIONS}
    present = {name: part for name, part in parts.items() if part != getattr(NO_ENCODING, name)}
    return plain(present)


def version_for(encoding: Encoding) -> int:
    """The first version of MlpJson that has a place for all of it."""
    inputs, outputs = encoding.inputs, encoding.outputs
    columns = inputs.columns if isinstance(inputs, Columns) else ()
    targets = outputs.targets if isinstance(outputs, Targets) else ()
    levels = {str(level).lower() for column in columns for level in column.levels + column.rare}
    classes = {str(label).lower() for target in targets for label in target.classes}
    if (
        (isinstance(inputs, Columns) and inputs.encoding)
        or any(column.hashed or column.open or column.notation != UNSETTLED for column in columns)
        or any(column.kind == "category" and not column.levels for column in columns)
        or any(target.positive is not None or target.notation != UNSETTLED for target in targets)
        or (levels | classes) & (GAPS - GAPS_OR_CLASSES)
    ):
        return 3
    has_new_keys = any(column.range or column.statistics for column in columns)
    has_level_like_gap = not levels.isdisjoint(GAPS_OR_CLASSES)
    has_notes = encoding.units != NO_UNITS or encoding.frame != NO_FRAME_NAMES
    return 2 if has_new_keys or has_level_like_gap or has_notes or encoding.clips else 1


def decode(ours: Mapping[str, Json]) -> Encoding:
    def section(name: str, kind: type[AnyPart]) -> AnyPart | None:
        place = f"mlpfit.{name}"
        return read_part(json_value(ours[name], place), kind, place) if name in ours else None

    def lists(name: str, key: str) -> bool:
        return isinstance(ours.get(name), Mapping) and key in ours[name]

    inputs = section("inputs", Columns) if lists("inputs", "columns") else section("inputs", Keys)
    outputs = (
        section("outputs", Targets) if lists("outputs", "targets") else section("outputs", Keys)
    )
    if isinstance(inputs, Columns):
        _check_columns(inputs)
    if isinstance(outputs, Targets):
        _check_targets(outputs)
    units = section("units", Units) or NO_UNITS
    frame = section("frame", FrameNames) or NO_FRAME_NAMES
    return Encoding(inputs, outputs, section("scaling", Scaling), units, frame)


def storable_labels(labels: Sequence[object]) -> tuple[Label, ...] | None:
    """The labels as a file holds them, or None if it could not tell them apart or hold them."""
    try:
        stored = msgspec.convert(json_value(labels, "labels"), tuple[Label, ...])
    except (InputError, msgspec.ValidationError):
        return None
    return stored if _are_distinct(stored) else None


def read_part(data: Json, kind: type[AnyPart], place: str) -> AnyPart:
    """msgspec checks the types. Names may be spelt in any of the ways that options may."""
    if isinstance(data, dict):
        data = keywords(data, place, kind.__struct_fields__)
        for key, value in data.items():
            if key == "kind":
                data[key] = choice(value, f"{place}.kind", KINDS)
            elif kind is Units and value is not None:
                data[key] = read_part(value, Scaling, f"{place}.{key}")
            elif kind in _LISTED and isinstance(value, list):
                data[key] = [
                    read_part(item, _LISTED[kind], f"{place}.{key}[{i}]")
                    for i, item in enumerate(value)
                ]
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise _placed(error, data, place) from None
    except UnicodeError:  # msgspec tried text that is not Unicode for a number.
        raise InputError(f"{place} is {quote(data)}, which has text for a number.") from None


def _placed(error: msgspec.ValidationError, data: Json, place: str) -> InputError:
    """msgspec's error, with the place in the whole file and what was found there."""
    wanted, _, path = str(error).removesuffix("`").partition(" - at `$")
    for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", path):
        data = data[key] if key else data[int(index)]
    return InputError(f"{place}{path} is {quote(data)}. {wanted.replace('`', '')}.")


def _check_columns(inputs: Columns) -> None:
    try:
        codecs.lookup(inputs.encoding or "utf-8")
    except (LookupError, ValueError):
        raise InputError(
            f"mlpfit.inputs.encoding is {quote(inputs.encoding)}, which is unknown."
        ) from None
    for i, column in enumerate(inputs.columns):
        levels_fit = bool(column.levels or column.statistics) == (column.kind == "category")
        periods_fit = not column.periods or column.kind == "date"
        if not (levels_fit and periods_fit):
            raise InputError(
                f"The column {quote(column.name)} is of kind {column.kind}, but levels go with a "
                "category, which needs them, and periods with a date."
            )
        if column.range and (column.range[0] > column.range[1] or column.kind == "category"):
            raise InputError(
                f"mlpfit.inputs.columns[{i}].range is {quote(list(column.range))}, but must be the "
                "least and then the greatest value of a column that is not a category."
            )
        if not _are_distinct(column.levels + column.rare):
            raise InputError(f"mlpfit.inputs.columns[{i}].levels lists a label twice.")
        wanted = len(column.levels) + len(column.rare) + 1
        lengths = set(map(len, column.statistics))
        if (column.rare or lengths) and lengths != {wanted}:
            raise InputError(
                f"mlpfit.inputs.columns[{i}].statistics must be those of a category, and each "
                f"have {wanted} numbers: for its levels, its rare ones, and all else."
            )


def _check_targets(outputs: Targets) -> None:
    for i, target in enumerate(outputs.targets):
        if not _are_distinct(target.classes):
            raise InputError(f"mlpfit.outputs.targets[{i}].classes lists a label twice.")
        is_one_of_two = len(target.classes) == 2 and target.positive in target.classes
        if target.positive is not None and not is_one_of_two:
            raise InputError(
                f"mlpfit.outputs.targets[{i}].positive is {quote(target.positive)}, but must be "
                "one of its two classes."
            )
    if len(outputs.classes) not in (0, len(outputs.targets)):
        raise InputError("mlpfit.outputs has targets with classes and without, but must not.")


def _are_distinct(labels: Sequence[Label]) -> bool:
    return len(set(map(label_key, labels))) == len(labels)
