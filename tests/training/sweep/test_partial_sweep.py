"""A sweep that is cut short carries its work in `error.partial`."""

import os
import pickle
import signal
import threading

import numpy as np
import pytest

from helpers import close, numbers, regression
from mlpfit import InputError, Trainer, fit_many, init
from mlpfit.training import runner
from mlpfit.training.devices import Placement
from mlpfit.training.engine import Engine

SIZES = [3, 5, 1]
X, Y = regression(60)


@pytest.fixture
def in_turn(on_cpu, monkeypatch):
    """One member after another, so that it is known which have begun."""
    monkeypatch.setattr(runner, "_most_workers", lambda placement, stacks: 1)


def cut_short(member, epoch, error=KeyboardInterrupt, **options):
    def callback(status):
        if (status.member, status.epoch) == (member, epoch):
            raise error

    with pytest.raises(error, match=r"error\.partial has") as caught:
        fit_many(SIZES, X, Y, callback=callback, **options)
    return caught.value.partial


def progress(sweep):
    return [(row["epochs"], row["stop_reason"]) for row in sweep.table()]


def alone(seed, epochs, **options):
    trainer = Trainer(init(SIZES, seed=seed), seed=seed)
    trainer.fit(X, Y, epochs=epochs, **options)
    return numbers(trainer.net)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError, SystemExit])
def test_finished_members_and_those_under_way_are_kept(error, in_turn):
    sweep = cut_short(2, 3, error, seeds=range(5), epochs=4)
    assert progress(sweep) == [(4, "epochs"), (4, "epochs"), (3, "interrupted")]
    for seed, epochs in enumerate([4, 4, 3]):
        close(numbers(sweep[seed]), alone(seed, epochs))
    assert sweep.best().nets == sweep[:2]
    close(sweep.ensemble().predict(X), sweep.predict(X)[:2].mean(0))
    assert repr(pickle.loads(pickle.dumps(sweep))) == "<Sweep of 3 members, 1 interrupted>"


def test_there_is_no_partial_sweep_before_the_first_update(monkeypatch):
    def fail(*arguments):
        raise MemoryError

    monkeypatch.setattr(Engine, "train", fail)
    refusal, failure = (
        (InputError, -1, r"0 or more\.$"),
        (MemoryError, 1, r"error\.partial is None"),
    )
    for error, epochs, message in refusal, failure:
        with pytest.raises(error, match=message) as caught:
            fit_many(SIZES, X, Y, epochs=epochs)
        assert caught.value.partial is None


@pytest.mark.parametrize(("member", "epoch"), [(3, 4), (4, 2), (5, 3)])
def test_a_setting_that_lacks_a_fold_is_not_ranked(member, epoch, in_turn):
    options = {"seed": 0, "folds": 3, "scale": "standard", "epochs": 4}
    sweep = cut_short(member, epoch, lr=[1e-5, 0.05], **options)
    losses = [row["val_loss"] for row in sweep.table()]
    assert np.mean(losses[3:]) < np.mean(losses[:3])
    whole = fit_many(SIZES, X, Y, lr=1e-5, **options)
    for again in sweep, pickle.loads(pickle.dumps(sweep)):
        assert again.best().nets == whole.nets
        close(again.out_of_fold(), whole.out_of_fold())
    assert len(sweep.folds) == 3


def test_rows_whose_fold_was_cut_short_have_no_prediction(in_turn):
    with pytest.raises(InputError, match="cut short"):
        cut_short(2, 1, seed=0, folds=3, epochs=4).out_of_fold()


def test_settings_are_not_ranked_if_none_is_whole(in_turn):
    """The members of the first setting diverge, and the second lacks one."""
    sweep = cut_short(2, 1, optimizer="sgd", lr=[1e30, 0.1], seed=0, folds=2, epochs=4)
    with pytest.raises(InputError, match="cannot be ranked"):
        sweep.best()


@pytest.mark.slow
@pytest.mark.parametrize("path", ["as_gpu", "timeout"])
def test_a_stacked_member_that_had_ended_goes_back_to_its_best_epoch(path, request):
    options = {"seed": 0, "validation_data": (X, -Y), "patience": 2}
    if path == "as_gpu":
        request.getfixturevalue(path)
    else:
        request.getfixturevalue("in_turn")
        options["timeout"] = 1000
    # A callback that raises in the epoch in which patience ends leaves the run no time to go back.
    whole = fit_many(SIZES, X, Y, lr=[0.3, 0.2], epochs=50, **options)
    epochs = max(history.epochs for history in whole.histories)
    last = max(range(2), key=lambda i: whole.histories[i].epochs)
    sweep = cut_short(last, epochs, lr=[0.3, 0.2], epochs=50, **options)
    assert [reason for _, reason in progress(sweep)] == ["patience"] * 2
    assert (sweep.nets, sweep.table()) == (whole.nets, whole.table())


@pytest.mark.slow
def test_groups_on_an_accelerator(as_gpu, monkeypatch):
    monkeypatch.setattr(runner, "_bytes_needed", lambda job: 1)
    monkeypatch.setattr(Placement, "free_bytes", lambda placement: 8)  # Two members to a group.
    options = {"vary": {"clip_norm": [1e-9, 9.0, 8.0]}, "optimizer": "sgd", "lr": 0.1}
    sweep = cut_short(2, 3, seed=0, folds=2, epochs=4, **options)
    assert progress(sweep) == [(4, "epochs")] * 2 + [(3, "interrupted")] * 2
    assert sweep.nets[2:] == fit_many(SIZES, X, Y, seed=0, folds=2, epochs=3, **options)[2:4]
    assert sweep.best().nets == sweep[2:]
    assert sweep.out_of_fold().shape == Y.shape


def test_a_second_ctrl_c_does_not_wait_for_the_threads_and_loses_nothing(in_turn):
    is_caught = threading.Event()

    def press_until_caught(status):
        if (status.member, status.epoch) == (1, 2):
            os.kill(os.getpid(), signal.SIGINT)
            while signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
                is_caught.wait(0.01)
            is_caught.wait(0.3)  # By now the main thread is waiting for this one.
            os.kill(os.getpid(), signal.SIGINT)
            is_caught.wait(60)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            fit_many(SIZES, X, Y, seeds=range(3), epochs=4, callback=press_until_caught)
    finally:
        is_caught.set()
        signal.signal(signal.SIGINT, before)
        for thread in threading.enumerate():
            if thread.name.startswith("mlpfit"):
                thread.join()
    assert progress(caught.value.partial) == [(4, "epochs"), (2, "interrupted")]
    close(numbers(caught.value.partial[1]), alone(1, 2))
