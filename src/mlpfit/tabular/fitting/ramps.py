"""Clipping each input, and setting ramps between its quantiles beside it.

A ramp rises from 0 to 1 between two knots. With them a net learns a threshold as readily as a
tree does. They are worked out in NumPy for training, and two frozen relu layers do the same for a
fitted net:

    layer 1:  each input's distance from its middle knot, upwards and downwards
    layer 2:  for each knot, relu(1 - distance / the knot's distance)

Unlike a difference of two relus, the second layer keeps its digits however wild an input is.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlpfit.base.blocks import Matrix
from mlpfit.base.types import AnyArray, Doubles, Floats, Indices, Mask
from mlpfit.net.affine import Scaling
from mlpfit.net.dense import Dense
from mlpfit.net.net import Net
from mlpfit.tabular.columns import wild
from mlpfit.tabular.columns.levels import FEWEST_ROWS
from mlpfit.tabular.columns.wild import Tally
from mlpfit.tabular.reading.ranges import rounded_outwards

_ALL_RAMPS, _FEWEST_RAMPS, _MOST_RAMPS = 320, 4, 40
_RAMPS_A_ROOT_OF_ROWS = 0.6
_MANY_VALUES = 16
_EVEN_SHARE = 0.25
"""So many of the knots go by the range and not by the rows, for the sake of a long tail."""
_LEAST_GAP = 2**-7
"""Between two knots, over their distance from the middle one. float32 would blur a smaller one."""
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
    """The one that each feature reads."""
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
        tallies = wild.tallies(x)
        numbers = sum(min(len(t.values) - 1, _MANY_VALUES) for t in tallies if len(t.values) > 2)
        wanted = min(
            _ALL_RAMPS * _MANY_VALUES / max(numbers, 1), _RAMPS_A_ROOT_OF_ROWS * len(x) ** 0.5
        )
        count = int(np.clip(wanted, _FEWEST_RAMPS, _MOST_RAMPS))
        offsets, scales, each = zip(
            *(_of_input(i, tally, count) for i, tally in enumerate(tallies)), strict=True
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
        return ramps if len(sides) * (len(tallies) + len(knots)) <= _MOST_FROZEN_WEIGHTS else None

    @property
    def width(self) -> int:
        return len(self.inputs)

    def of(self, scaled: Floats) -> Floats:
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
        """A net of these features, as one of the scaled inputs."""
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


def _of_input(i: int, tally: Tally, count: int) -> tuple[float, float, list[_Feature]]:
    """Its offset, its scale, and its features, among which are up to `count` ramps."""
    values, counts = tally
    if len(values) == 1:
        return values[0], 0, []
    low, high = tally.tame_range(wild.OF_CLIPPED_INPUTS)
    is_flag = len(values) == 2 and (counts.min() >= FEWEST_ROWS or values.tolist() == [0, 1])
    if is_flag:
        knots = values
    else:
        is_tame = (low <= values) & (values <= high)
        knots = _knots(_pooled(Tally(values[is_tame], counts[is_tame])), count)
    # A float32 offset and a power of two fold into the first layer with no rounding.
    middle = knots[(len(knots) - 1) // 2]
    offset = float(np.float32(middle))
    if abs(offset - middle) > _LEAST_GAP * np.diff(knots).min(initial=high - low):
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
    lowest, highest = (np.array(rounded_outwards(low, high, wild.MARGIN)) - middle) * scale
    whole = feature(lowest, highest, is_ramp=False, is_standard=True)
    return offset, scale, [whole, *(feature(*ends, is_ramp=True) for ends in _spaced(knots))]


def _pooled(tally: Tally) -> Tally:
    """The values that many rows have, and the means of runs of rarer ones that have as many.

    Knots can be read from a net's weights, so none may give away the value of a single row.
    """
    pools, rows, total = [], 0, 0.0
    for value, count in zip(tally.values.tolist(), tally.counts.tolist(), strict=True):
        rows, total = rows + count, total + count * value
        if rows >= FEWEST_ROWS:
            pools.append((value, count) if count >= FEWEST_ROWS else (total / rows, rows))
            rows, total = 0, 0.0
    return Tally(*map(np.array, zip(*pools or [(total / rows, rows)], strict=True)))


def _knots(tally: Tally, count: int) -> Doubles:
    """Some of the distinct values, with both ends. A common one counts for one ramp at most."""
    values, counts = tally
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
        if np.float32(high - low) > _LEAST_GAP * max(abs(low), abs(high), _LEAST_GAP**3):
            ends.append((low, high))
            low = high
    return ends
