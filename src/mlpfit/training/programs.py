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

from mlpfit.base.types import AnyArray, PyTree
from mlpfit.core import loops, on_kernel, update
from mlpfit.core.model import without_scaler
from mlpfit.core.objectives import Supervised
from mlpfit.core.packing import Layout, Packed, pack
from mlpfit.core.rule import UpdateRule
from mlpfit.core.weights import RAW, TreeUnits
from mlpfit.kernel.library import XLA
from mlpfit.kernel.xla import Kernel, explain_xla, makes_pass
from mlpfit.training.compiling import CompilerOptions, Program
from mlpfit.training.devices import Placement
from mlpfit.training.feed.schedule import UNROLL
from mlpfit.training.states import PackedState

Result = TypeVar("Result")
_MAX_SHARED_KINDS = 16
"""Traces are kept for this many combinations of architecture, loss and optimizer."""
_MAX_UNROLLED_WEIGHTS = 2**18
_FOR_KERNEL: CompilerOptions = {"xla_cpu_prefer_vector_width": 512}
"""Where the processor has such vectors, an optimizer then takes two thirds of the time."""
_FOR_STEP = _FOR_KERNEL | {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
"""An agent's lone step then takes a sixth less time. Loops gain nothing from it."""
_cache_lock = threading.Lock()


class ProgramKey(NamedTuple):
    """All that a trainer's programs depend on, beside the shapes of their arguments."""

    rule: Layout
    """How the rule is made again from its numbers."""
    models: Hashable
    """Their layout, or the two ends of padded ones. With this in the key, each may keep code for
    its own `MAX_SHAPES` batches."""
    placement: Placement
    stacked: bool
    kernel: Kernel | None
    unroll: int
    is_loose: bool
    """Whether a state's arrays stay apart. A call is slower, but has fewer kernels to compile."""
    draws: bool
    """Whether an update is likely to draw random bits. Preparing for that takes a slow import."""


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
    scores: Packed | None = None
    """If the call has validated: the tallies of the held-out batches, and the steps of `best`."""
    best: PackedState | None = None
    """With `patience`, the state after the call's best epoch."""


class Programs:
    """The jitted functions for one kind of trainer. Each is compiled when it is first called.

    `stacked` programs run many members at once, each along the first axis of every array. A
    program takes the rule's numbers as a vector, and the rest of the rule is closed over.

    `train` runs a chunk of a fit, and `validate` does so and scores each epoch. `step` runs the one
    batch of `Trainer.step`, and `steps` the chunk of `Trainer.step_many`. Those two also give the
    figures of each row.
    """

    def __init__(self, key: ProgramKey, scope: Hashable = None) -> None:
        """Programs with a `scope` of their own reuse no trace of a caller's function."""
        rule_layout, _, placement, stacked, kernel, unroll, is_loose, draws = key
        loop = loops.Loop(fixed=placement.needs_fixed_loops, stacked=stacked)
        # Each member has its own numbers, state, batches and rows. All share the context.
        over_data = (0, 0, 0, 0, None)
        by_kernel = kernel is not None and not stacked
        is_finite = partial(update.is_finite, by_kernel=by_kernel, is_loose=is_loose)
        signature = rule_layout, placement.accelerated, loop, kernel, unroll, is_loose

        def jit(
            name: str,
            function: Callable[..., Result],
            member_axes: int | tuple[int | None, ...] = 0,
            kernel: Kernel | None = None,
            tuning: CompilerOptions = _FOR_KERNEL,
            **settings: Any,
        ) -> Program[Result]:
            if stacked:
                function = jax.vmap(function, in_axes=member_axes, axis_name=loops.MEMBERS)

            @wraps(function)
            def with_kernel(*arguments: PyTree) -> Result:
                with on_kernel.using(kernel):
                    return function(*arguments)

            return Program(
                with_kernel,
                sharding=placement.replicated,
                kernel=kernel,
                draws=draws,
                tuning=tuning if kernel else None,
                scope=scope,
                signature=None if scope else (name, *signature),
                **settings,
            )

        def rule_of(numbers: jax.Array) -> UpdateRule:
            stays_flat = kernel is not None or (placement.accelerated and not stacked)
            return replace(rule_layout.cut([numbers]), is_trainers=True, stays_flat=stays_flat)

        def start(
            numbers: jax.Array, models: Packed, key: jax.Array, units: TreeUnits
        ) -> PackedState:
            state = update.start(rule_of(numbers), models.unpack(), key, units)
            return PackedState.of(state, is_loose=is_loose)

        def with_kernel_in(text: str, result: ChunkResult) -> ChunkResult:
            if kernel and makes_pass(text):
                return result._replace(kernel=_StaticText(kernel.instruction_set))
            if kernel:
                explain_xla("the objective makes no call of a model that the kernel can compute")
            return result

        def training(
            name: str,
            updates: Callable[..., tuple[Any, ...]],
            kernel: Kernel | None,
            member_axes: tuple[int | None, ...] = over_data,
            **settings: Any,
        ) -> Program[ChunkResult]:
            def train(numbers: jax.Array, state: PackedState, *data: PyTree) -> ChunkResult:
                new, stats, *validated = updates(rule_of(numbers), state.unpack(), *data)
                # Once for all the steps, as NaN does not go away.
                finite = is_finite(new, stats.tallies["loss"]).astype(jnp.float32)
                result = ChunkResult(PackedState.of(new, is_loose=is_loose), pack([stats, finite]))
                if not validated:
                    return result
                tallies, best = validated
                return result._replace(
                    scores=pack([tallies, best and best.steps.astype(jnp.float32)]),
                    best=best and PackedState.of(best.state, is_loose=is_loose),
                )

            return jit(name, train, member_axes, kernel, annotate=with_kernel_in, **settings)

        def score(numbers: jax.Array, state: PackedState, *data: PyTree) -> Packed:
            return pack(loops.score(rule_of(numbers), state.unpack(), *data, loop=loop))

        def select(chosen: jax.Array, new: PackedState, old: PackedState) -> PackedState:
            return jax.tree.map(partial(jnp.where, chosen), new, old)

        in_turn = partial(loops.train, loop=loop._replace(unroll=unroll))
        by_row = partial(in_turn, by_row=True)
        self._rule_of, self._start = rule_of, start
        self._first_states: dict[Layout, tuple[Packed, float | None]] = {}
        self.start = jit("start", start)
        self.train = training("train", in_turn, kernel, loop_options=placement.loop_options)
        self.validate = training(
            "validate",
            partial(loops.train_and_validate, loop=loop._replace(unroll=unroll)),
            kernel,
            member_axes=(*over_data, 0, None, None),
            loop_options=placement.loop_options,
        )
        self.step = training("step", update.update, kernel and kernel.from_rest(), tuning=_FOR_STEP)
        self.steps = training("steps", by_row, kernel, loop_options=placement.loop_options)
        self.score = jit("score", score, over_data, kernel, loop_options=placement.loop_options)
        self.select = jit("select", select)
        self.unpack = jit("unpack", lambda packed: packed.unpack())
        # Its inputs have been scaled on the host, in float64.
        self.predict = Program(lambda model, x: without_scaler(model.unpack())(x))

    def start_on_host(self, numbers: AnyArray, models: Packed, key: AnyArray) -> PackedState:
        """What `start` gives with no units, for a rule that has a `first_moment`.

        All but the weights and the key are then constants, so only their shapes are traced.
        """
        if models.layout not in self._first_states:
            shapes = jax.eval_shape(self._start, numbers, models, key, RAW)
            self._first_states[models.layout] = shapes.rest, self._rule_of(numbers).first_moment
        rest, moment = self._first_states[models.layout]
        arrays = [
            np.full(own.shape, moment if own.dtype.kind == "f" else 0, own.dtype)
            for own in rest.arrays
        ]
        of_key = rest.layout.slots[-1]
        of_key.cut(arrays[of_key.vector])[:] = key
        return PackedState(models, Packed(tuple(arrays), rest.layout))


OwnPrograms = dict[ProgramKey, Programs]
"""The programs that hold a caller's functions, as one trainer or one runner has traced them."""


def programs_for(
    rule: UpdateRule,
    models: Hashable,
    weights: int,
    placement: Placement,
    stacked: bool,
    kernel: Kernel | None,
    own: OwnPrograms,
    *,
    takes_steps: bool,
    has_dropout: bool,
) -> Programs:
    # An accelerator pays for each turn of a loop, so short steps are unrolled. Copies of a long one
    # would only slow compiling, unless the loop is fixed: then the host launches each turn.
    is_small = weights <= _MAX_UNROLLED_WEIGHTS
    is_short = is_small and isinstance(rule.objective, Supervised)
    unroll = UNROLL if placement.accelerated and (is_short or placement.needs_fixed_loops) else 1
    numbers = jax.tree.map(np.asarray, rule)
    layout = Layout.of(numbers, [0] * len(jax.tree.leaves(numbers)))
    # An optimizer with a state for each array has the most to pack, and only a step gains by that.
    is_loose = not (takes_steps or stacked or placement.accelerated or rule.is_elementwise)
    draws = has_dropout or not isinstance(rule.objective, Supervised)
    key = ProgramKey(layout, models, placement, stacked, kernel, unroll, is_loose, draws)
    with _cache_lock:
        if not rule.has_callers_code:
            return _shared(key)
        if key not in own:
            own[key] = Programs(key, scope=object())
        return own[key]


_shared = lru_cache(maxsize=_MAX_SHARED_KINDS)(Programs)
