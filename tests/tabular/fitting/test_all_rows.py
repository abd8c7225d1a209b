"""The net that is shipped has seen every row, and the scores come from fits that have not."""

import numpy as np
import pandas as pd
import pytest

import mlpfit
from helpers import close
from mlpfit import fit_table
from mlpfit.sklearn import MLPRegressor

ROWS = 600


def noisy(rows=ROWS, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(-2, 2, (2, rows))
    return pd.DataFrame({"a": a, "b": b, "y": np.sin(2 * a) + a * b + rng.normal(0, 0.5, rows)})


@pytest.fixture(scope="module")
def default():
    return fit_table(noisy(), "y", seed=0)


def test_pilots_score_every_row_much_as_new_rows_would(default):
    new = noisy(5000, seed=1)
    assert default.validation_rows.tolist() == list(range(ROWS))
    assert default.scores["rmse"] == pytest.approx(mlpfit.evaluate(default.net, new)["rmse"], 0.07)
    assert default.scores["rmse"] > 1.05 * mlpfit.evaluate(default.net, noisy())["rmse"]
    low, high = (end[:, 0] for end in default.net.predict_interval(new, level=0.9))
    assert 0.87 < ((low <= new.y) & (new.y <= high)).mean() < 0.94
    assert "val_loss" in default.history
    assert list(default.importance()) == ["a", "b"]


def test_watching_a_fit_does_not_change_it(default):
    watched = fit_table(noisy(), "y", seed=0, callback=lambda status: None, log=lambda line: None)
    assert (watched.net, watched.scores) == (default.net, default.scores)


def test_a_fit_that_a_callback_stops_is_scored_on_rows_that_its_net_has_not_seen():
    result = fit_table(noisy(), "y", seed=0, callback=lambda status: status.epoch == 9)
    scored = mlpfit.evaluate(result.net, noisy().iloc[result.validation_rows])
    assert (scored["rows"], scored["rmse"]) == pytest.approx((ROWS / 5, result.scores["rmse"]))
    assert "The net is trained on all rows" not in repr(result)


@pytest.mark.parametrize(
    "options",
    [
        {"hidden": [8]},
        {"hidden": [8], "epochs": 20},
        {"hidden": [8], "patience": 20},
        {"epochs": 5},
        pytest.param({}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_value_that_is_in_just_five_rows_is_learnt(options):
    """A net keeps no value that is in fewer, so one row held out would lose it."""
    shop = np.arange(ROWS) // 5
    table = {"shop": [f"s{i}" for i in shop], "y": shop % 2 + noisy().a / 10}
    result = fit_table(table, "y", seed=0, **options)
    assert (result.net.predict(table)[:, 0].round() == shop % 2).all()
    assert "The net is trained on all rows" in repr(result)


def test_a_single_net_is_the_one_that_all_rows_give():
    options = {"hidden": [8], "optimizer": "adam", "lr": 0.1, "seed": 0}
    result = fit_table(noisy(), "y", epochs=40, **options)
    assert len(result.validation_rows) == ROWS / 10
    epochs = result.history.best_epoch
    assert epochs < 40
    assert result.net == fit_table(noisy(), "y", epochs=epochs, validation_split=0, **options).net


def test_a_few_rows_do_not_score_the_epoch_that_they_picked():
    result = fit_table(noisy(50), "y", hidden=[64], epochs=200, metrics=["mae"], seed=0)
    errors = result.history["val_mae"]
    assert min(errors) < 0.9 * errors[-1] == pytest.approx(0.9 * result.scores["mae"], rel=1e-4)


def test_a_second_fit_trains_even_if_the_first_had_no_time_for_an_epoch():
    result = fit_table(noisy(40_000), "y", hidden=[8], epochs=9, batch_size=1, timeout=1e-4, seed=0)
    assert result.history.best_epoch is None
    assert np.ptp(result.net.predict(noisy())) > 0


def test_a_second_fit_does_not_overfit_where_the_first_had_begun_to():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(ROWS + 2000, 21))).add_prefix("x")
    options = {"hidden": [64], "epochs": 150, "seed": 0}
    nets = (fit_table(table[:ROWS], "x20", validation_split=s, **options).net for s in (None, 0))
    stopped, overfitted = (mlpfit.evaluate(net, table[ROWS:])["r2"] for net in nets)
    assert overfitted < -0.2 < -0.05 < stopped


@pytest.mark.parametrize("rows_a_level", [6, 20])
def test_target_means_do_not_flatter_the_scores_of_folds(rows_a_level):
    """Means that had seen a fold's targets would let a net work those out from other folds'."""

    def table(seed):
        shop = np.arange(ROWS) // rows_a_level
        y = shop % 3 + np.random.default_rng(seed).normal(size=ROWS)
        return {"shop": [f"s{i}" for i in shop], "y": y}

    result = fit_table(table(0), "y", seed=0)
    on_new_rows = np.mean([mlpfit.evaluate(result.net, table(i))["rmse"] for i in range(1, 6)])
    assert min(result.scores["rmse"], result.scores["linear_rmse"]) > 0.97 * on_new_rows


def test_a_fold_knows_nothing_of_its_held_out_targets():
    """The plot shows what was predicted for each scored row. Only the first fold's are compared."""
    shop = np.arange(ROWS) % 30
    table = pd.DataFrame({"shop": [f"s{i}" for i in shop], "y": shop % 3 + noisy().a})
    options = {"hidden": [8], "seed": 0, "callback": lambda status: status.epoch == 9}
    first = fit_table(table, "y", weight_decay=0, lr=0.05, **options)
    changed, rows = table.copy(), first.validation_rows
    changed.loc[rows, "y"] = table.y[rows[::-1]].to_numpy()
    second = fit_table(changed, "y", weight_decay=0, lr=0.05, **options)
    predicted = (own.plot().collections[0].get_offsets()[:, 1] for own in (first, second))
    assert np.corrcoef(*predicted)[0, 1] > 0.99


def test_an_estimator_is_by_default_the_net_of_a_table():
    x, y = noisy()[["a", "b"]], noisy().y
    model = MLPRegressor(random_state=0).fit(x, y)
    assert [layer.trainable for layer in model.net_.layers] == [False, False, True, True, True]
    new = noisy(2000, seed=1)
    before = model.score(new[["a", "b"]], new.y)
    assert before > 0.85
    close(model.partial_fit(x, y).score(new[["a", "b"]], new.y), before, 0.03)
