"""From trained members and the line to the one plain net that is shipped."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from mlpfit.base.types import Doubles, Indices
from mlpfit.net import graph
from mlpfit.net.affine import fold
from mlpfit.net.dense import Dense
from mlpfit.net.net import Net
from mlpfit.net.surgery import with_layer_weights
from mlpfit.tabular.blocks import mean_of
from mlpfit.tabular.columns.data import TableData
from mlpfit.tabular.fitting.blending import Blend
from mlpfit.tabular.fitting.fit import Fit, with_class_counts
from mlpfit.tabular.fitting.linear import Line, LinearModel
from mlpfit.tabular.fitting.outliers import Reach
from mlpfit.tabular.fitting.settings import Method
from mlpfit.tabular.fitting.starting import without_idle_dropout
from mlpfit.training.sweep import ensemble

_MERGED_RATE = 0.2
"""The `lr_scale` of averaged members. Their layers are wide, and never see a negative input, so a
step at the usual rate would move all their units a long way at once."""


class Trained(NamedTuple):
    """A pilot or a member."""

    net: Net
    line: Line | None
    """What was added to its outputs in training. Only the default net's members have one."""
    method: Method


class Merger:
    """Makes fits of nets that were trained from `start`."""

    def __init__(self, start: Fit, training: TableData, *, are_drawn: bool) -> None:
        """The nets `are_drawn` by the recipe, unless the caller gave one."""
        self._start, self._training, self._are_drawn = start, training, are_drawn

    def alone(self, net: Net) -> Fit:
        """The fit of a single net, which has no line."""
        return self._fit_of(self._with_levels_centred(without_idle_dropout(net)))

    def blended(
        self, members: Sequence[Trained], blend: Blend | None, linear: LinearModel, line: Line
    ) -> Fit:
        """The default net. The members of a method divide its share, and `line` gets the rest."""
        counts = Counter(member.method for member in members)
        blend = blend or Blend(counts)
        shares = np.array([blend.of_methods[own.method] / counts[own.method] for own in members])
        shares = blend.gain * np.append((1 - blend.of_line) * shares / shares.sum(), blend.of_line)
        lines = [*(member.line for member in members if member.line), line]
        total = Line(*(np.tensordot(shares, arrays, 1) for arrays in zip(*lines, strict=True)))
        total = total._replace(bias=total.bias + (1 - blend.gain) * linear.at_mean)

        def weighted(net: Net, share: float) -> Net:
            return with_layer_weights(net, -1, *(len(members) * share * w for w in net.weights[-1]))

        net = ensemble.average(list(map(weighted, (own.net for own in members), shares.tolist())))
        net = self._with_levels_centred(self._beside_line(net, total, linear.reach))
        if self._start.ramps and linear.reach:
            slowed = [replace(layer, lr_scale=_MERGED_RATE) for layer in net.layers]
            net = self._start.ramps.in_front_of(net._replace(layers=slowed), linear.reach)
        return self._fit_of(net)

    def _fit_of(self, net: Net) -> Fit:
        net = with_class_counts(net, self._training.targets.class_counts)
        return replace(self._start, net=net, ramps=None)

    def _beside_line(self, net: Net, line: Line, reach: Reach | None) -> Net:
        """A relu net plus the line. In each layer, two units carry each of the line's outputs.

        With ramps, the result also takes what `Ramps.in_front_of` adds for the `reach`.
        """
        scaling, ramps = self._start.x_scaling, self._start.ramps
        assert scaling is not None
        kernel, bias = fold(line.kernel, line.bias, before=scaling.inverse())
        if ramps and reach:
            kernel, bias = ramps.of_features(kernel, bias)
            sides, inputs = reach.open_ends().T
            lengths = (reach.far - reach.near)[sides, inputs]
            kernel = np.vstack([kernel, lengths[:, None] * line.trend[inputs]])

        outputs = np.eye(len(bias))
        (first, first_bias), *hidden, (last, last_bias) = net.weights
        first = np.pad(first, [(0, len(kernel) - len(first)), (0, 0)])
        weights = [(np.hstack([first, kernel, -kernel]), np.r_[first_bias, bias, -bias])]
        for own, own_bias in hidden:
            carried = block_diag(own, outputs, outputs)
            weights.append((carried, np.pad(own_bias, (0, 2 * len(bias)))))
        weights.append((np.vstack([last, outputs, -outputs]), last_bias))
        layers = [Dense(len(own_bias), "relu") for _, own_bias in weights[:-1]]
        return Net([*layers, net.layers[-1]], weights)

    def _with_levels_centred(self, net: Net) -> Net:
        """An unseen level has no input, and so gets only the bias.

        Once the mean effect of a column's levels has moved there, it acts as the average level.
        """
        is_adjustable = graph.starts_with_affine(net.layers) and not net.layers[0].kernel_constraint
        if not (self._are_drawn and is_adjustable and self._level_shares):
            return net
        kernel, bias = (array.astype(float) for array in net.weights[0])
        for features, shares in self._level_shares:
            mean = shares @ kernel[features] / shares.sum()
            kernel[features] -= mean
            # The features are centred, so their sum is 1 less the sum of their shares.
            if shares.sum() < 1 - 1e-9:
                bias += (1 - shares.sum()) * mean
        return with_layer_weights(net, 0, kernel, bias)

    @cached_property
    def _level_shares(self) -> list[tuple[Indices, Doubles]]:
        """For each column whose every level has an input: its features, and their share of rows."""
        columns, ramps = self._training.encoding.inputs, self._start.ramps
        if columns is None or not any(column.levels for column in columns.columns):
            return []
        means, found = mean_of(self._training.x), []
        inputs = np.where(ramps.scale, ramps.inputs, -1) if ramps else np.arange(len(means))
        for column, place in zip(columns.columns, columns.slices, strict=True):
            if column.levels and not (column.rare or column.open):
                own = list(range(place.start, place.start + len(column.levels)))
                if column.flag:
                    own.append(place.stop - 1)
                features = np.flatnonzero(np.isin(inputs, own))
                if len(features):
                    found.append((features, means[inputs[features]]))
        return found
