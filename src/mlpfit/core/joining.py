"""Treating a tree's arrays as a few vectors, for work that is the same on every number.

XLA compiles and launches several kernels for each array that is updated. Where one step cuts a
vector into arrays and the next joins them again, it drops both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, islice

import jax
import jax.numpy as jnp
import optax

from mlpfit.base.types import PyTree

MAX_FLAT_WEIGHTS = 2**14
"""Above this, joining a lone model's gradients costs more than the kernels that it saves."""
Vectors = jax.Array | tuple[jax.Array, ...]
"""A lone one is not in a tuple."""


@dataclass(frozen=True)
class Joining:
    """A way to join the leaves of a tree into vectors, in their order."""

    lengths: tuple[int, ...]
    """The number of leaves in each vector."""

    def join(self, tree: PyTree) -> Vectors:
        leaves = map(jnp.ravel, jax.tree.leaves(tree))
        vectors = tuple(jnp.concatenate(list(islice(leaves, length))) for length in self.lengths)
        return vectors[0] if len(vectors) == 1 else vectors

    def cut(self, vectors: Vectors, like: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(like)
        rest, cut = iter(leaves), []
        for vector, length in zip(jax.tree.leaves(vectors), self.lengths, strict=True):
            own = list(islice(rest, length))
            pieces = jnp.split(vector, list(accumulate(leaf.size for leaf in own[:-1])))
            cut += [piece.reshape(leaf.shape) for piece, leaf in zip(pieces, own, strict=True)]
        return jax.tree.unflatten(structure, cut)

    def map(self, function: Callable[..., PyTree], one: PyTree, other: PyTree) -> PyTree:
        """`jax.tree.map` of an elementwise function."""
        return self.cut(jax.tree.map(function, self.join(one), self.join(other)), one)

    def wrap(self, inner: optax.GradientTransformation) -> optax.GradientTransformation:
        """A transformation that treats every weight alike, run on the vectors."""

        def update(grads: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
            updates, state = inner.update(self.join(grads), state, self.join(params))
            return self.cut(updates, grads), state

        return optax.GradientTransformation(lambda params: inner.init(self.join(params)), update)
