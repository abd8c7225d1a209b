"""Files as released versions wrote them. Neither they nor the numbers here may ever change."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
import pandas as pd
import pytest
import safetensors

import mlpfit
from helpers import DATA, close, numbers

STORED = DATA / "stored"
EXPECTED = {
    name: figures
    for file in STORED.glob("expected*")
    for name, figures in json.loads(file.read_text("utf-8")).items()
}
pytestmark = pytest.mark.usefixtures("on_cpu")  # An accelerator resumes in another order.


def objective(models, batch, context, key):
    return jnp.mean((models["net"](batch["x"], key=key)[:, 0] + models["shift"] - batch["y"]) ** 2)


@pytest.mark.parametrize("path", sorted(STORED.glob("*.json")), ids=lambda path: path.name)
def test_nets_open_whole(path):
    net, expected = mlpfit.load(path), EXPECTED[path.name]
    close(net.predict(expected["x"]), expected["y"])
    assert net.to_json() == json.loads(path.read_text("utf-8"))


@pytest.mark.parametrize("name", ["loss-v1.ckpt", "units-v2.ckpt"])
def test_a_checkpoint_resumes(name):
    trainer, expected = mlpfit.Trainer.load(STORED / name), EXPECTED[name]
    assert dict(trainer.history) == expected["history"]
    trainer.fit(expected["x"], expected["y"], epochs=2, batch_size=4)
    close(numbers(trainer.net), expected["resumed"])


def test_a_checkpoint_of_a_tree_resumes():
    trainer = mlpfit.Trainer.load(STORED / "objective-v1.ckpt", objective=objective)
    expected = EXPECTED["objective-v1.ckpt"]
    trainer.fit(expected["batch"], epochs=2, batch_size=4, drop_last=True)  # As its release did.
    close([*numbers(trainer.net["net"]), trainer.net["shift"]], expected["resumed"])


def critic_loss(models, batch, context, key):
    errors = models["critic"](batch["x"]) - 0.5 * models["critic_target"](batch["x"])
    return jnp.mean((errors[:, 0] + models["shift"] - batch["y"]) ** 2)


def shift_loss(models, batch, context, key):
    return (models["shift"] - jax.random.uniform(key)) ** 2


def test_a_checkpoint_of_an_agent_resumes():
    losses = {"shift": shift_loss, "critic": critic_loss}
    trainer = mlpfit.Trainer.load(STORED / "agent-v2.ckpt", objective=losses)
    expected = EXPECTED["agent-v2.ckpt"]
    trainer.fit(expected["batch"], epochs=2, batch_size=4)
    for part in "critic", "critic_target":
        close(trainer.net[part].predict(expected["batch"]["x"]), expected[part])
    close(trainer.net["shift"], expected["shift"])


def loss_with_state(models, batch, context, key):
    key, own = jax.random.split(models["state"]["key"])
    mean = 0.5 * models["state"]["mean"] + 0.5 * batch["x"].mean(0) + jax.random.uniform(own)
    errors = models["net"](batch["x"] - mean[None])[:, 0] + models["shift"] - batch["y"]
    return jnp.mean(errors**2), {}, {"state": {"key": key, "mean": mean}}


WITH_STATE = {"net": loss_with_state, "shift": shift_loss}


@pytest.mark.parametrize(
    ("name", "losses"), [("run-v3.ckpt", WITH_STATE), ("reset-v3.ckpt", objective)]
)
def test_a_checkpoint_with_state_or_after_a_reset_resumes(name, losses):
    trainer, expected = mlpfit.Trainer.load(STORED / name, objective=losses), EXPECTED[name]
    trainer.fit(expected["batch"], epochs=2, batch_size=2)
    close(trainer.net["net"].predict(expected["batch"]["x"]), expected["y"])
    close(trainer.net["shift"], expected["shift"])


def test_a_checkpoint_gives_its_extra():
    extra = mlpfit.Trainer.load(STORED / "run-v3.ckpt", objective=WITH_STATE).extra
    assert extra.pop("replay").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert extra.pop("net").predict([1]) == 5
    assert extra == {"t": 2**70, "pair": (0.5, [None, "a"]), "key": jax.random.key(7)}


def test_a_policy_is_written_back_as_its_file_was(tmp_path):
    mlpfit.load(STORED / "policy-v3.json").save(tmp_path / "policy.onnx")
    robot = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    expected = EXPECTED["policy-v3.json"]
    found = robot.run(["version_number", "continuous_actions"], {"obs": np.float32(expected["x"])})
    close(found[0], [3])
    close(found[1], np.tanh(expected["y"]))
    assert robot.get_modelmeta().custom_metadata_map["action_scale"] == "0.3"


@pytest.mark.parametrize("version", [1, 3])
def test_a_schedule_free_checkpoint_gives_its_average_and_resumes(version):
    """The figures are from optax's own `schedule_free_eval_params`, on the state of 0.2.0."""
    file, expected = STORED / f"schedule-free-v{version}.ckpt", EXPECTED["schedule-free-v1.ckpt"]
    trainer = mlpfit.Trainer.load(file, optimizer=optax.contrib.schedule_free_adamw)
    close(numbers(trainer.net), expected["average"])
    trainer.fit(expected["x"], expected["y"], epochs=2, batch_size=4)
    close(numbers(trainer.net), expected["resumed"])


def test_a_net_gives_its_intervals():
    expected = EXPECTED["levels-v2.json"]
    found = mlpfit.load(STORED / "levels-v2.json").predict_interval(expected["x"], level=0.8)
    close(found, expected["interval"])


def test_a_net_finds_the_columns_of_its_frame():
    expected = EXPECTED["frame-v2.json"]
    frame = pd.DataFrame(expected["x"], columns=["a", "b", "c"]).iloc[:, ::-1]
    close(mlpfit.load(STORED / "frame-v2.json").predict(frame), expected["y"])


@pytest.mark.parametrize(("name", "version"), [("loss-v1.ckpt", 1), ("units-v2.ckpt", 2)])
def test_a_checkpoint_is_written_as_the_oldest_version_that_holds_it(name, version, tmp_path):
    mlpfit.Trainer.load(STORED / name).save(tmp_path / name)
    with safetensors.safe_open(tmp_path / name, "numpy") as file:
        assert json.loads(file.metadata()["mlpfit"])["version"] == version


def test_a_net_of_version_3_keeps_its_limits_and_its_positive_class():
    expected = EXPECTED["table-v3.json"]
    found = mlpfit.load(STORED / "table-v3.json").predict_interval(expected["x"], level=0.8)
    close(found, expected["interval"])
    assert mlpfit.load(STORED / "classes-v3.json").positive == "busy"
