"""Many steps in one compiled call.

`batches` holds arrays `(steps, batch, ...)`, or the numbers of their rows. `rows` `(steps,)` says
how many rows of each batch are real. Steps with no rows change nothing, so one compiled loop serves
any amount of data.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mlpfit.base.types import PyTree
from mlpfit.core.objectives import Batch, RowCount, StepStats, Tallies
from mlpfit.core.rule import UpdateRule
from mlpfit.core.update import State, assess, is_flat, update
from mlpfit.core.weights import pack_models
from mlpfit.kernel.gathering import InPlace, Numbered

Batches = Batch | Numbered
RowCounts = Int[Array, " steps"]
Body = Callable[[PyTree, Batch, RowCount], tuple[PyTree, PyTree]]
"""One step of a loop, from its carry to the next carry and a result."""


MEMBERS = "members"
"""The name that `vmap` must give its axis around a `stacked` loop."""


class Loop(NamedTuple):
    """How the steps of a call are strung together."""

    fixed: bool = False
    """Whether it runs all its steps, so that nobody has to test a bound. If not, it ends after the
    last one that has rows."""
    unroll: int = 1
    """The steps in one turn. An accelerator pays for each turn as it does for several kernels."""
    stacked: bool = False
    """Whether many members share it. Only then may a step with no rows come before a real one."""

    def run(
        self, body: Body, carry: PyTree, batches: Batches, rows: RowCounts
    ) -> tuple[PyTree, PyTree]:
        if isinstance(batches, Numbered):
            body, batches = _gathering(body, batches.source), {"numbers": batches.numbers}
        if self.fixed or self.stacked:
            body = _sitting_out_empty_steps(body)
        # It is traced once, however many times it stands in the program.
        body = jax.jit(body, inline=True)
        if self.fixed:
            return _scan(body, carry, batches, rows, self.unroll)
        steps = None
        if self.stacked:
            ends = jnp.where(rows > 0, jnp.arange(len(rows)) + 1, 0)
            steps = jax.lax.pmax(ends.max(), MEMBERS)
        elif self.unroll > 1:
            steps = jnp.count_nonzero(rows)
        return _counted(body, carry, batches, rows, steps, self.unroll)


def train(
    rule: UpdateRule,
    state: State,
    batches: Batches,
    rows: RowCounts,
    context: PyTree,
    *,
    loop: Loop,
    by_row: bool = False,
) -> tuple[State, StepStats]:
    """Update on each batch. `by_row` keeps the residuals, and the metrics that have one a row."""
    flat = is_flat(rule, state.model)

    def to_carry(state: State) -> State:
        return state._replace(model=pack_models(state.model)) if flat else state

    def from_carry(carry: State) -> State:
        return carry._replace(model=carry.model.unpack()) if flat else carry

    def body(carry: State, batch: Batch, rows: RowCount) -> tuple[State, StepStats]:
        state, stats = update(rule, from_carry(carry), batch, rows, context)
        if not by_row:
            stats = StepStats(stats.tallies, None)
        return to_carry(state), stats

    carry, stats = loop.run(body, to_carry(state), batches, rows)
    return from_carry(carry), stats


def score(
    rule: UpdateRule,
    state: State,
    batches: Batches,
    rows: RowCounts,
    context: PyTree,
    *,
    loop: Loop,
) -> Tallies:
    """Assess each batch. The step is counted on, so that an objective gets a new key for each."""

    def body(step: Array, batch: Batch, rows: RowCount) -> tuple[Array, Tallies]:
        return step + 1, assess(rule, state._replace(step=step), batch, rows, context).tallies

    _, tallies = loop.run(body, state.step, batches, rows)
    return tallies


def _gathering(body: Body, source: InPlace) -> Body:
    return lambda carry, step, rows: body(carry, source.take(step["numbers"]), rows)


def _sitting_out_empty_steps(body: Body) -> Body:
    def masked(carry: PyTree, batch: Batch, rows: RowCount) -> tuple[PyTree, PyTree]:
        new, result = body(carry, batch, rows)
        idle = (carry, jax.tree.map(jnp.zeros_like, result))
        return jax.tree.map(lambda a, b: jnp.where(rows > 0, a, b), (new, result), idle)

    return masked


def _scan(
    body: Body, carry: PyTree, batches: Batch, rows: RowCounts, unroll: int
) -> tuple[PyTree, PyTree]:
    return jax.lax.scan(
        lambda carry, step: body(carry, *step), carry, (batches, rows), unroll=unroll
    )


def _counted(
    body: Body, carry: PyTree, batches: Batch, rows: RowCounts, steps: Array | None, unroll: int
) -> tuple[PyTree, PyTree]:
    """Run the first `steps`: `unroll` at a time, and then those that are left over one by one.

    With None, the loop looks for its end as it goes. To count would compile four more kernels.
    """
    lax, data = jax.lax, (batches, rows)
    at = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    stretch = partial(lax.dynamic_slice_in_dim, slice_size=unroll, allow_negative_indices=False)
    write = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)

    def one_step(i: Array, so_far: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        carry, result = body(so_far[0], *jax.tree.map(partial(at, index=i), data))
        return carry, jax.tree.map(partial(write, index=i), so_far[1], result)

    def one_turn(turn: Array, so_far: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        own_batches, own_rows = jax.tree.map(partial(stretch, start_index=turn * unroll), data)
        carry, result = _scan(body, so_far[0], own_batches, own_rows, unroll)
        return carry, jax.tree.map(partial(write, index=turn * unroll), so_far[1], result)

    _, shapes = jax.eval_shape(lambda: body(carry, *jax.tree.map(partial(at, index=0), data)))
    results = jax.tree.map(lambda s: jnp.zeros((len(rows), *s.shape), s.dtype), shapes)
    if steps is None:
        return lax.while_loop(
            lambda now: (now[0] < len(rows)) & (at(rows, now[0]) > 0),
            lambda now: (now[0] + 1, one_step(*now)),
            (jnp.zeros((), int), (carry, results)),
        )[1]
    if not 1 < unroll <= len(rows):
        return lax.fori_loop(0, steps, one_step, (carry, results))
    so_far = lax.fori_loop(0, steps // unroll, one_turn, (carry, results))
    return lax.fori_loop(steps - steps % unroll, steps, one_step, so_far)
