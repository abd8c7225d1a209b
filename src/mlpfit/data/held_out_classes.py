"""Noticing that a split at the tail of sorted data leaves a class with nothing to train on."""

from collections.abc import Iterator

import numpy as np

from mlpfit.base import rules
from mlpfit.base.errors import quote, warn
from mlpfit.base.types import AnyArray
from mlpfit.data.datasets import Dataset
from mlpfit.data.fields import Field

_BLOCK_ROWS = 2**14
_MOST_SMOOTHING = 0.25
"""Targets that are further from 0 and 1 are shares, such as those of a policy."""


def warn_of(training: Dataset, validation: Dataset) -> None:
    """Both are stretches of the same fields, of a net with a loss."""
    if "action" in training.fields:
        return
    unseen = _classes_in(validation)
    if not unseen:
        return
    for rows in _blocks(training):
        seen = _classes_of(training.fields["y"], rows)
        if seen is None:
            return
        unseen -= seen
        if not unseen:
            return
    warn(
        f"validation_split takes the last rows, and these hold every row of the classes "
        f"{quote(sorted(unseen))}, which are then never trained on. Shuffle the data first."
    )


def _classes_in(data: Dataset) -> set[int]:
    found: set[int] = set()
    for rows in _blocks(data):
        classes = _classes_of(data.fields["y"], rows)
        if classes is None:
            return set()
        found |= classes
    return found


def _blocks(data: Dataset) -> Iterator[AnyArray]:
    """The rows that count."""
    counting = data.counting()
    for start in range(0, len(data.rows), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        if counting[block].any():
            yield np.asarray(data.rows[block])[counting[block]]


def _classes_of(field: Field, rows: AnyArray) -> set[int] | None:
    """None if the targets are not labels, but numbers to regress on."""
    y = field.rows(rows)
    if y.dtype.kind == "f" and not np.isin(y, (-1, 0, 1)).all():
        are_smoothed_labels = (np.minimum(y, 1 - y) <= _MOST_SMOOTHING).all()
        if field.intake.rule is not rules.PROBABILITY or not are_smoothed_labels:
            return None
    classes = np.flatnonzero((y > 0.5).any(0)) if y.shape[1] > 1 else np.unique(y.round())
    return set(classes.astype(int).tolist())
