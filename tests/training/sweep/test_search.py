"""Varying the layers and the batch size, and halving."""

import tracemalloc
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

from helpers import close, numbers, regression
from mlpfit import Dense, InputError, Trainer, fit_many, init
from mlpfit.training import runner
from mlpfit.training.sweep.halving import stretches

X, Y = regression(90)
HELD_OUT = {"validation_split": 0.3}
RATES = [1e-5, 0.03, 1e-4, 3e-3, 3e-5, 0.01, 3e-4, 1e-3, 1e-6]


def alone(sizes, seed, made, **options):
    trainer = Trainer(init(sizes, seed=seed), seed=seed, **made)
    trainer.fit(X, Y, **options)
    return trainer


def test_a_member_of_any_shape_and_batch_size_equals_its_lone_fit(either_path):
    vary = {"hidden": [[], 4, (5, Dense(3, "tanh"))], "batch_size": [16, None]}
    many = fit_many([3, 99, Dense(1, "sigmoid")], X, Y, vary=vary, seeds=[1, 2], epochs=3)
    table = pd.DataFrame(many.table())
    assert list(table.hidden[::4]) == [(), (4,), (5, Dense(3, "tanh"))]
    assert table.groupby("hidden", sort=False).size().tolist() == [4] * 3
    for net, row in zip(many, many.table(), strict=True):
        sizes = [3, *row["hidden"], Dense(1, "sigmoid")]
        lone = alone(sizes, row["seed"], {}, epochs=3, batch_size=row["batch_size"]).net
        assert net.layers == lone.layers
        close(numbers(net), numbers(lone))


def test_an_accelerator_trains_the_members_of_each_shape_together(as_gpu, calls):
    vary = {"hidden": [[4], [Dense(4, "tanh")], [4]], "dropout": [0, 0.2]}
    many = fit_many([3, 1], X, Y, vary=vary, seed=0, epochs=1)
    assert [call.members for call in calls] == [4, 2]
    lone = alone([3, Dense(4, "tanh", dropout=0.2), 1], 0, {}, epochs=1)
    close(numbers(many[3]), numbers(lone.net))


def peak_until_first_epoch(*arguments, **options):
    def stop(status):
        raise KeyboardInterrupt

    tracemalloc.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            fit_many(*arguments, epochs=9, callback=stop, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("scale", [None, "standard"])
def test_members_that_are_to_come_have_no_weights(scale, on_cpu):
    with mock.patch.object(runner, "cores", return_value=1):
        _, few, many = (
            peak_until_first_epoch([3, 300, 300, 1], X, Y, seeds=range(n), scale=scale)
            for n in (4, 4, 150)
        )
    assert many < few + 30 * 4 * 300**2


def test_many_folds_do_not_each_get_a_scaled_copy_of_the_data(on_cpu):
    x, y = regression(1000, 500)
    tracemalloc.start()
    try:  # With no epochs, no thread has buffers for its batches.
        fit_many([500, 1], x, y, epochs=0, folds=60, scale="standard")
        assert tracemalloc.get_traced_memory()[1] < 40 * x.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("epochs", "factor", "settings", "plan"),
    [
        (81, 3, 9, [(9, 9), (27, 3), (81, 1)]),
        (100, 3, 4, [(11, 4), (33, 2), (100, 1)]),
        (4, 2, 100, [(1, 100), (2, 50), (4, 25)]),
        (2, 3, 9, [(2, 9)]),
        (81, 3, 1, [(81, 1)]),
    ],
)
def test_when_settings_are_compared(epochs, factor, settings, plan):
    assert [(own.stop, count) for own, count in stretches(epochs, factor, settings)] == plan


@pytest.mark.parametrize("patience", [None, 2])
def test_halving_drops_the_settings_that_whole_fits_show_to_be_worse(patience, either_path):
    sizes = [3, Dense(6, "relu", dropout=0.1), 1]
    options = {"lr": RATES, "seeds": [0, 1], "folds": 2, "batch_size": 16, "patience": patience}
    whole, halved = (fit_many(sizes, X, Y, epochs=18, halving=h, **options) for h in (None, 3))

    def loss(setting, epoch):
        curves = [own["val_loss"][:epoch] for own in whole.histories[4 * setting :][:4]]
        return np.mean([min(own) if patience else own[-1] for own in curves])

    def best(settings, epoch, count):
        each = {n: whole.histories[4 * n :][:4] for n in settings}
        live = [n for n in settings if any(own.epochs > epoch for own in each[n])]
        return sorted(live, key=lambda setting: loss(setting, epoch))[:count]

    three = best(range(9), 2, count=3)
    (one,) = best(three, 6, count=1)
    for i, (full, cut) in enumerate(zip(whole.histories, halved.histories, strict=True)):
        allowed = 18 if i // 4 == one else 6 if i // 4 in three else 2
        assert cut.stop_reason == (full.stop_reason if full.epochs <= allowed else "halving")
        close(list(cut.values()), [own[:allowed] for own in full.values()])
    for net, row, (_, held_out) in zip(halved, halved.table(), halved.folds * 18, strict=True):
        close(row["val_loss"], np.mean((net.predict(X[held_out]) - Y[held_out]) ** 2))
    assert halved.best().nets == halved[4 * one : 4 * one + 4]
    close(list(map(numbers, halved.best())), list(map(numbers, whole[4 * one : 4 * one + 4])))


def noisy_sgd(lr):
    return optax.noisy_sgd(lr, 1e-4, key=0)


def test_a_setting_that_has_ended_leaves_its_place_to_another_and_can_still_win():
    options = {"seed": 0, "epochs": 30, "halving": 2, "target_loss": 0.3, **HELD_OUT}
    many = fit_many([3, 1], X, Y, lr=[0.2, 1e-4], **options)
    assert [row["stop_reason"] for row in many.table()] == ["target_loss", "epochs"]
    assert many.best().nets == many[:1]


def with_keys(model, batch, context, key):
    errors = model(batch["x"], key=key) - batch["y"]
    return jnp.mean(errors**2), {"bias": errors.mean()}


@pytest.mark.parametrize(
    ("made", "options"),
    [
        ({}, {"scale_targets": "standard", "patience": 9}),
        ({"optimizer": optax.contrib.schedule_free_adamw}, {}),
        ({"objective": with_keys, "optimizer": noisy_sgd}, {"drop_last": False}),
    ],
    ids=["units", "iterates", "keys"],
)
def test_a_member_that_has_paused_gives_the_bytes_of_its_lone_fit(made, options, on_cpu):
    sizes, options = [3, Dense(6, "tanh", dropout=0.1), 1], options | HELD_OUT | {"batch_size": 16}
    many = fit_many(sizes, X, Y, lr=[1e-7, 0.02], seed=3, epochs=6, halving=3, **made, **options)
    lone = alone(sizes, 3, made | {"lr": 0.02}, epochs=6, **options)
    assert (many[1], many.histories[1]) == (lone.net, lone.history)
    assert repr(many) == "<Sweep of 2 members, 1 dropped by halving>"


def test_a_setting_that_diverges_is_dropped_and_one_that_is_dropped_is_not_the_best():
    options = {"optimizer": "sgd", "seed": 0, "epochs": 60, "halving": 3, "batch_size": 8}
    many = fit_many([3, 1], X, Y, lr=[1e9, 1e-6, 0.01], **HELD_OUT, **options)
    assert [row["stop_reason"] for row in many.table()] == ["diverged", "halving", "epochs"]
    # These targets get further away as training goes on, so the dropped net ends with less loss.
    many = fit_many([3, 1], X, Y, lr=[0.001, 0.002], validation_data=(X, -9 * Y), **options)
    kept, dropped = many.table()
    assert (dropped["stop_reason"], dropped["val_loss"] < kept["val_loss"]) == ("halving", True)
    assert many.best().nets == many[:1]


def test_callbacks_and_the_bar_go_on_across_the_pauses(capsys):
    seen = []
    watching = {"callback": lambda own: seen.append((own.member, own.epoch)), "callback_every": 2}
    options = {"seed": 0, "epochs": 9, "halving": 3, "progress": True}
    fit_many([3, 1], X, Y, lr=[1e-6, 0.05], **options, **HELD_OUT, **watching)
    assert sorted(seen) == [(0, 2), (1, 2), (1, 4), (1, 6), (1, 8)]
    assert "1/1 nets to epoch 9" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"halving": 3}, "halving compares val_loss"),
        ({"halving": 3, "validation_split": 0}, "halving compares val_loss"),
        ({"halving": 1, "folds": 2}, "halving is 1"),
        ({"halving": True, "folds": 2}, "halving is True"),
        ({"vary": {"hidden": []}}, "is empty"),
        ({"vary": {"batch_size": []}}, "is empty"),
        ({"vary": {"hidden": [[4], [0]]}}, r"layer in vary\['hidden'\] is 0"),
        ({"vary": {"batch_size": [16, 0]}}, "batch_size is 0"),
        ({"vary": {"hidden": [[4]]}, "net": init([3, 1])}, "must be sizes"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(InputError, match=message):
        fit_many(**{"net": [3, 1], "x": X, "y": Y, "epochs": 9} | changes)
