"""Moving a target network toward the one being trained."""

import sys
from typing import Any, TypeVar, cast

import numpy as np

from mlpfit.base.arrays import read_only
from mlpfit.base.checks import proportion
from mlpfit.base.errors import InputError, quote
from mlpfit.net.net import Net
from mlpfit.net.weights import Weights

Tree = TypeVar("Tree")


def polyak(target: Tree, online: Tree, *, tau: Any) -> Tree:
    """`(1 - tau) * target + tau * online`, over nets, models, arrays or trees of them.

    On models it can run under `jit`, with a traced `tau`. Neither argument is changed.

    >>> polyak({"v": np.zeros(2)}, {"v": np.ones(2)}, tau=0.25)
    {'v': array([0.25, 0.25])}
    """
    jax = sys.modules.get("jax")  # No argument can be JAX's unless it has been imported.
    if not (jax and isinstance(tau, jax.core.Tracer)):
        tau = proportion(tau, "tau")
    return cast(Tree, _mix(target, online, tau, ""))


def _mix(target: Any, online: Any, tau: Any, place: str) -> Any:
    if isinstance(target, Net) and isinstance(online, Net) and target.sizes == online.sizes:
        if target._encoding.scaling != online._encoding.scaling:
            raise InputError(f"target{place} and online{place} scale their inputs differently.")
        pairs = _mix(target.weights, online.weights, tau, place)
        mixed = target._holding(tuple(Weights(*map(read_only, pair)) for pair in pairs))
        has_every_bias = all(layer.use_bias for layer in target.layers)
        return mixed if has_every_bias else target.with_weights(mixed)
    if _is_numeric(target) and _is_numeric(online) and np.shape(target) == np.shape(online):
        return (1 - tau) * target + tau * online
    if type(target) is type(online) and not isinstance(target, Net) and not _is_numeric(target):
        if target is None:
            return None
        if type(target) is dict and target.keys() == online.keys():
            return {k: _mix(v, online[k], tau, f"{place}[{k!r}]") for k, v in target.items()}
        if isinstance(target, list | tuple) and len(target) == len(online):
            items = [_mix(v, online[i], tau, f"{place}[{i}]") for i, v in enumerate(target)]
            return getattr(type(target), "_make", type(target))(items)
        if (jax := sys.modules.get("jax")) and not jax.tree_util.all_leaves([target]):
            leaves, structure = jax.tree.flatten(target)
            if structure == jax.tree.structure(online):
                return structure.unflatten(_mix(leaves, jax.tree.leaves(online), tau, place))
    raise InputError(
        f"target{place} is {_describe(target)} and online{place} is {_describe(online)}, "
        "but they must be nets, models or arrays of the same shape."
    )


def _is_numeric(value: Any) -> bool:
    return hasattr(value, "dtype") or isinstance(value, int | float)


def _describe(value: Any) -> str:
    return f"an array of shape {np.shape(value)}" if _is_numeric(value) else quote(value)
