"""How the engine is driven: what each compiled call is given, and how many calls there are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mlpfit
from helpers import close, regression
from mlpfit import Trainer, init
from mlpfit.core import weights
from mlpfit.training import programs
from mlpfit.training.feed import schedule

NET = init([3, 5, 1], seed=0)
X, Y = regression(100)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [24]),
        ({"log": str, "target_loss": 0}, [24]),
        ({"callback": id, "callback_every": 4}, [16, 8]),
        ({"validation_data": (X, Y), "patience": 9}, [24]),
        ({"validation_data": (X, Y), "callback": id, "callback_every": 4}, [16, 8]),
    ],
)
def test_a_call_runs_on_across_epochs_unless_the_net_is_needed(options, steps, calls, on_cpu):
    Trainer(NET).fit(X, Y, epochs=6, batch_size=32, **options)
    assert [call.steps for call in calls] == steps


@pytest.mark.parametrize(
    "sizes", [[4000, 1], [3, 1500, 1500, 1]], ids=["wide rows", "many weights"]
)
def test_a_chunk_is_bounded_in_bytes_and_in_work(sizes, calls, on_cpu):
    def objective(model, batch, *_):  # Under a loss, the kernel's chunks hold no rows.
        return model(batch["x"]).mean()

    x, _ = regression(64, sizes[0])
    trainer = Trainer(init(sizes, seed=0), objective=objective, optimizer="sgd", lr=0)
    trainer.fit({"x": x}, epochs=40, batch_size=64)
    flops_a_step = 6 * 64 * np.dot(sizes[:-1], sizes[1:])
    assert len(calls) > 1
    for call in calls:
        assert sum(array.nbytes for array in call.batches.values()) <= schedule.CPU_BYTES
        assert call.steps * flops_a_step <= schedule.CPU_FLOPS


def test_the_state_of_a_deep_net_travels_as_a_few_arrays(calls):
    Trainer(init([3, *[4] * 10, 1])).fit(X, Y, epochs=1)
    assert len(jax.tree.leaves(calls[0].engine.state)) <= 6


@pytest.mark.parametrize(("width", "arrays"), [(4, 3), (200, 13)])
def test_only_a_small_net_is_updated_as_one_vector(width, arrays):
    state = mlpfit.core.learner().init(init([3, width, width, 1]).to_flax(), jax.random.key(0))
    assert len(jax.tree.leaves(state.opt_state)) == arrays


def test_a_short_batch_is_padded_with_real_rows(calls, either_path):
    def ratio(y, predicted):  # A row of zeros would give NaN, and so would its masked gradient.
        return (predicted / y)[:, 0] ** 2

    trainer = Trainer(NET, loss=ratio, lr=0)
    close(
        trainer.fit(X, Y + 2, epochs=1, batch_size=64)["loss"],
        [ratio(Y + 2, NET.predict(X)).mean()],
    )
    assert calls[0].batches["x"].shape[1] == 64


def test_one_program_serves_any_number_of_epochs(calls, either_path):
    for epochs in 1, 2, 5, 30, 300:
        Trainer(NET).fit(X, Y, epochs=epochs, batch_size=32)
    lengths = {len(call.batches["x"]) for call in calls}
    assert lengths == ({256} if calls[0].engine.placement.accelerated else {1024})


@pytest.mark.parametrize(("path", "compiles"), [("on_cpu", False), ("as_gpu", True)])
def test_only_an_accelerator_compiles_to_predict(path, compiles, compilations, request):
    request.getfixturevalue(path)
    trainer, (x, _) = Trainer(init([210, 300, 2], seed=0)), regression(2000, 210)
    compilations.clear()
    for rows in x[0], x[0].tolist(), x[:100]:
        np.testing.assert_array_equal(trainer.predict(rows), trainer.net.predict(rows))
    assert not compilations
    trainer.predict(x)
    assert bool(compilations) == compiles


def test_every_way_of_training_compiles_the_one_update(monkeypatch):
    traced, updated = [], weights.Trainee.updated
    monkeypatch.setattr(
        weights.Trainee, "updated", lambda *given: traced.append(1) or updated(*given)
    )
    monkeypatch.setattr(programs, "_shared", programs.Programs)  # So that all is traced anew.
    net = init([3, 2, 1], seed=0)
    learner, batch = mlpfit.core.learner(), {"x": jnp.asarray(X), "y": jnp.asarray(Y)}
    for train in [
        lambda: mlpfit.fit_net(net, X, Y, lr=0.1, epochs=1),
        lambda: Trainer(net, devices="cpu").fit(X, Y, epochs=1),
        lambda: Trainer(net).step(X, Y),
        lambda: Trainer(net).step_many(X[None], Y[None]),
        lambda: mlpfit.fit_many(net, X, Y, seeds=[0, 1], epochs=1, timeout=60),
        lambda: learner.step(learner.init(net.to_flax(), jax.random.key(0)), batch),
    ]:
        traced.clear()
        train()
        assert traced
