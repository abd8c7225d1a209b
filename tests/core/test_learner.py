from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import mlpfit
from helpers import close, in_batches, numbers, regression, sgd_by_hand
from mlpfit import Dense, InputError, Net
from mlpfit.core import learner, loops, update
from mlpfit.core.loops import Loop
from mlpfit.core.rule import UpdateRule

X, Y = regression(40)
NET = mlpfit.init([3, 5, 1], seed=0)
KEY = jax.random.key(0)
BATCHES = {"x": X.reshape(4, 10, 3), "y": Y.reshape(4, 10)}


def test_under_jit_scan_and_vmap_with_a_traced_rate():
    def train(lr):
        sgd = learner(optimizer="sgd", lr=lr)
        return jax.lax.scan(sgd.step, sgd.init(NET.to_flax(), KEY), BATCHES)

    states, info = jax.jit(jax.vmap(train))(jnp.array([0.01, 0.2]))
    assert (info.loss.shape, info.residuals.shape, info.finite.all()) == ((2, 4), (2, 4, 10), True)
    for i, lr in enumerate([0.01, 0.2]):
        net = Net.from_flax(jax.tree.map(lambda leaf, i=i: leaf[i], states.model))
        close(numbers(net), sgd_by_hand(NET, in_batches(10, X, Y), lr))


def test_training_can_be_differentiated_by_its_rate():
    def loss_after(lr):
        sgd = learner(optimizer="sgd", lr=lr)
        start = sgd.init(Net([Dense(1, use_bias=False)], [([[1]], [0])]).to_flax(), KEY)
        return sgd.step(start, {"x": [[1.0]], "y": [0.0]})[0].model([1.0])[0]

    close(jax.grad(loss_after)(0.1), -2)


@pytest.mark.parametrize(
    "batch",
    [{"y": np.full(40, np.nan)}, {"action": np.full(40, -1)}, {"action": np.full(40, 1)}],
    ids=["NaN", "negative action", "large action"],
)
def test_bad_values_are_reported_as_not_finite(batch):
    adam = learner()
    _, info = jax.jit(adam.step)(adam.init(NET.to_flax(), KEY), {"x": X, "y": Y} | batch)
    assert not info.finite


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": X}, "y is missing"),
        ({"x": X, "y": Y[:5]}, "rows"),
        ({"x": X, "y": X}, r"must be \(rows, 1\)"),
        ({"x": X, "y": Y, "weights": Y}, "weights"),
    ],
)
def test_bad_shapes_raise_while_tracing(batch, message):
    with pytest.raises(InputError, match=message):
        jax.jit(learner().step)(learner().init(NET.to_flax(), KEY), batch)


def looped(loop, rows, precision="highest"):
    rule = UpdateRule.of({"precision": precision})
    model = mlpfit.init([3, Dense(5, "relu", dropout=0.2), 1], seed=0).to_flax()
    train = jax.jit(partial(loops.train, loop=loop))
    return train, (
        rule,
        update.start(rule, model, np.uint32([1, 2])),
        BATCHES,
        np.int32(rows),
        None,
    )


def test_all_loops_agree_and_empty_steps_change_nothing():
    kinds = Loop(), Loop(unroll=2), Loop(fixed=True)
    plain, *others = [train(*args) for train, args in (looped(k, [10, 9, 7, 0]) for k in kinds)]
    assert int(plain[0].step) == 3
    for other in others:
        jax.tree.map(close, other, plain)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(("precision", "marker"), [("highest", "HIGHEST"), ("bfloat16", "bf16")])
def test_the_fixed_loop_lowers_for_accelerators(platform, precision, marker):
    train, arguments = looped(Loop(fixed=True, unroll=2), [10] * 4, precision=precision)
    text = jax.export.export(train, platforms=[platform])(*arguments).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert any(marker in line for line in products)
    assert precision != "highest" or all(marker in line for line in products)
    assert "stablehlo.case" not in text  # A branch would make a GPU wait for its host.


@pytest.mark.parametrize(("fixed", "loop"), [(True, "scan"), (False, "while")])
def test_the_loop_has_the_length_it_claims_and_does_not_check_finiteness(fixed, loop):
    train, arguments = looped(Loop(fixed), [10] * 4)
    (call,) = jax.make_jaxpr(train)(*arguments).eqns
    steps = {step.primitive.name: step for step in call.params["jaxpr"].eqns}
    assert steps.keys() & {"scan", "while"} == {loop}
    assert "is_finite" not in str(call)


def operations_in_a_step(layer, **options):
    sgd = learner(optimizer="sgd", **options)
    state = sgd.init(mlpfit.init([3, Dense(3, **layer), 1], seed=0).to_flax(), KEY)
    return jax.jit(sgd.step).lower(state, {"x": X, "y": Y}).as_text().count("stablehlo.")


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ({"dropout": 0.1}, {}),
        ({"residual": True}, {}),
        ({"lr_scale": 0.5}, {}),
        ({"kernel_regularizer": "l2"}, {}),
        ({"bias_constraint": "non_neg"}, {}),
        ({}, {"clip_norm": 1.0}),
    ],
    ids=str,
)
def test_an_option_adds_to_the_step_only_if_it_is_used(layer, options, monkeypatch):
    monkeypatch.setenv("MLPFIT_KERNEL", "xla")  # Or the layers would be one operation.
    assert operations_in_a_step({}) < operations_in_a_step(layer, **options)


def test_each_of_some_stacked_models_has_its_own_constraints():
    layer = mlpfit.Dense(4, kernel_constraint="unit_norm", bias_constraint="unit_norm")
    template = mlpfit.init([3, layer]).to_flax()
    stacked = jax.vmap(template.reinit)(jax.random.split(jax.random.key(0), 5))
    learner = mlpfit.core.learner(
        objective=lambda models, batch, *_: jax.vmap(lambda model: model(batch["x"]))(models).sum()
    )
    state, _ = jax.jit(learner.step)(learner.init(stacked, jax.random.key(0)), {"x": X})
    params = state.model.params["Dense_0"]
    close(np.linalg.norm(params["kernel"], axis=1), np.ones((5, 4)), 1e-4)
    close(np.linalg.norm(params["bias"], axis=1), np.ones(5), 1e-4)
    with pytest.raises(mlpfit.InputError, match="stacked by vmap"):
        stacked(X)


def test_flax_serializes_a_state():
    learner = mlpfit.core.learner()
    fresh = learner.init(NET.to_flax(), jax.random.key(0))
    state, _ = jax.jit(learner.step)(fresh, {"x": X, "y": Y})
    back = serialization.from_bytes(fresh, serialization.to_bytes(state))
    jax.tree.map(np.testing.assert_array_equal, back, state)
    assert mlpfit.Net.from_flax(back.model) != NET
