"""The update step. Every way of training in this library compiles this one function.

Each objective takes a turn, in which the parts that it trains go down its gradient. A loss is one
objective that trains one part. A turn may also give new values to what is not trained. Then the
targets follow.
"""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int32, UInt32

from mlpfit.base.errors import InputError, quote
from mlpfit.base.imports import exported_from
from mlpfit.base.types import PyTree
from mlpfit.core import leaves, optimizers, resting, weights
from mlpfit.core.functions import blaming
from mlpfit.core.leaves import NewValues
from mlpfit.core.losses import DISTANCES, loss_name
from mlpfit.core.model import is_model, with_dropout, with_precision, with_scaling_of
from mlpfit.core.objectives import (
    SCALED_LOSS,
    Assessment,
    Batch,
    Part,
    RowCount,
    StepStats,
    Supervised,
    Tallies,
    figure_of,
    joint,
)
from mlpfit.core.on_kernel import joining
from mlpfit.core.packing import MAX_FLAT_WEIGHTS, Packed, pack_rest
from mlpfit.core.rule import Parts, Scheduled, UpdateRule, merged, of_part, target_of, with_targets
from mlpfit.core.settings import MATMUL_PRECISIONS
from mlpfit.core.weights import RAW, InUnits, Trainee, TreeUnits, params_of
from mlpfit.kernel.xla import all_finite
from mlpfit.net.polyak import between

Result = TypeVar("Result")
_Moved = tuple[Packed, PyTree, NewValues]
"""What a part's turn changes: its models, its optimizer's state, and any untrained leaves."""


@exported_from("mlpfit.core")
class State(NamedTuple):
    """All that one update hands to the next."""

    model: PyTree
    """A `Model`, or the tree of models and arrays that was given."""
    opt_state: PyTree
    """The optimizer's state."""
    step: Int32[Array, ""]
    """The number of updates made."""
    key: UInt32[Array, " 2"]
    """Key data, into which `step` is folded for dropout and for an objective's `key`."""


def start(
    rule: UpdateRule, models: PyTree, key_data: UInt32[Array, " 2"], units: TreeUnits = RAW
) -> State:
    """The state before the first update. `units` are those of the tree with its targets."""

    def as_array(leaf: object, place: str, is_trained: bool) -> Array:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise InputError(
                f"Found {quote(leaf)}, but the core trains models and arrays. Use net.to_flax()."
            )
        return jnp.array(leaf, jnp.float32 if is_trained or type(leaf) is float else None)

    models = with_targets(models, rule.targets)
    models = leaves.map_leaves(as_array, models, "model", rule.still_parts(models))
    if not jax.tree.leaves(params_of(models)):
        raise InputError(f"There is nothing to train in {quote(models)}.")
    rule.check_parts(models)
    step, parts, opt_states = jnp.zeros((), jnp.int32), rule.split(models), {}
    for part, own_units in _units_by_part(rule, models, units).items():
        trainee = Trainee(parts[part], own_units, opt_state=None)
        params = trainee.standard()
        with _optimizing(rule):
            opt_state = _optimizer(rule, part, step, models).init(params)
        optimizers.check_can_train(opt_state)
        trainee = replace(trainee, opt_state=opt_state, is_iterate=optimizers.iterates(opt_state))
        if trainee.is_iterate:
            weights.check_leave_updates_alone(trainee.models)
        opt_states[part] = trainee.stored_state()
    for part in rule.resting_parts(models):
        if resting.latest_of(part) in models:
            raise InputError(
                f"every cannot go with a part called {quote(resting.latest_of(part))}."
            )
        opt_states[resting.latest_of(part)] = resting.none_yet()
    if rule.schedules:
        check_rate_can_change(rule, models, rule.is_scheduled)
    return State(models, merged(opt_states), step, key_data)


def update(
    rule: UpdateRule, state: State, batch: Batch, rows: RowCount, context: PyTree
) -> tuple[State, StepStats]:
    """One step on the first `rows` rows of `batch`."""
    context, stats = with_precision(context, rule.precision), {}
    for part, objective in _turns(rule, state, batch, rows, context):
        moving = _trained(rule, state.model) if part is None else [part]
        state, stats[part] = _take_turn_or_rest(rule, state, objective, moving)
        if "lr" in rule.logged:
            named = [own for own in _reported(rule, moving) if of_part(rule.lr, own) is not None]
            rates = {figure_of(own, "lr"): _rate(rule, own, state.step) for own in named}
            stats[part] = _with_figures(stats[part], rates)
    return _move_targets(rule, state)._replace(step=optax.safe_increment(state.step)), joint(stats)


def assess(
    rule: UpdateRule, state: State, batch: Batch, rows: RowCount, context: PyTree
) -> StepStats:
    """The figures of the model as it predicts: in float32, with no dropout and no penalties."""
    models, context = leaves.in_evaluation_mode(weights.without_dropout((state.model, context)))
    stats, deviation = {}, _deviations_to_judge_by(rule, state, batch)
    with jax.default_matmul_precision("highest"), _joining_for_kernel(rule, models):
        for part, objective in _turns(rule, state, batch, rows, context):
            minimised, (stats[part], _) = objective(models, deviation=deviation)
    if deviation is not None:
        return _with_figures(stats[None], {SCALED_LOSS: minimised})
    return joint(stats)


def _deviations_to_judge_by(rule: UpdateRule, state: State, batch: Batch) -> Array | None:
    """Those of several targets, of which the largest alone would decide their loss in raw units."""
    objective = rule.objective
    if not isinstance(objective, Supervised) or not isinstance(state.opt_state, InUnits):
        return None
    is_weighed = loss_name(objective.loss) in DISTANCES and not objective.class_counts
    return state.opt_state.units.deviation if is_weighed and batch["y"][0].size > 1 else None


def _turns(
    rule: UpdateRule, state: State, batch: Batch, rows: RowCount, context: PyTree
) -> Iterator[tuple[Part, Callable[..., Assessment]]]:
    """The part of each objective, in their order, and that objective of the models in this step."""
    key = jax.random.fold_in(jax.random.wrap_key_data(state.key, impl="threefry2x32"), state.step)

    def objective(part: Part, turn: int, models: PyTree, **options: Any) -> Assessment:
        own_key = key if part is None else jax.random.fold_in(key, turn)  # Not while it rests.
        still = rule.still_parts(state.model) + rule.plain_parts(state.model)
        return rule.objective(part, models, batch, context, own_key, rows, still, **options)

    for turn, part in enumerate(rule.objective.parts):
        yield part, partial(objective, part, turn)


def _take_turn_or_rest(
    rule: UpdateRule, state: State, objective: Callable[..., Assessment], moving: Sequence[Part]
) -> tuple[State, StepStats]:
    """An objective of one part is not even computed while that part sits out."""
    part = moving[0]
    is_due = _is_due(rule, part, state.step) if len(moving) == 1 else None
    key, before = resting.latest_of(str(part)), jax.tree.leaves(state.model)

    def own(state: State, new: NewValues) -> _Moved:
        return weights.pack_models(state.model[part]), state.opt_state[part], new

    def turn() -> tuple[_Moved, StepStats]:
        moved, stats, new = _take_turn(rule, state, objective, moving)
        return own(moved, new), stats

    def unmoved(shapes: _Moved) -> _Moved:
        return own(state, {i: before[i] for i in shapes[2]})

    # A caller's state may have no room for the figures.
    if is_due is None or key not in _opt_states(rule, state):
        state, stats, new = _take_turn(rule, state, objective, moving)
    else:
        (models, opt_state, new), stats, latest = resting.turn_or_rest(
            is_due, state.opt_state[key], turn, unmoved
        )
        opt_states = state.opt_state | {part: opt_state, key: latest}
        state = state._replace(model=state.model | {part: models.unpack()}, opt_state=opt_states)
    if is_due is not None:  # It may have been computed only for its figures.
        new = {i: jnp.where(is_due, value, before[i]) for i, value in new.items()}
    return state._replace(model=leaves.with_values(state.model, new)), stats


def _take_turn(
    rule: UpdateRule, state: State, objective: Callable[..., Assessment], moving: Sequence[Part]
) -> tuple[State, StepStats, NewValues]:
    """Move some parts down the gradient of one objective. One that is not due is only measured."""
    models, opt_states = rule.split(state.model), _opt_states(rule, state)
    trainees = {part: Trainee.of(models[part], opt_states[part]) for part in moving}
    params = {part: trainee.standard() for part, trainee in trainees.items()}
    is_joined = _joins_models(rule, state.model)

    def loss_of(trials: Parts) -> Assessment:
        tried, penalties = dict(models), []
        for part, trainee in trainees.items():
            tried[part], own_penalties = trainee.tried(params[part], trials[part])
            penalties += own_penalties
        tree = with_precision(merged(tried), rule.precision)
        if rule.dropout:
            tree = with_dropout(tree, rule.dropout)
        with _joining_for_kernel(rule, state.model):
            loss, (stats, new) = objective(tree, deviation=trainees[moving[0]].units.deviation)
        tallies = {**stats.tallies, "loss": sum(penalties, start=stats.tallies["loss"])}
        return sum(penalties, start=loss), (stats._replace(tallies=tallies), new)

    with (
        jax.default_matmul_precision(MATMUL_PRECISIONS[rule.precision]),
        blaming("Taking the gradient of the loss or objective"),
    ):
        (loss, (stats, new)), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
    held = _held_parts(rule, state, new)
    grads = _with_parts(grads, optax.tree.zeros_like(held))
    if held and rule.every:
        new = _where_due(rule, state, new, held)
    clipped = _clipped(rule, grads)

    def descend(part: Part) -> tuple[PyTree, PyTree]:
        def value_fn(trial: PyTree) -> Float[Array, ""]:
            return loss_of(_with_parts(params | {part: trial}, held))[0]

        def grad_fn(trial: PyTree, _: int) -> PyTree:
            return _clipped(rule, {part: jax.grad(value_fn)(trial)})[part]

        trainee, grad = trainees[part], clipped[part]
        extras = {"value": loss, "grad": grad, "value_fn": value_fn, "grad_fn": grad_fn}
        flat = is_joined or is_flat(rule, trainee.raw)
        with _optimizing(rule):
            optimizer = _optimizer(rule, part, state.step, state.model)
            updates, opt_state = optimizer.update(grad, trainee.opt_state, params[part], **extras)
            moved = replace(trainee, models=trainee.updated(updates, flat), opt_state=opt_state)
            return moved.models_to_use(flat), moved.stored_state()

    new_models, new_opt_states = dict(models), dict(opt_states)
    for part in moving:
        new_models[part], new_opt_states[part] = _when(
            _is_due(rule, part, state.step),
            partial(descend, part),
            partial(tuple, [models[part], opt_states[part]]),
        )

    logged = {}
    if "grad_norm" in rule.logged:
        whole: Parts = {None: grads} if None in rule.objective.parts else {}
        each = {part: grads[part] for part in _reported(rule, moving) if part in grads}
        for part, own in (each | whole).items():
            logged[figure_of(part, "grad_norm")] = jnp.asarray(optax.tree.norm(own), jnp.float32)
    state = state._replace(model=merged(new_models), opt_state=merged(new_opt_states))
    return state, _with_figures(stats, logged), new


def _held_parts(rule: UpdateRule, state: State, new: NewValues) -> dict[str, PyTree]:
    """The bare arrays that an objective of the whole tree returns, and so does not train.

    Only tracing it shows them, so the optimizer has them already, and is given no gradient there.
    """
    plain = rule.plain_parts(state.model) if new else []
    held = [part for part in plain if part in leaves.parts_of(state.model, new).values()]
    if not held:
        return {}
    others = {p: own for p, own in state.model.items() if p not in [*held, *rule.target_names]}
    if not jax.tree.leaves(params_of(others)):
        raise InputError(f"The objective returns new values for {quote(held)}, so none is trained.")
    if weights.has_iterates(state.opt_state):
        raise InputError(
            f"The objective returns new values for {quote(held)}, but a schedule-free optimizer or "
            f"SAM keeps its own copy of all that the objective is for. {leaves.OWN_OBJECTIVES}"
        )
    return {part: state.model[part] for part in held}


def _where_due(rule: UpdateRule, state: State, new: NewValues, held: Collection[str]) -> NewValues:
    """The new values, but the old ones for each of these parts that sits this update out."""
    old, found = jax.tree.leaves(state.model), dict(new)
    for i, part in leaves.parts_of(state.model, new).items():
        if part in held and (is_due := _is_due(rule, part, state.step)) is not None:
            found[i] = jnp.where(is_due, new[i], old[i])
    return found


def _with_parts(parts: Parts, given: dict[str, PyTree]) -> Parts:
    """Some of what `UpdateRule.split` gives, with these parts of the tree in place of its own."""
    if given and None in parts:
        return {None: parts[None] | given}
    return {part: given.get(part, own) for part, own in parts.items()}  # type: ignore[arg-type]


def _reported(rule: UpdateRule, moving: Sequence[Part]) -> Sequence[Part]:
    """The parts that have figures of the update under their own names."""
    return moving if rule.is_divided_by_options else [None]


def _with_figures(stats: StepStats, of_update: Tallies) -> StepStats:
    for name in of_update.keys() & stats.tallies.keys():
        raise InputError(f"A metric is called {quote(name)}, as is a figure of the update.")
    return stats._replace(tallies=stats.tallies | of_update)


def _move_targets(rule: UpdateRule, state: State) -> State:
    is_joined = _joins_models(rule, state.model)

    def with_scaling(target: PyTree, online: PyTree) -> PyTree:
        return with_scaling_of(target, online) if is_model(target) else target

    def only_models(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda node: node if is_model(node) else None, tree, is_leaf=is_model)

    def moved(target: PyTree, online: PyTree, tau: Array) -> PyTree:
        def follow(old: PyTree, new: PyTree) -> PyTree:
            if is_model(old):
                return old
            is_float = jnp.issubdtype(old.dtype, jnp.floating)  # Counts and keys are copied.
            return between(old, new, tau).astype(old.dtype) if is_float else new

        models = only_models(target), only_models(online)
        mapped = weights.vectors_of(models[0]).map if is_joined else jax.tree.map
        new = mapped(partial(between, tau=tau), *map(params_of, models))
        return weights.with_params(jax.tree.map(follow, target, online, is_leaf=is_model), new)

    tree = state.model
    for part, tau in rule.targets.items():
        name = target_of(part)
        tree = tree | {name: jax.tree.map(with_scaling, tree[name], tree[part], is_leaf=is_model)}
        tree[name] = _when(
            _is_due(rule, name, state.step),
            partial(moved, tree[name], tree[part], jnp.asarray(tau, jnp.float32)),
            partial(tree.get, name),
        )
    return state._replace(model=tree)


def _optimizer(
    rule: UpdateRule, part: Part, step: Int32[Array, ""], tree: PyTree
) -> optax.GradientTransformationExtraArgs:
    """That of one part of the tree, at this step's rate."""
    models = rule.split(tree)[part]
    size = optax.tree.size(params_of(models))
    is_worth_joining = size > 0 and (size <= MAX_FLAT_WEIGHTS or _joins_models(rule, tree))
    lr = None if of_part(rule.lr, part) is None else _rate(rule, part, step)
    layout = weights.vectors_of(models) if is_worth_joining else None
    return optimizers.build(rule.optimizer_of(part), lr, layout, rule.arguments)


def _rate(rule: UpdateRule, part: Part, step: Int32[Array, ""]) -> Float[Array, ""]:
    given = of_part(rule.lr, part)
    with blaming("The schedule that was given as lr"):
        lr = jnp.asarray(given(step) if isinstance(given, Scheduled) else given, jnp.float32)
    if lr.shape != ():
        raise InputError(f"lr has shape {lr.shape}, but must be a single number.")
    return lr


def _clipped(rule: UpdateRule, grads: Parts) -> Parts:
    """One norm is for the whole gradient of an objective, and a dict of them for each part's."""

    def clip(tree: PyTree, norm: Array | None) -> PyTree:
        if norm is None:
            return tree
        return optax.clip_by_global_norm(norm).update(tree, optax.EmptyState())[0]

    if isinstance(rule.clip_norm, dict):
        return {part: clip(own, of_part(rule.clip_norm, part)) for part, own in grads.items()}
    return clip(grads, of_part(rule.clip_norm, None))


def _is_due(rule: UpdateRule, part: Part, step: Array) -> Bool[Array, ""] | None:
    """Whether a part moves in this update. None if it does in every one."""
    period = 1 if part is None else dict(rule.every).get(part, 1)
    return None if period == 1 else step % period == period - 1


def _when(
    condition: Array | None, then: Callable[[], Result], otherwise: Callable[[], Result]
) -> Result:
    return then() if condition is None else jax.lax.cond(condition, then, otherwise)


@contextmanager
def _optimizing(rule: UpdateRule) -> Iterator[None]:
    """A block that runs the optimizer's own code."""
    with (
        jax.default_matmul_precision(MATMUL_PRECISIONS[rule.precision]),
        jax.numpy_rank_promotion("allow"),
        blaming("optimizer"),
    ):
        yield


def _trained(rule: UpdateRule, tree: PyTree) -> Sequence[Part]:
    return rule.trained_parts(tree) or [None]


def _opt_states(rule: UpdateRule, state: State) -> Parts:
    if rule.is_divided and not isinstance(state.opt_state, dict):
        raise InputError("state has one optimizer state, but this learner has one for each part.")
    return state.opt_state if rule.is_divided else {None: state.opt_state}


def _units_by_part(rule: UpdateRule, tree: PyTree, units: TreeUnits) -> dict[Part, TreeUnits]:
    if rule.is_divided:
        return {part: units.of_parts(tree, [part]) for part in rule.trained_parts(tree)}
    return {None: units.of_parts(tree, rule.split(tree)[None]) if rule.targets else units}


def is_flat(rule: UpdateRule, tree: PyTree) -> bool:
    """Whether the kernel, the optimizer and the loop all treat these weights as vectors.

    Each cuts them into layers for the next to join again, and XLA drops both.
    """
    is_small = optax.tree.size(tree) <= MAX_FLAT_WEIGHTS
    return (rule.stays_flat and is_small) or _joins_models(rule, tree)


def _joins_models(rule: UpdateRule, tree: PyTree) -> bool:
    # A caller's `State` with one optimizer keeps the layout that it may have been stored in.
    return (rule.is_trainers or bool(rule.parts_named)) and weights.has_models_to_join(tree)


def _joining_for_kernel(rule: UpdateRule, tree: PyTree) -> AbstractContextManager[None]:
    if not rule.stays_flat:
        return joining(0)
    return joining(sys.maxsize if _joins_models(rule, tree) else MAX_FLAT_WEIGHTS)


def is_finite(
    state: State, losses: Float[Array, "*steps"], *, by_kernel: bool = False, is_loose: bool = False
) -> Bool[Array, ""]:
    """It can be told `by_kernel` if nothing is to transform the result, which spares compiling.

    The state `is_loose` if its arrays will not be packed.
    """

    def tiny_sum(vector: Array) -> Array:
        """Finite just if all elements are. It takes one kernel, and `isfinite(...).all()` four."""
        if len(vector) > 4 * MAX_FLAT_WEIGHTS:  # XLA would write a constant vector out in full.
            return (vector - vector).sum(dtype=jnp.float32)
        return jnp.dot(vector, jnp.full(len(vector), 2.0**-64, jnp.float32), precision="highest")

    # An overflown moment would freeze its weight in silence, so the optimizer's arrays count too.
    # Its scalars do not: some start at infinity, such as a best loss so far.
    moments = [leaf for leaf in jax.tree.leaves(state.opt_state) if jnp.ndim(leaf)]
    if is_loose:
        arrays = [losses, *jax.tree.leaves(state.model), *moments]
    else:  # They are joined as they will be for the next call, so XLA shares that work.
        arrays = [losses, *weights.pack_models(state.model).arrays, *pack_rest(moments).arrays]
    floats = [array for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact)]
    if by_kernel and all(array.dtype == jnp.float32 for array in floats):
        return all_finite(floats)
    return jnp.isfinite(sum(tiny_sum(array.ravel()) for array in floats))


def in_units(rule: UpdateRule, state: State, units: TreeUnits) -> State:
    """The state, with its optimizer going on in other units."""
    models, old = rule.split(state.model), _opt_states(rule, state)
    new = {
        part: replace(Trainee.of(models[part], old[part]), units=own).stored_state()
        for part, own in _units_by_part(rule, state.model, units).items()
    }
    return state._replace(opt_state=merged(old | new))


def with_evaluation_weights(rule: UpdateRule, state: State) -> State:
    """The state, with the models that go with each `Iterate` of its optimizer."""
    models = rule.split(state.model)
    for part in _trained(rule, state.model):
        opt_state = _opt_states(rule, state)[part]
        with _optimizing(rule):
            models[part] = Trainee.of(models[part], opt_state).models_to_use(flat=False)
    return state._replace(model=merged(models))


def check_rate_can_change(
    rule: UpdateRule, models: PyTree, changes: Callable[[Part], bool]
) -> None:
    """For each part whose rate `changes`."""
    with _optimizing(rule):
        for part in filter(changes, _trained(rule, models)):
            params = params_of(rule.split(models)[part])
            optimizers.check_follows_rate(rule.optimizer_of(part), params, rule.arguments)


def searches_line(rule: UpdateRule, models: PyTree) -> bool:
    """Whether an optimizer expects the same loss at every update, and so all the rows."""
    parts = rule.split(models)
    with jax.numpy_rank_promotion("allow"):
        return any(
            optimizers.searches_line(rule.optimizer_of(own), params_of(parts[own]), rule.arguments)
            for own in _trained(rule, models)
        )
