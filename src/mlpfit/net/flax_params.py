"""Weights in the layout of Flax's parameters, both ways. It needs neither Flax nor JAX."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mlpfit.base.arrays import read_only
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray, Floats, PyTree
from mlpfit.net.dense import Dense, plain_layer
from mlpfit.net.weights import Weights

LayerParams = Mapping[str, AnyArray]
"""A `"kernel"`, and a `"bias"` if the layer has one."""
Params = dict[str, dict[str, AnyArray]]
"""Those of each layer, under its `flax_name`."""


def flax_name(index: int) -> str:
    return f"Dense_{index}"


def to_params(layers: Sequence[Dense], weights: Iterable[tuple[AnyArray, AnyArray]]) -> Params:
    return {
        flax_name(i): {"kernel": kernel, "bias": bias} if layer.use_bias else {"kernel": kernel}
        for i, (layer, (kernel, bias)) in enumerate(zip(layers, weights, strict=True))
    }


def from_params(params: Params) -> tuple[Weights, ...]:
    """Views of finite NumPy parameters that nobody will write to, such as a trainer's own."""
    return to_weights(params[flax_name(i)] for i in range(len(params)))


def to_weights(entries: Iterable[LayerParams]) -> tuple[Weights, ...]:
    return tuple(Weights(entry["kernel"], _bias_of(entry)) for entry in entries)


def find_layers(variables: PyTree) -> list[LayerParams]:
    """Each Dense layer in the variables of a caller's module, or of a list of modules, in order."""
    modules = variables if isinstance(variables, list | tuple) else [variables]
    entries = [entry for module in modules for entry in _find_in(module)]
    for i, entry in enumerate(entries):
        shape = np.shape(entry["kernel"])
        if len(shape) != 2:
            raise InputError(f"layers[{i}].kernel has shape {shape}, but must be (in, out).")
    return entries


def plain_layers(entries: Sequence[LayerParams]) -> list[Dense]:
    """Relu layers and a linear last one, in the sizes of these parameters."""
    layers = []
    for i, entry in enumerate(entries):
        layer = plain_layer(np.shape(entry["kernel"])[1], last=i == len(entries) - 1)
        layers.append(replace(layer, use_bias="bias" in entry))
    return layers


def _bias_of(entry: LayerParams) -> Floats:
    if "bias" in entry:
        return np.asarray(entry["bias"])
    return read_only(np.zeros(np.shape(entry["kernel"])[-1:]))


def _find_in(variables: PyTree) -> list[LayerParams]:
    if not isinstance(variables, Mapping) or not variables:
        raise InputError(
            f"Found {quote(variables)}, but need a Model or the variables of Dense layers."
        )
    if "kernel" in variables:
        others = set(variables) - {"kernel", "bias"}
        if others:
            raise InputError(f"A Dense layer has only kernel and bias, but found {quote(others)}.")
        return [variables]
    if len(variables) == 1:  # "params", or a module that wraps the stack
        return _find_in(*variables.values())
    for name, entry in variables.items():
        if not isinstance(entry, Mapping) or "kernel" not in entry:
            raise InputError(
                f"The variables hold {quote(name)} beside others, but it is not a Dense layer."
            )
    return [_find_in(variables[name])[0] for name in _in_order(list(variables))]


def _in_order(names: list[str]) -> list[str]:
    """JAX sorts dict keys as text, so their order says nothing: only a number at the end does."""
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
