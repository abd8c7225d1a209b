"""Weights, validation and every way that a run ends."""

import dataclasses

import numpy as np
import optax
import pytest

from helpers import classification, close, in_batches, numbers, regression, sgd_by_hand
from mlpfit import Dense, DivergedError, InputError, Net, Trainer, init

NET = init([3, 5, 1], seed=0)
X, Y = regression(50)
XOR = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]


def noisy():
    net = init([3, Dense(8, "relu", dropout=0.3), 1], seed=0)
    return Trainer(net, lr=SCHEDULE, seed=1)


SCHEDULE = optax.cosine_decay_schedule(0.05, 100)


def test_bytes_do_not_depend_on_how_a_run_is_cut_or_watched(on_cpu):
    whole, cut, watched = noisy(), noisy(), noisy()
    losses = whole.fit(X, Y, epochs=9, batch_size=16)["loss"]
    assert losses == [
        x for n in (1, 0, 5, 3) for x in cut.fit(X, Y, epochs=n, batch_size=16)["loss"]
    ]
    options = {"callback": id, "callback_every": 2, "validation_data": (X, Y), "progress": True}
    assert watched.fit(X, Y, epochs=9, batch_size=16, **options)["loss"] == losses
    assert whole.net == cut.net == watched.net


def test_every_row_is_seen_once_an_epoch_in_a_new_order(either_path):
    # Row i moves weight i alone, and does it by its place in the epoch.
    net = Net([Dense(1, use_bias=False)], [(np.zeros((37, 1)), [0])])
    trainer = Trainer(net, optimizer="sgd", lr=lambda step: step % 37 + 1, loss=lambda y, p: -p)
    orders = []
    for _ in range(2):
        trainer.fit(np.eye(37), np.zeros(37), epochs=1, batch_size=1)
        orders.append(trainer.net.weights[0].kernel[:, 0] - sum(orders))
        assert sorted(orders[-1]) == list(range(1, 38))
    assert (orders[0] != orders[1]).any()


def test_sample_weights_and_actions(either_path):
    net, weight, action = init([3, 5, 4], seed=0), np.linspace(0, 2, 50), np.arange(50) % 4
    trainer = Trainer(net, optimizer="sgd", lr=0.1)
    held_out = {"x": X, "y": Y, "action": action, "sample_weight": weight}
    history = trainer.fit(
        held_out, epochs=1, batch_size=16, shuffle=False, validation_data=held_out
    )
    close(numbers(trainer.net), sgd_by_hand(net, in_batches(16, X, Y, weight, action), 0.1))
    loss = np.mean(weight * (trainer.predict(X)[range(50), action] - Y[:, 0]) ** 2)
    close(history["val_loss"], [loss])
    close(trainer.evaluate(X, Y, action=action, sample_weight=weight)["loss"], loss)


def test_an_offset_is_added_to_the_outputs(either_path):
    net, offset = init([3, 5, Y.shape[1]], seed=0).with_scaling([1] * 3, [2] * 3), Y[::-1] * 3
    with_offset, by_hand = (Trainer(net, optimizer="sgd", lr=0.1, seed=0) for _ in "12")
    found = with_offset.fit({"x": X, "y": Y, "offset": offset}, epochs=2, batch_size=16)
    close(found["loss"], by_hand.fit(X, Y - offset, epochs=2, batch_size=16)["loss"])
    close(numbers(with_offset.net), numbers(by_hand.net))
    with pytest.raises(InputError, match="offset is added to the outputs, so they must be linear"):
        Trainer(init([3, Dense(1, "tanh")])).step({"x": X, "y": Y[:, 0], "offset": Y[:, 0]})


def test_class_weights_and_a_split_of_0_mean_what_they_do_for_a_table():
    x, y = classification(50)

    def fitted(**options):
        trainer = Trainer(init([3, 3], seed=0), loss="sparse_categorical_crossentropy", seed=0)
        trainer.fit(x, y, epochs=2, **options)
        return trainer.net

    assert fitted(class_weight={1: 4}) == fitted(class_weight=[1, 4, 1])
    of_training_rows = {"class_weight": 40 / 3 / np.bincount(y[:40]), "validation_split": 0.2}
    assert fitted(class_weight="balanced", validation_split=0.2) == fitted(**of_training_rows)
    assert fitted(validation_split=0) == fitted()


def test_class_weights_multiply_sample_weights():
    x, y = classification(50)
    first, second = (
        Trainer(init([3, 3], seed=0), loss="sparse_categorical_crossentropy", seed=0) for _ in "ab"
    )
    first.fit(x, y, epochs=2, class_weight={0: 1, 1: 0, 2: 4}, sample_weight=np.arange(50))
    second.fit(x, y, epochs=2, sample_weight=np.array([1, 0, 4])[y] * np.arange(50))
    assert first.net == second.net


def test_drop_last():
    trainer = Trainer(NET, optimizer="sgd", lr=0.1)
    trainer.fit(X, Y, epochs=2, batch_size=16, shuffle=False, drop_last=True)
    close(numbers(trainer.net), sgd_by_hand(NET, in_batches(16, X, Y)[:3] * 2, 0.1))


def test_evaluate_leaves_out_dropout_and_penalties(either_path):
    net = init([3, Dense(5, "tanh", dropout=0.5, kernel_regularizer="l1l2"), 1], seed=0)
    x, y = regression(5001)
    got = Trainer(net, metrics=["MAE"]).evaluate(x, y)
    error = net.predict(x) - y
    assert list(got) == ["loss", "rows", "MAE"]
    close(list(got.values()), [np.mean(error**2), 5001, np.abs(error).mean()])


@pytest.mark.parametrize("seed", range(5))
def test_xor_stops_on_the_epoch_that_reaches_the_target(seed, on_cpu):
    net = init([2, Dense(8, "tanh"), Dense(1, "sigmoid")], seed=seed)
    trainer, again = Trainer(net, lr=0.02, seed=seed), Trainer(net, lr=0.02, seed=seed)
    history = trainer.fit(*XOR, epochs=20_000, target_loss=0.005)
    assert history.stop_reason == "target_loss"
    assert history["loss"][-1] <= 0.005 < min(history["loss"][:-1])
    again.fit(*XOR, epochs=history.epochs)
    assert trainer.net == again.net


@pytest.mark.parametrize(("patience", "reason"), [(3, "patience"), (100, "epochs")])
def test_patience_ends_on_the_best_epoch_with_its_optimizer(patience, reason, either_path):
    trainer, again = Trainer(NET, lr=0.01, seed=0), Trainer(NET, lr=0.01, seed=0)
    again.fit(X, Y, epochs=4, batch_size=16)
    passed_by = (X, again.predict(X))
    history = trainer.fit(
        X, Y, epochs=12, batch_size=16, validation_data=passed_by, patience=patience
    )
    assert (history.stop_reason, history.best_epoch) == (reason, 4)
    assert history.epochs == min(12, 4 + patience)
    for each in trainer, again:
        each.fit(X, Y, epochs=2, batch_size=16)
    close(numbers(trainer.net), numbers(again.net))


def test_a_timeout_ends_an_endless_run():
    trainer = Trainer(NET)
    history = trainer.fit(X, Y, epochs=10**9, timeout=0.3)
    assert history.stop_reason == "timeout"
    assert len(history["loss"]) == history.epochs > 0


def test_callbacks_get_a_lasting_status_and_stop_the_run():
    seen, trainer = [], Trainer(NET, metrics=["mae"])

    def watch(status):
        seen.append(status)
        return status.epoch == 6 or 17  # A number, as from `file.write`, is not True.

    history = trainer.fit(X, Y, epochs=100, callback=watch, callback_every=2)
    assert (history.stop_reason, history.epochs) == ("callback", 6)
    assert [status.figures["mae"] for status in seen] == history["mae"][1::2]
    assert seen[0].net != seen[2].net == trainer.net
    with pytest.raises(dataclasses.FrozenInstanceError):
        seen[0].epoch = 0


def test_a_callback_can_set_the_rate():
    trainer = Trainer(NET, optimizer="sgd", lr=0.1)
    trainer.fit(X, Y, epochs=5, callback=lambda status: setattr(trainer, "lr", 0))
    close(numbers(trainer.net), sgd_by_hand(NET, [(X, Y)], 0.1))


def test_a_failing_callback_leaves_a_usable_trainer():
    trainer = Trainer(NET)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(X, Y, epochs=9, callback=lambda status: 1 / (3 - status.epoch))
    assert (trainer.history.epochs, trainer.fit(X, Y, epochs=2).epochs) == (3, 2)


def test_logging(capsys):
    history = Trainer(NET).fit(X, Y, epochs=7, log=True, log_every=3)
    wanted = [f"epoch {i}/7  loss {history['loss'][i - 1]:.4g}" for i in (3, 6)]
    assert capsys.readouterr().out.splitlines() == wanted


def test_the_progress_bar_shows_only_when_asked_or_watched(capsys):
    Trainer(NET).fit(X, Y, epochs=10**9, timeout=1.5)
    assert capsys.readouterr() == ("", "")
    Trainer(NET).fit(X, Y, epochs=3, batch_size=16, progress=True)
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("epoch 3/3", "batch 4/4", "loss", "rows/s", "took"))


def test_the_plot_has_both_curves():
    history = Trainer(NET).fit(X, Y, epochs=3, validation_split=0.2)
    curves = {line.get_label(): list(line.get_ydata()) for line in history.plot().lines}
    assert [curves["loss"], curves["val_loss"]] == [history["loss"], history["val_loss"]]


def test_divergence_keeps_the_last_finite_step(either_path):
    x = X.copy()
    x[35] = 1e30
    trainer = Trainer(NET, optimizer="sgd", lr=0.1)
    with pytest.raises(DivergedError, match="epoch 1, at batch 3"):
        trainer.fit(x, Y, epochs=5, batch_size=16, shuffle=False)
    close(numbers(trainer.net), sgd_by_hand(NET, in_batches(16, X, Y)[:2], 0.1))
    assert trainer.history.stop_reason == "diverged"


SPARSE = {"loss": "sparse_categorical_crossentropy"}
LABELS = np.arange(50) % 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": LABELS + 1}, r"y\[2\] is 3, but must be a whole number from 0 to 2"),
        ({"y": LABELS - 1}, r"y\[0\] is -1"),
        ({"y": LABELS + 0.5}, r"y\[0\] is 0.5"),
        ({"y": np.eye(3)[LABELS]}, "one class index"),
        ({"sample_weight": -np.ones(50)}, r"sample_weight\[0\]"),
        ({"sample_weight": np.ones(5)}, "sample_weight has 5 rows"),
        ({"class_weight": [1, 1]}, "lists 2 weights, but there are 3"),
        ({"class_weight": {3: 1}}, "class 3, but there are only 3"),
        ({"class_weight": [0, 0, 0]}, "every training row a weight of 0"),
        ({"class_weight": {0: 1, 1: 1, 2: -1}}, r"class_weight\[2\]"),
        ({"validation_split": 0.999}, "no rows to train"),
        ({"validation_split": 1}, "between 0 and 1"),
        ({"validation_split": 0.2, "validation_data": (X, LABELS)}, "not both"),
        ({"validation_data": (X[:, :2], LABELS)}, "validation_data.x"),
        ({"patience": 2}, "validation"),
        ({"timeout": 0}, "timeout"),
        ({"callback": 3}, "callback"),
        ({"log_every": 0}, "log_every"),
        ({"drop_last": True}, "leaves no batch"),
        ({"context": {"a": 1}}, "objective"),
    ],
)
def test_bad_options_change_nothing(options, message):
    trainer, untouched = (Trainer(init([3, 3], seed=0), seed=0, **SPARSE) for _ in "ab")
    with pytest.raises(InputError, match=message):
        trainer.fit(**{"x": X, "y": LABELS, "epochs": 1} | options)
    for each in trainer, untouched:
        each.fit(X, LABELS, epochs=1, batch_size=16)
    assert trainer.net == untouched.net


def test_cross_entropy_trains_past_rows_whose_outputs_are_all_zero():
    net = Net([Dense(2, "relu")], [([[1, 2]], [0, 0])])
    trainer = Trainer(net, loss="categorical_crossentropy")
    history = trainer.fit([[-1], [1]], [[1, 0], [1, 0]], epochs=3)
    close(history["loss"][0], -(np.log(1e-7) + np.log(1 / 3)) / 2)
    assert history["loss"][2] < history["loss"][0]
