"""How well a net predicts a table's targets, in their own units and beside simpler models."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mlpfit.base.errors import InputError, quote, warn
from mlpfit.base.imports import exported_from
from mlpfit.base.text import Grid
from mlpfit.base.types import ColumnNames, Doubles, Floats, Indices, TableLike
from mlpfit.net.head import Head, split_columns
from mlpfit.net.names import Names, Target, Targets
from mlpfit.net.net import Net
from mlpfit.tabular.blocks import blocks_of, mean_of
from mlpfit.tabular.columns.data import TableData, read_data
from mlpfit.tabular.columns.roles import ColumnOptions
from mlpfit.tabular.reading.options import ReadOptions, Spellings

_LEAST_PROBABILITY = 1e-15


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
    missing: Spellings | None = None,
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
    reading = ReadOptions.of(locals())
    columns = ColumnOptions(target=target, weight=weight, ignore=ignore)
    data = read_data(table, reading, columns, net)
    for message in data.warnings:
        warn(message)
    found = Predictions.of(net, data, guess_from=data)
    scores = found.scores(data.targets)
    are_labels = not data.targets.classes and np.isin(found.actual, (0, 1)).all()
    if net._head.is_multilabel and are_labels:
        # Each label is also scored as a target with the classes 0 and 1.
        predicted, actual, guessed = (
            np.stack([1 - ones, ones], -1).reshape(len(ones), -1) for ones in found[:3]
        )
        as_classes = found._replace(predicted=predicted, actual=actual, guessed=guessed)
        targets = Names(tuple(Target(name, (0, 1)) for name in data.targets.names))
        scores |= as_classes.scores(targets)
    return scores


class Predictions(NamedTuple):
    """What a net predicted for some rows, beside their actual targets."""

    predicted: Doubles
    """Values, or for classes their probabilities."""
    actual: Doubles
    """Values, or one-hot classes."""
    guessed: Doubles
    """The baseline's predictions."""
    weights: Doubles
    folds: Indices
    """For each row, the number of the fold whose net predicted it."""
    of_line: Doubles | None = None
    """The predictions of a linear model of the same training rows, if those are known."""

    @classmethod
    def of(
        cls, net: Net, scored: TableData, guess_from: TableData, of_line: Doubles | None = None
    ) -> "Predictions":
        """The baseline always guesses the mean target of `guess_from`."""
        actual = scored.y[np.arange(len(scored))]
        guessed = np.broadcast_to(mean_of(guess_from.y, guess_from.weights), actual.shape)
        out = np.concatenate([net.predict(block) for block in blocks_of(scored.x)])
        predicted = of_outputs(net, out, scored.targets)
        folds = np.zeros(len(scored), np.intp)
        return cls(predicted, actual, guessed, scored.row_weights(), folds, of_line)

    @classmethod
    def joined(cls, of_folds: Sequence["Predictions"]) -> "Predictions":
        if len(of_folds) == 1:
            return of_folds[0]
        numbered = (own._replace(folds=own.folds + i) for i, own in enumerate(of_folds))
        return cls(*map(np.concatenate, zip(*numbered, strict=True)))

    def scores(self, targets: Targets) -> dict[str, float]:
        """With several targets, each key starts with a target's name and a slash."""
        widths = targets.class_counts or (1,) * targets.width
        rivals = {"": self.predicted, "baseline_": self.guessed, "linear_": self.of_line}
        split = {
            kind: split_columns(own, widths) for kind, own in rivals.items() if own is not None
        }
        scores: dict[str, float] = {"rows": len(self.actual)}
        for i, actual in enumerate(split_columns(self.actual, widths)):
            figures = _of_numbers
            if targets.classes:
                figures = partial(_of_classes, folds=self.folds, positive=targets.positives[i])
            prefix = f"{targets.names[i]}/" if len(widths) > 1 else ""
            for kind, predicted in split.items():
                for key, value in figures(predicted[i], actual, self.weights).items():
                    scores[prefix + kind + key] = value
        return scores


def of_outputs(net: Net, outputs: Floats, targets: Targets) -> Doubles:
    """A net's outputs as values, or as the probabilities of classes."""
    out = outputs.astype(np.float64)
    return Head.of(net.layers, targets).class_probabilities(out) if targets.classes else out


def log_loss(chances: Doubles, y: Doubles, weights: Doubles) -> float:
    """The weighted log loss. For several targets side by side, it is the sum of theirs."""
    return float(np.average(-(y * np.log(chances.clip(_LEAST_PROBABILITY, 1))).sum(1), 0, weights))


def rmse(predicted: Doubles, y: Doubles, weights: Doubles) -> Doubles:
    """The weighted RMSE of each target."""
    return np.sqrt(np.average(np.square(predicted - y), 0, weights))


def as_grid(scores: dict[str, float]) -> Grid:
    """A table of each figure beside its twins."""
    rows: list[list[float | str]] = []
    for key, value in scores.items():
        target, slash, figure = key.rpartition("/")
        keys = {kind: f"{target}{slash}{kind}_{figure}" for kind in ("linear", "baseline")}
        if twins := {kind: scores[own] for kind, own in keys.items() if own in scores}:
            rows = rows or [["", "net", *twins]]
            rows.append([key, value, *twins.values()])
    return rows


def _of_numbers(predicted: Doubles, y: Doubles, weights: Doubles) -> dict[str, float]:
    error, deviation = rmse(predicted, y, weights), rmse(np.average(y, 0, weights), y, weights)
    # As in scikit-learn, a constant target scores 1 if it is met exactly and 0 if not.
    r2 = 1 - (error / deviation) ** 2 if np.ptp(y) else error == 0
    mae = np.average(np.abs(predicted - y), 0, weights)
    return {"rmse": float(error[0]), "mae": float(mae[0]), "r2": float(r2[0])}


def _of_classes(
    chances: Doubles, y: Doubles, weights: Doubles, folds: Indices, positive: int
) -> dict[str, float]:
    scores = {
        "accuracy": float(np.average(chances.argmax(1) == y.argmax(1), 0, weights)),
        "log_loss": log_loss(chances, y, weights),
    }
    by_class = rankings(chances, y, weights, folds, positive).values()
    if by_class:
        scores["auc"] = fmean(fmean(map(Ranking.auc, own)) for own in by_class)
        each = (fmean(map(Ranking.average_precision, own)) for own in by_class)
        scores["average_precision"] = fmean(each)
    return scores


class Ranking(NamedTuple):
    """The weight of the rows that pass each threshold on a class's probability, highest first."""

    wrong: Doubles
    """That of the rows of other classes."""
    right: Doubles

    def roc(self) -> tuple[Doubles, Doubles]:
        """The false and the true positive rates."""
        return np.append(0, self.wrong / self.wrong[-1]), np.append(0, self.right / self.right[-1])

    def auc(self) -> float:
        false_rate, true_rate = self.roc()
        return float(np.trapezoid(true_rate, false_rate))

    def average_precision(self) -> float:
        wrong, right = self
        return float(np.diff(right, prepend=0) @ (right / (right + wrong)) / right[-1])


def rankings(
    chances: Doubles, y: Doubles, weights: Doubles, folds: Indices, positive: int
) -> dict[int, list[Ranking]]:
    """By class, a ranking for each fold that has both that class and others.

    Of two classes, only the `positive` one is ranked. Folds are ranked apart, as each net's
    probabilities follow the shares of the classes in its own training rows.
    """
    found: dict[int, list[Ranking]] = {}
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds == fold)
        for i in [positive] if y.shape[1] == 2 else range(y.shape[1]):
            own, is_of_class = chances[rows, i], y[rows, i] == 1
            if is_of_class.all() or not is_of_class.any():
                continue
            order = np.argsort(-own)
            is_last_of_ties = np.append(np.diff(own[order]) != 0, True)
            right = (weights[rows] * is_of_class)[order].cumsum()
            wrong = (weights[rows] * ~is_of_class)[order].cumsum()
            found.setdefault(i, []).append(Ranking(wrong[is_last_of_ties], right[is_last_of_ties]))
    return dict(sorted(found.items()))
