"""A training state as it lies between compiled calls: in a few vectors, which may be padded."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mlpfit.base.arrays import read_only
from mlpfit.base.types import AnyArray, PyTree
from mlpfit.core.optimizers import Number
from mlpfit.core.packing import Packed, is_key, pack_apart, pack_rest
from mlpfit.core.padding import Architecture, Padding
from mlpfit.core.update import State
from mlpfit.core.weights import InUnits, pack_models
from mlpfit.kernel.xla import Kernel
from mlpfit.training.devices import Placement
from mlpfit.training.feed.fields import Arrays

Work = Literal["train", "step", "steps", "score"]
"""The name of one of `Programs`."""


class PackedState(NamedTuple):
    """A `State` as it lies between calls. The model is apart, as it is often fetched alone."""

    model: Packed
    rest: Packed

    @classmethod
    def of(cls, state: State, *, is_loose: bool = False) -> "PackedState":
        rest = state.opt_state, state.step, state.key
        if is_loose:
            return cls(pack_apart(state.model), pack_apart(rest))
        return cls(pack_models(state.model), pack_rest(rest))

    def unpack(self) -> State:
        return State(self.model.unpack(), *self.rest.unpack())

    def fetch(self) -> State:
        return State(self.model.fetch(), *self.rest.fetch())

    @property
    def has_units(self) -> bool:
        """Whether a lone optimizer works in other units than the weights'."""
        layout = self.rest.layout
        return isinstance(layout.structure.unflatten(layout.slots)[0], InUnits)

    def fetch_step(self) -> int:
        """A lone member's number of updates, without fetching the optimizer's state."""
        return int(self.rest.fetch_leaf(-2))  # Only the key comes after it.


@dataclass(frozen=True)
class Packer:
    """The way between one engine's states and its `PackedState`s. No padding gets past it.

    With a `padding`, each state may be padded to any capacity or not at all, as its last call was.
    """

    placement: Placement
    padding: Padding | None

    def pack(self, state: State, capacity: int | None = None) -> PackedState:
        """From one on the host."""
        if self.padding and capacity:
            model, opt_state = self.padding.pad(state.model, state.opt_state, capacity)
            state = state._replace(model=model, opt_state=opt_state)
        packed: PackedState = self.placement.keep(PackedState.of(state))
        return packed

    def read(self, state: PackedState) -> State:
        """Wait for it, and give it on the host."""
        found = state.fetch()
        if self.padding and self.capacity_of(state):
            model, opt_state = self.padding.strip(found.model, found.opt_state)
            return found._replace(model=model, opt_state=opt_state)
        return found

    def models_in(self, state: PackedState) -> Packed:
        """Nothing is copied."""
        if self.padding and self.capacity_of(state):
            return Packed(state.model.arrays, self.padding.layout)
        return state.model

    def vectors_of(self, state: PackedState) -> list[AnyArray]:
        """Those of `models_in`, on the host. A net that is kept must not keep much padding."""
        vectors = state.model.on_host()
        if self.padding and (self.capacity_of(state) or 0) > 4 * self.padding.weights:
            return [read_only(vectors[0][: self.padding.weights])]
        return vectors

    def refilled(self, fresh: PackedState, each: Sequence[Arrays | None]) -> PackedState:
        """A state of the same layout, with the `flattened` state of each member that has one."""
        if capacity := self.capacity_of(fresh):
            return self.pack(filled(self.read(fresh), each[0] or {}), capacity)
        found, members = fresh.fetch(), []
        is_stacked = found.step.ndim > 0
        for i, arrays in enumerate(each):
            own = jax.tree.map(itemgetter(i), found) if is_stacked else found
            model, *rest = own if arrays is None else filled(own, arrays)
            members.append([*fresh.model.layout.join(model), *fresh.rest.layout.join(rest)])
        leaves = stack(members) if is_stacked else members[0]
        structure = jax.tree.structure(fresh)
        packed: PackedState = self.placement.keep(jax.tree.unflatten(structure, leaves))
        return packed

    def with_models(self, state: PackedState, models: PyTree) -> PackedState:
        padding, capacity = self.padding, self.capacity_of(state)
        packed = padding.packed(models, capacity) if padding and capacity else pack_models(models)
        return state._replace(model=self.placement.keep(packed))

    def capacity_of(self, state: PackedState) -> int | None:
        """None unless it is padded."""
        is_padded = self.padding and jax.tree_util.treedef_is_leaf(state.model.layout.structure)
        return len(state.model.arrays[0]) if is_padded else None

    def for_call(
        self,
        state: PackedState,
        work: Work,
        kernel: Kernel,
        rows: int,
        dropout: Mapping[int, Number],
    ) -> tuple[PackedState, Architecture | None]:
        """The state as suits that work on so many rows, and its architecture if it is then padded.

        The batches of steps may differ from one to the next, so their size decides no capacity.
        Scoring runs no optimizer, so any capacity does for it.
        """
        padding, now = self.padding, self.capacity_of(state)
        if padding is None or state.has_units:
            return state, None
        architecture = padding.architecture(kernel, rows, {} if work == "score" else dropout)
        wanted = (
            padding.capacity(1 if work in ("step", "steps") else rows) if architecture else None
        )
        if now == wanted or (now and wanted and work == "score"):
            return state, architecture
        return self.pack(self.read(state), wanted), architecture


def stack(trees: Sequence[PyTree]) -> PyTree:
    """One tree with a first axis of members. It is on the host, but for any random keys."""
    return jax.tree.map(lambda *own: (jnp if is_key(own[0]) else np).stack(own), *trees)


def flattened(tree: PyTree) -> Arrays:
    """One vector a dtype, which is the same whether a state is kept by layer or flat."""
    parts = defaultdict(list)
    for leaf in jax.tree.leaves(tree):
        numbers = np.ravel(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        parts[numbers.dtype.name].append(numbers)
    return {name: np.concatenate(vectors) for name, vectors in parts.items()}


def filled(like: PyTree, vectors: Arrays) -> PyTree:
    """A tree of these shapes, with the numbers of one that has been `flattened`."""
    left = dict(vectors)

    def take(leaf: AnyArray) -> AnyArray:
        """Cut the next leaf off the front of its dtype's vector."""
        if is_key(leaf):
            data = take(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        taken, left[leaf.dtype.name] = np.split(left[leaf.dtype.name], [leaf.size])
        return taken.reshape(leaf.shape)

    return jax.tree.map(take, like)
