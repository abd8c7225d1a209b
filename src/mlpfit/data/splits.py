"""Cross-validation folds, as row numbers."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mlpfit.base.arrays import as_array, checked
from mlpfit.base.checks import whole
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Indices
from mlpfit.data.schema import index_rule

Fold = tuple[Indices, Indices]
"""The rows to train on, and the rows to validate on."""


def parse_folds(folds: Any, rows: int) -> list[Fold]:
    if not isinstance(folds, Iterable):
        count = whole(folds, "folds, unless it lists (train, validation) rows,", least=2)
        if count > rows:
            raise InputError(f"folds is {count}, but there are only {rows} rows.")
        # Shuffled, as data is often sorted, and always alike, so that sweeps can be compared.
        order = np.random.default_rng(0).permutation(rows)
        folds = [np.sort(part) for part in np.array_split(order, count)]
    parsed = [_fold(fold, f"folds[{i}]", rows) for i, fold in enumerate(folds)]
    if not parsed:
        raise InputError("folds is empty.")
    return parsed


def _fold(fold: Any, place: str, rows: int) -> Fold:
    if isinstance(fold, Iterable) and len(fold := list(fold)) == 2 and np.ndim(fold[0]):
        training, validation = (_rows(part, f"{place}[{i}]", rows) for i, part in enumerate(fold))
        if len(shared := np.intersect1d(training, validation)):
            raise InputError(f"{place} both trains and validates on row {shared[0]}.")
        return training, validation
    validation = _rows(fold, place, rows)
    training = np.setdiff1d(np.arange(rows), validation)
    if not len(training):
        raise InputError(f"{place} validates on every row, which leaves none to train on.")
    return training, validation


def _rows(value: Any, place: str, rows: int) -> Indices:
    numbers = as_array(value, place)
    if numbers.ndim != 1 or not numbers.size or numbers.dtype == bool:
        raise InputError(f"{place} is {quote(value)}, but must list one or more row numbers.")
    return checked(numbers, place, index_rule(rows)).astype(np.intp)
