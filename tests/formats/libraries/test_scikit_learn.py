import sys

import numpy as np
import pandas as pd
import pytest
from estimators import CASES, TARGETS, X, fitted
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import mlpfit
from helpers import close
from mlpfit import InputError, Net

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
Y = TARGETS["number"]


@pytest.mark.parametrize(("target", "scalers", "activation"), CASES)
def test_a_pipeline_comes_in_as_the_same_function(tmp_path, target, scalers, activation):
    pipeline = fitted(target, scalers, activation)
    Net.from_sklearn(pipeline).save(tmp_path / "net.json")
    net = mlpfit.load(tmp_path / "net.json")
    assert net.sizes[:-1] == [4, 6, 5]
    if target.startswith("number"):
        close(net.predict(X), pipeline.predict(X).reshape(len(X), -1))
        assert net.classes is None
        return
    close(net.predict_proba(X), pipeline.predict_proba(X))
    assert net.classes == pipeline.classes_.tolist()
    assert (net.predict_labels(X) == pipeline.predict(X)).all()


def test_a_bare_mlp_is_a_plain_net():
    mlp = fitted("numbers", "standard", "relu")[-1]
    assert Net.from_sklearn(mlp).to_json().keys() == {"sizes", "layers"}
    assert Net.from_sklearn(make_pipeline("passthrough", None, mlp)) == Net.from_sklearn(mlp)


def test_times_keep_their_digits_and_columns_their_names():
    frame = pd.DataFrame(X + np.array([0, 0, 1.7e9, 0]), columns=["a", "b", "time", "d"])
    pipeline = fitted("number", "standard", "relu", frame)
    net = Net.from_sklearn(pipeline)
    assert net.inputs == list(frame)
    close(net.scaling.mean, pipeline[0].mean_, 1e-12)
    close(net.predict(frame[["time", "d", "b", "a"]])[:, 0], pipeline.predict(frame))


def test_a_classifier_goes_on_training_with_its_own_labels():
    net = Net.from_sklearn(fitted("two classes", "standard", "relu"))
    labels = TARGETS["two classes"]
    trainer = mlpfit.Trainer(net, loss="binary_crossentropy", lr=0.03, seed=0)
    trainer.fit(X, labels == "yes", epochs=60)
    assert (net.predict_labels(X) == labels).mean() < 0.8
    assert (trainer.net.predict_labels(X) == labels).mean() > 0.95


class Doubling(MLPRegressor):
    def predict(self, X):
        return 2 * super().predict(X)


def small(kind=MLPRegressor):
    return kind(hidden_layer_sizes=(3,), max_iter=2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (small, "has not been fitted"),
        (lambda: make_pipeline(StandardScaler(), small().fit(X, Y)), "'standardscaler' has not"),
        (lambda: Ridge().fit(X, Y), "of class Ridge"),
        (lambda: make_pipeline(PolynomialFeatures(), small()).fit(X, Y), "'polynomialfeatures'"),
        (lambda: GridSearchCV(small(), {"alpha": [0]}, cv=2).fit(X, Y), "best_estimator_"),
        (lambda: small(Doubling).fit(X, Y), "does not compute what its layers say"),
        (lambda: "model.pkl", "of class str"),
    ],
)
def test_what_a_net_cannot_be(make, message):
    with pytest.raises(InputError, match=message):
        Net.from_sklearn(make())


def test_pytorch_is_asked_for_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match="pip install torch"):
        Net([mlpfit.Dense(1)], [(np.ones((1, 1)), [0])]).to_torch()


def test_the_estimator_is_left_as_it_was():
    class Counting(StandardScaler):
        def transform(self, x):
            self.n_samples_seen_ += len(x)
            return super().transform(x)

    pipeline = fitted("number", "standard", "relu")
    wanted = Net.from_sklearn(pipeline)
    pipeline[0].__class__, pipeline[0].copy = Counting, False
    assert Net.from_sklearn(pipeline) == wanted
    assert pipeline[0].n_samples_seen_ == 60
    assert all(kernel.flags.writeable for kernel in pipeline[-1].coefs_)
