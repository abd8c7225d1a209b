"""Training on standardized numbers, and handing back a net that takes and gives raw ones.

`mlpfit.encoding.scaling` has the arithmetic. This decides which layers may absorb it.
"""

from dataclasses import dataclass

import numpy as np

from mlpfit.base.arrays import checked
from mlpfit.base.types import Floats, Indices
from mlpfit.encoding.blocks import in_blocks
from mlpfit.encoding.encoding import NO_ENCODING, Encoding
from mlpfit.encoding.scaling import NO_UNITS, Scaling, TargetScaling, Units, scaled_inputs
from mlpfit.net import graph
from mlpfit.net.dense import is_free
from mlpfit.net.net import (
    Net,
    can_be_rescaled,
    encoding_of,
    folded_in_place,
    rescaled,
    with_encoding,
    with_layer_weights,
)
from mlpfit.recipe.problem import Problem


@dataclass(frozen=True)
class Standardizer:
    """The way between a problem's raw units and those that its net is trained in."""

    inputs: Scaling | None
    targets: TargetScaling | None

    @classmethod
    def learn(cls, net: Net, problem: Problem, rows: Indices) -> "Standardizer":
        """From these rows. Targets are scaled only if the net's last layer can undo that."""
        inputs = Scaling.standardizing(problem.x, rows)
        can_undo = graph.ends_with_affine(net.layers) and is_free(net.layers[-1])
        if problem.targets.classes or not can_undo:
            return cls(inputs, None)
        return cls(inputs, TargetScaling.standardizing(problem.y, rows))

    def adopt(self, net: Net) -> tuple["Standardizer", Net]:
        """For a net that takes raw numbers: a standardizer and weights that keep its function."""
        if self.inputs and can_be_rescaled(net):
            net = rescaled(net, self.inputs)
        targets = self.targets and self.targets.keeping_constants()
        if targets:
            net = with_layer_weights(net, -1, *targets.adopt(*net.weights[-1]))
        return Standardizer(encoding_of(net).scaling, targets), with_encoding(net, NO_ENCODING)

    def keeping_constants(self) -> "Standardizer":
        """For rows still to come, in which what has been constant so far may vary."""
        return Standardizer(
            self.inputs and self.inputs.keeping_constants(),
            self.targets and self.targets.keeping_constants(),
        )

    def apply(self, problem: Problem, rows: Indices) -> tuple[Floats, Floats]:
        """`x` and `y` of these rows, as they are trained on."""
        x = np.empty((len(rows), problem.x.shape[1]), np.float32)
        y = np.empty((len(rows), problem.y.shape[1]), np.float32)
        for places in in_blocks(np.arange(len(rows)), x.shape[1] + y.shape[1]):
            block = rows[places]
            x[places] = scaled_inputs(problem.x[block], self.inputs, "x", block)
            targets = self.targets.apply(problem.y[block]) if self.targets else problem.y[block]
            y[places] = checked(targets, "y", rows=block)
        return x, y

    def raw(self, net: Net) -> Net:
        """A net that was trained in these units, as one that takes and gives raw numbers."""
        units = NO_UNITS
        if self.targets:
            net = with_layer_weights(net, -1, *self.targets.fold(*net.weights[-1]))
            units = Units(outputs=self.targets.as_units())
        return folded_in_place(with_encoding(net, Encoding(scaling=self.inputs, units=units)))
