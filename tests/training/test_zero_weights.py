"""A row of weight 0 counts for nothing, whatever it holds."""

import numpy as np
import pytest

from helpers import close, numbers, regression
from mlpfit import Dense, InputError, Trainer, init

X, Y = regression(300)
Y = np.float32(Y > 0)
NET = init([3, Dense(5, "gelu_new"), Dense(1, "softplus")], seed=0)
METRICS = ["accuracy", "precision", "r2", "mae"]
COUNTS = (np.arange(300) >= 260) & (np.arange(300) % 4 > 0)  # The first batch has none.
WILD_X, WILD_Y = np.where(COUNTS[:, None], X, 3e38), np.where(COUNTS[:, None], Y, 1e20)


def trainer():
    return Trainer(NET, optimizer="sgd", lr=0.1, metrics=METRICS)


def test_the_figures_are_those_of_the_other_rows():
    found = trainer().evaluate(WILD_X, WILD_Y, sample_weight=COUNTS)
    p, y = NET.predict(X[COUNTS]), Y[COUNTS]
    expected = {
        "loss": np.square(p - y).sum() / 300,
        "rows": 300,
        "accuracy": np.mean((p > 0.5) == y),
        "precision": y[p > 0.5].mean(),
        "r2": 1 - np.square(p - y).mean() / y.var(),
        "mae": np.abs(p - y).mean(),
        "correct": np.sum((p > 0.5) == y),
    }
    assert found == pytest.approx(expected, rel=1e-4)


def test_the_update_is_that_of_the_other_rows_and_residuals_are_kept():
    wild, tame = trainer(), trainer()
    wild.step(WILD_X, WILD_Y, sample_weight=COUNTS)
    info = tame.step(X, Y, sample_weight=COUNTS)
    assert wild.net == tame.net != NET
    close(info.residuals, NET.predict(X) - Y)
    close(info.metrics["mae"], np.abs(info.residuals[COUNTS]).mean())

    before = numbers(wild.net)
    info = wild.step(WILD_X, WILD_Y, sample_weight=np.zeros(300))
    assert (info.loss, info.metrics["accuracy"]) == (0, 0)
    close(numbers(wild.net), before, 0)


def test_scale_does_not_measure_them():
    fitted = trainer()
    fitted.fit(
        np.where(COUNTS[:, None], X, 999), Y, sample_weight=COUNTS, epochs=0, scale="min_max"
    )
    close(fitted.net.to_json()["mlpfit"]["scaling"]["offset"], X[COUNTS].min(0))


def test_they_cannot_be_all_that_is_validated_on():
    with pytest.raises(InputError, match="all have a weight of 0"):
        trainer().fit(X, Y, epochs=9, validation_data=(X, Y, np.zeros(300)), patience=2)
