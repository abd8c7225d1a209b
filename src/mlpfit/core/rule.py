"""`UpdateRule`: the options that decide an update, checked, and the parts of a tree that they name.

A part is a top key of a dict of nets. A rule has one optimizer state for each part that it trains,
or a single state for all but the targets. That whole is then treated as one part, named None.
"""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import jax
from jaxtyping import Array

from mlpfit.base import checks
from mlpfit.base.checks import Check, choice, name_of, spec_to_json
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import ArrayLike, PyTree
from mlpfit.core.functions import hashable, is_library_function
from mlpfit.core.leaves import OWN_OBJECTIVES, is_plain, weights_in
from mlpfit.core.losses import Loss, parse_loss
from mlpfit.core.metrics import parse_metrics
from mlpfit.core.objectives import OF_UPDATE, Custom, Objective, Part, Supervised
from mlpfit.core.optimizers import (
    OPTIMIZERS,
    Number,
    Optimizer,
    Rate,
    first_moment,
    has_own_rate,
    is_elementwise,
    parse_optimizer,
    unless_traced,
)
from mlpfit.core.settings import MATMUL_PRECISIONS
from mlpfit.net.names import NO_ENCODING, Encoding

Value = TypeVar("Value")
OrByPart: TypeAlias = Value | Mapping[str, Value]
"""One value for the whole tree, or one for each of some of its parts."""
Parts = dict[Part, PyTree]
UPDATE_OPTIONS: dict[str, Any] = {
    "optimizer": "adam",
    "lr": None,
    "loss": "mse",
    "metrics": (),
    "objective": None,
    "clip_norm": None,
    "targets": None,
    "every": None,
    "precision": "highest",
}
"""The options of an update. `Trainer`, `fit_many` and `learner` have them all."""
_MOST_UPDATES = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scheduled:
    """A schedule as a pytree. Its `numbers` are given to it as keywords, and not compiled in."""

    function: Callable[..., ArrayLike] = field(metadata={"static": True})
    numbers: Mapping[str, Number] = field(default_factory=dict)

    def __call__(self, step: Array) -> ArrayLike:
        return self.function(step, **dict(self.numbers))


@dataclass(frozen=True)
class _OptimizersByPart:
    """A dict would not do as a static field, and a tuple could be a ready transformation."""

    pairs: tuple[tuple[str, Optimizer], ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class UpdateRule:
    """An optimizer and what it minimises: a trainer's or a `Learner`'s options, checked.

    It is a pytree whose leaves are its numbers, so none of those is compiled in.
    """

    lr: OrByPart[Number | Scheduled] | None
    """None if the optimizer has a rate of its own. A dict leaves out the parts that have."""
    clip_norm: OrByPart[Number] | None
    optimizer: Optimizer | _OptimizersByPart = field(metadata={"static": True})
    objective: Objective
    precision: str = field(metadata={"static": True})
    targets: dict[str, Number] = field(default_factory=dict)
    """The tau of each part that a target follows."""
    dropout: dict[int, Number] = field(default_factory=dict)
    """The rate of each layer of a lone model, where these have been taken out of its layers."""
    arguments: dict[str, Number] = field(default_factory=dict)
    """Keywords for an optimizer that is named or is a factory, beside its rate."""
    every: tuple[tuple[str, int], ...] = field(default=(), metadata={"static": True})
    logged: tuple[str, ...] = field(default=(), metadata={"static": True})
    """The figures of `OF_UPDATE` that were asked for."""
    is_trainers: bool = field(default=False, metadata={"static": True})
    """Whether it is a trainer's, whose state no caller holds, and so may be laid out at will."""
    stays_flat: bool = field(default=False, metadata={"static": True})
    """Whether a small net stays one vector from step to step, and so is updated by one kernel."""
    was_divided: bool = field(default=False, metadata={"static": True})
    """Whether a reset has given each part an optimizer state of its own, where no option does."""

    @classmethod
    def of(cls, given: Mapping[str, Any], encoding: Encoding = NO_ENCODING) -> "UpdateRule":
        """Check a call's arguments that are in `UPDATE_OPTIONS`. `encoding` is a lone net's."""
        options = UPDATE_OPTIONS | dict(given)
        is_tree = options["objective"] is not None
        parse = _parse_by_part if is_tree and is_by_part(options["optimizer"]) else parse_optimizer
        optimizer, lr = parse(options["optimizer"], options["lr"])
        logged, others = _logged(options["metrics"])
        loss, metrics = parse_loss(options["loss"]), parse_metrics(others)
        # Only metrics depend on the positive class, so nets without any share compiled code.
        positives = encoding.positives if metrics else ()
        objective: Objective = Supervised(loss, metrics, encoding.class_counts, positives)
        if is_tree:
            if loss != "mean_squared_error" or metrics:
                raise InputError(
                    "objective replaces loss and metrics: have it return its metrics. Only "
                    f"{' and '.join(map(repr, OF_UPDATE))} can be named beside it."
                )
            found = _one_or_by_part(checks.function, options["objective"], "objective")
            by_part = found if isinstance(found, dict) else {None: found}
            objective = Custom(tuple(by_part), tuple(map(hashable, by_part.values())))
        if lr is None and "lr" in logged:
            raise InputError("metrics has 'lr', but a ready transformation does not tell its rate.")
        rule = cls(
            lr=None if lr is None else _one_or_by_part(_rate, lr, "lr"),
            clip_norm=_clip_norm(options["clip_norm"]),
            optimizer=optimizer,
            objective=objective,
            precision=choice(options["precision"], "precision", MATMUL_PRECISIONS),
            targets=_by_part(unless_traced(checks.proportion), options["targets"], "targets"),
            every=tuple(sorted(_by_part(_period, options["every"], "every").items())),
            logged=logged,
        )
        if not is_tree and rule.parts_named:
            option = next(iter(rule.parts_named))
            raise InputError(f"{option} names parts of a tree, which only an objective trains.")
        return rule

    def options(self) -> dict[str, Any]:
        """The options that give this rule."""
        optimizers = {part: spec_to_json(own) for part, own in self.optimizers.items()}
        options: dict[str, Any] = {
            "optimizer": optimizers.get(None, optimizers),
            "lr": self.lr_as_given,
            "clip_norm": self.clip_norm,
            "precision": self.precision,
            **self.objective.options(),
        }
        if self.logged:
            options["metrics"] = [*options.get("metrics", ()), *self.logged]
        if self.targets:
            options["targets"] = self.targets
        if self.every:
            options["every"] = dict(self.every)
        return options

    @property
    def optimizers(self) -> dict[Part, Optimizer]:
        """That of each part, or the one for all under None."""
        own = self.optimizer
        return dict(own.pairs) if isinstance(own, _OptimizersByPart) else {None: own}

    def optimizer_of(self, part: Part) -> Optimizer:
        each = self.optimizers
        return each[None if None in each else part]

    @property
    def is_elementwise(self) -> bool:
        """Whether every optimizer is one of ours that treats each weight alike and by itself."""
        return all(map(is_elementwise, self.optimizers.values()))

    @property
    def first_moment(self) -> float | None:
        """What every float in the optimizers' states starts at, if that is known to be alike."""
        moments = set(map(first_moment, self.optimizers.values()))
        return moments.pop() if len(moments) == 1 else None

    @property
    def lr_as_given(self) -> Any:
        """The rate or the schedule, or a dict of them, or None."""

        def as_given(rate: object) -> object:
            if not isinstance(rate, Scheduled):
                return rate
            function, numbers = rate.function, rate.numbers
            return jax.tree_util.Partial(function, **numbers) if numbers else function

        if isinstance(self.lr, dict):
            return {part: as_given(rate) for part, rate in self.lr.items()}
        return as_given(self.lr)

    @property
    def schedules(self) -> list[Scheduled]:
        rates = self.lr.values() if isinstance(self.lr, dict) else [self.lr]
        return [rate for rate in rates if isinstance(rate, Scheduled)]

    def is_scheduled(self, part: Part) -> bool:
        return isinstance(of_part(self.lr, part), Scheduled)

    @property
    def has_callers_code(self) -> bool:
        """Whether it holds a function whose result may depend on more than its arguments."""
        schedules = [schedule.function for schedule in self.schedules]
        code = (list(self.optimizers.values()), schedules, self.objective.options())
        return not all(map(is_library_function, functions_in(code)))

    def with_lr(self, lr: OrByPart[Rate], trained_parts: Sequence[str]) -> "UpdateRule":
        """The rule with a new rate for all, or new rates for some of its `trained_parts`."""
        new = _one_or_by_part(_rate, lr, "lr")
        for part, optimizer in self.optimizers.items():
            if part is None or of_part(new, part) is not None:
                _parse_of_part(part, optimizer, lr)  # It refuses a rate that it cannot take.
        if not isinstance(new, dict):
            return replace(
                self, lr=dict.fromkeys(self.lr, new) if isinstance(self.lr, dict) else new
            )
        if not self.is_divided_by_options:
            raise InputError(
                "lr cannot be set by part, as this trainer has one optimizer for its whole tree. "
                "Give it rates by part from the start."
            )
        check_names("lr", new, trained_parts, "part that is trained")
        old: Any = self.lr if isinstance(self.lr, dict) else dict.fromkeys(trained_parts, self.lr)
        return replace(self, lr=old | new)

    def with_numbers_as_data(self) -> "UpdateRule":
        """The same rule, with more of its optimizer's numbers among its `arguments`.

        Those are a named optimizer's weight decay, and the keywords of a `Partial` of our own.
        """
        optimizer, numbers = _split_partial(self.optimizer)
        if isinstance(optimizer, str | Mapping):
            arguments = OPTIMIZERS.arguments(optimizer)
            if "weight_decay" in arguments:
                numbers = {"weight_decay": arguments.pop("weight_decay")}
                optimizer = OPTIMIZERS.parse({"name": name_of(optimizer), **arguments}, "optimizer")
        return replace(self, optimizer=optimizer, arguments=numbers | self.arguments)

    @property
    def parts_named(self) -> dict[str, list[str]]:
        """For each option that is given by part, its keys."""
        given = {
            "objective": {part: 0 for part in self.objective.parts if part is not None},
            "optimizer": {part: 0 for part in self.optimizers if part is not None},
            "lr": self.lr,
            "clip_norm": self.clip_norm,
            "targets": self.targets,
            "every": dict(self.every),
        }
        return {name: list(v) for name, v in given.items() if isinstance(v, dict) and v}

    @property
    def target_names(self) -> list[str]:
        return list(map(target_of, self.targets))

    @property
    def is_divided(self) -> bool:
        """Whether each part has an optimizer state of its own."""
        return self.was_divided or self.is_divided_by_options

    @property
    def is_divided_by_options(self) -> bool:
        """Targets alone do not call for it."""
        named = self.parts_named
        has_turns = not set(named.get("every", ())) <= set(self.target_names)
        return has_turns or bool(named.keys() - {"targets", "every"})

    def trained_parts(self, tree: PyTree) -> list[str]:
        """Those with an optimizer state of their own, in order. Empty unless it `is_divided`."""
        if not self.is_divided:
            return []
        if parts := self.parts_named.get("objective"):
            return parts
        others = self.target_names + self.still_parts(tree)
        return [part for part in sorted(tree) if part not in others]

    def resting_parts(self, tree: PyTree) -> list[str]:
        """Those whose objective trains nothing else, and so rests while they sit updates out."""
        trained, periods = self.trained_parts(tree), dict(self.every)
        is_shared = None in self.objective.parts and len(trained) > 1
        return [] if is_shared else [part for part in trained if periods.get(part, 1) > 1]

    def still_parts(self, tree: PyTree) -> list[str]:
        """Those that nothing trains, as they have no objective or no weights, and their targets."""
        if type(tree) is not dict:
            return []

        def is_still(part: str) -> bool:
            if None not in self.objective.parts:
                return part not in self.objective.parts
            own = {part: tree[part]}
            return bool(jax.tree.leaves(own)) and not jax.tree.leaves(weights_in(own))

        still = [part for part in tree if part not in self.target_names and is_still(part)]
        return still + [target_of(part) for part in still if part in self.targets]

    def plain_parts(self, tree: PyTree) -> list[str]:
        """Bare arrays under an objective of the whole tree, which trains them or returns them."""
        if type(tree) is not dict or None not in self.objective.parts:
            return []
        return [p for p in tree if p not in self.target_names and is_plain({p: tree[p]})]

    def split(self, tree: PyTree) -> Parts:
        """The tree by part. Unless it `is_divided`, all but the targets is the part None."""
        if self.is_divided:
            return dict(tree)
        if not self.targets:
            return {None: tree}
        targets: Parts = {name: tree[name] for name in self.target_names}
        return {None: {name: own for name, own in tree.items() if name not in targets}, **targets}

    def check_parts(self, tree: PyTree) -> None:
        """Refuse options that do not fit a tree, which has its targets already."""
        named = self.parts_named
        for option, keys in named.items():
            check_names(option, keys, _parts_in(tree, option))
        trained, targets = self.trained_parts(tree), self.target_names
        for part in set(trained) & set(targets):
            raise InputError(f"{quote(part)} is a target, so it cannot have an objective.")
        for option in "optimizer", "lr", "clip_norm":
            check_names(option, named.get(option, ()), trained, "part that is trained")
        check_names("every", named.get("every", ()), trained + targets, "part that moves")
        for part in trained:
            advice = f"Give one for each of {quote(trained)}, or one for all."
            if part in self.plain_parts(tree):
                advice += f" Or is it not to be trained? {OWN_OBJECTIVES}"
            if part not in named.get("optimizer", trained):
                raise InputError(f"optimizer has none for {quote(part)}. {advice}")
            if part not in named.get("lr", trained) and not has_own_rate(self.optimizer_of(part)):
                raise InputError(f"lr has no rate for {quote(part)}. {advice}")
            if "objective" in named and not jax.tree.leaves(weights_in({part: tree[part]})):
                raise InputError(f"There is nothing to train in the part {quote(part)}.")
        for part, target in zip(self.targets, targets, strict=True):
            shapes = [jax.tree.map(jax.numpy.shape, tree[name]) for name in (part, target)]
            if jax.tree.flatten(shapes[0]) != jax.tree.flatten(shapes[1]):
                raise InputError(
                    f"The tree has a part {quote(target)} already, which cannot be the target of "
                    f"{quote(part)}, as their layers or shapes differ. Leave it out, to get a copy."
                )


def is_by_part(optimizer: object) -> bool:
    """Whether the option `optimizer` is a dict by part, and not a name with its arguments."""
    return isinstance(optimizer, Mapping) and "name" not in optimizer


def merged(parts: Parts) -> PyTree:
    """The tree that `UpdateRule.split` took apart."""
    if parts.keys() == {None}:
        return parts[None]
    return parts.get(None, {}) | {name: own for name, own in parts.items() if name is not None}


def of_part(option: OrByPart[Value] | None, part: Part) -> Any:
    """An option's value for one part. It is None if the option leaves that part out."""
    return option.get(part) if isinstance(option, dict) else option


def target_of(part: str) -> str:
    return f"{part}_target"


def with_targets(tree: PyTree, followed: Collection[str]) -> PyTree:
    """The tree with a copy of each followed part, unless it has that target already."""
    if not followed:
        return tree
    check_names("targets", followed, _parts_in(tree, "targets"))
    return {target_of(part): tree[part] for part in followed} | tree


def functions_in(option: object) -> list[Callable[..., Any]]:
    """The code in one of `UpdateRule.options`. An option without any is data."""
    return list(filter(callable, jax.tree.leaves(option, is_leaf=callable)))


def _parts_in(tree: PyTree, option: str) -> list[str]:
    if type(tree) is not dict:
        raise InputError(
            f"{option} names parts of the tree, so that must be a plain dict such as "
            f"{{'actor': ..., 'critic': ...}}, but it is {quote(tree)}."
        )
    return sorted(tree)


def check_names(
    option: str, given: Iterable[str], known: Sequence[str], what: str = "part of the tree"
) -> None:
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(str(name)[:100], list(map(str, known)), n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise InputError(
                f"{option} has the key {quote(name)}, which is no {what}.{hint} "
                f"Accepted: {', '.join(map(quote, known))}."
            )


def _by_part(check: Check, given: object, option: str) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError(
            f"{option} is {quote(given)}, but must be a dict whose keys are the names of parts."
        )
    return {str(name): check(value, f"{option}[{quote(name)}]") for name, value in given.items()}


def _one_or_by_part(check: Check, given: object, option: str) -> Any:
    if not isinstance(given, Mapping):
        return check(given, option)
    if not given:
        raise InputError(f"{option} is an empty dict, but must name at least one part.")
    return _by_part(check, given, option)


def _parse_by_part(given: Any, lr: Any) -> tuple[_OptimizersByPart, dict[str, Any] | None]:
    """The optimizers without their rates, and the rate of each part that takes one."""
    each = _one_or_by_part(lambda value, _: value, given, "optimizer")
    rates, lr_of_each = dict(lr) if isinstance(lr, Mapping) else {}, {}
    for part, own in each.items():
        each[part], rate = _parse_of_part(part, own, rates.get(part) if rates else lr)
        # A dict of rates must name every part that has none of its own.
        if rate is not None and (has_own_rate(own) or not rates):
            lr_of_each[part] = rate
    return _OptimizersByPart(tuple(sorted(each.items()))), rates | lr_of_each or None


def _parse_of_part(part: Part, optimizer: Optimizer, lr: Any) -> tuple[Optimizer, Any]:
    try:
        return parse_optimizer(optimizer, lr)
    except InputError as error:
        if part is None:
            raise
        raise InputError(f"For the part {quote(part)}, {error}") from None


def _logged(metrics: Sequence[Loss]) -> tuple[tuple[str, ...], Sequence[Loss]]:
    """The names of figures of the update among the metrics, and the other metrics."""
    listed = [metrics] if isinstance(metrics, str) else metrics
    if not isinstance(listed, list | tuple):
        return (), metrics
    found, others = set(), []
    for each in listed:
        try:
            found.add(choice(each, "metrics", OF_UPDATE, {"learning_rate": "lr"}))
        except InputError:
            others.append(each)
    return tuple(name for name in OF_UPDATE if name in found), others


def _clip_norm(given: OrByPart[Number] | None) -> OrByPart[Number] | None:
    check = checks.optional(unless_traced(checks.positive))
    if isinstance(given, Mapping):
        return _by_part(check, given, "clip_norm") or None
    return check(given, "clip_norm")


def _rate(lr: Rate, name: str) -> Number | Scheduled:
    if callable(lr):
        return Scheduled(*_split_partial(hashable(lr)))
    return unless_traced(checks.non_negative)(lr, name)


def _split_partial(function: Any) -> tuple[Any, dict[str, Number]]:
    """A `jax.tree_util.Partial` of one of our own functions, as that function and its keywords.

    A caller's stays whole: it may branch on its keywords, and float32 would round them.
    """
    if not isinstance(function, jax.tree_util.Partial) or function.args:
        return function, {}
    is_ours = is_library_function(function.func) and function.func.__module__.startswith("mlpfit.")
    return (function.func, dict(function.keywords)) if is_ours else (function, {})


def _period(value: object, name: str) -> int:
    period = checks.whole(value, name)
    if period > _MOST_UPDATES:
        raise InputError(f"{name} is {quote(value)}, but must be at most {_MOST_UPDATES}.")
    return period
