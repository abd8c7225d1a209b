"""From a caller's data to checked fields, and to the rows that are trained and validated on.

A `Schema` says what a trainer's data must look like. A `DataSource` is one data set of one call.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import length_hint
from typing import Self

import jax
import numpy as np

from mlpfit.base.arrays import (
    FINITE,
    FINITE_OR_MASK,
    PROBABILITY,
    WEIGHT,
    as_array,
    checked,
    index_below,
    is_shards,
    within,
)
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray, ArrayLike, DataLike, DType, Indices, PyTree, Shape
from mlpfit.core.functions import blaming
from mlpfit.core.losses import BINARY, CATEGORICAL, SPARSE, link_of, loss_name, outputs_a_target
from mlpfit.core.model import with_nets_as_models
from mlpfit.core.nesting import flatten_fields
from mlpfit.core.objectives import Objective, Supervised, batch_length
from mlpfit.core.packing import is_key
from mlpfit.net import rows
from mlpfit.net.affine import Scaling
from mlpfit.net.head import Head
from mlpfit.net.names import Encoding, firm
from mlpfit.training.devices import Placement
from mlpfit.training.feed import labels, splits
from mlpfit.training.feed.fields import (
    Arrays,
    Dataset,
    Field,
    Fields,
    Intake,
    Shard,
    as_data,
    can_stay,
    take_in_on_device,
)
from mlpfit.training.feed.schedule import bucket
from mlpfit.training.options import FitOptions

Given = dict[str, DataLike]
"""The data of a call, by the name of each field."""
_RowShapes = tuple[tuple[str, Shape], ...]
_MOST_ODD_SIZES = 8
_MOST_COPIED_BYTES = 2**25
_ADVICE_ON_TAIL = "validation_split takes the last rows, so shuffle the data first."
_ADVICE_ON_FOLDS = "Give folds as (train, validation) rows, with every class among the former."


@dataclass(frozen=True, eq=False)
class Schema:
    """The reader of the data for a caller's own objective, which takes any fields."""

    objective: Objective
    models: PyTree
    """Only their shapes are read."""
    placement: Placement
    encoding: Encoding
    _odd_sizes: set[Shape] = field(default_factory=set)
    # An RL loop asks the same at every step, so the answers are kept.
    _shapes: dict[_RowShapes, dict[str, Shape]] = field(default_factory=dict, init=False)
    _intakes: dict[tuple[str, DType], Intake] = field(default_factory=dict, init=False)

    @staticmethod
    def of(objective: Objective, models: PyTree, place: Placement, encoding: Encoding) -> "Schema":
        if isinstance(objective, Supervised):
            return LossSchema(objective, models, place, encoding)
        return Schema(objective, models, place, encoding)

    def with_encoding(self, encoding: Encoding) -> Self:
        return self if encoding is self.encoding else replace(self, encoding=encoding)

    def with_names_of(self, x: DataLike, y: DataLike, *, of_records: bool = False) -> "Schema":
        """With the names that a net learns from frames, and perhaps from records with dicts."""
        return self

    def name_fields(self, x: DataLike, y: DataLike, **others: ArrayLike) -> Given:
        """The data of a call, given as `x` and `y`, as records or as one dict, by name."""
        if y is None and rows.is_records(x):
            x, y = rows.side_of(x, "input"), rows.side_of(x, "output")
        beside_x = {name: value for name, value in {"y": y, **others}.items() if value is not None}
        if not isinstance(x, Mapping):
            return self._encoded({"x": x, **beside_x}, is_dict=False)
        if beside_x:
            first = next(iter(beside_x))
            raise InputError(f"The data is a dict of fields, so {first} belongs in it.")
        if not all(isinstance(name, str) for name in x):
            raise InputError(f"Fields are named by text, but found {quote(list(x))}.")
        return self._encoded(dict(x), is_dict=True)

    def dataset(self, given: Given, prefix: str = "", *, may_copy: bool = True) -> Dataset:
        """A data set of any size. Messages put `prefix` before the name of a field."""
        sharded = self._sharded(given)
        found = {
            name: Field.of(value, prefix + name, self.placement, sharded=name in sharded)
            for name, value in given.items()
        }
        length, shapes = batch_length(found, prefix), self._row_shapes(found, prefix)
        fields = {
            name: own.taken_in(self.intake(name, own.dtype), shapes[name], may_copy=may_copy)
            for name, own in found.items()
        }
        return Dataset(fields, range(length))

    def batch(self, given: Given, *, stacked: bool) -> tuple[Arrays, Callable[[], None]]:
        """One batch `(rows, ...)`, or if `stacked` several `(steps, rows, ...)`.

        Its values are checked by the second result, which can be called while the device works.
        """
        on_device = {
            name: value
            for name, value in given.items()
            if type(value) is not np.ndarray and self._stays(name, value, stacked)
        }
        found = {
            name: value if name in on_device else as_data(value, name, self.placement)
            for name, value in given.items()
        }
        one_batch = found
        if stacked:
            batch_length(found)
            one_batch = {n: jax.ShapeDtypeStruct(v.shape[1:], v.dtype) for n, v in found.items()}
        batch_length(one_batch)
        self._row_shapes(one_batch)
        intakes = {name: self.intake(name, values.dtype) for name, values in found.items()}
        on_host = {name: values for name, values in found.items() if name not in on_device}
        arrays = {name: intakes[name].convert(values) for name, values in on_host.items()}
        if on_device:
            on_device, check_on_device = take_in_on_device(on_device, intakes, self.placement)

        def check_values() -> None:
            with self.placement.together():
                for name, values in on_host.items():
                    intakes[name].prepare(values, name)
            if on_device:
                check_on_device()

        return arrays | on_device, check_values

    def context(self, context: PyTree) -> PyTree:
        """The `context` that an objective is given, checked. Arrays on the host are copied."""
        if context is None:
            return None
        with blaming("Reading context as a pytree"):
            paths, structure = jax.tree.flatten_with_path(with_nets_as_models(context))
        leaves = [(f"context{jax.tree_util.keystr(path)}", leaf) for path, leaf in paths]
        on_device = {name: leaf for name, leaf in leaves if can_stay(leaf, self.placement)}
        if len(dict(leaves)) < len(leaves):  # Keys that print alike would be taken for one.
            on_device = {}
        if on_device:
            intakes = {name: self.intake(name, leaf.dtype) for name, leaf in on_device.items()}
            on_device, check_values = take_in_on_device(on_device, intakes, self.placement)
            check_values()

        def take(name: str, leaf: ArrayLike) -> AnyArray:
            if name in on_device:
                return on_device[name]
            if isinstance(leaf, jax.Array) and is_key(leaf):
                return self.placement.put(leaf)
            array = as_array(leaf, name)
            return np.array(self.intake(name, array.dtype).prepare(array, name))

        return jax.tree.unflatten(structure, [take(name, leaf) for name, leaf in leaves])

    def classes_to_weigh(self, fields: Fields) -> Indices:
        """The class of each row, for the option `class_weight`."""
        raise InputError("class_weight cannot go with an objective. Weigh the rows.")

    def check_held_out(self, training: Dataset, validation: Dataset, advice: str | None) -> None:
        """Refuse rows that cannot validate. There is `advice` if they were split off the rest."""

    def intake(self, name: str, dtype: DType) -> Intake:
        """The intake of a field whose values are given in this dtype."""
        if (name, dtype) not in self._intakes:
            self._intakes[name, dtype] = self._new_intake(name, dtype)
        return self._intakes[name, dtype]

    def _new_intake(self, name: str, dtype: DType) -> Intake:
        if dtype.kind in "biu":
            return Intake(within(jax.dtypes.canonicalize_dtype(dtype)))
        return Intake(FINITE_OR_MASK)

    def _encoded(self, given: Given, *, is_dict: bool) -> Given:
        if not is_dict and "y" not in given:
            raise InputError(f"An objective takes a dict of fields, but found {quote(given['x'])}.")
        return flatten_fields(given) if is_dict else given

    def _row_shapes(self, found: Arrays, prefix: str = "") -> dict[str, Shape]:
        """The shape that a row of each field is used in, once the given ones are found to fit."""
        given = tuple((name, values.shape[1:]) for name, values in found.items())
        if given not in self._shapes:
            self._shapes[given] = self.objective.row_shapes(self.models, dict(given), prefix)
        return self._shapes[given]

    def _sharded(self, given: Given) -> set[str]:
        """The fields that list shards, where a row may be of any shape.

        Arrays of unequal lengths can only be shards. Matrices and files are too, as under a loss,
        unless the lengths of the other fields show them to be rows.
        """
        lists = {name: value for name, value in given.items() if _lists_arrays(value)}
        uneven = [arrays for arrays in lists.values() if len(set(map(len, arrays))) > 1]
        likely = uneven or [a for a in lists.values() if a[0].ndim > 1 or _are_files(a)]
        if not likely:
            return set()
        length = sum(map(len, likely[0]))
        sharded = {name for name, arrays in lists.items() if sum(map(len, arrays)) == length}
        lengths = {name: length_hint(value) for name, value in given.items()}
        if not uneven and len(set(lengths.values())) == 1 and len(sharded) < len(given):
            return set()
        fit = all(lengths[name] == length for name in given.keys() - sharded)
        return sharded if fit else set(lists)  # If they do not fit, the error counts their rows.

    def _stays(self, name: str, value: DataLike, stacked: bool) -> bool:
        """Whether a field of a batch is taken in on the device, where each size is compiled.

        The host pads a batch of any size at once, so it takes those of a size that keeps changing.
        """
        if not can_stay(value, self.placement) or self.intake(name, value.dtype).needs_doubles:
            return False
        size = value.shape[: 1 + stacked]
        if all(length == bucket(length) for length in size):  # It needs no padding.
            return True
        if len(self._odd_sizes) < _MOST_ODD_SIZES:
            self._odd_sizes.add(size)
        return size in self._odd_sizes


@dataclass(frozen=True, eq=False)
class LossSchema(Schema):
    """The reader for a loss: `x` and `y` are one net's, so its names and its scaling apply."""

    objective: Supervised

    def with_names_of(self, x: DataLike, y: DataLike, *, of_records: bool = False) -> Schema:
        if type(x) is np.ndarray and type(y) is np.ndarray:
            return self
        encoding, sizes = self.encoding, self.models.sizes
        if of_records and rows.is_records(x):
            sides = rows.side_of(x, "input"), rows.side_of(x, "output")
            encoding = rows.with_keys_of(encoding, *sides)
            encoding.check_sizes(sizes[0], sizes[-1])
        if isinstance(x, Mapping):
            x, y = x.get("x"), x.get("y")
        return self.with_encoding(rows.with_frame_names_of(encoding, x, y, sizes))

    def context(self, context: PyTree) -> PyTree:
        if context is not None:
            raise InputError("context is for an objective, but this trainer has a loss.")

    def classes_to_weigh(self, fields: Fields) -> Indices:
        if len(self.objective.class_counts) > 1:
            raise InputError("class_weight cannot go with several targets. Weigh the rows.")
        if "action" in fields:
            raise InputError("class_weight cannot go with action. Weigh the rows.")
        return labels.class_of_each_row(fields["y"].blocks(), max(2, self.models.sizes[-1]))

    def check_held_out(self, training: Dataset, validation: Dataset, advice: str | None) -> None:
        if not validation.counting().any():
            raise InputError("No row is left to validate on, as all have a weight of 0.")
        if advice and "action" not in training.fields:
            loss = self.objective.loss
            labels.check_held_out(
                training,
                validation,
                Head.of(self.models.layers, self.encoding.outputs),
                advice,
                is_crossentropy=bool(link_of(loss)),
                is_hinge=str(loss_name(loss)).endswith("hinge"),
            )

    def _new_intake(self, name: str, dtype: DType) -> Intake:
        loss = self.objective.loss
        if name == "sample_weight":
            return Intake(WEIGHT)
        if name == "action" or (name == "y" and loss == SPARSE):
            return Intake(index_below(self.models.layers[-1].units // outputs_a_target(loss)))
        if name == "y":
            return Intake(PROBABILITY if loss in (BINARY, CATEGORICAL) else FINITE)
        return Intake(FINITE, self.encoding.scaling if name == "x" else None)

    def _sharded(self, given: Given) -> set[str]:
        return {name for name in given if _lists_shards(given[name], given.get("x"))}

    def _encoded(self, given: Given, *, is_dict: bool) -> Given:
        """With numbers in place of tables and labels."""
        are_arrays = type(given.get("x")) is np.ndarray and type(given.get("y")) is np.ndarray
        if not are_arrays and "x" in given:
            given["x"] = rows.read(self.encoding.inputs, given["x"], "x")
        names = self.encoding.outputs
        if "y" not in given or (are_arrays and not (names and firm(names))):
            return given
        x, y = given.get("x"), given["y"]
        read = partial(rows.read_outputs, self.encoding) if "action" in given else self._labels
        if not _lists_shards(y, x):
            return given | {"y": read(y, "y")}
        parts = [read(part, f"y[{i}]") for i, part in enumerate(y)]
        # Only files count as shards beside an `x` in one piece, and these are no longer files.
        return given | {"y": parts if _lists_shards(parts, x) else np.concatenate(parts)}

    def _labels(self, y: DataLike, name: str) -> DataLike:
        encoding, loss = self.encoding, self.objective.loss
        takes_indices, outputs = loss == SPARSE, self.models.layers[-1].units
        if not (encoding.classes or labels.classes_of(encoding, takes_indices=takes_indices)):
            return rows.read_outputs(encoding, y, name)
        y = labels.read(encoding, y, name, outputs=outputs, takes_indices=takes_indices)
        if not callable(loss) and not link_of(loss):  # A cross-entropy's intake checks its own.
            labels.check_probabilities(y, name)
        return y


@dataclass(eq=False)
class DataSource:
    """One data set of a call. It is read, weighted and divided once for all who train on it."""

    schema: Schema
    given: Given
    options: FitOptions
    prefix: str = ""
    """What messages put before the names of its fields."""
    validation_data: dict[Scaling | None, Dataset] = field(default_factory=dict)
    """The option `validation_data`, read under each scaling. The sources of a call share this."""

    def __post_init__(self) -> None:
        options, data = self.options, self.schema.dataset(self.given, self.prefix)
        self.length = len(data.rows)
        self.splits = [splits.none(self.length)]
        """One for each fold, or else just one."""
        if options.folds is not None:
            self.splits = splits.in_folds(self.length, options.folds)
        elif options.validation_split:
            self.splits = [splits.at_tail(self.length, options.validation_split)]
        self._fields = {self.schema.encoding.scaling: data.fields}
        self._copied_bytes = 0
        self._weights: dict[int | None, Field] = {}
        self._divided: dict[tuple[int, Scaling | None], tuple[Dataset, Dataset | None]] = {}

    def divide(self, fold: int, scaling: Scaling | None) -> tuple[Dataset, Dataset | None]:
        """The rows of a fold to train on and to validate on, for a net with this scaling."""
        if (fold, scaling) not in self._divided:
            schema, split = self._schema_with(scaling), self.splits[fold]
            fields = self._fields_with(scaling)
            held_out, advice = None, None
            if len(split.validation):
                held_out = Dataset(fields, split.validation)
                advice = _ADVICE_ON_TAIL if self.options.folds is None else _ADVICE_ON_FOLDS
            elif self.options.validation_data is not None:
                held_out = self._read_validation_data(schema)
            training = self.training(fold, scaling)
            if held_out:
                schema.check_held_out(Dataset(fields, split.training), held_out, advice)
            self._divided[fold, scaling] = training, held_out
        return self._divided[fold, scaling]

    def training(self, fold: int, scaling: Scaling | None) -> Dataset:
        """The training rows of a fold, in which alone `class_weight` counts."""
        fields, rows = self._fields_with(scaling), self.splits[fold].training
        class_weight = self.options.class_weight
        if class_weight is None:
            return Dataset(fields, rows)
        key = fold if isinstance(class_weight, str) else None  # "balanced" counts a fold's rows.
        if key not in self._weights:
            classes, weights = self._classes, np.ones(self.length)
            if "sample_weight" in fields:
                weights *= np.concatenate(list(fields["sample_weight"].blocks()))
            outputs, chosen = self.schema.models.sizes[-1], np.asarray(rows)
            totals: AnyArray = np.bincount(classes[chosen], weights[chosen], max(2, outputs))
            names = labels.classes_of(self.schema.encoding, takes_indices=outputs > 1)
            weights *= labels.weight_of_each_class(class_weight, names, totals)[classes]
            weights = checked(weights, "sample_weight times class_weight")
            shard = Shard("sample_weight", weights)
            self._weights[key] = Field((shard,), weights.shape, weights.dtype)
        return Dataset({**fields, "sample_weight": self._weights[key]}, rows)

    @cached_property
    def _classes(self) -> Indices:
        return self.schema.classes_to_weigh(self._fields[self.schema.encoding.scaling])

    def _schema_with(self, scaling: Scaling | None) -> Schema:
        encoding = self.schema.encoding
        if scaling == encoding.scaling:
            return self.schema
        return self.schema.with_encoding(replace(encoding, scaling=scaling))

    def _fields_with(self, scaling: Scaling | None) -> Fields:
        if scaling not in self._fields:
            schema = self._schema_with(scaling)
            self._fields[scaling] = self._read(schema, self.given, self.prefix).fields
        return self._fields[scaling]

    def _read_validation_data(self, schema: Schema) -> Dataset:
        data, scaling = self.options.validation_data, schema.encoding.scaling
        if scaling not in self.validation_data:
            if isinstance(data, Mapping) or rows.is_records(data):
                given = schema.name_fields(data, None)
            elif isinstance(data, list | tuple) and len(data) in (2, 3):
                weights = data[2] if len(data) == 3 else None
                given = schema.name_fields(data[0], data[1], sample_weight=weights)
            else:
                raise InputError(
                    f"validation_data is {quote(data)}, but must be (x, y), (x, y, sample_weight), "
                    "records or a dict of fields."
                )
            self.validation_data[scaling] = self._read(schema, given, "validation_data.")
        return self.validation_data[scaling]

    def _read(self, schema: Schema, given: Given, prefix: str) -> Dataset:
        """The data under one more scaling. With many folds, the later ones get no copy of it."""
        data = schema.dataset(given, prefix, may_copy=self._copied_bytes < _MOST_COPIED_BYTES)
        self._copied_bytes += len(data.rows) * sum(own.row_bytes for own in data.fields.values())
        return data


def _lists_arrays(value: DataLike) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and all(getattr(part, "ndim", 0) for part in value)


def _are_files(arrays: Sequence[AnyArray]) -> bool:
    return all(isinstance(array, np.memmap) for array in arrays)


def _lists_shards(value: DataLike, x: DataLike) -> bool:
    """Whether a loss's field lists shards and not rows: as `x` does, or if they are files."""
    return _lists_arrays(value) and (is_shards(x) or _are_files(value))
