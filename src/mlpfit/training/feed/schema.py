"""What a trainer's data must look like, and the checks that hold it to that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import length_hint

import jax
import numpy as np

from mlpfit.base import nesting
from mlpfit.base.arrays import as_array, checked, is_shards
from mlpfit.base.errors import InputError, quote
from mlpfit.base.functions import blaming
from mlpfit.base.rules import FINITE, FLOAT32
from mlpfit.base.types import AnyArray, ArrayLike, DataLike, DType, PyTree, Shape
from mlpfit.core.model import with_nets_as_models
from mlpfit.core.objectives import Objective, RawTargets, batch_length
from mlpfit.core.packing import is_key
from mlpfit.net import rows
from mlpfit.net.names import Encoding, firm
from mlpfit.training.feed import device_intake, hosts, labels
from mlpfit.training.feed.datasets import Dataset
from mlpfit.training.feed.device_intake import BatchSizes, Unverified
from mlpfit.training.feed.fields import GivenField, Intake, as_data
from mlpfit.training.feed.placement import Placement

Given = dict[str, DataLike]
"""The data of a call, by the name of each field."""


@dataclass(frozen=True, eq=False)
class Schema:
    """The reader of a trainer's data. Its objective and its net's encoding decide what fits."""

    objective: Objective
    models: PyTree
    """Only their shapes are read."""
    placement: Placement
    encoding: Encoding
    batch_sizes: BatchSizes = field(default_factory=BatchSizes)
    # An RL loop asks the same at every step, so the answers are kept.
    _checked_shapes: set[tuple[tuple[str, Shape], ...]] = field(default_factory=set, init=False)
    _intakes: dict[tuple[str, DType], Intake] = field(default_factory=dict, init=False)

    def with_keys_of(self, x: DataLike) -> "Schema":
        """If `x` is records with dicts that the net has no names for, with those names."""
        if not (self.objective.has_one_net and rows.is_records(x)):
            return self
        encoding = rows.with_keys_of(
            self.encoding, rows.side_of(x, "input"), rows.side_of(x, "output")
        )
        encoding.check_sizes(self.models.sizes[0], self.models.sizes[-1])
        return replace(self, encoding=encoding)

    def with_frame_names_of(self, x: DataLike, y: DataLike) -> "Schema":
        """If `x` or `y` is a frame and the net has no names for it, with its column names."""
        if not self.objective.has_one_net or (type(x) is np.ndarray and type(y) is np.ndarray):
            return self
        if isinstance(x, Mapping):
            x, y = x.get("x"), x.get("y")
        return self.with_encoding(rows.with_frame_names_of(self.encoding, x, y, self.models.sizes))

    def with_encoding(self, encoding: Encoding) -> "Schema":
        return self if encoding is self.encoding else replace(self, encoding=encoding)

    def name_fields(self, x: DataLike, y: DataLike, **others: ArrayLike) -> Given:
        """The data of a call, given as `x` and `y`, as records or as one dict, by name."""
        if y is None and rows.is_records(x):
            x, y = rows.side_of(x, "input"), rows.side_of(x, "output")
        beside_x = {name: value for name, value in {"y": y, **others}.items() if value is not None}
        if isinstance(x, Mapping):
            if beside_x:
                first = next(iter(beside_x))
                raise InputError(f"The data is a dict of fields, so {first} belongs in it.")
            if not all(isinstance(name, str) for name in x):
                raise InputError(f"Fields are named by text, but found {quote(list(x))}.")
            return self._with_tables_encoded(
                dict(x) if self.objective.has_one_net else nesting.flatten(x)
            )
        if y is None and not self.objective.has_one_net:
            raise InputError(f"An objective takes a dict of fields, but found {quote(x)}.")
        return self._with_tables_encoded({"x": x, **beside_x})

    def dataset(self, given: Given, prefix: str = "") -> Dataset:
        """A data set of any size. Messages put `prefix` before the name of a field."""
        if self.objective.has_one_net:
            sharded = {name for name in given if _lists_shards(given[name], given.get("x"))}
        else:
            sharded = _sharded_for_objective(given)
        found = {
            name: GivenField.of(value, prefix + name, self.placement, sharded=name in sharded)
            for name, value in given.items()
        }
        batch_length(found, prefix)
        row_shapes = {name: field.shape[1:] for name, field in found.items()}
        row_shapes = self.objective.row_shapes(self.models, row_shapes, prefix)
        fields = {
            name: field.taken_in(self.intake(name, field.dtype), row_shapes[name])
            for name, field in found.items()
        }
        return Dataset.whole(fields)

    def batch(self, given: Given, *, stacked: bool) -> Unverified:
        """One batch `(rows, ...)`, or if `stacked` several `(steps, rows, ...)`."""
        on_device = {
            name: value
            for name, value in given.items()
            if self._can_stay(name, value) and self.batch_sizes.admit(value.shape[: 1 + stacked])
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
        row_shapes = tuple((name, values.shape[1:]) for name, values in one_batch.items())
        if row_shapes not in self._checked_shapes:
            self.objective.row_shapes(self.models, dict(row_shapes))  # Raises if they do not fit.
            self._checked_shapes.add(row_shapes)
        intakes = {name: self.intake(name, values.dtype) for name, values in found.items()}
        on_host = {name: values for name, values in found.items() if name not in on_device}
        arrays = {name: intakes[name].convert(values) for name, values in on_host.items()}
        taken = device_intake.take_in(on_device, intakes, self.placement) if on_device else None

        def check_values() -> None:
            with hosts.together(self.placement):
                for name, values in on_host.items():
                    intakes[name].prepare(values, name)
            if taken:
                taken.check_values()

        return Unverified(arrays | taken.arrays if taken else arrays, check_values)

    def context(self, context: PyTree) -> PyTree:
        """The `context` that an objective is given, checked. Arrays on the host are copied."""
        if context is None:
            return None
        if isinstance(context, RawTargets):  # The table recipe's own.
            return jax.tree.map(np.float32, context)
        self.objective.check_option("context")
        with blaming("Reading context as a pytree"):
            paths, structure = jax.tree.flatten_with_path(with_nets_as_models(context))
        leaves = [(f"context{jax.tree_util.keystr(path)}", leaf) for path, leaf in paths]
        on_device = {
            name: leaf for name, leaf in leaves if device_intake.can_stay(leaf, self.placement)
        }
        if len(dict(leaves)) < len(leaves):  # Keys that print alike would be taken for one.
            on_device = {}
        if on_device:
            intakes = {name: self.intake(name, leaf.dtype) for name, leaf in on_device.items()}
            on_device, check_values = device_intake.take_in(on_device, intakes, self.placement)
            check_values()
        taken = [
            on_device[name] if name in on_device else self._context_leaf(name, leaf)
            for name, leaf in leaves
        ]
        return jax.tree.unflatten(structure, taken)

    def intake(self, name: str, dtype: DType) -> Intake:
        if (name, dtype) not in self._intakes:
            rule = self.objective.rule_for(self.models, name, dtype)
            scaling = self.encoding.scaling if name == "x" and self.objective.has_one_net else None
            self._intakes[name, dtype] = Intake(rule, scaling)
        return self._intakes[name, dtype]

    def _context_leaf(self, name: str, leaf: ArrayLike) -> AnyArray:
        if isinstance(leaf, jax.Array) and is_key(leaf):
            return self.placement.put(leaf)
        array = as_array(leaf, name)
        return np.array(checked(array, name, self.intake(name, array.dtype).rule))

    def _can_stay(self, name: str, value: DataLike) -> bool:
        if type(value) is np.ndarray or not device_intake.can_stay(value, self.placement):
            return False
        return not self.intake(name, value.dtype).needs_doubles

    def _with_tables_encoded(self, given: Given) -> Given:
        if not self.objective.has_one_net:
            return given
        are_arrays = type(given.get("x")) is np.ndarray and type(given.get("y")) is np.ndarray
        if not are_arrays and "x" in given:
            given["x"] = rows.read(self.encoding.inputs, given["x"], "x")
        if "y" not in given or (are_arrays and not firm(self.encoding.outputs)):
            return given
        x, y = given.get("x"), given["y"]
        read = partial(rows.read_outputs, self.encoding) if "action" in given else self._labels
        if not _lists_shards(y, x):
            return given | {"y": read(y, "y")}
        parts = [read(part, f"y[{i}]") for i, part in enumerate(y)]
        # Beside an `x` in one piece, only files pass for shards, which the labels' places are not.
        return given | {"y": parts if _lists_shards(parts, x) else np.concatenate(parts)}

    def _labels(self, y: DataLike, name: str) -> DataLike:
        encoding, rule = self.encoding, self.objective.rule_for(self.models, "y", FLOAT32)
        takes_indices, outputs = rule.dtype.kind == "i", self.models.layers[-1].units
        if not (encoding.classes or labels.classes_of(encoding, takes_indices=takes_indices)):
            return rows.read_outputs(encoding, y, name)
        y = labels.read(encoding, y, name, outputs=outputs, takes_indices=takes_indices)
        if rule is FINITE and not callable(self.objective.options()["loss"]):
            labels.check_probabilities(y, name)
        return y


def _lists_arrays(value: DataLike) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and all(getattr(part, "ndim", 0) for part in value)


def _are_files(arrays: Sequence[AnyArray]) -> bool:
    return all(isinstance(array, np.memmap) for array in arrays)


def _lists_shards(value: DataLike, x: DataLike) -> bool:
    """Whether a loss's field lists shards and not rows: as `x` does, or if they are files."""
    return _lists_arrays(value) and (is_shards(x) or _are_files(value))


def _sharded_for_objective(given: Given) -> set[str]:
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
