"""Scoring a net on a table."""

import numpy as np

from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.exporting import exported_from
from mlpfit.base.types import ColumnNames, TableLike
from mlpfit.net.names import Names, Target
from mlpfit.net.net import Net
from mlpfit.tabular.columns.choices import ColumnChoices
from mlpfit.tabular.columns.reading import read_problem
from mlpfit.tabular.reading.options import ReadOptions
from mlpfit.tabular.scores import Predictions


@exported_from("mlpfit")
def evaluate(
    net: Net,
    table: TableLike,
    target: ColumnNames | None = None,
    *,
    weight: str | None = None,
    ignore: ColumnNames = (),
    sep: str | None = None,
    decimal: str | None = None,
    header: int | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    dayfirst: bool | None = None,
    missing: ColumnNames | None = None,
) -> dict[str, float]:
    """Score a net on any table, as `fit_table` does on its held-out rows.

    Each score has a `baseline_` twin, for always guessing this table's mean. The options for
    reading a file are those of `fit_table`. A multi-label net gets a classifier's scores too, for
    each label.

    Args:
        net: The net to score.
        table: A table with the inputs and the targets, in any form that `fit_table` takes.
        target: The column to compare with, or several, if the net does not name them.
        weight: A column that says how much each row counts.
        ignore: Columns that a net with no names should skip.

    Examples:
        >>> import mlpfit
        >>> doubling = mlpfit.Net([mlpfit.Dense(1)], [([[2.0]], [0.0])])
        >>> mlpfit.evaluate(doubling, {"x": [0.5, 1.5], "y": [1.5, 2.5]}, "y")["mae"]
        0.5
    """
    if not isinstance(net, Net):
        raise InputError(f"net is {quote(net)}, but must be a Net, such as result.net.")
    reading = ReadOptions(
        sep=sep,
        decimal=decimal,
        header=header,
        encoding=encoding,
        sheet=sheet,
        dayfirst=dayfirst,
        missing=missing,
    )
    columns = ColumnChoices(target=target, weight=weight, ignore=ignore)
    return read_and_score(net, table, reading, columns)


def read_and_score(
    net: Net, table: TableLike, reading: ReadOptions, columns: ColumnChoices
) -> dict[str, float]:
    """`evaluate`, with its options as records."""
    problem = read_problem(table, reading, columns, net)
    for message in problem.warnings:
        warn(message)
    found = Predictions.of(net, problem, guess_from=problem)
    scores = found.scores(problem.targets)
    are_labels = not problem.targets.classes and np.isin(found.actual, (0, 1)).all()
    if net._head.is_multilabel and are_labels:
        # Each label is also scored as a target with the classes 0 and 1.
        predicted, actual, guessed = (
            np.stack([1 - ones, ones], -1).reshape(len(ones), -1) for ones in found[:3]
        )
        as_classes = found._replace(predicted=predicted, actual=actual, guessed=guessed)
        targets = Names(tuple(Target(name, (0, 1)) for name in problem.targets.names))
        scores |= as_classes.scores(targets)
    return scores
