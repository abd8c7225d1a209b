"""A gain and a shift for each value, as a batch norm or a scaler has, and folding them away.

Sums are taken in float64, but no float64 copy of a kernel is made, as it may be most of a model.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mlpfit.base.arrays import cast
from mlpfit.base.rules import FLOAT32
from mlpfit.base.types import AnyArray, ArrayLike, Doubles, Floats
from mlpfit.base.vocabulary import Spec, name_of
from mlpfit.encoding.scaling import Scaling
from mlpfit.net.weights import NormWeights

# What overflows here is refused by whoever is given it, with its place.
_quietly = np.errstate(all="ignore")


@dataclass(frozen=True, eq=False)
class Scale:
    """`x * gain + shift`. Each is one number, or has one for every value of a row."""

    gain: Doubles
    shift: Doubles

    @classmethod
    def of(cls, gain: ArrayLike = 1, shift: ArrayLike = 0) -> Self:
        return cls(np.asarray(gain, float), np.asarray(shift, float))

    @classmethod
    @_quietly
    def standardizing(cls, mean: ArrayLike, deviation: ArrayLike) -> Self:
        gain = 1 / np.asarray(deviation, float)
        return cls.of(gain, -gain * mean)

    @classmethod
    @_quietly
    def of_batch_norm(cls, mean: AnyArray, variance: AnyArray, epsilon: float) -> Self:
        """Without the norm's own gain and offset."""
        return cls.standardizing(mean, np.sqrt(variance.astype(float) + epsilon))

    @classmethod
    def from_range(cls, low: ArrayLike, high: ArrayLike) -> Self:
        """From that range to 0 to 1. A range of no length gives 0."""
        length = np.subtract(high, low)
        return cls.standardizing(low, np.where(length == 0, np.inf, length))

    @classmethod
    def of_scaling(cls, scaling: Scaling) -> Self:
        return cls.of(scaling.scale, -np.multiply(scaling.offset, scaling.scale))

    @property
    def changes_values(self) -> bool:
        return bool((self.gain != 1).any() or self.shift.any())

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.gain).all() and np.isfinite(self.shift).all())

    def __call__(self, x: AnyArray) -> Doubles:
        return x * self.gain + self.shift

    @_quietly
    def then(self, other: "Scale") -> "Scale":
        return Scale.of(self.gain * other.gain, other(self.shift))

    @_quietly
    def before(self, kernel: AnyArray, bias: AnyArray) -> tuple[Floats, Doubles]:
        """The weights of a layer that also does this to its inputs."""
        shift = np.broadcast_to(self.shift, len(kernel))
        bias = bias + np.einsum("i,io->o", shift, kernel, dtype=float)
        return _times(kernel, self.gain[..., None]), bias

    @_quietly
    def after(self, kernel: AnyArray, bias: AnyArray) -> tuple[AnyArray, Doubles]:
        """The weights of a linear layer that also does this to its outputs."""
        return _times(kernel, self.gain) if (self.gain != 1).any() else kernel, self(bias)

    @_quietly
    def after_norm(self, spec: Spec, weights: NormWeights) -> tuple[NormWeights, "Scale"]:
        """The weights of a norm that also does this, and the rest: an RMS norm has no offset."""
        gain = cast(weights.gain * self.gain, FLOAT32)
        if name_of(spec) == "rms":
            return NormWeights(gain, weights.offset), Scale.of(1, self.shift)
        return NormWeights(gain, cast(self(weights.offset), FLOAT32)), UNCHANGED

    @_quietly
    def as_scaling(self, inputs: int) -> tuple[Scaling, "Scale"]:
        """This as a net's scaling, and the rest: a shift of an input that has no gain."""
        gain, shift = np.broadcast_to(self.gain, inputs), np.broadcast_to(self.shift, inputs)
        offset = -shift / gain + 0.0
        has_offset = np.isfinite(offset)
        rest = Scale.of(1, np.where(has_offset, 0, shift))
        return Scaling.of(np.where(has_offset, offset, 0), gain), rest


UNCHANGED = Scale.of()


def _times(kernel: AnyArray, factors: Doubles) -> Floats:
    return np.multiply(kernel, factors, out=np.empty(kernel.shape, np.float32), casting="unsafe")
