"""Many steps in one compiled call.

`batches` holds arrays `(steps, batch, ...)`, or the numbers of their rows. `rows` `(steps,)` says
how many rows of each batch are real. Steps with no rows change nothing, so one compiled loop serves
any amount of data.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mlpfit.base.types import PyTree
from mlpfit.core.objectives import SCALED_LOSS, Batch, RowCount, StepStats, Tallies
from mlpfit.core.rule import UpdateRule
from mlpfit.core.update import State, assess, is_flat, update
from mlpfit.core.weights import pack_models
from mlpfit.kernel.gathering import InPlace, Numbered

Batches = Batch | Numbered
RowCounts = Int[Array, " steps"]
Body = Callable[[PyTree, Batch, RowCount], tuple[PyTree, PyTree]]
"""One step of a loop, from its carry to the next carry and a result."""
Index = int | np.int32 | Int[Array, ""]
_SoFar = tuple[PyTree, PyTree]
"""A loop's carry, and the results of its steps."""
_at = partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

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
        """The last carry, and the result of each step."""
        steps = self.over(body, batches, rows)
        if self.fixed:
            return steps.scan(carry, steps.data)
        so_far = carry, steps.blank(carry, len(rows))
        if self.stacked:
            ends = jnp.where(rows > 0, jnp.arange(len(rows)) + 1, 0)
            return steps.between(0, jax.lax.pmax(ends.max(), MEMBERS), so_far)
        if self.unroll > 1:
            return steps.between(0, jnp.count_nonzero(rows), so_far)
        # It looks for its end as it goes. To count would compile four more kernels.
        return jax.lax.while_loop(
            lambda now: (now[0] < len(rows)) & (_at(rows, now[0]) > 0),
            lambda now: (now[0] + 1, steps.one(*now)),
            (jnp.zeros((), int), so_far),
        )[1]

    def over(self, body: Body, batches: Batches, rows: RowCounts) -> "_Steps":
        if isinstance(batches, Numbered):
            body, batches = _gathering(body, batches.source), {"numbers": batches.numbers}
        if self.fixed or self.stacked:
            body = _sitting_out_empty_steps(body)
        # It is traced once, however many times it stands in the program.
        return _Steps(jax.jit(body, inline=True), (batches, rows), self.unroll)


class _Steps(NamedTuple):
    """A body with the data of all its steps, of which any stretch can be run."""

    body: Body
    data: tuple[Batch, RowCounts]
    unroll: int

    def take(self, i: Index, carry: PyTree) -> tuple[PyTree, PyTree]:
        return self.body(carry, *jax.tree.map(partial(_at, index=i), self.data))

    def blank(self, carry: PyTree, length: int) -> PyTree:
        """Room for the results of so many steps."""
        _, shapes = jax.eval_shape(lambda: self.take(0, carry))
        return jax.tree.map(lambda s: jnp.zeros((length, *s.shape), s.dtype), shapes)

    def one(self, i: Index, so_far: _SoFar) -> _SoFar:
        carry, result = self.take(i, so_far[0])
        return carry, _written(so_far[1], result, i)

    def scan(self, carry: PyTree, data: tuple[Batch, RowCounts]) -> tuple[PyTree, PyTree]:
        return jax.lax.scan(
            lambda carry, step: self.body(carry, *step), carry, data, unroll=self.unroll
        )

    def between(self, start: Index, stop: Index, so_far: _SoFar) -> _SoFar:
        """Run `unroll` steps at a time, and then those that are left over one by one."""
        unroll = self.unroll
        cut = partial(jax.lax.dynamic_slice_in_dim, slice_size=unroll, allow_negative_indices=False)

        def one_turn(turn: Array, so_far: _SoFar) -> _SoFar:
            first = start + turn * unroll
            data = jax.tree.map(partial(cut, start_index=first), self.data)
            carry, results = self.scan(so_far[0], data)
            return carry, _written(so_far[1], results, first)

        if not 1 < unroll <= len(self.data[1]):
            return jax.lax.fori_loop(start, stop, self.one, so_far)
        so_far = jax.lax.fori_loop(0, (stop - start) // unroll, one_turn, so_far)
        return jax.lax.fori_loop(stop - (stop - start) % unroll, stop, self.one, so_far)


@dataclass(frozen=True, eq=False)
class _Training:
    """The update as the body of a loop, which may carry the models as vectors."""

    rule: UpdateRule
    context: PyTree
    is_flat: bool
    by_row: bool = False

    def to_carry(self, state: State) -> State:
        return state._replace(model=pack_models(state.model)) if self.is_flat else state

    def from_carry(self, carry: State) -> State:
        return carry._replace(model=carry.model.unpack()) if self.is_flat else carry

    def __call__(self, carry: State, batch: Batch, rows: RowCount) -> tuple[State, StepStats]:
        state, stats = update(self.rule, self.from_carry(carry), batch, rows, self.context)
        return self.to_carry(state), stats if self.by_row else StepStats(stats.tallies, None)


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
    training = _Training(rule, context, is_flat(rule, state.model), by_row)
    carry, stats = loop.run(training, training.to_carry(state), batches, rows)
    return training.from_carry(carry), stats


class Epochs(NamedTuple):
    """Where epochs end among the steps of a call. The members of a stack share these numbers."""

    steps: Index
    first_end: Index
    """The steps after which the first epoch ends. They may be more than the call has."""
    length: Index
    patience: Index | None
    """None keeps no best state."""


class Best(NamedTuple):
    """The state with the lowest validation loss of a call."""

    state: State
    steps: Index
    """How many of the call's steps it has taken."""
    loss: Float[Array, ""]


def train_and_validate(
    rule: UpdateRule,
    state: State,
    batches: Batches,
    rows: RowCounts,
    context: PyTree,
    held_out: Sequence[tuple[Batches, RowCounts]],
    scoring: Sequence[tuple[Index, PyTree]],
    epochs: Epochs,
    *,
    loop: Loop,
) -> tuple[State, StepStats, list[Tallies], Best | None]:
    """`train`, which also scores all the `held_out` batches whenever an epoch ends.

    `scoring` has the number of steps and the context for each of those. Their tallies follow each
    other, epoch after epoch, in as much room as the training or the held-out batches have.
    """
    training = _Training(rule, context, is_flat(rule, state.model))
    updates, carry = loop.over(training, batches, rows), training.to_carry(state)

    def scored(context: PyTree, now: State, batch: Batch, rows: RowCount) -> tuple[Array, Tallies]:
        tallies = assess(rule, training.from_carry(now), batch, rows, context).tallies
        deciding = tallies[SCALED_LOSS if SCALED_LOSS in tallies else "loss"]
        return deciding * jnp.asarray(rows, jnp.float32), tallies

    passes = [
        Loop().over(partial(scored, own_context), *data)
        for data, (_, own_context) in zip(held_out, scoring, strict=True)
    ]

    def validate(
        steps: _Steps, count: Index, first: Index, carry: State, so_far: _SoFar
    ) -> tuple[Array, Tallies]:
        def one(i: Array, so_far: _SoFar) -> _SoFar:
            loss, tallies = steps.take(i, carry._replace(step=carry.step + i))  # As in `score`.
            # A member of a stack may have fewer batches than the others.
            loss = jnp.where(_at(steps.data[1], i) > 0, loss, 0)
            return so_far[0] + loss, _written(so_far[1], tallies, first + i)

        return jax.lax.fori_loop(0, count, one, so_far)

    def one_epoch(epoch: Array, so_far: tuple[_SoFar, list[Tallies], Best | None]) -> PyTree:
        trained, scores, best = so_far
        end = epochs.first_end + epoch * epochs.length
        start, stop = jnp.maximum(end - epochs.length, 0), jnp.minimum(end, epochs.steps)
        trained, loss, scores = updates.between(start, stop, trained), jnp.float32(0), [*scores]
        for i, (steps, (count, _)) in enumerate(zip(passes, scoring, strict=True)):
            wanted = jnp.where(stop == end, count, 0)
            loss, scores[i] = validate(steps, wanted, epoch * count, trained[0], (loss, scores[i]))
        if best and epochs.patience is not None:
            # Once patience has run out, the caller will not go on to a later epoch.
            waited = jnp.where(best.steps > 0, (end - best.steps) // epochs.length, 0)
            is_best = (
                (stop == end) & (loss < best.loss) & (waited <= jnp.maximum(epochs.patience, 1))
            )
            best = jax.tree.map(partial(jnp.where, is_best), Best(trained[0], end, loss), best)
        return trained, scores, best

    trained = carry, updates.blank(carry, len(rows))
    scores = [steps.blank(carry, max(len(rows), len(steps.data[1]))) for steps in passes]
    best = None if epochs.patience is None else Best(carry, jnp.int32(0), jnp.float32(jnp.inf))
    begun = (epochs.steps - epochs.first_end + 2 * epochs.length - 1) // epochs.length
    (carry, stats), scores, best = jax.lax.fori_loop(0, begun, one_epoch, (trained, scores, best))
    best = best and best._replace(state=training.from_carry(best.state))
    return training.from_carry(carry), stats, scores, best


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


def _written(results: PyTree, new: PyTree, index: Index) -> PyTree:
    """With the results of one step, or of several, at this place."""
    write = partial(jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
    return jax.tree.map(partial(write, index=index), results, new)
