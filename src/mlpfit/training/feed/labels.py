"""The classes of `y`: reading them, weighing them, and refusing to hold one out whole.

For a net with classes, `y` is labels, class indices or probabilities. Text is labels, and so are
numbers if any class is a number. Only beside classes that are all words can a number be an index.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mlpfit.base.arrays import as_array, checked, index_below
from mlpfit.base.checks import choice, count, non_negative
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray, DataLike, Doubles, Indices, Label
from mlpfit.net import rows
from mlpfit.net.head import Head
from mlpfit.net.names import Encoding, Names, Target, label_key, places_by_number
from mlpfit.net.rows import is_table

if TYPE_CHECKING:
    from mlpfit.training.feed.fields import Dataset

ClassWeight = str | Mapping[Any, float] | Sequence[float]
"""`"balanced"`, a dict from classes to their weights, or a list in the order of the classes."""
_BLOCK_CELLS, _BLOCK_ROWS = 2**16, 2**14
_MOST_ONE_HOT_CELLS = 2**27
_MOST_SMOOTHING = 0.25
"""Targets that are further from 0 and 1 are shares, such as those of a policy."""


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
    if numbers.size * outputs > _MOST_ONE_HOT_CELLS:
        raise InputError(
            f"{name} has too many labels to make one-hot rows of: the limit is "
            f"{_MOST_ONE_HOT_CELLS:,} cells. Use sparse_categorical_crossentropy."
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


def weight_of_each_class(class_weight: Any, names: Sequence[Label], totals: Doubles) -> Doubles:
    """What the option `class_weight` stands for, wherever it is given.

    `totals` has the summed weight of each class's training rows, and `names` the classes' labels if
    they have any. `"balanced"` gives every class the same total. A class that a dict lacks has 1.
    """
    classes = len(totals)
    if isinstance(class_weight, str):
        choice(class_weight, "class_weight, unless it is a dict by class,", ["balanced"])
        return totals.sum() / classes / np.where(totals, totals, np.inf)
    if not hasattr(class_weight, "items"):  # A pandas Series, as of `value_counts`, has items.
        if not isinstance(class_weight, list | tuple) and np.ndim(class_weight) != 1:
            raise InputError(
                f"class_weight is {quote(class_weight)}, but must map classes to weights."
            )
        if totals[len(class_weight) :].any():
            raise InputError(
                f"class_weight lists {len(class_weight)} weights, but there are {classes} classes."
            )
        class_weight, names = dict(enumerate(class_weight)), ()
    by_key = {label_key(name): place for place, name in enumerate(names)}
    weights, by_number = np.ones(classes), places_by_number(tuple(names))
    for key, weight in class_weight.items():
        # JSON turns the keys into text, and labels are often floats or booleans.
        is_index = str(key).removesuffix(".0").isdecimal() or isinstance(key, bool | np.bool_)
        number = int(float(key)) if is_index else key
        is_exact = isinstance(key, str) and key in names  # Names may differ in letter case alone.
        index = names.index(key) if is_exact else by_key.get(label_key(key), by_number.get(number))
        if index is None and (by_number or (names and not is_index)):
            raise InputError(
                f"class_weight has {quote(key)}, but the classes are {quote(list(names))}."
            )
        if index is None:
            index = count(number, "A key of class_weight")
        if index >= classes:
            raise InputError(f"class_weight has class {index}, but there are only {classes}.")
        weights[index] = non_negative(weight, f"class_weight[{quote(key)}]")
    if totals.any() and not weights[totals > 0].any():
        raise InputError("class_weight gives every training row a weight of 0.")
    return weights


def class_of_each_row(blocks: Iterable[AnyArray], classes: int) -> Indices:
    """From `y` in blocks of indices or of one-hot rows, for `class_weight`."""
    parts, start = [], 0
    for y in blocks:
        numbers = range(start, start + len(y))
        start = numbers.stop
        is_odd = ((y > 0.5).sum(1) > 1) | ~y.any(1)
        if y.shape[1] > 1 and is_odd.any():
            raise InputError(
                f"y[{numbers[is_odd.argmax()]}] has several labels or none, but class_weight needs "
                "one class a row. Weigh the rows."
            )
        found = y.argmax(1) if y.shape[1] > 1 else y[:, 0]
        parts.append(checked(found, "For class_weight, y", index_below(classes), numbers))
    return np.concatenate(parts)


def check_held_out(
    training: "Dataset",
    validation: "Dataset",
    head: Head,
    advice: str,
    *,
    is_crossentropy: bool,
    is_hinge: bool,
) -> None:
    """Refuse a split of the same fields that leaves a class with nothing to train on."""

    def classes_in(data: "Dataset") -> Iterator[set[int] | None]:
        """Those of each block of the rows that count. None if `y` is numbers, and not labels."""
        counting = data.counting()
        for start in range(0, len(data.rows), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            if not counting[block].any():
                continue
            y = data.fields["y"].rows(np.asarray(data.rows[block])[counting[block]])
            if y.dtype.kind == "i":
                are_labels = True
            elif is_crossentropy:
                are_labels = (np.minimum(y, 1 - y) <= _MOST_SMOOTHING).all()
            else:
                is_one_hot = y.shape[1] > 1 and (y.sum(1) == 1).all()
                values = (-1, 0, 1) if is_hinge else (0, 1)
                are_labels = bool(
                    (head.link or is_hinge or is_one_hot) and np.isin(y, values).all()
                )
            if not are_labels:
                yield None
            found = np.flatnonzero((y > 0.5).any(0)) if y.shape[1] > 1 else np.unique(y.round())
            yield set(found.astype(int).tolist())

    unseen: set[int] = set()
    for held_out in classes_in(validation):
        if held_out is None:
            return
        unseen |= held_out
    for seen in classes_in(training):
        if seen is None or unseen <= seen:
            return
        unseen -= seen
    names = [label for labels in head.classes for label in labels]
    classes = [names[i] if names and i >= 0 else i for i in sorted(unseen)]
    if classes:
        raise InputError(
            f"The rows held out have every row of the classes {quote(classes)}, which would never "
            f"be trained on. {advice}"
        )
