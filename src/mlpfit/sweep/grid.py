"""Which members `fit_many` trains: the product of rates, seeds and folds."""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np

from mlpfit.base.checks import count
from mlpfit.base.errors import InputError, quote
from mlpfit.net.init import init
from mlpfit.net.net import Net
from mlpfit.training import trees


@dataclass(frozen=True, eq=False)
class Start:
    """Where the members of one rate and one seed begin. There is one member for each fold."""

    setting: int
    seed: int
    nets: Any
    data_set: int


def listed(value: Any, name: str) -> list[Any]:
    """The values of an option that takes one or several."""
    if not isinstance(value, Iterable) or isinstance(value, str) or getattr(value, "ndim", 1) == 0:
        return [value]
    if not (values := list(value)):
        raise InputError(f"{name} is empty.")
    return values


def own_data(x: Any, others: Mapping[str, Any]) -> list[tuple[Any, dict[str, Any]]] | None:
    """`x` and the other fields of each data set, if `x` lists data sets and not rows."""
    is_list = isinstance(x, list | tuple) or getattr(x, "ndim", 0) == 3
    if not (is_list and len(x) and _is_data_set(x[0])):
        return None
    for name, values in others.items():
        if values is not None and (not hasattr(values, "__len__") or len(values) != len(x)):
            raise InputError(f"x lists {len(x)} data sets, so {name} must have one entry for each.")
    return [
        (part, {name: None if values is None else values[i] for name, values in others.items()})
        for i, part in enumerate(x)
    ]


def starts(
    net: Any, settings: int, seeds: Any, seed: Any, data_sets: int, *, is_tree: bool
) -> list[Start]:
    given = _given_nets(net, is_tree=is_tree)
    lengths = {"nets": len(given or ()), "data sets": data_sets}
    if given and not isinstance(net, list | tuple):
        lengths["nets"] = 0
    each = _seeds(seeds, seed, max(1, *lengths.values()))
    for what, length in lengths.items():
        if length not in (0, len(each), settings * len(each)):
            raise InputError(
                f"There are {length} {what}, but {len(each)} seeds and {settings} rates. Give one "
                "for each seed, or one for each pair of a rate and a seed."
            )
    fresh = cache(lambda seed: init(net, seed=seed))
    return [
        Start(
            i // len(each),
            seed,
            given[i % len(given)] if given else fresh(seed),
            i % (data_sets or 1),
        )
        for i, seed in enumerate(each * settings)
    ]


def _seeds(seeds: Any, seed: Any, default_count: int) -> list[int]:
    if seeds is None:
        if seed is not None:
            return [count(seed, "seed")] * default_count
        return [secrets.randbits(32) for _ in range(default_count)]
    if seed is not None:
        raise InputError("Give seed or seeds, not both.")
    if not isinstance(seeds, Iterable):
        raise InputError(f"seeds is {quote(seeds)}, but must list them, as range(8) does.")
    return [count(value, f"seeds[{i}]") for i, value in enumerate(listed(seeds, "seeds"))]


def _given_nets(net: Any, *, is_tree: bool) -> list[Any] | None:
    """None if `net` is sizes, from which each seed draws its own."""
    is_list = isinstance(net, list | tuple | np.ndarray)
    if is_list and not (len(net) and (trees.is_net(net[0]) or isinstance(net[0], Mapping))):
        return None
    parts = {f"net[{i}]": part for i, part in enumerate(net)} if is_list else {"net": net}
    nets = [trees.as_nets(v) if is_tree else trees.as_net(v, name) for name, v in parts.items()]
    shapes = [jax.tree.map(_architecture, tree) for tree in nets]
    for name, shape in zip(parts, shapes, strict=True):
        if shape != shapes[0]:
            raise InputError(f"{name} and net[0] differ in sizes, layers or names, but must not.")
    return nets


def _architecture(leaf: Any) -> Any:
    return (leaf.sizes, leaf.layers, leaf._encoding) if isinstance(leaf, Net) else leaf.shape


def _is_data_set(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > 0 and hasattr(value[0], "__len__") and not isinstance(value[0], str)
    return isinstance(value, Mapping) or getattr(value, "ndim", 0) == 2
