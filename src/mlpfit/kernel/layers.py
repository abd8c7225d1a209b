"""Which layer graphs the kernel can compute, and how they are described to it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from mlpfit.net.graph import Activation, Affine, Dropout, Fork, Graph, Join, Operation

ELEMENTWISE = (
    *("linear", "relu", "relu6", "leaky_relu", "elu", "selu", "sigmoid", "hard_sigmoid"),
    *("tanh", "softplus", "softsign", "swish", "mish", "gelu", "gelu_new"),
)
"""The kernel's activations, in the order of `Activation` in `native/routines.h`."""

RECORD = np.dtype(
    [
        ("inputs", np.int32),
        ("units", np.int32),
        ("activation", np.int32),
        ("alpha", np.float32),
        ("keep", np.float32),
        ("has_bias", np.int32),
        ("is_residual", np.int32),
    ]
)
"""`Layer` in `native/stack.h`."""


@dataclass(frozen=True)
class FusedLayer:
    """What the kernel does in one go: a product, an activation, dropout, and adding the input."""

    units: int
    use_bias: bool
    activation: str = "linear"
    alpha: float = 0.0
    dropout: float = 0.0
    adds_input: bool = False


def fuse(operations: Graph) -> tuple[FusedLayer, ...] | None:
    """The graph as the kernel's layers, or None if the kernel cannot compute all of it."""
    fused = []
    for _, of_one_layer in groupby(operations, lambda operation: operation.layer):
        layer = _fuse_layer(of_one_layer)
        if layer is None:
            return None
        fused.append(layer)
    return tuple(fused)


def _fuse_layer(operations: Iterable[Operation]) -> FusedLayer | None:
    """From the outside in, as the kernel does them in this order and no other."""
    match list(operations):
        case [Fork(), *inner, Join()]:
            layer = _fuse_layer(inner)
            return layer and replace(layer, adds_input=True)
        case [*inner, Affine() | Activation() as last, Dropout(rate=rate)]:
            layer = _fuse_layer([*inner, last])
            return layer and replace(layer, dropout=rate)
        case [Affine() as affine, Activation() as activation] if activation.name in ELEMENTWISE:
            alpha = activation.arguments.get("alpha", 0.0)
            return FusedLayer(affine.units, affine.use_bias, activation.name, alpha)
        case [Affine() as affine]:
            return FusedLayer(affine.units, affine.use_bias)
    return None


def describe(inputs: int, layers: Sequence[FusedLayer]) -> NDArray[np.void]:
    """One record for each layer."""
    records = np.zeros(len(layers), RECORD)
    records["units"] = [layer.units for layer in layers]
    records["inputs"] = [inputs, *records["units"][:-1]]
    records["activation"] = [ELEMENTWISE.index(layer.activation) for layer in layers]
    records["alpha"] = [layer.alpha for layer in layers]
    records["keep"] = [1 - layer.dropout for layer in layers]
    records["has_bias"] = [layer.use_bias for layer in layers]
    records["is_residual"] = [layer.adds_input for layer in layers]
    return records
