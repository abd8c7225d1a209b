"""The numbers that a net is fitted to or scored on, with what they stand for."""

from dataclasses import dataclass, field

import numpy as np

from mlpfit.base.types import Doubles, Indices
from mlpfit.encoding.columns import Columns, Targets
from mlpfit.encoding.encoding import Encoding
from mlpfit.net import graph
from mlpfit.net.net import Net, with_layer_weights


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    """A table's inputs and targets, encoded but not scaled."""

    x: Doubles
    y: Doubles
    """Values, or one-hot classes."""
    rows: Indices
    """The table's numbers for the rows of `x` and `y`."""
    encoding: Encoding
    """The names that a fitted net is given."""
    targets: Targets
    """What the columns of `y` are, even if a fitted net is not told."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def strata(self) -> Indices:
        """What a split should keep in proportion: each row's class of the first target, or 0."""
        if not self.targets.classes:
            return np.zeros(len(self.y), np.intp)
        return self.y[:, : self.targets.class_counts[0]].argmax(1)

    def with_unseen_levels_as_average(self, net: Net, training: Indices) -> Net:
        """The net, changed so that a level which no training row has acts as the average one.

        Where one of a column's inputs is 1 in every row, their mean effect can move into the bias.
        """
        source = self.encoding.inputs
        if not isinstance(source, Columns) or not graph.starts_with_affine(net.layers):
            return net
        if net.layers[0].kernel_constraint or net.layers[0].bias_constraint:
            return net  # Moving its weights could take it past that.
        kernel, bias = (array.astype(float) for array in net.weights[0])
        end = 0
        for column in source.columns:
            own = slice(end, end + column.width)
            end = own.stop
            hot = self.x[:, own]
            if column.levels and hot.any(1).all():
                shares = hot[training].mean(0)
                average = shares @ kernel[own]
                kernel[own] = (kernel[own] - average) * (shares > 0)[:, None]
                bias += average
        return with_layer_weights(net, 0, kernel, bias)
