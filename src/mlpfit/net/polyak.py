"""Moving a target network toward the one being trained."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar, cast

import numpy as np

from mlpfit.base import forks
from mlpfit.base.arrays import read_only
from mlpfit.base.checks import proportion
from mlpfit.base.errors import InputError, quote
from mlpfit.base.imports import exported_from
from mlpfit.base.types import AnyArray, PyTree
from mlpfit.net import flax_params
from mlpfit.net.affine import NO_UNITS
from mlpfit.net.net import Net
from mlpfit.net.stacked import StackedNets
from mlpfit.net.surgery import check_same_norms, matched_to
from mlpfit.net.weights import map_weights

Tree = TypeVar("Tree")
"""Any `PyTree`. Where it occurs twice, both have the same structure."""


@exported_from("mlpfit")
def polyak(target: Tree, online: Tree, *, tau: float | AnyArray) -> Tree:
    """Move a target network towards the one in training: `(1 - tau) * target + tau * online`.

    Neither argument is changed. On models it is compiled, and can run under `jit`.

    Args:
        target: A `Net`, a `Model`, an array, or a tree of them.
        online: Another of the same structure and shapes. The inputs and outputs of nets are matched
            by name, where both have names.
        tau: How far to move, from 0 to 1. On models it may be traced.

    Examples:
        >>> import numpy as np
        >>> import mlpfit
        >>> mlpfit.polyak({"v": np.zeros(2)}, {"v": np.ones(2)}, tau=0.25)
        {'v': array([0.25, 0.25])}
    """
    jax = sys.modules.get("jax")  # No argument can be JAX's unless it has been imported.
    is_traced = jax is not None and isinstance(tau, jax.core.Tracer)
    if not is_traced:
        tau = proportion(tau, "tau")
    return cast(Tree, _mix(target, online, tau, ""))


def _mix(target: PyTree, online: PyTree, tau: float, place: str) -> PyTree:
    if isinstance(target, Net):
        if isinstance(online, Net) and target.sizes == online.sizes:
            return _mix_nets(target, online, tau, place)
    elif _is_numeric(target):
        if _is_numeric(online) and np.shape(target) == np.shape(online):
            return between(target, online, tau)
    elif type(target) is type(online) or {type(target), type(online)} == {list, StackedNets}:
        return _mix_containers(target, online, tau, place)
    raise _mismatch(target, online, place)


def between(target: AnyArray, online: AnyArray, tau: float | AnyArray) -> AnyArray:
    return (1 - tau) * target + tau * online


def _mix_nets(target: Net, online: Net, tau: float, place: str) -> Net:
    online = matched_to(online, target, f"online{place}")
    if target._encoding.scaling != online._encoding.scaling:
        raise _scaled_differently(place)
    check_same_norms(target, online, (f"target{place}", f"online{place}"))

    def mix(old: AnyArray, new: AnyArray) -> AnyArray:
        return read_only(between(old, new, tau))

    weights = tuple(map(partial(map_weights, mix), target.weights, online.weights))
    mixed = target._with_trusted_weights(weights)
    ours = target._encoding.for_weights_of(online._encoding)
    if ours.units == NO_UNITS != online._encoding.units:
        ours = ours.with_numbers_of(online._encoding)
    if ours is not target._encoding:
        mixed = mixed._replace(encoding=ours)
    if all(layer.use_bias for layer in target.layers):
        return mixed
    return target.with_weights(mixed)  # This refuses a bias that `online` has brought in.


def _mix_containers(target: PyTree, online: PyTree, tau: float, place: str) -> PyTree:
    if target is None:
        return None
    if type(target) is dict and target.keys() == online.keys():
        return {key: _mix(target[key], online[key], tau, f"{place}[{key!r}]") for key in target}
    if isinstance(target, list | tuple) and len(target) == len(online):
        items = [_mix(item, online[i], tau, f"{place}[{i}]") for i, item in enumerate(target)]
        rebuild = getattr(type(target), "_make", type(target))  # A named tuple has `_make`.
        return rebuild(items)
    jax = sys.modules.get("jax")
    if jax and not jax.tree_util.all_leaves([target]):
        if flax_params.scaling_of(target) != flax_params.scaling_of(online):
            raise _scaled_differently(place)
        (ours, structure), (theirs, other_structure) = map(jax.tree.flatten, (target, online))
        if structure == other_structure:
            kinds = set(map(type, ours + theirs))
            are_on_device = all(hasattr(kind, "addressable_data") for kind in kinds)
            mix = _compiled_mix() if are_on_device else _mix
            return structure.unflatten(mix(ours, theirs, tau, place))
    raise _mismatch(target, online, place)


@cache
def _compiled_mix() -> Callable[[PyTree, PyTree, float, str], PyTree]:
    """One call for all of a model's arrays. Their shapes are compared as it is traced."""
    compiled = sys.modules["jax"].jit(partial(_mix, place=""))

    def mix(target: PyTree, online: PyTree, tau: float, place: str) -> PyTree:
        forks.claim_jax()
        try:
            return compiled(target, online, tau)
        except InputError:  # This raises it again, with the place.
            return _mix(target, online, tau, place)

    return mix


def _scaled_differently(place: str) -> InputError:
    return InputError(
        f"target{place} and online{place} scale their inputs differently. To have the target "
        "follow, give its net with_scaling(*online.scaling)."
    )


def _mismatch(target: PyTree, online: PyTree, place: str) -> InputError:
    return InputError(
        f"target{place} is {_describe(target)} and online{place} is {_describe(online)}, "
        "but they must be nets, models or arrays of the same shape."
    )


def _is_numeric(value: object) -> bool:
    return hasattr(value, "dtype") or isinstance(value, int | float)


def _describe(value: PyTree) -> str:
    return f"an array of shape {np.shape(value)}" if _is_numeric(value) else quote(value)
