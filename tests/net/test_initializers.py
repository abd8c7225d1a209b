import jax
import numpy as np
import pytest

import mlpfit
from helpers import close, vectors
from mlpfit import Dense, InputError, initializer

CASES = [case for case in vectors("initializers")["cases"] if "quirk" not in case]
TRUNCATION = 0.87962566


def matches(values, case):
    wide = case["name"] == "orthogonal"
    assert values.shape == tuple(case["shape"])
    assert values.std(dtype=float) == pytest.approx(case["std"], rel=0.03, abs=1e-6)
    assert abs(values.mean(dtype=float) - case["mean"]) <= (0.05 + 0.1 * wide) * case["std"] + 1e-6
    if not wide and case["name"] != "randomNormal":  # The others have hard bounds.
        close([values.min(), values.max()], [case["min"], case["max"]], 0.01 * case["std"] + 1e-6)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_tensorflow_js_vectors(case):
    draw = initializer({"name": case["name"], **case["args"]})
    matches(draw(case["shape"], seed=0), case)
    assert draw.to_json() == {"className": case["class_name"], "config": case["config"]}
    assert initializer(draw.to_json()) == initializer(case["saved"]) == draw


@pytest.mark.parametrize("case", CASES[2:-4:3] + CASES[-1:], ids=lambda case: case["name"])
def test_reinit_draws_from_the_same_distributions(case):
    inputs, units = case["shape"]
    layer = Dense(units, kernel_initializer={"name": case["name"], **case["args"]})
    model = mlpfit.init([inputs, layer]).to_flax().reinit(jax.random.key(0))
    matches(np.asarray(model.params["Dense_0"]["kernel"]), case)


@pytest.mark.parametrize(
    ("shape", "fan_in"), [((20, 50, 30), 1000), ((3, 3, 40, 90), 360), ((2, 3, 4, 25, 60), 600)]
)
def test_fans_of_higher_ranks(shape, fan_in):
    values = initializer("leCunUniform")(shape, seed=0)
    assert values.std() == pytest.approx(fan_in**-0.5, rel=0.02)


@pytest.mark.parametrize("shape", [(30, 8), (8, 30)])
def test_orthogonal_is(shape):
    q = initializer("orthogonal", gain=2)(shape, seed=0)
    close(q.T @ q if shape[0] > shape[1] else q @ q.T, 4 * np.eye(8))


def test_zero_is_honoured():
    assert initializer("randomUniform", minval=0, maxval=1)((1000,), seed=0).min() >= 0
    assert not initializer("randomNormal", stddev=0)((10,)).any()
    seeded = initializer("heNormal", seed=0)
    assert (seeded((3, 3)) == seeded((3, 3))).all()


def test_truncated_normal_is_not_uniform():
    values = initializer("varianceScaling", distribution="truncatedNormal")((100, 500), seed=0)
    assert values.std() == pytest.approx(0.1 * TRUNCATION, rel=0.02)
    assert 0.19 < values.max() <= 0.2


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("constant", "needs a value"),
        ("heNormall", "he_normal"),
        ({"name": "varianceScaling", "scale": 0}, "scale"),
        ({"name": "varianceScaling", "mode": "fan"}, "fan_in, fan_out, fan_avg"),
        ({"name": "randomUniform", "minval": 1}, "must not exceed"),
    ],
)
def test_bad_initializers(spec, message):
    with pytest.raises(InputError, match=message):
        initializer(spec)
