"""`UpdateRule`: the options that decide an update, checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import jax

from mlpfit.base.checks import (
    Check,
    choice,
    function,
    non_negative,
    optional,
    positive,
    proportion,
    whole,
)
from mlpfit.base.errors import InputError, quote
from mlpfit.base.functions import hashable, is_library_function
from mlpfit.base.types import PyTree
from mlpfit.base.vocabulary import name_of, spec_to_json
from mlpfit.core import parts
from mlpfit.core.losses import Loss, parse_loss
from mlpfit.core.metrics import parse_metrics
from mlpfit.core.objectives import OF_UPDATE, Custom, Objective, ObjectiveFunction, Supervised
from mlpfit.core.optimizers import (
    OPTIMIZERS,
    Decaying,
    Number,
    Optimizer,
    Rate,
    Scheduled,
    parse_optimizer,
    unless_traced,
)
from mlpfit.core.route import Route
from mlpfit.core.settings import MATMUL_PRECISIONS

Value = TypeVar("Value")
OrByPart: TypeAlias = Value | Mapping[str, Value]
"""One value for the whole tree, or one for each of some of its parts."""
_MOST_UPDATES = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class UpdateRule:
    """An optimizer and what it minimises: a trainer's or a `Learner`'s options, checked.

    It is a pytree whose leaves are its numbers, so none of those is compiled in.
    """

    lr: OrByPart[Number | Scheduled] | None
    """None if the optimizer has a rate of its own."""
    clip_norm: OrByPart[Number] | None
    optimizer: Optimizer = field(metadata={"static": True})
    objective: Objective = field(metadata={"static": True})
    precision: str = field(metadata={"static": True})
    targets: dict[str, Number] = field(default_factory=dict)
    """The tau of each part that a target follows."""
    dropout: dict[int, Number] = field(default_factory=dict)
    """For a lone model that has no dropout of its own, the rate of each layer that is to."""
    arguments: dict[str, Number] = field(default_factory=dict)
    """Keywords for an optimizer that is named or is a factory, beside its rate."""
    every: tuple[tuple[str, int], ...] = field(default=(), metadata={"static": True})
    logged: tuple[str, ...] = field(default=(), metadata={"static": True})
    """The figures of `OF_UPDATE` that were asked for."""
    is_trainers: bool = field(default=False, metadata={"static": True})
    """Whether it is a trainer's, whose state no caller holds."""
    stays_flat: bool = field(default=False, metadata={"static": True})
    """Whether a small net stays one vector from step to step, and so is updated by one kernel."""
    route: Route | None = field(default=None, metadata={"static": True})
    """Only a trainer's programs have one. A caller's own code may transform the step at will."""

    @classmethod
    def of(
        cls,
        *,
        optimizer: Optimizer,
        lr: OrByPart[Rate] | None,
        loss: Loss,
        metrics: Sequence[Loss],
        objective: OrByPart[ObjectiveFunction] | None,
        clip_norm: OrByPart[Number] | None,
        precision: str,
        targets: Mapping[str, Number] | None = None,
        every: Mapping[str, int] | None = None,
        class_counts: tuple[int, ...] = (),
        positives: tuple[int, ...] = (),
    ) -> "UpdateRule":
        """Check a caller's options. `class_counts` and `positives` are the net's encoding's."""
        optimizer, lr = parse_optimizer(optimizer, lr)
        logged, metrics = _logged(metrics)
        loss, parsed_metrics = parse_loss(loss), parse_metrics(metrics)
        # Only metrics depend on the positive class, so nets without any share compiled code.
        positives = positives if parsed_metrics else ()
        minimised: Objective = Supervised(loss, parsed_metrics, class_counts, positives)
        if objective is not None:
            if loss != "mean_squared_error" or parsed_metrics:
                raise InputError(
                    "objective replaces loss and metrics: have it return its metrics. Only "
                    f"{' and '.join(map(repr, OF_UPDATE))} can be named beside it."
                )
            minimised = _own_objective(objective)
        if lr is None and "lr" in logged:
            raise InputError("metrics has 'lr', but a ready transformation does not tell its rate.")
        rule = cls(
            lr=None if lr is None else _one_or_by_part(_rate, lr, "lr"),
            clip_norm=_clip_norm(clip_norm),
            optimizer=optimizer,
            objective=minimised,
            precision=choice(precision, "precision", MATMUL_PRECISIONS),
            targets=_by_part(unless_traced(proportion), targets, "targets"),
            every=tuple(sorted(_by_part(_period, every, "every").items())),
            logged=logged,
        )
        if objective is None and rule.parts_named:
            option = next(iter(rule.parts_named))
            raise InputError(f"{option} names parts of a tree, which only an objective trains.")
        return rule

    @property
    def parts_named(self) -> dict[str, list[str]]:
        """For each option that is given by part, its keys."""
        given = {
            "objective": self.objective.by_part,
            "lr": self.lr,
            "clip_norm": self.clip_norm,
            "targets": self.targets,
            "every": dict(self.every),
        }
        return {name: list(v) for name, v in given.items() if isinstance(v, dict) and v}

    @property
    def target_names(self) -> list[str]:
        return list(map(parts.target_of, self.targets))

    @property
    def is_divided(self) -> bool:
        """Whether each part has an optimizer state of its own. Targets alone do not call for it."""
        named = self.parts_named
        has_turns = not set(named.get("every", ())) <= set(self.target_names)
        return has_turns or not named.keys().isdisjoint(["objective", "lr", "clip_norm"])

    def trained_parts(self, tree: PyTree) -> list[str]:
        """Those with an optimizer state of their own, in order. Empty unless it `is_divided`."""
        if not self.is_divided:
            return []
        targets = self.target_names
        return list(self.objective.by_part) or [
            name for name in sorted(tree) if name not in targets
        ]

    def still_parts(self, tree: PyTree) -> list[str]:
        """Those that no update moves: they have no objective, and neither are nor have a target."""
        if not self.objective.by_part or type(tree) is not dict:
            return []
        moving = {*self.objective.by_part, *self.targets, *self.target_names}
        return [name for name in tree if name not in moving]

    def check_parts(self, tree: PyTree) -> None:
        """Refuse options that do not fit a tree, which has its targets already."""
        named = self.parts_named
        for option, keys in named.items():
            parts.check_names(option, keys, parts.names_in(tree, option))
        trained, targets = self.trained_parts(tree), self.target_names
        for name in set(trained) & set(targets):
            raise InputError(f"{quote(name)} is a target, so it cannot have an objective.")
        for option in "lr", "clip_norm":
            parts.check_names(option, named.get(option, ()), trained, "part that is trained")
        parts.check_names("every", named.get("every", ()), trained + targets, "part that moves")
        for name in trained:
            if name not in named.get("lr", trained):
                raise InputError(
                    f"lr has no rate for {quote(name)}. Give one for each of {quote(trained)}, or "
                    "one for all."
                )
            if self.objective.by_part and not jax.tree.leaves(tree[name]):
                raise InputError(f"There is nothing to train in the part {quote(name)}.")

    def with_lr(self, lr: OrByPart[Rate], trained_parts: Sequence[str]) -> "UpdateRule":
        """The rule with a new rate for all, or new rates for some of its `trained_parts`."""
        parse_optimizer(self.optimizer, lr)  # It refuses a rate that the optimizer cannot take.
        new = _one_or_by_part(_rate, lr, "lr")
        if not isinstance(new, dict):
            return replace(
                self, lr=dict.fromkeys(self.lr, new) if isinstance(self.lr, dict) else new
            )
        if not trained_parts:
            raise InputError(
                "lr cannot be set by part, as this trainer has one optimizer for its whole tree. "
                "Give it rates by part from the start."
            )
        parts.check_names("lr", new, trained_parts, "part that is trained")
        return replace(self, lr={name: of_part(self.lr, name) for name in trained_parts} | new)

    def with_decay_as_number(self) -> "UpdateRule":
        """The same rule, with its optimizer's weight decay among its `arguments`."""
        if isinstance(self.optimizer, Decaying):
            decay = {"weight_decay": self.optimizer.weight_decay}
            return replace(self, optimizer=self.optimizer.factory, arguments=decay | self.arguments)
        if not isinstance(self.optimizer, str | Mapping):
            return self
        arguments = OPTIMIZERS.arguments(self.optimizer)
        if "weight_decay" not in arguments:
            return self
        decay = {"weight_decay": arguments.pop("weight_decay")}
        optimizer = OPTIMIZERS.parse({"name": name_of(self.optimizer), **arguments}, "optimizer")
        return replace(self, optimizer=optimizer, arguments=decay | self.arguments)

    @property
    def lr_as_given(self) -> Any:
        """The rate or the schedule, or a dict of them, or None."""
        if isinstance(self.lr, dict):
            return {name: _as_given(rate) for name, rate in self.lr.items()}
        return _as_given(self.lr)

    @property
    def schedules(self) -> list[Scheduled]:
        rates = self.lr.values() if isinstance(self.lr, dict) else [self.lr]
        return [rate for rate in rates if isinstance(rate, Scheduled)]

    @property
    def has_callers_code(self) -> bool:
        """Whether it holds a function whose result may depend on more than its arguments."""
        schedules = [schedule.function for schedule in self.schedules]
        code = jax.tree.leaves(
            (self.optimizer, schedules, self.objective.options()), is_leaf=callable
        )
        return not all(map(is_library_function, filter(callable, code)))

    def options(self) -> dict[str, Any]:
        """The options of `Trainer` that give this rule."""
        options: dict[str, Any] = {
            "optimizer": spec_to_json(self.optimizer),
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


def of_part(option: OrByPart[Value] | None, part: str | None) -> Any:
    """An option's value for one part. It is None if the option leaves that part out."""
    return option.get(part) if isinstance(option, dict) else option


def _own_objective(given: OrByPart[ObjectiveFunction]) -> Objective:
    if not isinstance(given, Mapping):
        return Custom(hashable(function(given, "objective")))
    functions = _one_or_by_part(function, given, "objective")
    return parts.ByPart(tuple((name, Custom(hashable(f), name)) for name, f in functions.items()))


def _logged(metrics: Sequence[Loss]) -> tuple[tuple[str, ...], Sequence[Loss]]:
    """The names of figures of the update among the metrics, and the others."""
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


def holds_function(option: object) -> bool:
    """Whether one of `UpdateRule.options` is code, or has code in it, and so is not data."""
    return any(map(callable, jax.tree.leaves(option, is_leaf=callable)))


def _clip_norm(given: OrByPart[Number] | None) -> OrByPart[Number] | None:
    check: Callable[[Number | None, str], Number | None] = optional(unless_traced(positive))
    if isinstance(given, Mapping):
        return _by_part(check, given, "clip_norm") or None
    return check(given, "clip_norm")


def _rate(lr: Rate, name: str) -> Number | Scheduled:
    if isinstance(lr, Scheduled):
        return lr
    return Scheduled(hashable(lr)) if callable(lr) else unless_traced(non_negative)(lr, name)


def _period(value: object, name: str) -> int:
    period = whole(value, name)
    if period > _MOST_UPDATES:
        raise InputError(f"{name} is {quote(value)}, but must be at most {_MOST_UPDATES}.")
    return period


def _as_given(rate: object) -> object:
    return rate.function if isinstance(rate, Scheduled) and not rate.numbers else rate
