"""The option `optimizer`: ours by name, with TensorFlow.js's defaults, and any of optax's.

Some of optax's need more than gradients, or keep other weights than those to use. Each of those is
known by its state, which shows it however deep it lies in chains, masks and wrappers.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float
from optax import contrib

from mlpfit.base.checks import (
    Check,
    Spec,
    Vocabulary,
    below_one,
    flag,
    name_of,
    non_negative,
    positive,
    whole,
)
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray, ArrayLike, PyTree
from mlpfit.core.functions import blaming, hashable, is_library_function
from mlpfit.core.packing import Layout
from mlpfit.net.dense import EPSILON

Transformation: TypeAlias = optax.GradientTransformation
Optimizer: TypeAlias = Spec | Callable[..., Transformation] | Transformation | optax.MultiSteps
"""A name with any arguments, an optax factory, or a ready optax transformation."""
Number = float | Float[Array, ""]
"""A float, or in the pure core a scalar that may be traced."""
Schedule = Callable[[Array], ArrayLike]
"""The rate, as a function of the number of updates made."""
Rate = Number | Schedule
"""A learning rate, fixed or scheduled."""
Rates = Rate | Mapping[str, Rate]
"""One for a whole tree, or one for each of its parts."""
FACTORY_LR = 0.001
_LEAST_EPSILON = 1e-30
"""Not far below this, float32 makes it 0."""
RATE_KEYS = ("lr", "learningRate", "learning_rate")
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
_line_searchers: dict[object, bool] = {}
"""What `searches_line` has found of the libraries' factories. A table asks for each member."""


def unless_traced(check: Check) -> Callable[[Number, str], Number]:
    return lambda value, name: value if isinstance(value, jax.core.Tracer) else check(value, name)


def _unless_zero(momentum: Number) -> Number | None:
    """None saves the optimizer a state. One that is traced has to keep it."""
    return momentum if isinstance(momentum, jax.core.Tracer) or momentum else None


def sgd(*, lr: float = 0.01, momentum: float = 0.0, nesterov: bool = False) -> Transformation:
    if nesterov and _unless_zero(momentum) is None:
        raise InputError("optimizer.nesterov needs a momentum above 0.")
    return optax.sgd(lr, _unless_zero(momentum), nesterov)


def momentum(*, lr: float = 0.01, momentum: float = 0.9, nesterov: bool = False) -> Transformation:
    return optax.sgd(lr, momentum, nesterov)


def adagrad(
    *, lr: float = 0.01, initial_accumulator_value: float = 0.1, epsilon: float = EPSILON
) -> Transformation:
    return optax.adagrad(lr, initial_accumulator_value, epsilon)


def adadelta(*, lr: float = 1.0, rho: float = 0.95, epsilon: float = EPSILON) -> Transformation:
    return optax.adadelta(lr, rho, epsilon)


def adam(
    *, lr: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = EPSILON
) -> Transformation:
    return optax.adam(lr, beta1, beta2, epsilon)


def adamw(
    *,
    lr: float = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = EPSILON,
    weight_decay: float = 1e-4,
) -> Transformation:
    return optax.adamw(lr, beta1, beta2, epsilon, weight_decay=weight_decay)


def adamax(
    *,
    lr: float = 0.002,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = EPSILON,
    decay: float = 0.0,
) -> Transformation:
    return optax.adamax(lambda step: lr / (1 + decay * step), beta1, beta2, epsilon)


def rmsprop(
    *,
    lr: float = 0.001,
    decay: float = 0.9,
    momentum: float = 0.0,
    epsilon: float = EPSILON,
    centered: bool = False,
) -> Transformation:
    unless_traced(below_one)(decay, "optimizer.decay")
    return optax.rmsprop(lr, decay, epsilon, centered=centered, momentum=_unless_zero(momentum))


def clipped_rmsprop(
    *,
    lr: float = 0.01,
    decay: float = 0.999,
    epsilon: float = 1e-8,
    clip_value: float = 5.0,
    regularization_strength: float = 1e-6,
) -> Transformation:
    """brain.js's default. No chain of optax's has it: its mean square is of unclipped gradients."""
    unless_traced(below_one)(decay, "optimizer.decay")

    def update(grads: PyTree, squares: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        squares = optax.tree.update_moment(grads, squares, decay, 2)

        def change(g: Array, v: Array, w: Array) -> Array:
            step = lr * jnp.clip(g, -clip_value, clip_value) * jax.lax.rsqrt(v + epsilon)
            return -step - regularization_strength * w

        return jax.tree.map(change, grads, squares, params), squares

    return Transformation(optax.tree.zeros_like, update)


def lbfgs(*, lr: float = 1.0, memory_size: int = 20) -> Transformation:
    """With a line search, whose first try is `lr` times the step. It needs whole-data batches."""
    return optax.lbfgs(lr, memory_size)


_FUNCTIONS: list[Callable[..., Transformation]] = [
    sgd,
    momentum,
    adagrad,
    adadelta,
    adam,
    adamw,
    adamax,
    rmsprop,
    clipped_rmsprop,
    lbfgs,
]
OPTIMIZERS = Vocabulary(
    {function.__name__: function for function in _FUNCTIONS},
    aliases=dict.fromkeys(["brainjs", "momentumRootMeanSquaredPropagation"], "clipped_rmsprop"),
    checks={
        **dict.fromkeys(["lr", "decay", "initial_accumulator_value"], non_negative),
        **dict.fromkeys(["weight_decay", "regularization_strength"], non_negative),
        **dict.fromkeys(["momentum", "rho", "beta1", "beta2"], below_one),
        **dict.fromkeys(["nesterov", "centered"], flag),
        "epsilon": non_negative,
        "clip_value": positive,
        "memory_size": whole,
    },
    argument_aliases={
        "learningRate": "lr",
        "history_size": "memory_size",
        "useNesterov": "nesterov",
        "b1": "beta1",
        "b2": "beta2",
        "eps": "epsilon",
        "smoothEps": "epsilon",
        "decayRate": "decay",
    },
)


def parse_optimizer(optimizer: Optimizer, lr: Rates | None) -> tuple[Optimizer, Rates | None]:
    """The optimizer without its rate, and the rate, which is None for a ready transformation."""
    optimizer = _as_transformation(optimizer)
    if isinstance(optimizer, optax.GradientTransformation):
        if lr is not None:
            raise InputError(
                "lr cannot be set, as the optimizer is a ready transformation with its own rate. "
                "Pass a name, or a factory such as optax.adamw."
            )
        return optimizer, None
    if callable(optimizer):
        _check_takes_rate(optimizer)
        return hashable(optimizer), _default_rate(optimizer) if lr is None else lr
    arguments = {}
    if isinstance(optimizer, Mapping):
        # A schedule may stand where the number does, so the rate is taken out before the checks.
        arguments = dict(optimizer)
        for key in RATE_KEYS:
            if key not in optimizer:
                continue
            if lr is not None:
                raise InputError(f"The rate is given twice: as lr and as the optimizer's {key}.")
            lr = arguments.pop(key)
    spec = OPTIMIZERS.parse(arguments or optimizer, "optimizer")
    if isinstance(spec, Mapping) and "lr" in spec:
        raise InputError("The optimizer's rate must be spelt lr, learning_rate or learningRate.")
    return spec, OPTIMIZERS.arguments(spec)["lr"] if lr is None else lr


def build(
    optimizer: Optimizer, lr: Number | None, layout: Layout | None, arguments: Mapping[str, Number]
) -> optax.GradientTransformationExtraArgs:
    """The transformation at a rate, and with further arguments, that may be traced.

    With a `layout`, one of ours runs on those vectors, as it treats every weight alike.
    """
    if callable(optimizer):
        return _from_factory(partial(optimizer, **arguments), lr)
    if not isinstance(optimizer, str | Mapping):
        return _taking_what_it_needs(optimizer)
    inner = OPTIMIZERS.bind(optimizer)(lr=lr, **arguments)
    if layout is None or not is_elementwise(optimizer):  # A line search needs the layers.
        return _taking_what_it_needs(inner)

    def join(tree: PyTree) -> PyTree:
        vectors = layout.join(tree)
        return vectors[0] if len(vectors) == 1 else vectors  # As stored states have them.

    def update(grads: PyTree, state: PyTree, params: PyTree, **_: object) -> tuple[PyTree, PyTree]:
        updates, state = inner.update(join(grads), state, join(params))
        return layout.cut(jax.tree.leaves(updates)), state

    return optax.GradientTransformationExtraArgs(lambda params: inner.init(join(params)), update)


def has_own_rate(optimizer: object) -> bool:
    """Whether it is a ready transformation, or a name with a rate among its arguments."""
    if isinstance(optimizer, Mapping):
        return not optimizer.keys().isdisjoint(RATE_KEYS)
    return hasattr(optimizer, "update")


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether a parsed optimizer is one of ours that treats every weight alike and by itself."""
    return isinstance(optimizer, str | Mapping) and name_of(optimizer) != "lbfgs"


def first_moment(optimizer: Optimizer) -> float | None:
    """What every float in its state starts at, if it `is_elementwise`. Counts start at 0."""
    if not isinstance(optimizer, str | Mapping) or not is_elementwise(optimizer):
        return None
    return float(OPTIMIZERS.arguments(optimizer).get("initial_accumulator_value", 0))


def can_take_zeros(optimizer: Spec) -> bool:
    """Whether one that `is_elementwise` stays finite where the gradient is always 0."""
    return bool(OPTIMIZERS.arguments(optimizer).get("epsilon", 1) >= _LEAST_EPSILON)


def searches_line(optimizer: Optimizer, params: PyTree, arguments: Mapping[str, Number]) -> bool:
    """Whether a parsed optimizer expects the same loss at every update, and so all the rows."""
    if isinstance(optimizer, str | Mapping):
        return name_of(optimizer) == "lbfgs"
    is_known = callable(optimizer) and is_library_function(optimizer)
    if is_known and optimizer in _line_searchers:
        return _line_searchers[optimizer]
    with blaming("optimizer"):
        state = jax.eval_shape(build(optimizer, FACTORY_LR, None, arguments).init, params)
    searches = any(_states_in(state, _LINE_SEARCHES))
    if is_known:
        _line_searchers[optimizer] = searches
    return searches


def check_follows_rate(
    optimizer: Optimizer, params: PyTree, arguments: Mapping[str, Number]
) -> None:
    """Refuse a rate that changes, unless the optimizer reads its rate at each update."""
    if not callable(optimizer):
        return

    def update(lr: Number, params: PyTree, state: PyTree) -> PyTree:
        extras = {"value": jnp.zeros(()), "grad": params, "value_fn": optax.tree.sum}
        extras["grad_fn"] = lambda trial, _: trial
        return build(optimizer, lr, None, arguments).update(params, state, params, **extras)[0]

    state = jax.eval_shape(build(optimizer, FACTORY_LR, None, arguments).init, params)
    if not any(jax.tree.leaves(_depends_on_rate(update, params, state))):
        raise InputError(
            "lr cannot change or be a schedule, as this optimizer does not use it, or takes it "
            "only as the starting value of its own state."
        )


def check_can_train(state: PyTree) -> None:
    for kind, reason in _REFUSALS.items():
        for _ in _states_in(state, (kind,)):
            raise InputError(f"This optimizer cannot be used: {reason}.")


def iterates(state: PyTree) -> bool:
    """Whether the optimizer takes its gradients at other weights than those to use."""
    return any(_states_with_iterates(state))


def evaluation_weights(state: PyTree, iterate: PyTree) -> PyTree:
    """A schedule-free optimizer's average, and SAM's weights before its step uphill."""

    def is_masked(node: object) -> bool:
        return isinstance(node, optax.MaskedNode)

    def to_use(own: PyTree, kept: PyTree, w: Array) -> Array:
        if is_masked(kept):  # The optimizer has only some of the weights.
            return w
        if isinstance(own, contrib.SAMState):
            return jnp.where(own.steps_since_sync == 0, w, kept)
        return contrib.schedule_free_eval_params(own._replace(z=kept), w)

    weights = iterate
    for own in _states_with_iterates(state):
        kept = own.cache if isinstance(own, contrib.SAMState) else own.z
        if isinstance(kept, jax.Array) and not isinstance(weights, jax.Array):  # `optax.flatten`
            kept = ravel_pytree(weights)[1](kept)
        weights = jax.tree.map(partial(to_use, own), kept, weights, is_leaf=is_masked)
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


def _default_rate(factory: Callable[..., Transformation]) -> float:
    """The factory's own, if it has one. Those that find their rate, as Prodigy does, expect 1."""
    if getattr(factory, "func", factory) in (optax.lbfgs, optax.adadelta):  # Their None means 1.
        return 1.0
    defaults = [each.default for each in inspect.signature(factory).parameters.values()]
    return defaults[0] if defaults and type(defaults[0]) is float else FACTORY_LR


def _check_takes_rate(factory: Callable[..., Transformation]) -> None:
    """optax also has parts, such as `scale_by_adam`, whose first argument is something else."""
    if inspect.isfunction(factory) and factory.__module__.startswith("optax."):
        first = next(iter(inspect.signature(factory).parameters), "lr")
        if not any(word in first for word in ("rate", "step_size", "lr", "args")):
            raise InputError(
                f"optimizer is {factory.__name__}, whose first argument is {first} and not the "
                "rate. Pass a function of the rate, or a ready transformation."
            )


def _as_transformation(optimizer: Optimizer) -> Optimizer:
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optimizer


def _from_factory(factory: Callable[..., Transformation], lr: Number | None) -> Transformation:
    def make(lr: Number | None) -> Transformation:
        with blaming("optimizer, which must take the rate as its argument,"):
            made = _as_transformation(factory(lr))
        if not isinstance(made, optax.GradientTransformation):
            raise InputError(f"optimizer returned {quote(made)}, not an optax transformation.")
        return _taking_what_it_needs(made)

    def is_injected(node: object) -> bool:
        return {"hyperparams", "inner_state"} <= set(getattr(node, "_fields", ()))

    def with_rates(old: PyTree, new: PyTree, is_rate: PyTree) -> PyTree:
        if not is_injected(old):
            return old
        rates = {key: new.hyperparams[key] for key, flag in is_rate.hyperparams.items() if flag}
        inner_states = old.inner_state, new.inner_state, is_rate.inner_state
        inner = jax.tree.map(with_rates, *inner_states, is_leaf=is_injected)
        return old._replace(hyperparams=old.hyperparams | rates, inner_state=inner)

    def update(grads: PyTree, state: PyTree, params: PyTree, **extras: object) -> PyTree:
        # `optax.inject_hyperparams` reads its arguments from its state, and would keep the first
        # rate for ever. So the rate is put there. The others stay, as a caller may have set them.
        if any(map(is_injected, jax.tree.leaves(state, is_leaf=is_injected))):
            is_rate = _depends_on_rate(lambda lr: make(lr).init(params))
            state = jax.tree.map(with_rates, state, made.init(params), is_rate, is_leaf=is_injected)
        return made.update(grads, state, params, **extras)

    made = make(lr)
    return optax.GradientTransformationExtraArgs(made.init, update)


def _depends_on_rate(function: Callable[..., PyTree], *others: PyTree) -> PyTree:
    """For each array of `function(lr, *others)`, whether `lr` goes into it."""
    rate = jax.ShapeDtypeStruct((), jnp.float32)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(rate, *others)
    reached = {id(traced.jaxpr.invars[0])}
    for step in traced.jaxpr.eqns:
        if not reached.isdisjoint(map(id, step.invars)):
            reached.update(map(id, step.outvars))
    flags = [id(result) in reached for result in traced.jaxpr.outvars]
    return jax.tree.unflatten(jax.tree.structure(shapes), flags)


def _taking_what_it_needs(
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
