from itertools import pairwise

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mlpfit
from helpers import close, numbers, regression
from mlpfit import Dense, InputError, Net

X, _ = regression()
NET = mlpfit.init([3, Dense(3, "tanh", residual=True), Dense(4, use_bias=False), 2], seed=0)


def test_a_model_is_the_same_function_and_comes_back_whole():
    model = NET.to_flax()
    close(model(X), NET.predict(X))
    close(model.module.apply({"params": model.params}, X), NET.predict(X))
    assert model.params["Dense_1"]["kernel"].shape == (3, 4)
    assert Net.from_flax(model) == NET


def test_a_model_compiles_on_its_architecture_alone(compilations):
    apply = jax.jit(lambda model, x: model(x))
    for seed in range(3):
        apply(mlpfit.init([3, 5, 1], seed=seed).to_flax(), X)
    assert len(compilations) == 1


def test_gradients_reach_the_inputs():
    net = mlpfit.init([3, Dense(4), 1], seed=0)
    slope = np.linalg.multi_dot([kernel for kernel, _ in net.weights])[:, 0]
    close(jax.grad(lambda x: net.to_flax()(x)[0])(X[0]), slope)


def test_from_flax_orders_layers_by_number():
    class Deep(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(11):
                x = nn.relu(nn.Dense(3, bias_init=nn.initializers.ones, precision="highest")(x))
            return nn.Dense(2, precision="highest")(x)

    variables = jax.jit(Deep().init)(jax.random.key(0), X)
    close(Net.from_flax(variables).predict(X), Deep().apply(variables, X))


@pytest.mark.parametrize(
    ("names", "extra", "message"),
    [(["body", "head"], {}, "order"), (["Dense_0"], {"LayerNorm_0": {"scale": 1}}, "LayerNorm_0")],
)
def test_from_flax_guesses_nothing(names, extra, message):
    params = {name: {"kernel": np.eye(2)} for name in names} | extra
    with pytest.raises(InputError, match=message):
        Net.from_flax({"params": params})


def test_dropout_needs_a_key_and_keeps_the_mean():
    model = Net([Dense(1, dropout=0.25)], [([[1]], [0])]).to_flax()
    x = jnp.ones((20_000, 1))
    dropped = np.asarray(model(x, key=jax.random.key(0)))
    assert (model(x) == 1).all()
    close(np.unique(dropped), [0, 4 / 3])
    close(dropped.mean(), 1, 0.01)


def test_reinit_maps_over_keys():
    models = jax.jit(jax.vmap(NET.to_flax().reinit))(jax.random.split(jax.random.key(0), 3))
    outputs = jax.vmap(lambda model: model(X))(models)
    assert outputs.shape == (3, 100, 2)
    assert all((a != b).any() for a, b in pairwise(outputs))


def test_orthogonal_reinit_under_two_vmaps_is_uniform_and_does_without_lapack():
    """A batch of its decompositions hangs on a CPU, but only in a race."""
    layers = [Dense(units, kernel_initializer="orthogonal") for units in (40, 35)]
    model, keys = mlpfit.init([3, *layers]).to_flax(), jax.random.split(jax.random.key(0), (2, 200))
    lowered = jax.jit(jax.vmap(jax.vmap(model.reinit))).lower(keys)
    assert "lapack" not in lowered.as_text()
    params = lowered.compile()(keys).params
    wide, tall = (np.float64(params[name]["kernel"]) for name in ("Dense_0", "Dense_1"))
    for q in wide.mT.reshape(400, 40, 3), tall.reshape(400, 40, 35):
        assert abs(q.mT @ q - np.eye(q.shape[2])).max() < 3e-6
        # Each entry is one coordinate of a uniform unit vector: of mean 0 and variance 1 / 40.
        assert abs(q.mean(0)).max() * np.sqrt(40 * 400) < 5
        assert abs(40 * q.var(0) - 1).max() < 0.35


def test_polyak_on_a_tree_of_models_compiles_once_for_any_tau(compilations):
    nets = [mlpfit.init([3, 7, 5, 1], seed=seed) for seed in (0, 1)]
    target, online = ({"critics": [net.to_flax()] * 2} for net in nets)
    compilations.clear()
    for tau in 0.25, 0.5:
        mixed = mlpfit.polyak(target, online, tau=tau)["critics"][1]
        close(numbers(mlpfit.Net.from_flax(mixed)), numbers(mlpfit.polyak(*nets, tau=tau)))
    assert len(compilations) == 1


def test_a_models_scaling_is_no_leaf_for_an_optimizer_to_move():
    net = mlpfit.init([3, 1]).with_scaling(1, 2, clip=3)
    model, x = net.to_flax(), np.float32([[9, 1, 2]])
    assert [leaf.shape for leaf in jax.tree.leaves(model)] == [(1,), (3, 1)]
    close(model.module.apply({"params": model.params}, x), net.predict(x))


def test_polyak_keeps_a_dicts_order_and_says_where_models_differ():
    net = mlpfit.init([3, 1])
    tree = {"z": net.to_flax(), "a": jnp.ones(2)}
    assert list(mlpfit.polyak(tree, tree, tau=0.5)) == ["z", "a"]
    for other, message in (net.with_scaling(1, 2), "differently"), (mlpfit.init([2, 1]), "shape"):
        with pytest.raises(InputError, match=rf"target\['z'\].*{message}"):
            mlpfit.polyak(tree, tree | {"z": other.to_flax()}, tau=0.5)
