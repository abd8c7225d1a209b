"""`Learner`: the update step as a pure pair of `init` and `step`, for a caller's own loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from mlpfit.base import forks
from mlpfit.base.errors import InputError, quote
from mlpfit.base.imports import exported_from
from mlpfit.base.types import ArrayLike, PyTree
from mlpfit.core import settings
from mlpfit.core.functions import blaming
from mlpfit.core.leaves import check_unshared
from mlpfit.core.losses import Loss
from mlpfit.core.model import apart_from_caller, let_flax_serialize, with_nets_as_models
from mlpfit.core.nesting import flatten_fields
from mlpfit.core.objectives import ObjectiveFunction, batch_length
from mlpfit.core.optimizers import Number, Optimizer, Rate, with_weights_moved
from mlpfit.core.rule import (
    OrByPart,
    Scheduled,  # noqa: F401 (pickles of 0.1.0 look for it here)
    UpdateRule,
    functions_in,
)
from mlpfit.core.update import State, is_finite, start, update, with_evaluation_weights
from mlpfit.core.weights import has_iterates


@exported_from("mlpfit.core")
class Info(NamedTuple):
    """What an update reports. Loss, residuals and metrics are from before the update."""

    loss: Any
    """The batch's training loss."""
    residuals: Any
    """Prediction minus target, unweighted and shaped like `y`. None with an objective."""
    metrics: dict[str, Any]
    """Each metric, by name."""
    finite: Any
    """Whether the loss and the new state are free of NaN and infinity."""


@exported_from("mlpfit.core")
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Learner:
    """An optimizer and what it minimises, as a pair of pure functions. `learner` makes one.

    It is a pytree whose leaves are the rates, clipping norms and taus, so none is compiled in.
    """

    _rule: UpdateRule

    def init(self, model: PyTree, key: PRNGKeyArray) -> State:
        """Make the state before the first update. Its `model` has the parts that `targets` adds.

        Args:
            model: A `Model`, or a tree of models and arrays.
            key: The source of dropout's masks and of an objective's keys.
        """
        forks.claim_jax()
        let_flax_serialize()
        check_unshared(model, "model")
        with settings.for_tracing():
            with blaming("Drawing from key, which must be one that jax.random.key gives,"):
                key_data = jax.random.bits(key, (2,), jnp.uint32)
            return start(self._rule, jax.tree.map(apart_from_caller, model), key_data)

    def step(
        self, state: State, batch: Mapping[str, ArrayLike], context: PyTree = None
    ) -> tuple[State, Info]:
        """Make one update. Shapes are checked but values are not, so look at `info.finite`.

        Args:
            state: What `init` or the last step gave.
            batch: `"x"` and `"y"`, and optionally `"action"`, `"sample_weight"` and `"offset"`.
                For an objective, any fields.
            context: Passed on to the objective.
        """
        forks.claim_jax()
        if not isinstance(batch, Mapping):
            raise InputError(f"batch is {quote(batch)}, but must be a dict of arrays.")
        if not isinstance(state, State):
            raise InputError(f"state is {quote(state)}, but must be a State, as init gives.")
        with blaming("Reading context as a pytree"):
            context = jax.tree.map(apart_from_caller, with_nets_as_models(context))
        fields = {}
        for name, values in flatten_fields(batch).items():
            with blaming(f"Reading the field {name} as an array"):
                fields[name] = jnp.asarray(apart_from_caller(values))
        rule, rows = self._rule, batch_length(fields)
        with settings.for_tracing():
            if has_iterates(state.opt_state):
                # The caller may have changed the models, and the optimizer's copy has to follow.
                unedited = with_evaluation_weights(rule, state).model
                fresh = (start(rule, tree, state.key).opt_state for tree in (unedited, state.model))
                state = state._replace(opt_state=with_weights_moved(state.opt_state, *fresh))
            state, (tallies, residuals, by_row) = update(rule, state, fields, rows, context)
            # Figures are worked out for epochs of steps, so this is an epoch of one step.
            as_epoch = {name: tally[None, None] for name, tally in tallies.items()}
            figures = rule.objective.figures(as_epoch, jnp.full((1, 1), rows, jnp.float32))
            metrics = {name: values[0] for name, values in figures.items() if name != "loss"}
            loss = tallies["loss"]
            return state, Info(loss, residuals, metrics | (by_row or {}), is_finite(state, loss))

    def __reduce__(self) -> tuple[Callable[[], "Learner"], tuple[()], dict[str, Any]]:
        # `learner` would refuse numbers that `vmap` has stacked, so they are put in afterwards.
        options = self._rule.options()
        numbers: dict[str, Any] = {
            name: options.pop(name)
            for name in ("lr", "clip_norm", "targets")
            if name in options and not functions_in(options[name])
        }
        return partial(learner, **options), (), numbers

    def __setstate__(self, state: dict[str, Any]) -> None:
        if hasattr(self, "_rule"):
            rule = replace(self._rule, **state)
        else:  # A pickle of 0.1.0's has every field of the rule, under a private name.
            rule = UpdateRule(**{name.removeprefix("_"): value for name, value in state.items()})
        object.__setattr__(self, "_rule", rule)


@exported_from("mlpfit.core")
def learner(
    *,
    optimizer: OrByPart[Optimizer] = "adam",
    lr: OrByPart[Rate] | None = None,
    loss: Loss = "mse",
    metrics: Sequence[Loss] = (),
    objective: OrByPart[ObjectiveFunction] | None = None,
    clip_norm: OrByPart[Number] | None = None,
    targets: Mapping[str, Number] | None = None,
    every: Mapping[str, int] | None = None,
    precision: str = "highest",
) -> Learner:
    """Make the pure functions `init` and `step`, for use under your own `jit`, `scan` and `vmap`.

    The options are those of `Trainer`. Rates, clipping norms and taus may be traced.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import mlpfit
        >>> sgd = mlpfit.core.learner(optimizer="sgd", lr=0.1)
        >>> state = sgd.init(mlpfit.init([2, 1], seed=0).to_flax(), jax.random.key(0))
        >>> state, info = jax.jit(sgd.step)(state, {"x": jnp.ones((4, 2)), "y": jnp.ones(4)})
        >>> int(state.step), bool(info.finite)
        (1, True)
    """
    return Learner(UpdateRule.of(locals()))
