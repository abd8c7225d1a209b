"""A caller's JAX settings change no result, and are theirs again in their own callbacks."""

from contextlib import ExitStack, contextmanager

import jax
import numpy as np
import pytest

import mlpfit
from helpers import regression
from mlpfit import Dense, DivergedError, Trainer, init

NET = init([3, Dense(8, "relu", dropout=0.25), 1], seed=0)
X, Y = regression(64)


@contextmanager
def odd_settings():
    with ExitStack() as stack:
        stack.enter_context(jax.set_mesh(jax.make_mesh((4,), ("rows",))))
        stack.enter_context(jax.enable_x64(True))
        stack.enter_context(jax.threefry_partitionable(False))
        stack.enter_context(jax.default_prng_impl("rbg"))
        stack.enter_context(jax.numpy_dtype_promotion("strict"))
        stack.enter_context(jax.debug_nans(True))
        stack.enter_context(jax.debug_infs(True))
        stack.enter_context(jax.transfer_guard("disallow_explicit"))
        yield


def noisy(model, batch, context, key):
    noise = jax.random.normal(key, (len(batch["x"]), 1))
    return ((model(batch["x"], key=key) + noise * context - batch["y"]) ** 2).mean() * batch["n"][0]


def everything(tmp_path):
    trainer = Trainer(NET, metrics=["r2"], seed=0)
    history = trainer.fit(X, Y, epochs=2, validation_split=0.25, patience=1, scale="standard")
    trainer.save(tmp_path / "run.ckpt")
    resumed = Trainer.load(tmp_path / "run.ckpt")
    resumed.step(X, Y)
    agent = Trainer(NET, objective=noisy, seed=0)
    agent.step({"x": X, "y": Y, "n": np.ones(64, int)}, context=0.1)
    assert trainer.model.sizes == agent.model.sizes == NET.to_flax().sizes
    with pytest.raises(DivergedError):
        Trainer(NET, metrics=["r2"], seed=0).step(X * 1e30, Y)
    return history, trainer.evaluate(X, Y), resumed.net, agent.net


def test_a_trainer_gives_the_same_bytes(tmp_path):
    expected = everything(tmp_path)
    with odd_settings():
        assert everything(tmp_path) == expected


def test_a_guard_that_is_set_for_the_whole_process_is_set_aside_too():
    jax.config.update("jax_transfer_guard", "disallow_explicit")
    try:
        assert mlpfit.fit_many(NET, X, Y, epochs=1, metrics=["r2"])[0] != NET
    finally:
        jax.config.update("jax_transfer_guard", None)


def test_a_callback_has_the_callers_settings():
    seen = []

    def callback(status):
        seen.append((jax.enable_x64.value, jax.sharding.get_mesh().axis_names))

    with odd_settings():
        Trainer(NET, metrics=["r2"]).fit(X, Y, epochs=1, callback=callback)
        mlpfit.fit_many(NET, X, Y, epochs=1, metrics=["r2"], callback=callback)
    assert seen == [(True, ("rows",))] * 2


def test_the_pure_core_draws_the_same_masks_and_weights():
    def run():
        key, learner = jax.random.key(0, impl="threefry2x32"), mlpfit.core.learner(optimizer="sgd")
        state = learner.init(NET.to_flax().reinit(key), key)
        state, _ = jax.jit(learner.step)(state, {"x": X, "y": Y})
        return np.asarray(state.model(X, key=key))

    expected = run()
    with (
        jax.enable_x64(True),
        jax.threefry_partitionable(False),
        jax.numpy_dtype_promotion("strict"),
    ):
        np.testing.assert_allclose(run(), expected, atol=1e-6)
