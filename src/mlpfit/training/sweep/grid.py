"""Which members `fit_many` trains: the product of settings, seeds and folds.

A setting is one rate with one value from each list in `vary`.
"""

import inspect
import secrets
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from itertools import product
from operator import getitem
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from mlpfit.base.checks import below_one, choice, count, finite, name_of
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import ArrayLike, DataLike, PyTree
from mlpfit.core.model import NetLike, is_net
from mlpfit.core.objectives import Supervised
from mlpfit.core.optimizers import OPTIMIZERS, RATE_KEYS, Optimizer
from mlpfit.core.rule import UpdateRule
from mlpfit.net.dense import Dense
from mlpfit.net.init import Sizes, as_layer, as_sizes, init, redrawn
from mlpfit.net.names import Encoding
from mlpfit.net.net import Net
from mlpfit.net.rows import is_records
from mlpfit.net.stacked import StackedNets, is_stacked
from mlpfit.net.surgery import layers_for_dropout, matched_to, with_hidden_dropout
from mlpfit.training.nets import as_nets, map_nets, nets_in, without_weights
from mlpfit.training.options import checked as checked_option

StartingNets: TypeAlias = Sizes | NetLike | Sequence[NetLike] | PyTree
"""The option `net` of `fit_many`: sizes to draw from, one net or tree for all, or a list."""
Vary = Mapping[str, Iterable[Any]]
"""The option `vary`: the values to try for each of some names."""
Hidden = tuple[int | Dense, ...]
_OWN_NAMES = ("hidden", "batch_size", "dropout", "clip_norm")
"""Any other name is that of an optimizer's argument."""


class GridPoint(NamedTuple):
    """One setting: what some members share, whatever their seeds and folds."""

    rule: UpdateRule
    dropout: float | None
    """None leaves the nets' own."""
    varied: dict[str, Any]
    """Its values, under the keys of `vary`."""
    hidden: Hidden | None
    """None leaves the nets' own."""
    options: dict[str, Any]
    """The options of a fit that it has values for."""

    @classmethod
    def of(
        cls, options: Mapping[str, Any], varied: dict[str, Any], encoding: Encoding
    ) -> "GridPoint":
        """`options` are the call's, with this setting's `lr`."""
        rule = UpdateRule.of(options, encoding)
        optimizers = list(rule.optimizers.values())
        named = [own for own in optimizers if isinstance(own, str | Mapping)]
        keys: dict[str, str] = {}
        for key in varied:
            name, *others = (_name(key, own) for own in optimizers)
            if set(others) - {name}:
                raise InputError(f"vary has {quote(key)}, which the optimizers spell differently.")
            if keys.setdefault(name, key) != key:
                both = f"{quote(keys[name])} and {quote(key)}"
                raise InputError(f"vary has both {both}, which are one.")
        checked: dict[str, Any] = {}
        dropout, hidden, of_fit = None, None, {}
        if key := keys.pop("hidden", ""):
            hidden = checked[key] = _hidden(varied[key], f"vary[{quote(key)}]")
        if key := keys.pop("batch_size", ""):
            of_fit["batch_size"] = checked[key] = checked_option("batch_size", varied[key])
        if key := keys.pop("clip_norm", ""):
            rule = UpdateRule.of({**options, "clip_norm": varied[key]}, encoding)
            checked[key] = rule.clip_norm
        if key := keys.pop("dropout", ""):
            dropout = checked[key] = below_one(varied[key], f"vary[{quote(key)}]")
        arguments = {}
        for name, key in keys.items():
            check = OPTIMIZERS.checks[name] if named else finite
            arguments[name] = checked[key] = check(varied[key], f"vary[{quote(key)}]")
        for own in named if arguments else ():
            OPTIMIZERS.bind(own)(**arguments)  # It refuses what does not go together.
        rule = replace(rule, arguments=arguments)
        return cls(rule, dropout, {key: checked[key] for key in varied}, hidden, of_fit)

    def rule_for(self, nets: PyTree) -> UpdateRule:
        if self.dropout is None:
            return self.rule
        # A setting with no hidden layer may stand among others that have some.
        if self.hidden != () and not any(map(layers_for_dropout, nets_in(nets))):
            raise InputError("vary has dropout, but there is no hidden layer that is trained.")
        if not isinstance(self.rule.objective, Supervised):
            return self.rule
        # Then even a rate of 0 shares the program.
        return replace(self.rule, dropout=dict.fromkeys(layers_for_dropout(nets), self.dropout))

    def with_dropout(self, nets: PyTree) -> PyTree:
        if self.dropout is None:
            return nets
        return map_nets(partial(with_hidden_dropout, rate=self.dropout), nets)


class Starts(NamedTuple):
    """What the members start from."""

    seeds: list[int]
    nets: list[PyTree]
    """One for all, or for each seed, or for each setting and seed. With none, they are drawn."""
    template: Callable[[Hidden | None], Net]
    """For nets that are drawn: the one with these hidden layers, `without_weights`."""

    def of(self, number: int, hidden: Hidden | None) -> tuple[Hashable, Callable[[], PyTree]]:
        """For a pair of a setting and a seed: what tells its nets apart, and a way to get them."""
        if self.nets:
            if hidden is not None:
                raise InputError(
                    "vary has hidden, so net must be sizes, such as [8, 1]. A net that has its "
                    "weights cannot be given other layers."
                )
            return number % len(self.nets), partial(getitem, self.nets, number % len(self.nets))
        seed = self.seeds[number % len(self.seeds)]
        return (hidden, seed), partial(redrawn, self.template(hidden), seed)


def combinations(lr: object, vary: Vary | None) -> list[tuple[Any, dict[str, Any]]]:
    """The rate and the varied values of each setting. The last key varies fastest."""
    if vary is None:
        vary = {}
    if not isinstance(vary, Mapping) or not all(isinstance(key, str) for key in vary):
        raise InputError(
            f"vary is {quote(vary)}, but must be a dict of lists, as in {{'dropout': [0, 0.1]}}."
        )
    lists = [_listed(values, f"vary[{quote(key)}]") for key, values in vary.items()]
    return [
        (rate, dict(zip(vary, values, strict=True)))
        for rate, *values in product(_listed(lr, "lr"), *lists)
    ]


def data_sets(given: dict[str, DataLike]) -> list[dict[str, DataLike]]:
    """From `x`, `y` and the other data, those of each data set. Empty if `x` lists rows."""
    x = given["x"]
    is_list = isinstance(x, list | tuple) or getattr(x, "ndim", 0) == 3
    if not (is_list and len(x) and _is_data_set(x[0])) or is_records(x):
        return []
    for name, values in given.items():
        if values is not None and (not hasattr(values, "__len__") or len(values) != len(x)):
            raise InputError(f"x lists {len(x)} data sets, so {name} must have one entry for each.")
    return [
        {name: None if values is None else values[i] for name, values in given.items()}
        for i in range(len(x))
    ]


def starts(
    net: StartingNets,
    *,
    settings: int,
    seeds: Iterable[int] | None,
    seed: int | None,
    data_sets: int,
    is_tree: bool,
) -> Starts:
    """From the options of these names. `data_sets` is 0 if all share one."""
    # An objective takes stacked nets as one model. To a loss they are a list like any other.
    is_list = isinstance(net, list | tuple | np.ndarray) and not (is_tree and is_stacked(net))
    given = _given_nets(net, is_list=is_list, is_tree=is_tree)
    listed_nets = len(given) if is_list else 0
    each_seed = _seeds(seeds, seed, default_count=max(1, listed_nets, data_sets))
    for what, length in ("nets", listed_nets), ("data sets", data_sets):
        if length not in (0, len(each_seed), settings * len(each_seed)):
            raise InputError(
                f"There are {length} {what}, but {len(each_seed)} seeds and {settings} settings. "
                "Give one for each seed, or one for each pair of a setting and a seed."
            )
    sizes = [] if given else as_sizes(net)

    @cache
    def template(hidden: Hidden | None) -> Net:
        own = sizes if hidden is None else [sizes[0], *hidden, sizes[-1]]
        return without_weights(init(own, seed=0))

    return Starts(each_seed, given, template)


def _hidden(value: Any, name: str) -> Hidden:
    """As a tuple, so that a data frame can group by it. A lone number or layer is one layer."""
    is_list = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1
    entries = list(value) if is_list else [value]
    layers = [as_layer(entry, f"A layer in {name}", last=False) for entry in entries]
    return tuple(
        layer if isinstance(entry, Dense | Mapping) else layer.units
        for entry, layer in zip(entries, layers, strict=True)
    )


def _seeds(seeds: Iterable[int] | None, seed: int | None, default_count: int) -> list[int]:
    if seeds is None:
        if seed is not None:
            return [count(seed, "seed")] * default_count
        return [secrets.randbits(32) for _ in range(default_count)]
    if seed is not None:
        raise InputError("Give seed or seeds, not both.")
    if not isinstance(seeds, Iterable):
        raise InputError(f"seeds is {quote(seeds)}, but must list them, as range(8) does.")
    return [count(value, f"seeds[{i}]") for i, value in enumerate(_listed(seeds, "seeds"))]


def _given_nets(net: PyTree, *, is_list: bool, is_tree: bool) -> list[PyTree]:
    """There are none if `net` is sizes, from which each seed draws its own."""
    by_name = {"net": net}
    if is_list:
        lists_nets = len(net) > 0 and (is_net(net[0]) or isinstance(net[0], Mapping | StackedNets))
        if not lists_nets:
            return []
        by_name = {f"net[{i}]": part for i, part in enumerate(net)}
    nets = [as_nets(part, is_tree=is_tree, name=name) for name, part in by_name.items()]
    layouts = [(jax.tree.structure(own), [*map(_layout, jax.tree.leaves(own))]) for own in nets]
    for name, layout in zip(by_name, layouts, strict=True):
        if layout != layouts[0]:
            raise InputError(f"{name} and net[0] differ in sizes or layers, but must not.")
    # The data is read once, so a net that has met no frame takes the names of the first that has.
    model = reduce(partial(jax.tree.map, _with_frame_of), nets)
    return [
        jax.tree.map(partial(_in_order_of, name), model, tree)
        for name, tree in zip(by_name, nets, strict=True)
    ]


def _with_frame_of(model: Net | ArrayLike, other: Net | ArrayLike) -> Net | ArrayLike:
    if not (isinstance(model, Net) and isinstance(other, Net)):
        return model
    return model._replace(encoding=model._encoding.with_frame_of(other._encoding))


def _in_order_of(name: str, model: Net | ArrayLike, leaf: Net | ArrayLike) -> Net | ArrayLike:
    if not (isinstance(model, Net) and isinstance(leaf, Net)):
        return leaf
    leaf, wanted = matched_to(leaf, model, name), model._encoding
    own = leaf._encoding.with_frame_of(wanted)
    if replace(own, units=wanted.units) != wanted:
        raise InputError(f"{name} and net[0] differ in names or scaling, but must not.")
    return leaf._replace(encoding=own)


def _layout(leaf: Net | ArrayLike) -> object:
    return (leaf.sizes, leaf.layers) if isinstance(leaf, Net) else np.shape(leaf)


def _is_data_set(value: object) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > 0 and hasattr(value[0], "__len__") and not isinstance(value[0], str)
    return isinstance(value, Mapping) or getattr(value, "ndim", 0) == 2


def _listed(value: object, name: str) -> list[Any]:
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


def _name(key: str, optimizer: Optimizer) -> str:
    if key in RATE_KEYS:
        raise InputError(f"vary has {quote(key)}, but rates are given as lr=[...].")
    if key in _OWN_NAMES:
        return key
    if isinstance(optimizer, str | Mapping):
        defaults = OPTIMIZERS.defaults[name_of(optimizer)]
        numbers = [
            name for name, value in defaults.items() if type(value) is float and name != "lr"
        ]
        if key == "weight_decay" and key not in numbers:
            raise InputError(
                f"vary has 'weight_decay', which {name_of(optimizer)} does not take. Give "
                "optimizer='adamw'."
            )
        aliases = {k: name for k, name in OPTIMIZERS.argument_aliases.items() if name in numbers}
        return choice(key, "A key of vary", [*_OWN_NAMES, *numbers], aliases)
    if not callable(optimizer):
        return choice(key, "As the optimizer is a ready transformation, a key of vary", _OWN_NAMES)
    _, *parameters = inspect.signature(optimizer).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return key
    return choice(key, "A key of vary", [*_OWN_NAMES, *(p.name for p in parameters)])
