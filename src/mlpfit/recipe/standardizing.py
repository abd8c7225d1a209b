"""Training on standardized numbers, and handing back a net that takes and gives raw ones."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlpfit.base.arrays import checked
from mlpfit.base.types import Doubles, Floats, Indices
from mlpfit.encoding.encoding import NO_ENCODING
from mlpfit.encoding.scaling import Scaling, Spread, learn_scaling, standard
from mlpfit.net.dense import Dense
from mlpfit.net.net import Net

_BLOCK_CELLS = 2**22


@dataclass(frozen=True)
class Standardizer:
    inputs: Scaling | None
    mean: Any
    deviation: Any
    """Of each target."""

    @classmethod
    def of_inputs(cls, scalers: Any, x: Doubles, rows: Indices) -> "Standardizer":
        return cls(scalers and learn_scaling(scalers, _spread(x, rows)), 0.0, 1.0)

    @classmethod
    def fresh(
        cls, net: Net, x: Doubles, y: Doubles, rows: Indices, *, classifies: bool
    ) -> tuple["Standardizer", Net]:
        """For a net whose random weights suit standardized numbers as they are."""
        offset, scale = standard(_spread(x, rows))
        # Standardizing would blow a rare 0/1 input up, so those are only centred.
        is_flag = np.all([np.isin(x[b], (0, 1)).all(0) for b in _blocks(rows, x)], axis=0)
        scaling = Scaling.of(offset, np.where(is_flag & (scale > 0), 1, scale))
        last, inner = net.layers[-1], net._encoded(NO_ENCODING)
        if classifies or last.activation != "linear" or not _is_free(last):
            return cls(scaling, 0.0, 1.0), inner
        target = _spread(y, rows)
        return cls(scaling, target.mean, target.deviation), inner

    @classmethod
    def continuing(
        cls, net: Net, x: Doubles, y: Doubles, rows: Indices, *, classifies: bool
    ) -> tuple["Standardizer", Net]:
        """For a net that takes raw numbers. Its weights are changed so its function is not."""
        fresh, inner = cls.fresh(net, x, y, rows, classifies=classifies)
        scaling = old = net._encoding.scaling
        if fresh.inputs and _is_free(net.layers[0]):
            # Nothing is learnt of an input that does not vary here, but its weights must stay.
            offset, scale = fresh.inputs.vectors
            scaling = Scaling.of(offset, np.where(scale == 0, old.vectors[1] if old else 1, scale))
            inner = inner._with_layer(0, *scaling.adopt(*inner.weights[0], old))
        deviation = np.where(fresh.deviation == 0, 1, fresh.deviation)
        kernel, bias = inner.weights[-1]
        inner = inner._with_layer(-1, kernel / deviation, (bias - fresh.mean) / deviation)
        return cls(scaling, fresh.mean, deviation), inner

    def open_ended(self) -> "Standardizer":
        """For rows still to come, in which what has been constant so far may vary."""
        assert self.inputs is not None
        offset, scale = self.inputs.vectors
        inputs = Scaling.of(offset, np.where(scale == 0, 1, scale))
        return Standardizer(inputs, self.mean, np.where(self.deviation == 0, 1, self.deviation))

    def data(self, x: Doubles, y: Doubles, rows: Indices) -> tuple[Floats, Floats]:
        rule = replace(NO_ENCODING, scaling=self.inputs).rule
        inputs = np.concatenate([checked(x[b], "x", rule, b) for b in _blocks(rows, x)])
        targets = (y[rows] - self.mean) / np.where(self.deviation == 0, 1, self.deviation)
        return inputs, checked(targets, "y", rows=rows)

    def raw(self, inner: Net) -> Net:
        kernel, bias = inner.weights[-1]
        net = inner._with_layer(-1, kernel * self.deviation, bias * self.deviation + self.mean)
        return net._encoded(replace(NO_ENCODING, scaling=self.inputs))._folded()


def _is_free(layer: Dense) -> bool:
    """Whether the layer means the same after its weights have absorbed a scaling."""
    is_bound = layer.residual or layer.kernel_constraint or layer.bias_constraint
    return layer.trainable and layer.use_bias and not is_bound


def _spread(x: Doubles, rows: Indices) -> Spread:
    return Spread.measure(lambda: (x[block] for block in _blocks(rows, x)))


def _blocks(rows: Indices, x: Doubles) -> list[Indices]:
    return np.array_split(rows, min(len(rows), len(rows) * x.shape[1] // _BLOCK_CELLS + 1))
