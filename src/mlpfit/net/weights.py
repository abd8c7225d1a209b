"""The numbers of one layer, in the layout that computing uses."""

from typing import NamedTuple

from mlpfit.base.arrays import as_floats, read_only
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Floats
from mlpfit.net.dense import Dense


class Weights(NamedTuple):
    """One layer's numbers, as read-only float32 arrays. Without a bias, that is zeros."""

    kernel: Floats
    """Shape `(in, out)`."""
    bias: Floats
    """Shape `(out,)`."""


def checked_weights(layers: tuple[Dense, ...], pairs: object) -> tuple[Weights, ...]:
    """Private copies of one `(kernel, bias)` a layer, once they are known to fit together."""
    if not isinstance(pairs, list | tuple) or len(pairs) != len(layers):
        raise InputError(f"weights must be a list of {len(layers)} (kernel, bias), one a layer.")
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
        weights.append(Weights(read_only(kernel), read_only(bias)))
    return tuple(weights)
