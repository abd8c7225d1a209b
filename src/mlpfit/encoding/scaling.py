"""Scaling inputs and targets: learning it, applying it, and moving it in and out of weights.

All of it is done in float64, as an input such as 1.7e9 ± 100 has no digits to spare in float32.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlpfit.base.arrays import as_array, checked
from mlpfit.base.checks import FLOAT32_MAX, finite, optional, positive
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray, ArrayLike, Doubles, Floats, Rows
from mlpfit.base.vocabulary import Spec, Vocabulary
from mlpfit.encoding.blocks import Matrix, blocks_of
from mlpfit.encoding.part import Part
from mlpfit.encoding.spread import Spread

Scalers = Spec | Sequence[Spec | None]
"""The option `scale`: one scaler for all inputs, or one or None for each."""

MAX_FOLDED_OFFSET = 4096
"""In units of an input's spread. There, float32 rounds it by 1/4000 of that spread."""
_MAX_FLOAT32_OFFSET = 2**17
_LEAST_COUNT = 1e-6
_LEAST_FOLDED_SCALE, _GREATEST_FOLDED_SCALE = 1e-30, 1e30


class InputScaling(NamedTuple):
    """How a net scales its inputs, in the terms of `Net.with_scaling`.

    An input that never varied in a fit has float32's largest `std`, which gives it no effect.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    clip: float | None


class Scaling(Part, frozen=True):
    """An offset and a scale for each input. The first layer sees `(x - offset) * scale`.

    An input that never varied has a scale of 0, and so no effect.
    """

    offset: tuple[float, ...]
    scale: tuple[float, ...]
    clip: float | None = None
    """The scaled inputs are kept within this of 0. `fold`, `adopt` and `split` leave it out."""

    @classmethod
    def of(cls, offset: ArrayLike, scale: ArrayLike, clip: float | None = None) -> "Scaling":
        return cls(tuple(map(float, offset)), tuple(map(float, scale)), clip)

    @classmethod
    def given(cls, mean: ArrayLike, std: ArrayLike, clip: object, inputs: int) -> "Scaling":
        """The arguments of `Net.with_scaling`, checked."""
        means, deviations = _each_input(mean, "mean", inputs), _each_input(std, "std", inputs)
        for i in np.flatnonzero(deviations < 1 / FLOAT32_MAX):
            raise InputError(
                f"std[{i}] is {deviations[i]}, but must be above 0. For an input that has not "
                "varied, give 1, or add a small number as in sqrt(variance + 1e-8)."
            )
        scale = np.where(deviations < FLOAT32_MAX, 1 / deviations, 0)
        return cls.of(means.tolist(), scale.tolist(), optional(positive)(clip, "clip"))

    def as_given(self) -> InputScaling:
        std = tuple(1 / scale if scale else FLOAT32_MAX for scale in self.scale)
        return InputScaling(self.offset, std, self.clip)

    @classmethod
    def learn(cls, scalers: Scalers, spread: Spread) -> "Scaling":
        """What the caller's choice of scalers makes of inputs with this spread."""
        width = len(spread.mean)
        offset, scale = np.zeros(width), np.ones(width)
        for i, scaler in enumerate(parse_scalers(scalers, width)):
            if scaler is not None:
                offset[i], scale[i] = SCALERS.bind(scaler)(spread.of_column(i))
        return cls.of(offset, scale)

    @classmethod
    def standardizing(cls, x: Matrix) -> "Scaling":
        """The standard scaling of these rows. It would blow a rare flag up, so 0/1 is centred."""
        offset, scale = standard(Spread.of_rows(x))
        is_flag = np.ones(len(scale), bool)
        for block in blocks_of(x):
            is_flag &= ((block == 0) | (block == 1)).all(0)
            if not is_flag.any():
                break
        return cls.of(offset, np.where(is_flag & (scale > 0), 1, scale))

    @cached_property
    def _vectors(self) -> tuple[Doubles, Doubles]:
        return np.array(self.offset), np.array(self.scale)

    def apply(self, x: AnyArray) -> Doubles:
        offset, scale = self._vectors
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = (np.asarray(x, np.float64) - offset) * scale
        if self.clip is None:
            return scaled
        # An infinite input stays so, for the checks to find.
        return np.where(np.isinf(x), scaled, np.minimum(np.maximum(scaled, -self.clip), self.clip))

    def picked(self, places: Sequence[int]) -> "Scaling":
        """The scaling of these inputs, in this order."""
        offset, scale = self._vectors
        return Scaling.of(offset[list(places)], scale[list(places)], self.clip)

    def changed_inputs(self) -> list[int]:
        offset, scale = self._vectors
        return np.flatnonzero((offset != 0) | (scale != 1)).tolist()

    def keeping_constants(self, old: "Scaling | None" = None) -> "Scaling":
        """This scaling, but inputs that never varied keep their effect: their `old` scale, or 1."""
        offset, scale = self._vectors
        return Scaling.of(offset, np.where(scale == 0, old.scale if old else 1, scale), self.clip)

    def coarse_inputs(self) -> list[int]:
        """Those so far from 0 that float32 cannot hold them to a hundredth of their spread."""
        offset, scale = self._vectors
        with np.errstate(over="ignore"):
            is_far = np.abs(offset * scale) > _MAX_FLOAT32_OFFSET
        is_extreme = (np.abs(offset) > FLOAT32_MAX) | (np.abs(scale) > FLOAT32_MAX)
        is_lost = (scale != 0) & (np.abs(scale) < _LEAST_FOLDED_SCALE)
        return np.flatnonzero(is_far | is_extreme | is_lost).tolist()

    def split(self) -> tuple["Scaling", "Scaling"]:
        """The part that float32 weights can absorb, and the rest. Each input is in just one."""
        offset, scale = self._vectors
        size = np.abs(scale)
        is_near_zero = np.abs(offset) * size <= MAX_FOLDED_OFFSET
        is_moderate = (size >= _LEAST_FOLDED_SCALE) & (size <= _GREATEST_FOLDED_SCALE)
        folds = is_near_zero & (is_moderate | (size == 0))
        return (
            Scaling.of(np.where(folds, offset, 0), np.where(folds, scale, 1)),
            Scaling.of(np.where(folds, 0, offset), np.where(folds, 1, scale)),
        )

    def fold(self, kernel: AnyArray, bias: AnyArray) -> tuple[Doubles, Doubles]:
        """Weights that take raw inputs, from those that take scaled ones."""
        offset, scale = self._vectors
        raw_kernel = kernel.astype(np.float64) * scale[:, None]
        return raw_kernel, bias - offset @ raw_kernel

    def as_units(self, then: "Scaling | None" = None) -> "Scaling":
        """This scaling and `then` another, as one that can be undone in float32.

        What never varied is measured by its own size.
        """
        offset, scale = self._vectors
        scale = np.where(scale == 0, 1 / np.maximum(np.abs(offset), 1), scale)
        if then is not None:
            offset, scale = offset + np.array(then.offset) / scale, scale * then.scale
        size = np.abs(scale).clip(_LEAST_FOLDED_SCALE, _GREATEST_FOLDED_SCALE)
        return Scaling.of(offset.clip(-FLOAT32_MAX, FLOAT32_MAX), np.copysign(size, scale))

    def roughly(self) -> "Scaling":
        """Units that serve training as well as these.

        From an exact mean and deviation, one could work out a column's only value that is not 0.
        """
        offset, scale = self._vectors
        size = 2 ** (np.rint(2 * np.log2(np.abs(scale))) / 2)
        return Scaling.of(
            np.rint(8 * offset * size) / (8 * size), np.copysign(size, scale)
        ).as_units()

    def adopt(self, kernel: Floats, bias: Floats, old: "Scaling | None") -> tuple[Doubles, Doubles]:
        """Weights that compute under this scaling what the given ones did under `old`."""
        offset, scale = self._vectors
        old = old or Scaling.of(np.zeros_like(offset), np.ones_like(scale))
        raw_kernel = kernel * np.array(old.scale)[:, None]
        new_kernel = raw_kernel / _infinite_if_zero(scale)[:, None]
        return new_kernel, bias + (offset - old.offset) @ raw_kernel


class Scaler(NamedTuple):
    """A `Scaling` as float32 arrays, for ONNX and for a compiled call that takes it as data."""

    offset: AnyArray
    remainder: AnyArray
    """What float32 rounded off the offset, which may be much of an input's spread."""
    scale: AnyArray
    clip: AnyArray | None

    @classmethod
    def of(cls, scaling: Scaling) -> "Scaler":
        offset = np.array(scaling.offset, np.float32)
        return cls(
            offset,
            (np.array(scaling.offset) - offset).astype(np.float32),
            np.array(scaling.scale, np.float32),
            None if scaling.clip is None else np.array(scaling.clip, np.float32),
        )


class Units(Part, frozen=True):
    """The standardized units that a net was trained in, before its weights absorbed them.

    They change no prediction. Training goes on in them, as one rate could not suit raw weights.
    """

    inputs: Scaling | None = None
    """Of what the first layer sees."""
    outputs: Scaling | None = None


NO_UNITS = Units()


def scaled_inputs(x: AnyArray, scaling: Scaling | None, name: str, rows: Rows | None) -> Floats:
    """What the first layer sees of raw `x`. That must be finite, and an error quotes `x` itself."""
    if scaling is None:
        return checked(x, name, rows=rows)
    return checked(scaling.apply(x), name, rows=rows, quoting=x)


class TargetScaling(NamedTuple):
    """The mean and deviation of each target. A net is trained on `(y - mean) / deviation`.

    A target that never varied has a deviation of 0, and so is always predicted to be its mean.
    """

    mean: AnyArray
    deviation: AnyArray

    @classmethod
    def standardizing(cls, y: Matrix) -> "TargetScaling":
        spread = Spread.of_rows(y)
        return cls(spread.mean, spread.deviation)

    def apply(self, y: Doubles) -> Doubles:
        return (y - self.mean) / self.keeping_constants().deviation

    def undo(self, scaled: AnyArray) -> AnyArray:
        return scaled * self.deviation + self.mean

    def keeping_constants(self) -> "TargetScaling":
        """This scaling, with a deviation of 1 for targets that never varied, so that they may."""
        return TargetScaling(self.mean, np.where(self.deviation == 0, 1, self.deviation))

    def as_units(self) -> Scaling:
        return Scaling.of(self.mean, 1 / _infinite_if_zero(self.deviation)).as_units()

    def fold(self, kernel: Floats, bias: Floats) -> tuple[Doubles, Doubles]:
        """A last layer that gives raw targets, from one that gives scaled ones."""
        return kernel * self.deviation, self.undo(bias)

    def adopt(self, kernel: Floats, bias: Floats) -> tuple[Doubles, Doubles]:
        """A last layer that gives scaled targets, from one that gives raw ones."""
        return kernel / self.deviation, (bias - self.mean) / self.deviation


class CountScaling(TargetScaling):
    """For targets that cannot be negative. Outputs are unscaled, and then go into a softplus."""

    @classmethod
    def standardizing(cls, y: Matrix) -> "CountScaling":
        spread = Spread.of_rows(y)
        mean = np.maximum(spread.mean, _LEAST_COUNT)
        # Below 1 a softplus is an exponential, so a step of 1 suits however small the counts are.
        return cls(mean + np.log(-np.expm1(-mean)), np.maximum(spread.deviation, 1))


def parse_scalers(scalers: Scalers, width: int) -> tuple[Spec | None, ...]:
    """The scaler of each input."""
    each = [scalers] * width if isinstance(scalers, str | Mapping) else scalers
    if not isinstance(each, list | tuple) or len(each) != width:
        raise InputError(
            f"scale is {quote(scalers)}, but must be 'standard', 'min_max', or a list with one "
            f"of them or None for each of the {width} inputs."
        )
    return tuple(None if scaler is None else SCALERS.parse(scaler, "scale") for scaler in each)


def standard(spread: Spread) -> tuple[Doubles, Doubles]:
    """The offset and scale that give a mean of 0 and a deviation of 1."""
    return spread.mean, 1 / _infinite_if_zero(spread.deviation)


def min_max(
    spread: Spread, *, minimum: float = 0.0, maximum: float = 1.0
) -> tuple[Doubles, Doubles]:
    """The offset and scale that give this range."""
    if minimum >= maximum:
        raise InputError(f"scale.minimum is {minimum}, but must be below maximum, {maximum}.")
    span = (spread.high - spread.low) / (maximum - minimum)
    return spread.low - minimum * span, 1 / _infinite_if_zero(span)


SCALERS = Vocabulary(
    {"standard": standard, "min_max": min_max}, checks={"minimum": finite, "maximum": finite}
)


def _each_input(values: ArrayLike, name: str, inputs: int) -> Doubles:
    array = as_array(values, name)
    if array.shape not in ((), (inputs,)):
        raise InputError(
            f"{name} has shape {array.shape}, but must be one number, or one for each of the "
            f"{inputs} inputs."
        )
    array = np.broadcast_to(array.astype(np.float64), inputs)
    checked(array, name)
    return array


def _infinite_if_zero(divisor: Doubles) -> Doubles:
    """Dividing by this gives 0 where it would have failed."""
    return np.where(divisor == 0, np.inf, divisor)
