"""Clipping each input, and setting ramps between its quantiles beside it.

A ramp rises from 0 to 1 between two knots. With them a net learns a threshold as readily as a
tree does. They are worked out in NumPy for training, and two frozen relu layers do the same for a
fitted net:

    layer 1:  each input's distance from its middle knot, upwards and downwards
    layer 2:  for each knot, relu(1 - distance / the knot's distance)

Unlike a difference of two relus, the second layer keeps its digits however far out an input is.

For the line, each end of an input has one more unit in both layers. They give how far the input is
on its way from the near end of its `Reach` to the far end, and 0 again soon after that.
"""

from collections.abc import Sequence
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
from mlpfit.tabular.fitting.outliers import Reach
from mlpfit.tabular.reading.ranges import rounded_outwards

_ALL_RAMPS = 320
"""The ramps that the inputs share among them."""
_FEWEST_RAMPS, _MOST_RAMPS = 2, 80
"""The limits on the ramps of one input. A single one would only repeat the input."""
_RAMPS_OF_ROWS, _GROWTH = 0.33, 0.6
"""Nor does an input get more than this factor on this power of the rows."""
_MOST_AMONG_OUTLIERS = 4
_ABRUPT = 10
"""An end is abrupt if its knot is within so many of the rows' mean distances of the last value."""
_FALL = 16
"""Past a far end, the line returns to the near end so many times as steeply as it came."""
_MANY_VALUES = 16
"""An input with fewer distinct values counts as only a part of one when ramps are shared out."""
_EVEN_SHARE = 0.25
"""This share of the knots goes by the range and not by the rows, for the sake of a long tail."""
_LEAST_STEP = 2**-7
"""The least step between knots, over their distance from the middle one, that float32 keeps."""
_PADDING = 16
"""Features come in multiples of this, so that like tables share compiled code."""
_MOST_INPUTS, _MOST_FROZEN_WEIGHTS = 2048, 3 * 2**21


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
    reach: Reach

    @classmethod
    def learn(cls, x: Matrix) -> "Ramps | None":
        """None if no input varies, or if there are so many that the frozen layers would be huge."""
        if x.shape[1] > _MOST_INPUTS:
            return None
        columns = outliers.value_counts(x)
        numbers = sum(min(len(own) - 1, _MANY_VALUES) for own, _ in columns if len(own) > 2)
        wanted = min(
            _ALL_RAMPS * _MANY_VALUES / max(numbers, 1), _RAMPS_OF_ROWS * len(x) ** _GROWTH
        )
        count = min(int(wanted), _MOST_RAMPS) if wanted >= _FEWEST_RAMPS else 0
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
        scaling = Scaling(offsets, scales)
        reach = _reach(columns, scaling, [own[0] for own in each if own])
        ramps = cls(scaling, inputs, low, high, centre, scale, variance, is_ramp, reach)
        firsts, knots = ramps._units(reach)
        weights = len(firsts) * (len(columns) + len(knots) + len(reach.open_ends()))
        return ramps if weights <= _MOST_FROZEN_WEIGHTS else None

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

    def of_features(self, kernel: Doubles, bias: Doubles) -> tuple[Doubles, Doubles]:
        """A linear function of the scaled and clipped inputs, as a function of the features."""
        is_input = ~self.is_ramp & (self.scale != 0)
        rows = kernel[self.inputs] * is_input[:, None]
        return rows / np.where(is_input, self.scale, 1)[:, None], bias + self.centre @ rows

    def in_front_of(self, net: Net, reach: Reach) -> Net:
        """A net behind the two frozen layers that compute its inputs.

        Those are the features, and then one for each of the `reach`'s open ends.
        """
        (firsts, knots), ends = self._units(reach), reach.open_ends()
        first = np.zeros((len(self.scaling.offset), len(firsts)))
        second = np.zeros((len(firsts), len(knots) + len(ends)))
        first_bias, second_bias = np.zeros(first.shape[1]), np.ones(second.shape[1])
        for (i, side, _), unit in firsts.items():
            first[i, unit] = 1 if side else -1
        for (i, knot), unit in knots.items():
            second[firsts[i, knot > 0, "middle"], unit] = -1 / abs(knot)
        nears, fars = (np.abs(self.scaling(own)) for own in (reach.near, reach.far))
        for unit, (side, i) in enumerate(ends.tolist(), len(knots)):
            near, far = nears[side, i], fars[side, i]
            first_bias[firsts[i, side, "far"]] = -far
            second[firsts[i, side, "middle"], unit] = 1 / (far - near)
            second[firsts[i, side, "far"], unit] = -(1 + _FALL) / (far - near)
            second_bias[unit] = -near / (far - near)

        # With reach(k) = |k| * (1 - its hinge):  clip(z) = clip(0) + reach(high) - reach(low)
        kernel, bias = (array.astype(float) for array in net.weights[0])
        kernel, of_ends = kernel[: self.width] * self.scale[:, None], kernel[self.width :]
        of_hinges = np.zeros((len(knots), len(bias)))
        bias = bias + (np.clip(0, self.low, self.high) - self.centre.astype(float)) @ kernel
        for own_knots, sign in (self.high, 1), (self.low, -1):
            for i, knot, row in zip(self.inputs.tolist(), own_knots.tolist(), kernel, strict=True):
                if knot:
                    of_hinges[knots[i, knot]] -= sign * abs(knot) * row
                    bias += sign * abs(knot) * row
        frozen: list[tuple[AnyArray, AnyArray]] = [(first, first_bias), (second, second_bias)]
        layers = [Dense(len(own_bias), "relu", trainable=False) for _, own_bias in frozen]
        third = np.vstack([of_hinges, of_ends]), bias
        return Net([*layers, *net.layers], [*frozen, third, *net.weights[1:]])

    def _units(
        self, reach: Reach
    ) -> tuple[dict[tuple[int, int, str], int], dict[tuple[int, float], int]]:
        """The numbers of the frozen layers' units, but for the second layer's open ends.

        One of the first layer has an input, a side, and the place that it measures from. One of
        the second has an input and a knot.
        """
        ends = zip(
            np.tile(self.inputs, 2).tolist(), np.r_[self.low, self.high].tolist(), strict=True
        )
        knots = sorted({(i, knot) for i, knot in ends if knot})
        firsts = {(i, int(knot > 0), "middle") for i, knot in knots}
        for side, i in reach.open_ends().tolist():
            firsts |= {(i, side, "middle"), (i, side, "far")}
        return (
            {key: unit for unit, key in enumerate(sorted(firsts))},
            {knot: unit for unit, knot in enumerate(knots)},
        )


def _reach(
    columns: Sequence[tuple[Doubles, Indices]], scaling: Scaling, clipped: Sequence[_Feature]
) -> Reach:
    """`clipped` has the feature that is the input itself, for each input that varies."""
    ends = np.zeros((2, len(columns)), np.float32)
    for feature in clipped:
        ends[:, feature.input] = feature.low, feature.high
    near = scaling.inverse()(ends)
    far, rows_beyond = near.copy(), np.zeros(near.shape, np.intp)
    for i in (feature.input for feature in clipped):
        values, counts = columns[i]
        if values.tolist() == [0, 1]:
            continue
        inliers = np.array(outliers.inlier_range(values, counts))
        below, above = np.flatnonzero(values < inliers[0]), np.flatnonzero(values > inliers[1])
        for side, beyond in enumerate([below[::-1], above]):
            rows_beyond[side, i] = counts[beyond].sum()
            # Where many rows lie far out, it is for their targets to show that the trend goes on.
            if rows_beyond[side, i] < FEWEST_ROWS:
                far[side, i] = outliers.far_end(side, near[side, i], inliers, values[beyond])
    return Reach(near, far, rows_beyond, scaling.offset)


def _of_input(
    i: int, values: Doubles, counts: Indices, count: int
) -> tuple[float, float, list[_Feature]]:
    """The offset, the scale and the features of input `i`: itself, and up to `count` ramps."""
    if len(values) == 1:
        return values[0], 0, []
    # However common outliers are, they may be clipped: the net can still tell them from the rest.
    low, high = outliers.inlier_range(values, counts)
    is_flag = len(values) == 2 and (counts.min() >= FEWEST_ROWS or values.tolist() == [0, 1])
    if is_flag:
        knots = values
    else:
        is_inlier = (low <= values) & (values <= high)
        knots = _knots(*_pooled(values[is_inlier], counts[is_inlier]), count or _FEWEST_RAMPS)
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
    # A net may follow a thin tail a little further by itself. But where the rows end abruptly, as
    # dates do, it would have to guess the slope, and the line takes over at the outermost knot.
    ends = (np.array(rounded_outwards(low, high, outliers.MARGIN)) - middle) * scale
    beyond = np.array([counts[values < low].sum(), counts[values > high].sum()])
    gaps = np.abs((np.array([low, high]) - middle) * scale - knots[[0, -1]])
    is_abrupt = (gaps <= _ABRUPT * (high - low) * scale / counts.sum()) & (beyond < FEWEST_ROWS)
    ends = np.where(is_abrupt & (len(knots) > _FEWEST_RAMPS), knots[[0, -1]], ends)
    whole = feature(*ends, is_ramp=False, is_standard=True)
    each = _spaced(knots) if count else []
    # Outliers may be of a kind of their own, such as wholesale orders, with its own thresholds.
    for are_beyond in values < low, values > high:
        if count and counts[are_beyond].sum() >= 2 * FEWEST_ROWS:
            among = _knots(*_pooled(values[are_beyond], counts[are_beyond]), _MOST_AMONG_OUTLIERS)
            each += _spaced((among - middle) * scale)
    return offset, scale, [whole, *(feature(*ends, is_ramp=True) for ends in each)]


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
