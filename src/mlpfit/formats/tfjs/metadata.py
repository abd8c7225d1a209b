"""What ml5.js and Teachable Machine keep in a file beside a model: scaling, names and labels."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mlpfit.base.checks import choice, finite, flag
from mlpfit.base.errors import InputError, printable, quote, warn
from mlpfit.base.files import read_json
from mlpfit.base.types import Doubles, Label
from mlpfit.formats.builder import Builder, from_range
from mlpfit.formats.cursor import Cursor
from mlpfit.net.affine import Scaling
from mlpfit.net.names import Column, Columns, Names, Target, Targets, storable_labels
from mlpfit.net.net import Net

_OF_TEACHABLE_MACHINE = "metadata.json"


@dataclass(frozen=True)
class _Variable:
    """One of a model's inputs or outputs, as its user knows it."""

    name: str
    labels: tuple[Label, ...] = ()
    """If it is a category, its labels. The model has a value for each."""
    range: tuple[float, float] = (0, 1)
    """What the model sees as 0 and as 1."""
    is_array: bool = False
    """Whether it stands for all the model's inputs or outputs, as an image does."""


@dataclass(frozen=True)
class ModelMetadata:
    """What a file beside a model says of it."""

    file: str = ""
    inputs: tuple[_Variable, ...] = ()
    outputs: tuple[_Variable, ...] = ()

    @property
    def scales(self) -> bool:
        return any(field.range != (0, 1) for field in (*self.inputs, *self.outputs))

    def scale_inputs(self, builder: Builder) -> None:
        if self.inputs:
            low, high = self._ranges(self.inputs, builder.width, "inputs")
            builder.scale(from_range(low, high), self.file)

    def finish(self, builder: Builder) -> Net:
        """The net, with the outputs in their own units, and with names."""
        if self.outputs:
            low, high = self._ranges(self.outputs, builder.width, "outputs")
            builder.scale(Scaling(scale=high - low, shift=low), self.file)
        net = builder.net()
        named = replace(net._encoding, inputs=self._columns(), outputs=self._targets())
        return net._replace(encoding=named)

    def _ranges(
        self, fields: tuple[_Variable, ...], width: int, side: str
    ) -> tuple[Doubles, Doubles]:
        counts = [width if field.is_array else len(field.labels) or 1 for field in fields]
        if sum(counts) != width:
            with _blaming(self.file):
                raise InputError(f"It describes {sum(counts)} {side}, but the model has {width}.")
        low, high = np.repeat(np.array([field.range for field in fields], float), counts, 0).T
        return low, high

    def _columns(self) -> Columns | None:
        if not self._are_named(self.inputs):
            return None
        return Names(
            tuple(
                Column(field.name, "category" if field.labels else "number", levels=field.labels)
                for field in self.inputs
            )
        )

    def _targets(self) -> Targets | None:
        if not self._are_named(self.outputs):
            return None
        if len({bool(field.labels) for field in self.outputs}) > 1:
            warn(f"{self.file} has both numbers and labels as outputs, so the net names neither.")
            return None
        return Names(tuple(Target(field.name, field.labels) for field in self.outputs))

    def _are_named(self, fields: tuple[_Variable, ...]) -> bool:
        for field in fields:
            if storable_labels(field.labels) is None:
                warn(f"{self.file} has labels that are alike, so the net goes without them.")
                return False
        is_bare = (f.is_array or (f.name == str(i) and not f.labels) for i, f in enumerate(fields))
        return not all(is_bare)


def files_beside(model: Path) -> tuple[Path, Path]:
    """The file of ml5.js, and the file of Teachable Machine."""
    return model.with_name(f"{model.stem}_meta.json"), model.with_name(_OF_TEACHABLE_MACHINE)


def beside(model: Path) -> ModelMetadata:
    """What those files say. Other programs use the same names, and their files are ignored."""
    of_ml5, of_teachable_machine = files_beside(model)
    if of_ml5.is_file():
        with _blaming(of_ml5.name):
            content = read_json(of_ml5)
            if is_of_ml5(content):
                return _of_ml5(Cursor(content), printable(of_ml5.name))
    content = None
    if of_teachable_machine.is_file():
        try:
            content = read_json(of_teachable_machine)
        except InputError as error:  # Without its labels, the net still computes the same.
            warn(f"Any labels in {_OF_TEACHABLE_MACHINE} are left out. {error}")
    if not is_of_teachable_machine(content):
        return ModelMetadata()
    with _blaming(_OF_TEACHABLE_MACHINE):
        labels = tuple(label.text() for label in Cursor(content)["labels"].items())
    return ModelMetadata(
        _OF_TEACHABLE_MACHINE, outputs=(_Variable("label", labels),) if labels else ()
    )


def is_of_ml5(content: object) -> bool:
    return isinstance(content, dict) and {"inputs", "outputs", "isNormalized"} <= content.keys()


def is_of_teachable_machine(content: object) -> bool:
    marks = "tmVersion", "packageName", "tfjsVersion"
    return isinstance(content, dict) and "labels" in content and any(map(content.get, marks))


def _of_ml5(meta: Cursor, file: str) -> ModelMetadata:
    is_scaled = meta["isNormalized"].read(flag)
    inputs, outputs = (
        tuple(_field(name, meta[side][name], is_scaled) for name in _in_order(meta[side]))
        for side in ("inputs", "outputs")
    )
    return ModelMetadata(file, inputs, outputs)


def _in_order(fields: Cursor) -> list[str]:
    """The keys in JavaScript's order: whole numbers first and rising, whatever the file has."""
    names = list(fields.entries())
    numbers = [name for name in names if re.fullmatch(r"0|[1-9][0-9]{0,8}", name)]
    return list(dict.fromkeys([*sorted(numbers, key=int), *names]))


def _field(name: str, entry: Cursor, is_scaled: bool) -> _Variable:
    kind = choice(entry["dtype"].value, entry["dtype"].place, ("number", "string", "array"))
    if kind == "string":
        # Not `legend`, in which JavaScript has moved labels such as "2" to the front.
        labels = tuple(each.value for each in entry["uniqueValues"].items())
        if not labels or not all(isinstance(label, str | int | float) for label in labels):
            raise InputError(f"{entry.place}.uniqueValues is {quote(labels)}, but must be labels.")
        return _Variable(name, labels)
    ends = (entry["min"].read(finite), entry["max"].read(finite)) if is_scaled else (0, 1)
    return _Variable(name, range=ends, is_array=kind == "array")


@contextmanager
def _blaming(file: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(
            f"{printable(file)} lies beside the model, but cannot be used. {error} Mend it, or "
            "move it away to load the layers alone."
        ) from None
