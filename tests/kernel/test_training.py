"""Training on the kernel against training on XLA, and what has to be left to XLA."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mlpfit
from helpers import close, numbers, regression
from kernel.stacks import INSTRUCTION_SETS, needs_kernel
from mlpfit import Dense, Trainer
from mlpfit.core import learner
from mlpfit.kernel.xla import FORWARD

pytestmark = [needs_kernel, pytest.mark.usefixtures("on_cpu")]
X, Y = regression(50)
NET = mlpfit.init([3, Dense(5, "tanh", dropout=0.25), 1], seed=0)


@pytest.fixture(autouse=True)
def best_kernel(monkeypatch):
    monkeypatch.delenv("MLPFIT_KERNEL", raising=False)


@pytest.fixture
def on_and_off(monkeypatch):
    """Calls a function with the kernel and then without it, and gives both results."""

    def call(function):
        on = function()
        with monkeypatch.context() as patch:
            patch.setenv("MLPFIT_KERNEL", "xla")
            return on, function()

    return call


def weights_of(trainer):
    return np.concatenate(jax.tree.leaves(trainer.model), axis=None)


LAST_LAYERS = {
    "softmax": (Dense(3, "softmax"), "categorical_crossentropy"),
    "sigmoid that drops": (Dense(3, "sigmoid", dropout=0.2), "binary_crossentropy"),
    "linear with a link": (Dense(3, residual=True), "binary_crossentropy"),
}


@pytest.mark.parametrize("name", LAST_LAYERS)
def test_a_fit_with_dropout_validation_and_layer_options(name, on_and_off):
    last, loss = LAST_LAYERS[name]
    frozen = Dense(6, "gelu", trainable=False, dropout=0.3)
    net = mlpfit.init([3, frozen, Dense(3, "elu", kernel_regularizer="l2"), last], seed=0)

    def fit():
        trainer = Trainer(net, loss=loss, optimizer="sgd", lr=0.3, clip_norm=0.5, seed=0)
        trainer.fit(X, np.eye(3)[X.argmax(1)], epochs=3, batch_size=16, validation_split=0.2)
        return trainer

    on, off = on_and_off(fit)
    assert (on.kernel, off.kernel) == (INSTRUCTION_SETS[0], "xla")
    close(numbers(on.net), numbers(off.net))
    close(on.history["val_loss"], off.history["val_loss"])


def test_every_way_of_training_calls_the_kernel(monkeypatch):
    calls, ffi_call = [], jax.ffi.ffi_call
    monkeypatch.setattr(
        jax.ffi, "ffi_call", lambda name, *rest: calls.append(name) or ffi_call(name, *rest)
    )

    def loss(y, predicted):  # A function of its own, so that no other test has traced these.
        return ((y - predicted) ** 2)[:, 0]

    trainer = Trainer(NET, loss=loss)
    for train in [
        lambda: trainer.fit(X, Y, epochs=1),
        lambda: trainer.step(X, Y),
        lambda: trainer.step_many(X[None], Y[None]),
        lambda: trainer.evaluate(X, Y),
        lambda: mlpfit.fit_many(NET, X, Y, loss=loss, epochs=1, batch_size=7),
        lambda: mlpfit.fit_many(NET, X, Y, loss=loss, epochs=1, seeds=[0, 1], timeout=100),
    ]:
        calls.clear()
        train()
        assert FORWARD in calls


def through_a_critic(models, batch, context, key):
    action = models["actor"](batch["x"].reshape(5, 10, 3), key=key)
    critic = jax.lax.stop_gradient(models["critic"])
    unused = models["critic"](action).mean()
    return -critic(action).mean() + models["critic"](action[0, 0]).sum(), {"unused": unused}


def with_a_gradient_penalty(models, batch, context, key):
    slopes = jax.grad(lambda x: models["actor"](x).sum())(batch["x"])
    return (slopes**2).mean() + (models["actor"](batch["x"]) ** 2).mean()


def with_forward_and_second_derivatives(models, batch, context, key):
    curvature = jax.vmap(jax.hessian(lambda row: models["actor"](row)[0]))(batch["x"])
    return (curvature**2).mean() + jax.jvp(models["actor"], (X,), (X,))[1].mean()


def under_other_transformations(models, batch, context, key):
    actor = models["actor"]
    pair = jax.tree.map(lambda w: jnp.stack([w, -2 * w]), actor)
    mapped = jax.vmap(lambda model: model(batch["x"]))(pair)
    scanned = jax.lax.map(jax.checkpoint(lambda row: actor(row)), batch["x"])
    return (mapped**2).mean() + (scanned * jax.jit(lambda x: actor(x))(batch["x"])).mean()


def through_the_pure_core(models, batch, context, key):
    inner = learner(optimizer="sgd", lr=0.1)
    state, _ = inner.step(inner.init(models["actor"], key), {"x": batch["x"], "y": Y})
    return (state.model(batch["x"]) ** 2).mean()


def with_what_only_flax_takes(models, batch, context, key):
    actor = models["actor"]
    halved = jax.tree.map(lambda w: w.astype(jnp.float16), actor)
    other_key = jax.random.key(0, impl="rbg")
    return halved(X).mean() + actor(X, key=other_key).mean() + actor(X[:0]).sum()


def with_a_link_that_broadcasts(models, batch, context, key):
    hidden, last = models["actor"].layers
    linked = replace(models["actor"], layers=(hidden, replace(last, residual=True)))
    return (linked(batch["x"]) ** 2).mean()


def with_a_raw_key(models, batch, context, key):
    return (models["actor"](batch["x"], key=jax.random.PRNGKey(3)) ** 2).mean()


@pytest.mark.parametrize(
    ("objective", "uses_kernel"),
    [
        (through_a_critic, True),
        (with_a_gradient_penalty, True),
        (through_the_pure_core, True),
        (with_a_raw_key, True),
        (with_forward_and_second_derivatives, False),
        (under_other_transformations, True),
        (with_what_only_flax_takes, False),
        (with_a_link_that_broadcasts, False),
    ],
)
def test_objectives(objective, uses_kernel, on_and_off):
    nets = {"actor": NET, "critic": mlpfit.init([1, Dense(4, "swish"), 1], seed=1)}

    def step():
        trainer = Trainer(nets, objective=objective, optimizer="sgd", lr=0.5, seed=0)
        before = weights_of(trainer)
        trainer.step({"x": X})
        assert np.abs(weights_of(trainer) - before).max() > 0.01
        return trainer

    on, off = on_and_off(step)
    assert on.kernel == (INSTRUCTION_SETS[0] if uses_kernel else "xla")
    close(weights_of(on), weights_of(off))


def test_updates_that_broadcast(on_and_off):
    def update(grads, state, params):
        return jax.tree.map(lambda g: -0.1 * g if g.ndim == 2 else 0.5, grads), state

    optimizer = optax.GradientTransformation(lambda params: (), update)

    def step():
        trainer = Trainer(NET, optimizer=optimizer, seed=0)
        trainer.step(X, Y)
        return weights_of(trainer)

    close(*on_and_off(step))


def test_a_huge_batch_is_left_to_xla_for_its_own_trainer_only(caplog):
    net = mlpfit.init([1, *[Dense(1, "tanh")] * 8, 1], seed=0)
    huge, other = Trainer(net), Trainer(net)
    x = np.zeros((200_000, 1), np.float32)
    with caplog.at_level(logging.INFO, "mlpfit"):
        huge.step(x, x)
    huge.evaluate(x[:9], x[:9])
    assert (huge.kernel, other.kernel) == ("xla", INSTRUCTION_SETS[0])
    assert "memory" in caplog.text
    huge.step(x[:9], x[:9])
    assert huge.kernel == INSTRUCTION_SETS[0]


def test_a_line_search(on_and_off):
    def step():
        trainer = Trainer(NET, optimizer=optax.lbfgs(), seed=0)
        trainer.step(X, Y)
        return weights_of(trainer)

    close(*on_and_off(step), 1e-4)


@pytest.mark.parametrize(
    ("setting", "value"), [(jax.enable_x64, True), (jax.threefry_partitionable, False)]
)
def test_dropout_is_the_same_under_settings_that_change_its_masks(setting, value, on_and_off):
    def step():
        trainer = Trainer(NET, optimizer="sgd", lr=0.5, seed=0)
        trainer.step(X, Y)
        return weights_of(trainer)

    with setting(value):
        close(*on_and_off(step))


def test_trainers_in_threads_share_nothing():
    x, y = regression(2048, 64)
    net = mlpfit.init([64, 128, 128, 1], seed=0)

    def fit(seed):
        trainer = Trainer(net, seed=seed)
        trainer.fit(x, y, epochs=3)
        return numbers(trainer.net).tobytes()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(fit, range(6))) == list(map(fit, range(6)))


def test_a_checkpoint_moves_between_the_kernel_and_xla(tmp_path, on_and_off):
    trainer = Trainer(NET, seed=0)
    trainer.step(X, Y)
    trainer.save(tmp_path / "run.ckpt")

    def resume():
        resumed = Trainer.load(tmp_path / "run.ckpt")
        resumed.step(X, Y)
        return weights_of(resumed)

    on, off = on_and_off(resume)
    trainer.step(X, Y)
    assert on.tobytes() == weights_of(trainer).tobytes()
    close(on, off)


@pytest.mark.parametrize(
    ("layer", "options", "reason"),
    [
        (Dense(5, "softmax"), {}, "softmax"),
        (Dense(5), {"precision": "bfloat16"}, "bfloat16"),
        (Dense(5), {"devices": "cpu"}, "one CPU device"),
    ],
)
def test_what_is_left_to_xla_says_so_and_why(layer, options, reason, caplog):
    with caplog.at_level(logging.INFO, "mlpfit"):
        assert Trainer(mlpfit.init([3, layer, 1]), **options).kernel == "xla"
    assert reason in caplog.text


def test_a_tree_takes_the_kernel_for_the_nets_that_suit_it(on_and_off):
    nets = [NET, mlpfit.init([3, replace(NET.layers[0], activation="softmax"), 1], seed=0)]

    def objective(models, batch, context, key):
        return (models[0](batch["x"]) * models[1](batch["x"])).mean()

    def step():
        trainer = Trainer(nets, objective=objective, optimizer="sgd", lr=1)
        trainer.step({"x": X})
        return trainer

    on, off = on_and_off(step)
    assert on.kernel == INSTRUCTION_SETS[0]
    close(weights_of(on), weights_of(off))
