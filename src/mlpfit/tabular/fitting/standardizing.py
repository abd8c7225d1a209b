"""Training on standardized numbers, and handing back a net that takes and gives raw ones.

`mlpfit.net.affine` has the arithmetic. This decides which layers may absorb it.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlpfit.base.arrays import checked
from mlpfit.base.blocks import Matrix, blocks_of
from mlpfit.base.types import Floats, Indices
from mlpfit.core.objectives import RawTargets
from mlpfit.net import graph
from mlpfit.net.affine import NO_UNITS, Scaling, Units, fold, scaled_inputs
from mlpfit.net.dense import is_free
from mlpfit.net.folding import can_be_rescaled, folded_in_place, rescaled
from mlpfit.net.names import NO_ENCODING, Encoding, numbered_targets
from mlpfit.net.net import Net
from mlpfit.net.surgery import with_layer_weights
from mlpfit.tabular.columns.problem import Problem
from mlpfit.training.scaling import Spread, standard

_LEAST_COUNT = 1e-6


def standardizing(x: Matrix) -> Scaling:
    """The standard scaling of these rows. It would blow a rare flag up, so 0/1 is only centred."""
    offset, scale = standard(Spread.of_rows(x))
    is_flag = np.ones(len(scale), bool)
    for block in blocks_of(x):
        is_flag &= ((block == 0) | (block == 1)).all(0)
        if not is_flag.any():
            break
    return Scaling(offset, np.where(is_flag & (scale > 0), 1, scale))


def to_raw_targets(y: Matrix, *, are_counts: bool = False) -> Scaling:
    """From a net's standardized outputs to these targets, or for counts to a softplus's inputs.

    A target that never varied has a scale of 0, and so is always predicted to be its mean.
    """
    spread = Spread.of_rows(y)
    if not are_counts:
        return Scaling(scale=spread.deviation, shift=spread.mean)
    mean = np.maximum(spread.mean, _LEAST_COUNT)
    # Below 1 a softplus is an exponential, so a step of 1 suits however small the counts are.
    return Scaling(scale=np.maximum(spread.deviation, 1), shift=mean + np.log(-np.expm1(-mean)))


def _roughly(units: Scaling) -> Scaling:
    """Units that serve training as well as these.

    From an exact mean and deviation, one could work out a column's only value that is not 0.
    """
    size = 2 ** (np.rint(2 * np.log2(np.abs(units.scale))) / 2)
    offset = np.rint(8 * units.offset * size) / (8 * size)
    return Scaling(offset, np.copysign(size, units.scale)).as_units()


@dataclass(frozen=True)
class Standardizer:
    """The way between a problem's raw units and those that its net is trained in."""

    inputs: Scaling | None
    targets: Scaling | None
    """From standardized outputs to raw ones."""
    has_softplus: bool = False
    """Whether the raw outputs then go into a softplus, as those for counts do."""

    @property
    def context(self) -> RawTargets | None:
        if self.targets is None:
            return None
        return RawTargets(self.targets.shift, self.targets.scale, self.has_softplus)

    @classmethod
    def learn(cls, net: Net, problem: Problem) -> "Standardizer":
        """Targets are scaled only if the net's last layer can undo that."""
        inputs = standardizing(problem.x)
        can_undo = graph.ends_with_affine(net.layers) and is_free(net.layers[-1])
        if problem.targets.classes or not can_undo:
            return cls(inputs, None)
        return cls(inputs, to_raw_targets(problem.y))

    def adopt(self, net: Net) -> tuple["Standardizer", Net]:
        """For a net that takes raw numbers: a standardizer and weights that keep its function."""
        if self.inputs and can_be_rescaled(net):
            net = rescaled(net, self.inputs)
        targets = self.targets and self.targets.keeping_constants()
        if targets:
            net = with_layer_weights(net, -1, *fold(*net.weights[-1], after=targets.inverse()))
        return Standardizer(net._encoding.scaling, targets), net._replace(encoding=NO_ENCODING)

    def keeping_constants(self) -> "Standardizer":
        """For rows still to come, in which what has been constant so far may vary."""
        return Standardizer(
            self.inputs and self.inputs.keeping_constants(),
            self.targets and self.targets.keeping_constants(),
        )

    def x(self, problem: Problem, rows: Indices) -> Floats:
        return scaled_inputs(problem.x[rows], self.inputs, "x", problem.rows[rows])

    def y(self, problem: Problem, rows: Indices) -> Floats:
        values = problem.y[rows]
        if self.targets:
            values = self.targets.keeping_constants().inverse()(values)
        return checked(values, "y", rows=problem.rows[rows])

    def raw(self, net: Net) -> Net:
        """A net that was trained in these units, as one that takes and gives raw numbers."""
        units = NO_UNITS
        if self.targets:
            net = with_layer_weights(net, -1, *fold(*net.weights[-1], after=self.targets))
            units = Units(outputs=self.targets.inverse().as_units())
        if self.has_softplus:
            net = Net(
                [*net.layers[:-1], replace(net.layers[-1], activation="softplus")], net.weights
            )
        net = folded_in_place(net._replace(encoding=Encoding(scaling=self.inputs, units=units)))
        exact = net._encoding
        sides = (side and _roughly(side) for side in (exact.units.inputs, exact.units.outputs))
        return net._replace(encoding=replace(exact, units=Units(*sides)))


def with_class_counts(net: Net, counts: tuple[int, ...], positives: tuple[int, ...] = ()) -> Net:
    """With no encoding but the number of each target's classes, which its `Head` needs."""
    outputs = numbered_targets(counts, positives) if counts else None
    return net._replace(encoding=Encoding(outputs=outputs))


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
        net = self.standardizer.raw(self.net)
        return net._replace(encoding=names.with_numbers_of(net._encoding))

    def to_state(self) -> dict[str, Any]:
        """Plain data for a pickle, in the layout that every release reads."""
        inputs, targets = self.standardizer.inputs, self.standardizer.targets
        standardizer = {
            "inputs": inputs and inputs.to_json(),
            "mean": targets.shift if targets else 0.0,
            "deviation": targets.scale if targets else 1.0,
        }
        counts = self.net._encoding.class_counts
        return {"net": self.net, "standardizer": standardizer, "heads": counts}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "ScaledNet":
        stored, inputs, targets = state["standardizer"], None, None
        if stored["inputs"] is not None:
            inputs = Scaling(stored["inputs"]["offset"], stored["inputs"]["scale"])
        if np.ndim(stored["mean"]):
            targets = Scaling(scale=stored["deviation"], shift=stored["mean"])
        return cls.of(state["net"], Standardizer(inputs, targets), state["heads"])
