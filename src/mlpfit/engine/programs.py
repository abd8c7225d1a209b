"""The compiled functions, shared by all trainers of one kind and dropped when long unused."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from mlpfit.backend.packing import Layout, Packed, pack
from mlpfit.base.types import AnyArray, PyTree, TreeStructure
from mlpfit.core import loops, update
from mlpfit.core.model import pack_models, without_scaler
from mlpfit.core.route import Route
from mlpfit.core.rule import UpdateRule
from mlpfit.core.units import TreeUnits
from mlpfit.core.update import State
from mlpfit.data.placement import Placement
from mlpfit.kernel.choice import XLA, Kernel, explain_xla

Result = TypeVar("Result")
MAX_KINDS = 16
"""Compiled code is kept for this many combinations of architecture, objective and optimizer."""
_cache_lock = threading.Lock()


class PackedState(NamedTuple):
    """A `State` as it lies between calls. The model is apart, as it is often fetched alone."""

    model: Packed
    rest: Packed

    @classmethod
    def of(cls, state: State) -> "PackedState":
        return cls(pack_models(state.model), pack((state.opt_state, state.step, state.key)))

    def unpack(self) -> State:
        return State(self.model.unpack(), *self.rest.unpack())

    def fetch_step(self) -> AnyArray:
        return self.rest.fetch_leaf(-2)  # Only the key comes after it.


@jax.tree_util.register_static
class _Name(str):
    """Text that a compiled call can return."""


class ChunkResult(NamedTuple):
    """What a compiled call that trains gives back. Its arrays may still be being computed."""

    state: PackedState
    measured: Packed
    """The `StepStats`, and 1 if all stayed finite or else 0. As a float, it joins their array."""
    kernel: str
    """What computed the layers. Only tracing tells, so each compiled program carries its own."""


class Programs:
    """The jitted functions for one kind of trainer. Each is compiled when it is first called.

    `stacked` programs run many members at once, each along the first axis of every array. A
    program takes the rule's numbers as a vector. The rest of the rule is closed over, as JAX would
    keep the functions in an argument's structure alive for good.
    """

    def __init__(
        self, structure: TreeStructure, placement: Placement, stacked: bool, kernel: Kernel | None
    ) -> None:
        lock = threading.RLock()  # Threads that arrive together would each compile.
        fixed = placement.accelerated or stacked
        # Each member has its own numbers, state, batches and rows. All share the context.
        over_data = (0, 0, 0, 0, None)

        def jit(
            function: Callable[..., Result], member_axes: int | tuple[int | None, ...] = 0
        ) -> Callable[..., Result]:
            mapped = jax.vmap(function, in_axes=member_axes) if stacked else function
            compiled = jax.jit(mapped, out_shardings=placement.replicated)

            def call(*arguments: PyTree) -> Result:
                with lock:
                    return compiled(*arguments)

            return call

        def rule_of(numbers: jax.Array, kernel: Kernel | None) -> UpdateRule:
            route = Route(kernel) if kernel else None
            return replace(structure.unflatten(numbers), is_trainers=True, route=route)

        def start(
            numbers: jax.Array, models: Packed, key: jax.Array, units: TreeUnits
        ) -> PackedState:
            return PackedState.of(update.start(rule_of(numbers, None), models.unpack(), key, units))

        def training(
            loop: Callable[..., loops.Trained], kernel: Kernel | None
        ) -> Callable[..., ChunkResult]:
            def train(numbers: jax.Array, state: PackedState, *data: PyTree) -> ChunkResult:
                rule = rule_of(numbers, kernel)
                new, stats, finite = loop(rule, state.unpack(), *data)
                measured = pack([stats, finite.astype(jnp.float32)])
                return ChunkResult(PackedState.of(new), measured, _kernel_taken(rule.route))

            return jit(train, over_data)

        def score(numbers: jax.Array, state: PackedState, *data: PyTree) -> Packed:
            return pack(loops.score(rule_of(numbers, kernel), state.unpack(), *data, fixed=fixed))

        def select(chosen: jax.Array, new: PackedState, old: PackedState) -> PackedState:
            return jax.tree.map(partial(jnp.where, chosen), new, old)

        self.start = jit(start)
        self.train = training(partial(loops.train, fixed=fixed), kernel)
        self.step = training(loops.train_once, kernel.from_rest() if kernel else None)
        self.steps = training(partial(loops.train, fixed=fixed, by_row=True), kernel)
        self.score = jit(score, over_data)
        self.select = jit(select)
        self.unpack = jit(lambda packed: packed.unpack())
        # Its inputs have been scaled on the host, in float64.
        self.predict = jax.jit(lambda model, x: without_scaler(model.unpack())(x))


def _kernel_taken(route: Route | None) -> _Name:
    if route is None:
        return _Name(XLA)
    if not route.was_taken:
        explain_xla(route.obstacle)
        return _Name(XLA)
    return _Name(route.kernel.instruction_set)


def programs_for(
    rule: UpdateRule, models: Packed, placement: Placement, stacked: bool, kernel: Kernel | None
) -> Programs:
    with _cache_lock:
        return _cached(jax.tree.structure(rule), models.layout, placement, stacked, kernel)


@lru_cache(maxsize=MAX_KINDS)
def _cached(
    structure: TreeStructure,
    layout: Layout,
    placement: Placement,
    stacked: bool,
    kernel: Kernel | None,
) -> Programs:
    """`layout` is only part of the key, so that the code of an unused architecture is dropped."""
    return Programs(structure, placement, stacked, kernel)
