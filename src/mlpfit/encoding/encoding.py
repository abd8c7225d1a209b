"""What a net's inputs and outputs stand for: names, a table's columns, classes and scaling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from mlpfit.base.arrays import is_shards
from mlpfit.base.checks import FLOAT32_MAX, optional, positive
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import DataLike
from mlpfit.encoding import frames
from mlpfit.encoding.columns import Classes, Column, Columns, Targets
from mlpfit.encoding.frames import NO_FRAME_NAMES, FrameNames
from mlpfit.encoding.records import Keys
from mlpfit.encoding.scaling import NO_UNITS, Scaling, Units
from mlpfit.tabular.reading.sources import is_dict_rows, is_table

Side = Keys | Columns | Targets
"""The names of a net's inputs, or of its outputs. Each can `encode` a table as those numbers."""
UNNAMED_TARGET = "target"
"""What the target of an imported classifier is called, as its tool kept no name."""


@dataclass(frozen=True)
class Encoding:
    """All that a net knows of its data, beside its layers and weights."""

    inputs: Keys | Columns | None = None
    outputs: Keys | Targets | None = None
    scaling: Scaling | None = None
    units: Units = NO_UNITS
    frame: FrameNames = NO_FRAME_NAMES
    """They serve only on a side that has no other names."""

    @property
    def classes(self) -> Classes:
        """The classes of a table's labels. No other outputs have any."""
        return self.outputs.classes if isinstance(self.outputs, Targets) else ()

    @property
    def class_counts(self) -> tuple[int, ...]:
        return tuple(map(len, self.classes))

    @property
    def positives(self) -> tuple[int, ...]:
        return self.outputs.positives if isinstance(self.outputs, Targets) else ()

    @property
    def has_unnamed_target(self) -> bool:
        """Whether any column may be the target. A net from a table knows which one is."""
        return bool(self.classes) and self.inputs is None and self.names[1] == (UNNAMED_TARGET,)

    def with_target_named(self, name: str) -> "Encoding":
        """For a net that `has_unnamed_target`."""
        assert isinstance(self.outputs, Targets)
        return replace(
            self, outputs=Targets((structs.replace(self.outputs.targets[0], name=name),))
        )

    @property
    def clips(self) -> bool:
        return self.scaling is not None and self.scaling.clip is not None

    @property
    def names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Those of the inputs and those of the outputs, from a frame if there are no others."""
        return (
            self.inputs.names if self.inputs else self.frame.inputs,
            self.outputs.names if self.outputs else self.frame.outputs,
        )

    @property
    def input_names(self) -> tuple[str, ...]:
        """One for each input, of which a column may give several. Unnamed inputs have none."""
        return self.inputs.input_names if self.inputs else self.frame.inputs

    @property
    def output_names(self) -> tuple[str, ...]:
        """One for each output, or for each class of a classifier. Unnamed outputs have none."""
        _, names = self.names
        if not self.classes:
            return names
        if len(names) == 1:
            return tuple(map(str, self.classes[0]))
        targets = zip(names, self.classes, strict=True)
        return tuple(f"{name}={label}" for name, labels in targets for label in labels)

    def input_name(self, index: int) -> str:
        """How a message names one input."""
        if self.inputs is None:
            return f"input {index}"
        return f"the input {quote(self.inputs.input_names[index])}"

    def first_scaled_input(self) -> str:
        """How a message names an input that stands for the whole scaling."""
        changed = self.scaling.changed_inputs() if self.scaling else []
        return self.input_name(min(changed, default=0))

    def check_sizes(self, sizes: list[int]) -> None:
        """Refuse an encoding that does not fit a net of these sizes."""
        inputs, *_, outputs = sizes
        _check_side(self.inputs, "inputs", inputs)
        one_output_for_two_classes = outputs == 1 and self.class_counts == (2,)
        if not one_output_for_two_classes:
            _check_side(self.outputs, "outputs", outputs)
        if self.scaling and not len(self.scaling.offset) == len(self.scaling.scale) == inputs:
            raise InputError(f"The scaling must have an offset and a scale for {inputs} inputs.")
        if self.scaling:
            optional(positive)(self.scaling.clip, "The scaling's clip")
        _check_units(self.units.inputs, "inputs", inputs)
        _check_units(self.units.outputs, "outputs", outputs)
        _check_side(Keys(self.frame.inputs) if self.frame.inputs else None, "inputs", inputs)
        _check_side(Keys(self.frame.outputs) if self.frame.outputs else None, "outputs", outputs)

    def with_numbers_of(self, other: "Encoding") -> "Encoding":
        """These names, for weights that go with the scaling and the units of `other`."""
        return replace(self, scaling=other.scaling, units=other.units)

    def with_frame_of(self, other: "Encoding") -> "Encoding":
        """These names, and on a side that has none, those of the frame that `other` was fitted to.

        Weights that come from there expect that frame's columns.
        """
        inputs, outputs = self.names
        frame = FrameNames(
            self.frame.inputs if inputs else other.frame.inputs,
            self.frame.outputs if outputs else other.frame.outputs,
        )
        return self if frame == self.frame else replace(self, frame=frame)

    def for_weights_of(self, other: "Encoding") -> "Encoding":
        """These names, for weights whose inputs `other` has in the same order.

        They were trained on its frame, or on the fills and statistics of its table's columns.
        """
        ours, columns = self.with_frame_of(other), other.inputs
        are_tables = isinstance(self.inputs, Columns) and isinstance(columns, Columns)
        return replace(ours, inputs=columns) if are_tables and columns != self.inputs else ours

    def with_keys_of(self, x: DataLike, y: DataLike) -> "Encoding":
        """With names learnt from dict rows, on each side that has none yet."""
        inputs, outputs = self.inputs, self.outputs
        if inputs is None and is_dict_rows(x):
            inputs = _keys_of(x, self.frame.inputs, "input")
        if outputs is None and is_dict_rows(y):
            outputs = _keys_of(y, self.frame.outputs, "output")
        return replace(self, inputs=inputs, outputs=outputs)

    def with_frame_names_of(self, x: DataLike, y: DataLike, sizes: list[int]) -> "Encoding":
        """With names learnt from frames, on each side that has none yet."""
        inputs, outputs = self.frame.inputs, self.frame.outputs
        if self.inputs is None and not inputs:
            inputs = frames.learn(x, sizes[0])
        if self.outputs is None and not outputs and sizes[-1] > 1:  # One has no order to keep.
            outputs = frames.learn(y, sizes[-1])
        frame = FrameNames(inputs, outputs)
        return self if frame == self.frame else replace(self, frame=frame)

    def read_inputs(self, given: DataLike, name: str) -> DataLike:
        """Anything with names as numbers in the net's order. Arrays are passed on as they are."""
        return _read(self.inputs, self.frame.inputs, given, name)

    def read_outputs(self, given: DataLike, name: str) -> DataLike:
        if frames.is_row(given):  # Here it is a column, whose index names the rows.
            return given
        return _read(self.outputs, self.frame.outputs, given, name)


NO_ENCODING = Encoding()


def by_names(side: Side | None, given: DataLike, name: str) -> DataLike:
    """A table or dict rows as numbers. Anything else is passed on as it is."""
    if side is not None and is_table(given):
        return side.encode(given, name)
    if is_dict_rows(given):
        raise InputError(
            f"{name} is dict rows, but the net has no names for them. Give inputs= and outputs= "
            "to init, or fit it to records first."
        )
    return given


def _keys_of(rows: Sequence[object], frame_names: tuple[str, ...], name: str) -> Keys:
    """Those of the rows, or if the net was fitted to a frame, its names in its order."""
    keys = Keys.learn(rows)
    if not set(keys.names) <= set(frame_names):
        frames.require(keys.names, frame_names, f"The records' {name}")
    return Keys(frame_names) if frame_names else keys


def _read(side: Side | None, frame_names: tuple[str, ...], given: DataLike, name: str) -> DataLike:
    if type(given) is np.ndarray:
        return given
    if side is None and not frame_names:
        return by_names(None, given, name)
    if is_shards(given) or (isinstance(given, list) and given and hasattr(given[0], "columns")):
        return [_read(side, frame_names, part, f"{name}[{i}]") for i, part in enumerate(given)]
    if isinstance(side, Columns | Targets):
        return by_names(side, frames.rows_as_dicts(given, side.names), name)
    if side is not None and is_table(given):
        return side.encode(given, name)
    if is_table(given) and not hasattr(given, "shape"):  # Dict rows, a dict or a file.
        return Columns(tuple(map(Column, frame_names))).encode(given, name)
    return frames.in_order(given, side.names if side else frame_names, name)


def _check_units(units: Scaling | None, what: str, size: int) -> None:
    if units is None:
        return
    is_usable = all(abs(offset) <= FLOAT32_MAX for offset in units.offset) and all(
        1 / FLOAT32_MAX <= abs(scale) <= FLOAT32_MAX for scale in units.scale
    )
    if not (is_usable and units.clip is None and len(units.offset) == len(units.scale) == size):
        raise InputError(
            f"The units must have a float32 offset, and a scale other than 0, for {size} {what}."
        )


def _check_side(side: Side | None, what: str, size: int) -> None:
    if side is None:
        return
    if side.width != size:
        raise InputError(
            f"The net has {size} {what}, but {quote(list(side.names))} call for {side.width}."
        )
    seen = set()
    for name in side.names:
        if name in seen:
            raise InputError(f"Two of the {what} are called {quote(name)}.")
        seen.add(name)
