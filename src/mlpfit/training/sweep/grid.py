"""Which members `fit_many` trains: the product of settings, seeds and folds."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from mlpfit.base.checks import count
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import ArrayLike, DataLike, PyTree
from mlpfit.core.model import NetLike, is_net
from mlpfit.net.init import Sizes, init
from mlpfit.net.net import Net
from mlpfit.net.rows import is_records
from mlpfit.net.surgery import matched_to
from mlpfit.training import trees
from mlpfit.training.sweep.settings import listed

StartingNets: TypeAlias = Sizes | NetLike | Sequence[NetLike] | PyTree
"""The option `net` of `fit_many`: sizes to draw from, one net or tree for all, or a list."""


@dataclass(frozen=True, eq=False)
class Start:
    """Where the members of one setting and one seed begin. There is one member for each fold."""

    setting: int
    """Its number."""
    seed: int
    nets: PyTree
    data_set: int


class GivenData(NamedTuple):
    """One data set, as the caller gave it."""

    x: DataLike
    y: DataLike
    action: ArrayLike
    sample_weight: ArrayLike


def own_data(given: GivenData) -> list[GivenData] | None:
    """Each data set, if `x` lists data sets and not rows."""
    x = given.x
    is_list = isinstance(x, list | tuple) or getattr(x, "ndim", 0) == 3
    if not (is_list and len(x) and _is_data_set(x[0])) or is_records(x):
        return None
    for name, values in given._asdict().items():
        if values is not None and (not hasattr(values, "__len__") or len(values) != len(x)):
            raise InputError(f"x lists {len(x)} data sets, so {name} must have one entry for each.")
    return [
        GivenData(*(None if values is None else values[i] for values in given))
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
) -> list[Start]:
    """`data_sets` is 0 if all members share one."""
    given = _given_nets(net, is_tree=is_tree)
    listed_nets = len(given) if isinstance(net, list | tuple) else 0
    each_seed = _seeds(seeds, seed, default_count=max(1, listed_nets, data_sets))
    for what, length in ("nets", listed_nets), ("data sets", data_sets):
        if length not in (0, len(each_seed), settings * len(each_seed)):
            raise InputError(
                f"There are {length} {what}, but {len(each_seed)} seeds and {settings} settings. "
                "Give one for each seed, or one for each pair of a setting and a seed."
            )
    draw = cache(lambda seed: init(net, seed=seed))  # type: ignore[arg-type]
    nets = given or [draw(seed) for seed in each_seed]
    return [
        Start(
            setting=i // len(each_seed),
            seed=seed,
            nets=nets[i % len(nets)],
            data_set=i % max(1, data_sets),
        )
        for i, seed in enumerate(each_seed * settings)
    ]


def _seeds(seeds: Iterable[int] | None, seed: int | None, default_count: int) -> list[int]:
    if seeds is None:
        if seed is not None:
            return [count(seed, "seed")] * default_count
        return [secrets.randbits(32) for _ in range(default_count)]
    if seed is not None:
        raise InputError("Give seed or seeds, not both.")
    if not isinstance(seeds, Iterable):
        raise InputError(f"seeds is {quote(seeds)}, but must list them, as range(8) does.")
    return [count(value, f"seeds[{i}]") for i, value in enumerate(listed(seeds, "seeds"))]


def _given_nets(net: PyTree, *, is_tree: bool) -> list[PyTree]:
    """There are none if `net` is sizes, from which each seed draws its own."""
    by_name = {"net": net}
    if isinstance(net, list | tuple | np.ndarray):
        lists_nets = len(net) > 0 and (is_net(net[0]) or isinstance(net[0], Mapping))
        if not lists_nets:
            return []
        by_name = {f"net[{i}]": part for i, part in enumerate(net)}
    nets = [trees.as_trained(part, is_tree=is_tree, name=name) for name, part in by_name.items()]
    for i, name in enumerate(by_name):
        if jax.tree.map(_layout, nets[i]) != jax.tree.map(_layout, nets[0]):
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
