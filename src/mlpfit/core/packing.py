"""A tree of many small arrays as a few flat vectors.

This pays twice. A compiled call costs microseconds for each array that goes in or comes out, which
for a small net is more than the update. And XLA compiles and launches several kernels for each
array that is updated. Where one step cuts a vector up and the next joins it again, XLA drops both.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlpfit.base.arrays import FLOAT32
from mlpfit.base.types import AnyArray, PyTree, Shape, TreeStructure

MAX_FLAT_WEIGHTS = 2**14
"""Above this, joining a lone model's gradients costs more than the kernels that it saves."""
MAX_JOINED_SIZE = 2**16
"""A larger array stays by itself, as copying it would cost more than it saves."""
_LONG_VECTOR = 2**10
_FEW_ARRAYS = 5
"""As many as Adam has for one vector, with the step and the key. They are not worth joining."""


class _Slot(NamedTuple):
    """Where one leaf lies among the vectors."""

    vector: int
    start: int
    stop: int
    shape: Shape | None
    """None if the leaf stays by itself, as it was."""

    def cut(self, vector: AnyArray) -> AnyArray:
        if self.shape is None:
            return vector
        if vector.ndim == 1:  # An RL loop does this for every weight at every step.
            piece = vector[self.start : self.stop]
            return piece if len(self.shape) == 1 else piece.reshape(self.shape)
        return vector[..., self.start : self.stop].reshape(vector.shape[:-1] + self.shape)


@dataclass(frozen=True)
class Layout:
    """How the leaves of a tree are joined into vectors, and cut out of them again."""

    structure: TreeStructure
    slots: tuple[_Slot, ...]

    @classmethod
    def of(cls, tree: PyTree, groups: Iterable[Hashable]) -> "Layout":
        """Leaves of the same group share a vector, in their order. Those of None stay apart."""
        leaves, structure = jax.tree.flatten(tree)
        latest: dict[Hashable, _Slot] = {}
        slots = []
        for leaf, group in zip(leaves, groups, strict=True):
            key = object() if group is None else group
            vector, _, start, _ = latest.get(key, (len(latest), 0, 0, None))
            shape = None if group is None else leaf.shape
            latest[key] = _Slot(vector, start, start + leaf.size, shape)
            slots.append(latest[key])
        return cls(structure, tuple(slots))

    @classmethod
    def in_order(cls, tree: PyTree, numbers: Sequence[int]) -> "Layout":
        """One vector, in which the leaves follow each other in the order of these numbers."""
        leaves, structure = jax.tree.flatten(tree)
        in_turn = cls.of([leaves[number] for number in numbers], [0] * len(leaves)).slots
        return cls(structure, tuple(slot for _, slot in sorted(zip(numbers, in_turn, strict=True))))

    def join(self, tree: PyTree) -> tuple[AnyArray, ...]:
        """The vectors of a tree of these shapes. They are NumPy's if all its leaves are."""
        leaves = jax.tree.leaves(tree)
        is_on_host = all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)
        xp: AnyArray = np if is_on_host else jnp
        pieces: dict[int, list[AnyArray]] = {}
        placed = zip(map(xp.asarray, leaves), self.slots, strict=True)
        for leaf, slot in sorted(placed, key=lambda pair: pair[1][:2]):
            pieces.setdefault(slot.vector, []).append(leaf if slot.shape is None else leaf.ravel())
        apart = {slot.vector for slot in self.slots if slot.shape is None}
        return tuple(own[0] if i in apart else xp.concatenate(own) for i, own in pieces.items())

    def cut(self, vectors: Sequence[AnyArray]) -> PyTree:
        """The tree. If `vmap` has put an axis in front of the vectors, its leaves have it too."""
        return self.structure.unflatten([slot.cut(vectors[slot.vector]) for slot in self.slots])

    def map(self, function: Callable[..., AnyArray], *trees: PyTree) -> PyTree:
        """`jax.tree.map` of an elementwise function, which is applied to the vectors."""
        return self.cut(jax.tree.map(function, *map(self.join, trees)))

    @cached_property
    def _hash(self) -> int:
        return hash((self.structure, self.slots))

    def __hash__(self) -> int:
        return self._hash  # JAX asks on every call.

    def __reduce__(self) -> tuple[type["Layout"], tuple[TreeStructure, tuple[_Slot, ...]]]:
        return Layout, (self.structure, self.slots)  # Another process has other hashes.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Packed:
    """A tree as it passes in and out of compiled calls: its vectors, and their layout."""

    arrays: tuple[AnyArray, ...]
    layout: Layout = field(metadata={"static": True})

    def unpack(self) -> PyTree:
        return self.layout.cut(self.arrays)

    def fetch(self) -> PyTree:
        """Wait for the arrays, and give the tree as read-only NumPy views of them."""
        return self.layout.cut(self.on_host())

    def on_host(self) -> list[AnyArray]:
        return [array if is_key(array) else np.asarray(array) for array in self.arrays]

    def fetch_leaf(self, number: int) -> AnyArray:
        """One of the leaves of `fetch`, for which only its own vector is read."""
        slot = self.layout.slots[number]
        return slot.cut(np.asarray(self.arrays[slot.vector]))


def pack(tree: PyTree, group: Callable[[AnyArray], Hashable] | None = None) -> Packed:
    """Leaves of the same `group` share a vector. By default, the small ones of each dtype do."""
    leaves = jax.tree.leaves(tree)
    if not all(hasattr(leaf, "dtype") for leaf in leaves):  # A state may start with Python's 0.
        return pack(jax.tree.map(jnp.asarray, tree), group)
    layout = Layout.of(tree, map(group or group_of, leaves))
    return Packed(layout.join(tree), layout)


def pack_apart(tree: PyTree) -> Packed:
    return pack(tree, lambda _: None)


def pack_rest(tree: PyTree) -> Packed:
    """For an optimizer's state. A long vector stays apart, as it is updated by itself."""
    if len(jax.tree.leaves(tree)) <= _FEW_ARRAYS:
        return pack_apart(tree)
    return pack(
        tree, lambda own: None if own.ndim == 1 and own.size >= _LONG_VECTOR else group_of(own)
    )


def group_of(leaf: AnyArray) -> Hashable:
    return None if leaf.size > MAX_JOINED_SIZE or is_key(leaf) else leaf.dtype


def is_key(leaf: object) -> bool:
    """Some optimizers and modules keep a random key, which has no NumPy form."""
    return not isinstance(getattr(leaf, "dtype", FLOAT32), np.dtype)
