"""Choosing the rows to hold out, and encoding all rows by what the training rows alone show."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Doubles, Indices, Mask
from mlpfit.net.names import Columns
from mlpfit.tabular.blocks import Expanding, blocks_of, check_size, in_blocks
from mlpfit.tabular.columns import encoder, learning
from mlpfit.tabular.columns.data import TableData
from mlpfit.tabular.reading.labels import UNKNOWN
from mlpfit.training.feed import splits
from mlpfit.training.feed.splits import Folds, Split

_FEWEST_PARTS, _MOST_PARTS, _ROWS_A_PART, _MOST_ROWS_A_PART = 5, 10, 3000, 20_000
"""A pilot holds out a fifth of the rows, or as little as a tenth of many, or less of very many."""
_MOST_PILOTS_IN_TIME = 2
"""Earlier folds would train on too few rows to say what suits a fit to all of them."""
_PARTS_FOR_MEANS = 5
_MOST_MEANS = 8
"""With more outputs than this, the levels of a category get their counts but no target means."""


class EncodedSplit(NamedTuple):
    """The rows of one fit, encoded by what was learnt from its training rows."""

    training: TableData
    """The training rows. The target means of a row's levels leave out its own target."""
    held_out: TableData
    """What training validates on. It may have no rows."""
    as_predicted: TableData
    """The training rows again, as the fitted net will read them."""

    @property
    def scored(self) -> TableData:
        """The held-out rows, or without any the training rows."""
        return self.held_out if len(self.held_out) else self.as_predicted


# Choosing rows


def hold_out(data: TableData, share: float | None, seed: int) -> Split:
    """Hold out whole groups, the latest rows, or else rows at random."""
    if share != 0:
        _check_enough(data, 2, "Holding some out")
    if data.groups is not None:
        return splits.by_groups(data.groups, share, seed)
    if data.times is not None:
        return splits.by_time(data.times, share)
    if data.originals is None:
        split = splits.at_random(data.strata(), share, seed)
    else:
        firsts, numbers = _originals(data)
        of_firsts = splits.at_random(data.strata()[firsts], share, seed)
        split = Split(*(np.flatnonzero(np.isin(numbers, own)) for own in of_firsts))
    if not (data.targets.classes and share):  # By default a second fit trains on all rows.
        return split

    def classes_in(part: TableData) -> Mask:
        return np.any([block.any(0) for block in blocks_of(part.y)], axis=0)

    # The split is stratified by the first target alone, so another may lose a class.
    is_lost = classes_in(data.pick(split.validation)) & ~classes_in(data.pick(split.training))
    if is_lost.any():
        labels = [label for classes in data.targets.classes for label in classes]
        lost = [labels[i] for i in np.flatnonzero(is_lost)]
        raise InputError(
            f"The rows held out have every row of the classes {quote(lost)}, which would never be "
            "trained on. Without validation_split, the net is trained on all rows."
        )
    return split


def scoring_folds(data: TableData, folds: Folds, seed: int) -> list[Split]:
    """The option `folds`. A list numbers the rows of the caller's table, even those not used."""
    if not isinstance(folds, Iterable):
        number = splits.number_of_folds(len(data), folds)
        parts = number if data.times is None else number + 1
        _check_enough(data, parts, f"folds={number}")
        return _folds(data, parts, seed)
    found, used = [], data.given_rows()
    for i, fold in enumerate(splits.in_folds(data.table_length + len(data.left_out), folds)):
        found.append(Split(*(np.flatnonzero(np.isin(used, rows)) for rows in fold)))
        if not all(map(len, found[-1])):
            raise InputError(f"folds[{i}] is left empty, as its rows have no target or no weight.")
    return found


def pilot_folds(training: TableData, most: int, seed: int) -> list[Split]:
    """Up to `most` folds of the training rows, by group or time if the held-out rows are."""
    rows, is_in_time = len(training), training.times is not None
    parts = max(min(rows // _ROWS_A_PART, _MOST_PARTS), math.ceil(rows / _MOST_ROWS_A_PART))
    parts = min(_FEWEST_PARTS if is_in_time else max(parts, _FEWEST_PARTS), _units(training))
    if parts < 2 or not most:
        return []
    if is_in_time:
        return _folds(training, parts, seed)[-min(most, _MOST_PILOTS_IN_TIME) :]
    return splits.leaving_out(_parts(training, parts, seed).clip(max=most))[:most]


def _folds(data: TableData, parts: int, seed: int) -> list[Split]:
    if data.times is not None:
        return splits.going_forward(splits.parts_by_time(data.times, parts))
    return splits.leaving_out(_parts(data, parts, seed))


def _parts(data: TableData, parts: int, seed: int) -> Indices:
    if data.groups is not None:
        return splits.parts_by_group(data.groups, parts, seed)
    if data.originals is None:
        return splits.parts_by_class(data.strata(), parts, seed)
    firsts, numbers = _originals(data)
    return splits.parts_by_class(data.strata()[firsts], parts, seed)[numbers]


def _originals(data: TableData) -> tuple[Indices, Indices]:
    """The first of each set of copies, and for every row its place among those."""
    assert data.originals is not None
    return np.unique(data.originals, return_index=True, return_inverse=True)[1:]


def _units(data: TableData) -> int:
    """How many things there are to share out among folds: groups, moments or rows."""
    keys = [own for own in (data.groups, data.times, data.originals) if own is not None]
    return len(np.unique(keys[0])) if keys else len(data)


def _check_enough(data: TableData, wanted: int, deed: str) -> None:
    if data.split_by is not None and _units(data) < wanted:
        units = "times" if data.groups is None else "groups"
        raise InputError(
            f"{deed} takes {wanted} different {units} or more, but {quote(data.split_by)} has "
            f"{_units(data)}. That would leave a fold empty."
        )


def repeats_training(split: EncodedSplit) -> bool:
    """Whether most held-out rows equal a row that training has just once.

    New rows may do so too if the columns have few values, but no more than 1 in e is expected to.
    """

    def hashes(data: TableData) -> Iterator[int]:
        for rows in in_blocks(np.arange(len(data)), data.x.shape[1]):
            block = np.hstack([data.x[rows], data.y[rows]], dtype=np.float32)
            yield from (hash(row.tobytes()) for row in block)

    counts, held_out = Counter(hashes(split.as_predicted)), split.held_out
    copies = sum(counts[each] == 1 for each in hashes(held_out))
    return copies > len(held_out) / 2 + math.sqrt(len(held_out))


# Encoding them


def encode_split(data: TableData, split: Split, seed: int) -> EncodedSplit:
    """Learn the input columns from the split's training rows, unless a net has brought its own."""
    training, held_out = map(data.pick, split)
    provisional = data.encoding.inputs
    if data.readings is None or provisional is None:
        return EncodedSplit(training, held_out, training)

    columns, readings = [], []
    notes, warnings = list(data.notes), list(data.warnings)
    for before, values in zip(provisional.columns, data.readings, strict=True):
        learn = learning.learn_levels if before.kind == "category" else learning.learn_numbers
        column, values = learn(before, values, training.rows)
        columns.append(column)
        readings.append(values)
        name, lost = quote(column.name), np.count_nonzero(values[training.rows] == UNKNOWN)
        if len(column.levels) + len(column.rare) == learning.MOST_LEVELS:
            most = learning.MOST_LEVELS
            warnings.append(f"Only the {most:,} commonest values of {name} are known.")
        elif column.kind == "category" and not column.levels:
            warnings.append(f"No value of {name} is in five training rows, so it has no effect.")
        elif column.kind == "category" and lost:
            notes.append(
                f"The net keeps no value of {name} that is in fewer than five training rows. "
                f"Such values are in {lost:,} of {len(training):,}."
            )
        elif np.isnan(values).all() and not before.was_empty:
            warnings.append(
                f"Under five training rows have a value for {name}, so it has no effect."
            )

    with_many = [i for i, column in enumerate(columns) if column.hashed and column.levels]
    places = {i: readings[i][training.rows] for i in with_many}
    y = _targets_for_means(training) if places else np.empty(0)
    for i in places:
        columns[i] = learning.learn_statistics(columns[i], places[i], y)
    inputs = replace(provisional, columns=tuple(columns))
    check_size(data.table_length, inputs=inputs.width)

    def encoded(part: TableData) -> TableData:
        x = encoder.expanding(inputs, readings, part.rows)
        return replace(part, x=x, encoding=replace(data.encoding, inputs=inputs), readings=None)

    as_predicted = encoded(training)
    training = replace(
        as_predicted, places=places if y.size else {}, notes=notes, warnings=warnings
    )
    training = blind_to(training, splits.none(len(training)), seed)
    return EncodedSplit(training, encoded(held_out), as_predicted)


def blind_to(training: TableData, split: Split, seed: int = 0) -> TableData:
    """The same rows, with target means that rest on the split's training rows alone.

    Nor does the mean that one of those rows gets rest on its own target.
    """
    if not training.places:
        return training
    own, inputs = training.pick(split.training), training.encoding.inputs
    assert inputs is not None
    parts = np.full(len(training), -1)
    if (groups := own.originals if own.groups is None else own.groups) is not None:
        parts[split.training] = splits.parts_by_group(groups, _PARTS_FOR_MEANS, seed)
    else:
        anyhow = np.zeros(len(own), np.intp)
        parts[split.training] = splits.parts_by_class(anyhow, _PARTS_FOR_MEANS, seed + 1)
    y = _targets_for_means(training)
    means = [
        (_inputs_of_means(inputs, i), learning.means_apart(inputs.columns[i], places, y, parts))
        for i, places in training.places.items()
    ]

    def expand(rows: Indices) -> Doubles:
        x = training.x[rows]
        for where, values in means:
            x[:, where] = values[rows]
        return x

    return replace(training, x=Expanding(expand, np.arange(len(training)), inputs.width))


def redundant_means(data: TableData) -> Mask:
    """The inputs that are target means of a column whose every level has an input of its own.

    To a linear model they add only how a mean differs from part to part, which misleads it.
    """
    found, inputs = np.zeros(data.x.shape[1], bool), data.encoding.inputs
    for i in data.places:
        if inputs and not inputs.columns[i].rare:
            found[_inputs_of_means(inputs, i)] = True
    return found


def _inputs_of_means(inputs: Columns, i: int) -> slice:
    column = inputs.columns[i]
    counts = inputs.slices[i].start + len(column.levels)  # The means follow the log count.
    return slice(counts + 1, counts + len(column.statistics))


def _targets_for_means(data: TableData) -> Doubles:
    counts = data.targets.class_counts
    # Of two classes, the first says nothing that the second does not.
    firsts = np.cumsum([0, *counts])[:-1]
    outputs = np.setdiff1d(np.arange(data.y.shape[1]), firsts[np.equal(counts, 2)])
    if len(outputs) > _MOST_MEANS:
        return np.zeros((len(data), 0))
    return data.y[np.arange(len(data))][:, outputs]
