"""JAX would hang in a fork of a process that had started it, whoever had."""

import sys

import pytest

from helpers import python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the forks are told apart as on Linux"),
]

START = """
    import os, signal, jax, numpy as np
    x = np.random.default_rng(0).normal(size=(40, 3))
    def in_a_fork(work):
        if os.fork() == 0:
            signal.alarm(60)  # So that a child which hangs ends by itself.
            try:
                work()
                print("worked", flush=True)
            except RuntimeError as error:
                print("refused" if "spawn" in str(error) else repr(error), flush=True)
            finally:
                os._exit(0)
        os.wait()
"""


def test_only_forks_after_jax_has_started_are_refused_wherever_mlpfit_is_imported():
    code = """
    def train():
        import mlpfit
        mlpfit.fit_net(mlpfit.init([3, 5, 1]), x, x[:, 0], lr=0.1, epochs=1)
    def start_jax_and_train():
        jax.devices()
        train()
    def import_and_fork():
        from mlpfit import fit_net
        in_a_fork(start_jax_and_train)
        assert jax.config.jax_num_cpu_devices == -1
        jax.devices()
        in_a_fork(train)
    in_a_fork(start_jax_and_train)
    in_a_fork(import_and_fork)
    jax.devices()
    in_a_fork(lambda: in_a_fork(train))
    """
    before_jax, after_import, grandchild = "worked", "worked refused worked", "refused worked"
    assert python(START + code).split() == f"{before_jax} {after_import} {grandchild}".split()


def test_every_way_to_give_jax_work_is_refused():
    code = """
    import mlpfit
    from mlpfit.sklearn import MLPRegressor
    net, y, key = mlpfit.init([3, 5, 1]), x[:, 0], jax.random.key(0)
    trainer, model, learner = mlpfit.Trainer(net), net.to_flax(), mlpfit.core.learner()
    state = learner.init(model, key)
    for work in [
        lambda: mlpfit.Trainer(net),
        lambda: trainer.fit(x, y, epochs=1),
        lambda: trainer.step(x, y),
        lambda: trainer.evaluate(x, y),
        lambda: trainer.model,
        lambda: mlpfit.fit_many(net, x, y, epochs=1),
        lambda: mlpfit.fit_table({"x": x[:, 1], "y": y}, "y", seed=0),
        lambda: MLPRegressor().fit(x, y),
        lambda: MLPRegressor().partial_fit(x, y),
        net.to_flax,
        lambda: model(x),
        lambda: model.reinit(key),
        lambda: learner.init(model, key),
        lambda: learner.step(state, {"x": x, "y": y}),
    ]:
        in_a_fork(work)
    """
    assert python(START + code).split() == ["refused"] * 14
