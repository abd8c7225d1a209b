import asyncio
import os
import queue
import signal
import threading

import pytest

from helpers import python, regression
from mlpfit import Trainer, fit_many, fit_net, init
from mlpfit.training import interrupts
from mlpfit.training.engine import Engine

NET = init([3, 5, 1], seed=0)
X, Y = regression(50)


@pytest.fixture(autouse=True)
def ctrl_c_works():
    """A shell starts its background jobs with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_keeps_the_updates_and_the_history(on_cpu):
    trainer, again = Trainer(NET, seed=0), Trainer(NET, seed=0)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(X, Y, epochs=10**9, log=lambda _: signal.raise_signal(2), log_every=1000)
    assert trainer.history.stop_reason == "interrupted"
    again.fit(X, Y, epochs=trainer.history.epochs)
    assert trainer.fit(X, Y, epochs=2) == again.fit(X, Y, epochs=2)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_stops_a_sweep_and_its_threads():
    def press(status):
        if (status.member, status.epoch) == (0, 2):
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as caught:
        fit_many([3, 5, 1], X, Y, seeds=range(6), epochs=10**9, callback=press)
    assert {row["stop_reason"] for row in caught.value.partial.table()} == {"interrupted"}
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("mlpfit")]


def test_fit_net_carries_the_updates_that_it_made(on_cpu, monkeypatch):
    def press_and_train(*arguments, train=Engine.train):
        signal.raise_signal(signal.SIGINT)
        return train(*arguments)

    first_chunk = fit_net(NET, X, Y, lr=0.01, epochs=128, seed=0)
    monkeypatch.setattr(Engine, "train", press_and_train)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit_net(NET, X, Y, lr=0.01, epochs=10**9, seed=0)
    assert caught.value.partial == first_chunk


def test_gathering_the_work_survives_ctrl_c_and_hides_no_error():
    def press_and_gather():
        signal.raise_signal(signal.SIGINT)
        return NET

    error = KeyError("the user's")
    error.add_note("Their note.")
    for gather, work in (press_and_gather, NET), (lambda: 1 / 0, None):
        with pytest.raises(KeyError), interrupts.carrying(gather):
            raise error
        assert error.partial is work
    theirs, ours = error.__notes__
    assert (theirs, "ZeroDivisionError" in ours) == ("Their note.", True)


def test_fit_async_leaves_the_loop_free_and_can_be_cancelled():
    async def main():
        trainer = Trainer(NET)
        task = asyncio.create_task(trainer.fit_async(X, Y, epochs=10**9))
        while not trainer.history.epochs:
            await asyncio.sleep(0.01)
        with pytest.raises(RuntimeError, match="already training"):
            trainer.step(X, Y)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert trainer.net != NET
        assert trainer.history.stop_reason == "interrupted"
        assert (await trainer.fit_async(X, Y, epochs=2)).epochs == 2

    asyncio.run(main())


def test_forked_workers_predict_and_refuse_to_train():
    code = """
        import multiprocessing, numpy as np, mlpfit
        trainer, x = mlpfit.Trainer(mlpfit.init([300, 300, 1], seed=0)), np.ones((2000, 300))
        trainer.fit(x, x[:, 0], epochs=1)
        def work(_):
            for train in lambda: trainer.step(x, x[:, 0]), lambda: mlpfit.Trainer(trainer.net):
                try:
                    train()
                except RuntimeError as error:
                    print("spawn" in str(error), flush=True)
            return trainer.predict(x), trainer.net
        with multiprocessing.get_context("fork").Pool(1) as pool:
            ((out, net),) = pool.map(work, [0])
        print(np.allclose(out, trainer.predict(x), atol=1e-4), net == trainer.net)
    """
    assert python(code, timeout=120).split() == ["True"] * 4


def test_fit_async_ends_when_a_callback_raises_stop_iteration():
    fit = Trainer(NET).fit_async(X, Y, epochs=2, callback=lambda status: next(iter([])))
    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(asyncio.wait_for(fit, timeout=60))


def test_a_callbacks_error_is_not_taken_for_the_end_of_a_sweep():
    with pytest.raises(queue.Empty):
        fit_many(NET, X, Y, epochs=2, callback=lambda status: queue.Queue().get_nowait())
