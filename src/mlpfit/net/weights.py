"""The numbers of one layer, in the layout that computing uses."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import numpy as np

from mlpfit.base.arrays import as_floats, read_only
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray, Floats
from mlpfit.net import graph
from mlpfit.net.dense import Dense


class NormWeights(NamedTuple):
    """One norm's numbers, each with an entry for every value. An RMS norm's offset is zeros."""

    gain: Floats
    offset: Floats


Norms = dict[str, NormWeights]
"""The `(gain, offset)` of each of a layer's norms, under "pre_norm" and "norm"."""


class _Pair(NamedTuple):
    """What a layer's weights unpack to."""

    kernel: Floats
    """Shape `(in, out)`."""
    bias: Floats
    """Shape `(out,)`."""


class Weights(_Pair):
    """One layer's numbers, as read-only float32 arrays. Without a bias, that is zeros.

    It is a `(kernel, bias)` pair that also carries the layer's norms. So they are not lost from
    `Net(net.layers[:2], net.weights[:2])`.
    """

    _norms: tuple[tuple[str, NormWeights], ...] = ()

    @staticmethod
    def of(kernel: AnyArray, bias: AnyArray, norms: Norms) -> "Weights":
        return NormedWeights.carrying(kernel, bias, norms) if norms else Weights(kernel, bias)

    @property
    def norms(self) -> Norms:
        return dict(self._norms)

    @property
    def arrays(self) -> list[Floats]:
        return [*self, *(array for _, norm in self._norms for array in norm)]


class NormedWeights(Weights):
    """The weights of a layer with norms.

    A copy by `_replace` or `jax.tree.map` loses the norms but keeps this class, so the loss shows.
    """

    @classmethod
    def carrying(cls, kernel: AnyArray, bias: AnyArray, norms: Norms) -> Self:
        weights = cls(kernel, bias)
        weights._norms = tuple(norms.items())
        return weights


def map_weights(function: Callable[..., AnyArray], *each: Weights) -> Weights:
    """Apply `function` to the kernels, to the biases and so on, of layers with the same norms."""
    norms = {
        role: NormWeights(*map(function, *(weights.norms[role] for weights in each)))
        for role in each[0].norms
    }
    kernel, bias = map(function, *each)
    return Weights.of(kernel, bias, norms)


def without_numbers(weights: Weights) -> Weights:
    """The same shapes, with zeros that take no memory."""
    return map_weights(lambda own: np.broadcast_to(np.float32(0), own.shape), weights)


def checked_weights(
    layers: tuple[Dense, ...], pairs: object, norms: object = None
) -> tuple[Weights, ...]:
    """Private copies of one `(kernel, bias)` a layer, once they are known to fit together.

    A norm gets its numbers from `norms`, or else from a net's own pair, or else starts afresh.
    """
    if not isinstance(pairs, list | tuple) or len(pairs) != len(layers):
        raise InputError(f"weights must be a list of {len(layers)} (kernel, bias), one a layer.")
    if norms is not None and (not isinstance(norms, list | tuple) or len(norms) != len(layers)):
        raise InputError(f"norms must be a list of {len(layers)} dicts, one a layer.")
    weights = []
    for i, (layer, pair) in enumerate(zip(layers, pairs, strict=True)):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError(f"weights[{i}] is {quote(pair)}, but must be (kernel, bias).")
        kernel = as_floats(pair[0], f"layers[{i}].kernel")
        bias = as_floats(pair[1], f"layers[{i}].bias")
        # The first kernel decides the number of inputs, of which there must be one at least.
        inputs = layers[i - 1].units if i else max((1, *kernel.shape[:1]))
        if (kernel.shape, bias.shape) != ((inputs, layer.units), (layer.units,)):
            raise InputError(
                f"layers[{i}] has a kernel of shape {kernel.shape} and a bias of shape "
                f"{bias.shape}, but needs {(inputs, layer.units)} and {(layer.units,)}."
            )
        if not layer.use_bias and bias.any():
            raise InputError(f"layers[{i}] has use_bias off, but its bias is not all zeros.")
        own = fresh_norms(layer, inputs)
        if own and norms is None and isinstance(pair, NormedWeights) and not pair.norms:
            raise InputError(
                f"weights[{i}] is a copy of a net's pair that has left its norms behind. Pass "
                "norms=net.norms as well."
            )
        if isinstance(pair, Weights):
            own |= {role: norm for role, norm in pair.norms.items() if role in own}
        own = _checked_norms(i, layer, inputs, own if norms is None else norms[i])
        weights.append(Weights.of(read_only(kernel), read_only(bias), own))
    return tuple(weights)


def fresh_norms(layer: Dense, inputs: int) -> Norms:
    """Gains of 1 and offsets of 0."""
    widths = {norm.role: norm.width(inputs, layer) for norm in graph.norms_of(0, layer)}
    return {
        role: NormWeights(np.ones(width, np.float32), np.zeros(width, np.float32))
        for role, width in widths.items()
    }


def _checked_norms(i: int, layer: Dense, inputs: int, given: object) -> Norms:
    wanted = {norm.role: norm for norm in graph.norms_of(i, layer)}
    if not isinstance(given, Mapping) or given.keys() != wanted.keys():
        keys = f"with the keys {list(wanted)}" if wanted else "with no keys"
        raise InputError(f"norms[{i}] is {quote(given)}, but layers[{i}] needs a dict {keys}.")
    norms = {}
    for role, norm in wanted.items():
        place, pair = f"layers[{i}].{role}", given[role]
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError(f"norms[{i}][{role!r}] is {quote(pair)}, but must be (gain, offset).")
        gain, offset = as_floats(pair[0], f"{place}.gain"), as_floats(pair[1], f"{place}.offset")
        shape = (norm.width(inputs, layer),)
        if not gain.shape == offset.shape == shape:
            raise InputError(
                f"{place} has a gain of shape {gain.shape} and an offset of shape {offset.shape}, "
                f"but both need {shape}."
            )
        if not norm.centres and offset.any():
            raise InputError(f"{place} is an RMS norm, but its offset is not all zeros.")
        # An RMS norm's offset is not stored, so it must not differ even by the sign of a zero.
        norms[role] = NormWeights(
            read_only(gain), read_only(offset if norm.centres else abs(offset))
        )
    return norms
