import pickle

import numpy as np
import pytest
from sklearn import datasets
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import mlpfit
from helpers import close, regression
from mlpfit.sklearn import MLPClassifier, MLPRegressor

SMALL = {"hidden_layer_sizes": (16,), "epochs": 30}


@parametrize_with_checks([MLPRegressor(**SMALL), MLPClassifier(**SMALL)])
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
