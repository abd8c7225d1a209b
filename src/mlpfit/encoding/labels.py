"""The `y` that is given for a net with classes: labels, class indices or probabilities.

Labels such as 1, 2 and 3 look like indices. So numbers are labels only in a table or in the
target's own column, and elsewhere they get a warning if they might be.
"""

import numpy as np

from mlpfit.base.arrays import as_array
from mlpfit.base.errors import quote, warn
from mlpfit.base.types import AnyArray, DataLike
from mlpfit.encoding.encoding import Encoding
from mlpfit.readers.sources import as_table, is_table

_ROWS_LOOKED_AT = 1024


def read(encoding: Encoding, y: DataLike, *, outputs: int, takes_indices: bool) -> DataLike:
    """`y` as the loss takes it: class indices, or else a probability for each output."""
    if _is_column_of_labels(encoding, y):
        y = {encoding.names[1][0]: list(y)}
    if is_table(y):
        hot = _named_as_in(encoding, y).read_outputs(y, "y")
        return hot.argmax(1) if takes_indices else hot[:, -outputs:]
    are_floats = isinstance(y, np.ndarray) and y.ndim > 0 and y.dtype.kind == "f"
    if (takes_indices or outputs == 1) and _may_be_labels(encoding, y):
        reading = "class indices, from 0" if takes_indices else "probabilities"
        warn(
            f"y is read as {reading}, but its values are also among the net's classes, "
            f"{quote(list(encoding.classes[0]))}. If they are labels, pass "
            f"y={{{quote(encoding.names[1][0])}: labels}}."
        )
    elif are_floats and not takes_indices and (np.abs(y[:_ROWS_LOOKED_AT]) > 1).any():
        warn(
            "y has values beyond 1, but the losses of a table's classifier compare "
            "probabilities. To train its logits, use Net(net.layers, net.weights)."
        )
    return y


def _is_column_of_labels(encoding: Encoding, y: DataLike) -> bool:
    _, targets = encoding.names
    is_column = isinstance(y, list | tuple) or getattr(y, "ndim", 0) == 1 or hasattr(y, "to_frame")
    if len(targets) > 1 or not is_column or not len(y):
        return False
    name = getattr(y, "name", None)
    is_the_targets = name == targets[0] or (name and encoding.has_unnamed_target)
    if is_the_targets and set(y) <= set(encoding.classes[0]):
        return True
    has_numbers = isinstance(getattr(y, "dtype", None), np.dtype) and y.dtype.kind in "biuf"
    return not has_numbers and isinstance(next(iter(y)), str)


def _named_as_in(encoding: Encoding, y: DataLike) -> Encoding:
    """A target that has no name of its own takes that of a table's only column."""
    if not encoding.has_unnamed_target:
        return encoding
    names = list(as_table(y).columns)
    return encoding.with_target_named(names[0]) if len(names) == 1 else encoding


def _may_be_labels(encoding: Encoding, y: DataLike) -> bool:
    """Whether the first values are all labels, and those differ from the classes' indices."""
    classes, *others = encoding.classes
    if others or classes == tuple(range(len(classes))) or all(isinstance(c, str) for c in classes):
        return False
    values = _first_values(y)
    return values.size > 0 and set(values.ravel().tolist()) <= set(classes)


def _first_values(y: DataLike) -> AnyArray:
    is_list = isinstance(y, list | tuple)
    if is_list and y and _has_rows(y[0]):  # Shards, or batches
        y = y[0]
    if is_list or _has_rows(y):
        by_position: DataLike = getattr(y, "iloc", y)  # pandas might slice by its index.
        y = by_position[:_ROWS_LOOKED_AT]
    return np.asarray(as_array(y, "y"))


def _has_rows(value: DataLike) -> bool:
    return len(getattr(value, "shape", ())) > 0
