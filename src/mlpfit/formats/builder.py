"""Building a net from a model in which norms, activations, scalings and links each stand alone."""

from dataclasses import dataclass, replace

import numpy as np

from mlpfit.base.arrays import FLOAT32, cast
from mlpfit.base.checks import Spec, name_of
from mlpfit.base.errors import InputError, warn
from mlpfit.base.types import AnyArray, ArrayLike, Doubles, Indices
from mlpfit.net import graph
from mlpfit.net.affine import UNSCALED, Scaling, Units, fold
from mlpfit.net.dense import MAX_LAYERS, Dense, has_bound
from mlpfit.net.names import Encoding
from mlpfit.net.net import Net
from mlpfit.net.weights import Norms, NormWeights, Weights

_MAX_INPUTS = 2**24
MAX_WEIGHTS = 2**28
"""As many weights as the largest file holds. A graph can reuse one matrix in many layers."""
_MAX_IDENTITY_WEIGHTS = 2**24
"""The most weights in all identity layers. A larger model may add as many as it has itself."""
_MAX_FOLDED_OFFSET = 32
"""An input's offset over its spread, past which folding would move the outputs' sixth digit."""
_MAX_CLIP_OFFSET = 32
"""The largest bound of a clip that one activation makes. Values are shifted by it and back, so
small ones lose digits."""
_FARTHEST = 2.0**60
"""It stands for any farther bound of a clip, as gradients are multiplied by a bound."""
_MAX_IDENTITY_FOR_DROPOUT = 1024
"""The most units in a layer that only holds a dropout. More would cost more than it is worth."""
_COMMUTE_WITH_DROPOUT = ("relu", "leaky_relu")


def check_inputs(inputs: int) -> None:
    if inputs > _MAX_INPUTS:
        raise InputError(f"The model has more than {_MAX_INPUTS:,} inputs.")


def warn_left_out(place: str, reason: str = "a net cannot train with it") -> None:
    """Warn of a step that is dropped, and that only training would feel."""
    warn(f"{place} is left out, as {reason}. Predictions are the same.")


# An imported scaling is a scale and a shift, with no offset, as a graph's own steps are. If it
# overflows, `Builder.scale` refuses it and names its place.


@np.errstate(all="ignore")
def standardizing(mean: ArrayLike, deviation: ArrayLike) -> Scaling:
    scale = 1 / np.asarray(deviation, float)
    return Scaling(scale=scale, shift=-scale * mean)


@np.errstate(all="ignore")
def batch_norm(mean: AnyArray, variance: AnyArray, epsilon: float) -> Scaling:
    """What a batch norm does before its own gain and offset."""
    return standardizing(mean, np.sqrt(variance.astype(float) + epsilon))


def from_range(low: ArrayLike, high: ArrayLike) -> Scaling:
    """The scaling from this range to that of 0 to 1. A range of no length gives 0."""
    length = np.subtract(high, low)
    return standardizing(low, np.where(length == 0, np.inf, length))


@np.errstate(all="ignore")
def _of_inputs(scaling: Scaling, inputs: int) -> tuple[Scaling, Scaling]:
    """An imported scaling as a net's, and the rest: the shift of an input whose scale is 0."""
    scale, shift = np.broadcast_to(scaling.scale, inputs), np.broadcast_to(scaling.shift, inputs)
    offset = -shift / scale + 0.0
    has_offset = np.isfinite(offset)
    rest = Scaling(shift=np.where(has_offset, 0, shift))
    return Scaling(np.where(has_offset, offset, 0), scale), rest


@np.errstate(all="ignore")
def _fold_into_norm(scaling: Scaling, spec: Spec, norm: NormWeights) -> tuple[NormWeights, Scaling]:
    """The weights of a norm that also scales its outputs, and the shift that an RMS norm cannot."""
    gain = cast(norm.gain * scaling.scale, FLOAT32)
    if name_of(spec) == "rms":
        return NormWeights(gain, norm.offset), Scaling(shift=scaling.shift)
    return NormWeights(gain, cast(scaling(norm.offset), FLOAT32)), UNSCALED


@dataclass(frozen=True)
class _WaitingNorm:
    """A norm that is to be the next layer's `pre_norm`."""

    spec: Spec
    weights: NormWeights
    place: str


class Builder:
    """A net as it is built, one step at a time. `place` is what a message calls a step.

    A step joins a layer beside it if it can, and else gets a frozen identity layer.
    """

    def __init__(self, inputs: int) -> None:
        check_inputs(inputs)
        self.width = inputs
        self._layers: list[Dense] = []
        self._weights: list[Weights] = []
        self._all_weights = self._identity_weights = 0
        self._is_open = False
        """Whether the last layer may take further steps. Once it is linked to, it may not."""
        self._pre_norm: _WaitingNorm | None = None
        self._scale, self._scale_place = UNSCALED, ""
        """The scaling that has yet to be applied to the values so far, after any waiting norm."""
        self._is_at_inputs = True
        self._input_scaling: Scaling | None = None

    def add(self, layer: Dense, kernel: AnyArray, bias: AnyArray | None = None) -> None:
        if len(self._layers) == MAX_LAYERS:
            raise InputError(f"The model has more than {MAX_LAYERS} layers.")
        self._count_weights(kernel.size)
        self._fold_scale_backwards()
        norms: Norms = {}
        if self._pre_norm is not None:
            layer = replace(layer, pre_norm=self._pre_norm.spec)
            norms["pre_norm"] = self._pre_norm.weights
        self._layers.append(replace(layer, use_bias=bias is not None))
        biases = np.zeros(layer.units) if bias is None else bias
        self._weights.append(Weights.of(kernel, biases, norms))
        if self._scale.are_changed.any():
            self._refold(-1, *fold(kernel, biases, before=self._scale))
        self.width, self._is_open = layer.units, True
        self._pre_norm, self._scale = None, UNSCALED

    def use_bias(self) -> None:
        """Give the last layer a bias to train, though it may be zeros."""
        self._layers[-1] = replace(self._layers[-1], use_bias=True)

    def scale(self, scale: Scaling, place: str) -> None:
        """Scale the values. This is folded into weights, or may become the net's own scaling."""
        self._scale, self._scale_place = self._scale.then(scale), place
        if not self._scale.is_finite:
            raise InputError(f"{place} scales its values by numbers that are not finite.")

    def normalize(self, spec: Spec, place: str, *, is_pre_norm: bool = False) -> None:
        """Add a norm. A `scale` that follows becomes its gain and offset.

        `is_pre_norm` gives the norm to the next layer even where the last one could take it.
        """
        self._settle()
        weights = NormWeights(np.ones(self.width, np.float32), np.zeros(self.width, np.float32))
        last = self._linear_last
        if is_pre_norm or last is None or last.dropout or last.norm:
            self._pre_norm, self._is_open = _WaitingNorm(spec, weights, place), False
        else:
            self._layers[-1] = replace(last, norm=spec)
            self._set_norm(weights)

    def activate(self, activation: Spec, place: str) -> None:
        if activation == "linear":
            return
        self._settle()
        last = self._linear_last
        if last is None or (last.dropout and name_of(activation) not in _COMMUTE_WITH_DROPOUT):
            self._add_identity(place)
        self._layers[-1] = replace(self._layers[-1], activation=activation)

    def clip(self, low: ArrayLike, high: ArrayLike, place: str) -> None:
        """Add a clip, as scaled activations or as part of the net's scaling.

        Each bound is one number, or has one for each value. Any may be infinite.
        """
        lows, highs = (np.broadcast_to(np.asarray(own, float), self.width) for own in (low, high))
        for i in np.flatnonzero(~(lows <= highs) | (lows == np.inf) | (highs == -np.inf)):
            raise InputError(f"{place} clips its values from {lows[i]:g} to {highs[i]:g}.")
        low, high = float(lows[0]), float(highs[0])
        bounds = [bound for bound in (low, high) if np.isfinite(bound)]
        if low == high or (lows != low).any() or (highs != high).any():
            self._clip_by_sides(lows, highs, place)
        elif not bounds:
            return
        elif (low, high) == (0, 6):
            self.activate("relu6", place)
        elif self._is_at_inputs and abs(low + high) / 2 <= _MAX_CLIP_OFFSET:
            middle = (low + high) / 2
            scaling, rest = _of_inputs(self._scale.then(Scaling(shift=-middle)), self.width)
            reach = high - middle
            self._input_scaling = Scaling(scaling.offset, scaling.scale, clip=reach)
            self._is_at_inputs, self._scale = False, UNSCALED
            self.scale(Scaling(shift=rest.shift.clip(-reach, reach) + middle), place)
        elif max(map(abs, bounds)) > _MAX_CLIP_OFFSET:
            self._clip_by_sides(lows, highs, place)
        elif len(bounds) == 2:
            self.scale(from_range(low, high).then(Scaling(scale=5, shift=-2.5)), place)
            self.activate("hard_sigmoid", place)
            self.scale(Scaling(scale=high - low, shift=low), place)
        else:
            sign = 1 if np.isfinite(low) else -1
            self.scale(Scaling(scale=sign, shift=-sign * bounds[0]), place)
            self.activate("relu", place)
            self.scale(Scaling(scale=sign, shift=bounds[0]), place)

    def _clip_by_sides(self, low: Doubles, high: Doubles, place: str) -> None:
        """A relu6 for the values above 0, one for those below, and a layer that adds the two.

        Nothing is shifted, unless 0 is out of bounds, so small values keep all their digits.
        """
        width, pivot = self.width, np.clip(0, low, high)
        reach = (np.concatenate([high - pivot, low - pivot])).clip(-_FARTHEST, _FARTHEST)
        gains = np.divide(6, reach, out=np.zeros(2 * width), where=reach != 0)
        self._check_fixed_layer(4 * width**2, place)
        twice = np.tile(np.eye(width), 2)
        sides = Dense(2 * width, "relu6", trainable=False)
        self.add(sides, twice * gains, -np.tile(pivot, 2) * gains)
        self.add(Dense(width, trainable=False), (twice * reach / 6).T, pivot)

    def pick(self, places: Indices, place: str) -> None:
        """Keep the values at these places: by cutting the last layer down, or in a frozen one."""
        self._fold_scale_backwards()
        if not (self._is_open and graph.keeps_outputs_apart(self._layers[-1:])):
            self._check_fixed_layer(self.width * len(places), place)
            picking = np.equal.outer(np.arange(self.width), places).astype(np.float32)
            self.add(Dense(len(places), trainable=False), picking)
            return
        scale, shift = (
            np.broadcast_to(own, self.width)[places]
            for own in (self._scale.scale, self._scale.shift)
        )
        last, self._scale = self._weights[-1], Scaling(scale=scale, shift=shift)
        self._count_weights(len(last.kernel) * (len(places) - self.width))
        self._layers[-1], self.width = replace(self._layers[-1], units=len(places)), len(places)
        self._weights[-1] = Weights.of(last.kernel[:, places], last.bias[places], last.norms)

    def drop(self, rate: float, place: str) -> None:
        if not rate:
            return
        if not self._is_open and self.width > _MAX_IDENTITY_FOR_DROPOUT:
            warn_left_out(place, f"it would need a layer of {self.width:,} units to itself")
            return
        if not self._is_open:
            self._add_identity(place)
        earlier = self._layers[-1].dropout
        self._layers[-1] = replace(self._layers[-1], dropout=earlier + rate - earlier * rate)

    def fork(self) -> int:
        """Mark the values so far, for `join`."""
        self._settle()
        self._is_open = False
        return len(self._layers)

    def join(self, fork: int, place: str) -> None:
        """Go on with the sum of the values so far and those that were marked."""
        self._settle()
        if not self._is_open:
            self._add_identity(place)
        self._layers[-1] = replace(self._layers[-1], residual=len(self._layers) - fork)
        self._is_open = False

    def net(self, *, keeps_scaling: bool = False) -> Net:
        """The net. The inputs' scaling is folded in if that loses nothing, unless it is kept."""
        if not self._layers:
            raise InputError("The model has no dense layer.")
        self._settle()
        scaling = self._input_scaling
        encoding = Encoding(scaling=scaling)
        if scaling and not keeps_scaling and self._can_fold(scaling):
            self._refold(0, *fold(*self._weights[0], before=scaling))
            encoding = Encoding(units=Units(scaling.as_units()))
        return Net(self._layers, self._weights)._replace(encoding=encoding)

    @property
    def _linear_last(self) -> Dense | None:
        """The last layer, if it is open and has no activation."""
        is_linear = self._is_open and self._layers[-1].activation == "linear"
        return self._layers[-1] if is_linear else None

    def _settle(self) -> None:
        """Give a norm or a scaling that waits for the next layer an identity layer of its own."""
        self._fold_scale_backwards()
        if self._pre_norm is not None:
            self._add_identity(self._pre_norm.place)
        elif self._scale.are_changed.any():
            self._add_identity(self._scale_place)

    def _fold_scale_backwards(self) -> None:
        """Hand as much of the scale as can be to the layer, norm or inputs before it.

        Every step but a scale begins with this call, so it also notes that the inputs are past.
        """
        scale, last = self._scale, self._linear_last
        was_at_inputs, self._is_at_inputs = self._is_at_inputs, False
        if not scale.are_changed.any():
            return
        if was_at_inputs:
            self._input_scaling, self._scale = _of_inputs(scale, self.width)
        elif self._pre_norm is not None:
            waiting = self._pre_norm
            weights, self._scale = _fold_into_norm(scale, waiting.spec, waiting.weights)
            self._pre_norm = replace(waiting, weights=weights)
        elif last is not None and last.norm:
            weights, self._scale = _fold_into_norm(
                scale, last.norm, self._weights[-1].norms["norm"]
            )
            self._set_norm(weights)
        elif last is not None:
            self._refold(-1, *fold(*self._weights[-1], after=scale))
            self._scale = UNSCALED

    def _can_fold(self, scaling: Scaling) -> bool:
        _, unfoldable = scaling.split()
        offsets = np.abs(scaling.offset * scaling.scale)
        return (
            graph.starts_with_affine(self._layers)
            and not (self._layers[0].kernel_constraint or self._layers[0].bias_constraint)
            and not (scaling.clip or unfoldable.are_changed.any())
            and offsets.max() <= _MAX_FOLDED_OFFSET
        )

    def _refold(self, i: int, kernel: AnyArray, bias: AnyArray) -> None:
        """Give a layer weights that have absorbed a scale."""
        layer = self._layers[i]
        if has_bound(layer) or (layer.kernel_constraint and (kernel < 0).any()):
            warn(
                f"A scale is folded into layers[{i % len(self._layers)}], which loses its "
                "constraint. Predictions are the same."
            )
            layer = replace(layer, kernel_constraint=None, bias_constraint=None)
        self._layers[i] = replace(layer, use_bias=layer.use_bias or bool(bias.any()))
        self._weights[i] = Weights.of(kernel, bias, self._weights[i].norms)

    def _set_norm(self, weights: NormWeights) -> None:
        last = self._weights[-1]
        self._weights[-1] = Weights.of(*last, last.norms | {"norm": weights})

    def _add_identity(self, place: str) -> None:
        self._check_fixed_layer(self.width**2, place)
        self.add(Dense(self.width, trainable=False), np.eye(self.width, dtype=np.float32))

    def _check_fixed_layer(self, weights: int, place: str) -> None:
        """Count the weights of a frozen layer that is about to be added, most of them zeros."""
        self._identity_weights += weights
        own_weights = self._all_weights + weights - self._identity_weights
        if self._identity_weights > max(_MAX_IDENTITY_WEIGHTS, own_weights):
            raise InputError(
                f"{place} cannot join a layer beside it, and is too wide to stand alone: that "
                f"would take {weights:,} weights for {self.width:,} values."
            )

    def _count_weights(self, more: int) -> None:
        self._all_weights += more
        if self._all_weights > MAX_WEIGHTS:
            raise InputError(f"The model has more than {MAX_WEIGHTS:,} weights.")
