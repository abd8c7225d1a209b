"""Clipping each input, and setting ramps between its quantiles beside it.

A ramp rises from 0 to 1 between two knots. With them a net learns a threshold as readily as a
tree does. They are worked out in NumPy for training, and two frozen relu layers do the same for a
fitted net:

    layer 1:  each input's distance from its middle knot, upwards and downwards
    layer 2:  for each knot, relu(1 - distance / the knot's distance)

Unlike a difference of two relus, the second layer keeps its digits however far out an input is.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlpfit.base.types import AnyArray, Doubles, Floats, Indices, Mask
from mlpfit.net.affine import Scaling
from mlpfit.net.dense import Dense
from mlpfit.net.net import Net
from mlpfit.tabular.blocks import Matrix
from mlpfit.tabular.columns.learning import FEWEST_ROWS
from mlpfit.tabular.fitting import outliers
from mlpfit.tabular.reading.ranges import rounded_outwards

_ALL_RAMPS = 320
"""The ramps that the inputs share among them."""
_FEWEST_RAMPS, _MOST_RAMPS, _RAMPS_A_ROOT_OF_ROWS = 4, 40, 0.6
"""The limits on the ramps of one input."""
_MANY_VALUES = 16
"""An input with fewer distinct values counts as only a part of one when ramps are shared out."""
_EVEN_SHARE = 0.25
"""This share of the knots goes by the range and not by the rows, for the sake of a long tail."""
_LEAST_STEP = 2**-7
"""The least step between knots, over their distance from the middle one, that float32 keeps."""
_PADDING = 16
"""Features come in multiples of this, so that like tables share compiled code."""
_MOST_INPUTS, _MOST_FROZEN_WEIGHTS = 2048, 2**22


class _Feature(NamedTuple):
    """One scaled input, kept between two ends."""

    input: int
    low: float
    high: float
    centre: float
    scale: float
    variance: float
    is_ramp: bool


@dataclass(frozen=True, eq=False)
class Ramps:
    """What a net is trained on. Each feature is `(clip(input, low, high) - centre) * scale`."""

    scaling: Scaling
    """What the inputs go through first. It puts their middle knots at 0."""
    inputs: Indices
    """The input that each feature reads."""
    low: Floats
    high: Floats
    centre: Floats
    scale: Floats
    variance: Floats
    is_ramp: Mask

    @classmethod
    def learn(cls, x: Matrix) -> "Ramps | None":
        """None if no input varies, or if there are so many that the frozen layers would be huge."""
        if x.shape[1] > _MOST_INPUTS:
            return None
        columns = outliers.value_counts(x)
        numbers = sum(min(len(own) - 1, _MANY_VALUES) for own, _ in columns if len(own) > 2)
        wanted = min(
            _ALL_RAMPS * _MANY_VALUES / max(numbers, 1), _RAMPS_A_ROOT_OF_ROWS * len(x) ** 0.5
        )
        count = int(np.clip(wanted, _FEWEST_RAMPS, _MOST_RAMPS))
        offsets, scales, each = zip(
            *(_of_input(i, *column, count) for i, column in enumerate(columns)), strict=True
        )
        features = [feature for own in each for feature in own]
        if not features:
            return None
        blank = features[0]._replace(scale=0, variance=0)
        features += [blank] * (-len(features) % _PADDING)
        inputs, *numbers_of_each, is_ramp = map(np.array, zip(*features, strict=True))
        low, high, centre, scale, variance = (own.astype(np.float32) for own in numbers_of_each)
        ramps = cls(Scaling(offsets, scales), inputs, low, high, centre, scale, variance, is_ramp)
        sides, knots = ramps._sides_and_knots()
        return ramps if len(sides) * (len(columns) + len(knots)) <= _MOST_FROZEN_WEIGHTS else None

    @property
    def width(self) -> int:
        return len(self.inputs)

    def of(self, scaled: Floats) -> Floats:
        """The features of inputs that have gone through `scaling`."""
        features = scaled.take(self.inputs, axis=1)
        np.maximum(features, self.low, out=features)
        np.minimum(features, self.high, out=features)
        features -= self.centre
        features *= self.scale
        return features

    def gains(self, of_ramps: float) -> Doubles:
        """What each feature counts for at the start. Together they have a variance of 1 at most."""
        gains = np.where(self.is_ramp, of_ramps, 1.0) * (self.scale != 0)
        return gains / max(gains**2 @ self.variance, 1) ** 0.5

    def in_front_of(self, net: Net) -> Net:
        """A net that takes these features, behind the two frozen layers that compute them."""
        sides, knots = self._sides_and_knots()
        side_of_knot = {side: i for i, side in enumerate(sides)}
        distances = np.zeros((len(self.scaling.offset), len(sides)))
        hinges = np.zeros((len(sides), len(knots)))
        for (i, sign), unit in side_of_knot.items():
            distances[i, unit] = sign
        for (i, knot), unit in knots.items():
            hinges[side_of_knot[i, np.sign(knot)], unit] = -1 / abs(knot)

        # With reach(k) = |k| * (1 - its hinge):  clip(z) = clip(0) + reach(high) - reach(low)
        kernel, bias = (array.astype(float) for array in net.weights[0])
        kernel = kernel * self.scale[:, None]
        of_hinges = np.zeros((len(knots), len(bias)))
        bias = bias + (np.clip(0, self.low, self.high) - self.centre.astype(float)) @ kernel
        for ends, sign in (self.high, 1), (self.low, -1):
            for i, knot, row in zip(self.inputs.tolist(), ends.tolist(), kernel, strict=True):
                if knot:
                    of_hinges[knots[i, knot]] -= sign * abs(knot) * row
                    bias += sign * abs(knot) * row
        frozen: list[tuple[AnyArray, AnyArray]] = [
            (distances, np.zeros(len(sides))),
            (hinges, np.ones(len(knots))),
        ]
        layers = [Dense(len(own_bias), "relu", trainable=False) for _, own_bias in frozen]
        return Net([*layers, *net.layers], [*frozen, (of_hinges, bias), *net.weights[1:]])

    def _sides_and_knots(self) -> tuple[list[tuple[int, float]], dict[tuple[int, float], int]]:
        """The units of the frozen layers: an input with a sign, and an input with a knot."""
        ends = zip(
            np.tile(self.inputs, 2).tolist(), np.r_[self.low, self.high].tolist(), strict=True
        )
        knots = sorted({(i, knot) for i, knot in ends if knot})
        sides = sorted({(i, float(np.sign(knot))) for i, knot in knots})
        return sides, {knot: unit for unit, knot in enumerate(knots)}


def _of_input(
    i: int, values: Doubles, counts: Indices, count: int
) -> tuple[float, float, list[_Feature]]:
    """The offset, the scale and the features of input `i`, among which are up to `count` ramps."""
    if len(values) == 1:
        return values[0], 0, []
    # However common outliers are, they may be clipped: the net can still tell them from the rest.
    low, high = outliers.inlier_range(values, counts)
    is_flag = len(values) == 2 and (counts.min() >= FEWEST_ROWS or values.tolist() == [0, 1])
    if is_flag:
        knots = values
    else:
        is_inlier = (low <= values) & (values <= high)
        knots = _knots(*_pooled(values[is_inlier], counts[is_inlier]), count)
    # A float32 offset and a power of two fold into the first layer with no rounding.
    middle = knots[(len(knots) - 1) // 2]
    offset = float(np.float32(middle))
    if abs(offset - middle) > _LEAST_STEP * np.diff(knots).min(initial=high - low):
        offset = middle
    scale = 2.0 ** -round(float(np.log2(high - low)))
    z, knots = (values - offset) * scale, (knots - middle) * scale

    def feature(low: float, high: float, *, is_ramp: bool, is_standard: bool = False) -> _Feature:
        clipped = z.clip(low, high)
        centre = np.average(clipped, weights=counts)
        variance = np.average(np.square(clipped - centre), weights=counts)
        factor = variance**-0.5 if is_standard else 1 / (high - low)
        return _Feature(i, low, high, centre, factor, variance * factor**2, is_ramp)

    if is_flag:
        return offset, scale, [feature(*knots, is_ramp=False)]
    lowest, highest = (np.array(rounded_outwards(low, high, outliers.MARGIN)) - middle) * scale
    whole = feature(lowest, highest, is_ramp=False, is_standard=True)
    return offset, scale, [whole, *(feature(*ends, is_ramp=True) for ends in _spaced(knots))]


def _pooled(values: Doubles, counts: Indices) -> tuple[Doubles, Indices]:
    """Values and their counts, with each run of rare values pooled into its mean.

    Knots can be read from a net's weights, so none may give away the value of a single row.
    """
    pools, rows, total = [], 0, 0.0
    for value, count in zip(values.tolist(), counts.tolist(), strict=True):
        rows, total = rows + count, total + count * value
        if rows >= FEWEST_ROWS:
            pools.append((value, count) if count >= FEWEST_ROWS else (total / rows, rows))
            rows, total = 0, 0.0
    means, sizes = zip(*pools or [(total / rows, rows)], strict=True)
    return np.array(means), np.array(sizes)


def _knots(values: Doubles, counts: Indices, count: int) -> Doubles:
    """The values that bound up to `count` ramps. A common value counts for one ramp at most."""
    if len(values) <= count + 1:
        return values
    capped = np.minimum(counts, counts.sum() / count)
    by_rows = capped.cumsum() - capped / 2
    shares = [(place - place[0]) / np.ptp(place) for place in (by_rows, values)]
    mixed = (1 - _EVEN_SHARE) * shares[0] + _EVEN_SHARE * shares[1]
    places = np.interp(np.linspace(0, 1, count + 1), mixed, np.arange(len(values)))
    return values[np.unique(places.round().astype(int))]


def _spaced(knots: Doubles) -> list[tuple[float, float]]:
    """The ends of each ramp. One that would be too steep takes in the next."""
    ends, low = [], knots[0]
    for high in knots[1:]:
        if np.float32(high - low) > _LEAST_STEP * max(abs(low), abs(high), _LEAST_STEP**3):
            ends.append((low, high))
            low = high
    return ends
