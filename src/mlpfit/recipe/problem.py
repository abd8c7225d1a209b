"""The numbers that a net is fitted to or scored on, with what they stand for."""

from dataclasses import dataclass, field

import numpy as np

from mlpfit.base.types import Indices
from mlpfit.encoding.blocks import Matrix, blocks_of, mean_of
from mlpfit.encoding.columns import Columns, Targets
from mlpfit.encoding.encoding import Encoding
from mlpfit.net import graph
from mlpfit.net.net import Net, encoding_of, with_layer_weights


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    """A table's inputs and targets, encoded but not scaled."""

    x: Matrix
    y: Matrix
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
        first = slice(self.targets.class_counts[0])
        return np.concatenate([block[:, first].argmax(1) for block in blocks_of(self.y)])

    def with_unseen_levels_as_average(self, net: Net, training: Indices) -> Net:
        """The net, changed so that a level which no training row has acts as the average one.

        Where one of a column's inputs is 1 in every row, their mean effect can move into the bias.
        """
        source = self.encoding.inputs
        if not isinstance(source, Columns) or not graph.starts_with_affine(net.layers):
            return net
        if net.layers[0].kernel_constraint or net.layers[0].bias_constraint:
            return net  # Moving its weights could take it past that.
        if encoding_of(net).clips:
            return net  # Its first layer does not see the levels as 0 and 1.
        if not any(column.levels for column in source.columns):
            return net
        kernel, bias = (array.astype(float) for array in net.weights[0])
        in_training, in_all = mean_of(self.x, training), mean_of(self.x, np.arange(len(self.x)))
        end = 0
        for column in source.columns:
            own = slice(end, end + column.width)
            end = own.stop
            rows_with_a_one = round(in_all[own].sum() * len(self.x))
            if column.levels and rows_with_a_one >= len(self.x):
                shares = in_training[own]
                average = shares @ kernel[own]
                kernel[own] = (kernel[own] - average) * (shares > 0)[:, None]
                bias += average
        return with_layer_weights(net, 0, kernel, bias)
