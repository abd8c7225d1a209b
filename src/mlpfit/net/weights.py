"""The numbers of one layer, in the layout that computing uses."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mlpfit.base.arrays import as_floats, read_only
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Floats
from mlpfit.net.dense import Dense


class Weights(NamedTuple):
    """Read-only float32 arrays. A layer without a bias has zeros."""

    kernel: Floats
    """Shape `(in, out)`."""
    bias: Floats
    """Shape `(out,)`."""


def checked_weights(layers: tuple[Dense, ...], pairs: Any) -> tuple[Weights, ...]:
    """Private copies of one `(kernel, bias)` a layer, once they are known to fit together."""
    if not isinstance(pairs, list | tuple) or len(pairs) != len(layers):
        raise InputError(f"weights must be a list of {len(layers)} (kernel, bias), one a layer.")
    weights = []
    for i, (layer, pair) in enumerate(zip(layers, pairs, strict=True)):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError(f"weights[{i}] is {quote(pair)}, but must be (kernel, bias).")
        kernel = as_floats(pair[0], f"layers[{i}].kernel")
        bias = as_floats(pair[1], f"layers[{i}].bias")
        inputs = layers[i - 1].units if i else max((*kernel.shape[:1], 1))
        if (kernel.shape, bias.shape) != ((inputs, layer.units), (layer.units,)):
            raise InputError(
                f"layers[{i}] has a kernel of shape {kernel.shape} and a bias of shape "
                f"{bias.shape}, but needs {(inputs, layer.units)} and {(layer.units,)}."
            )
        if not layer.use_bias and bias.any():
            raise InputError(f"layers[{i}] has use_bias off, but its bias is not all zeros.")
        weights.append(Weights(read_only(kernel), read_only(bias)))
    return tuple(weights)


def flax_name(index: int) -> str:
    return f"Dense_{index}"


def to_params(layers: tuple[Dense, ...], weights: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """The weights as Flax names them."""
    return {
        flax_name(i): {"kernel": kernel, "bias": bias} if layer.use_bias else {"kernel": kernel}
        for i, (layer, (kernel, bias)) in enumerate(zip(layers, weights, strict=True))
    }


def from_params(params: Mapping[str, Any]) -> tuple[Weights, ...]:
    """Views of finite NumPy parameters that nobody will write to, such as a trainer's own."""
    entries = (params[flax_name(i)] for i in range(len(params)))
    return tuple(Weights(entry["kernel"], bias_of(entry)) for entry in entries)


def bias_of(entry: Mapping[str, Any]) -> Floats:
    if "bias" in entry:
        return np.asarray(entry["bias"])
    return read_only(np.zeros(np.shape(entry["kernel"])[-1:]))


def dense_entries(variables: Any) -> list[Mapping[str, Any]]:
    """The `{"kernel", "bias"}` of each layer in the variables of a Flax module, first to last."""
    if not isinstance(variables, Mapping) or not variables:
        raise InputError(
            f"Found {quote(variables)}, but need a Model or the variables of Dense layers."
        )
    if "kernel" in variables:
        if others := set(variables) - {"kernel", "bias"}:
            raise InputError(f"A Dense layer has only kernel and bias, but found {quote(others)}.")
        return [variables]
    if len(variables) == 1:  # "params", or a module that wraps the stack
        return dense_entries(*variables.values())
    for name, entry in variables.items():
        if not isinstance(entry, Mapping) or "kernel" not in entry:
            raise InputError(
                f"The variables hold {quote(name)} beside others, but it is not a Dense layer."
            )
    # JAX sorts dict keys as text, so the order of the dict says nothing: only numbers do.
    matches = [re.fullmatch(r"(.*?)(\d{1,9})", str(name)) for name in variables]
    numbered = {int(m[2]): entry for m, entry in zip(matches, variables.values(), strict=True) if m}
    if len(numbered) != len(variables) or len({m[1] for m in matches if m}) != 1:
        raise InputError(
            f"The order of the layers {quote(list(variables))} cannot be told from their names. "
            "Pass them as a list, first to last."
        )
    return [dense_entries(numbered[number])[0] for number in sorted(numbered)]
