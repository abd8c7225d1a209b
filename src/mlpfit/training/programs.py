"""The functions that an engine compiles.

A caller's function may read values that have changed since it was last traced. So programs that
hold one belong to one trainer or call, and all others are shared by the trainers of their kind.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from mlpfit.base.types import AnyArray, PyTree, TreeStructure
from mlpfit.core import loops, update
from mlpfit.core.model import pack_models, without_scaler
from mlpfit.core.packing import Layout, Packed, pack
from mlpfit.core.route import Route
from mlpfit.core.rule import UpdateRule
from mlpfit.core.units import TreeUnits
from mlpfit.core.update import State
from mlpfit.kernel.choice import XLA, Kernel, explain_xla
from mlpfit.training.chunk_size import UNROLL
from mlpfit.training.compiling import Program
from mlpfit.training.feed.placement import Placement
from mlpfit.training.graphs import CapturedIfPossible, CompilerOptions

Result = TypeVar("Result")
_MAX_SHARED_KINDS = 16
"""Traces are kept for this many combinations of architecture, loss and optimizer."""
_MAX_UNROLLED_WEIGHTS = 2**18
_cache_lock = threading.Lock()


class Kind(NamedTuple):
    """All that a trainer's programs depend on, beside the shapes of their arguments."""

    rule_structure: TreeStructure
    layout: Layout
    """It is only here so that each architecture has its own allowance of batch sizes."""
    placement: Placement
    stacked: bool
    kernel: Kernel | None
    unroll: int


class PackedState(NamedTuple):
    """A `State` as it lies between calls. The model is apart, as it is often fetched alone."""

    model: Packed
    rest: Packed

    @classmethod
    def of(cls, state: State) -> "PackedState":
        return cls(pack_models(state.model), pack((state.opt_state, state.step, state.key)))

    def unpack(self) -> State:
        return State(self.model.unpack(), *self.rest.unpack())

    def fetch(self) -> State:
        return State(self.model.fetch(), *self.rest.fetch())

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
    program takes the rule's numbers as a vector, and the rest of the rule is closed over.
    """

    def __init__(self, kind: Kind, scope: Hashable = None) -> None:
        structure, _, placement, stacked, kernel, unroll = kind
        loop = loops.Loop(fixed=placement.needs_fixed_loops, stacked=stacked)
        # Each member has its own numbers, state, batches and rows. All share the context.
        over_data = (0, 0, 0, 0, None)

        def jit(
            function: Callable[..., Result],
            member_axes: int | tuple[int | None, ...] = 0,
            options: CompilerOptions | None = None,
        ) -> Callable[..., Result]:
            if stacked:
                function = jax.vmap(function, in_axes=member_axes, axis_name=loops.MEMBERS)
            program = partial(Program, function, sharding=placement.replicated, scope=scope)
            return CapturedIfPossible(program(options=options), program()) if options else program()

        def rule_of(numbers: jax.Array, kernel: Kernel | None) -> UpdateRule:
            return replace(
                structure.unflatten(numbers),
                is_trainers=True,
                stays_flat=kernel is not None or (placement.accelerated and not stacked),
                route=Route(kernel) if kernel else None,
            )

        def start(
            numbers: jax.Array, models: Packed, key: jax.Array, units: TreeUnits
        ) -> PackedState:
            return PackedState.of(update.start(rule_of(numbers, None), models.unpack(), key, units))

        def training(
            updates: Callable[..., loops.Trained],
            kernel: Kernel | None,
            options: CompilerOptions | None = None,
        ) -> Callable[..., ChunkResult]:
            def train(numbers: jax.Array, state: PackedState, *data: PyTree) -> ChunkResult:
                rule = rule_of(numbers, kernel)
                new, stats, finite = updates(rule, state.unpack(), *data)
                measured = pack([stats, finite.astype(jnp.float32)])
                return ChunkResult(PackedState.of(new), measured, _kernel_taken(rule.route))

            return jit(train, over_data, options)

        def score(numbers: jax.Array, state: PackedState, *data: PyTree) -> Packed:
            return pack(loops.score(rule_of(numbers, kernel), state.unpack(), *data, loop=loop))

        def select(chosen: jax.Array, new: PackedState, old: PackedState) -> PackedState:
            return jax.tree.map(partial(jnp.where, chosen), new, old)

        in_turn = partial(loops.train, loop=loop._replace(unroll=unroll))
        self.start = jit(start)
        self.train = training(in_turn, kernel, placement.loop_options)
        self.step = training(loops.train_once, kernel.from_rest() if kernel else None)
        self.steps = training(partial(in_turn, by_row=True), kernel, placement.loop_options)
        self.score = jit(score, over_data, placement.loop_options)
        self.select = jit(select)
        self.unpack = jit(lambda packed: packed.unpack())
        # Its inputs have been scaled on the host, in float64.
        self.predict = Program(lambda model, x: without_scaler(model.unpack())(x))


def _kernel_taken(route: Route | None) -> _Name:
    if route is None:
        return _Name(XLA)
    if not route.was_taken:
        explain_xla(route.obstacle)
        return _Name(XLA)
    return _Name(route.kernel.instruction_set)


OwnPrograms = dict[Kind, Programs]
"""Those that hold a caller's functions, as one trainer, sweep or table's fit has traced them."""
_of_this_call: ContextVar[OwnPrograms | None] = ContextVar("own_programs", default=None)


@contextmanager
def sharing(own: OwnPrograms) -> Iterator[None]:
    """A block whose new engines share their traces with those of other blocks that have `own`."""
    token = _of_this_call.set(own)
    try:
        yield
    finally:
        _of_this_call.reset(token)


def programs_for(
    rule: UpdateRule, models: Packed, placement: Placement, stacked: bool, kernel: Kernel | None
) -> Programs:
    unroll = _unroll(rule, models, placement)
    kind = Kind(jax.tree.structure(rule), models.layout, placement, stacked, kernel, unroll)
    with _cache_lock:
        if not rule.has_callers_code:
            return _shared(kind)
        own = _of_this_call.get()
        if own is None:
            own = {}
        if kind not in own:
            own[kind] = Programs(kind, scope=object())
        return own[kind]


def _unroll(rule: UpdateRule, models: Packed, placement: Placement) -> int:
    """Where a step is long beside the cost of a turn, copies of it would only slow compiling."""
    if not placement.accelerated:
        return 1
    if placement.needs_fixed_loops:  # Each turn is a launch.
        return UNROLL
    is_small = sum(array.size for array in models.arrays) <= _MAX_UNROLLED_WEIGHTS
    return UNROLL if is_small and rule.objective.has_one_net else 1


_shared = lru_cache(maxsize=_MAX_SHARED_KINDS)(Programs)
