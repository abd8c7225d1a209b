"""How well a net predicts a table's targets, in their own units and beside a trivial guess."""

from collections.abc import Iterator

import numpy as np

from mlpfit.base.types import Doubles
from mlpfit.encoding.encoding import Encoding, Targets
from mlpfit.net.head import by_target, probabilities
from mlpfit.net.net import Net

_LEAST_PROBABILITY = 1e-15


def predictions(net: Net, targets: Targets, x: Doubles) -> Doubles:
    """What `score` takes: values, or for classes their probabilities."""
    out = net.predict(x)
    if targets.heads:
        out = probabilities(out, Encoding(outputs=targets), net.layers[-1])
    return out.astype(np.float64)


def score(targets: Targets, predicted: Doubles, y: Doubles, guess: Doubles) -> dict[str, float]:
    """`predicted` holds values or probabilities, `y` values or one-hot rows, `guess` one row.

    With several targets, each key starts with a target's name and a slash.
    """
    scores: dict[str, float] = {"rows": len(y)}
    heads = targets.heads or (1,) * targets.width
    figures = _of_classes if targets.heads else _of_numbers
    parts = (by_target(array, heads) for array in (predicted, y, np.broadcast_to(guess, y.shape)))
    for name, ours, truth, trivial in zip(targets.names, *parts, strict=True):
        prefix = f"{name}/" if len(heads) > 1 else ""
        scores |= {prefix + key: value for key, value in figures(ours, truth)}
        scores |= {f"{prefix}baseline_{key}": value for key, value in figures(trivial, truth)}
    return scores


def _of_numbers(predicted: Doubles, y: Doubles) -> Iterator[tuple[str, float]]:
    error, variance = float(np.mean((predicted - y) ** 2)), float(y.var())
    yield "rmse", error**0.5
    yield "mae", float(np.abs(predicted - y).mean())
    yield "r2", 1 - error / variance if np.ptp(y) else float(error == 0)


def _of_classes(chances: Doubles, y: Doubles) -> Iterator[tuple[str, float]]:
    yield "accuracy", float((chances.argmax(1) == y.argmax(1)).mean())
    yield "log_loss", float(-np.log((chances * y).sum(1).clip(_LEAST_PROBABILITY, 1)).mean())


def as_rows(scores: dict[str, float]) -> list[tuple[str, float | str, float | str]]:
    """A table of each figure beside its baseline."""
    rows: list[tuple[str, float | str, float | str]] = [("", "net", "baseline")]
    for key, value in scores.items():
        target, slash, figure = key.rpartition("/")
        if (baseline := scores.get(f"{target}{slash}baseline_{figure}")) is not None:
            rows.append((key, value, baseline))
    return rows
