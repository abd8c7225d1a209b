"""The option `class_weight` of a table's fit, whose classes go by their labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlpfit.base.checks import choice, non_negative
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles
from mlpfit.tabular.columns.problem import Problem
from mlpfit.tabular.reading.labels import UNKNOWN, Labels

ClassWeight = str | Mapping[Any, float]
"""`"balanced"`, or a weight for each of a table's labels."""


def of_each_class(class_weight: ClassWeight, training: Problem) -> Doubles:
    """`"balanced"` gives every class the same weight in all. A class that a dict lacks has 1."""
    if len(training.targets.classes) != 1:
        raise InputError("class_weight is for one target with classes. Weigh the rows.")
    (classes,) = training.targets.classes
    if not isinstance(class_weight, Mapping):
        choice(class_weight, "class_weight, unless it is a dict by class,", ["balanced"])
        totals = np.bincount(training.strata(), training.weights, len(classes))
        return totals.sum() / len(classes) / np.where(totals, totals, np.inf)
    weights, labels = np.ones(len(classes)), Labels(classes)
    for label, weight in class_weight.items():
        place = classes.index(label) if label in classes else labels.place(label)
        if place == UNKNOWN:
            raise InputError(
                f"class_weight has {quote(label)}, but the classes are {quote(list(classes))}."
            )
        weights[place] = non_negative(weight, f"class_weight[{quote(label)}]")
    if not weights[training.strata()].any():
        raise InputError("class_weight gives every training row a weight of 0.")
    return weights
