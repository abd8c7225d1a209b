import tracemalloc

import numpy as np
import pytest

import mlpfit
from helpers import close, regression
from mlpfit import Dense, InputError
from mlpfit.formats.builder import Builder, batch_norm, standardizing
from mlpfit.net.affine import Scaling

X = regression(20)[0].astype(float)
BOUNDS = [(-1, 1), (0, 6), (0.25, 2), (0, np.inf), (-0.5, np.inf), (-np.inf, 0.75)]
FAR_BOUNDS = [(0, 1e6), (1e-6, 1e9), (-1e4, 1e4), (-np.inf, 100), (-1e30, 1e30), (-90, -40), (1, 1)]
FAR_BOUNDS += [(np.array([-1, 0.5, -np.inf]), np.array([2, 0.5, 300]))]


def take_a_step(builder, x, forks, rng):
    """Give the builder a step at random, and work out by hand what it makes of `x`."""
    match rng.integers(10):
        case 0 | 1:
            kernel, bias = rng.normal(size=(3, 3)), rng.normal(size=3) if rng.integers(2) else None
            builder.add(Dense(3), kernel, bias)
            return x @ kernel + (0 if bias is None else bias)
        case 2 | 3:
            gain = rng.choice([-2, 0, 0.5, 1, 1.5], rng.choice([1, 3])).squeeze()
            shift = rng.normal(size=rng.choice([1, 3])).squeeze() * rng.integers(2)
            builder.scale(Scaling(scale=gain, shift=shift), "")
            return x * gain + shift
        case 4:
            name = rng.choice(["layer", "rms"])
            builder.normalize({"name": name, "epsilon": 0.1}, "")
            x = x - x.mean(1, keepdims=True) if name == "layer" else x
            return x / np.sqrt((x**2).mean(1, keepdims=True) + 0.1)
        case 5:
            builder.drop(rng.choice([0, 0.5]), "")
            builder.activate("tanh", "")
            return np.tanh(x)
        case 6:
            low, high = (BOUNDS + FAR_BOUNDS[-3:])[rng.integers(len(BOUNDS) + 3)]
            builder.clip(low, high, "")
            return x.clip(low, high)
        case 8:
            places = rng.integers(3, size=3)
            builder.pick(places, "")
            return x[:, places]
        case 7 if forks:
            fork, earlier = forks.pop(rng.integers(len(forks)))
            builder.join(fork, "")
            return x + earlier
    forks.append((builder.fork(), x))
    return x


def test_any_sequence_of_steps_keeps_its_function():
    for seed in range(600):
        rng, builder, x, forks = np.random.default_rng(seed), Builder(3), X, []
        for i in range(8):
            if i == 4:
                builder.add(Dense(3), np.eye(3))
            x = take_a_step(builder, x, forks, rng)
        close(builder.net(keeps_scaling=seed % 2).predict(X), x, 3e-5)


def test_a_folded_scaling_is_still_trained_in_its_own_units():
    x, y = regression(64)
    start, raw = mlpfit.init([3, 4, 1], seed=0), 1000 * x + 5000
    builder = Builder(3)
    builder.scale(standardizing(5000, 1000), "")
    for layer, weights in zip(start.layers, start.weights, strict=True):
        builder.add(layer, *weights)
    folded, plain = mlpfit.Trainer(builder.net(), lr=0.01), mlpfit.Trainer(start, lr=0.01)
    assert folded.net.scaling is None
    for _ in range(20):
        folded.step(raw, y), plain.step(x, y)
    close(folded.net.predict(raw), plain.net.predict(x), 1e-3)


def test_a_constraint_does_not_outlive_its_weights():
    builder = Builder(3)
    builder.add(Dense(3, kernel_constraint="unit_norm"), np.eye(3))
    builder.scale(Scaling(scale=5), "")
    with pytest.warns(UserWarning, match=r"layers\[0\], which loses its constraint"):
        assert builder.net().layers == (Dense(3, use_bias=False),)


def test_weights_that_are_still_not_negative_keep_that_constraint():
    builder = Builder(3)
    builder.add(Dense(3, kernel_constraint="non_neg"), np.eye(3))
    builder.scale(Scaling(scale=5), "")
    assert builder.net().layers[0].kernel_constraint == "non_neg"


@pytest.mark.parametrize("is_at_inputs", [True, False])
@pytest.mark.parametrize("bounds", [*FAR_BOUNDS, (-32, 32), (0, 30)])
def test_a_clip_keeps_the_digits_of_small_values(bounds, is_at_inputs):
    builder = Builder(3)
    if not is_at_inputs:
        builder.add(Dense(3), np.eye(3))
    builder.clip(*bounds, "")
    builder.add(Dense(3), np.eye(3))
    x = np.vstack([X, 1e3 * X, 1e12 * X])
    close(builder.net().predict(x), x.clip(*bounds))


def test_wide_dropout_on_the_inputs_gets_no_layer():
    builder = Builder(2000)
    with pytest.warns(UserWarning, match="The dropout is left out"):
        builder.drop(0.5, "The dropout")
    builder.add(Dense(1), np.ones((2000, 1)))
    assert builder.net().sizes == [2000, 1]


def test_a_variance_below_zero_is_blamed_on_its_layer():
    with pytest.raises(InputError, match="Layer 'n' scales its values by numbers that are not"):
        Builder(1).scale(batch_norm(np.zeros(1), -np.ones(1), 1e-3), "Layer 'n'")


def test_folding_makes_no_copy_in_float64():
    kernel, builder = np.ones((1000, 1000), np.float32), Builder(1000)
    tracemalloc.start()
    builder.scale(Scaling(scale=np.full(1000, 2), shift=1), "")
    builder.add(Dense(1000), kernel)
    builder.scale(Scaling(scale=np.full(1000, 3), shift=1), "")
    builder.net()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2.5 * kernel.nbytes
