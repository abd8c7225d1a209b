"""The option `scale_targets`."""

import warnings

import numpy as np
import pytest

import mlpfit
from helpers import close, regression
from mlpfit import Dense, InputError, Trainer, fit_many, init

X, UNIT = regression(400, outputs=2)
MEAN, SIZE = np.array([2e8, 1e-6]), np.array([3e7, 4e-7])
Y = MEAN + SIZE * UNIT
NET = init([3, 24, 2], seed=0)
FIT = {"epochs": 40, "batch_size": 32}


def unexplained(predicted, y=Y):
    return ((predicted - y) ** 2).mean(0) / y.var(0)


def fitted(net=NET, y=Y, made=None, **options):
    trainer = Trainer(net, lr=0.01, seed=0, **made or {})
    trainer.fit(X, y, **FIT | {"scale_targets": "standard"} | options)
    return trainer


@pytest.mark.parametrize("scaler", ["standard", "min_max"])
def test_it_is_the_fit_to_targets_that_were_scaled_by_hand(scaler, either_path):
    offset, size = (Y.mean(0), Y.std(0)) if scaler == "standard" else (Y.min(0), np.ptp(Y, axis=0))
    by_hand = fitted(y=(Y - offset) / size, scale_targets=None, epochs=3).predict(X)
    close((fitted(scale_targets=scaler, epochs=3).predict(X) - offset) / size, by_hand, 1e-4)


@pytest.mark.parametrize("loss", ["mse", "mae", "huber", "logcosh", "quantile"])
def test_huge_and_tiny_targets_are_learnt_together(loss):
    trainer = fitted(made={"loss": loss, "metrics": ["mae"]}, scale="standard")
    assert (unexplained(trainer.predict(X)) < 0.03).all()
    close(trainer.evaluate(X, Y)["mae"], np.abs(trainer.predict(X) - Y).mean(), 1e-4)


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("target", [0, 1])
def test_a_loss_of_ones_own_learns_a_target_of_any_size(target, power):
    def loss(y, predicted):
        return abs(y - predicted)[:, 0] ** power

    y = Y[:, [target]]
    trainer = fitted(init([3, 24, 1], seed=0), y, {"loss": loss})
    assert unexplained(trainer.predict(X), y) < 0.03
    np.testing.assert_allclose(
        trainer.evaluate(X, y)["loss"], loss(y, trainer.predict(X)).mean(), 1e-3
    )


def test_a_failure_without_it_is_not_silent():
    with pytest.warns(UserWarning, match="target 0.*scale_targets"):
        fitted(scale_targets=None)
    with warnings.catch_warnings(action="error"):
        fitted(fitted().net, scale_targets=None, epochs=1)
        fitted(y=UNIT, scale_targets=None, epochs=1)


def test_it_goes_on_across_calls_files_and_checkpoints(tmp_path, on_cpu):
    whole, halves = fitted(epochs=4), fitted(epochs=2)
    halves.save(tmp_path / "run")
    resumed = Trainer.load(tmp_path / "run")
    halves.fit(X, Y, epochs=2, batch_size=32, scale_targets="standard")
    resumed.fit(X, Y, epochs=2, batch_size=32)
    assert whole.net == halves.net == resumed.net
    whole.net.save(tmp_path / "bot.json", plain=True)
    np.testing.assert_allclose(mlpfit.load(tmp_path / "bot.json").predict(X), whole.predict(X))


def test_a_net_that_has_learnt_keeps_its_function():
    plain = fitted(y=5 + UNIT, scale_targets=None)
    for trainer, y in (plain, 5 + UNIT), (Trainer(plain.net), 5 + UNIT), (fitted(), 3 * Y):
        before = trainer.predict(X)
        trainer.fit(X[:200], y[:200], epochs=0, scale_targets="standard")
        assert (trainer.predict(X) == before).all()
        trainer.fit(X, y, scale_targets="standard", **FIT)
        assert (unexplained(trainer.predict(X), y) < 0.1).all()


def test_only_training_rows_that_count_are_measured():
    y, weights = Y.copy(), np.ones(400)
    y[300:], y[:50], weights[:50] = 1e15, -1e15, 0
    start = init([3, Dense(2, kernel_initializer="zeros")])
    net = fitted(start, y, epochs=0, validation_split=0.25, sample_weight=weights).net
    np.testing.assert_allclose(net.predict(X[0]), Y[50:300].mean(0), rtol=1e-6)


def test_a_constant_target_an_action_and_an_offset():
    for constant in np.float32([5e6, 2026, 3e-7, 0]):
        y = np.column_stack([Y[:, 0], np.full(400, constant)])
        assert (fitted(y=y, epochs=5).predict(X)[:, 1] == constant).all()
    action = np.arange(400) % 2
    y = 2e8 + 3e7 * UNIT[range(400), action]
    assert unexplained(fitted(y=y, action=action).predict(X)[range(400), action], y) < 0.03
    trainer, offset = Trainer(NET, lr=0.01, seed=0), 50 * Y[::-1]
    trainer.fit({"x": X, "y": Y + offset, "offset": offset}, scale_targets="standard", **FIT)
    assert (unexplained(trainer.predict(X)) < 0.03).all()


def test_each_fold_of_a_sweep_measures_its_own_rows(either_path):
    options = {"scale": "standard", "scale_targets": "standard", "epochs": 3}
    many = fit_many([3, 24, 2], X, Y, seed=0, lr=0.01, folds=2, **options)
    for net, (rows, _) in zip(many, many.folds, strict=True):
        trainer = Trainer(NET, lr=0.01, seed=0)
        trainer.fit(X[rows], Y[rows], **options)
        close(net.predict(X) / SIZE, trainer.predict(X) / SIZE)
    close(many.ensemble().predict(X) / SIZE, many.predict(X).mean(0) / SIZE)


def test_a_small_target_counts_when_epochs_and_settings_are_compared(either_path):
    """The large one is noise, so it is best left alone. The small one takes a hidden layer."""
    y = np.column_stack([2e8 * np.random.default_rng(1).normal(size=400), 1e-6 * X[:, 0] ** 2])
    options = {"scale_targets": "standard", "validation_split": 0.5, "patience": 60, "lr": 0.02}
    many = fit_many([3, 2], X, y, vary={"hidden": [[], [16]]}, seed=0, epochs=60, **options)
    (best,) = many.best().table()
    assert best["hidden"] == (16,)
    errors = (many[1].predict(X[200:]) - y[200:]) ** 2
    close(best["val_scaled_loss"], np.mean(errors / y[:200].var(0)), 1e-4)
    history = many.histories[1]
    assert history.kept_epoch == np.argmin(history["val_scaled_loss"]) + 1
    assert history.kept_epoch != np.argmin(history["val_loss"]) + 1


def test_targets_that_float32_can_hardly_tell_apart():
    with pytest.warns(UserWarning, match="steps of 16.*subtract"):
        fitted(y=2e8 + 30 * UNIT, epochs=0)


@pytest.mark.parametrize(
    ("last", "made", "scaler", "message"),
    [
        (Dense(2, "tanh"), {}, "standard", "last layer"),
        (Dense(2, trainable=False), {}, "standard", "last layer"),
        (2, {"loss": "binary_crossentropy"}, "standard", "for classes"),
        (2, {"objective": lambda model, batch, *_: model(batch["x"]).sum()}, "standard", "a loss"),
        (2, {}, ["standard"], "each of the 2 targets"),
        (2, {}, True, "scale_targets is True"),
    ],
)
def test_refusals_change_nothing(last, made, scaler, message):
    net = init([3, last], seed=0)
    trainer = Trainer(net, **made)
    with pytest.raises(InputError, match=message):
        trainer.fit(X, UNIT > 0, epochs=1, scale_targets=scaler)
    assert trainer.net == net
