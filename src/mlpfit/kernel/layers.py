"""Which layers the kernel can compute, and how they are described to it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mlpfit.base.vocabulary import name_of
from mlpfit.net.activations import ACTIVATIONS
from mlpfit.net.dense import Dense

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


def is_supported(layer: Dense) -> bool:
    return name_of(layer.activation) in ELEMENTWISE


def describe(inputs: int, layers: Sequence[Dense]) -> NDArray[np.void]:
    """One record for each layer."""
    records = np.zeros(len(layers), RECORD)
    records["units"] = [layer.units for layer in layers]
    records["inputs"] = [inputs, *records["units"][:-1]]
    records["activation"] = [ELEMENTWISE.index(name_of(layer.activation)) for layer in layers]
    records["alpha"] = [ACTIVATIONS.arguments(layer.activation).get("alpha", 0) for layer in layers]
    records["keep"] = [1 - layer.dropout for layer in layers]
    records["has_bias"] = [layer.use_bias for layer in layers]
    records["is_residual"] = [layer.residual for layer in layers]
    return records
