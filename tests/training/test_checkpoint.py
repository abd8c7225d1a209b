import collections

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mlpfit
from helpers import close, numbers, python, regression
from mlpfit import Dense, InputError, Trainer, init

X, Y = regression(50)
NET = init([3, Dense(8, "relu", dropout=0.3), 1], seed=0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


def test_resuming_in_a_new_process_gives_the_same_bytes(tmp_path, path, on_cpu):
    half, whole = (Trainer(NET, lr=optax.linear_schedule(0.1, 0, 50), seed=0) for _ in "ab")
    half.fit(X, Y, epochs=5, batch_size=16)
    half.save(path)
    whole.fit(X, Y, epochs=10, batch_size=16)
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    code = """
        import mlpfit, numpy, optax, jax
        schedule = optax.linear_schedule(0.1, 0, 50)
        trainer = mlpfit.Trainer.load("run.ckpt", lr=schedule, devices=jax.devices("cpu")[0])
        trainer.fit(**numpy.load("data.npz"), epochs=5, batch_size=16)
        trainer.net.save("net.json")
    """
    python(code, cwd=tmp_path)
    assert mlpfit.load(tmp_path / "net.json") == whole.net


def test_options_and_history_come_back(path):
    optimizer = {"name": "rmsprop", "momentum": 0.5, "centered": True}
    loss = {"name": "huber", "delta": 0.1}
    trainer = Trainer(NET, optimizer=optimizer, loss=loss, metrics=["MAE"], clip_norm=0.1)
    trainer.lr = 0.003
    trainer.fit(X, Y, epochs=2, validation_split=0.2)
    trainer.save(path)
    loaded = Trainer.load(path)
    assert (loaded.history, loaded.lr, loaded.net) == (trainer.history, 0.003, trainer.net)
    assert loaded.fit(X, Y, epochs=2) == trainer.fit(X, Y, epochs=2)


Pair = collections.namedtuple("Pair", "net scale")


def scaled(models, batch, context, key):
    net, scale = models["pair"]
    return jnp.mean((net(batch["x"], key=key) * scale.sum() - batch["y"]) ** 2)


@pytest.mark.parametrize("container", [lambda *parts: list(parts), Pair])
def test_trees_resume(path, container):
    tree = {"pair": container(NET, np.arange(6.0).reshape(2, 3).T / 9)}
    trainer = Trainer(tree, objective=scaled)
    trainer.step({"x": X, "y": Y})
    trainer.save(path)
    with pytest.raises(InputError, match="objective="):
        Trainer.load(path)
    loaded = Trainer.load(path, objective=scaled, **({"net": tree} if container is Pair else {}))
    assert loaded.step({"x": X, "y": Y}).loss == trainer.step({"x": X, "y": Y}).loss
    close(numbers(loaded.net["pair"][0]), numbers(trainer.net["pair"][0]), 0)


def test_any_damage_is_noticed(path):
    Trainer(NET).save(path)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    damaged = [b"", b"{}", whole[:100], whole[:-1], whole + b"x"]
    for at in rng.integers(len(whole), size=150):
        damaged.append(whole[:at] + bytes([whole[at] ^ 0x11]) + whole[at + 1 :])
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"run\.ckpt"):
            Trainer.load(path)


def test_a_newer_version_is_refused(path):
    Trainer(NET).save(path)
    path.write_bytes(path.read_bytes().replace(rb"{\"version\": 1", rb"{\"version\": 9", 1))
    with pytest.raises(InputError, match="Upgrade"):
        Trainer.load(path)


def test_another_optimizer_is_refused(path):
    Trainer(NET).save(path)
    with pytest.raises(InputError, match="optimizer"):
        Trainer.load(path, optimizer="sgd")


@pytest.mark.parametrize("name", ["policy.json", "policy.MJS", "policy.onnx", "policy.h"])
def test_saving_a_trainer_for_its_net_or_the_other_way_round_gives_a_warning(tmp_path, name):
    trainer = Trainer(mlpfit.init([2, 1], seed=0))
    with pytest.warns(UserWarning, match=r"binary checkpoint.*trainer\.net\.save"):
        trainer.save(tmp_path / name)
    assert Trainer.load(tmp_path / name).net == trainer.net
    with pytest.warns(UserWarning, match=r"only the net.*trainer\.save"):
        trainer.net.save(tmp_path / "run.ckpt")
