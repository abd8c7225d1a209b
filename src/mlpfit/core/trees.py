"""What a caller's trees may hold: the leaves of the tree that is trained, and a batch's fields.

A part that stands still may have any array, and the others only weights. A Flax module may have
other state, such as a batch norm's running statistics. An objective has no way to hand that back,
so it would go stale or be trained by gradient.
"""

import dataclasses
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from mlpfit.base.checks import MAX_NESTING
from mlpfit.base.errors import InputError
from mlpfit.base.types import PyTree

_Builder = Callable[[Mapping[str, Any]], Any]
"""It takes flat fields, and puts some of them back into their containers."""
_ADVICE = (
    "An objective cannot update such state. Use a layer norm and dropout that is given the key, or "
    "pass a frozen module in evaluation mode as context."
)


def map_leaves(
    convert: Callable[[PyTree, str, bool], PyTree], tree: PyTree, name: str, still: Collection[str]
) -> PyTree:
    """The tree with `convert(leaf, its place, whether it is trained)`, once that is checked.

    `still` are the parts that no update moves.
    """

    def of_part(part: PyTree, name: str, is_trained: bool) -> PyTree:
        def checked(path: tuple[object, ...], leaf: PyTree) -> PyTree:
            place, dtype = f"{name}{jax.tree_util.keystr(path)}", getattr(leaf, "dtype", None)
            if is_trained and getattr(dtype, "kind", None) in ("b", "i", "u"):
                raise InputError(
                    f"{place} has dtype {dtype}, but only floats can be trained. Cast it, or pass "
                    "it as context, or give each part that is to be trained its own objective."
                )
            return convert(leaf, place, is_trained)

        _check_has_only_weights(part, name, tree, is_trained=is_trained)
        return jax.tree.map_with_path(checked, part)

    if not still:
        return of_part(tree, name, True)
    return {key: of_part(tree[key], f"{name}[{key!r}]", key not in still) for key in sorted(tree)}


@contextmanager
def unchanged(culprit: str, **trees: PyTree) -> Iterator[None]:
    """A block that must not assign to the NNX modules or variables in these trees."""
    before = [
        (f"{name}{jax.tree_util.keystr(path)}", node, _arrays_of(node))
        for name, tree in trees.items()
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_mutable)
        if _is_mutable(node)
    ]
    yield
    for place, node, arrays in before:
        now = _arrays_of(node)
        for inner, array in arrays.items():
            if now.get(inner) is not array:
                raise InputError(
                    f"{culprit} changes {place}{inner}, but the change would be lost. {_ADVICE}"
                )


def _arrays_of(tree: PyTree) -> dict[str, PyTree]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _check_has_only_weights(tree: PyTree, name: str, whole: PyTree, *, is_trained: bool) -> None:
    """An NNX module that is not trained may have any variables, as `unchanged` watches those."""
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_variable):
        place = f"{name}{jax.tree_util.keystr(path)}"
        if _is_variable(leaf):
            if is_trained and not isinstance(leaf, sys.modules["flax.nnx"].Param):
                raise InputError(
                    f"{place} is a {type(leaf).__name__} and not a Param, but would be trained as "
                    f"a weight. {_ADVICE}"
                )
        elif "batch_stats" in (jax.tree_util.keystr((key,), simple=True) for key in path):
            raise InputError(f"{place} is a running statistic. {_ADVICE}")
    if is_trained:
        # The keys of the whole tree are the caller's own, as in {"params": ..., "target": ...}.
        nodes = jax.tree.leaves_with_path(
            tree, is_leaf=lambda node: node is not whole and bool(_other_collection(node))
        )
        for path, node in nodes:
            if collection := _other_collection(node):
                raise InputError(
                    f"{name}{jax.tree_util.keystr(path)} has the collection {collection!r} beside "
                    f"'params', which would be trained as weights. {_ADVICE}"
                )


def _other_collection(node: object) -> str | None:
    """The name of one beside "params", if these are the variables of a Linen module."""
    if not isinstance(node, Mapping) or not isinstance(node.get("params"), Mapping):
        return None
    return next((key for key in node if key != "params" and isinstance(node[key], Mapping)), None)


def _is_variable(node: object) -> bool:
    nnx = sys.modules.get("flax.nnx")  # It is slow to import, and whoever has a variable has.
    return nnx is not None and isinstance(node, nnx.Variable)


def _is_mutable(node: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Variable | nnx.Module)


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
