"""Building a net from a format in which norms, activations, dropout and links each stand alone."""

from dataclasses import dataclass, replace

import numpy as np

from mlpfit.base.errors import InputError
from mlpfit.base.types import AnyArray
from mlpfit.base.vocabulary import Spec, name_of
from mlpfit.net.dense import MAX_LAYERS, Dense
from mlpfit.net.net import Net
from mlpfit.net.weights import Norms, NormWeights, Weights

_MAX_IDENTITY_WEIGHTS = 2**24
_COMMUTE_WITH_DROPOUT = ("relu", "leaky_relu")


@dataclass(frozen=True)
class _Waiting:
    """A norm that is to be the next layer's `pre_norm`."""

    spec: Spec
    weights: NormWeights
    place: str


class Builder:
    """A net as it is built, one step at a time.

    A step joins the layer before it if it can, and else gets a frozen identity layer.
    """

    def __init__(self, inputs: int) -> None:
        self.width = inputs
        self._layers: list[Dense] = []
        self._weights: list[Weights] = []
        self._identity_weights = 0
        self._is_open = False
        """Whether the last layer may take further steps. Once it is linked to, it may not."""
        self._pre_norm: _Waiting | None = None

    def add(self, layer: Dense, kernel: AnyArray, bias: AnyArray | None = None) -> None:
        if len(self._layers) == MAX_LAYERS:
            raise InputError(f"The model has more than {MAX_LAYERS} layers.")
        norms: Norms = {}
        if self._pre_norm is not None:
            layer = replace(layer, pre_norm=self._pre_norm.spec)
            norms["pre_norm"] = self._pre_norm.weights
        self._layers.append(replace(layer, use_bias=bias is not None))
        biases = np.zeros(layer.units) if bias is None else bias
        self._weights.append(Weights.of(kernel, biases, norms))
        self.width, self._is_open, self._pre_norm = layer.units, True, None

    def normalize(self, spec: Spec, weights: NormWeights, place: str, *, is_pre_norm: bool) -> None:
        """`is_pre_norm` gives it to the next layer even where the last one could take it."""
        self._settle_pre_norm()
        last = self._layers[-1] if self._is_open else None
        if is_pre_norm or last is None or last.activation != "linear" or last.dropout or last.norm:
            self._pre_norm, self._is_open = _Waiting(spec, weights, place), False
            return
        self._layers[-1] = replace(last, norm=spec)
        self._weights[-1] = Weights.of(
            *self._weights[-1], self._weights[-1].norms | {"norm": weights}
        )

    def activate(self, activation: Spec, place: str, *, gain: float = 1) -> None:
        """Go on with `activation(gain * x)`."""
        if activation == "linear":
            return
        last = self._layers[-1] if self._is_open else None
        commutes = name_of(activation) in _COMMUTE_WITH_DROPOUT
        is_free = last and last.activation == "linear" and (commutes or not last.dropout)
        if not is_free or (last and last.norm and gain != 1):
            self._add_identity(place)
        self._layers[-1] = replace(self._layers[-1], activation=activation)
        if gain != 1:
            kernel, bias = (array.astype(float) * gain for array in self._weights[-1])
            self._weights[-1] = Weights.of(kernel, bias, self._weights[-1].norms)

    def drop(self, rate: float, place: str) -> None:
        if not rate:
            return
        if not self._is_open:
            self._add_identity(place)
        earlier = self._layers[-1].dropout
        self._layers[-1] = replace(self._layers[-1], dropout=earlier + rate - earlier * rate)

    def fork(self) -> int:
        """Mark the values so far, for `join`."""
        self._settle_pre_norm()
        self._is_open = False
        return len(self._layers)

    def join(self, fork: int, place: str) -> None:
        """Go on with the sum of the values so far and those that were marked."""
        if not self._is_open:
            self._add_identity(place)
        self._layers[-1] = replace(self._layers[-1], residual=len(self._layers) - fork)
        self._is_open = False

    def net(self) -> Net:
        if not self._layers:
            raise InputError("The model has no dense layer.")
        self._settle_pre_norm()
        return Net(self._layers, self._weights)

    def _settle_pre_norm(self) -> None:
        if self._pre_norm is not None:
            self._add_identity(self._pre_norm.place)

    def _add_identity(self, place: str) -> None:
        self._identity_weights += self.width**2
        if self._identity_weights > _MAX_IDENTITY_WEIGHTS:
            raise InputError(f"{place} follows no linear layer, and is too wide to stand alone.")
        self.add(Dense(self.width, trainable=False), np.eye(self.width, dtype=np.float32))
