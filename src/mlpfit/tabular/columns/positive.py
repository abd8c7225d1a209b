"""The option `positive`: which of two classes a net's thresholds, scores and plots are about."""

from dataclasses import replace

from msgspec import structs

from mlpfit.base.blocks import mean_of
from mlpfit.base.errors import InputError, quote
from mlpfit.base.types import Label
from mlpfit.net.head import split_columns
from mlpfit.net.names import Names, Target
from mlpfit.tabular.columns.problem import Problem
from mlpfit.tabular.reading.labels import UNKNOWN, Labels

Positive = Label | list[Label | None]
"""One label, or one or None for each of several targets."""


def with_positive(problem: Problem, given: Positive | None, *, is_settled: bool) -> Problem:
    """By default it is the rarer class, unless an earlier fit has settled it."""
    old = problem.targets
    if given is not None and 2 not in old.class_counts:
        raise InputError(f"positive is {quote(given)}, but it takes a target with two classes.")
    if 2 not in old.class_counts:
        return problem
    labels = given if isinstance(given, list | tuple) else [given] * len(old.columns)
    if len(labels) != len(old.columns):
        raise InputError(f"positive is {quote(given)}, but the targets are {quote(old.names)}.")
    shares = split_columns(mean_of(problem.y), old.class_counts)
    targets, notes = list(old.columns), []
    for i, (target, label) in enumerate(zip(old.columns, labels, strict=True)):
        if len(target.classes) == 2:
            place = old.positives[i] if is_settled else int(shares[i][1] <= shares[i][0])
            place = place if label is None else _place(target, label)
            targets[i] = structs.replace(target, positive=None if place else target.classes[0])
            of_target = f" of {quote(target.name)}" if len(targets) > 1 else ""
            notes.append(f"The positive class{of_target} is {quote(target.classes[place])}.")
    new = Names(tuple(targets))
    encoding = replace(problem.encoding, outputs=new)
    return replace(problem, targets=new, encoding=encoding, notes=[*problem.notes, *notes])


def _place(target: Target, label: object) -> int:
    place = Labels(target.classes).place(label)
    if place == UNKNOWN:
        raise InputError(
            f"positive is {quote(label)}, but the classes of {quote(target.name)} are "
            f"{quote(list(target.classes))}."
        )
    return place
