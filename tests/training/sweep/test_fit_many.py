import threading
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import classification, close, numbers, regression
from mlpfit import Dense, DivergedError, InputError, Net, Trainer, fit_many, init
from mlpfit.training import runner
from mlpfit.training.devices import Placement
from mlpfit.training.run import Run

SIZES = [3, Dense(6, "relu", dropout=0.1), 1]
X, Y = regression(70)
FIT = {"epochs": 4, "batch_size": 16}


def lone(seed, x=X, y=Y, *, made=None, **options):
    trainer = Trainer(init(SIZES, seed=seed), seed=seed, **made or {})
    trainer.fit(x, y, **FIT | options)
    return trainer


def same(many, trainers):
    for net, history, trainer in zip(many.nets, many.histories, trainers, strict=True):
        close(numbers(net), numbers(trainer.net))
        assert history.stop_reason == trainer.history.stop_reason
        assert list(history) == list(trainer.history)
        close(list(history.values()), list(trainer.history.values()))


def test_members_equal_lone_fits_in_order(either_path):
    many = fit_many(SIZES, X, Y, lr=[0.01, 0.1], seeds=[5, 3], folds=3, clip_norm=0.5, **FIT)
    grid = [(lr, seed, fold) for lr in (0.01, 0.1) for seed in (5, 3) for fold in range(3)]
    assert [(row["lr"], row["seed"], row["fold"]) for row in many.table()] == grid
    assert sorted(np.concatenate([held for _, held in many.folds])) == list(range(70))
    trainers = []
    for lr, seed, fold in grid:
        kept, held = many.folds[fold]
        made = {"lr": lr, "clip_norm": 0.5}
        trainers.append(lone(seed, X[kept], Y[kept], made=made, validation_data=(X[held], Y[held])))
    same(many, trainers)
    assert many.predict(X).shape == (12, 70, 1)


@pytest.mark.parametrize(
    "options",
    [{"validation_split": 0.3, "patience": 1, "epochs": 30}, {"target_loss": 0.15, "epochs": 30}],
)
def test_members_stop_by_themselves(options, either_path):
    many = fit_many(SIZES, X, Y, lr=0.02, seeds=range(4), **FIT | options)
    same(many, [lone(seed, made={"lr": 0.02}, **options) for seed in range(4)])
    assert len({history.epochs for history in many.histories}) > 1


def test_members_with_data_of_their_own(either_path):
    xs, ys = zip(*(regression(rows, seed=rows) for rows in (5, 70, 33)), strict=True)
    many = fit_many(SIZES, xs, ys, seeds=range(3), validation_split=0.2, **FIT)
    same(many, [lone(i, xs[i], ys[i], validation_split=0.2) for i in range(3)])


def test_a_diverged_member_harms_no_other(either_path):
    options = {"optimizer": "sgd", "validation_split": 0.2, **FIT}
    many = fit_many(SIZES, X, Y, lr=[1e6, 0.1], seed=0, **options)
    assert [row["diverged"] for row in many.table()] == [True, False]
    assert np.isfinite(numbers(many[0])).all()
    same(many.best(), [lone(0, made={"optimizer": "sgd", "lr": 0.1}, validation_split=0.2)])
    with pytest.raises(DivergedError, match="Every member"):
        fit_many(SIZES, X, Y, lr=1e6, **options).ensemble()


def test_given_nets_schedules_and_objectives(either_path):
    def objective(model, batch, context, key):
        return jnp.mean((model(batch["x"], key=key) - context * batch["y"]) ** 2)

    rates, nets = [0.01, optax.linear_schedule(0.1, 0, 9)], [init(SIZES, seed=s) for s in (1, 2)]
    options = {"context": 2.0, "drop_last": False}
    many = fit_many(nets, X, Y, lr=rates, seeds=[1, 2], objective=objective, **FIT, **options)
    made = [{"lr": lr, "objective": objective} for lr in rates]
    same(many, [lone(seed, made=each, **options) for each in made for seed in (1, 2)])


def test_balanced_class_weights_are_those_of_each_folds_own_rows(either_path):
    x, y = classification(60)
    made, fit = {"loss": "sparse_categorical_crossentropy"}, {"class_weight": "balanced", **FIT}
    many = fit_many([3, 3], x, y, seed=0, folds=2, **made, **fit)
    for net, (rows, _) in zip(many, many.folds, strict=True):
        trainer = Trainer(init([3, 3], seed=0), seed=0, **made)
        trainer.fit(x[rows], y[rows], **fit)
        close(numbers(net), numbers(trainer.net))


def test_class_weights_leave_validation_alone(either_path):
    x, y = classification(70)
    made, fit = {"loss": "sparse_categorical_crossentropy"}, {"class_weight": [1, 5, 0], **FIT}
    many = fit_many([3, 3], x, y, seed=0, folds=[(range(50), range(50, 70))], **made, **fit)
    trainer = Trainer(init([3, 3], seed=0), seed=0, **made)
    trainer.fit(x[:50], y[:50], validation_data=(x[50:], y[50:]), **fit)
    same(many, [trainer])


@pytest.mark.parametrize(
    ("free_bytes", "groups"), [(2**30, [3, 4]), (400_000, [1, 2, 2, 2]), (1000, [1] * 7)]
)
def test_groups_that_fit_the_memory_of_several_devices(
    free_bytes, groups, as_gpu, monkeypatch, calls
):
    monkeypatch.setattr(Placement, "free_bytes", lambda self: free_bytes)
    devices = jax.devices("cpu")[:2]
    many = fit_many(SIZES, X, Y, seeds=range(7), devices=devices, **FIT)
    members = {call.engine: call.members for call in calls}
    assert sorted(members.values()) == groups
    assert all(engine.stacked and engine.placement.devices[0] in devices for engine in members)
    same(many, [lone(seed) for seed in range(7)])


def test_a_cpu_trains_one_member_on_each_core_at_once(monkeypatch, calls, on_cpu):
    monkeypatch.setattr(runner, "cores", lambda: 3)
    together, train = threading.Barrier(3, timeout=60), Run.train

    def train_once_all_have_begun(run):
        together.wait()
        train(run)

    monkeypatch.setattr(Run, "train", train_once_all_have_begun)
    fit_many(SIZES, *regression(10_000), seeds=range(3), epochs=4, batch_size=4096)
    assert {(call.members, call.engine.stacked) for call in calls} == {(1, False)}


def test_brief_members_that_share_their_set_up_keep_their_own_numbers(on_cpu):
    vary = {"weight_decay": [0.0, 2.0], "clip_norm": [None, 0.01, 0.1]}
    many = fit_many(SIZES, X, Y, optimizer="adamw", lr=[0.01, 0.1], vary=vary, seeds=[1, 2], **FIT)
    for net, row in zip(many, many.table(), strict=True):
        optimizer = {"name": "adamw", "weight_decay": row["weight_decay"]}
        made = {"optimizer": optimizer, "lr": row["lr"], "clip_norm": row["clip_norm"]}
        assert net == lone(row["seed"], made=made).net


def test_a_sweep_compiles_no_more_than_one_fit(compilations, on_cpu):
    fit_many([3, 11, 1], X, Y, folds=2, epochs=1)
    assert len(compilations) <= 2
    compilations.clear()
    fit_many([3, 11, 1], X, Y, lr=[0.1, 0.2], seeds=range(3), folds=3, epochs=2)
    assert not compilations


def test_a_time_limit_is_shared():
    many = fit_many(SIZES, X, Y, seeds=range(6), epochs=10**9, timeout=1)
    assert all(h.stop_reason == "timeout" and h.epochs for h in many.histories)


def test_groups_that_take_turns_divide_a_time_limit(either_path, monkeypatch):
    clock = SimpleNamespace(now=0)
    for module in "training.runner", "training.run":
        monkeypatch.setattr(f"mlpfit.{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(runner, "_most_workers", lambda *given, stacks: 1)

    def take_a_second(status):
        clock.now += 1

    two_programs = {"vary": {"clip_norm": [None, 1]}, "seed": 0}
    many = fit_many(SIZES, X, Y, epochs=99, timeout=10, callback=take_a_second, **two_programs)
    assert [history.epochs for history in many.histories] == [5, 5]


def test_callbacks_and_logs_name_the_member(either_path, capsys):
    def stop(status):
        return status.epoch > status.member

    many = fit_many(SIZES, X, Y, seeds=range(3), callback=stop, log=True, progress=True, **FIT)
    assert [history.epochs for history in many.histories] == [1, 2, 3]
    shown = capsys.readouterr()
    assert "member 2  epoch 3/4" in shown.out
    assert "3/3 nets" in shown.err


def test_the_best_setting_is_what_is_averaged():
    x = X.copy()
    many = fit_many([3, 6, 4, 1], x, Y, lr=[1e-5, 0.03, 1e-4], seeds=[0, 1], folds=2, **FIT)
    x[:] = 0
    assert many.best().nets == many.nets[4:8]
    predictions = many.predict(X)[4:8]
    for fold, (_, held) in enumerate(many.folds):
        close(many.out_of_fold()[held], predictions[fold::2, held].mean(0))
    assert set(many.ensemble().to_json()) == {"sizes", "layers"}
    close(Net.from_json(many.ensemble().to_json()).predict(X), predictions.mean(0))


@pytest.mark.parametrize(
    "layers",
    [
        [3],
        [Dense(3, "sigmoid")],
        [Dense(3, "tanh", residual=True), Dense(3, residual=True)],
        [4, Dense(4, "gelu", residual=True, use_bias=False), Dense(3, bias_initializer="heNormal")],
    ],
)
def test_ensembles_of_other_layers(layers):
    many = fit_many([3, *layers], X, X, seeds=range(3), epochs=0)
    close(many.ensemble().predict(X), many.predict(X).mean(0))


@pytest.mark.parametrize(
    ("sizes", "options", "method", "message"),
    [
        ([3, 3], {"lr": [0.1, 0.2]}, "best", "nothing to rank"),
        ([3, 3], {"lr": [0.1, 0.2]}, "ensemble", "nothing to rank"),
        ([3, 3], {}, "out_of_fold", "folds"),
        ([3, Dense(3, "softmax"), 3], {}, "ensemble", "softmax"),
        ([3, 1000, 1000, 3], {}, "ensemble", "too large"),
    ],
)
def test_refusals(sizes, options, method, message):
    many = fit_many(sizes, X, X, seeds=range(8), epochs=0, **options)
    with pytest.raises(InputError, match=message):
        getattr(many, method)()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lr": []}, "lr is empty"),
        ({"lr": [0.1, -1]}, "lr is -1"),
        ({"seeds": 8}, "range"),
        ({"folds": 1}, "folds"),
        ({"folds": 71}, "only 70 rows"),
        ({"folds": [([0, 1], [1, 2])]}, "row 1"),
        ({"folds": [[0, 70]]}, r"folds\[0\]\[1\] is 70"),
        ({"folds": 2, "validation_split": 0.5}, "no other"),
        ({"net": [init([3, 1]), init([3, 2, 1])]}, r"net\[1\]"),
        ({"x": [X, X], "y": [Y, Y], "seeds": range(3)}, "2 data sets, but 3 seeds"),
        ({"x": [X, X], "y": [Y, Y[:5]]}, r"data\[1\].y has 5 rows"),
        ({"x": [X, X]}, "one entry for each"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(InputError, match=message):
        fit_many(**{"net": SIZES, "x": X, "y": Y, "epochs": 1} | changes)
