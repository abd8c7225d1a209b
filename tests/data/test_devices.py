"""SGD is used throughout, as Adam would hide a gradient that is off by a factor."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import close, in_batches, numbers, regression, sgd_by_hand
from mlpfit import InputError, Trainer, init

NET = init([3, 5, 1], seed=0)
X, Y = regression(101)
SGD = {"optimizer": "sgd", "lr": 0.1, "seed": 0}


@pytest.mark.parametrize("batch_size", [32, 7, 1])
def test_four_devices_equal_one(batch_size, either_path):
    spread, single = Trainer(NET, devices="cpu", **SGD), Trainer(NET, **SGD)
    for trainer in spread, single:
        trainer.fit(X, Y, epochs=2, batch_size=batch_size, validation_split=0.1)
    assert len(spread.model.params["Dense_0"]["kernel"].devices()) == 4
    close(numbers(spread.net), numbers(single.net), 1e-4)
    close(spread.history["val_loss"], single.history["val_loss"], 1e-4)


def test_steps_on_three_devices():
    trainer = Trainer(NET, devices=jax.devices("cpu")[1:], **SGD)
    close(trainer.step(X[:10], Y[:10]).residuals, NET.predict(X[:10]) - Y[:10])
    trainer.step_many(X[10:30].reshape(2, 10, 3), Y[10:30].reshape(2, 10))
    close(numbers(trainer.net), sgd_by_hand(NET, in_batches(10, X, Y)[:3], 0.1))


@pytest.mark.parametrize("batch_size", [32, 7])
def test_an_objective_sees_the_whole_batch(batch_size):
    def centred(model, batch, context, key):
        return jnp.mean((model(batch["x"]) - batch["y"] + batch["y"].mean()) ** 2)

    trainer = Trainer(NET, objective=centred, devices="cpu", **SGD)
    trainer.fit(X, Y, epochs=1, batch_size=batch_size, shuffle=False, drop_last=False)
    batches = [(x, y - y.mean()) for x, y in in_batches(batch_size, X, Y)]
    close(numbers(trainer.net), sgd_by_hand(NET, batches, 0.1))


def test_a_chosen_device_takes_data_from_another(tmp_path):
    first, *_, last = jax.devices("cpu")
    trainer = Trainer(NET, devices=last)
    trainer.fit(jax.device_put(X, first), Y, epochs=1)
    trainer.step(jax.device_put(X, first), Y)
    assert trainer.model.params["Dense_0"]["kernel"].devices() == {last}
    trainer.save(tmp_path / "run.ckpt")
    moved = Trainer.load(tmp_path / "run.ckpt", devices="cpu")
    close(moved.step(X, Y).loss, np.mean((trainer.predict(X) - Y) ** 2))


def test_bad_devices():
    for devices in ([], 2, jax.devices()[:1] * 2):
        with pytest.raises(InputError, match="devices"):
            Trainer(NET, devices=devices)
