"""Training on standardized numbers, and handing back a net that takes and gives raw ones.

`mlpfit.encoding.scaling` has the arithmetic. This decides which layers may absorb it.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlpfit.base.arrays import checked
from mlpfit.base.types import Floats, Indices
from mlpfit.encoding.columns import Targets
from mlpfit.encoding.encoding import NO_ENCODING, Encoding
from mlpfit.encoding.scaling import (
    NO_UNITS,
    CountScaling,
    Scaling,
    TargetScaling,
    Units,
    scaled_inputs,
)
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
    with_names,
)
from mlpfit.tabular.columns.problem import Problem


@dataclass(frozen=True)
class Standardizer:
    """The way between a problem's raw units and those that its net is trained in."""

    inputs: Scaling | None
    targets: TargetScaling | None

    @classmethod
    def learn(cls, net: Net, problem: Problem) -> "Standardizer":
        """Targets are scaled only if the net's last layer can undo that."""
        inputs = Scaling.standardizing(problem.x)
        can_undo = graph.ends_with_affine(net.layers) and is_free(net.layers[-1])
        if problem.targets.classes or not can_undo:
            return cls(inputs, None)
        return cls(inputs, TargetScaling.standardizing(problem.y))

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

    def x(self, problem: Problem, rows: Indices) -> Floats:
        return scaled_inputs(problem.x[rows], self.inputs, "x", problem.rows[rows])

    def y(self, problem: Problem, rows: Indices) -> Floats:
        values = self.targets.apply(problem.y[rows]) if self.targets else problem.y[rows]
        return checked(values, "y", rows=problem.rows[rows])

    def raw(self, net: Net) -> Net:
        """A net that was trained in these units, as one that takes and gives raw numbers."""
        units = NO_UNITS
        if self.targets:
            net = with_layer_weights(net, -1, *self.targets.fold(*net.weights[-1]))
            units = Units(outputs=self.targets.as_units())
        if isinstance(self.targets, CountScaling):
            net = Net(
                [*net.layers[:-1], replace(net.layers[-1], activation="softplus")], net.weights
            )
        net = folded_in_place(with_encoding(net, Encoding(scaling=self.inputs, units=units)))
        exact = encoding_of(net)
        sides = (side and side.roughly() for side in (exact.units.inputs, exact.units.outputs))
        return with_encoding(net, replace(exact, units=Units(*sides)))


def with_class_counts(net: Net, counts: tuple[int, ...], positives: tuple[int, ...] = ()) -> Net:
    """With no encoding but the number of each target's classes, which its `Head` needs."""
    outputs = Targets.numbered(counts, positives) if counts else None
    return with_encoding(net, Encoding(outputs=outputs))


@dataclass(frozen=True, eq=False)
class ScaledNet:
    """A net that takes and gives standardized numbers, with the way to and from raw ones."""

    net: Net
    standardizer: Standardizer

    @classmethod
    def of(cls, net: Net, standardizer: Standardizer, counts: tuple[int, ...]) -> "ScaledNet":
        return cls(with_class_counts(net, counts), standardizer)

    def raw(self, names: Encoding) -> Net:
        """The net that is shipped: it takes and gives raw numbers, and has these names."""
        return with_names(self.standardizer.raw(self.net), names)

    def to_state(self) -> dict[str, Any]:
        """Plain data for a pickle, in the layout that every release reads."""
        inputs, targets = self.standardizer.inputs, self.standardizer.targets
        standardizer = {
            "inputs": inputs and {"offset": inputs.offset, "scale": inputs.scale},
            "mean": targets.mean if targets else 0.0,
            "deviation": targets.deviation if targets else 1.0,
        }
        counts = encoding_of(self.net).class_counts
        return {"net": self.net, "standardizer": standardizer, "heads": counts}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "ScaledNet":
        stored, inputs, targets = state["standardizer"], None, None
        if stored["inputs"] is not None:
            inputs = Scaling.of(stored["inputs"]["offset"], stored["inputs"]["scale"])
        if np.ndim(stored["mean"]):
            targets = TargetScaling(stored["mean"], stored["deviation"])
        return cls.of(state["net"], Standardizer(inputs, targets), state["heads"])
