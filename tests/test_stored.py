"""Files as released versions wrote them. Neither they nor the numbers here may ever change."""

import json

import jax.numpy as jnp
import pytest

import mlpfit
from helpers import DATA, close, numbers

STORED = DATA / "stored"
EXPECTED = json.loads((STORED / "expected").read_text("utf-8"))


def objective(models, batch, context, key):
    return jnp.mean((models["net"](batch["x"], key=key)[:, 0] + models["shift"] - batch["y"]) ** 2)


@pytest.mark.parametrize("path", sorted(STORED.glob("*.json")), ids=lambda path: path.name)
def test_nets_open_whole(path):
    net, expected = mlpfit.load(path), EXPECTED[path.name]
    close(net.predict(expected["x"]), expected["y"])
    assert net.to_json() == json.loads(path.read_text("utf-8"))


def test_a_checkpoint_resumes():
    trainer, expected = mlpfit.Trainer.load(STORED / "loss-v1.ckpt"), EXPECTED["loss-v1.ckpt"]
    assert dict(trainer.history) == expected["history"]
    trainer.fit(expected["x"], expected["y"], epochs=2, batch_size=4)
    close(numbers(trainer.net), expected["resumed"])


def test_a_checkpoint_of_a_tree_resumes():
    trainer = mlpfit.Trainer.load(STORED / "objective-v1.ckpt", objective=objective)
    expected = EXPECTED["objective-v1.ckpt"]
    trainer.fit(expected["batch"], epochs=2, batch_size=4)
    close([*numbers(trainer.net["net"]), trainer.net["shift"]], expected["resumed"])
