"""Of two classes, thresholds, scores and plots are about the positive one, however it is spelt."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn import metrics

import mlpfit
from helpers import DATA, close, javascript
from mlpfit import Dense, InputError, fit_table

RNG = np.random.default_rng(0)
X = RNG.normal(size=600)
IS_RARE = X + RNG.normal(size=600) > 1.5
SMALL = {"hidden": [16], "epochs": 60, "seed": 0}
UNTRAINED = {"hidden": [], "epochs": 0}


def table_of(rare):
    return pd.DataFrame({"x": X, "y": np.where(IS_RARE, rare, "ok")})


@pytest.mark.parametrize(
    ("rare", "given", "positive"),
    [("fraud", None, "fraud"), ("scam", None, "scam"), ("scam", "ok", "ok")],
)
def test_all_is_about_the_positive_class(rare, given, positive, tmp_path):
    table, options = table_of(rare), {"metrics": ["recall"], "validation_split": 0.5, **SMALL}
    result = pickle.loads(pickle.dumps(fit_table(table, "y", positive=given, **options)))
    net, held_out = result.net, table.iloc[result.validation_rows]
    assert net.positive == positive
    assert f"The positive class is {positive!r}." in result.notes
    chances = net.predict_proba(held_out)[:, net.classes.index(positive)]
    is_positive = held_out.y == positive

    expected = metrics.average_precision_score(is_positive, chances)
    for scores in result.scores, mlpfit.evaluate(net, held_out):
        assert scores["average_precision"] == pytest.approx(expected)
    (line,) = result.plot(kind="precision_recall", ax=Figure().subplots()).lines
    recall, precision = line.get_xydata().T
    assert np.trapezoid(precision, recall) == pytest.approx(expected)
    assert line.get_label() == f"y = {positive}"
    recall = metrics.recall_score(is_positive, chances > 0.5)
    close(result.history["val_recall"][result.history.best_epoch - 1], recall)
    close(mlpfit.Trainer(net, metrics=["recall"]).evaluate(held_out, held_out)["recall"], recall)

    labels = net.predict_labels(held_out, threshold=0.2)
    np.testing.assert_array_equal(labels == positive, chances >= 0.2)
    net.save(tmp_path / "net.mjs")
    job = {"file": tmp_path / "net.mjs", "x": held_out.to_dict("records")}
    jobs = [{"name": "predictLabels", "options": {"threshold": 0.2}}, {"name": "positive"}]
    assert javascript("module.mjs", [job | own for own in jobs]) == [labels.tolist(), positive]
    net.save(tmp_path / "net.onnx")
    assert mlpfit.load(tmp_path / "net.onnx").positive == positive


def test_a_lone_sigmoid_may_be_about_the_other_class():
    table, start = table_of("fraud"), mlpfit.init([1, Dense(1, "sigmoid")], seed=0)
    options = {"metrics": ["precision"], "validation": table, "epochs": 60, "seed": 0}
    result = fit_table(table, "y", net=start, **options)
    expected = metrics.precision_score(IS_RARE, result.net.predict_labels(table) == "fraud")
    close(result.history["val_precision"][result.history.best_epoch - 1], expected)


def test_a_further_fit_keeps_it_unless_it_is_given():
    net, mostly_rare = (
        fit_table(table_of("fraud"), "y", **UNTRAINED).net,
        table_of("fraud")[X > 1.5],
    )
    for given, positive in (None, "fraud"), ("ok", "ok"):
        more = fit_table(mostly_rare, net=net, positive=given, epochs=0, validation_split=0)
        assert more.net.positive == positive


def test_other_nets():
    older = mlpfit.load(DATA / "stored" / "classes-v1.json")
    each = older.classes if isinstance(older.classes[0], list) else [older.classes]
    expected = [labels[1] if len(labels) == 2 else None for labels in each]
    assert older.positive == (expected if len(each) > 1 else expected[0])
    lasts = 1, Dense(1, "sigmoid"), Dense(2, "sigmoid"), Dense(3, "softmax")
    assert [mlpfit.init([1, last]).positive for last in lasts] == [None, 1, None, None]


def test_several_targets_each_have_one():
    table = table_of("fraud").assign(z=X > -1, w=np.arange(600) % 3)
    for given, positive in (
        (None, ["fraud", False, None]),
        ([None, True, None], ["fraud", True, None]),
    ):
        net = fit_table(table, ["y", "z", "w"], positive=given, **UNTRAINED).net
        assert net.positive == positive


@pytest.mark.parametrize(
    ("target", "positive", "message"),
    [("y", "frod", r"classes of 'y' are \['fraud', 'ok'\]"), ("x", 1, "a target with two classes")],
)
def test_it_must_be_one_of_two_classes(target, positive, message):
    with pytest.raises(InputError, match=message):
        fit_table(table_of("fraud"), target, positive=positive)


@pytest.mark.parametrize("labels", [["OK", "FRAUD"], ["apple", "Pear", "no", "NIL!"], [10, 9, -1]])
def test_classes_are_sorted_as_python_sorts_them(labels):
    table = {"x": X, "y": np.resize(labels, 600)}
    assert fit_table(table, "y", **UNTRAINED).net.classes == sorted(labels)
