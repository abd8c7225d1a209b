"""`Scaling`, the one affine map of values, and `fold`, which moves it into a layer's weights.

A net's inputs, its targets, a batch norm and another tool's scaler are all scaled by it. The sums
are in float64, as an input such as 1.7e9 ± 100 has no digits to spare in float32.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlpfit.base.arrays import checked
from mlpfit.base.checks import FLOAT32_MAX
from mlpfit.base.types import AnyArray, ArrayLike, Doubles, Floats, Json, Mask, Rows

MAX_FOLDED_OFFSET = 4096
"""The largest offset that weights absorb, in spreads. float32 rounds it by 1/4000 of a spread."""
_MAX_FLOAT32_OFFSET = 2**17
"""The largest offset of a float32 input, in spreads. It is rounded by a hundredth of a spread."""
_LEAST_FOLDED_SCALE, _GREATEST_FOLDED_SCALE = 1e-30, 1e30

# NumPy need not warn of an overflow here. The caller's check refuses the value, and says where.
_quietly = np.errstate(all="ignore")


class InputScaling(NamedTuple):
    """How a net scales its inputs, in the terms of `Net.with_scaling`.

    An input that never varied in a fit has float32's largest `std`, which gives it no effect.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    clip: float | None


class Float32Scaling(NamedTuple):
    """A net's scaling as float32 arrays: for exports, and as data of a compiled call."""

    offset: AnyArray
    remainder: AnyArray
    """What float32 rounded off the offset, which may be much of an input's spread."""
    scale: AnyArray
    clip: AnyArray | None


class Scaling:
    """`(x - offset) * scale + shift`, kept within `clip` of 0. It is an immutable value.

    Each of the three is one number, or has one for every value of a row. The offset keeps the
    digits of an input that is far from 0, and the shift says what is left of a value whose scale
    is 0. The scaling of a net has whole vectors and no shift.

    Only a call applies the clip. `then`, `inverse`, `split` and `fold` leave it out.
    """

    def __init__(
        self,
        offset: ArrayLike = 0,
        scale: ArrayLike = 1,
        clip: float | None = None,
        *,
        shift: ArrayLike = 0,
    ) -> None:
        self.offset: Doubles = np.array(offset, np.float64)
        self.scale: Doubles = np.array(scale, np.float64)
        self.shift: Doubles = np.array(shift, np.float64)
        self.clip = clip

    @_quietly
    def __call__(self, x: AnyArray) -> Doubles:
        scaled = np.array(x, np.float64)
        scaled -= self.offset  # In place, as a new array for each step costs more than its sums.
        scaled *= self.scale
        scaled += self.shift
        if self.clip is None:
            return scaled
        # An infinite input stays so, for the checks to find.
        return np.where(np.isinf(x), scaled, np.minimum(np.maximum(scaled, -self.clip), self.clip))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Scaling) and self._numbers == other._numbers)

    def __hash__(self) -> int:
        return hash(self._numbers)

    def __repr__(self) -> str:
        return f"Scaling({self.offset}, {self.scale}, {self.clip}, shift={self.shift})"

    @cached_property
    def _numbers(self) -> tuple[object, ...]:
        vectors = self.offset, self.scale, self.shift
        return *((vector + 0.0).tobytes() for vector in vectors), self.clip  # -0 + 0 is 0.

    @_quietly
    def then(self, other: "Scaling") -> "Scaling":
        """This scaling and then the other, as one."""
        shift = (self.shift - other.offset) * other.scale + other.shift
        return Scaling(self.offset, self.scale * other.scale, shift=shift)

    def inverse(self) -> "Scaling":
        """The way back. A value whose scale is 0 is lost, and comes back as its offset."""
        return Scaling(self.shift, reciprocal(self.scale), shift=self.offset)

    def picked(self, places: list[int]) -> "Scaling":
        """A net's scaling of these values, in this order."""
        return Scaling(self.offset[places], self.scale[places], self.clip)

    @property
    def are_changed(self) -> Mask:
        """Which values are offset, scaled or shifted."""
        return (self.offset != 0) | (self.scale != 1) | (self.shift != 0)

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(vector).all() for vector in (self.offset, self.scale, self.shift))

    def keeping_constants(self, old: "Scaling | None" = None) -> "Scaling":
        """A value that never varied has a scale of 0. This gives it its `old` scale, or else 1."""
        scale = np.where(self.scale == 0, old.scale if old else 1, self.scale)
        return Scaling(self.offset, scale, self.clip, shift=self.shift)

    @_quietly
    def coarse_inputs(self) -> list[int]:
        """The inputs that float32 cannot scale, or cannot hold to a hundredth of their spread."""
        size = np.abs(self.scale)
        is_far = np.abs(self.offset) * size > _MAX_FLOAT32_OFFSET
        is_extreme = (np.abs(self.offset) > FLOAT32_MAX) | (size > FLOAT32_MAX)
        is_lost = (size != 0) & (size < _LEAST_FOLDED_SCALE)
        return np.flatnonzero(is_far | is_extreme | is_lost).tolist()

    def split(self) -> tuple["Scaling", "Scaling"]:
        """The part that float32 weights can absorb, and the rest. Each input is in just one."""
        offset, scale, size = self.offset, self.scale, np.abs(self.scale)
        is_near_zero = np.abs(offset) * size <= MAX_FOLDED_OFFSET
        is_moderate = (size >= _LEAST_FOLDED_SCALE) & (size <= _GREATEST_FOLDED_SCALE)
        folds = is_near_zero & (is_moderate | (size == 0))
        return (
            Scaling(np.where(folds, offset, 0), np.where(folds, scale, 1)),
            Scaling(np.where(folds, 0, offset), np.where(folds, 1, scale)),
        )

    def as_units(self, then: "Scaling | None" = None) -> "Scaling":
        """This scaling and `then` another, as one with no shift that float32 can undo.

        A value that never varied is measured by its own size.
        """
        offset = self.offset
        scale = np.where(self.scale == 0, 1 / np.maximum(np.abs(offset), 1), self.scale)
        if then is not None:
            offset, scale = offset + then.offset / scale, scale * then.scale
        size = np.abs(scale).clip(_LEAST_FOLDED_SCALE, _GREATEST_FOLDED_SCALE)
        return Scaling(offset.clip(-FLOAT32_MAX, FLOAT32_MAX), np.copysign(size, scale))

    def in_float32(self) -> Float32Scaling:
        offset = self.offset.astype(np.float32)
        return Float32Scaling(
            offset,
            (self.offset - offset).astype(np.float32),
            self.scale.astype(np.float32),
            None if self.clip is None else np.array(self.clip, np.float32),
        )

    def to_json(self) -> dict[str, Json]:
        """The arguments that make a net's scaling, as files and pickles hold them."""
        clip = {} if self.clip is None else {"clip": self.clip}
        return {"offset": self.offset.tolist(), "scale": self.scale.tolist(), **clip}


UNSCALED = Scaling()


class Units(NamedTuple):
    """The standardized units that a net was trained in, before its weights absorbed them.

    They change no prediction. Training goes on in them, as one rate could not suit raw weights.
    """

    inputs: Scaling | None = None
    """From what the first layer sees to standardized inputs."""
    outputs: Scaling | None = None
    """From the outputs to standardized targets."""


NO_UNITS = Units()


@_quietly
def fold(
    kernel: AnyArray,
    bias: AnyArray,
    *,
    before: Scaling | None = None,
    after: Scaling | None = None,
) -> tuple[AnyArray, Doubles]:
    """The weights of the one linear layer that computes `after(before(x) @ kernel + bias)`.

    The kernel keeps its precision. No float64 copy of it is made, as it may be most of a model.
    """

    def times(factors: Doubles) -> AnyArray:
        out = np.empty(kernel.shape, np.promote_types(kernel.dtype, np.float32))
        return np.multiply(kernel, factors, out=out, casting="unsafe")

    if before is not None:
        at_zero = np.broadcast_to(before.shift - before.offset * before.scale, len(kernel))
        bias = bias + np.einsum("i,io->o", at_zero, kernel, dtype=float)
        kernel = times(before.scale[..., None])
    if after is not None:
        bias = after(bias)
        kernel = times(after.scale) if (after.scale != 1).any() else kernel
    return kernel, bias


def scaled_inputs(x: AnyArray, scaling: Scaling | None, name: str, rows: Rows | None) -> Floats:
    """What the first layer sees of raw `x`. That must be finite, and an error quotes `x` itself."""
    if scaling is None:
        return checked(x, name, rows=rows)
    return checked(scaling(x), name, rows=rows, quoting=x)


def reciprocal(divisor: Doubles) -> Doubles:
    """`1 / divisor`, and 0 where that is 0: a value that never varied gets no effect."""
    return 1 / np.where(divisor == 0, np.inf, divisor)
