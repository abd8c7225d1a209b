"""Weights in the layout of Flax's parameters, both ways. It needs neither Flax nor JAX."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from mlpfit.base.arrays import read_only
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray, Floats, PyTree, Shape
from mlpfit.net import graph
from mlpfit.net.affine import Scaling
from mlpfit.net.dense import NORM_OPTIONS, Dense, plain_layer
from mlpfit.net.weights import NormWeights, Weights

LayerParams = Mapping[str, AnyArray]
"""A Dense's `"kernel"` or a norm's `"scale"`, and a `"bias"` if it has one."""
Params = dict[str, dict[str, AnyArray]]
"""The parameters of each Dense and each norm, under its `flax_name`."""
_NamedNorms = list[tuple[str, LayerParams]]
"""The norms among a caller's variables, in order, each with its name."""


@cache
def flax_name(index: int, norm_role: str | None = None) -> str:
    """The name of a layer's Dense, or of one of its norms."""
    return f"Dense_{index}" if norm_role is None else f"Dense_{index}_{norm_role}"


def to_params(layers: Sequence[Dense], weights: Iterable[Weights]) -> Params:
    params = {}
    for i, (layer, own) in enumerate(zip(layers, weights, strict=True)):
        params[flax_name(i)] = {"kernel": own.kernel} | (
            {"bias": own.bias} if layer.use_bias else {}
        )
        for norm in graph.norms_of(i, layer):
            gain, offset = own.norms[norm.role]
            params[flax_name(i, norm.role)] = {"scale": gain} | (
                {"bias": offset} if norm.centres else {}
            )
    return params


def _from_params(params: Params, layers: int) -> tuple[Weights, ...]:
    """Views of finite NumPy parameters that nobody will write to, such as a trainer's own."""
    weights = []
    for i in range(layers):
        norms = {
            role: params[name] for role in NORM_OPTIONS if (name := flax_name(i, role)) in params
        }
        weights.append(_as_weights(params[flax_name(i)], norms))
    return tuple(weights)


@dataclass(frozen=True, eq=False)
class Places:
    """Where the parameters of a net lie in some flat vectors."""

    layers: int
    each: dict[tuple[str, str], tuple[int, int, Shape]]
    """By module and name: the number of the vector, the start in it, and the shape."""


class Uncut(NamedTuple):
    """Weights still in a trainer's vectors. The kernel predicts from them as they are."""

    places: Places
    vectors: dict[int, Floats]

    def cut(self) -> tuple[Weights, ...]:
        params: Params = {}
        for (module, name), (vector, start, shape) in self.places.each.items():
            array = self.vectors[vector].ravel()[start : start + math.prod(shape)]
            params.setdefault(module, {})[name] = array.reshape(shape)
        return _from_params(params, self.places.layers)


def scaling_of(model: object) -> Scaling | None:
    """The scaling of a `Model`, whose class this package cannot import."""
    return getattr(model, "_fixed_scaling", None)


def read_variables(
    variables: PyTree, layers: Sequence[Dense] | None
) -> tuple[Sequence[Dense], list[Weights]]:
    """The layers and weights of a caller's module, or of a list of modules."""
    modules = variables if isinstance(variables, list | tuple) else [variables]
    found = [_find_in(_unboxed(module)) for module in modules]
    denses = [entry for own, _ in found for entry in own]
    norms = [entry for _, own in found for entry in own]
    for i, entry in enumerate(denses):
        shape = np.shape(entry["kernel"])
        if len(shape) != 2:
            raise InputError(f"layers[{i}].kernel has shape {shape}, but must be (in, out).")
    if layers is None:
        layers = [
            replace(
                plain_layer(np.shape(entry["kernel"])[1], last=i == len(denses) - 1),
                use_bias="bias" in entry,
            )
            for i, entry in enumerate(denses)
        ]
    if not isinstance(layers, list | tuple) or not all(isinstance(each, Dense) for each in layers):
        raise InputError(f"layers is {quote(layers)}, but must be a list of Dense.")
    placed = _place_norms(norms, layers)
    return layers, [_as_weights(entry, placed.get(i, {})) for i, entry in enumerate(denses)]


def _as_weights(dense: LayerParams, norms: Mapping[str, LayerParams]) -> Weights:
    own = {
        role: NormWeights(norm["scale"], _bias_of(norm, "scale")) for role, norm in norms.items()
    }
    return Weights.of(dense["kernel"], _bias_of(dense, "kernel"), own)


def _bias_of(entry: LayerParams, beside: str) -> Floats:
    if "bias" in entry:
        return np.asarray(entry["bias"])
    return read_only(np.zeros(np.shape(entry[beside])[-1:]))


def _place_norms(found: _NamedNorms, layers: Sequence[Dense]) -> dict[int, dict[str, LayerParams]]:
    """For each layer, the variables of its norms. Those of one kind are taken in order."""
    wanted = [norm for i, layer in enumerate(layers) for norm in graph.norms_of(i, layer)]
    if len(found) != len(wanted):
        raise InputError(
            f"The variables hold {len(found)} norms, {quote([name for name, _ in found])}, but "
            f"the layers have {len(wanted)}. Give layers= that say where each stands."
        )

    def centres(name: str, params: LayerParams) -> bool:
        is_named_by_flax = name.startswith(("LayerNorm", "RMSNorm"))
        return name.startswith("LayerNorm") if is_named_by_flax else "bias" in params

    left, placed = list(found), dict[int, dict[str, LayerParams]]()
    for norm in wanted:
        own_name = flax_name(norm.layer, norm.role)
        suited = [i for i, (name, _) in enumerate(left) if name == own_name]
        suited += [i for i, each in enumerate(left) if centres(*each) == norm.centres]
        if not suited:
            raise InputError(
                f"layers[{norm.layer}] {norm.describe()}, but the variables have only "
                f"{quote([name for name, _ in left])} left for it."
            )
        _, params = left.pop(suited[0])
        placed.setdefault(norm.layer, {})[norm.role] = params
    return placed


def _unboxed(variables: PyTree) -> PyTree:
    """Plain dicts of arrays. Linen boxes an array that has partitioning names, and NNX each one."""
    if isinstance(variables, Mapping):
        unboxed = {name: _unboxed(entry) for name, entry in variables.items()}
        return {name: entry for name, entry in unboxed.items() if entry is not None}  # No bias
    if hasattr(type(variables), "get_value"):  # A variable of NNX.
        return _unboxed(variables.get_value())
    if hasattr(variables, "unbox"):  # `unbox` itself would also apply the names to a mesh.
        return _unboxed(variables.value if hasattr(variables, "value") else variables.unbox())
    return variables


def _find_in(variables: PyTree, own_name: str = "") -> tuple[list[LayerParams], _NamedNorms]:
    """The Dense layers and the norms of one module, each kind in order."""
    if not isinstance(variables, Mapping) or not variables:
        raise InputError(
            f"Found {quote(variables)}, but need a Model or the variables of Dense layers."
        )
    if "kernel" in variables:
        extra = set(variables) - {"kernel", "bias"}
        if extra:
            raise InputError(f"A Dense layer has only kernel and bias, but found {quote(extra)}.")
        return [variables], []
    if _is_norm(own_name, variables):
        return [], [(own_name or "unnamed", variables)]
    if len(variables) == 1:  # "params", or a module that wraps the stack
        ((name, inner),) = variables.items()
        return _find_in(inner, str(name))
    if "params" in variables:
        raise InputError(
            f"The variables hold {quote([name for name in variables if name != 'params'])} beside "
            "'params', but a net has no place for those. If the outputs do not depend on them, "
            "pass variables['params']."
        )
    norms = [name for name, entry in variables.items() if _is_norm(str(name), entry)]
    denses = [name for name in variables if name not in norms]
    for name in denses:
        if not isinstance(variables[name], Mapping) or "kernel" not in variables[name]:
            raise InputError(
                f"The variables hold {quote(name)} beside others, but it is not a Dense layer, nor "
                "a LayerNorm or an RMSNorm with a scale."
            )
    # Our own norms are found by name. Flax numbers each of its two kinds by itself.
    ours = [name for name in norms if re.fullmatch(r"Dense_\d+_(pre_)?norm", str(name))]
    of_rms = [name for name in norms if str(name).startswith("RMSNorm")]
    others = [name for name in norms if name not in ours + of_rms]
    return (
        [entry for name in _in_order(denses) for entry in _find_in(variables[name])[0]],
        [(str(name), variables[name]) for name in ours + _in_order(of_rms) + _in_order(others)],
    )


def _is_norm(name: str, entry: object) -> bool:
    """Flax's other norms have the same variables, so only their names tell them apart."""
    is_other = name.startswith(("BatchNorm", "GroupNorm", "InstanceNorm"))
    return not is_other and isinstance(entry, Mapping) and set(entry) - {"bias"} == {"scale"}


def _in_order(names: list[str]) -> list[str]:
    """JAX sorts dict keys as text, so their order says nothing: only a number at the end does."""
    if len(names) <= 1:
        return names
    stems, by_number = set(), {}
    for name in names:
        match = re.fullmatch(r"(.*?)(\d{1,9})", str(name))
        if match:
            stems.add(match[1])
            by_number[int(match[2])] = name
    if len(by_number) != len(names) or len(stems) != 1:
        raise InputError(
            f"The order of the layers {quote(names)} cannot be told from their names. "
            "Pass them as a list, first to last."
        )
    return [by_number[number] for number in sorted(by_number)]
