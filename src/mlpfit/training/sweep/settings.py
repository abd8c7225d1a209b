"""The settings of a sweep: each rate with each combination of the values in `vary`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import jax

from mlpfit.base.checks import below_one, choice, finite
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import PyTree
from mlpfit.base.vocabulary import Spec, name_of
from mlpfit.core.optimizers import OPTIMIZERS, RATE_KEYS, Optimizer
from mlpfit.core.rule import UpdateRule
from mlpfit.net.net import Net
from mlpfit.net.surgery import layers_for_dropout, with_hidden_dropout
from mlpfit.training import trees

Vary = Mapping[str, Iterable[Any]]
"""The option `vary`: the values to try for each of some numbers."""
_OWN_NAMES = ("dropout", "clip_norm")
"""Any other name is that of an optimizer's argument."""


@dataclass(frozen=True, eq=False)
class Setting:
    """What some members share, whatever their seeds and folds."""

    rule: UpdateRule
    dropout: float | None
    """None leaves the nets' own."""
    varied: dict[str, Any]
    """Its values, under the keys of `vary`."""

    def applied(self, nets: PyTree) -> tuple[UpdateRule, PyTree]:
        """The rule and the starting nets of a member."""
        if self.dropout is None:
            return self.rule, nets
        if not any(isinstance(n, Net) and layers_for_dropout(n) for n in jax.tree.leaves(nets)):
            raise InputError("vary has dropout, but there is no hidden layer that is trained.")
        rule = self.rule
        if rule.objective.has_one_net:  # As the rule's number, even 0 shares the others' program.
            rule = replace(rule, dropout=dict.fromkeys(layers_for_dropout(nets), self.dropout))
        return rule, trees.map_nets(partial(with_hidden_dropout, rate=self.dropout), nets)


def listed(value: object, name: str) -> list[Any]:
    """The values of an option that takes one or several."""
    if (
        not isinstance(value, Iterable)
        or isinstance(value, str | Mapping)
        or getattr(value, "ndim", 1) == 0
    ):
        return [value]
    values = list(value)
    if not values:
        raise InputError(f"{name} is empty.")
    return values


def combinations(lr: object, vary: Vary | None) -> list[tuple[Any, dict[str, Any]]]:
    """The rate and the varied values of each setting. The last key varies fastest."""
    if vary is None:
        vary = {}
    if not isinstance(vary, Mapping) or not all(isinstance(key, str) for key in vary):
        raise InputError(
            f"vary is {quote(vary)}, but must be a dict of lists, as in {{'dropout': [0, 0.1]}}."
        )
    lists = [listed(values, _place(key)) for key, values in vary.items()]
    return [
        (rate, dict(zip(vary, values, strict=True)))
        for rate, *values in product(listed(lr, "lr"), *lists)
    ]


def setting_of(rule_with: Callable[..., UpdateRule], lr: Any, varied: dict[str, Any]) -> Setting:
    """`rule_with` is `UpdateRule.of`, with all but `lr` filled in."""
    rule = rule_with(lr=lr)
    keys: dict[str, str] = {}
    for key in varied:
        name = _name(key, rule.optimizer)
        if keys.setdefault(name, key) != key:
            raise InputError(f"vary has both {quote(keys[name])} and {quote(key)}, which are one.")
    checked, dropout = {}, None
    if key := keys.pop("clip_norm", ""):
        rule = rule_with(lr=lr, clip_norm=varied[key])
        checked[key] = rule.clip_norm
    if key := keys.pop("dropout", ""):
        dropout = checked[key] = below_one(varied[key], _place(key))
    arguments = {}
    for name, key in keys.items():
        check = finite if callable(rule.optimizer) else OPTIMIZERS.checks[name]
        arguments[name] = checked[key] = check(varied[key], _place(key))
    if arguments and isinstance(rule.optimizer, str | Mapping):
        OPTIMIZERS.bind(rule.optimizer)(**arguments)  # It refuses what does not go together.
    return Setting(replace(rule, arguments=arguments), dropout, {k: checked[k] for k in varied})


def _name(key: str, optimizer: Optimizer) -> str:
    if key in RATE_KEYS:
        raise InputError(f"vary has {quote(key)}, but rates are given as lr=[...].")
    if key in _OWN_NAMES:
        return key
    if isinstance(optimizer, str | Mapping):
        return _argument_of_named(key, optimizer)
    if not callable(optimizer):
        return choice(key, "As the optimizer is a ready transformation, a key of vary", _OWN_NAMES)
    _, *parameters = inspect.signature(optimizer).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return key
    return choice(key, "A key of vary", [*_OWN_NAMES, *(p.name for p in parameters)])


def _argument_of_named(key: str, optimizer: Spec) -> str:
    defaults = OPTIMIZERS.defaults[name_of(optimizer)]
    numbers = [name for name, value in defaults.items() if type(value) is float and name != "lr"]
    if key == "weight_decay" and key not in numbers:
        raise InputError(
            f"vary has 'weight_decay', which {name_of(optimizer)} does not take. Give "
            "optimizer='adamw'."
        )
    aliases = {k: name for k, name in OPTIMIZERS.argument_aliases.items() if name in numbers}
    return choice(key, "A key of vary", [*_OWN_NAMES, *numbers], aliases)


def _place(key: str) -> str:
    return f"vary[{quote(key)}]"
