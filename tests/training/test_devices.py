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


def rows_on_each_device(call):
    """How many rows of a batch each device was given."""
    return [shard.data.shape[-2] for shard in call.batches["x"].addressable_shards]


@pytest.mark.parametrize(("batch_size", "share"), [(32, 8), (7, 2), (1, 1)])
def test_four_devices_share_each_batch_and_equal_one(batch_size, share, either_path, calls):
    spread, single = Trainer(NET, devices="cpu", **SGD), Trainer(NET, **SGD)
    for trainer in single, spread:
        calls.clear()
        trainer.fit(X, Y, epochs=2, batch_size=batch_size, validation_split=0.1)
    assert {tuple(rows_on_each_device(call)) for call in calls} == {(share,) * 4}
    assert len(spread.model.params["Dense_0"]["kernel"].devices()) == 4
    close(numbers(spread.net), numbers(single.net), 1e-4)
    close(spread.history["val_loss"], single.history["val_loss"], 1e-4)


def test_steps_on_three_devices(calls):
    trainer = Trainer(NET, devices=jax.devices("cpu")[1:], **SGD)
    close(trainer.step(X[:10], Y[:10]).residuals, NET.predict(X[:10]) - Y[:10])
    trainer.step_many(X[10:30].reshape(2, 10, 3), Y[10:30].reshape(2, 10))
    assert list(map(rows_on_each_device, calls)) == [[4, 4, 4]] * 2
    close(numbers(trainer.net), sgd_by_hand(NET, in_batches(10, X, Y)[:3], 0.1))


@pytest.mark.parametrize(("batch_size", "share"), [(32, 8), (7, 7)])
def test_an_objective_sees_the_whole_batch_which_is_shared_if_it_divides(batch_size, share, calls):
    def centred(model, batch, context, key):
        return jnp.mean((model(batch["x"]) - batch["y"] + batch["y"].mean()) ** 2)

    trainer = Trainer(NET, objective=centred, devices="cpu", **SGD)
    trainer.fit(X, Y, epochs=1, batch_size=batch_size, shuffle=False, drop_last=False)
    assert rows_on_each_device(calls[0]) == [share] * 4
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
