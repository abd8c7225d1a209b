"""What a trainer's data must look like, and the checks that hold it to that."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np

from mlpfit.base.arrays import FINITE, Rule, as_array, cast, checked, is_shards
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Shape
from mlpfit.core.losses import BINARY, CATEGORICAL, SPARSE
from mlpfit.core.objectives import Custom, Supervised, batch_length
from mlpfit.data import hosts
from mlpfit.data.fields import Field, as_data, unchecked
from mlpfit.data.placement import Placement
from mlpfit.encoding import records
from mlpfit.encoding.encoding import NO_ENCODING, Encoding, by_names
from mlpfit.encoding.scaling import Spread, learn_scaling

Fields = dict[str, Field]

_BLOCK_ROWS = 4096
_WEIGHT = Rule("a finite weight, 0 or more", lambda w: (w >= 0) & (w < np.inf))
_PROBABILITY = Rule("from 0 to 1, for cross-entropy", lambda y: (y >= 0) & (y <= 1))
_FINITE_OR_MASK = Rule("a finite float32 number, or -inf in a mask", lambda v: v < np.inf)


class Unverified(NamedTuple):
    """A batch of the right shapes and dtypes. Its values can be checked while the device works."""

    arrays: dict[str, Any]
    check_values: Callable[[], None]


@dataclass(frozen=True, eq=False)
class Schema:
    objective: Supervised | Custom
    model: Any
    """Only its shapes are read."""
    placement: Placement
    encoding: Encoding = NO_ENCODING
    _fitting: dict[Any, dict[str, Shape]] = field(default_factory=dict, init=False)
    """The few sets of row shapes that have been found to fit, as a loop asks at every step."""

    def with_keys_of(self, x: Any) -> "Schema":
        """If `x` is records with dicts that the net has no names for, with those names."""
        if not (records.is_records(x) and isinstance(self.objective, Supervised)):
            return self
        encoding = self.encoding.with_keys_of(records.side(x, "input"), records.side(x, "output"))
        encoding.check_sizes(self.model.sizes)
        return replace(self, encoding=encoding)

    def with_scaling(self, scale: Any, x: Any, rows: int) -> "Schema":
        """With a scaling learnt from the first `rows` of `x`, whose shape is known to be right."""
        if isinstance(self.objective, Custom):
            raise InputError("scale is for a net with a loss. An objective scales its own fields.")

        def blocks() -> Iterator[Any]:
            left = rows
            for shard in unchecked(x, "x", self.placement, sharded=is_shards(x)).shards:
                length, left = min(left, len(shard.array)), left - len(shard.array)
                for start in range(0, length, _BLOCK_ROWS):
                    numbers = range(start, min(length, start + _BLOCK_ROWS))
                    block = np.asarray(shard.array[numbers.start : numbers.stop], np.float64)
                    checked(block, shard.name, rows=numbers)
                    yield block

        scaling = learn_scaling(scale, Spread.measure(blocks))
        return replace(self, encoding=replace(self.encoding, scaling=scaling))

    def name_fields(self, x: Any, y: Any, **others: Any) -> dict[str, Any]:
        """The data of a call, given as `x` and `y`, as records or as one dict, by name."""
        if y is None and records.is_records(x):
            x, y = records.side(x, "input"), records.side(x, "output")
        given = {name: v for name, v in {"y": y, **others}.items() if v is not None}
        if isinstance(x, Mapping):
            if given:
                raise InputError(
                    f"The data is a dict of fields, so {next(iter(given))} belongs in it."
                )
            if not all(isinstance(name, str) for name in x):
                raise InputError(f"Fields are named by text, but found {quote(list(x))}.")
            return self._encoded(dict(x))
        if isinstance(self.objective, Custom) and y is None:
            raise InputError(f"An objective takes a dict of fields, but found {quote(x)}.")
        return self._encoded({"x": x, **given})

    def fields(self, given: Mapping[str, Any], prefix: str = "") -> Fields:
        """A data set of any size."""
        sharded = isinstance(self.objective, Supervised) and is_shards(given.get("x"))
        found = {
            name: unchecked(
                value, prefix + name, self.placement, sharded=_lists_arrays(value, sharded)
            )
            for name, value in given.items()
        }
        batch_length(found, prefix)
        shapes = self._row_shapes({name: v.shape[1:] for name, v in found.items()}, prefix)
        return {name: v.under(self._rule(name, v.dtype), shapes[name]) for name, v in found.items()}

    def batch(self, given: Mapping[str, Any], *, stacked: bool) -> Unverified:
        """One batch `(rows, ...)`, or several `(steps, rows, ...)`."""
        found = {name: as_data(value, name, self.placement) for name, value in given.items()}
        if stacked:
            batch_length(found)
        batch_length({name: v[0] for name, v in found.items()} if stacked else found)
        self._row_shapes({name: v.shape[1 + stacked :] for name, v in found.items()}, "")
        rules = {name: self._rule(name, v.dtype) for name, v in found.items()}

        def check_values() -> None:
            with hosts.together(self.placement):
                for name, values in found.items():
                    checked(values, name, rules[name])

        return Unverified({name: cast(v, rules[name]) for name, v in found.items()}, check_values)

    def context(self, context: Any) -> Any:
        if context is None:
            return None
        if isinstance(self.objective, Supervised):
            raise InputError("context is for an objective, but this trainer has a loss.")

        def check(path: Any, leaf: Any) -> Any:
            name = f"context{jax.tree_util.keystr(path)}"
            array = as_array(leaf, name)
            return np.array(checked(array, name, self._rule(name, array.dtype)))

        return jax.tree.map_with_path(check, context)

    def _encoded(self, given: dict[str, Any]) -> dict[str, Any]:
        if type(given.get("x")) is np.ndarray and type(given.get("y")) is np.ndarray:
            return given
        if isinstance(self.objective, Supervised):
            for name, names in ("x", self.encoding.inputs), ("y", self.encoding.outputs):
                if name in given:
                    given[name] = by_names(names, given[name], name)
        return given

    def _row_shapes(self, given: dict[str, Shape], prefix: str) -> dict[str, Shape]:
        if isinstance(self.objective, Custom):
            return given
        if (key := tuple(given.items())) not in self._fitting:
            self._fitting[key] = self.objective.row_shapes(self.model, given, prefix)
        return self._fitting[key]

    def _rule(self, name: str, dtype: np.dtype[Any]) -> Rule:
        if isinstance(self.objective, Custom):
            kept = jax.dtypes.canonicalize_dtype(dtype)
            return _whole_rule(kept) if dtype.kind in "biu" else _FINITE_OR_MASK
        if name == "sample_weight":
            return _WEIGHT
        if name == "action" or (name == "y" and self.objective.loss == SPARSE):
            return index_rule(self.model.layers[-1].units)
        if name == "y" and self.objective.loss in (BINARY, CATEGORICAL):
            return _PROBABILITY
        return self.encoding.rule if name == "x" else FINITE


@lru_cache(maxsize=64)
def index_rule(limit: int) -> Rule:
    def accepts(index: Any) -> Any:
        if index.dtype.kind in "iu":
            return (index >= 0) & (index <= min(limit - 1, _greatest(index.dtype)))
        index = index.astype(np.promote_types(index.dtype, np.float32))
        return (index >= 0) & (index < limit) & (index == index.round())

    return Rule(f"a whole number from 0 to {limit - 1}", accepts, np.dtype(np.int32))


@cache
def _greatest(dtype: np.dtype[Any]) -> int:
    return int(np.iinfo(dtype).max)


@cache
def _whole_rule(dtype: np.dtype[Any]) -> Rule:
    return Rule(f"within the range of {dtype}", lambda v: v.astype(dtype) == v, dtype)


def _lists_arrays(value: Any, x_is_sharded: bool) -> bool:
    """Whether a field is a list of shards, not of rows: like `x`, or else if they are files."""
    if not isinstance(value, list | tuple) or not value:
        return False
    if x_is_sharded:
        return all(getattr(part, "ndim", 0) for part in value)
    return all(isinstance(part, np.memmap) and part.ndim for part in value)
