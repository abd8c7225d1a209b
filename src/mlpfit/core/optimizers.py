"""Optimizers by name, with TensorFlow.js's defaults, built from optax."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from mlpfit.base.checks import Check, below_one, flag, non_negative, positive, whole
from mlpfit.base.errors import InputError, quote
from mlpfit.base.functions import blaming, hashable
from mlpfit.base.types import ArrayLike, PyTree
from mlpfit.base.vocabulary import Spec, Vocabulary, name_of
from mlpfit.core import optimizer_kinds
from mlpfit.core.joining import Joining
from mlpfit.net.regularization import EPSILON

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
RATE_KEYS = ("lr", "learningRate", "learning_rate")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scheduled:
    """A schedule as a pytree. Its `numbers` are passed after the step, and are not compiled in."""

    function: Callable[..., ArrayLike] = field(metadata={"static": True})
    numbers: tuple[Number, ...] = ()

    def __call__(self, step: Array) -> ArrayLike:
        return self.function(step, *self.numbers)


@dataclass(frozen=True)
class Decaying:
    """A factory that also takes a `weight_decay`, which is not compiled in."""

    factory: Callable[..., Transformation]
    weight_decay: float

    def __call__(self, lr: Number) -> Transformation:
        return self.factory(lr, weight_decay=self.weight_decay)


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
    optimizer: Optimizer,
    lr: Number | None,
    joining: Joining | None,
    arguments: Mapping[str, Number],
) -> optax.GradientTransformationExtraArgs:
    """The transformation at a rate, and with further arguments, that may be traced."""
    if callable(optimizer):
        return _with_current_rate(partial(optimizer, **arguments), lr)
    if isinstance(optimizer, str | Mapping):
        built = OPTIMIZERS.bind(optimizer)(lr=lr, **arguments)
        # Ours treat every weight alike, so vectors will do, except to work the loss out again.
        if joining is not None and name_of(optimizer) != "lbfgs":
            built = joining.wrap(built)
    else:
        built = optimizer
    return optimizer_kinds.taking_what_it_needs(built)


def searches_line(optimizer: Optimizer, params: PyTree) -> bool:
    """Whether a parsed optimizer expects the same loss at every update, and so all the rows."""
    if isinstance(optimizer, str | Mapping):
        return name_of(optimizer) == "lbfgs"
    with blaming("optimizer"):
        state = jax.eval_shape(build(optimizer, FACTORY_LR, None, {}).init, params)
    return optimizer_kinds.searches_line(state)


def check_follows_rate(
    optimizer: Optimizer, params: PyTree, arguments: Mapping[str, Number]
) -> None:
    """Refuse a rate that changes, unless the optimizer reads its rate at each update."""
    if not callable(optimizer):
        return
    factory = partial(optimizer, **arguments)

    def init(lr: Number, params: PyTree) -> PyTree:
        return _made_by(factory, lr).init(params)

    def update(lr: Number, params: PyTree, state: PyTree) -> PyTree:
        extras = {"value": jnp.zeros(()), "grad": params, "value_fn": optax.tree.sum}
        extras["grad_fn"] = lambda trial, _: trial
        return _with_current_rate(factory, lr).update(params, state, params, **extras)[0]

    state = jax.eval_shape(init, FACTORY_LR, params)
    if not any(jax.tree.leaves(_depends_on_rate(update, params, state))):
        raise InputError(
            "lr cannot change or be a schedule, as this optimizer does not use it, or takes it "
            "only as the starting value of its own state."
        )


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


def _made_by(factory: Callable[..., Transformation], lr: Number | None) -> Transformation:
    with blaming("optimizer, which must take the rate as its argument,"):
        made = _as_transformation(factory(lr))
    if not isinstance(made, optax.GradientTransformation):
        raise InputError(f"optimizer returned {quote(made)}, not an optax transformation.")
    return optimizer_kinds.taking_what_it_needs(made)


def _with_current_rate(factory: Callable[..., Transformation], lr: Number | None) -> Transformation:
    """`optax.inject_hyperparams` reads the rate from its state, so it is put there each time."""
    made = _made_by(factory, lr)

    def is_injected(node: object) -> bool:
        return {"hyperparams", "inner_state"} <= set(getattr(node, "_fields", ()))

    def refresh(old: PyTree, new: PyTree, is_of_rate: PyTree) -> PyTree:
        if not is_injected(old):
            return old
        rates = {key: new.hyperparams[key] for key, flag in is_of_rate.hyperparams.items() if flag}
        inner = refresh_all(old.inner_state, new.inner_state, is_of_rate.inner_state)
        return old._replace(hyperparams=old.hyperparams | rates, inner_state=inner)

    def refresh_all(old: PyTree, new: PyTree, is_of_rate: PyTree) -> PyTree:
        return jax.tree.map(refresh, old, new, is_of_rate, is_leaf=is_injected)

    def update(grads: PyTree, state: PyTree, params: PyTree, **extras: object) -> PyTree:
        if any(map(is_injected, jax.tree.leaves(state, is_leaf=is_injected))):
            flags = _depends_on_rate(lambda lr: _made_by(factory, lr).init(params))
            state = refresh_all(state, made.init(params), flags)
        return made.update(grads, state, params, **extras)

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
