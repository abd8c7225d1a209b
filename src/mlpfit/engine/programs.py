"""The compiled functions, shared by all trainers of one kind and dropped when long unused."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mlpfit.core import learning, loops
from mlpfit.core.learning import Learner, State
from mlpfit.core.packing import Packed, pack
from mlpfit.core.route import Route
from mlpfit.data.placement import Placement
from mlpfit.kernel.choice import XLA, Kernel, explain_xla

MAX_KINDS = 16
_cache_lock = threading.Lock()


class PackedState(NamedTuple):
    """A `State` as it lies between calls. The model is apart, as it is often fetched alone."""

    model: Packed
    rest: Packed

    @classmethod
    def of(cls, state: State) -> "PackedState":
        return cls(pack(state.model), pack(state[1:]))

    def unpack(self) -> State:
        return State(self.model.unpack(), *self.rest.unpack())


@jax.tree_util.register_static
class _Name(str):
    """Text that a compiled call can return."""


class Outcome(NamedTuple):
    state: PackedState
    results: Packed
    """The `Report`, and 1 if all stayed finite or else 0. As a float, it joins their array."""
    kernel: str
    """What computed the layers. Only tracing tells, so each compiled program carries its own."""


class Programs:
    """`stacked` programs run many members at once, each along the first axis of every array.

    A program takes the learner's numbers as a vector. The rest of the learner is closed over, as
    JAX would keep the functions in an argument's structure alive for good.
    """

    def __init__(
        self, structure: Any, placement: Placement, stacked: bool, kernel: Kernel | None
    ) -> None:
        lock = threading.RLock()  # Threads that arrive together would each compile.

        def jit(function: Callable[..., Any], *axes: int | None) -> Callable[..., Any]:
            mapped = jax.vmap(function, in_axes=axes) if stacked else function
            compiled = jax.jit(mapped, out_shardings=placement.replicated)

            def call(*arguments: Any) -> Any:
                with lock:
                    return compiled(*arguments)

            return call

        def learner_of(numbers: jax.Array, kernel: Kernel | None) -> Learner:
            return replace(structure.unflatten(numbers), _route=kernel and Route(kernel))

        def start(numbers: jax.Array, models: Packed, key: jax.Array) -> PackedState:
            return PackedState.of(learning.start(learner_of(numbers, None), models.unpack(), key))

        def advancing(loop: Callable[..., Any], kernel: Kernel | None) -> Callable[..., Outcome]:
            def train(numbers: jax.Array, state: PackedState, *data: Any) -> Outcome:
                learner = learner_of(numbers, kernel)
                new, report, finite = loop(learner, state.unpack(), *data)
                results = pack([report, finite.astype(jnp.float32)])
                return Outcome(PackedState.of(new), results, _kernel_taken(learner._route))

            return jit(train, 0, 0, 0, 0, None)

        def score(numbers: jax.Array, state: PackedState, *data: Any) -> Packed:
            learner = learner_of(numbers, kernel)
            return pack(loops.score(learner, state.unpack(), *data, fixed=fixed))

        def select(chosen: jax.Array, new: PackedState, old: PackedState) -> PackedState:
            return jax.tree.map(partial(jnp.where, chosen), new, old)

        fixed = placement.accelerated or stacked
        self.start = jit(start, 0, 0, 0)
        self.train = advancing(partial(loops.train, fixed=fixed), kernel)
        self.step = advancing(loops.train_once, kernel and kernel.from_rest())
        self.steps = advancing(partial(loops.train, fixed=fixed, residuals=True), kernel)
        self.score = jit(score, 0, 0, 0, 0, None)
        self.select = jit(select, 0, 0, 0)
        self.unpack = jit(lambda packed: packed.unpack(), 0)
        self.predict = jax.jit(lambda model, x: model.unpack()(x))


def _kernel_taken(route: Route | None) -> _Name:
    if route and not route.was_taken:
        explain_xla(route.obstacle)
    return _Name(route.kernel.instruction_set if route and route.was_taken else XLA)


def programs_for(
    learner: Learner, models: Packed, placement: Placement, stacked: bool, kernel: Kernel | None
) -> Programs:
    with _cache_lock:
        return _cached(jax.tree.structure(learner), models.layout, placement, stacked, kernel)


@lru_cache(maxsize=MAX_KINDS)
def _cached(
    structure: Any, layout: Any, placement: Placement, stacked: bool, kernel: Kernel | None
) -> Programs:
    return Programs(structure, placement, stacked, kernel)
