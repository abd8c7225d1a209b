"""The option `scale` on a net that has learnt something, and on later fits."""

import jax
import numpy as np
import pytest

from helpers import close, random_net, regression
from mlpfit import Dense, InputError, Net, Trainer, init

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
Z, Y = regression(50)
X = Z * [1, 3, 0.5] + [5, 0, -2]
NET = init([3, 5, 1], seed=0)


def scaling_of(trainer):
    return trainer.net.to_json()["mlpfit"]["scaling"]


def test_a_later_fit_checks_it_and_another_scaler_wins_without_changing_the_function():
    trainer = Trainer(NET, seed=0)
    for _ in range(2):
        trainer.fit(X, Y, epochs=2, scale="standard")
    before = trainer.net
    with pytest.raises(InputError, match="scale is 'nonsense'"):
        trainer.fit(X, Y, epochs=1, scale="nonsense")
    assert trainer.net == before
    trainer.fit(X, Y, epochs=0, scale="min_max")
    close(scaling_of(trainer)["offset"], X.min(0))
    close(trainer.predict(X), before.predict(X))
    assert "after 4 updates" in repr(trainer)


def test_a_net_that_has_been_trained_on_raw_inputs_keeps_its_function():
    stepped = Trainer(NET, seed=0)
    stepped.step(X, Y)
    exact = Net([Dense(1)], [([[2], [3], [1]], [0])])
    for trainer, y in (stepped, Y), (Trainer(exact), exact.predict(X)):
        before = trainer.predict(X)
        trainer.fit(X, y, epochs=0, scale="standard")
        close(scaling_of(trainer)["offset"], X.mean(0))
        close(trainer.predict(X), before)


def test_a_classifier_is_judged_by_its_probabilities():
    net = Net([Dense(2)], [([[0, 0], [-9, 9], [0, 0]], [0, 0])])
    trainer = Trainer(net, loss="sparse_categorical_crossentropy")
    trainer.fit(X, X[:, 1] > 0, epochs=0, scale="min_max")
    close(trainer.predict(X), net.predict(X), 1e-4)


def test_weights_that_suit_only_scaled_inputs_are_read_so_with_a_warning():
    net, scaled = random_net([3, 5, 1]), (X - X.mean(0)) / X.std(0)
    trainer = Trainer(net)
    with pytest.warns(UserWarning, match="taken to be for scaled ones"):
        trainer.fit(X, net.predict(scaled), epochs=0, scale="standard")
    close(trainer.predict(X), net.predict(scaled))


def test_a_trained_first_layer_that_cannot_make_up_for_it_is_refused():
    net = Net([Dense(1, trainable=False)], [([[2], [3], [1]], [1])])
    trainer = Trainer(net)
    with pytest.raises(InputError, match=r"layers\[0\] cannot make up"):
        trainer.fit(X, net.predict(X), epochs=0, scale="standard")
    assert trainer.net == net


def test_the_model_of_a_scaled_net_is_on_the_trainers_device():
    device = jax.devices("cpu")[1]
    trainer = Trainer(NET, devices=device)
    trainer.fit(X, Y, epochs=0, scale="standard")
    assert trainer.model.params["Dense_0"]["kernel"].devices() == {device}
    close(trainer.model(np.float32(X)), trainer.predict(X))


@pytest.mark.parametrize("last", [Dense(1), Dense(1, use_bias=False)])
def test_a_rough_net_without_biases_keeps_its_function_too(last):
    net = Net([Dense(1), last], [([[2], [3], [1]], [0]), ([[1]], [0])])
    y = net.predict(X) + np.random.default_rng(0).normal(0, 8, (50, 1))
    trainer = Trainer(net)
    trainer.fit(X, y, epochs=0, scale="standard")
    close(trainer.predict(X), net.predict(X))
    frozen = Net([Dense(1, trainable=False), last], net.weights)
    with pytest.warns(UserWarning, match="scale changes what this net computes"):
        Trainer(frozen).fit(X, y, epochs=0, scale="standard")


def test_a_resumed_trainer_knows_what_it_measured(tmp_path):
    live = Trainer(NET, seed=0)
    live.fit(X, Y, epochs=1, scale=["standard", None, {"name": "min_max", "minimum": -1}])
    live.save(tmp_path / "run.ckpt")
    resumed = Trainer.load(tmp_path / "run.ckpt")
    for trainer in live, resumed:
        trainer.fit(X, Y, epochs=1, scale="min_max")
    assert resumed.net == live.net
