"""Dividing a problem's rows into those that are learnt from and those that are scored."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mlpfit.base.blocks import blocks_of, in_blocks
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Mask, Rows
from mlpfit.tabular.columns.choices import ValidationChoices
from mlpfit.tabular.columns.learning import Encoder
from mlpfit.tabular.columns.problem import Problem
from mlpfit.training.feed import splits
from mlpfit.training.feed.splits import Folds, Split

_PILOT_PARTS = 5
_MOST_PILOTS_IN_TIME = 2
"""Earlier ones would have too few rows to say what suits all."""


class Division(NamedTuple):
    """The rows of one fit, encoded by what was learnt from its training rows."""

    training: Problem
    held_out: Problem
    """What training validates on. It may have no rows."""
    scored: Problem
    """The held-out rows, or without any the training rows, just as the table has them."""
    repeats_training: bool = False
    """Whether another table was given to validate on, and is mostly rows of this one."""


def divide(
    problem: Problem, split: Split, seed: int, read: Callable[[Problem], Problem] | None = None
) -> Division:
    """`read` gives another table to validate on, encoded like the problem that it is given."""
    training, held_out = (problem.pick(np.asarray(rows, np.intp)) for rows in split)
    for_training = training
    if problem.readings is not None:
        encoder = Encoder(training, seed)
        for_training = encoder.for_training(training)
        training, held_out = encoder.encoded(training), encoder.encoded(held_out)
    if read is not None:
        held_out = read(training)
    scored = held_out if len(held_out) else training
    repeats_training = read is not None and _are_copies(held_out, training)
    return Division(for_training, held_out, scored, repeats_training)


def holding_out(problem: Problem, share: float | None, seed: int) -> Split:
    """Whole groups, the latest rows, or else rows at random."""
    if share != 0:
        _check_enough(problem, 2, "Holding some out")
    if problem.groups:
        return splits.by_groups(problem.groups.values, share, seed)
    if problem.times:
        return splits.by_time(problem.times.values, share)
    split = splits.at_random(problem.strata(), share, seed)
    if problem.targets.classes:
        _check_trains_on_every_class(problem, split)
    return split


def in_folds(problem: Problem, folds: Folds, seed: int) -> list[Split]:
    if isinstance(folds, Iterable):
        return _given_folds(problem, folds)
    number = splits.number_of_folds(len(problem), folds)
    parts = number + 1 if problem.times else number
    _check_enough(problem, parts, f"folds={number}")
    return _folds(problem, parts, seed)


def for_pilots(training: Problem, most: int, seed: int) -> list[Split]:
    """Up to so many folds of the training rows, or none, made as the held-out rows were."""
    parts = min(_PILOT_PARTS, _units(training))
    if parts < 2 or not most:
        return []
    most = min(most, _MOST_PILOTS_IN_TIME) if training.times else most
    return _folds(training, parts, seed)[-most:]


def notes(
    problem: Problem, scored: Problem, more_fits: int, choices: ValidationChoices
) -> list[str]:
    """Which rows were scored, unless they were held out at random, and which classes were not."""
    found, follows_roles = [], more_fits and not isinstance(choices.folds, Iterable)
    if more_fits:
        fits = "another fit" if more_fits == 1 else f"{more_fits} more fits"
        found.append(f"The net is trained on all rows. The scores are from {fits}.")
    if choices.table is not None:
        found.append("The scores are those of the validation table.")
    elif problem.groups and follows_roles:
        found.append(f"Whole groups of {quote(problem.groups.name)} are held out.")
    elif problem.times and follows_roles:
        found.append(f"The rows held out are later by {quote(problem.times.name)} than the rest.")
    if len(problem.targets.classes) == 1:
        present = set(scored.strata().tolist())
        absent = [label for i, label in enumerate(problem.targets.classes[0]) if i not in present]
        if absent:
            found.append(f"No scored row is of {quote(absent)}. With folds, more rows are scored.")
    return found


def _are_copies(held_out: Problem, training: Problem) -> bool:
    """Whether most rows equal one that training has just once.

    New rows may do so too if the columns have few values, but no more than 1 in e is expected to.
    """

    def hashes(problem: Problem) -> Iterator[int]:
        for rows in in_blocks(np.arange(len(problem)), problem.x.shape[1]):
            block = np.hstack([problem.x[rows], problem.y[rows]], dtype=np.float32)
            yield from (hash(row.tobytes()) for row in block)

    counts = Counter(hashes(training))
    copies = sum(counts[each] == 1 for each in hashes(held_out))
    return copies > len(held_out) / 2 + math.sqrt(len(held_out))


def _folds(problem: Problem, parts: int, seed: int) -> list[Split]:
    if problem.times:
        return splits.going_forward(splits.parts_by_time(problem.times.values, parts))
    if problem.groups:
        return splits.leaving_out(splits.parts_by_group(problem.groups.values, parts, seed))
    return splits.leaving_out(splits.parts_by_class(problem.strata(), parts, seed))


def _given_folds(problem: Problem, folds: Folds) -> list[Split]:
    """They number the table's rows, some of which may not be used."""
    found, used = [], problem.given_rows()
    for i, fold in enumerate(splits.in_folds(problem.table_length + len(problem.left_out), folds)):
        found.append(Split(*(np.flatnonzero(np.isin(used, rows)) for rows in fold)))
        if not all(map(len, found[-1])):
            raise InputError(f"folds[{i}] is left empty, as its rows have no target or no weight.")
    return found


def _check_trains_on_every_class(problem: Problem, split: Split) -> None:
    def classes_in(rows: Rows) -> Mask:
        blocks = blocks_of(problem.pick(np.asarray(rows, np.intp)).y)
        return np.any([block.any(0) for block in blocks], axis=0)

    if not len(split.validation):
        return
    labels = [label for classes in problem.targets.classes for label in classes]
    lost = np.flatnonzero(classes_in(split.validation) & ~classes_in(split.training))
    if len(lost):
        raise InputError(
            f"The rows held out have every row of the classes {quote([labels[i] for i in lost])}, "
            "which would never be trained on. With folds, or a validation_split of 0, the net is "
            "trained on all rows."
        )


def _units(problem: Problem) -> int:
    """How many things there are to share out: groups, moments or rows."""
    role = problem.groups or problem.times
    return len(np.unique(role.values)) if role else len(problem)


def _check_enough(problem: Problem, wanted: int, deed: str) -> None:
    role = problem.groups or problem.times
    if role and _units(problem) < wanted:
        raise InputError(
            f"{deed} takes {wanted} different {'groups' if problem.groups else 'times'} or more, "
            f"but {quote(role.name)} has {_units(problem)}. That would leave a fold empty."
        )
