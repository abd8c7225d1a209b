"""A tree of many small arrays as a few flat ones.

A compiled call costs microseconds for each array that goes in or comes out, and a GPU makes a
transfer for each one that is read. For a small net, that is more than the update itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlpfit.base.types import AnyArray, DType, PyTree, Shape, TreeStructure

_MAX_SHARED_SIZE = 2**16
"""A larger array stays by itself, as copying it would cost more than it saves."""


class _Place(NamedTuple):
    """Where one leaf lies among the packed arrays."""

    array: int
    start: int
    stop: int
    shape: Shape | None
    """None if the leaf is that whole array, as it was."""


@dataclass(frozen=True)
class Layout:
    """How to get a tree back from its packed arrays."""

    structure: TreeStructure
    places: tuple[_Place, ...]

    @cached_property
    def _hash(self) -> int:
        return hash((self.structure, self.places))

    def __hash__(self) -> int:
        return self._hash  # JAX asks on every call.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Packed:
    """A tree whose small leaves have been joined into one vector for each dtype."""

    arrays: tuple[AnyArray, ...]
    layout: Layout = field(metadata={"static": True})

    def unpack(self) -> PyTree:
        """The tree. If `vmap` has put an axis in front of the arrays, its leaves have it too."""
        return self._tree_of(self.arrays)

    def prefetch(self) -> None:
        """Have the arrays sent to the host as soon as they are ready."""
        for array in self.arrays:
            array.copy_to_host_async()

    def fetch(self) -> PyTree:
        """Wait for the arrays, and give the tree as read-only NumPy views of them."""
        return self._tree_of([a if is_key(a) else np.asarray(a) for a in self.arrays])

    def fetch_leaf(self, number: int) -> AnyArray:
        """One of the leaves of `fetch`, for which only its own array is read."""
        place = self.layout.places[number]
        return _cut(np.asarray(self.arrays[place.array]), place)

    def _tree_of(self, arrays: Sequence[AnyArray]) -> PyTree:
        leaves = [_cut(arrays[place.array], place) for place in self.layout.places]
        return self.layout.structure.unflatten(leaves)


def _cut(array: AnyArray, place: _Place) -> AnyArray:
    if place.shape is None:
        return array
    if array.ndim == 1:  # An RL loop does this for every weight at every step.
        piece = array[place.start : place.stop]
        return piece if len(place.shape) == 1 else piece.reshape(place.shape)
    return array[..., place.start : place.stop].reshape(array.shape[:-1] + place.shape)


def pack(tree: PyTree, stands_apart: Callable[[PyTree], bool] | None = None) -> Packed:
    """Join the small leaves of each dtype, in NumPy if that is where they are.

    A node that `stands_apart` has all of its leaves joined into a vector of its own.
    """
    leaves, structure = jax.tree.flatten(tree)
    owners: list[int | None] = [None] * len(leaves)
    if stands_apart is not None:
        nodes = enumerate(jax.tree.leaves(tree, is_leaf=stands_apart))
        owners = [
            i if stands_apart(node) else None for i, node in nodes for _ in jax.tree.leaves(node)
        ]
    is_on_host = all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)
    xp: AnyArray = np if is_on_host else jnp
    groups: list[list[AnyArray]] = []
    vector_of: dict[tuple[int | None, DType], int] = {}
    filled: dict[int, int] = {}
    places = []
    for leaf, owner in zip(map(xp.asarray, leaves), owners, strict=True):
        if (leaf.size > _MAX_SHARED_SIZE and owner is None) or is_key(leaf):
            places.append(_Place(len(groups), 0, leaf.size, shape=None))
            groups.append([leaf])
            continue
        index = vector_of.setdefault((owner, leaf.dtype), len(groups))
        if index == len(groups):
            groups.append([])
        start = filled.get(index, 0)
        filled[index] = start + leaf.size
        places.append(_Place(index, start, filled[index], leaf.shape))
        groups[index].append(leaf)
    arrays = [
        xp.concatenate([leaf.ravel() for leaf in group]) if index in filled else group[0]
        for index, group in enumerate(groups)
    ]
    return Packed(tuple(arrays), Layout(structure, tuple(places)))


def have_same_structure(one: PyTree, other: PyTree) -> bool:
    structure: TreeStructure = jax.tree.structure(one)
    return bool(structure == jax.tree.structure(other))


def is_key(array: AnyArray) -> bool:
    """Some optimizers keep a random key, which has no NumPy form."""
    return not isinstance(array.dtype, np.dtype)
