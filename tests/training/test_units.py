"""A net whose weights have absorbed a scaling goes on training in standardized units."""

import numpy as np
import pandas as pd
import pytest

import mlpfit
from helpers import close, random_net, regression
from mlpfit import Dense, InputError, Net, Trainer, fit_many, fit_table

Z, T = regression(64, inputs=3, outputs=2)
MEAN, DEVIATION = np.array([200.0, 5e4, -1e-3]), np.array([2.0, 1e4, 1e-4])
Y_MEAN, Y_DEVIATION = np.array([3e5, 0.5]), np.array([1e5, 0.01])
X, Y = Z * DEVIATION + MEAN, T * Y_DEVIATION + Y_MEAN


def in_raw_units(net):
    """The net for raw numbers, with the units that it has absorbed."""
    weights = [[kernel.astype(float), bias.astype(float)] for kernel, bias in net.weights]
    weights[0][0] /= DEVIATION[:, None]
    weights[0][1] -= MEAN @ weights[0][0]
    weights[-1] = [weights[-1][0] * Y_DEVIATION, weights[-1][1] * Y_DEVIATION + Y_MEAN]
    units = {
        "inputs": {"offset": MEAN, "scale": 1 / DEVIATION},
        "outputs": {"offset": Y_MEAN, "scale": 1 / Y_DEVIATION},
    }
    data = Net(net.layers, weights).to_json()
    return Net.from_json(data | {"mlpfit": data.get("mlpfit", {}) | {"version": 2, "units": units}})


def standardized_predictions(net):
    return (net.predict(X) - Y_MEAN) / Y_DEVIATION


NET = random_net([3, Dense(6, "tanh"), 2])
RAW = in_raw_units(NET)
BOUNDED = Dense(6, "tanh", kernel_regularizer="l2", kernel_constraint="non_neg")


@pytest.mark.parametrize(
    ("net", "options"),
    [
        (NET, {"optimizer": "sgd", "lr": 0.05, "clip_norm": 1.0}),
        (
            random_net([3, BOUNDED, 2]),
            {"optimizer": {"name": "adamw", "weight_decay": 1}, "lr": 0.02},
        ),
        (random_net([3, 2]), {"optimizer": "sgd", "lr": 0.1, "loss": "mae"}),
    ],
    ids=["sgd", "penalty, decay and constraint", "one layer"],
)
def test_it_learns_what_the_standardized_net_learns_of_standardized_data(net, options):
    raw, standard = Trainer(in_raw_units(net), **options), Trainer(net, **options)
    raw.fit(X, Y, epochs=12, shuffle=False)
    standard.fit(Z, T, epochs=12, shuffle=False)
    assert np.abs(standard.predict(Z) - net.predict(Z)).max() > 0.3
    close(standardized_predictions(raw.net), standard.predict(Z), 1e-3)
    assert net.layers[0] != BOUNDED or raw.net.weights[0].kernel.min() == 0


def test_only_the_chosen_output_is_standardized_and_the_figures_are_raw():
    action, rows = np.arange(64) % 2, np.arange(64)
    raw, standard = (Trainer(net, optimizer="sgd", lr=0.1) for net in (RAW, NET))
    info = raw.step(X, Y[rows, action], action=action)
    standard.step(Z, T[rows, action], action=action)
    close(standardized_predictions(raw.net), standard.predict(Z), 1e-3)
    errors = (RAW.predict(X) - Y)[rows, action]
    close(info.residuals, errors, 1e-3)
    close(info.loss, np.mean(errors**2), 1e-3)


def test_a_step_of_rate_zero_changes_no_bit():
    trainer = Trainer(RAW, optimizer="sgd", lr=0, clip_norm=1.0)
    trainer.fit(X, Y, epochs=1)
    assert trainer.net == RAW


def test_the_units_last_through_files_checkpoints_and_new_weights(tmp_path):
    trainer = Trainer(RAW, optimizer="sgd", lr=0.05, clip_norm=1.0, seed=0)
    trainer.fit(X, Y, epochs=2)
    trainer.save(tmp_path / "run.ckpt")
    resumed = Trainer.load(tmp_path / "run.ckpt")
    assert resumed.fit(X, Y, epochs=2) == trainer.fit(X, Y, epochs=2)
    assert resumed.net == trainer.net
    for format in "mlpjson", "tfjs":
        RAW.save(tmp_path / format, format=format)
        assert mlpfit.load(tmp_path / format).to_json()["mlpfit"] == RAW.to_json()["mlpfit"]
    assert RAW.with_weights(Net.from_flax(RAW.to_flax())) == RAW == NET.with_weights(RAW)


def test_a_sweep_and_a_tree_keep_each_nets_own_units():
    def objective(models, batch, context, key):
        return (((models["b"](batch["x"]) - batch["y"]) / Y_DEVIATION[None]) ** 2).mean()

    options = {"optimizer": "sgd", "lr": 0.05}
    alone, tree = (
        Trainer(NET, **options),
        Trainer({"a": NET, "b": RAW}, objective=objective, **options),
    )
    alone.step(Z, T)
    tree.step({"x": X, "y": Y})
    many = fit_many([RAW, NET], [X, Z], [Y, T], epochs=1, timeout=1e6, **options)
    close(many[1].predict(Z), alone.predict(Z))
    for net in tree.net["b"], many[0]:
        close(standardized_predictions(net), alone.predict(Z), 1e-3)


@pytest.mark.parametrize("scale", [[1, 1], [1, 1, 0], [1, 1, 1e39]])
def test_units_that_cannot_be_undone_are_refused(scale):
    units = {"inputs": {"offset": [0, 0, 0], "scale": scale}}
    with pytest.raises(InputError, match=r"units must have .* 3 inputs"):
        Net.from_json(NET.to_json() | {"mlpfit": {"version": 2, "units": units}})


def test_a_trainer_with_its_defaults_goes_on_from_a_table_net():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"year": rng.uniform(1997, 2003, 600), "pay": rng.normal(5e4, 1e4, 600)})
    y = (x.year - 2000) / 2 + (x.pay - 5e4) / 1e4
    net = fit_table(x.assign(y=y), "y", hidden=[16], epochs=30, seed=0).net
    one_year = fit_table(x.assign(y=y, pay=5e4), net=net, epochs=0, seed=0).net  # No spread there.
    for start in net, one_year:
        trainer = Trainer(start, seed=0)
        trainer.fit(x, y, epochs=3)
        assert np.mean((trainer.predict(x)[:, 0] - y) ** 2) / y.var() < 0.01


def test_a_bound_holds_for_the_weights_that_a_table_fit_gives(tmp_path):
    x = np.random.default_rng(0).normal(0, 0.01, size=(400, 2))
    table = {"a": x[:, 0], "b": x[:, 1], "y": x @ [100.0, 200.0]}
    hidden = [Dense(8, "relu", kernel_constraint="max_norm")]
    net = fit_table(table, "y", hidden=hidden, epochs=5, seed=0).net
    assert np.linalg.norm(net.weights[0].kernel, axis=0).max() <= 2
    trainer = Trainer(net, optimizer="sgd", lr=0)
    trainer.step(x, table["y"])
    close(trainer.predict(x), net.predict(x))

    with pytest.warns(UserWarning, match="loses its constraint"):
        net.save(tmp_path / "net.json", plain=True)
    plain = mlpfit.load(tmp_path / "net.json")
    assert plain.layers[0].kernel_constraint is None
    close(plain.predict(x), net.predict(x))


def test_a_net_without_biases_is_judged_by_its_error():
    x = np.random.default_rng(0).normal(50, 10, size=(100, 2))
    table = {"a": x[:, 0], "b": x[:, 1], "y": x @ [2, 3]}
    exact = fit_table(table, "y", net=Net([Dense(1)], [([[2], [3]], [0])]), epochs=0, seed=0)
    close(exact.net.predict(x)[:, 0], table["y"])
    assert "so it is continued" in exact.notes[-1]

    drawn = fit_table(table, "y", net=Net([Dense(1)], [([[0], [0]], [0])]), epochs=0, seed=0)
    assert drawn.net.predict(x).mean() == pytest.approx(250, abs=10)
    assert "taken as untrained" in drawn.notes[-1]


@pytest.mark.parametrize(
    "options",
    [
        {"bias_initializer": {"name": "constant", "value": 0.01}},
        {"bias_initializer": "random_normal"},
        {"use_bias": False},
    ],
)
def test_a_new_net_is_known_whatever_its_biases_start_as(options):
    net = mlpfit.init([3, Dense(4, "tanh", **options), 1], seed=0)
    table = dict(zip("abcy", [*X.T, Y[:, 0]], strict=True))
    assert "taken as untrained" in fit_table(table, "y", net=net, epochs=0).notes[-1]


def test_a_note_says_if_the_targets_cannot_be_standardized():
    table = dict(zip("abcy", [*X.T, Y[:, 0]], strict=True))
    notes = fit_table(table, "y", net=mlpfit.init([3, Dense(1, "relu")]), epochs=0).notes
    assert any("fitted in their own units" in note for note in notes)


def test_a_target_network_takes_on_the_units():
    net = in_raw_units(random_net([3, 4, 2]))
    assert mlpfit.polyak(Net(net.layers, net.weights), net, tau=1) == net
