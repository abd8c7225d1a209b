"""The losses whose nets have more outputs than targets."""

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import mean_pinball_loss, r2_score

from helpers import close, random_net, regression
from mlpfit import InputError, Trainer, fit_many, fit_table, init

LEVELS = [0.1, 0.6, 0.9]
QUANTILE = {"name": "quantile", "q": LEVELS}
X, Y = regression(50, outputs=2)


def test_quantiles_stand_target_by_target_and_metrics_see_the_middle_one():
    net = random_net([3, 6])
    out, trainer = net.predict(X), Trainer(net, loss=QUANTILE, metrics=["r2", QUANTILE])
    each = [mean_pinball_loss(Y, out[:, i::3], alpha=q) for i, q in enumerate(LEVELS)]
    scores = trainer.evaluate(X, Y)
    close([scores["loss"], scores["quantile"]], [np.mean(each)] * 2)
    close(scores["r2"], r2_score(Y, out[:, 1::3]))
    close(trainer.step(X, Y).residuals, out[:, 1::3] - Y)


def test_a_gaussian_has_the_means_and_then_the_logarithms_of_the_deviations():
    def width(y, predicted):
        return predicted[:, 2:].mean(-1)

    net = init([3, 4], seed=0)
    out, scores = (
        net.predict(X),
        Trainer(net, loss="gaussian", metrics=["mae", width]).evaluate(X, Y),
    )
    close(scores["loss"], -norm.logpdf(Y, out[:, :2], np.exp(out[:, 2:])).mean())
    close([scores["mae"], scores["width"]], [np.abs(out[:, :2] - Y).mean(), out[:, 2:].mean()])


def test_an_action_picks_all_the_outputs_of_one_target():
    net, action = init([3, 6], seed=0), np.arange(50) % 2
    chosen = net.predict(X).reshape(50, 2, 3)[range(50), action]
    each = [mean_pinball_loss(Y[:, 0], chosen[:, i], alpha=q) for i, q in enumerate(LEVELS)]
    trainer = Trainer(net, loss=QUANTILE)
    close(trainer.evaluate(X, Y[:, 0], action=action)["loss"], np.mean(each))
    with pytest.raises(InputError, match=r"action\[1\] is 2"):
        trainer.evaluate(X, Y[:, 0], action=2 * action)


@pytest.mark.parametrize("loss", ["gaussian", QUANTILE], ids=str)
def test_noise_that_varies_is_learnt_at_any_size(loss, tmp_path):
    rng = np.random.default_rng(0)
    x, sizes = rng.uniform(-1, 1, (6000, 1)), np.array([1e7, 1e-6])
    mean, deviation = (20 + x) * sizes, (0.6 + 0.4 * x) * sizes
    y = rng.normal(mean, deviation)
    trainer = Trainer(init([1, 16, 4 if loss == "gaussian" else 6], seed=0), loss=loss, seed=0)
    trainer.lr = 0.003
    trainer.fit(x, y, epochs=60, scale_targets="standard")
    trainer.save(tmp_path / "run")
    assert Trainer.load(tmp_path / "run").evaluate(x, y) == trainer.evaluate(x, y)
    out = trainer.predict(x)
    if loss == "gaussian":
        found = np.stack([out[:, :2] + z * np.exp(out[:, 2:]) for z in norm.ppf(LEVELS)], -1)
    else:
        found = out.reshape(-1, 2, 3)
    wanted = mean[..., None] + deviation[..., None] * norm.ppf(LEVELS).reshape(1, 1, 3)
    assert (np.abs(found - wanted).mean(0) < 0.08 * sizes[:, None]).all()


def test_a_sweep_predicts_every_output_out_of_fold(either_path):
    many = fit_many([3, 5, 6], X, Y, loss=QUANTILE, folds=2, seed=0, epochs=2, scale="standard")
    for net, (_, held_out) in zip(many, many.folds, strict=True):
        close(many.out_of_fold()[held_out], net.predict(X[held_out]))


@pytest.mark.parametrize(
    ("outputs", "made", "message"),
    [
        (5, {"loss": QUANTILE}, "3 outputs for each target, but the net has 5"),
        (2, {"loss": "gaussian"}, r"must be \(rows, 1\).*2 for each target"),
        (2, {"metrics": ["gaussian"]}, "reads 2 outputs"),
        (2, {"loss": {"name": "quantile", "q": [0.5, 90]}}, r"q\[1\] is 90"),
        (2, {"loss": {"name": "quantile", "q": []}}, "one quantile or more"),
    ],
)
def test_refusals(outputs, made, message):
    with pytest.raises(InputError, match=message):
        Trainer(init([3, outputs]), **made).fit(X, Y, epochs=1)


def test_a_table_takes_one_quantile_but_not_several():
    rng = np.random.default_rng(0)
    table = {"a": rng.normal(size=1000), "y": 50 + 10 * rng.normal(size=1000)}
    options = {"hidden": [4], "seed": 0}
    net = fit_table(table, "y", loss={"name": "quantile", "q": 0.9}, **options).net
    assert 0.85 < np.mean(table["y"] < net.predict(table)[:, 0]) < 0.95
    with pytest.raises(InputError, match="predict_interval"):
        fit_table(table, "y", loss="gaussian", **options)
