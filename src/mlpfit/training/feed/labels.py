"""The `y` that is given for a net with classes: labels, class indices or probabilities.

Text is labels, and so are numbers if any class is a number. Only beside classes that are all words
can a number be an index.
"""

import numpy as np

from mlpfit.base.arrays import as_array
from mlpfit.base.blocks import MAX_CELLS
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray, DataLike, Label
from mlpfit.net import rows
from mlpfit.net.names import Encoding, Names, Target, places_by_number
from mlpfit.net.rows import is_table

_BLOCK_CELLS = 2**16


def classes_of(encoding: Encoding, *, takes_indices: bool) -> tuple[Label, ...]:
    """Those of a net with one target. To the sparse loss, the names of outputs are classes too."""
    if len(encoding.classes) == 1:
        return encoding.classes[0]
    outputs = encoding.outputs
    return outputs.names if takes_indices and outputs and outputs.origin == "keys" else ()


def read(
    encoding: Encoding, y: DataLike, name: str, *, outputs: int, takes_indices: bool
) -> DataLike:
    """`y` as the loss takes it: class indices, or else a probability for each output."""
    classes = classes_of(encoding, takes_indices=takes_indices)
    if isinstance(y, list | tuple) and y and hasattr(y[0], "columns"):  # A frame for each step.
        return [
            read(encoding, frame, f"{name}[{i}]", outputs=outputs, takes_indices=takes_indices)
            for i, frame in enumerate(y)
        ]
    if classes and _is_column_of_text(y):
        hot = rows.read(Names((Target(name, classes),)), {name: list(y)}, name)
    elif not is_table(y):
        return _of_numbers(classes, y, name, outputs=outputs, takes_indices=takes_indices)
    elif encoding.classes:
        hot = rows.read_outputs(encoding, y, name)
    else:
        return rows.read_outputs(encoding, y, name)
    return hot.argmax(1) if takes_indices else hot[:, -outputs:]


def _is_column_of_text(y: DataLike) -> bool:
    is_column = isinstance(y, list | tuple) or getattr(y, "ndim", 0) == 1 or hasattr(y, "to_frame")
    has_numbers = isinstance(getattr(y, "dtype", None), np.dtype) and y.dtype.kind in "biuf"
    return is_column and not has_numbers and isinstance(next(iter(y), None), str)


def _of_numbers(
    classes: tuple[Label, ...], y: DataLike, name: str, *, outputs: int, takes_indices: bool
) -> DataLike:
    places = places_by_number(classes)
    are_own_indices = len(places) == len(classes) and all(n == i for n, i in places.items())
    if not places or (are_own_indices and (takes_indices or outputs == 1)):
        return y
    if takes_indices or outputs == 1:
        return _places(classes, as_array(y, name), name)
    shape = np.shape(y if hasattr(y, "shape") else as_array(y, name))
    if len(shape) != 1 and shape[-1:] != (1,):  # A probability for each class.
        return y
    numbers = as_array(y, name)
    if numbers.size * outputs > MAX_CELLS["outputs"]:
        raise InputError(
            f"{name} has too many labels to make one-hot rows of: the limit is "
            f"{MAX_CELLS['outputs']:,} cells. Use sparse_categorical_crossentropy."
        )
    column = _places(classes, numbers, name)
    return (column[:, None] if len(shape) == 1 else column) == np.arange(outputs)


def _places(classes: tuple[Label, ...], numbers: AnyArray, name: str) -> AnyArray:
    """Each label's place among the classes, in the smallest dtype. They are read in blocks."""
    known = dict(places_by_number(classes))
    if numbers.dtype.kind == "f":  # The label 0.1 is another number in float32.
        known = {float(numbers.dtype.type(n)): i for n, i in known.items() if n % 1} | known
    places = np.empty(numbers.shape, np.min_scalar_type(len(classes)))
    for start in range(0, numbers.size, _BLOCK_CELLS):
        block = slice(start, start + _BLOCK_CELLS)
        labels, codes = np.unique(numbers.flat[block], return_inverse=True)
        found = np.array([known.get(label, -1) for label in labels.tolist()])[codes]
        if found.min() < 0:
            index = np.unravel_index(start + int(found.argmin()), numbers.shape)
            raise InputError(
                f"{name}{''.join(f'[{i}]' for i in index)} is {numbers[index].item()}, but the "
                f"net's classes are {quote(list(classes))}. Give those labels, and not indices."
            )
        places.flat[block] = found
    return places


def check_probabilities(y: DataLike, name: str) -> None:
    """For the targets of a named loss, which compares a classifier's probabilities with them."""
    numbers = y if hasattr(y, "addressable_data") else as_array(y, name)  # JAX's stay in place.
    for end in (numbers.min(), numbers.max()) if numbers.size else ():
        if end < 0 or end > 1:
            raise InputError(
                f"{name} has {end}, which is neither a class of the net nor a probability. To "
                "train its logits, use Net(net.layers, net.weights)."
            )
