"""Every way of choosing the rows to validate on. Each gives row numbers, and copies no data."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mlpfit.base.arrays import as_array, checked, index_below
from mlpfit.base.checks import count, number_check, optional, whole
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import ArrayLike, Doubles, Indices, Mask, Rows

Folds = int | Iterable[ArrayLike]
"""The option `folds`: how many, or for each its validation rows or its `(train, validation)`."""

_DEFAULT_SHARE, _MOST_DEFAULT_ROWS = 0.1, 20_000
_SPLITTING = 0x7370
"""Sets a split's random numbers apart from the others that the same seed gives."""
check_share = number_check("a number between 0 and 1, or 0", lambda value: 0 <= value < 1)
"""The check of `validation_split`, where 0 holds nothing out."""


class Split(NamedTuple):
    """The rows to train on, and the rows to validate on, of which there may be none."""

    training: Rows
    validation: Rows


def none(rows: int) -> Split:
    return Split(range(rows), range(0))


def at_tail(rows: int, share: float) -> Split:
    """Validate on the last rows, as TensorFlow.js does."""
    cut = math.floor(rows * (1 - share))
    if not 0 < cut < rows:
        raise InputError(
            f"validation_split {share} of {rows} rows leaves no rows to "
            f"{'validate' if cut else 'train'} on."
        )
    return Split(range(cut), range(cut, rows))


def at_random(classes: Indices, share: float | None, seed: int | None) -> Split:
    """Validate on random rows. Each class keeps its share, and one row at least to train on.

    `classes` has one entry a row. By default the share is a tenth, up to 20,000 rows.
    """
    rows = len(classes)
    wanted, by_class = _rows_to_hold_out(rows, share), _shuffled_by(classes, seed)
    _, first_of_each_class = np.unique(classes[by_class], return_index=True)
    spare = np.delete(by_class, first_of_each_class)
    if share and not len(spare):
        raise InputError(f"validation_split {share} of {rows} rows leaves none to validate on.")
    wanted = min(wanted, len(spare))
    evenly_spaced = (np.arange(wanted) + 0.5) * len(spare) / max(1, wanted)
    held_out = spare[evenly_spaced.astype(int)]
    return Split(np.setdiff1d(by_class, held_out), np.sort(held_out))


def by_groups(groups: Indices, share: float | None, seed: int | None) -> Split:
    """Validate on random whole groups, of which there must be two or more."""
    wanted = _rows_to_hold_out(len(groups), share)
    if not wanted:
        return none(len(groups))
    names, sizes = np.unique(groups, return_counts=True)
    shuffled = _generator(seed).permutation(len(names))
    small = shuffled[sizes[shuffled] <= max(2 * wanted, sizes.min())][: len(names) - 1]
    taken = small[: np.abs(sizes[small].cumsum() - wanted).argmin() + 1]
    return _holding_out(np.isin(groups, names[taken]))


def by_time(times: Doubles, share: float | None) -> Split:
    """Validate on the latest rows, and never cut a moment in two. It takes two moments or more."""
    wanted = _rows_to_hold_out(len(times), share)
    if not wanted:
        return none(len(times))
    moments, sizes = np.unique(times, return_counts=True)
    rows_after = len(times) - sizes.cumsum()[:-1]
    return _holding_out(times > moments[np.abs(rows_after - wanted).argmin()])


def parts_by_class(classes: Indices, number: int, seed: int | None) -> Indices:
    """For each row, one of so many random parts, in which each class keeps its share."""
    parts = np.empty(len(classes), np.intp)
    parts[_shuffled_by(classes, seed)] = np.arange(len(classes)) % number
    return parts


def parts_by_group(groups: Indices, number: int, seed: int | None) -> Indices:
    """Each row's part, by whole groups. They are dealt to and fro by size, to even the parts."""
    _, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    turns = np.arange(len(sizes)) % (2 * number)
    parts = np.empty(len(sizes), np.intp)
    parts[_shuffled_by(-sizes, seed)] = np.minimum(turns, 2 * number - 1 - turns)
    return parts[group_of_row]


def parts_by_time(times: Doubles, number: int) -> Indices:
    """Each row's part, by stretches of time from the earliest. Each part takes a moment or more."""
    _, moment_of_row, sizes = np.unique(times, return_inverse=True, return_counts=True)
    parts = (sizes.cumsum() - sizes) * number // len(times)
    if len(np.unique(parts)) < number:  # A few moments have most of the rows.
        parts = np.arange(len(sizes)) * number // len(sizes)
    return parts[moment_of_row]


def leaving_out(parts: Indices) -> list[Split]:
    """A fold for each part, which trains on all the others."""
    return [_holding_out(parts == part) for part in np.unique(parts)]


def going_forward(parts: Indices) -> list[Split]:
    """A fold for each part but the first, which trains on those before it."""
    return [
        Split(np.flatnonzero(parts < part), np.flatnonzero(parts == part))
        for part in np.unique(parts)[1:]
    ]


def number_of_folds(rows: int, folds: object) -> int:
    """The option `folds`, checked, where it is not a list."""
    number = whole(folds, "folds, unless it lists (train, validation) rows,", least=2)
    if number > rows:
        raise InputError(f"folds is {number}, but there are only {rows} rows.")
    return number


def in_folds(rows: int, folds: Folds) -> list[Split]:
    if not isinstance(folds, Iterable):
        number = number_of_folds(rows, folds)
        # Shuffled, as data is often sorted, and always alike, so that sweeps can be compared.
        order = np.random.default_rng(0).permutation(rows)
        folds = [np.sort(part) for part in np.array_split(order, number)]
    splits = [_given_fold(fold, f"folds[{i}]", rows) for i, fold in enumerate(folds)]
    if not splits:
        raise InputError("folds is empty.")
    return splits


def _rows_to_hold_out(rows: int, share: float | None) -> int:
    if share is None:
        return min(math.ceil(_DEFAULT_SHARE * rows), _MOST_DEFAULT_ROWS)
    # Rounded first, as 0.07 * 100 is a little over 7.
    return math.ceil(round(check_share(share, "validation_split") * rows, 6))


def _generator(seed: int | None) -> np.random.Generator:
    entropy = np.random.SeedSequence(optional(count)(seed, "seed"), spawn_key=(_SPLITTING,))
    return np.random.default_rng(entropy)


def _shuffled_by(keys: Indices, seed: int | None) -> Indices:
    """The order that sorts the keys, with ties at random."""
    shuffled = _generator(seed).permutation(len(keys))
    return shuffled[np.argsort(keys[shuffled], kind="stable")]


def _holding_out(is_held_out: Mask) -> Split:
    return Split(np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out))


def _given_fold(fold: ArrayLike, place: str, rows: int) -> Split:
    if isinstance(fold, Iterable):
        fold = list(fold)
        is_pair_of_lists = len(fold) == 2 and np.ndim(fold[0]) > 0
        if is_pair_of_lists:
            return _given_pair(fold, place, rows)
    validation = _row_numbers(fold, place, rows)
    training = np.setdiff1d(np.arange(rows), validation)
    if not len(training):
        raise InputError(f"{place} validates on every row, which leaves none to train on.")
    return Split(training, validation)


def _given_pair(pair: list[ArrayLike], place: str, rows: int) -> Split:
    training = _row_numbers(pair[0], f"{place}[0]", rows)
    validation = _row_numbers(pair[1], f"{place}[1]", rows)
    shared = np.intersect1d(training, validation)
    if len(shared):
        raise InputError(f"{place} both trains and validates on row {shared[0]}.")
    return Split(training, validation)


def _row_numbers(value: ArrayLike, place: str, rows: int) -> Indices:
    numbers = as_array(value, place)
    if numbers.ndim != 1 or not numbers.size or numbers.dtype == bool:
        raise InputError(f"{place} is {quote(value)}, but must list one or more row numbers.")
    return checked(numbers, place, index_below(rows)).astype(np.intp)
