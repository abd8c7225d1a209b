"""The functions that an engine compiles.

A caller's function may read values that have changed since it was last traced. So programs that
hold one belong to one trainer or call, and all others are shared by the trainers of their kind.
"""

import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mlpfit.base.types import PyTree
from mlpfit.core import loops, on_kernel, update
from mlpfit.core.model import without_scaler
from mlpfit.core.objectives import Supervised
from mlpfit.core.packing import Layout, Packed, pack
from mlpfit.core.rule import UpdateRule
from mlpfit.core.update import State
from mlpfit.core.weights import TreeUnits, pack_models
from mlpfit.kernel.library import XLA
from mlpfit.kernel.xla import PASSES, Kernel, explain_xla
from mlpfit.training.compiling import CompilerOptions, Program
from mlpfit.training.devices import Placement
from mlpfit.training.feed.schedule import UNROLL

Result = TypeVar("Result")
_MAX_SHARED_KINDS = 16
"""Traces are kept for this many combinations of architecture, loss and optimizer."""
_MAX_UNROLLED_WEIGHTS = 2**18
_cache_lock = threading.Lock()


class ProgramKey(NamedTuple):
    """All that a trainer's programs depend on, beside the shapes of their arguments."""

    rule: Layout
    """How the rule is made again from its numbers."""
    models: Layout
    """With this in the key, each architecture may keep code for its own `MAX_SHAPES` batches."""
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

    def fetch_step(self) -> int:
        """A lone member's number of updates, without fetching the optimizer's state."""
        return int(self.rest.fetch_leaf(-2))  # Only the key comes after it.


@jax.tree_util.register_static
class _StaticText(str):
    """Text that a compiled call can return."""


class ChunkResult(NamedTuple):
    """What a compiled call that trains gives back. Its arrays may still be being computed."""

    state: PackedState
    measured: Packed
    """The `StepStats`, and 1 if all stayed finite or else 0. As a float, it joins their array."""
    kernel: str = _StaticText(XLA)
    """What computed the layers. Only lowering tells, so each compiled program carries its own."""


class Programs:
    """The jitted functions for one kind of trainer. Each is compiled when it is first called.

    `stacked` programs run many members at once, each along the first axis of every array. A
    program takes the rule's numbers as a vector, and the rest of the rule is closed over.

    `train` runs a chunk of a fit, `step` the one batch of `Trainer.step`, and `steps` the chunk of
    `Trainer.step_many`. The last two also give the figures of each row.
    """

    def __init__(self, key: ProgramKey, scope: Hashable = None) -> None:
        """Programs with a `scope` of their own reuse no trace of a caller's function."""
        rule_layout, _, placement, stacked, kernel, unroll = key
        loop = loops.Loop(fixed=placement.needs_fixed_loops, stacked=stacked)
        # Each member has its own numbers, state, batches and rows. All share the context.
        over_data = (0, 0, 0, 0, None)

        def jit(
            function: Callable[..., Result],
            member_axes: int | tuple[int | None, ...] = 0,
            kernel: Kernel | None = None,
            **settings: Any,
        ) -> Program[Result]:
            if stacked:
                function = jax.vmap(function, in_axes=member_axes, axis_name=loops.MEMBERS)

            @wraps(function)
            def with_kernel(*arguments: PyTree) -> Result:
                with on_kernel.using(kernel):
                    return function(*arguments)

            return Program(with_kernel, sharding=placement.replicated, scope=scope, **settings)

        def rule_of(numbers: jax.Array) -> UpdateRule:
            stays_flat = kernel is not None or (placement.accelerated and not stacked)
            return replace(rule_layout.cut([numbers]), is_trainers=True, stays_flat=stays_flat)

        def start(
            numbers: jax.Array, models: Packed, key: jax.Array, units: TreeUnits
        ) -> PackedState:
            return PackedState.of(update.start(rule_of(numbers), models.unpack(), key, units))

        def train_once(
            rule: UpdateRule, state: State, *data: PyTree
        ) -> tuple[State, PyTree, PyTree]:
            state, stats = update.update(rule, state, *data)
            return state, stats, update.is_finite(state, stats.tallies["loss"])

        def with_kernel_in(text: str, result: ChunkResult) -> ChunkResult:
            if kernel and any(f"custom_call @{name}(" in text for name in PASSES):
                return result._replace(kernel=_StaticText(kernel.instruction_set))
            if kernel:
                explain_xla("the objective makes no call of a model that the kernel can compute")
            return result

        def training(
            updates: Callable[..., tuple[State, PyTree, PyTree]],
            kernel: Kernel | None,
            options: CompilerOptions | None = None,
        ) -> Program[ChunkResult]:
            def train(numbers: jax.Array, state: PackedState, *data: PyTree) -> ChunkResult:
                new, stats, finite = updates(rule_of(numbers), state.unpack(), *data)
                return ChunkResult(PackedState.of(new), pack([stats, finite.astype(jnp.float32)]))

            return jit(train, over_data, kernel, options=options, annotate=with_kernel_in)

        def score(numbers: jax.Array, state: PackedState, *data: PyTree) -> Packed:
            return pack(loops.score(rule_of(numbers), state.unpack(), *data, loop=loop))

        def select(chosen: jax.Array, new: PackedState, old: PackedState) -> PackedState:
            return jax.tree.map(partial(jnp.where, chosen), new, old)

        in_turn = partial(loops.train, loop=loop._replace(unroll=unroll))
        self.start = jit(start)
        self.train = training(in_turn, kernel, placement.loop_options)
        self.step = training(train_once, kernel.from_rest() if kernel else None)
        self.steps = training(partial(in_turn, by_row=True), kernel, placement.loop_options)
        self.score = jit(score, over_data, kernel, options=placement.loop_options)
        self.select = jit(select)
        self.unpack = jit(lambda packed: packed.unpack())
        # Its inputs have been scaled on the host, in float64.
        self.predict = Program(lambda model, x: without_scaler(model.unpack())(x))


OwnPrograms = dict[ProgramKey, Programs]
"""The programs that hold a caller's functions, as one trainer or one runner has traced them."""


def programs_for(
    rule: UpdateRule,
    models: Packed,
    placement: Placement,
    stacked: bool,
    kernel: Kernel | None,
    own: OwnPrograms | None = None,
) -> Programs:
    # An accelerator pays for each turn of a loop, so short steps are unrolled. Copies of a long one
    # would only slow compiling, unless the loop is fixed: then the host launches each turn.
    is_small = sum(array.size for array in models.arrays) <= _MAX_UNROLLED_WEIGHTS
    is_short = is_small and isinstance(rule.objective, Supervised)
    unroll = UNROLL if placement.accelerated and (is_short or placement.needs_fixed_loops) else 1
    numbers = jax.tree.map(np.asarray, rule)
    layout = Layout.of(numbers, [0] * len(jax.tree.leaves(numbers)))
    key = ProgramKey(layout, models.layout, placement, stacked, kernel, unroll)
    with _cache_lock:
        if not rule.has_callers_code:
            return _shared(key)
        own = {} if own is None else own
        if key not in own:
            own[key] = Programs(key, scope=object())
        return own[key]


_shared = lru_cache(maxsize=_MAX_SHARED_KINDS)(Programs)
