import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn import datasets
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import mlpfit
from helpers import close, regression, shop
from mlpfit.sklearn import MLPClassifier, MLPRegressor

SMALL = {"hidden_layer_sizes": (16,), "epochs": 30}


@parametrize_with_checks([MLPRegressor(**SMALL), MLPClassifier(**SMALL)])
@pytest.mark.slow
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_a_grid_search_over_a_pipeline():
    x, y = datasets.load_iris(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), MLPClassifier(**SMALL, random_state=0))
    search = GridSearchCV(pipeline, {"mlpclassifier__lr": [0, 0.3]}, cv=3).fit(x, y)
    assert search.best_params_ == {"mlpclassifier__lr": 0.3}
    assert search.best_score_ > 0.9


def test_the_net_ships_with_names_and_classes(tmp_path):
    iris = datasets.load_iris(as_frame=True)
    model = MLPClassifier(**SMALL, random_state=0).fit(iris.data, iris.target_names[iris.target])
    model.net_.save(tmp_path / "net.json", plain=True)
    net = mlpfit.load(tmp_path / "net.json")
    close(net.predict_proba(iris.data.iloc[:, ::-1]), model.predict_proba(iris.data))
    assert net.predict_labels(iris.data).tolist() == model.predict(iris.data).tolist()


def test_partial_fit_learns_from_a_first_batch_of_one_row_and_after_a_pickle():
    x, y = regression(256, outputs=2)
    model = MLPRegressor(**SMALL, random_state=0).partial_fit(x[:1], y[:1])
    for _ in range(40):
        model.partial_fit(x, y)
    assert model.score(x, y) > 0.8
    assert pickle.loads(pickle.dumps(model)).partial_fit(x, y).score(x, y) > 0.8


def test_partial_fit_holds_to_its_classes():
    model = MLPClassifier(**SMALL).partial_fit(np.eye(3), ["a"] * 3, classes=["b", "a"])
    assert model.predict_proba(np.eye(3)).shape == (3, 2)
    with pytest.raises(ValueError, match="not among the classes"):
        model.partial_fit(np.eye(3), ["a", "b", "c"])


def test_partial_fit_on_single_rows_keeps_what_fit_learnt():
    x, y = regression(256)
    x, y = 1000 * x, 1000 * y[:, 0]
    model = MLPRegressor(**SMALL, lr=0.1, random_state=0).fit(x, y)
    before = model.score(x, y)
    for i in range(10):
        model.partial_fit(x[i : i + 1], y[i : i + 1])
    assert model.score(x, y) > before - 0.1 > 0.8
    net = model.net_
    assert model.set_params(lr=0).partial_fit(x, y).net_ == net


def test_later_batches_leave_a_shared_random_state_alone():
    (x, y), shared = regression(), np.random.RandomState(0)
    model = MLPRegressor(**SMALL, random_state=shared).partial_fit(x, y)
    untouched = pickle.loads(pickle.dumps(shared))
    model.partial_fit(x, y)
    assert shared.rand() == untouched.rand() != np.random.RandomState(0).rand()


def test_scikit_learns_tools_work_on_a_raw_frame():
    x = pd.DataFrame(shop(400))
    y, model = x.pop("price"), MLPRegressor(**SMALL, lr=0.1, random_state=0)
    assert cross_val_score(model, x, y, cv=2).min() > 0.95
    found = permutation_importance(model.fit(x, y), x, y, n_repeats=1, random_state=0)
    assert list(x.columns[np.argsort(-found.importances_mean)[:3]]) == ["area", "town", "lift"]
    by_town = partial_dependence(model, x, ["town"], categorical_features=["town"])
    assert list(by_town["grid_values"][0]) == ["Köln", "Nice", "Århus"]
    close(by_town["average"][0] - by_town["average"][0, 0], [0, 1800, 900], 0.1)
    close(model.net_.predict(x)[:, 0], model.predict(pl.DataFrame(shop(400)).drop("price")), 1e-4)


def test_a_gap_in_an_array_is_learnt_from_or_else_filled():
    x, y = regression(256)
    gappy = np.where((y > 0) & [True, False, False], np.nan, x)
    model = MLPClassifier(**SMALL, random_state=0)
    assert model.fit(gappy, y[:, 0] > 0).score(gappy, y[:, 0] > 0) == 1
    model.fit(x, y[:, 0] > 0)
    close(model.predict_proba([[np.nan] * 3]), model.predict_proba([np.median(x, axis=0)]))


def test_a_large_sparse_matrix_gives_the_net_of_its_dense_form():
    x = sparse.random_array((1000, 300), density=0.05, rng=0, format="csr")
    y, model = x[:, :100].sum(1), MLPRegressor((16,), epochs=3, random_state=0)
    close(model.fit(x, y).predict(x), model.fit(x.toarray(), y).predict(x.toarray()))


@pytest.mark.parametrize("favoured", ["CAT", "cat"])
def test_class_weight_tells_apart_classes_that_differ_only_in_letter_case(favoured):
    x, y = np.zeros((60, 1)), ["CAT", "cat"] * 30
    model = MLPClassifier(**SMALL, lr=1, class_weight={favoured: 9}, random_state=0).fit(x, y)
    assert model.predict(x[:1]).tolist() == [favoured]


def test_several_labels_a_row():
    x, scores = regression(256, outputs=3)
    model = MLPClassifier(**SMALL, lr=0.1, random_state=0).fit(x, scores > 0)
    assert (model.predict(x) == (scores > 0)).mean() > 0.95
    assert model.predict_proba(x).shape == (256, 3)
    with pytest.raises(ValueError, match="several labels are 0 or 1"):
        model.fit(x, 1 + (scores > 0))


def test_the_net_of_a_frame_of_numbers_takes_arrays_even_if_some_are_categories():
    x, y = regression()
    frame = pd.DataFrame({"a": x[:, 0], "b": pd.Categorical(np.arange(100) % 3), "c": x[:, 2]})
    model = MLPRegressor(**SMALL, random_state=0).fit(frame, y[:, 0])
    close(model.net_.predict(frame.to_numpy(float))[:, 0], model.predict(frame))
