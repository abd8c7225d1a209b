"""What a net's inputs and outputs stand for: their names, a table's columns, classes and scaling.

This is data alone. `mlpfit.net.rows` reads a caller's rows by it. The structs are stored in
MlpJson as they are, so renaming a field or changing a default changes the file format.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, zip_longest
from typing import Annotated, Generic, Literal, TypeAlias, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, structs

from mlpfit.base.checks import FLOAT32_MAX, as_int_if_whole, json_value, optional, positive
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Label
from mlpfit.net.affine import NO_UNITS, Scaling, Units
from mlpfit.net.onnx_interface import OnnxInterface

KINDS = ("number", "boolean", "date", "category")
TRUTH_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
UNNAMED_TARGET = "target"
"""What the target of an imported classifier is called, as its tool kept no name."""

Classes = tuple[tuple[Label, ...], ...]
"""The labels of each target's classes."""
Finite = Annotated[float, Meta(ge=-FLOAT32_MAX, le=FLOAT32_MAX)]

_LETTERS = re.compile(r"[^\W\d_]+")
_SHORTEST_WORD = 3
"""Shorter text is taken for a code, in which letter case counts."""
_SEPARATORS = re.compile(r"(?!^-[0-9])(?:(?<![0-9])[\s_.-]|[\s_.-](?![0-9]))")
"""Those that a name may do without. It needs a minus sign, and what stands between two digits."""
_PLAIN_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")


class Notation(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How training found a column to be written, so that no later cell is guessed at.

    None means that its cells did not settle it.
    """

    decimal: Literal[".", ","] | None = None
    unit: str | None = None
    """A currency, "%", a kind of duration, or "" for bare numbers."""
    order: Literal["dmy", "mdy", "ymd"] | None = None
    """The order of the day, the month and the year in 01/02/03."""
    century: Annotated[int, Meta(ge=1, le=9900)] | None = None
    """The first of the hundred years that two digits stand for."""
    zone: str | None = None
    """The time zone: a name, an offset, "several", or "" if the times had none."""


UNSETTLED = Notation()


class Column(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """One column that a net reads, and the inputs that it gives.

    They are the value, a sine and a cosine for each period, and the flag. A category has one input
    for each level in place of the value, which are all 0 for any other, and one for each statistic.

    The table encoder keeps its lookup tables in an instance's `__dict__`.
    """

    name: str
    kind: str = "number"
    fill: Finite | None = None
    """What stands for a missing value. With None that is an error, unless this is a category."""
    flag: bool = False
    """Whether a last input is 1 for a missing value."""
    levels: tuple[Label, ...] = ()
    periods: tuple[Annotated[float, Meta(gt=0, le=FLOAT32_MAX)], ...] = ()
    """The cycles of a date, in days."""
    missing: tuple[str, ...] = ()
    """More spellings of a missing value."""
    range: tuple[float, float] | None = None
    """Round numbers around the values of training. It changes no input."""
    rare: tuple[Label, ...] = ()
    """More categories, which have statistics but no input of their own."""
    statistics: tuple[tuple[Finite, ...], ...] = ()
    """Each has a number for every level, then for every rare one, and a last for all else."""
    hashed: bool = False
    """Whether `levels` and `rare` hold hashes, which recognise a value but do not give it away."""
    open: bool = False
    """Whether training often met categories that are not kept, so a new one is no surprise."""
    notation: Notation = UNSETTLED

    @property
    def was_empty(self) -> bool:
        """Whether training had only missing values here, or zeros, so that it has no effect."""
        return self.range == (0, 0) and self.fill == 0 and not self.flag

    @property
    def width(self) -> int:
        values = len(self.levels) if self.kind == "category" else 1
        return values + len(self.statistics) + 2 * len(self.periods) + int(self.flag)

    @property
    def input_names(self) -> list[str]:
        names = [f"{self.name}={level}" for level in self.levels]
        names += [self.name] * (self.kind != "category")
        names += [f"statistic {i} of {self.name}" for i in range(len(self.statistics))]
        for period in self.periods:
            names += [f"sin({self.name}/{period:g})", f"cos({self.name}/{period:g})"]
        if self.flag:
            names.append(f"{self.name} is missing")
        return names


class Target(msgspec.Struct, frozen=True, omit_defaults=True):
    """One column that a net predicts. A number is one output, and a label one for each class."""

    name: str
    classes: tuple[Label, ...] = ()
    missing: tuple[str, ...] = ()
    """More spellings of a missing value."""
    notation: Notation = UNSETTLED
    positive: Label | None = None
    """Of two classes, the one that thresholds and scores are about, if that is not the second."""

    @property
    def width(self) -> int:
        return len(self.classes) or 1


Origin = Literal["table", "keys", "frame"]
"""Where a net's names come from, which decides how rows are matched to them.

- table: every column must be there, and is read and encoded as it was in training.
- keys: those of brain.js's records, or the names given to `init`. In a dict an absent one is 0.
- frame: those of a frame of numbers. They only put later frames in order, and yield to any others.
"""
AnyColumn = TypeVar("AnyColumn", Column, Target)


@dataclass(frozen=True)
class Names(Generic[AnyColumn]):
    """The names on one side of a net: a `Column` for its inputs, or a `Target` for its outputs."""

    columns: tuple[AnyColumn, ...]
    origin: Origin = "table"
    encoding: str | None = None
    """The text encoding of the table's file, if it was neither Unicode nor Western."""

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @cached_property
    def place_of(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.names)}

    @cached_property
    def by_spelling(self) -> dict[str, list[str]]:
        """The names that have each `spelling_key`."""
        found: dict[str, list[str]] = {}
        for name in self.names:
            found.setdefault(spelling_key(name), []).append(name)
        return found

    @cached_property
    def width(self) -> int:
        """The number of inputs or outputs, of which one column may give several."""
        return sum(column.width for column in self.columns)

    @property
    def slices(self) -> list[slice]:
        """Where the inputs or outputs of each column stand among all."""
        ends = accumulate((column.width for column in self.columns), initial=0)
        return [slice(start, stop) for start, stop in pairwise(ends)]

    @cached_property
    def classes(self) -> Classes:
        """The labels of each target. Targets are all labels, or are all numbers and have none."""
        return tuple(one.classes for one in self.columns if isinstance(one, Target) and one.classes)

    @property
    def class_counts(self) -> tuple[int, ...]:
        return tuple(map(len, self.classes))

    @property
    def positives(self) -> tuple[int, ...]:
        """The place of each target's positive class. It matters only if there are two classes."""
        labelled = (one for one in self.columns if isinstance(one, Target) and one.classes)
        return tuple(1 if t.positive is None else t.classes.index(t.positive) for t in labelled)


Columns: TypeAlias = Names[Column]
Targets: TypeAlias = Names[Target]


def plain_inputs(names: Iterable[str], origin: Origin) -> Columns:
    """Inputs that are numbers, and are taken as they are."""
    return Names(tuple(map(Column, names)), origin)


def plain_outputs(names: Iterable[str], origin: Origin) -> Targets:
    return Names(tuple(map(Target, names)), origin)


def numbered_targets(class_counts: tuple[int, ...], positives: tuple[int, ...] = ()) -> Targets:
    """Labels whose names and classes are just 0, 1, 2 and so on."""
    return Names(
        tuple(
            Target(str(i), tuple(range(count)), positive=0 if place == 0 else None)
            for i, (count, place) in enumerate(zip_longest(class_counts, positives))
        )
    )


def firm(names: Names[AnyColumn] | None) -> Names[AnyColumn] | None:
    """The names if they are firm: a table's or keys. Those of a frame give None."""
    return None if names is None or names.origin == "frame" else names


def of_table(names: Names[AnyColumn] | None) -> Names[AnyColumn] | None:
    """The names, if they are a table's."""
    return names if names is not None and names.origin == "table" else None


@dataclass(frozen=True)
class Encoding:
    """All that a net knows of its data, beside its layers and weights."""

    inputs: Columns | None = None
    outputs: Targets | None = None
    scaling: Scaling | None = None
    units: Units = NO_UNITS
    onnx: OnnxInterface | None = None
    """That of the ONNX file that the net came from, unless it is the usual one."""

    @property
    def classes(self) -> Classes:
        return self.outputs.classes if self.outputs else ()

    @property
    def class_counts(self) -> tuple[int, ...]:
        return tuple(map(len, self.classes))

    @property
    def positives(self) -> tuple[int, ...]:
        return self.outputs.positives if self.outputs else ()

    @property
    def clips(self) -> bool:
        return self.scaling is not None and self.scaling.clip is not None

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        """A name for each input, of which a column may give several. Unnamed inputs have none."""
        columns = self.inputs.columns if self.inputs else ()
        return tuple(name for column in columns for name in column.input_names)

    @property
    def output_names(self) -> tuple[str, ...]:
        """A name for each output, or each class of a classifier. Unnamed outputs have none."""
        names = self.outputs.names if self.outputs else ()
        if not self.classes:
            return names
        if len(names) == 1:
            return tuple(map(str, self.classes[0]))
        targets = zip(names, self.classes, strict=True)
        return tuple(f"{name}={label}" for name, labels in targets for label in labels)

    @property
    def has_unnamed_target(self) -> bool:
        """Whether any column may be the target. A net from a table knows which one is."""
        is_unnamed = self.outputs is not None and self.outputs.names == (UNNAMED_TARGET,)
        return is_unnamed and bool(self.classes) and not firm(self.inputs)

    def with_target_named(self, name: str) -> "Encoding":
        """For a net that `has_unnamed_target`."""
        assert self.outputs is not None
        return replace(self, outputs=Names((structs.replace(self.outputs.columns[0], name=name),)))

    def input_name(self, index: int) -> str:
        """How a message names one input."""
        if not firm(self.inputs):
            return f"input {index}"
        return f"the input {quote(self.input_names[index])}"

    def first_scaled_input(self) -> str:
        """How a message names an input that stands for the whole scaling."""
        return self.input_name(int(self.scaling.are_changed.argmax()) if self.scaling else 0)

    def with_numbers_of(self, other: "Encoding") -> "Encoding":
        """These names, for weights that go with the scaling and the units of `other`."""
        return replace(self, scaling=other.scaling, units=other.units)

    def with_frame_of(self, other: "Encoding") -> "Encoding":
        """These names, and on a side that has none, those of the frame that `other` was fitted to.

        Weights that come from there expect that frame's columns.
        """
        inputs = self.inputs or (None if firm(other.inputs) else other.inputs)
        outputs = self.outputs or (None if firm(other.outputs) else other.outputs)
        if inputs is self.inputs and outputs is self.outputs:
            return self
        return replace(self, inputs=inputs, outputs=outputs)

    def for_weights_of(self, other: "Encoding") -> "Encoding":
        """These names, for weights whose inputs `other` has in the same order.

        They were trained on its frame, or on the fills and statistics of its table's columns.
        """
        ours = self.with_frame_of(other)
        if of_table(self.inputs) and of_table(other.inputs) and other.inputs != self.inputs:
            return replace(ours, inputs=other.inputs)
        return ours

    def check_sizes(self, inputs: int, outputs: int) -> None:
        """Refuse an encoding that does not fit a net with so many inputs and outputs."""
        _check_names(self.inputs, "inputs", inputs)
        one_output_for_two_classes = outputs == 1 and self.class_counts == (2,)
        if not one_output_for_two_classes:
            _check_names(self.outputs, "outputs", outputs)
        if self.scaling:
            if not self.scaling.offset.shape == self.scaling.scale.shape == (inputs,):
                raise InputError(
                    f"The scaling must have an offset and a scale for {inputs} inputs."
                )
            optional(positive)(self.scaling.clip, "The scaling's clip")
        _check_units(self.units.inputs, "inputs", inputs)
        _check_units(self.units.outputs, "outputs", outputs)


NO_ENCODING = Encoding()


def _check_names(side: Names[AnyColumn] | None, what: str, size: int) -> None:
    if side is None:
        return
    if side.width != size:
        raise InputError(
            f"The net has {size} {what}, but {quote(list(side.names))} call for {side.width}."
        )
    if len(side.place_of) < len(side.names):
        twice = next(name for i, name in enumerate(side.names) if side.place_of[name] != i)
        raise InputError(f"Two of the {what} are called {quote(twice)}.")


def _check_units(units: Scaling | None, what: str, size: int) -> None:
    if units is None:
        return
    scales = np.abs(units.scale)
    if not (
        units.clip is None
        and units.offset.shape == scales.shape == (size,)
        and (np.abs(units.offset) <= FLOAT32_MAX).all()
        and ((scales >= 1 / FLOAT32_MAX) & (scales <= FLOAT32_MAX)).all()
    ):
        raise InputError(
            f"The units must have a float32 offset, and a scale other than 0, for {size} {what}."
        )


@lru_cache(maxsize=2**14)
def spelling_key(name: str) -> str:
    """What names share that differ only in letter case, spaces and separators."""
    folded = _SEPARATORS.sub("", unicodedata.normalize("NFKC", name).lower())
    return re.sub(r"[\s-]", "_", folded) if folded else name


def label_key(label: object) -> str:
    """What two labels share if they are the same. `cells.js` has the same rule.

    Letter case is ignored in words (paris, Paris and PARIS), but not in codes (Aa, AA and hId).
    """
    text = unicodedata.normalize("NFC", str(as_int_if_whole(label)))
    text = " ".join(text.split())
    is_words = len(text) >= _SHORTEST_WORD and all(
        word.isupper() or word[1:] == word[1:].lower() for word in _LETTERS.findall(text)
    )
    return text.lower() if is_words or text.lower() in TRUTH_WORDS else text


def are_distinct(labels: Sequence[Label]) -> bool:
    return len(set(map(label_key, labels))) == len(labels)


def storable_labels(labels: Sequence[object]) -> tuple[Label, ...] | None:
    """The labels as a file holds them, or None if it could not tell them apart or hold them."""
    try:
        stored = msgspec.convert(json_value(labels, "labels"), tuple[Label, ...])
    except (InputError, msgspec.ValidationError):
        return None
    return stored if are_distinct(stored) else None


@lru_cache(maxsize=16)
def places_by_number(classes: Sequence[Label]) -> Mapping[float, int]:
    """The place of each class that is a number, or text that spells one."""
    places: dict[float, int] = {}
    for place, label in enumerate(classes):
        if not isinstance(label, str):
            places[label] = place
        elif _PLAIN_NUMBER.fullmatch(text := label.strip()):
            places.setdefault(int(text) if text.isdecimal() else float(text), place)
    return places
