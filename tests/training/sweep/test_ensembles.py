"""One net of classifiers, or of members with their own scalings."""

import numpy as np
import pandas as pd
import pytest

import mlpfit
from helpers import classification, close, random_net, regression, shop
from mlpfit import Dense, InputError, Trainer, fit_many

X, Y = regression(70)


@pytest.mark.parametrize(
    "first", [Dense(3, "tanh", use_bias=False), Dense(3, "tanh", residual=True)]
)
def test_an_ensemble_keeps_an_input_that_did_not_vary_for_its_first_member(first):
    xs = [X * [1, 0, 1], 3 * X + 1]
    many = fit_many([3, first, 1], xs, [Y, Y], seeds=[0, 1], scale="standard", epochs=0)
    close(many.ensemble().predict(X), many.predict(X).mean(0))


@pytest.mark.parametrize(
    ("members", "classes", "activation"),
    [(2, 2, "softmax"), (5, 7, "softmax"), (3, 4, "log_softmax")],
)
def test_an_ensemble_of_softmaxes_gives_their_mean(members, classes, activation, tmp_path):
    nets = [random_net([3, 6, Dense(classes, activation)], seed) for seed in range(members)]
    many = fit_many(nets, X, np.zeros((70, classes)), epochs=0)
    many.ensemble().save(tmp_path / "net.json")
    close(mlpfit.load(tmp_path / "net.json").predict(3 * X), many.predict(3 * X).mean(0), 3e-5)


def test_an_ensemble_of_softmaxes_is_still_a_classifier():
    (x, y), loss = classification(70), "sparse_categorical_crossentropy"
    nets = [random_net([3, Dense(3, "softmax")], seed) for seed in range(3)]
    many = fit_many(nets, x, y, loss=loss, epochs=0)
    mean = many.predict(x).mean(0)
    close(many.ensemble().predict_proba(x), mean)
    close(
        Trainer(many.ensemble(), loss=loss).evaluate(x, y)["loss"],
        -np.log(mean[range(70), y]).mean(),
    )


def test_an_ensemble_of_very_many_classes_is_refused():
    many = fit_many([3, Dense(1000, "softmax")], X, np.zeros((70, 1000)), seeds=range(8), epochs=0)
    with pytest.raises(InputError, match=r"too large.*mean\(axis=0\)"):
        many.ensemble()


@pytest.mark.parametrize("outputs", [1, 2])
def test_an_ensemble_of_a_tables_sigmoids_gives_their_mean_probability(outputs):
    table = pd.DataFrame(shop(60))
    fitted = mlpfit.fit_table(table, "lift", seed=0, hidden=[], epochs=1).net
    layers = [fitted.sizes[0], Dense(outputs, "sigmoid")]
    nets = [random_net(layers, seed)._replace(encoding=fitted._encoding) for seed in range(3)]
    many = fit_many(nets, table, table, epochs=0)
    close(many.ensemble().predict(table), many.predict(table).mean(0))
    second = many.predict(table).mean(0)
    expected = second[:, 0] if outputs == 1 else second[:, 1] / second.sum(1)
    close(many.ensemble().predict_proba(table)[:, 1], expected)
