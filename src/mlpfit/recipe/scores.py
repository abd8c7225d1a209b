"""How well a net predicts a table's targets, in their own units and beside a trivial guess."""

from typing import NamedTuple

import numpy as np

from mlpfit.base.text import Grid
from mlpfit.base.types import Doubles, Indices
from mlpfit.encoding.blocks import blocks_of, mean_of
from mlpfit.encoding.columns import Targets
from mlpfit.net.head import Head, split_columns
from mlpfit.net.net import Net
from mlpfit.recipe.problem import Problem

_LEAST_PROBABILITY = 1e-15


class Outcome(NamedTuple):
    """How a net did on some rows."""

    predicted: Doubles
    """Values, or for classes their probabilities."""
    actual: Doubles
    scores: dict[str, float]


def of_net(net: Net, problem: Problem, rows: Indices, guess_from: Indices) -> Outcome:
    """On these rows, beside always guessing the mean target of the rows `guess_from`."""
    targets = problem.targets
    out = np.concatenate([net.predict(block) for block in blocks_of(problem.x, rows)])
    if targets.classes:
        out = Head.of(net.layers, targets).class_probabilities(out)
    predicted, actual = out.astype(np.float64), problem.y[rows]
    guess = mean_of(problem.y, guess_from)
    return Outcome(predicted, actual, score(targets, predicted, actual, guess))


def score(targets: Targets, predicted: Doubles, y: Doubles, guess: Doubles) -> dict[str, float]:
    """`predicted` holds values or probabilities, `y` values or one-hot rows, `guess` one row.

    With several targets, each key starts with a target's name and a slash.
    """
    widths = targets.class_counts or (1,) * targets.width
    figures = _of_classes if targets.classes else _of_numbers
    each_target = zip(
        targets.names,
        split_columns(predicted, widths),
        split_columns(np.broadcast_to(guess, y.shape), widths),
        split_columns(y, widths),
        strict=True,
    )
    scores: dict[str, float] = {"rows": len(y)}
    for name, ours, guessed, actual in each_target:
        prefix = f"{name}/" if len(widths) > 1 else ""
        for key, value in figures(ours, actual).items():
            scores[prefix + key] = value
        for key, value in figures(guessed, actual).items():
            scores[f"{prefix}baseline_{key}"] = value
    return scores


def as_grid(scores: dict[str, float]) -> Grid:
    """A table of each figure beside its baseline."""
    rows: list[tuple[str, float | str, float | str]] = [("", "net", "baseline")]
    for key, value in scores.items():
        target, slash, figure = key.rpartition("/")
        baseline = scores.get(f"{target}{slash}baseline_{figure}")
        if baseline is not None:
            rows.append((key, value, baseline))
    return rows


def _of_numbers(predicted: Doubles, y: Doubles) -> dict[str, float]:
    error = float(np.mean((predicted - y) ** 2))
    # As in scikit-learn, a constant target scores 1 if it is met exactly and 0 if not.
    r2 = 1 - error / float(y.var()) if np.ptp(y) else float(error == 0)
    return {"rmse": error**0.5, "mae": float(np.abs(predicted - y).mean()), "r2": r2}


def _of_classes(chances: Doubles, y: Doubles) -> dict[str, float]:
    of_right_class = (chances * y).sum(1).clip(_LEAST_PROBABILITY, 1)
    return {
        "accuracy": float((chances.argmax(1) == y.argmax(1)).mean()),
        "log_loss": float(-np.log(of_right_class).mean()),
    }
