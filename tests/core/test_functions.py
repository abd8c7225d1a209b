"""Activations, losses, metrics, penalties and constraints, against TensorFlow.js's vectors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import metrics as sk

from helpers import classification, close, regression, vectors
from mlpfit import Dense, InputError, Net, Trainer, init
from mlpfit.core import losses
from mlpfit.core.metrics import Scored, parse_metrics
from mlpfit.net.activations import ACTIVATIONS
from mlpfit.net.dense import CONSTRAINTS, REGULARIZERS
from mlpfit.net.head import Head, Outputs

VECTORS = vectors("functions")


def cases(kind):
    untagged = [case for case in VECTORS[kind] if "quirk" not in case]
    return pytest.mark.parametrize("case", untagged, ids=lambda case: case.get("name"))


def passing_on(width, activation="linear"):
    return Net([Dense(width, activation)], [(np.eye(width), np.zeros(width))])


def probabilities_as_given(p):
    """A head whose outputs no loss takes for logits, as TensorFlow.js's functions do not."""
    return Head.of([Dense(p.shape[1], "relu")])


def targets(case, loss):
    y, p = jnp.float32(case["y_true"]), jnp.float32(case["y_pred"])
    return (jnp.eye(p.shape[1])[y[:, 0].astype(int)] if loss == losses.SPARSE else y), p


@cases("activations")
def test_activations(case):
    net, x = passing_on(6, case["name"]), np.float32(case["x"])
    close(net.predict(x), case["expected"])
    out, pull_back = jax.vjp(net.to_flax(), x)
    close(out, case["expected"])
    close(pull_back(np.float32(case["cotangent"]))[0], case["expected_grad"])


@pytest.mark.parametrize("name", ACTIVATIONS.functions)
def test_numpy_and_jax_agree_at_the_extremes(name):
    net, x = passing_on(4, name), np.float32([[-1e30, -200, 200, 1e30], [-90, -1e-30, 0, 90]])
    assert net.predict(x).dtype == np.float32
    close(net.predict(x), net.to_flax()(x))


def test_leaky_relu_takes_its_slope():
    net = passing_on(2, {"name": "leakyRelu", "alpha": 0.25})
    assert net.predict([-4, 4]).tolist() == net.to_flax()([-4, 4]).tolist() == [-1, 4]


@cases("losses")
def test_losses(case):
    loss = losses.LOSSES.parse(case["name"], "loss")
    y, p = targets(case, loss)

    def each(p):
        return losses.row_losses(loss, y, Outputs(p), probabilities_as_given(p))

    close(each(p), case["expected"])
    if case["expected_grad"] is not None:
        close(jax.grad(lambda p: each(p).mean())(p), case["expected_grad"])


@cases("metrics")
def test_metrics(case):
    loss, (metric,) = losses.LOSSES.parse(case["loss"], "loss"), parse_metrics([case["name"]])
    y, p = targets(case, loss)
    head = probabilities_as_given(p)
    tally = metric.tally(Scored(y, Outputs(p), head, loss, jnp.ones(len(y), bool)))
    close(metric.figure(tally[None, None], np.full((1, 1), len(y)))[0], case["expected"])


@cases("constraints")
def test_constraints(case):
    constrain = CONSTRAINTS.bind(CONSTRAINTS.parse(case["spec"], "constraint"))
    close(constrain(jnp.float32(case["w"])), case["expected"])


@cases("regularizers")
def test_regularizers(case):
    penalty = REGULARIZERS.bind(REGULARIZERS.parse(case["spec"], "regularizer"))
    close(penalty(jnp.float32(case["w"])), case["expected"])


def test_huber():
    trainer = Trainer(passing_on(1), loss={"name": "huber", "delta": 2})
    close(trainer.evaluate([[1], [5]], [0, 0])["loss"], (0.5 + 8) / 2)


@pytest.mark.parametrize(
    ("activation", "loss", "y"),
    [
        ("softmax", "sparse_categorical_crossentropy", [1]),
        ("linear", "sparseCategoricalCrossentropy", [1]),
        ("logSoftmax", "categorical_crossentropy", [[0, 1]]),
        ("sigmoid", "binary_crossentropy", [[0, 1]]),
        ("linear", "binaryCrossentropy", [[0, 1]]),
    ],
)
def test_confidently_wrong_rows_still_learn(activation, loss, y):
    trainer = Trainer(passing_on(2, activation), optimizer="sgd", lr=1, loss=loss)
    is_binary = "binary" in loss
    close(trainer.step([[40, -40]], y).loss, 40 if is_binary else 80)
    close(trainer.net.weights[0].bias, [-0.5, 0.5] if is_binary else [-1, 1])


def test_precision_and_recall_are_over_the_whole_data():
    x, y = classification(1000, classes=2)
    order = np.argsort(y)  # Most batches then have one class only.
    net = init([3, 4, Dense(1, "sigmoid")], seed=1)
    trainer = Trainer(net, loss="binary_crossentropy", metrics=["precision", "recall", "accuracy"])
    got, yes = trainer.evaluate(x[order], y[order]), net.predict(x)[:, 0] > 0.5
    close([got["precision"], got["recall"]], [sk.precision_score(y, yes), sk.recall_score(y, yes)])
    assert (got["correct"], got["rows"]) == ((yes == y).sum(), 1000)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_r2_is_scikit_learns(offset):
    y, noise = regression(1000, 2, 2)
    y, p = np.float32(np.sort(y, 0) + offset), np.float32(np.sort(y, 0) + noise / 2 + offset)
    got = Trainer(passing_on(2), metrics=["r2"]).evaluate(p, y)["r2"]
    close(got, sk.r2_score(y.astype(float), p.astype(float)))


def test_functions_as_loss_and_metric():
    def worst(y, p):
        return jnp.abs(y - p).max(-1)

    trainer = Trainer(passing_on(2), loss=lambda y, p: ((y - p) ** 4).sum(-1), metrics=[worst])
    got = trainer.evaluate([[1, 2], [0, 1]], np.zeros((2, 2)))
    assert got == {"loss": 9, "rows": 2, "worst": 1.5}
    with pytest.raises(InputError, match="one value a row"):
        Trainer(passing_on(2), loss=lambda y, p: (y - p).mean()).step([[1, 2]], [[0, 0]])
