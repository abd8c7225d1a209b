"""The default net beside a linear model: trends, far values, embeddings, and the scores' twins."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model, metrics

import mlpfit
from helpers import close, javascript
from mlpfit import fit_table
from mlpfit.sklearn import MLPClassifier

pytestmark = pytest.mark.filterwarnings("ignore:Unlike in training")
ROWS = 600
LINE_ALONE = {"epochs": 0, "validation_split": 0, "seed": 0}


def sales(first, last, seed=0):
    rng = np.random.default_rng(seed)
    day = rng.integers(first, last, ROWS)
    usual = 100 + day / 2 + 40 * (day % 7 > 4)
    dates = pd.Timestamp("2022-01-01") + pd.to_timedelta(day, "D")
    return pd.DataFrame({"date": dates, "sales": usual + rng.normal(0, 5, ROWS)})


@pytest.fixture(scope="module")
def forecast():
    return fit_table(sales(0, 730), "sales", seed=0)


@pytest.mark.parametrize("years", [1, 6])
def test_a_trend_is_followed_together_with_what_no_line_can_learn(forecast, years):
    later = sales(730, 730 + 365 * years, seed=1)
    assert mlpfit.evaluate(forecast.net, later)["rmse"] < 7
    assert forecast.scores["rmse"] < 6 < 10 < forecast.scores["linear_rmse"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_members_that_start_from_the_mean_do_not_hold_a_plain_trend_back(seed):
    rng = np.random.default_rng(seed)
    day, price = rng.integers(0, 730, ROWS), rng.uniform(8, 12, ROWS)
    dates = pd.Timestamp("2022-01-01") + pd.to_timedelta(day, "D")
    table = pd.DataFrame({"date": dates, "price": price, "y": 0.3 * day - 5 * price})
    net = fit_table(table.assign(y=table.y + rng.normal(0, 10, ROWS)), "y", seed=seed).net
    later = table.assign(date=dates + pd.Timedelta(days=730), y=table.y + 0.3 * 730)
    assert mlpfit.evaluate(net, later)["rmse"] < 4.5


def test_intervals_hold_for_next_year(forecast):
    later = sales(730, 1095, seed=1)
    low, high = (end[:, 0] for end in forecast.net.predict_interval(later, level=0.9))
    assert 0.82 < ((low <= later.sales) & (later.sales <= high)).mean() < 0.96


def test_the_trend_goes_on_until_a_prediction_warns(forecast):
    dates = pd.date_range("2024-01-06", periods=1500, freq="7D")
    predicted = forecast.net.predict({"date": dates})[:, 0]
    last = np.flatnonzero(np.diff(predicted) < -20)[0]
    close(predicted[:last], 100 + (dates[:last] - pd.Timestamp("2022-01-01")).days / 2, 0.03)
    with pytest.warns(UserWarning, match="far outside"):
        forecast.net.predict({"date": dates[last + 1]})
    assert predicted[-1] == pytest.approx(100 + 730 / 2, rel=0.03)


def test_the_trend_is_in_the_plain_file_and_the_javascript_module(forecast, tmp_path):
    rows = [{"date": f"{year}-03-01"} for year in (2015, 2023, 2027, 2300)]
    expected = forecast.net.predict(rows)
    forecast.net.save(tmp_path / "net.mjs")
    close(*javascript("module.mjs", [{"file": tmp_path / "net.mjs", "x": rows}]), expected, 1e-4)
    forecast.net.save(tmp_path / "net.json", plain=True)
    values = forecast.net.encode(rows).astype(float)
    for layer in json.loads((tmp_path / "net.json").read_text())["layers"]:
        out = values @ np.reshape(layer["w"], (len(layer["b"]), -1)).T + layer["b"]
        values = out.clip(0)
    close(out, expected, 1e-4)


@pytest.mark.parametrize("years", [(2022, 2023), (2021, 2022, 2023)], ids=str)
def test_a_few_years_are_a_trend_too(years):
    table = {"year": np.resize(years, ROWS), "y": np.resize(years, ROWS) * 10.5}
    net = fit_table(table, "y", **LINE_ALONE).net
    close(net.predict([[2019], [2025]])[:, 0], [2019 * 10.5, 2025 * 10.5], 1e-5)


def test_the_chance_of_a_class_follows_a_trend():
    rng = np.random.default_rng(0)
    day = rng.uniform(0, 1, 4000)
    table = {"day": day, "left": rng.random(4000) < 1 / (1 + np.exp(3 - 2 * day))}
    net = fit_table(table, "left", **LINE_ALONE).net
    assert net.predict_proba([2.5])[1] == pytest.approx(1 / (1 + np.exp(-2)), abs=0.1)


def orders(far, wild=()):
    """Small orders, large ones at the same price, and small ones with a wrong number of units."""
    rng = np.random.default_rng(0)
    real = np.r_[rng.uniform(0, 100, ROWS - len(far) - len(wild)), far]
    revenue = 3 * np.r_[real, np.full(len(wild), 50)] + rng.normal(0, 5, ROWS)
    return {"units": np.r_[real, wild], "revenue": revenue}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("far", "wild"),
    [(np.linspace(2000, 4000, 10), ()), ([3000], ()), (np.linspace(2000, 4000, 10), [1e7])],
    ids=["ten", "one", "ten and a mistake"],
)
def test_far_values_count_where_their_targets_bear_them_out(far, wild, sign):
    table = orders(far, wild)
    table["units"] *= sign
    net = fit_table(table, "revenue", epochs=5, validation_split=0, seed=0).net
    units = np.array([[20], [80], [2300], [3500]])
    close(net.predict(sign * units), 3 * units, 0.05)
    assert 0 < net.predict([sign * 1e7])[0] < 500


@pytest.mark.parametrize("wild", [[900], [123_456], [1e4, 1e9, -1e5]], ids=str)
def test_a_wild_cell_bends_neither_the_fit_nor_the_trend(wild):
    net = fit_table(orders([], wild), "revenue", epochs=60, validation_split=0, seed=0).net
    units = np.array([[20], [80], [125], [200]])
    close(net.predict(units), 3 * units, 0.05)
    assert (abs(net.predict(np.c_[wild])) < 500).all()


def test_a_wild_cell_bends_no_trend_beside_a_thin_tail_either():
    x = np.random.default_rng(0).normal(size=ROWS)
    table = {"x": np.r_[x[1:], 1e6], "y": np.r_[x[1:], -2] + x[::-1] / 10}
    net = fit_table(table, "y", epochs=60, validation_split=0, seed=0).net
    close(net.predict([[2], [5], [9]]), [[2], [5], [9]], 0.05)


def test_far_values_that_level_off_end_the_trend():
    table = orders(np.linspace(2000, 4000, 10))
    table["revenue"] = table["revenue"].clip(max=350)
    net = fit_table(table, "revenue", epochs=60, validation_split=0, seed=0).net
    close(net.predict([[500], [3000]]), [[350]] * 2, 0.1)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("seed", range(3))
def test_a_long_tail_has_a_trend_only_if_its_targets_do(seed, sign):
    rng = np.random.default_rng(seed)
    x = rng.lognormal(0, 2, (300, 2))
    table = {"a": sign * x[:, 0], "b": sign * x[:, 1], "y": np.log(x[:, 0]) + x[:, 1] / 20}
    net = fit_table(table, "y", **LINE_ALONE).net
    a, b = sign * x.max(0)
    predicted = net.predict([[1.6 * a, 0], [4 * a, 0], [0, 2 * b], [0, 4 * b]])[:, 0]
    assert predicted[1] == pytest.approx(predicted[0], abs=1e-3)
    assert predicted[3] - predicted[2] == pytest.approx(abs(b) / 10, rel=0.3)


def test_growth_that_has_ended_is_not_carried_on():
    day = np.linspace(0, 100, ROWS)
    net = fit_table({"day": day, "y": 50 * np.tanh(day / 25)}, "y", **LINE_ALONE).net
    before, first, later, last = net.predict([[-300], [-50], [150], [400]])[:, 0]
    assert (before < first - 50, later) == (True, pytest.approx(last))


def test_a_robust_loss_need_not_undo_a_line_that_one_target_has_bent():
    table = orders([])
    table["revenue"][0] = 1e6
    with pytest.warns(UserWarning, match="count in full"):
        net = fit_table(table, "revenue", loss="mae", epochs=40, validation_split=0, seed=0).net
    assert np.abs(net.predict(np.c_[table["units"]])[:, 0] - 3 * table["units"]).mean() < 10


def test_a_border_among_far_values_is_learnt():
    units = orders(np.linspace(2000, 4000, 24))["units"]
    table = {"units": units, "checked": units > 3000}
    net = fit_table(table, "checked", epochs=60, validation_split=0, seed=0).net
    assert net.predict_labels([[50], [2200], [3800]]).tolist() == [False, False, True]


@pytest.mark.slow
def test_the_default_classifier_is_as_good_as_a_linear_one_on_embeddings():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 50, 2500)
    x = rng.normal(size=(50, 128))[y] + 2.5 * rng.normal(size=(2500, 128))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    models = MLPClassifier(random_state=0), linear_model.LogisticRegression(C=10, max_iter=500)
    ours, linear = (model.fit(x[:1500], y[:1500]) for model in models)
    assert ours.score(x[1500:], y[1500:]) > linear.score(x[1500:], y[1500:]) - 0.01 > 0.8
    losses = [metrics.log_loss(y[1500:], own.predict_proba(x[1500:])) for own in (ours, linear)]
    assert losses[0] < losses[1]


@pytest.mark.slow
def test_nets_add_no_noise_where_a_line_is_all_there_is():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 30))
    table = pd.DataFrame(x).add_prefix("x").assign(y=x.sum(1) + rng.normal(size=4000))
    result = fit_table(table[:ROWS], "y", seed=0)
    ridge = linear_model.Ridge().fit(x[:ROWS], table.y[:ROWS])
    of_ridge = metrics.root_mean_squared_error(table.y[ROWS:], ridge.predict(x[ROWS:]))
    assert mlpfit.evaluate(result.net, table[ROWS:])["rmse"] < 1.02 * of_ridge
    assert "for the linear model alone" in repr(result)


def linear_table(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3)) + rng.normal(0, 0.4, (rows, 1))
    score = x @ [1, -0.5, 0]
    return pd.DataFrame(x * [1, 1e3, 1e-3] + [0, 1e6, 0], columns=list("abc")).assign(
        w=1 + 9 * (x[:, 0] > 0),
        number=score + x[:, 0] ** 2 + rng.normal(size=rows),
        kind=np.digitize(score + rng.logistic(size=rows), [-1, 1]),
        count=rng.poisson(np.exp(score / 2 - 3)),
    )


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("net", [{}, {"hidden": []}], ids=["default", "single"])
@pytest.mark.parametrize("target", ["number", "kind"])
def test_each_score_has_the_twin_of_a_linear_model(target, net, weight):
    table, other = linear_table(3000, 0), linear_table(1000, 1)
    options = {"inputs": list("abc"), "weight": weight, "epochs": 0, "validation": other}
    result = fit_table(table, target, seed=0, **options, **net)
    x, new = ((own[list("abc")] - [0, 1e6, 0]) / [1, 1e3, 1e-3] for own in (table, other))
    weights, of_other = (own.w if weight else None for own in (table, other))
    if target == "kind":
        model = linear_model.LogisticRegression().fit(x, table.kind, weights)
        key = "linear_log_loss"
        expected = metrics.log_loss(other.kind, model.predict_proba(new), sample_weight=of_other)
    else:
        predicted = linear_model.LinearRegression().fit(x, table.number, weights).predict(new)
        key = "linear_rmse"
        expected = metrics.root_mean_squared_error(other.number, predicted, sample_weight=of_other)
    assert result.scores[key] == pytest.approx(expected, rel=0.01)
    twins = {key.replace("baseline", "linear") for key in result.scores if "baseline" in key}
    assert twins < result.scores.keys()
    assert ["net", "linear", "baseline"] in [line.split() for line in repr(result).splitlines()]


def test_the_line_of_rare_counts_is_a_poisson_regression():
    table = linear_table(20_000, 0)
    net = fit_table(table, "count", inputs=list("abc"), loss="poisson", **LINE_ALONE).net
    x = (table[list("abc")] - [0, 1e6, 0]) / [1, 1e3, 1e-3]
    expected = linear_model.PoissonRegressor(alpha=0).fit(x, table["count"]).predict(x)
    assert np.median(abs(net.predict(table)[:, 0] / expected - 1)) < 0.05


def test_a_wild_cell_among_512_numbers_is_clipped():
    x = np.random.default_rng(0).normal(size=(200, 512))
    table = pd.DataFrame(np.c_[x, x[:, 0]]).add_prefix("x")
    net = fit_table(table, "x512", **LINE_ALONE).net
    assert abs(net.predict(np.r_[1e9, x[0, 1:]])[0]) < 10


def test_a_table_too_wide_for_frozen_layers_has_its_line():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 3)) @ rng.normal(size=(3, 1100)) + rng.normal(size=(300, 1100))
    table = pd.DataFrame(np.c_[x, x.mean(1)]).add_prefix("x")
    net = fit_table(table[:200], "x1100", **LINE_ALONE).net
    assert (len(net.layers), mlpfit.evaluate(net, table[200:])["r2"] > 0.7) == (3, True)
