"""`Fit`: a net that is trained on standardized numbers, with its scalings of a table's numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlpfit.base.arrays import checked
from mlpfit.base.checks import non_negative
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles, Floats, Indices
from mlpfit.net.affine import NO_UNITS, Scaling, Units, fold, scaled_inputs
from mlpfit.net.folding import folded_in_place
from mlpfit.net.names import Encoding, numbered_targets
from mlpfit.net.net import Net
from mlpfit.net.surgery import with_layer_weights
from mlpfit.tabular.blocks import Expanding, picked
from mlpfit.tabular.columns.data import TableData
from mlpfit.tabular.fitting.ramps import Ramps
from mlpfit.tabular.reading.labels import UNKNOWN, Labels
from mlpfit.training.feed.labels import ClassWeight, weight_of_each_class
from mlpfit.training.history import History

Arrays = dict[str, Any]
"""What a trainer is given: float32 `x` and `y`, and any `sample_weight`, whose mean is 1."""

_MOST_HELD_CELLS = 2**26
"""More inputs than this are not held, but made again a block at a time whenever they are read."""
_FLOAT = np.dtype(np.float32)


@dataclass(frozen=True, eq=False)
class Fit:
    """A net in the units of training, before it has been trained or after. It holds no rows."""

    net: Net
    """It takes and gives standardized numbers, and its only encoding is its class counts."""
    names: Encoding
    """The names that `raw_net` is given."""
    x_scaling: Scaling | None
    """From a table's encoded inputs to standardized ones."""
    y_scaling: Scaling | None
    """From the net's standardized outputs to the targets' own units."""
    has_softplus: bool = False
    """Whether a softplus follows `y_scaling`, as it does for counts."""
    ramps: Ramps | None = None
    """What `net` takes in place of the standardized inputs, until they become its first layers."""
    notes: Sequence[str] = ()
    history: History | None = None
    """If the net is the mean of several members, this is the first one's history."""

    def arrays(
        self, data: TableData, class_weights: Doubles | None, *, is_held: bool = True
    ) -> Arrays:
        """The rows as `net` is trained on them. An `x` that is not held is made as it is read."""
        outputs = self.net.sizes[-1]
        to_standard = self.y_scaling and self.y_scaling.keeping_constants().inverse()

        def inputs(rows: Indices) -> Floats:
            scaled = scaled_inputs(data.x[rows], self.x_scaling, "x", data.rows[rows])
            return self.ramps.of(scaled) if self.ramps else scaled

        def targets(rows: Indices) -> Floats:
            values = to_standard(data.y[rows]) if to_standard else data.y[rows]
            # A net with one output for two classes is trained on the second class.
            return checked(values, "y", rows=data.rows[rows])[:, -outputs:]

        rows = np.arange(len(data))
        x = Expanding(inputs, rows, self.net.sizes[0], _FLOAT)
        y = Expanding(targets, rows, outputs, _FLOAT).whole()
        return _arrays(_held(x) if is_held else x, y, weights_of(data, class_weights))

    @cached_property
    def raw_net(self) -> Net:
        """The net that is shipped: it takes and gives the table's own numbers, by their names."""
        net, units = self.net, NO_UNITS
        if self.y_scaling:
            net = with_layer_weights(net, -1, *fold(*net.weights[-1], after=self.y_scaling))
            units = Units(outputs=self.y_scaling.inverse().as_units())
        if self.has_softplus:
            last = replace(net.layers[-1], activation="softplus")
            net = Net([*net.layers[:-1], last], net.weights)
        net = folded_in_place(net._replace(encoding=Encoding(scaling=self.x_scaling, units=units)))
        units = Units(*(side and _rounded(side) for side in net._encoding.units))
        encoding = replace(self.names, scaling=net._encoding.scaling, units=units)
        return net._replace(encoding=encoding)


def with_class_counts(net: Net, counts: tuple[int, ...], positives: tuple[int, ...] = ()) -> Net:
    """The net with no encoding but the number of each target's classes, which its `Head` needs."""
    outputs = numbered_targets(counts, positives) if counts else None
    return net._replace(encoding=Encoding(outputs=outputs))


def class_weights(training: TableData, option: ClassWeight | None) -> Doubles | None:
    """The weight of each class that the option `class_weight` asks for."""
    if option is None:
        return None
    if len(training.targets.classes) != 1:
        raise InputError("class_weight is for one target with classes. Weigh the rows.")
    (classes,) = training.targets.classes
    totals = np.bincount(training.strata(), training.weights, len(classes)).astype(float)
    if hasattr(option, "items"):  # A dict, or a pandas Series.
        # Keys are read as the target's cells are. So one is never an index, which a caller who
        # means the positive class by 1 would get wrong, and a number may have any spelling.
        labels, by_place = Labels(classes), {}
        for key, weight in option.items():
            # An estimator's classes may differ in letter case alone.
            place = classes.index(key) if key in classes else labels.place(key)
            if place == UNKNOWN:
                raise InputError(
                    f"class_weight has {quote(key)}, but the classes are {quote(list(classes))}."
                )
            by_place[place] = non_negative(weight, f"class_weight[{quote(key)}]")
        option = by_place
    return weight_of_each_class(option, (), totals)


def weights_of(data: TableData, class_weights: Doubles | None) -> Doubles:
    """How much each row counts in training."""
    weights = data.row_weights()
    return weights if class_weights is None else class_weights[data.strata()] * weights


def some_rows(arrays: Arrays, rows: Indices | range) -> Arrays:
    rows, weights = np.asarray(rows), arrays.get("sample_weight")
    x = _held(picked(arrays["x"], rows))
    return _arrays(x, arrays["y"][rows], None if weights is None else weights[rows])


def _held(x: Expanding) -> Floats | Expanding:
    return x.whole() if len(x) * x.width <= _MOST_HELD_CELLS else x


def _arrays(x: Floats | Expanding, y: Floats, weights: Doubles | None) -> Arrays:
    if weights is None or not np.ptp(weights):
        return {"x": x, "y": y}
    return {"x": x, "y": y, "sample_weight": (weights / weights.mean(dtype=float)).astype(_FLOAT)}


def _rounded(units: Scaling) -> Scaling:
    """Coarse units, which serve further training as well as the exact ones.

    From an exact mean and deviation, one could work out a column's only value that is not 0.
    """
    size = 2 ** (np.rint(2 * np.log2(np.abs(units.scale))) / 2)
    offset = np.rint(8 * units.offset * size) / (8 * size)
    return Scaling(offset, np.copysign(size, units.scale)).as_units()
