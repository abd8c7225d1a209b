"""`vary` and `scale` in a sweep, against lone fits."""

import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import close, numbers, regression
from mlpfit import Dense, InputError, Trainer, fit_many, init
from mlpfit.training.feed import fields

X, Y = regression(70)
RAW = X.astype(float) * [1e-3, 1, 500] + [0, 1.7e9, -40]
FIT = {"epochs": 3, "batch_size": 16}


def lone(net, x=X, y=Y, *, made=None, **options):
    trainer = Trainer(net, seed=4, **made or {})
    trainer.fit(x, y, **FIT | options)
    return trainer


def with_dropout(rate):
    return init([3, Dense(6, "relu", dropout=rate), 1], seed=4)


def test_each_combination_equals_its_lone_fit_and_all_share_a_program(either_path, calls):
    vary = {"dropout": [0, 0.3], "weight_decay": np.array([0, 2.0])}
    many = fit_many([3, 6, 1], X, Y, lr=[0.01, 0.1], vary=vary, seed=4, optimizer="adamw", **FIT)
    each = [own for call in calls for own, _ in call.engine._ready.values()]  # noqa: SLF001
    assert len(set(each)) == 1
    grid = [(lr, rate, decay) for lr in (0.01, 0.1) for rate in (0, 0.3) for decay in (0, 2)]
    assert [(r["lr"], r["dropout"], r["weight_decay"]) for r in many.table()] == grid
    for net, (lr, rate, decay) in zip(many, grid, strict=True):
        made = {"lr": lr, "optimizer": {"name": "adamw", "weight_decay": decay}}
        expected = lone(with_dropout(rate), made=made).net
        assert net.layers == expected.layers
        close(numbers(net), numbers(expected))
    assert pickle.loads(pickle.dumps(many)).table() == many.table()
    assert "lr 0.1, dropout 0.3, weight_decay 2" in many._repr_html_()


@pytest.mark.parametrize(
    ("optimizer", "varied"),
    [
        ("sgd", {"momentum": 0.8}),
        ("rmsprop", {"decay": 0.5, "momentum": 0}),
        ("adam", {"b1": 0.5, "clip_norm": 0.1}),
        (optax.lion, {"weight_decay": 3.0}),
    ],
)
def test_other_numbers(optimizer, varied):
    many = fit_many([3, 1], X, Y, vary=varied, seed=4, optimizer=optimizer, **FIT)
    arguments = {key: value for key, value in varied.items() if key != "clip_norm"}
    if callable(optimizer):
        alone = optimizer(0.001, **arguments)
    else:
        alone = {"name": optimizer, **arguments}
    made = {"optimizer": alone, "clip_norm": varied.get("clip_norm")}
    close(numbers(many[0]), numbers(lone(init([3, 1], seed=4), made=made).net), 1e-6)


def test_dropout_under_an_objective():
    def objective(models, batch, context, key):
        return jnp.mean((models["net"](batch["x"], key=key) - batch["y"]) ** 2)

    options = {"objective": objective, "seed": 4, "timeout": 999, **FIT}  # So they are stacked.
    many = fit_many({"net": with_dropout(0.5)}, X, Y, vary={"dropout": [0, 0.3]}, **options)
    for tree, rate in zip(many, (0, 0.3), strict=True):
        expected = lone({"net": with_dropout(rate)}, made={"objective": objective}).net
        close(numbers(tree["net"]), numbers(expected["net"]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vary": ["dropout"]}, "dict of lists"),
        ({"vary": {"dropout": []}}, r"vary\['dropout'\] is empty"),
        ({"vary": {"dropout": [0, 1]}}, r"vary\['dropout'\] is 1"),
        ({"vary": {"dropuot": [0]}}, "Did you mean 'dropout'"),
        ({"vary": {"lr": [0.1]}}, r"lr=\["),
        ({"vary": {"weight_decay": [0.1]}}, "optimizer='adamw'"),
        ({"vary": {"beta1": [0.5], "b1": [0.6]}}, "both"),
        ({"vary": {"decay": [2]}, "optimizer": "rmsprop"}, "decay is 2"),
        ({"vary": {"weight_decay": [0]}, "optimizer": optax.adam}, "unknown"),
        ({"vary": {"b1": [0.5]}, "optimizer": optax.adam(0.1)}, "ready transformation"),
        ({"vary": {"dropout": [0.1]}, "net": [3, 1]}, "no hidden layer"),
        ({"scale": "standard", "objective": lambda *given: 0.0}, "scale is for a net with a loss"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(InputError, match=message):
        fit_many(**{"net": [3, 6, 1], "x": X, "y": Y, "epochs": 1} | changes)


@pytest.mark.parametrize("is_large", [False, True])
def test_each_fold_is_scaled_by_its_own_training_rows(is_large, either_path, monkeypatch):
    if is_large:  # It is then scaled only as it is read.
        monkeypatch.setattr(fields, "SMALL_BYTES", 0)
    folds = [(np.r_[0:35, 0:9], np.r_[35:70]), (np.r_[35:70], np.r_[0:35])]
    many = fit_many([3, 6, 1], RAW, Y, seed=4, lr=0.02, folds=folds, scale="standard", **FIT)
    for net, history, (kept, held) in zip(many, many.histories, folds, strict=True):
        close(net.scaling.std / RAW[kept].std(0), [1] * 3)
        options = {"scale": "standard", "validation_data": (RAW[held], Y[held])}
        expected = lone(with_dropout(0), RAW[kept], Y[kept], made={"lr": 0.02}, **options)
        close(net.predict(RAW), expected.predict(RAW))
        close(history["val_loss"], expected.history["val_loss"])
        close(many.out_of_fold()[held], net.predict(RAW[held]))
    close(many.ensemble().predict(RAW), many.predict(RAW).mean(0))


def test_data_sets_have_their_own_scalings_and_validate_through_them():
    xs, options = [X, 100 * X[:40] + 7], {"scale": "min_max", "validation_data": (X[:9], Y[:9])}
    ys = [Y, Y[:40]]
    many = fit_many([3, 6, 1], xs * 2, ys * 2, seed=4, timeout=999, **options, **FIT)
    for history, x, y in zip(many.histories, xs * 2, ys * 2, strict=True):
        close(history["val_loss"], lone(with_dropout(0), x, y, **options).history["val_loss"])
