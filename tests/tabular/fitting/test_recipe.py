"""What the default net learns, and what cannot spoil it."""

import json
import threading

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn import metrics

import mlpfit
from helpers import close, javascript, shop
from mlpfit import InputError, fit_table
from mlpfit.tabular.fitting.ramps import Ramps

ROWS = 600
"""With one batch size, the tests share their compiled code."""


def smooth(seed=0):
    rng = np.random.default_rng(seed)
    age, z = rng.uniform(20, 70, ROWS), rng.normal(size=ROWS)
    return pd.DataFrame({"age": age, "z": z, "y": np.sin(age / 8) + 0.3 * z})


def r2(net, table):
    return metrics.r2_score(table.y, net.predict(table))


def regularisation(result):
    (note,) = (note for note in result.notes if note.startswith("Validation chose"))
    return int(note.split()[3])


@pytest.fixture(scope="module")
def default():
    return fit_table(smooth(), "y", seed=0)


@pytest.mark.slow
def test_validation_regularises_noise_and_leaves_smooth_data_alone(default):
    assert r2(default.net, smooth(1)) > 0.998
    noisy = smooth().assign(
        y=lambda table: table.y + 2 * np.random.default_rng(2).normal(size=ROWS)
    )
    result = fit_table(noisy, "y", seed=0)
    assert regularisation(default) == 1
    assert regularisation(result) >= 4
    assert r2(result.net, smooth(1)) > 0.6


def test_the_default_net_is_plain_and_takes_raw_numbers(default, tmp_path):
    default.net.save(tmp_path / "net.json", plain=True)
    *hidden, last = json.loads((tmp_path / "net.json").read_text())["layers"]
    values = smooth(1)[["age", "z"]].to_numpy()
    for layer in hidden:
        values = np.maximum(
            values @ np.reshape(layer["w"], (len(layer["b"]), -1)).T + layer["b"], 0
        )
    close(values @ last["w"] + last["b"], default.net.predict(smooth(1))[:, 0], 1e-4)


def test_twenty_columns_take_four_megabytes_and_as_a_module_little_over_one(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(3000, 21))).add_prefix("x")
    net = fit_table(table, "x20", epochs=1, seed=0).net
    net.save(tmp_path / "net.json", plain=True)
    assert (tmp_path / "net.json").stat().st_size < 4e6
    net.save(tmp_path / "net.mjs")
    assert (net.sizes[-2], (tmp_path / "net.mjs").stat().st_size < 3.5e6 / 3) == (642, True)
    rows = table[:9].to_dict("records")
    close(*javascript("module.mjs", [{"file": tmp_path / "net.mjs", "x": rows}]), net.predict(rows))


@pytest.mark.filterwarnings("ignore:Unlike in training")
def test_an_outlier_counts_as_a_value_just_outside_the_range(default):
    for sign in 1, -1:
        near, *outliers = default.net.predict([[45, sign * size] for size in (4, 100, 1e6, 1e30)])
        close(outliers, [outliers[0]] * 3)
        assert abs(outliers[0] - near) < 1


@pytest.mark.parametrize("hidden", [None, [64, 64]])
@pytest.mark.parametrize(("column", "value"), [("age", 999_999), ("z", -1e12)])
def test_a_few_outliers_do_not_ruin_a_fit(column, value, hidden):
    dirty = smooth()
    dirty.loc[:2, column] = value
    clean, spoilt = (
        r2(fit_table(table, "y", hidden=hidden, epochs=30, missing=[], seed=0).net, smooth(1))
        for table in (smooth(), dirty)
    )
    assert spoilt > clean - 0.02 > 0.9


def test_many_outliers_suit_the_default_net_and_are_named_for_a_single_one():
    dirty = smooth()
    dirty.loc[:30, "age"] = -9999
    assert r2(fit_table(dirty, "y", epochs=30, missing=[], seed=0).net, smooth(1)) > 0.95
    with pytest.warns(UserWarning, match="In 'age', over 1% of the values are far"):
        fit_table(dirty, "y", hidden=[], epochs=0, missing=[])


def test_a_search_that_runs_out_of_time_claims_no_choice():
    result = fit_table(smooth(), "y", timeout=1e-4, seed=0)
    stopped = "The fit was stopped before any net had been trained on all rows."
    assert result.notes == ["Regression of 'y'.", stopped]
    assert (result.history.stop_reason, result.scores["rows"]) == ("timeout", ROWS / 5)


def test_pilots_that_all_diverge_leave_it_to_a_member_to_say_so():
    with pytest.raises(mlpfit.DivergedError):
        fit_table(smooth(), "y", lr=1e6, seed=0)


def test_a_line_that_is_out_of_time_still_gets_a_usual_penalty():
    table = smooth().assign(y=lambda table: table.age + table.z)
    assert fit_table(table, "y", timeout=1e-4, seed=0).scores["linear_r2"] > 0.999


def test_no_rows_are_copied_for_pilots_that_there_is_no_time_for(monkeypatch):
    monkeypatch.delattr("mlpfit.tabular.fitting.groundwork.some_rows")
    result = fit_table(smooth(), "y", timeout=1e-4, validation_split=0.1, seed=0)
    assert result.history.stop_reason == "timeout"


def test_a_sharp_threshold_in_a_long_tail_is_learnt():
    def table(seed):
        income = np.random.default_rng(seed).lognormal(10, 2, ROWS)
        return smooth(seed).assign(age=income, y=(income > 5000) + 0.5)

    assert r2(fit_table(table(0), "y", epochs=30, seed=0).net, table(1)) > 0.9


def test_frozen_layers_compute_the_ramps_that_were_trained_on():
    rng = np.random.default_rng(0)
    x = np.c_[rng.lognormal(0, 2, 500), rng.integers(0, 2, 500), rng.integers(-2, 3, 500)]
    ramps = Ramps.learn(np.c_[x, np.full(500, 7.0)])
    scaled = np.float32(rng.standard_cauchy((200, 4)))
    sides, inputs = ramps.reach.open_ends().T
    near, far = (ramps.scaling(ends)[sides, inputs] for ends in ramps.reach[:2])
    on_the_way = (scaled[:, inputs] - near) / (far - near)
    is_clear = ((on_the_way < 1) | (on_the_way > 1.07)).all(1)  # Between these, it falls to 0.
    features = np.c_[ramps.of(scaled), np.where(on_the_way < 1, on_the_way.clip(0), 0)]
    assert (is_clear.mean() > 0.9, (on_the_way > 1.07).any()) == (True, True)
    net = mlpfit.init([features.shape[1], 8, 2], seed=0)
    merged = ramps.in_front_of(net, ramps.reach)
    close(merged.predict(scaled[is_clear]), net.predict(features[is_clear]), 1e-4)


def test_the_seed_alone_decides_the_net_whatever_the_threads(monkeypatch):
    nets = []
    for cores in 1, 3:
        monkeypatch.setattr("mlpfit.training.runner.cores", lambda cores=cores: cores)
        nets.append(fit_table(smooth(), "y", epochs=3, seed=0).net)
    assert nets[0] == nets[1]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("mlpfit_")]


@pytest.mark.slow
def test_an_accelerator_trains_pilots_and_members_together(as_gpu, calls):
    result = fit_table(smooth(), "y", validation_split=0, seed=0)
    members = list({call.engine: call.members for call in calls}.values())
    assert (members[:2], members.count(1) <= 2) == ([5, 5], True)
    assert r2(result.net, smooth(1)) > 0.998


def test_other_dropout_and_weight_decay_compile_nothing(default, compilations):
    options = [(0, 0), (0.3, 0), (0, 2.0)]
    nets = [
        fit_table(smooth(), "y", dropout=dropout, weight_decay=decay, epochs=10, seed=0).net
        for dropout, decay in options
    ]
    assert not compilations
    free, dropped, decayed = (r2(net, smooth(1)) for net in nets)
    assert free > max(dropped, decayed)


def test_hidden_gives_just_those_layers():
    assert fit_table(smooth(), "y", hidden=[64, 64], epochs=0).net.sizes == [2, 64, 64, 1]


def test_the_default_net_can_be_trained_further(default):
    shifted = smooth(2).assign(y=lambda table: table.y + 0.5 * (table.z > 0))
    more = fit_table(shifted, net=default.net, epochs=20, seed=0).net
    assert more.sizes == default.net.sizes
    assert r2(default.net, shifted) < 0.85 < 0.97 < r2(more, shifted)
    trainer, table = mlpfit.Trainer(default.net, seed=0), smooth()
    trainer.fit(table[["age", "z"]], table.y, epochs=3)
    assert r2(trainer.net, smooth(1)) > 0.95


def test_probabilities_of_a_rare_class_are_calibrated():
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    table = pd.DataFrame({"x": x, "fraud": rng.random(4000) < 1 / (1 + np.exp(5 - x))})
    result = fit_table(table, "fraud", epochs=20, seed=0)
    mean = result.net.predict_proba(table)[:, 1].mean()
    assert mean == pytest.approx(table.fraud.mean(), rel=0.3)
    assert result.scores["log_loss"] < result.scores["baseline_log_loss"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ignore": "w"}, 0.2),
        ({"weight": "w"}, 0.6),
        ({"ignore": "w", "class_weight": "balanced"}, 0.5),
        ({"ignore": "w", "class_weight": {"b": 2}}, 1 / 3),
        ({"weight": "w", "class_weight": "balanced"}, 0.5),
    ],
)
def test_weights_move_a_probability_to_the_weighted_share(options, expected):
    is_b = np.arange(ROWS) // 2 % 5 == 0
    table = {"x": np.arange(ROWS) % 2, "y": np.where(is_b, "b", "a"), "w": 1 + 5 * is_b}
    net = fit_table(table, "y", hidden=[], epochs=200, lr=0.3, validation_split=0, **options).net
    assert net.inputs == ["x"]
    close(net.predict_proba([[0], [1]])[:, 1], [expected] * 2, 0.02)


def test_the_poisson_loss_fits_the_mean_of_counts():
    table = smooth()
    rate = np.exp(-1 + table.z)
    table["y"] = np.random.default_rng(1).poisson(rate)
    result = fit_table(table, "y", loss="poisson", epochs=15, seed=0)
    predicted = result.net.predict(table)[:, 0]
    assert (result.task, predicted.min() >= 0) == ("regression", True)
    assert metrics.r2_score(rate, predicted) > 0.7
    with pytest.raises(InputError, match="for counts, but 'y' has -1"):
        fit_table(table.assign(y=table.y - 1), "y", loss="poisson")


@pytest.mark.parametrize("kind", [pd.Categorical, list])
def test_the_label_none_beside_missing_values_is_a_label(kind, tmp_path):
    belt = np.random.default_rng(0).choice(np.array(["belted", "none", None], object), ROWS)
    table = pd.DataFrame({"belt": kind(belt), "y": (belt == "none") * 10 + smooth().z})
    net, rows = fit_table(table, "y", epochs=20, seed=0).net, [{"belt": "none"}, {"belt": None}]
    close(net.predict(rows), [[10], [0]], 0.3)
    net.save(tmp_path / "net.mjs")
    close(*javascript("module.mjs", [{"file": tmp_path / "net.mjs", "x": rows}]), net.predict(rows))


def test_a_thousand_levels_are_learnt_and_run_alike_everywhere(tmp_path):
    rng = np.random.default_rng(0)
    shops, effects = rng.permutation(9000) % 1000, rng.normal(size=1000)
    table = pd.DataFrame(shop(9000)).assign(shop=[f"s{i}" for i in shops])
    table["price"] = effects[shops] + 0.3 * rng.normal(size=9000)
    result = fit_table(table, "price", epochs=3, seed=0)
    assert result.scores["r2"] > 0.8
    rows = table[:30].to_dict("records")
    rows += [rows[0] | {"shop": "new"}, rows[0] | {"shop": None}]
    rows = [row | {"age": None} if np.isnan(row["age"]) else row for row in rows]
    with pytest.warns(UserWarning, match=r"'shop' has the unknown categories \['new'\]"):
        expected = result.net.predict(rows)
    assert abs(expected[-2:]).max() < 0.4
    for name in "net.json", "net.mjs", "net.onnx":
        result.net.save(tmp_path / name)
    close(mlpfit.load(tmp_path / "net.json").predict(rows), expected)
    close(*javascript("module.mjs", [{"file": tmp_path / "net.mjs", "x": rows}]), expected, 1e-4)
    runtime = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    close(runtime.run(None, {"input": result.net.encode(rows)})[0], expected, 1e-4)


@pytest.mark.slow
def test_a_line_search_gets_a_smooth_net_which_beats_the_default(default):
    precise = fit_table(smooth(), "y", optimizer="lbfgs", seed=0).net
    assert [layer.activation for layer in precise.layers] == ["tanh", "tanh", "linear"]
    assert 1 - r2(precise, smooth(1)) < (1 - r2(default.net, smooth(1))) / 4


def test_a_line_search_keeps_a_layer_that_is_given_whole():
    hidden = [4, mlpfit.Dense(4, "relu")]
    net = fit_table(smooth(), "y", optimizer="lbfgs", hidden=hidden, epochs=0).net
    assert [layer.activation for layer in net.layers] == ["tanh", "relu", "linear"]
