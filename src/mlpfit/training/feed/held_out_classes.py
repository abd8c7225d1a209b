"""Refusing a split that leaves a class with nothing to train on."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import AnyArray
from mlpfit.core.losses import Loss, link_of, loss_name
from mlpfit.net.head import Head
from mlpfit.training.feed.datasets import Dataset
from mlpfit.training.feed.schema import Schema

_BLOCK_ROWS = 2**14
_MOST_SMOOTHING = 0.25
"""Targets that are further from 0 and 1 are shares, such as those of a policy."""


def check(schema: Schema, training: Dataset, validation: Dataset, advice: str) -> None:
    """Both are rows of the same fields, of a net with a loss."""
    if "action" in training.fields:
        return
    loss = cast(Loss, schema.objective.options()["loss"])
    head = Head.of(schema.models.layers, schema.encoding.outputs)
    unseen: set[int] = set()
    for rows in _blocks(validation):
        held_out = _classes_of(validation.fields["y"].rows(rows), head, loss)
        if held_out is None:
            return
        unseen |= held_out
    for rows in _blocks(training):
        seen = _classes_of(training.fields["y"].rows(rows), head, loss)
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


def _blocks(data: Dataset) -> Iterator[AnyArray]:
    """The rows that count."""
    counting = data.counting()
    for start in range(0, len(data.rows), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        if counting[block].any():
            yield np.asarray(data.rows[block])[counting[block]]


def _classes_of(y: AnyArray, head: Head, loss: Loss) -> set[int] | None:
    """None if the targets are not labels, but numbers to regress on."""
    if y.dtype.kind == "i":
        return set(np.unique(y).tolist())
    is_hinge = str(loss_name(loss)).endswith("hinge")
    if link_of(loss):
        are_labels = (np.minimum(y, 1 - y) <= _MOST_SMOOTHING).all()
    else:
        is_one_hot = y.shape[1] > 1 and (y.sum(1) == 1).all()
        values = (-1, 0, 1) if is_hinge else (0, 1)
        are_labels = bool(head.link or is_hinge or is_one_hot) and np.isin(y, values).all()
    if not are_labels:
        return None
    classes = np.flatnonzero((y > 0.5).any(0)) if y.shape[1] > 1 else np.unique(y.round())
    return set(classes.astype(int).tolist())
