"""Norms, longer links and sin, against a module that is written by hand with Flax's own norms."""

import json
import pickle
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mlpfit
from helpers import close, random_net, regression
from mlpfit import Dense, InputError, Net, Trainer

X, Y = regression(24, outputs=2)
LAYERS = [
    Dense(6, "relu", norm="layer"),
    Dense(9, "sin", pre_norm={"name": "layer", "epsilon": 0.1}),
    Dense(6, norm="rms", residual=2),
    Dense(2, pre_norm={"name": "rms", "epsilon": 0.2}),
]


class ByHand(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.LayerNorm(1e-5)(nn.Dense(6)(x)))
        inner = jnp.sin(nn.Dense(9, name="Dense_1")(nn.LayerNorm(0.1)(x)))
        x = x + nn.RMSNorm(1e-5)(nn.Dense(6, name="Dense_2")(inner))
        return nn.Dense(2, name="Dense_3")(nn.RMSNorm(0.2)(x))


@pytest.fixture(scope="module")
def variables():
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(ByHand().init, jax.random.key(0), X)
    return jax.tree.map(lambda like: np.float32(rng.normal(size=like.shape) / 2), shapes)


@pytest.fixture(scope="module")
def net(variables):
    return Net.from_flax(variables, layers=LAYERS)


def test_numpy_and_the_model_compute_what_flax_does(variables, net):
    expected = ByHand().apply(variables, X)
    model = net.to_flax()
    close(net.predict(X), expected)
    close(net.predict(X[0]), expected[0])
    close(model(X), expected)
    close(model.module.apply({"params": model.params}, X), expected)
    assert Net.from_flax(model) == net


def test_training_moves_every_number_as_optax_does(variables, net, either_path):
    adam, trainer = optax.adam(0.01, eps=1e-7), Trainer(net, lr=0.01)

    @jax.jit
    def step(variables, state):
        grads = jax.grad(lambda v: jnp.mean((ByHand().apply(v, X) - Y) ** 2))(variables)
        updates, state = adam.update(grads, state)
        return optax.apply_updates(variables, updates), state

    state = adam.init(variables)
    for _ in range(3):
        variables, state = step(variables, state)
    trainer.fit(X, Y, epochs=3)
    expected = Net.from_flax(variables, layers=LAYERS)
    jax.tree.map(close, trainer.net.norms, expected.norms)
    close(trainer.net.predict(X), ByHand().apply(variables, X), 1e-4)
    assert not np.allclose(trainer.net.norms[3]["pre_norm"].gain, net.norms[3]["pre_norm"].gain)


def test_a_row_far_from_zero_keeps_its_digits():
    net = Net([Dense(3, pre_norm="layer")], [(np.eye(3), np.zeros(3))])
    x = np.float32([[4095, 4096, 4097], [7, 7, 7]])
    expected = [np.array([-1, 0, 1]) / np.sqrt(2 / 3 + 1e-5), np.zeros(3)]
    close(net.predict(x), expected)
    close(net.to_flax()(x), expected, 1e-3)
    close(Trainer(net).step(x, np.zeros((2, 3))).residuals, expected)


def test_norms_start_as_ones_and_zeros(net):
    again = Net.from_flax(net.to_flax().reinit(jax.random.key(0)))
    for fresh in mlpfit.init([3, *LAYERS]), again, Net(LAYERS, list(map(tuple, net.weights))):
        found = [(role, g.tolist(), o.tolist()) for n in fresh.norms for role, (g, o) in n.items()]
        roles = "norm", "pre_norm", "norm", "pre_norm"
        assert found == [(role, [1] * 6, [0] * 6) for role in roles]


def test_norms_are_part_of_the_value(net):
    pairs = [(kernel, bias) for kernel, bias in net.weights]
    assert Net(LAYERS, pairs) != net
    assert Net(LAYERS, pairs, norms=net.norms) == net == Net(net.layers, net.weights)
    assert pickle.loads(pickle.dumps(net)) == net == mlpfit.init([3, *LAYERS]).with_weights(net)
    assert Net(LAYERS, pickle.loads(pickle.dumps(net.weights))) == net
    with pytest.raises(ValueError, match="read-only"):
        net.norms[0]["norm"].gain[0] = 1


def test_polyak_mixes_norms_in_nets_and_in_models(net):
    fresh = mlpfit.init([3, *LAYERS], seed=0)
    of_models = Net.from_flax(mlpfit.polyak(fresh.to_flax(), net.to_flax(), tau=0.25))
    gain, offset = net.norms[1]["pre_norm"]
    for mixed in mlpfit.polyak(fresh, net, tau=0.25), of_models:
        close(mixed.norms[1]["pre_norm"], [0.75 + 0.25 * gain, 0.25 * offset])


def test_a_norm_is_frozen_with_its_layer_and_has_no_penalty_or_constraint():
    held = Dense(
        4, norm="layer", bias_constraint="non_neg", bias_regularizer={"name": "l2", "l2": 1}
    )
    net = random_net([3, Dense(4, norm="layer", trainable=False), held, 2])
    trainer = Trainer(net, optimizer={"name": "adamw", "weight_decay": 0.1})
    loss = trainer.step(X, Y).loss
    close(loss, np.mean((net.predict(X) - Y) ** 2) + np.square(net.weights[1].bias).sum())
    assert np.array_equal(trainer.net.norms[0]["norm"], net.norms[0]["norm"])
    assert trainer.net.norms[1]["norm"].offset.min() < 0


def test_checkpoints_and_sweeps_keep_norms(net, tmp_path, either_path):
    trainer = Trainer(net, seed=0)
    trainer.fit(X, Y, epochs=1)
    trainer.save(tmp_path / "run.ckpt")
    resumed = Trainer.load(tmp_path / "run.ckpt")
    for each in trainer, resumed:
        each.fit(X, Y, epochs=1)
    assert resumed.net == trainer.net
    sweep = mlpfit.fit_many(net, X, Y, seeds=[0, 1], epochs=2)
    jax.tree.map(close, sweep[0].norms, trainer.net.norms)
    with pytest.raises(InputError, match=r"layers\[0\] has norm 'layer'"):
        sweep.ensemble()


def test_an_ensemble_has_longer_links():
    layers = [Dense(5, "sin"), Dense(3, residual=2), 2]
    sweep = mlpfit.fit_many([3, *layers], X, Y, seeds=[0, 1], epochs=0)
    close(sweep.ensemble().predict(X), sweep.predict(X).mean(0))


def test_the_summary_counts_what_flax_does(variables, net):
    assert f"{optax.tree.size(variables)} parameters" in net.summary()
    assert "residual=2, norm=rms" in net.summary()


@pytest.mark.parametrize(
    ("layer", "version"),
    [
        (Dense(3, residual=1), 1),
        (Dense(3, residual=2), 2),
        (Dense(3, "sin"), 2),
        (Dense(3, norm="rms"), 2),
        (Dense(3, pre_norm="layer"), 2),
    ],
)
def test_a_file_has_version_2_only_if_it_needs_it(layer, version):
    net = random_net([3, 3, layer])
    data = json.loads(json.dumps(net.to_json()))
    assert data["mlpfit"]["version"] == version
    assert "layers" not in data
    assert Net.from_json(data) == net
    assert (data["dense"][1]["residual"] is True) == (version == 1)


def test_a_key_called_norm_in_a_layer_is_still_someone_elses():
    data = {"sizes": [1, 1], "layers": [{"w": [2], "b": [0], "norm": 2.0}]}
    assert Net.from_json(data).to_json() == data
    data["layers"][0]["norm"] = "layer"
    with pytest.warns(UserWarning, match=r"layers\[0\].norm is kept, but has no effect"):
        assert Net.from_json(data).predict([3]) == 6


@pytest.mark.parametrize(
    ("norms", "message"),
    [
        ([], "mlpfit.norms has 0 entries"),
        ([{"post": {}}], "under 'post'"),
        ([{"norm": "layer"}], "must have objects"),
        ([{"norm": {"name": "batch", "gain": [1, 1]}}], r"norms\[0\].norm is 'batch'"),
        ([{"norm": {"name": "layer", "gain": [1, 1]}}], "needs 'offset'"),
        ([{"pre_norm": {"name": "rms", "gain": [1, 1]}}], "has 2 numbers, but the sizes need 1"),
        ([{"norm": {"name": "rms", "gain": [1, 1], "offset": [1, 0]}}], "offset is not all zeros"),
        ([{"norm": {"name": "rms", "gain": [1, 1], "epsilon": 0}}], "epsilon is 0"),
    ],
)
def test_faults_in_stored_norms_are_placed(norms, message):
    entry = {"activation": "linear", "w": [1, 2], "b": [0, 0]}
    with pytest.raises(InputError, match=message):
        Net.from_json({"sizes": [1, 2], "dense": [entry], "mlpfit": {"version": 2, "norms": norms}})


def test_the_plain_form_cannot_have_norms():
    data = random_net([2, Dense(2, norm="rms")]).to_json()
    data["layers"] = data.pop("dense")
    with pytest.raises(InputError, match="readers of 'layers' would ignore it"):
        Net.from_json(data)


def without_norms(net):
    return mlpfit.init([3, *(replace(layer, norm=None) for layer in net.layers)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: Dense(3, norm="layre"), "Did you mean 'layer'"),
        (lambda net: Dense(3, norm=True), "Accepted: layer, rms"),
        (lambda net: Dense(3, residual=-1), "number of layers"),
        (lambda net: Dense(3, residual=1.5), "number of layers"),
        (lambda net: mlpfit.init([3, 3, Dense(3, residual=3)]), "can span at most 2"),
        (
            lambda net: mlpfit.init([5, 4, 8, Dense(5, residual=2)]),
            r"the 4 inputs of layers\[1\] and its 5 units.*Give it 4 units, or residual=3",
        ),
        (
            lambda net: Net(LAYERS, net.weights, norms=[{}] * 4),
            r"needs a dict with the keys \['norm'\]",
        ),
        (
            lambda net: Net(LAYERS[:1], net.weights[:1], norms=[{"norm": ([1], [0])}]),
            r"need \(6,\)",
        ),
        (lambda net: net.with_weights(without_norms(net)), r"layers\[0\] has the norms"),
        (lambda net: mlpfit.polyak(without_norms(net), net, tau=1), r"layers\[0\] has the norms"),
        (
            lambda net: mlpfit.polyak(
                *(mlpfit.init([1, Dense(2, norm=n)]) for n in ("rms", "layer")), tau=1
            ),
            "{'norm': 'rms'} in target and {'norm': 'layer'} in online",
        ),
        (lambda net: Net(LAYERS, jax.tree.map(abs, net.weights)), "Pass norms=net.norms"),
        (lambda net: Net.from_flax(net.to_flax().params), "hold 4 norms.*Give layers="),
    ],
)
def test_misfits_say_what_would_fit(net, call, message):
    with pytest.raises(InputError, match=message):
        call(net)


def test_flax_variables_of_another_kind_of_norm_are_refused():
    dense, norm = {"kernel": np.ones((2, 2))}, {"scale": np.ones(2), "bias": np.zeros(2)}
    for name, message in ("BatchNorm_0", "'BatchNorm_0'"), ("LayerNorm_0", "has norm 'rms'"):
        with pytest.raises(InputError, match=message):
            Net.from_flax({"Dense_0": dense, name: norm}, layers=[Dense(2, norm="rms")])
