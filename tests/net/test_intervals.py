"""Prediction intervals, from the errors that a net keeps."""

import pickle

import numpy as np
import pytest

import mlpfit
from helpers import close, javascript
from mlpfit import Dense, InputError, fit_table


def skewed(rows, seed):
    """The noise is lopsided, and ten times as large at one end."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(1, 10, rows)
    noise = x * (rng.exponential(size=rows) - 1) / 10
    return {"x": x, "y": 2 * x + 1 + noise, "z": 1 - x + rng.normal(size=rows)}


@pytest.fixture(scope="module")
def net():
    exact = mlpfit.Net([Dense(2)], [([[2.0, -1.0]], [1.0, 1.0])])
    options = {"epochs": 0, "validation": skewed(6000, 3), "seed": 0}
    return fit_table(skewed(2000, 0), ["y", "z"], net=exact, **options).net


@pytest.mark.parametrize("level", [0.5, 0.9, 0.98])
def test_intervals_hold_their_share_of_new_rows_at_both_ends(net, level):
    new = skewed(40_000, 1)
    low, high = net.predict_interval(new, level=level)
    actual = np.c_[new["y"], new["z"]]
    is_inside = (low <= actual) & (actual <= high)
    close(is_inside.mean(0), [level] * 2, 0.01)
    for part in new["x"] < 4, new["x"] > 7:
        close(is_inside[part].mean(0), [level] * 2, 0.04)


def test_intervals_ship_with_the_net(net, tmp_path):
    rows = [{"x": x} for x in (0.5, 2.2, 5.0, 8.8, 12.0)]
    expected = np.array(net.predict_interval(rows, level=0.8))
    assert expected.shape == (2, 5, 2)
    net.save(tmp_path / "net.json", plain=True)
    for copy in mlpfit.load(tmp_path / "net.json"), pickle.loads(pickle.dumps(net)), net.folded():
        close(copy.predict_interval(rows, level=0.8), expected)
    close(net.select(["z"]).predict_interval(rows, level=0.8), expected[..., 1:])
    close(net.predict_interval(rows[1], level=0.8), expected[:, 1])
    net.save(tmp_path / "net.mjs")
    job = {"file": tmp_path / "net.mjs", "name": "predictInterval", "x": rows}
    (found,) = javascript("module.mjs", [job | {"options": {"level": 0.8}}])
    close(np.swapaxes(found, 0, 1), expected)


@pytest.mark.filterwarnings("ignore:This net's weights have absorbed a scaling")
def test_errors_do_not_outlive_the_weights_that_they_were_measured_with(net):
    trainer, other = mlpfit.Trainer(net), mlpfit.init([1, 2], seed=0)
    trainer.step([[1.0]], [[0.0, 0.0]])
    unscored = fit_table(skewed(50, 2), net=net, epochs=0, validation_split=0).net
    changed = net.with_weights(other), mlpfit.polyak(net, other, tau=0.5), trainer.net, unscored
    for own in *changed, mlpfit.chain(net, mlpfit.init([2, 2])), net.with_scaling([1], [2]):
        with pytest.raises(InputError, match="no held-out errors"):
            own.predict_interval([1.0])


def test_a_level_must_be_one_that_the_errors_can_give(net):
    for level in 0, 1, 90, "0.9":
        with pytest.raises(InputError, match="level"):
            net.predict_interval([1.0], level=level)
    with pytest.raises(InputError, match=r"999 held-out errors support 0\.998 at most"):
        net.predict_interval([1.0], level=0.9999)


@pytest.mark.parametrize(
    "change",
    [
        {"errors": [1, 0]},
        {"errors": []},
        {"at": [1]},
        {"at": [1], "spread": [0]},
        {"least": 2, "most": 1},
    ],
)
def test_a_file_with_unsound_errors_is_refused(net, change):
    data = net.to_json()
    data["mlpfit"]["errors"]["outputs"][0] |= change
    with pytest.raises(InputError, match=r"mlpfit\.errors"):
        mlpfit.Net.from_json(data)


@pytest.mark.parametrize(
    ("target", "least", "most"),
    [
        (lambda x, rng: rng.poisson(np.exp(x)), 0, np.inf),
        (lambda x, rng: -rng.exponential(np.exp(x)), -np.inf, 0),
        (lambda x, rng: 1 / (1 + np.exp(rng.normal(-3 * x))), 0, 1),
        (lambda x, rng: 100 / (1 + np.exp(rng.normal(-3 * x))), 0, 100),
        (lambda x, rng: np.rint(rng.normal(3 + x)).clip(1, 5), 1, 5),
        (lambda x, rng: rng.normal(x).clip(None, 1.5), -np.inf, 1.5),
    ],
    ids=["counts", "losses", "shares", "percentages", "ratings", "capped"],
)
def test_intervals_keep_within_what_the_target_can_be(target, least, most, tmp_path):
    rng = np.random.default_rng(0)
    x, new_x = rng.uniform(-2, 2, (2, 1000))
    options = {"task": "regression", "hidden": [], "epochs": 30, "validation_split": 0.5, "seed": 0}
    net = fit_table({"x": x, "y": target(x, rng)}, "y", **options).net
    low, high = np.array(net.predict_interval({"x": new_x}))[..., 0]
    assert least <= low.min() < high.max() <= most
    assert least == low.min() or most == high.max()
    actual = target(new_x, rng)
    assert ((low <= actual) & (actual <= high)).mean() > 0.86
    net.save(tmp_path / "net.mjs")
    job = {"file": tmp_path / "net.mjs", "name": "predictInterval", "x": new_x[:, None].tolist()}
    found, refusal = javascript("module.mjs", [job, job | {"options": {"level": 0.999}}])
    close(np.squeeze(found).T, [low, high], 1e-4)
    assert "only 500 held-out errors" in refusal["error"]


@pytest.mark.parametrize(
    "y",
    [
        np.arange(1.5, 61),
        np.linspace(60, 98, 60),
        np.linspace(0.6, 0.95, 60),
        np.arange(300, 900, 100),
    ],
)
def test_a_trend_sets_no_limit(y):
    y = y.repeat(300 // len(y))
    options = {"task": "regression", "hidden": [], "epochs": 200, "lr": 0.3, "seed": 0}
    net = fit_table({"x": y, "y": y}, "y", **options).net
    assert net.predict_interval({"x": 1.5 * y[-1]})[0] > 1.4 * y[-1]
