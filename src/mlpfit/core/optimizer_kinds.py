"""The optimizers of optax's that need more than gradients, or whose weights are not those to use.

Each is known by its state, which shows it however deep it lies in chains, masks and wrappers.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from optax import contrib

from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray, PyTree

_LINE_SEARCHES = (
    optax.ScaleByLBFGSState,
    optax.ScaleByZoomLinesearchState,
    optax.ScaleByBacktrackingLinesearchState,
)
_REFUSALS = {
    optax.LookaheadState: "optax.lookahead trains two copies of the weights, but a net has one",
    contrib.DifferentiallyPrivateAggregateState: (
        "dpsgd and differentially_private_aggregate need the gradient of each row, but would be "
        "given that of the batch, and so would keep nothing private"
    ),
}


class Iterate(NamedTuple):
    """The state of an optimizer that takes its gradients at other weights than those to use.

    The models then hold the weights to use, so nets, validation, targets and exports all see those.
    """

    weights: PyTree
    """Those that the optimizer moves, as the models' `params` are laid out."""
    state: PyTree


def has_own_iterate(state: PyTree) -> bool:
    return any(_states_with_iterates(state))


def evaluation_weights(state: PyTree, iterate: PyTree) -> PyTree:
    """A schedule-free optimizer's average, and SAM's weights before its step uphill."""
    weights = iterate
    for own in _states_with_iterates(state):
        if isinstance(own, contrib.SAMState):
            weights = _where_unmasked(_before_ascent, own, own.cache, weights)
        else:
            weights = _where_unmasked(_average, own, own.z, weights)
    return weights


def with_weights_moved(state: PyTree, before: PyTree, after: PyTree) -> PyTree:
    """The state for weights that a caller has changed, from fresh states for the old and the new.

    What differs between those two is a copy of the weights, which would pull them back.
    """

    def moved(now: AnyArray, before: AnyArray, after: AnyArray) -> AnyArray:
        if not jnp.issubdtype(now.dtype, jnp.floating):
            return now
        xp = now.__array_namespace__()
        return xp.where(before == after, now, after + (now - before))

    with np.errstate(invalid="ignore"):  # Some values start at infinity.
        return jax.tree.map(moved, state, before, after)


def has_iterates(opt_state: PyTree) -> bool:
    """Whether a `State`'s `opt_state` holds an `Iterate`."""
    return any(_states_in(opt_state, (Iterate,)))


def searches_line(state: PyTree) -> bool:
    """Whether the optimizer expects the same loss at every update."""
    return any(_states_in(state, _LINE_SEARCHES))


def check_can_train(state: PyTree) -> None:
    for kind, reason in _REFUSALS.items():
        for _ in _states_in(state, (kind,)):
            raise InputError(f"This optimizer cannot be used: {reason}.")


def taking_what_it_needs(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """One that can be offered `value`, `grad`, `value_fn` and `grad_fn`, whichever it takes.

    Not every optimizer passes over the keywords that it has no use for, as optax asks of them.
    """
    optimizer = optax.with_extra_args_support(optimizer)
    parameters = inspect.signature(optimizer.update).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def update(grads: PyTree, state: PyTree, params: PyTree, **offered: object) -> PyTree:
        if not takes_any:
            names = [name for name in offered if name in parameters]
        elif any(_states_in(state, (contrib.SAMState,))):
            names = ["grad_fn"]
        else:
            names = ["value", "grad", "value_fn"]
        extras = {name: offered[name] for name in names}
        if any(_states_in(state, (contrib.HutchinsonState,))):
            extras["obj_fn"] = offered["value_fn"]
        return optimizer.update(grads, state, params, **extras)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def _states_in(tree: PyTree, kinds: tuple[type, ...]) -> Iterator[PyTree]:
    """Each comes before those that it wraps."""
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds)):
        if isinstance(node, kinds):
            yield node
            yield from _states_in(tuple(node) if isinstance(node, tuple) else vars(node), kinds)


def _states_with_iterates(state: PyTree) -> list[PyTree]:
    """SAM in its opaque mode goes uphill and back within one update, and keeps no cache."""
    found = _states_in(state, (contrib.ScheduleFreeState, contrib.SAMState))
    return [own for own in found if not isinstance(own, contrib.SAMState) or own.cache is not None]


def _where_unmasked(
    function: Callable[..., jax.Array], state: PyTree, kept: PyTree, weights: PyTree
) -> PyTree:
    """`kept` is the state's copy of the weights. It has gaps if the optimizer has only some."""

    if isinstance(kept, jax.Array) and not isinstance(weights, jax.Array):  # `optax.flatten`
        kept = ravel_pytree(weights)[1](kept)

    def is_gap(node: object) -> bool:
        return isinstance(node, optax.MaskedNode)

    return jax.tree.map(
        lambda own, w: w if is_gap(own) else function(state, own, w), kept, weights, is_leaf=is_gap
    )


def _before_ascent(state: PyTree, cached: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.where(state.steps_since_sync == 0, weights, cached)


def _average(state: PyTree, z: jax.Array, weights: jax.Array) -> jax.Array:
    return contrib.schedule_free_eval_params(state._replace(z=z), weights)
