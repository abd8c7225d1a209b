"""The leaves of a caller's tree: which are weights, and the new values of those that are not.

A leaf is untrained if its part has no objective, or if Flax says that it is no weight: an NNX
variable other than a `Param`, or Linen's "batch_stats". An objective gives it a new value by
returning its part, or by assigning to it, as NNX modules do.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import PyTree
from mlpfit.core.model import is_model

NewValues = dict[int, Array]
"""By the number of each leaf in the whole tree."""
_Path = tuple[Any, ...]
OWN_OBJECTIVES = "Give only the parts to train an objective, as in objective={'net': loss}."


def weights_in(tree: PyTree) -> PyTree:
    """The tree with None for each leaf that Flax says is no weight."""

    def blanked(path: _Path, node: PyTree) -> PyTree:
        return node if _is_weight(path, node) else jax.tree.map(lambda _: None, node)

    return jax.tree.map_with_path(blanked, tree, is_leaf=_is_whole)


def is_plain(tree: PyTree) -> bool:
    """Whether it has only bare arrays, of which nothing tells whether they are weights."""
    return not any(
        is_model(node) or _is_nnx(node) or "params" in _names(path) or not _is_weight(path, node)
        for path, node in jax.tree.leaves_with_path(tree, lambda n: is_model(n) or _is_nnx(n))
    )


def map_leaves(
    convert: Callable[[PyTree, str, bool], PyTree], tree: PyTree, name: str, still: Collection[str]
) -> PyTree:
    """The tree with `convert(leaf, its place, whether it is trained)`, once that is checked.

    `still` are the parts that nothing trains.
    """
    _check_collections(tree, name, still)
    converted = []
    for path, leaf, is_trained in _described(tree, still):
        place, dtype = f"{name}{jax.tree_util.keystr(path)}", getattr(leaf, "dtype", None)
        if is_trained and dtype is not None and getattr(dtype, "kind", "u") in ("b", "i", "u"):
            raise InputError(
                f"{place} has dtype {dtype}, but only floats can be trained. Cast it, or pass it "
                f"as context. Or make it a part that nothing trains. {OWN_OBJECTIVES}"
            )
        converted.append(convert(leaf, place, is_trained))
    return jax.tree.unflatten(jax.tree.structure(tree), converted)


def check_unshared(tree: PyTree, name: str) -> None:
    """Refuse an NNX variable that stands in two places, as a pytree would make two of it.

    A whole module that is given twice means two copies, as a net does.
    """
    nodes = {id(node): (path, node) for path, node in jax.tree.leaves_with_path(tree, _is_nnx)}
    places: dict[int, str] = {}
    for outer, node in nodes.values():
        for path, own in jax.tree.leaves_with_path(node, is_leaf=_is_variable):
            place = f"{name}{jax.tree_util.keystr(outer + path)}"
            if _is_variable(own) and places.setdefault(id(own), place) != place:
                raise InputError(
                    f"{place} is {places[id(own)]} too, but the two would come apart. Make what "
                    "they share a part of its own, or pass the states from nnx.split."
                )


def check_has_no_state_to_move(culprit: str, tree: PyTree) -> None:
    """For what an objective trains, if it has given no new values.

    JAX's transformations call a copy of a module, so its statistics would stay as they began, and
    its dropout would drop the same units in every update.
    """
    for path, node in jax.tree.leaves_with_path(tree, _moves_in_training):
        if _moves_in_training(node):
            raise InputError(
                f"{culprit} leaves {_place(path)} as it was, though it is in training mode. Under "
                "jax.jit or jax.vmap a module's changes are lost, so use nnx.jit or nnx.vmap. If "
                "it is to stay as it is, call its eval()."
            )


def in_evaluation_mode(tree: PyTree) -> PyTree:
    """A copy in which no NNX module drops values, or uses the statistics of its batch."""
    tree = jax.tree.map(lambda leaf: leaf, tree)
    for node in jax.tree.leaves(tree, is_leaf=_is_nnx):
        if _is_nnx(node) and not _is_variable(node):
            node.eval()
    return tree


def assignable(tree: PyTree) -> list[bool]:
    """For each leaf, whether it is in an NNX variable that a call of its module may assign to."""
    return [
        _is_variable(node) and not _is_weight(path, node)
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_variable)
        for _ in jax.tree.leaves(node)
    ]


@contextmanager
def unchanged(culprit: str, context: PyTree) -> Iterator[None]:
    """A block that must not assign to the NNX modules or variables in the context."""
    assigned = watch(context)
    yield
    params = _paths_of_params(context)
    if paths := [path for path in assigned() if path not in params]:
        raise InputError(
            f"{culprit} changes context{jax.tree_util.keystr(paths[0])}, but the change would be "
            "lost. Make that module a part of the tree, or pass it in evaluation mode."
        )


def watch(tree: PyTree) -> Callable[[], dict[_Path, Array]]:
    """A function that gives what has since been assigned to the tree's NNX modules or variables."""
    nodes = [pair for pair in jax.tree.leaves_with_path(tree, _is_nnx) if _is_nnx(pair[1])]

    def arrays() -> dict[_Path, Array]:
        return {
            outer + path: leaf
            for outer, node in nodes
            for path, leaf in jax.tree.leaves_with_path(node)
        }

    before = arrays()
    return lambda: {path: now for path, now in arrays().items() if before.get(path, now) is not now}


def new_values(
    culprit: str,
    tree: PyTree,
    assigned: Mapping[_Path, Array],
    returned: object,
    still: Collection[str],
) -> NewValues:
    """Check what an objective has `assigned` to its copy of the tree, and `returned` by part.

    `still` are the parts in which any leaf may get a new value.
    """
    if not isinstance(returned, Mapping):
        raise InputError(
            f"{culprit} returns {quote(returned)} as its third value, but that must be a dict of "
            "new values by part."
        )
    if not assigned and not returned:
        return {}
    leaves = list(_described(tree, still))
    numbers = {_names(path): i for i, (path, *_) in enumerate(leaves)}
    # A net's scaling is not read back from the device.
    is_fixed = [is_trained or "_scaler" in _names(path) for path, _, is_trained in leaves]
    given = {numbers[_names(path)]: value for path, value in assigned.items()}
    for part, values in returned.items():
        parts = list(tree) if type(tree) is dict else []
        if part not in parts:
            raise InputError(
                f"{culprit} returns new values for {quote(part)}, which is no part of the tree. "
                f"Its parts are {quote(parts)}."
            )
        wanted = [i for names, i in numbers.items() if names[0] == str(part) and not is_fixed[i]]
        if not wanted and jax.tree.leaves(tree[part]):
            raise InputError(
                f"{culprit} returns new values for {quote(part)}, but that part is trained, or is "
                f"the target of one that is. {OWN_OBJECTIVES}"
            )
        found = {}
        for path, value in jax.tree.leaves_with_path({part: values}):
            if _names(path) not in numbers:
                raise InputError(
                    f"{culprit} returns a new value for {_place(path)}, but the part has "
                    f"{quote([_place(leaves[i][0]) for i in wanted])}."
                )
            found[numbers[_names(path)]] = value
        for i in wanted:
            if i not in found:
                raise InputError(f"{culprit} returns no new value for {_place(leaves[i][0])}.")
        given |= found

    # An assignment to a trained Param holds for that call alone. `nnx.jit` makes one to each, and
    # `nnx.SpectralNorm` one of the normalised weights.
    passing = {id(assigned[path]) for path in _paths_of_params(tree) & assigned.keys()}
    new = {}
    for i, value in given.items():
        path, old, is_trained = leaves[i]
        if not is_fixed[i]:
            new[i] = _like(old, value, f"{culprit}'s new value for {_place(path)}")
        elif value is not old and id(value) not in passing:
            reason = "which is trained. In a module, make it an nnx.Variable and no Param"
            if not is_trained:
                reason = "which is a net's scaling. Give the net only new params"
            raise InputError(f"{culprit} changes {_place(path)}, {reason}.")
    return new


def with_values(tree: PyTree, new: NewValues) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [new.get(i, leaf) for i, leaf in enumerate(leaves)])


def parts_of(tree: PyTree, new: NewValues) -> dict[int, str]:
    """The part of a dict that each of these values is in."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    return {i: paths[i][0].key for i in new}


def _like(old: Array, value: object, name: str) -> Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        raise InputError(f"{name} is {quote(value)}, but must be an array.")
    new = jnp.asarray(value)
    if new.shape != old.shape:
        raise InputError(f"{name} has shape {new.shape}, but must have {old.shape}.")
    if new.dtype != old.dtype:
        raise InputError(f"{name} has dtype {new.dtype}, but must have {old.dtype}.")
    # A weakly typed one would make the next update compile again.
    return new.astype(old.dtype) if isinstance(old.dtype, np.dtype) else new


def _described(tree: PyTree, still: Collection[str]) -> Iterator[tuple[_Path, PyTree, bool]]:
    """Each leaf's path, the leaf, and whether it is trained."""
    for outer, node in jax.tree.leaves_with_path(tree, is_leaf=_is_whole):
        is_trained = _is_weight(outer, node) and not (still and outer[0].key in still)
        for path, leaf in jax.tree.leaves_with_path(node):
            yield outer + path, leaf, is_trained


def _check_collections(tree: PyTree, name: str, still: Collection[str]) -> None:
    """Linen's other collections look like any dict, so nothing tells whether they are trained."""

    def other_collection(node: object) -> str | None:
        # The keys of the whole tree are the caller's own, as in {"params": ..., "target": ...}.
        if node is tree or not isinstance(node, Mapping):
            return None
        names = [key for key in node if isinstance(node[key], Mapping) and key != "batch_stats"]
        return next((key for key in names if key != "params"), None) if "params" in names else None

    for path, node in jax.tree.leaves_with_path(tree, lambda node: bool(other_collection(node))):
        if (collection := other_collection(node)) and not (still and path[0].key in still):
            raise InputError(
                f"{name}{jax.tree_util.keystr(path)} has the collection {collection!r} beside "
                "'params', which would be trained as weights. Make it a part of its own, and have "
                "the objective return its new values."
            )


def _is_weight(path: _Path, node: PyTree) -> bool:
    if _is_variable(node):
        return isinstance(node, sys.modules["flax.nnx"].Param)
    return "batch_stats" not in _names(path)


def _names(path: _Path) -> tuple[str, ...]:
    """They are the same for a module and its `nnx.State`, and for a dict and a `FrozenDict`."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _place(path: _Path) -> str:
    return f"models{jax.tree_util.keystr(path)}"


def _is_whole(node: object) -> bool:
    return is_model(node) or _is_variable(node)


def _paths_of_params(tree: PyTree) -> set[_Path]:
    """Those of the arrays in NNX's `Param`s."""
    return {
        outer + path
        for outer, node in jax.tree.leaves_with_path(tree, is_leaf=_is_variable)
        if _is_variable(node) and _is_weight(outer, node)
        for path, _ in jax.tree.leaves_with_path(node)
    }


def _moves_in_training(node: Any) -> bool:
    """Whether it is an NNX layer that assigns to its own variables each time it is called."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and isinstance(node, nnx.Dropout):
        return node.rngs is not None and not node.deterministic and 0 < node.rate < 1
    return nnx is not None and isinstance(node, nnx.BatchNorm) and not node.use_running_average


def _is_variable(node: object) -> bool:
    nnx = sys.modules.get("flax.nnx")  # It is slow to import, and a caller with a variable has it.
    return nnx is not None and isinstance(node, nnx.Variable)


def _is_nnx(node: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Variable | nnx.Module)
