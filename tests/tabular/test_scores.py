"""Scores, curves and importance, against scikit-learn's."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn import metrics

import mlpfit
from helpers import close, python, random_net, shop
from mlpfit import Dense, InputError, evaluate, fit_table

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": RNG.integers(-3, 4, 400) / 2, "b": RNG.integers(0, 3, 400) / 2})
"""Many of its rows are alike, so their probabilities are tied."""
WEIGHTS = RNG.uniform(0, 3, 400)
QUICK = {"hidden": [16], "epochs": 60, "seed": 0}


@pytest.fixture(scope="module")
def ill():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 400))
    town = rng.choice(["Lyon", "Nice", "Metz"], 400)
    is_ill = 3 * x + 2 * (town == "Nice") + rng.logistic(size=400) > 2
    table = pd.DataFrame({"noise": noise, "town": town, "x": x, "ill": is_ill})
    return table, fit_table(table, "ill", validation_split=0.25, **QUICK)


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("classes", [2, 3])
def test_scores_of_classes(classes, weight):
    y = np.random.default_rng(1).integers(classes, size=400)
    table = TABLE.assign(y=y, w=WEIGHTS)
    positive = 1 if classes == 2 else None
    blank = fit_table(table, "y", ignore="w", positive=positive, hidden=[], epochs=0).net
    net = blank.with_weights(random_net([2, classes]))
    chances, hot = np.float64(net.predict_proba(table)), np.eye(classes)[y]
    chances /= chances.sum(1, keepdims=True)
    ranked = (y, chances[:, 1]) if classes == 2 else (hot, chances)
    weighed = {"sample_weight": weight and WEIGHTS}
    expected = {
        "accuracy": metrics.accuracy_score(y, chances.argmax(1), **weighed),
        "log_loss": metrics.log_loss(y, chances, **weighed),
        "auc": metrics.roc_auc_score(*ranked, **weighed),
        "average_precision": metrics.average_precision_score(*ranked, **weighed),
        "baseline_auc": 0.5,
    }
    scores = evaluate(net, table, weight=weight)
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_folds_are_ranked_apart():
    """Each net guesses its training rows' share, which is lowest where the fold's is highest."""
    group = np.arange(400) // 100
    table = TABLE.assign(g=group, y=np.arange(400) % 5 <= group)
    result = fit_table(table, "y", group="g", folds=4, hidden=[], epochs=0)
    assert result.scores["auc"] == result.scores["baseline_auc"] == 0.5
    assert result.scores["average_precision"] == pytest.approx(0.5)
    lines = result.plot(kind="roc", ax=Figure().subplots()).lines
    close(*max((line.get_xydata() for line in lines), key=len).T)


def test_weighted_scores_of_numbers():
    net, y = random_net([2, 1]), TABLE.a * TABLE.b
    predicted, weighed = net.predict(TABLE.to_numpy()), {"sample_weight": WEIGHTS}
    expected = {
        "rmse": metrics.root_mean_squared_error(y, predicted, **weighed),
        "mae": metrics.mean_absolute_error(y, predicted, **weighed),
        "r2": metrics.r2_score(y, predicted, **weighed),
        "baseline_r2": 0,
    }
    scores = evaluate(net, TABLE.assign(y=y, w=WEIGHTS), "y", weight="w")
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_evaluate_gives_a_fits_own_scores_and_no_ranking_of_one_class(ill):
    table, result = ill
    scores = evaluate(result.net, table.iloc[result.validation_rows])
    for key in "rows", "log_loss", "auc", "average_precision":
        assert scores[key] == pytest.approx(result.scores[key])
    assert "auc" not in evaluate(result.net, table[table.ill])
    with pytest.raises(InputError, match=r"result\.net"):
        evaluate(result, table)


def test_a_threshold_picks_the_second_class(ill):
    table, result = ill
    chances = result.net.predict_proba(table)[:, 1]
    for threshold in 0, 0.2, 0.9:
        labels = result.net.predict_labels(table, threshold=threshold)
        np.testing.assert_array_equal(labels, chances >= threshold)
    with pytest.raises(InputError, match="threshold"):
        result.net.predict_labels(table, threshold=20)
    with pytest.raises(InputError, match="two classes, but the net has 3"):
        random_net([2, Dense(3, "softmax")]).predict_labels([1, 2], threshold=0.2)


def test_importance_is_by_column_with_the_largest_first(ill):
    _, result = ill
    found = result.importance()
    assert list(found) == ["x", "town", "noise"]
    assert abs(found["noise"]) < 0.02
    assert pickle.loads(pickle.dumps(result)).importance() == found


def test_importance_is_the_rise_in_the_error():
    """To shuffle a column of variance 1 in an exact linear net gives an RMSE of its weight √2."""
    a, b = np.random.default_rng(0).normal(size=(2, 4000))
    net = mlpfit.Net([Dense(1)], [([[1.0], [3.0]], [0.5])])
    table = {"a": a, "b": b, "y": a + 3 * b + 0.5}
    found = fit_table(table, "y", net=net, epochs=0, validation_split=0).importance()
    assert found == pytest.approx({"b": 3 * 2**0.5, "a": 2**0.5}, rel=0.05)


def test_each_target_counts_alike_in_importance():
    a, b = np.random.default_rng(0).normal(size=(2, 4000))
    net = mlpfit.Net([Dense(2)], [([[1.0, 0], [0, 1000.0]], [0.5, 0.5])])
    table = {"a": a, "b": b, "y": a + 0.5, "z": 1000 * b + 0.5}
    result = fit_table(table, ["y", "z"], net=net, epochs=0, validation_split=0)
    assert result.importance() == pytest.approx({"a": 0.5**0.5, "b": 0.5**0.5}, rel=0.05)


def test_plots(ill):
    table, result = ill
    held_out = table.iloc[result.validation_rows]
    chances = result.net.predict_proba(held_out)[:, 1]

    def drawn(kind):
        return result.plot(kind=kind, ax=Figure().subplots())

    def curve(kind):
        return max((line.get_xydata() for line in drawn(kind).lines), key=len)

    expected = metrics.roc_curve(held_out.ill, chances, drop_intermediate=False)
    close(curve("roc"), np.column_stack(expected[:2]))
    in_order = np.column_stack([chances, held_out.ill])[chances.argsort()]
    close(curve("calibration"), in_order.reshape(5, 20, 2).mean(1))
    bars = drawn("importance")
    close(sorted(bar.get_width() for bar in bars.patches), sorted(result.importance().values()))
    with pytest.raises(InputError, match="Did you mean 'calibration'"):
        drawn("calibraton")


@pytest.mark.parametrize(
    "hidden", [None, [8], [Dense(8, "tanh", norm="layer")], [Dense(5, "gelu", residual=True)]]
)
def test_importance_is_what_whole_predictions_of_shuffled_columns_give(ill, hidden):
    table = pd.concat([ill[0]] * 10, ignore_index=True)
    result = fit_table(table, "ill", hidden=hidden, epochs=1, validation_split=0, seed=0)
    order = np.random.default_rng(0).permutation(4000)
    for name, rise in result.importance().items():
        shuffled = table.assign(**{name: table[name].to_numpy()[order]})
        expected = evaluate(result.net, shuffled)["log_loss"] - result.scores["log_loss"]
        assert rise == pytest.approx(expected, abs=1e-5)


def test_scoring_and_predicting_from_a_table_need_no_jax(tmp_path):
    mlpfit.fit_table(shop(), "price", hidden=[], epochs=0).net.save(tmp_path / "net.json")
    pd.DataFrame(shop()).to_csv(tmp_path / "t.csv", index=False)
    code = """
        import sys, mlpfit
        net = mlpfit.load(sys.argv[1])
        print(mlpfit.evaluate(net, sys.argv[2])["rows"], len(net.predict(sys.argv[2])))
        print("jax" in sys.modules)
    """
    assert python(code, tmp_path / "net.json", tmp_path / "t.csv") == "120 120\nFalse\n"
