"""The option `checkpoint` of `fit_many`."""

import pickle
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import mlpfit
from helpers import DATA, ROOT, close, numbers, python, regression
from mlpfit import Dense, InputError, Trainer, fit_many, init
from mlpfit.training import runner
from mlpfit.training.feed import schedule
from mlpfit.training.sweep import checkpoint

X, Y = regression(90)
CALL = {"net": [3, 1], "x": X, "y": Y, "epochs": 9, "batch_size": 16, "seeds": [0, 1]}
SEARCH = CALL | {
    "lr": [1e-4, 0.2],
    "vary": {"hidden": [[4], [Dense(6, "tanh", dropout=0.1)]]},
    "folds": 2,
    "halving": 3,
    "patience": 2,
    "scale": "standard",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sweep.ckpt"


def content(sweep):
    return sweep.nets, sweep.histories, repr(sweep.table())


def cut_short(after, **options):
    """At that call of the callback."""
    seen = []

    def press(status):
        seen.append(status)
        if len(seen) == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        fit_many(**options, callback=press)
    return caught.value.partial


def epochs_run(**options):
    seen = []
    many = fit_many(**options, callback=seen.append)
    return many, [(own.member, own.epoch) for own in seen]


def test_a_search_goes_on_to_the_same_bytes_however_often_it_is_cut_short(path, either_path):
    whole, every_epoch = epochs_run(**SEARCH)
    assert {own.stop_reason for own in whole.histories} == {"halving", "patience", "epochs"}
    for after in 11, 14, 14:
        partial = cut_short(after, **SEARCH, checkpoint=path)
    assert len(partial) == len(whole)
    resumed, rest = epochs_run(**SEARCH, checkpoint=path)
    assert content(resumed) == content(whole)
    assert (resumed.out_of_fold() == whole.out_of_fold()).all()
    assert 0 < len(rest) < len(every_epoch) - 20
    written = path.stat().st_ino
    again, none = epochs_run(**SEARCH, checkpoint=path)
    assert (content(again), none, path.stat().st_ino) == (content(whole), [], written)


@pytest.mark.parametrize("patience", [None, 99])
def test_what_came_before_a_pause_still_decides(patience, path, either_path):
    """Each epoch makes the held-out loss worse, so the survivor falls behind what was dropped."""
    call = CALL | {"seeds": [0], "lr": [0.001, 0.002], "optimizer": "sgd", "epochs": 30}
    call |= {"validation_data": (X, -9 * Y), "halving": 3, "patience": patience}
    cut_short(38, **call, checkpoint=path)
    resumed = fit_many(**call, checkpoint=path)
    assert [own.epochs for own in resumed.histories] == [30, 10]
    lone = Trainer(init([3, 1], seed=0), optimizer="sgd", lr=0.001, seed=0)
    lone.fit(X, Y, epochs=1 if patience else 30, batch_size=16)
    close(numbers(resumed[0]), numbers(lone.net))


def test_a_callbacks_verdict_is_not_lost_with_its_epoch(path):
    cut_short(3, **CALL | {"seeds": [0]}, checkpoint=path)
    many = fit_many(**CALL | {"seeds": [0]}, checkpoint=path, callback=lambda own: own.epoch == 3)
    assert (many.histories[0].epochs, many.histories[0].stop_reason) == (3, "callback")


def test_a_member_is_saved_on_its_way_with_no_callback_to_pause_it(path, monkeypatch, on_cpu):
    monkeypatch.setattr(schedule, "_CPU_STEPS", 7)  # An epoch has 6.
    monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN", (0, 0))
    call, lines = CALL | {"seeds": [0], "epochs": 10**9, "checkpoint": path}, []

    def until_saved(line):
        if path.exists():
            shutil.copy(path, path.with_name("copy"))
            raise KeyboardInterrupt

    def note_one(line):
        lines.append(line)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit_many(**call, log=until_saved)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit_many(**call | {"checkpoint": path.with_name("copy")}, log=note_one)
    assert "epoch 1/" not in lines[0]
    trainer = Trainer(init([3, 1], seed=0), seed=0)
    trainer.fit(X, Y, epochs=caught.value.partial.histories[0].epochs, batch_size=16)
    assert caught.value.partial[0] == trainer.net


@pytest.mark.slow
def test_a_process_that_is_killed(path, on_cpu):
    code = """
        import os, pickle, sys, mlpfit
        from mlpfit.training import runner
        runner._most_workers = lambda *given, stacks: 1
        def kill(status):
            if status.member == 3:
                os.kill(os.getpid(), 9)
        mlpfit.fit_many(**pickle.load(open(sys.argv[1], "rb")), callback=kill)
    """
    call = CALL | {"seeds": range(5), "checkpoint": path}
    path.with_name("call").write_bytes(pickle.dumps(call))
    python(code, path.with_name("call"), status=-signal.SIGKILL, cwd=ROOT)
    resumed, rest = epochs_run(**call)
    assert {member for member, _ in rest} == {3, 4}
    assert content(resumed) == content(fit_many(**call | {"checkpoint": None}))


def test_a_call_with_no_seed_takes_that_of_the_checkpoint(path):
    call = CALL | {"seeds": None}
    seed = cut_short(4, **call, checkpoint=path).table()[0]["seed"]
    assert content(fit_many(**call, checkpoint=path)) == content(fit_many(**call, seed=seed))


def test_trees_names_and_members_that_diverged_come_back(path, either_path):
    def objective(tree, batch, context, key):
        return jnp.mean((tree["net"](batch["x"]) * tree["gain"][None] - context * batch["y"]) ** 2)

    tree = {"net": init([3, 1], seed=0), "gain": np.ones(1)}
    call = CALL | {"net": tree, "objective": objective, "context": 2.0, "lr": [1e30, 0.01]}
    cut_short(5, **call, checkpoint=path, optimizer="sgd")
    resumed, whole = (fit_many(**call, checkpoint=own, optimizer="sgd") for own in (path, None))
    assert repr(resumed.table()) == repr(whole.table())
    np.testing.assert_equal(resumed.nets, whole.nets)
    named = CALL | {"x": pd.DataFrame(X, columns=list("abc")), "checkpoint": path.with_name("b")}
    assert fit_many(**named).nets == fit_many(**named).nets


def shifted(by):
    return lambda y, predicted: (predicted - y - by)[:, 0] ** 2


def one_cell(array):
    array = array.copy()
    array[-1, -1] += 1e-3
    return array


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        ({}, {"x": one_cell(X)}, "field 'x'"),
        ({}, {"y": one_cell(Y)}, "field 'y'"),
        ({}, {"sample_weight": np.full(90, 2)}, "sample_weight"),
        ({"validation_data": (X, Y)}, {"validation_data": (X, -Y)}, "validation's field 'y'"),
        ({"folds": [range(30)]}, {"folds": [range(1, 31)]}, "choice of rows"),
        ({}, {"epochs": 10}, "epochs"),
        ({}, {"lr": 0.002}, "lr"),
        ({}, {"seeds": [1, 0]}, "seeds"),
        ({}, {"seeds": None}, "number of members"),
        ({}, {"optimizer": {"name": "adam", "beta1": 0.8}}, "optimizer"),
        ({}, {"net": [3, Dense(1, "tanh")]}, "net"),
        ({}, {"scale_targets": "standard"}, "scale_targets"),
        ({"net": init([3, 1], seed=0)}, {"net": init([3, 1], seed=1)}, "net"),
        ({"folds": 2}, {"folds": 2, "halving": 2}, "halving"),
        ({"vary": {"clip_norm": [1, 2]}}, {"vary": {"clip_norm": [1, 3]}}, "vary"),
        ({"loss": shifted(0.0)}, {"loss": shifted(1.0)}, "of yours computes"),
        (
            {"lr": [optax.linear_schedule(0.1, 0, n) for n in (50, 70)]},
            {"lr": [optax.linear_schedule(0.1, 0, n) for n in (50, 60)]},
            "of yours computes",
        ),
    ],
)
def test_another_call_is_refused_and_the_file_is_left_alone(first, second, name, path):
    fit_many(**CALL | first, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(InputError, match=f"sweep.ckpt: .* differs in .*{name}.*, so it has been"):
        fit_many(**CALL | second, checkpoint=path)
    assert path.read_bytes() == before


def test_functions_that_are_made_again_are_the_same(path):
    def call():
        def loss(y, predicted):
            jax.debug.callback(lambda _: None, y)
            return shifted(1.0)(y, predicted)

        return CALL | {"loss": loss, "lr": optax.linear_schedule(0.1, 0, 50)}

    cut_short(12, **call(), checkpoint=path)
    assert fit_many(**call(), checkpoint=path).nets == fit_many(**call()).nets


def test_other_files_are_refused_and_left_alone(path):
    fit_many(**CALL, checkpoint=path)
    for read in mlpfit.load, Trainer.load:
        with pytest.raises(InputError, match="checkpoint of a sweep"):
            read(path)
    with pytest.raises(InputError, match="replaced by only a net"):
        init([3, 1]).save(path)
    sound = path.read_bytes()
    Trainer(init([3, 1])).save(path)
    for other in path.read_bytes(), b"my notes", sound[:-9], sound[:-1] + bytes([sound[-1] ^ 1]):
        path.write_bytes(other)
        with pytest.raises(InputError, match=r"sweep\.ckpt: .*(of a Trainer|damaged)"):
            fit_many(**CALL, checkpoint=path)
        assert path.read_bytes() == other


def test_a_path_that_cannot_be_written_fails_before_any_training(path, calls):
    with pytest.raises(FileNotFoundError):
        fit_many(**CALL, checkpoint=path / "absent" / "sweep.ckpt")
    assert not calls


def test_a_write_that_fails_on_the_way_or_was_killed_costs_nothing(path, monkeypatch):
    draft = path.with_name(f".{path.name}.mlpfit-{'0' * 32}.tmp")
    draft.touch()
    failures, write = [OSError("No space left")], checkpoint.write_atomically

    def failing_once(*arguments):
        if failures:
            raise failures.pop()
        write(*arguments)

    monkeypatch.setattr(checkpoint, "write_atomically", failing_once)
    monkeypatch.chdir(path.parent)
    with pytest.warns(UserWarning, match="out of date.*No space"):
        first = fit_many(**CALL, checkpoint=path.name, callback=lambda _: monkeypatch.chdir(".."))
    again, rest = epochs_run(**CALL, checkpoint=path)
    assert (again.nets, rest, list(path.parent.iterdir())) == (first.nets, [], [path])


def test_a_call_that_is_refused_leaves_no_file(path):
    with pytest.raises(InputError, match="one value a row"):
        fit_many(**CALL, loss=lambda y, predicted: y.sum(), checkpoint=path)
    assert not path.exists()


def test_the_stored_sample_goes_on(path, on_cpu, monkeypatch):
    """It has members that have ended, that have paused, and that have not begun."""
    monkeypatch.setattr(runner, "_most_workers", lambda *given, stacks: 1)
    x = np.arange(60).reshape(20, 3) % 7 / 4
    call = {"net": [3, 4, 1], "x": x, "y": x[:, 0], "seeds": range(3), "epochs": 5}
    call |= {"validation_split": 0.25, "patience": 9}
    shutil.copy(DATA / "stored" / "sweep-v3.ckpt", path)
    resumed, rest = epochs_run(**call, checkpoint=path)
    assert rest == [(1, 3), (1, 4), (1, 5), *((2, epoch) for epoch in range(1, 6))]
    close(list(map(numbers, resumed)), list(map(numbers, fit_many(**call))))
