"""Many steps in one compiled call.

`batches` holds arrays `(steps, batch, ...)`, and `rows` `(steps,)` says how many rows of each
batch are real. Steps with no rows come last and change nothing, so one compiled loop serves any
amount of data.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mlpfit.base.types import PyTree
from mlpfit.core.model import pack_models
from mlpfit.core.objectives import Batch, RowCount, StepStats, Tallies
from mlpfit.core.rule import UpdateRule
from mlpfit.core.update import State, assess, is_finite, is_flat, update

RowCounts = Int[Array, " steps"]
Body = Callable[[PyTree, Batch, RowCount], tuple[PyTree, PyTree]]
"""One step of a loop, from its carry to the next carry and a result."""


class Trained(NamedTuple):
    """What some updates leave: the state, each one's stats, and whether all stayed finite."""

    state: State
    stats: StepStats
    finite: Bool[Array, ""]


def train_once(
    rule: UpdateRule, state: State, batch: Batch, rows: RowCount, context: PyTree
) -> Trained:
    state, stats = update(rule, state, batch, rows, context)
    return Trained(state, stats, is_finite(state, stats.tallies["loss"]))


def train(
    rule: UpdateRule,
    state: State,
    batches: Batch,
    rows: RowCounts,
    context: PyTree,
    *,
    fixed: bool,
    by_row: bool = False,
) -> Trained:
    """Update on each batch. `by_row` keeps the residuals, and the metrics that have one a row.

    Finiteness is checked once, at the end, as NaN does not go away.
    """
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

    loop = _fixed_loop if fixed else _counted_loop
    carry, stats = loop(body, to_carry(state), batches, rows)
    state = from_carry(carry)
    return Trained(state, stats, is_finite(state, stats.tallies["loss"]))


def score(
    rule: UpdateRule, state: State, batches: Batch, rows: RowCounts, context: PyTree, *, fixed: bool
) -> Tallies:
    """Assess each batch. The step is counted on, so that an objective gets a new key for each."""

    def body(step: Array, batch: Batch, rows: RowCount) -> tuple[Array, Tallies]:
        return step + 1, assess(rule, state._replace(step=step), batch, rows, context).tallies

    loop = _fixed_loop if fixed else _counted_loop
    _, tallies = loop(body, state.step, batches, rows)
    return tallies


def _counted_loop(
    body: Body, carry: PyTree, batches: Batch, rows: RowCounts
) -> tuple[PyTree, PyTree]:
    """Stop after the last real step. This is the CPU's loop."""
    # Traced once for the shapes of the results, and found in the cache inside the loop.
    body = jax.jit(body, inline=True)

    def call(carry: PyTree, i: Array) -> tuple[PyTree, PyTree]:
        batch, count = jax.tree.map(lambda values: _at(values, i), (batches, rows))
        return body(carry, batch, count)

    def advance(i: Array, so_far: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        carry, results = so_far
        carry, result = call(carry, i)
        return carry, jax.tree.map(lambda kept, new: _put(kept, new, i), results, result)

    _, shapes = jax.eval_shape(call, carry, 0)
    results = jax.tree.map(lambda s: jnp.zeros((len(rows), *s.shape), s.dtype), shapes)
    return jax.lax.fori_loop(0, jnp.count_nonzero(rows), advance, (carry, results))


def _fixed_loop(
    body: Body, carry: PyTree, batches: Batch, rows: RowCounts
) -> tuple[PyTree, PyTree]:
    """Run every step and drop what the empty ones did.

    A GPU runs a loop of known length by itself, but would wait for the host to test a bound.
    """

    def advance(carry: PyTree, step: tuple[Batch, Array]) -> tuple[PyTree, PyTree]:
        batch, count = step
        new, result = body(carry, batch, count)
        idle = (carry, jax.tree.map(jnp.zeros_like, result))
        return jax.tree.map(lambda a, b: jnp.where(count > 0, a, b), (new, result), idle)

    return jax.lax.scan(advance, carry, (batches, rows))


def _at(array: Array, i: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(array, i, keepdims=False, allow_negative_indices=False)


def _put(array: Array, value: Array, i: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(array, value, i, 0, allow_negative_indices=False)
