"""Members that a leader's helpers train, as those of a table's fit are."""

import functools
import signal
import threading
import time

import jax
import numpy as np
import pytest

from helpers import close, numbers, regression
from mlpfit import DivergedError, Trainer, init
from mlpfit.core.objectives import RawTargets
from mlpfit.tabular.fitting.optimizing import adam_with_gains, warm_cosine
from mlpfit.training.runner import Runner

X, Y = regression(90)
DATA, FIT = {"x": X, "y": Y}, {"epochs": 3, "batch_size": 16}
NETS = [init([3, 5, 1], seed=seed) for seed in range(4)]


def led(devices=None):
    return Runner(devices, at_once=3)


def alone(seed, data=DATA, devices=None):
    trainer = Trainer(NETS[seed], seed=seed, devices=devices)
    trainer.fit(data, **FIT)
    return trainer


def test_members_on_a_cpu_are_lone_fits_and_the_first_calls_back_in_this_thread(on_cpu):
    runner, threads = led(), set()
    watched = {"callback": lambda status: threads.add(threading.current_thread())}
    members = [
        runner.member(net, DATA, seed=i, **FIT, **({} if i else watched))
        for i, net in enumerate(NETS)
    ]
    assert members[0].outcome() is None
    runner.train(members)
    assert threads == {threading.current_thread()}
    for i, member in enumerate(members):
        lone, outcome = alone(i), member.outcome()
        assert (outcome.nets, outcome.history, outcome.updates) == (lone.net, lone.history, 18)
        assert runner.evaluate(member, DATA) == lone.evaluate(DATA)


def test_an_accelerator_trains_members_with_equal_options_together(as_gpu, calls):
    runner = led()
    data = [DATA, DATA, {"x": X[:70], "y": Y[:70]}, {"x": X, "y": -Y}]
    members = [
        runner.member(net, data[i], seed=i, **FIT, callback=None if i else id)
        for i, net in enumerate(NETS)
    ]
    runner.train(members)
    assert list({call.engine: call.members for call in calls}.values()) == [1, 3]
    for i, member in enumerate(members):
        close(numbers(member.outcome().nets), numbers(alone(i, data[i]).net))


def test_a_leader_that_validates_compiles_no_loop_of_its_own(compilations, on_cpu):
    runner = led()
    pilot = runner.member(NETS[0], DATA, seed=0, **FIT)
    runner.train([pilot])
    compilations.clear()
    watched = {"validation_data": DATA, "patience": 5, "callback": id}
    runner.train([runner.member(NETS[0], DATA, seed=0, **FIT, **watched)])
    assert {own["fun_name"] for own in compilations} <= {"jit(score)"}


def test_each_member_splits_its_batches_over_all_the_devices(on_cpu):
    runner = led(jax.devices("cpu"))
    members = [runner.member(NETS[i], DATA, seed=i, **FIT) for i in range(2)]
    runner.train(members)
    assert members[1].outcome().nets == alone(1, devices=jax.devices("cpu")).net


def test_a_leader_that_is_stopped_ends_its_helpers_but_not_the_next_call(either_path):
    runner, endless = led(), FIT | {"epochs": 10**9}
    first = runner.member(NETS[0], DATA, seed=0, **endless, callback=lambda status: True)
    others = [runner.member(net, DATA, seed=1, **endless) for net in NETS]
    runner.train([first, *others])
    assert first.outcome().history.stop_reason == "callback"
    outcomes = filter(None, (member.outcome() for member in others))
    assert {outcome.history.stop_reason for outcome in outcomes} <= {"interrupted"}
    later = runner.member(NETS[0], DATA, seed=0, **FIT)
    runner.train([later])
    assert later.outcome().history.stop_reason == "epochs"


def test_ctrl_c_stops_the_leader_and_its_helpers_and_keeps_their_work(on_cpu):
    runner, endless = led(), FIT | {"epochs": 10**9}
    press = {"callback": lambda status: signal.raise_signal(signal.SIGINT)}
    members = [runner.member(NETS[0], DATA, seed=0, **endless, **own) for own in (press, {}, {})]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            runner.train(members)
    finally:
        signal.signal(signal.SIGINT, before)
    history = members[0].outcome().history
    assert (history.epochs, history.stop_reason) == (1, "interrupted")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("mlpfit")]


def test_a_time_limit_counts_from_the_start_of_the_call():
    runner = Runner(None, started=time.monotonic() - 1000)
    member = runner.member(NETS[0], DATA, seed=0, epochs=10**9, timeout=999)
    runner.train([member])
    assert member.outcome().history.stop_reason == "timeout"


def test_divergence_is_raised_only_when_it_is_asked_for():
    runner = led()
    member = runner.member(NETS[0], DATA, seed=0, optimizer="sgd", lr=1e30, **FIT)
    runner.train([member])
    with pytest.raises(DivergedError, match="epoch 1"):
        member.raise_if_diverged()


def test_metrics_see_standardized_targets_as_they_were():
    runner, raw = led(), RawTargets(np.array([50.0]), np.array([10.0]), has_softplus=False)
    member = runner.member(NETS[0], DATA, seed=0, metrics=["mae"], raw_targets=raw, epochs=0)
    errors, scores = NETS[0].predict(X) - Y, runner.evaluate(member, DATA)
    close([scores["loss"], scores["mae"]], [np.mean(errors**2), 10 * np.abs(errors).mean()])


def test_the_floats_of_a_partial_of_our_own_function_are_used_and_compile_nothing(compilations):
    def fitted(partial, peak, decay):
        runner, optimizer = led(), partial(adam_with_gains, weight_decay=decay)
        lr = partial(warm_cosine, peak=peak, steps=18.0)
        member = runner.member(NETS[0], DATA, seed=0, optimizer=optimizer, lr=lr, **FIT)
        runner.train([member])
        return numbers(member.outcome().nets)

    fitted(jax.tree_util.Partial, 0.1, 0.1)
    compilations.clear()
    found = fitted(jax.tree_util.Partial, 0.01, 2.0)
    assert not compilations
    close(found, fitted(functools.partial, 0.01, 2.0))
