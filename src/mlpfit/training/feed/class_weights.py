"""The option `class_weight`, which becomes a weight for each row."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from mlpfit.base.arrays import checked
from mlpfit.base.checks import count, non_negative
from mlpfit.base.errors import InputError, quote
from mlpfit.base.rules import FINITE, index_below
from mlpfit.base.types import ArrayLike, Doubles, Label
from mlpfit.net.names import label_key, places_by_number
from mlpfit.training.feed import labels
from mlpfit.training.feed.fields import Field, Fields, Intake, Shard
from mlpfit.training.feed.schema import Schema

ClassWeights = Mapping[Any, float] | Sequence[float]
"""A weight for each class, by its label or its number."""


def weigh_classes(schema: Schema, fields: Fields, class_weight: ClassWeights | None) -> Fields:
    """The fields, with each row's `sample_weight` multiplied by the weight of its class."""
    if class_weight is None:
        return fields
    schema.objective.check_option("class_weight")
    if "action" in fields:
        raise InputError("class_weight cannot go with action. Weigh the rows.")
    names = labels.classes_of(schema.encoding, takes_indices=schema.models.sizes[-1] > 1)
    by_class = _weight_of_each_class(class_weight, max(2, schema.models.sizes[-1]), names)
    parts, start = [], 0
    for y in fields["y"].blocks():
        rows = range(start, start + len(y))
        start = rows.stop
        is_odd = ((y > 0.5).sum(1) > 1) | ~y.any(1)
        if y.shape[1] > 1 and is_odd.any():
            raise InputError(
                f"y[{rows[is_odd.argmax()]}] has several labels or none, but class_weight needs "
                "one class a row. Weigh the rows."
            )
        classes = y.argmax(1) if y.shape[1] > 1 else y[:, 0]
        classes = checked(classes, "For class_weight, y", index_below(len(by_class)), rows)
        parts.append(by_class[classes])
        is_lacking = np.isnan(parts[-1])
        if is_lacking.any():
            i = is_lacking.argmax()
            label = quote(names[classes[i]]) if names else classes[i]
            raise InputError(f"y[{rows[i]}] is of class {label}, which class_weight lacks.")
    weights = np.concatenate(parts)
    if "sample_weight" in fields:
        weights *= np.concatenate(list(fields["sample_weight"].blocks()))
    weights = checked(weights, "sample_weight times class_weight")
    shard = Shard("sample_weight", weights, is_ready=True)
    return {**fields, "sample_weight": Field((shard,), Intake(FINITE), (), on_disk=False)}


def _weight_of_each_class(
    class_weight: ClassWeights, classes: int, names: tuple[Label, ...]
) -> Doubles:
    """NaN stands for a class that has none. A list is in the order of the classes."""
    if isinstance(class_weight, list | tuple) or np.ndim(cast(ArrayLike, class_weight)) == 1:
        if hasattr(class_weight, "items"):  # A pandas Series, as `value_counts` gives.
            class_weight = dict(class_weight.items())
        else:
            class_weight, names = dict(enumerate(class_weight)), ()
    if not isinstance(class_weight, Mapping):
        raise InputError(f"class_weight is {quote(class_weight)}, but must map classes to weights.")
    weights = np.full(classes, np.nan)
    by_key = {label_key(name): place for place, name in enumerate(names)}
    by_number = places_by_number(names)
    for key, weight in class_weight.items():
        # JSON turns the keys into text, and labels are often floats or booleans.
        is_index = str(key).removesuffix(".0").isdecimal() or isinstance(key, bool | np.bool_)
        number = int(float(key)) if is_index else key
        index = by_key.get(label_key(key), by_number.get(number))
        if index is None and (by_number or (names and not is_index)):
            raise InputError(
                f"class_weight has {quote(key)}, but the classes are {quote(list(names))}."
            )
        if index is None:
            index = count(number, "A key of class_weight")
        if index >= classes:
            raise InputError(f"class_weight has class {index}, but there are only {classes}.")
        weights[index] = non_negative(weight, f"class_weight[{key!r}]")
    return weights
