"""How well a net predicts a table's targets, in their own units and beside a trivial guess."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mlpfit.base.blocks import blocks_of, mean_of
from mlpfit.base.text import Grid
from mlpfit.base.types import Doubles, Floats, Indices
from mlpfit.net.head import Head, split_columns
from mlpfit.net.names import Targets
from mlpfit.net.net import Net
from mlpfit.tabular import curves
from mlpfit.tabular.columns.problem import Problem

_LEAST_PROBABILITY = 1e-15


class Predictions(NamedTuple):
    """What was predicted for some rows, and what they had."""

    predicted: Doubles
    """Values, or for classes their probabilities."""
    actual: Doubles
    """Values, or one-hot classes."""
    guessed: Doubles
    """The baseline's predictions."""
    weights: Doubles
    folds: Indices
    """For each row, the number of the net that predicted it."""

    @classmethod
    def of(cls, net: Net, scored: Problem, guess_from: Problem) -> "Predictions":
        """The baseline always guesses the mean target of `guess_from`."""
        actual = scored.y[np.arange(len(scored))]
        guessed = np.broadcast_to(mean_of(guess_from.y, guess_from.weights), actual.shape)
        out = np.concatenate([net.predict(block) for block in blocks_of(scored.x)])
        predicted = of_outputs(net, out, scored.targets)
        return cls(predicted, actual, guessed, scored.row_weights(), np.zeros(len(scored), np.intp))

    @classmethod
    def joined(cls, of_folds: Sequence["Predictions"]) -> "Predictions":
        if len(of_folds) == 1:
            return of_folds[0]
        numbered = (own._replace(folds=own.folds + i) for i, own in enumerate(of_folds))
        return cls(*map(np.concatenate, zip(*numbered, strict=True)))

    def scores(self, targets: Targets) -> dict[str, float]:
        """With several targets, each key starts with a target's name and a slash."""
        widths = targets.class_counts or (1,) * targets.width
        by_target = (split_columns(matrix, widths) for matrix in self[:3])
        scores: dict[str, float] = {"rows": len(self.actual)}
        for i, (name, ours, actual, guessed) in enumerate(
            zip(targets.names, *by_target, strict=True)
        ):
            figures = _of_numbers
            if targets.classes:
                figures = partial(_of_classes, folds=self.folds, positive=targets.positives[i])
            prefix = f"{name}/" if len(widths) > 1 else ""
            for key, value in figures(ours, actual, self.weights).items():
                scores[prefix + key] = value
            for key, value in figures(guessed, actual, self.weights).items():
                scores[f"{prefix}baseline_{key}"] = value
        return scores


def of_outputs(net: Net, outputs: Floats, targets: Targets) -> Doubles:
    """A net's outputs as values, or as the probabilities of classes."""
    out = outputs.astype(np.float64)
    return Head.of(net.layers, targets).class_probabilities(out) if targets.classes else out


def log_loss(chances: Doubles, y: Doubles, weights: Doubles) -> float:
    """Of several targets side by side, it is the sum."""
    return float(np.average(-(y * np.log(chances.clip(_LEAST_PROBABILITY, 1))).sum(1), 0, weights))


def rmse(predicted: Doubles, y: Doubles, weights: Doubles) -> Doubles:
    """One for each target."""
    return np.sqrt(np.average(np.square(predicted - y), 0, weights))


def as_grid(scores: dict[str, float]) -> Grid:
    """A table of each figure beside its baseline."""
    rows: list[tuple[str, float | str, float | str]] = [("", "net", "baseline")]
    for key, value in scores.items():
        target, slash, figure = key.rpartition("/")
        baseline = scores.get(f"{target}{slash}baseline_{figure}")
        if baseline is not None:
            rows.append((key, value, baseline))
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
    rankings = curves.rankings(chances, y, weights, folds, positive).values()
    if rankings:
        scores["auc"] = fmean(map(curves.auc, rankings))
        scores["average_precision"] = fmean(map(curves.average_precision, rankings))
    return scores
