"""Building a net from a format in which activations and dropout are steps of their own."""

from dataclasses import replace

import numpy as np

from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray
from mlpfit.base.vocabulary import Spec, name_of
from mlpfit.net.dense import MAX_LAYERS, Dense
from mlpfit.net.net import Net

_MAX_IDENTITY_WEIGHTS = 2**24
_COMMUTE_WITH_DROPOUT = ("relu", "leaky_relu")


class Builder:
    """A net as it is built, one step at a time.

    A step joins the layer before it if it can, and else gets a frozen identity layer.
    """

    def __init__(self, inputs: int) -> None:
        self.width = inputs
        self._layers: list[Dense] = []
        self._weights: list[tuple[AnyArray, AnyArray]] = []
        self._identity_weights = 0

    def add(self, layer: Dense, kernel: AnyArray, bias: AnyArray | None = None) -> None:
        if len(self._layers) == MAX_LAYERS:
            raise InputError(f"The model has more than {MAX_LAYERS} layers.")
        self._layers.append(replace(layer, use_bias=bias is not None))
        self._weights.append((kernel, np.zeros(layer.units) if bias is None else bias))
        self.width = layer.units

    def activate(self, activation: Spec, place: str, *, gain: float = 1) -> None:
        """Go on with `activation(gain * x)`."""
        if activation == "linear":
            return
        last = self._layers[-1] if self._layers else None
        commutes = name_of(activation) in _COMMUTE_WITH_DROPOUT
        if last is None or last.activation != "linear" or (last.dropout and not commutes):
            self._add_identity(place)
        self._layers[-1] = replace(self._layers[-1], activation=activation)
        if gain != 1:
            kernel, bias = self._weights[-1]
            self._weights[-1] = kernel.astype(float) * gain, bias.astype(float) * gain

    def drop(self, rate: float, place: str) -> None:
        if not rate:
            return
        if not self._layers:
            self._add_identity(place)
        earlier = self._layers[-1].dropout
        self._layers[-1] = replace(self._layers[-1], dropout=earlier + rate - earlier * rate)

    def net(self) -> Net:
        if not self._layers:
            raise InputError("The model has no dense layer.")
        return Net(self._layers, self._weights)

    def _add_identity(self, place: str) -> None:
        self._identity_weights += self.width**2
        if self._identity_weights > _MAX_IDENTITY_WEIGHTS:
            raise InputError(f"{place} follows no linear layer, and is too wide to stand alone.")
        self.add(Dense(self.width, trainable=False), np.eye(self.width, dtype=np.float32))
