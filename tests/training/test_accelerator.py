"""What the host does on an accelerator's path: its transfers, its waits and its own work.

The tests share one net and one batch size, so that a card compiles little.
"""

import sys
import threading
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import close, in_batches, numbers, regression, sgd_by_hand
from mlpfit import DivergedError, InputError, Trainer, fit_many, init
from mlpfit.core import settings
from mlpfit.training import devices
from mlpfit.training.engine import Engine
from mlpfit.training.feed import fields

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_gpu")]
NET = init([3, 5, 1], seed=0)
X, Y = regression(33 * 16)
SGD = {"optimizer": "sgd", "lr": 0.1}


def sgd(net=NET, **options):
    return Trainer(net, seed=0, **SGD | options)


@pytest.fixture
def captured(as_gpu):
    """For counts that go by the length of a chunk."""
    if devices.place(None).needs_fixed_loops:
        pytest.skip("this card's loops are driven by the host")


class Traffic:
    """Uploads as JAX's own guard logs them, and in order each start of a chunk and each read."""

    def __init__(self, capfd):
        self._capfd = capfd
        self.events = []

    def during(self, work):
        self._capfd.readouterr()
        self.events.clear()
        work()
        self.uploads = self._capfd.readouterr().err.count("host-to-device transfer")
        self.reads = [event for event in self.events if event != "start"]
        return self


@pytest.fixture
def traffic(monkeypatch, capfd):
    found, guard = Traffic(capfd), jax.transfer_guard_host_to_device

    def spy_on(owner, name, event_of):
        original = getattr(owner, name)

        def spy(first, *rest, **options):
            if (event := event_of(first)) is not None:
                found.events.append(event)
            return original(first, *rest, **options)

        monkeypatch.setattr(owner, name, spy)

    spy_on(Engine, "train", lambda engine: "start")
    spy_on(jax, "block_until_ready", lambda tree: 0)
    for name in "asarray", "array":  # A read is noted by its number of elements.
        spy_on(np, name, lambda array: array.size if isinstance(array, jax.Array) else None)
    unguarded = [(setting, value) for setting, value in settings._FOR_RUNNING if setting != guard]  # noqa: SLF001
    monkeypatch.setattr(settings, "_FOR_RUNNING", unguarded)
    before = guard.value
    jax.config.update(guard.name, "log_explicit")  # For all threads.
    yield found
    jax.config.update(guard.name, before)


@pytest.mark.parametrize("rows", [16, 3 * 16 + 5, 33 * 16])
@pytest.mark.parametrize("fixed", [False, True], ids=["captured", "driven by the host"])
def test_any_number_of_steps_equals_numpy(rows, fixed, request):
    if fixed:
        request.getfixturevalue("host_drives_loops")
    trainer = sgd()
    trainer.fit(X[:rows], Y[:rows], epochs=1, batch_size=16, shuffle=False)
    batches = in_batches(16, X[:rows], Y[:rows])
    close(numbers(trainer.net), sgd_by_hand(NET, batches, 0.1))
    assert trainer.updates == len(batches)


def test_an_epoch_of_33_steps_runs_33(captured):
    ran = []

    def counted(y, predicted):
        jax.debug.callback(lambda: ran.append(1))
        return (y - predicted) ** 2

    Trainer(init([3, 1]), loss=counted).fit(X, Y, epochs=2, batch_size=16, callback=id)
    jax.effects_barrier()
    assert len(ran) == 66


def test_a_host_that_drives_the_loop_has_few_empty_steps_and_no_bound_to_test(
    host_drives_loops, calls, monkeypatch
):
    monkeypatch.delattr(jax.lax, "fori_loop")
    sgd().fit(X, Y, epochs=2, batch_size=16, callback=id)
    assert [(call.steps, len(call.batches["x"])) for call in calls] == [(32, 32), (1, 4)] * 2


def test_other_epochs_and_rows_compile_nothing(captured, compilations):
    sgd().fit(X, Y, epochs=1, batch_size=16)
    compilations.clear()
    for epochs, rows in (2, 20), (7, 333), (40, 528):
        sgd().fit(X[:rows], Y[:rows], epochs=epochs, batch_size=16)
    assert not compilations


def test_a_chunk_is_started_before_the_last_one_is_read(captured, traffic):
    trainer = sgd()
    events = traffic.during(lambda: trainer.fit(X, Y, epochs=30, batch_size=16)).events
    tallies = 256 + 1  # A loss for each step, and whether all stayed finite.
    assert events == ["start", *["start", tallies] * 3, tallies]


def test_validation_costs_six_small_uploads_and_two_reads_a_chunk_and_none_an_epoch(
    captured, traffic
):
    def fit(epochs):
        trainer = sgd()
        traffic.during(lambda: trainer.fit(X, Y, epochs=epochs, batch_size=16, **options))
        return np.array([traffic.uploads, len(traffic.reads)])

    options = {"validation_split": 0.1, "patience": 99}
    fit(1)
    assert list(-fit(2) + fit(5)) == [0, 0]
    assert list(-fit(5) + fit(30)) == [3 * 6, 3 * 2]  # A chunk has 256 steps, and an epoch 30.
    assert traffic.events[:2] == ["start", "start"]


@pytest.mark.parametrize(
    "options",
    [{"validation_data": (X[:50], -Y[:50]), "patience": 2}, {"target_loss": 0.01}],
    ids=["patience", "target_loss"],
)
def test_a_run_that_stops_keeps_nothing_of_the_chunk_that_was_ahead(options, calls):
    ahead, in_turn = sgd(), sgd()
    in_turn.fit(X, Y, epochs=99, batch_size=16, callback=id, **options)
    calls.clear()
    ahead.fit(X, Y, epochs=99, batch_size=16, **options)
    assert sum(call.steps for call in calls) > 33 * ahead.history.epochs
    assert ahead.history.stop_reason == in_turn.history.stop_reason != "epochs"
    for trainer in ahead, in_turn:
        trainer.fit(X, Y, epochs=1, batch_size=16)
    assert ahead.updates == in_turn.updates
    close(numbers(ahead.net), numbers(in_turn.net))


def test_a_run_that_diverges_keeps_its_last_finite_step():
    x, trainer = np.tile(X, (20, 1)), sgd()
    y = np.tile(Y, (20, 1))
    x[300 * 16] = 1e30
    with pytest.raises(DivergedError, match="epoch 1, at batch 301"):
        trainer.fit(x, y, epochs=1, batch_size=16, shuffle=False)
    close(numbers(trainer.net), sgd_by_hand(NET, in_batches(16, x, y)[:300], 0.1), 1e-4)


def test_a_callback_can_set_the_rate_of_the_very_next_epoch():
    trainer, once = sgd(), sgd()
    trainer.fit(X, Y, epochs=3, batch_size=16, callback=lambda _: setattr(trainer, "lr", 0))
    once.fit(X, Y, epochs=1, batch_size=16)
    close(numbers(trainer.net), numbers(once.net))


def test_members_that_stop_apart_equal_their_lone_fits_held_or_streamed(monkeypatch):
    monkeypatch.setattr("mlpfit.training.history._STEPS_AT_ONCE", 1100)  # Four members at a time.
    rates, lengths = [0.1, 0.02, 1e9], [528, 100, 300]
    xs, ys = [X[:rows] for rows in lengths], [Y[:rows] for rows in lengths]
    options = {"epochs": 40, "batch_size": 16, "target_loss": 0.02}
    held = fit_many(NET, xs, ys, lr=rates, seeds=range(3), optimizer="sgd", **options)
    reasons = [row["stop_reason"] for row in held.table()]
    assert set(reasons) == {"target_loss", "epochs", "diverged"}
    monkeypatch.setattr(devices.Placement, "free_bytes", lambda self: 0)
    for i in range(6):
        lone = Trainer(NET, optimizer="sgd", lr=rates[i // 3], seed=i % 3)
        lone.fit(xs[i % 3], ys[i % 3], **options)
        close(numbers(held[i]), numbers(lone.net), 1e-4)
        close(held.histories[i]["loss"], lone.history["loss"], 1e-4)
    assert np.isfinite([numbers(net) for net in held[6:]]).all()


def python_calls(work):
    """Those of the threads that `work` starts."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    threading.setprofile(lambda *first: sys.setprofile(note))
    try:
        work()
    finally:
        threading.setprofile(None)
    return count


def test_the_hosts_work_for_an_epoch_grows_with_neither_members_nor_rows(captured, traffic):
    def for_three_epochs(members, rows):
        def cost(epochs):
            def sweep():
                x, y = regression(rows)
                fit_many([3, 1], x, y, seeds=range(members), epochs=epochs, **options)

            calls = python_calls(lambda: traffic.during(sweep))
            return np.array([calls, traffic.uploads, len(traffic.reads)])

        options = {"batch_size": 16, "folds": 2, "lr": 0, "patience": 99}
        # A call may compile, or trace again what a cache has dropped. So the cheapest one counts.
        short, long = (np.min([cost(epochs) for _ in range(3)], axis=0) for epochs in (2, 5))
        return long - short

    few, many = for_three_epochs(2, 300), for_three_epochs(64, 1000)
    assert list(few[1:]) == list(many[1:]) == [0, 0]
    assert max(few[0], many[0]) < 100


def test_a_thousand_members_go_sixty_steps_at_a_time(captured, monkeypatch):
    class StartedError(Exception):
        pass

    def stop(self, spans):
        raise StartedError(next(iter(spans)).steps)

    monkeypatch.setattr("mlpfit.training.feed.feeds.Feed.chunks", stop)
    monkeypatch.setattr(devices.Placement, "total_bytes", lambda self: 60 * 2**30)
    with pytest.raises(StartedError, match=r"^60\n"):
        fit_many([16, 1], *regression(4096, 16), seeds=range(1024), epochs=10)


def test_a_million_predictions_are_read_in_a_few_blocks(traffic, compilations):
    trainer, (x, _) = Trainer(init([16, 64, 1], seed=0)), regression(10**6, 16)
    found = []
    assert len(traffic.during(lambda: found.append(trainer.predict(x))).reads) <= 8
    close(found[0][::997], trainer.net.predict(x[::997]))
    compilations.clear()
    trainer.predict(x[:700_001])
    assert not compilations


def test_a_sharded_run_gathers_each_devices_share_where_it_lies(traffic, calls):
    def uploads(epochs):
        work = lambda: trainer.fit(X, Y, epochs=epochs, batch_size=16, callback=id)  # noqa: E731
        return traffic.during(work).uploads

    trainer = sgd(devices=jax.devices("cpu"))
    uploads(1)
    assert uploads(3) - uploads(1) <= 2 * 2 * 4  # A position and the rows, to each device.
    for batches in calls[0].batches.values():
        assert [shard.data.shape[1] for shard in batches.addressable_shards] == [4] * 4
    assert all(a.is_fully_replicated for a in jax.tree.leaves(calls[0].engine.state))


SCALED = NET.with_scaling([5, 0, -1], [2, 1, 0.5], clip=3)


@pytest.mark.parametrize("net", [NET, SCALED], ids=["plain", "scaled"])
def test_a_step_leaves_device_arrays_where_they_are(net, traffic):
    x, y = jnp.asarray(X[:64]), jnp.asarray(Y[:64] > 0)
    on_device, from_host = sgd(net), sgd(net)
    on_device.step(x, y)
    traffic.during(lambda: on_device.step(x, y))
    assert traffic.uploads == 1  # The number of rows.
    assert traffic.reads == [1, 64 + 2]  # That all was sound. The residuals, the loss and a flag.
    on_device.step_many(x[:60].reshape(3, 20, 3), y[:60].reshape(3, 20))
    for rows in slice(64), slice(64), slice(20), slice(20, 40), slice(40, 60):
        from_host.step(X[rows], Y[rows] > 0)
    close(numbers(on_device.net), numbers(from_host.net))


def test_device_arrays_of_ever_new_sizes_stop_compiling(traffic, compilations):
    batches = [jax.device_put((X[:rows], Y[:rows])) for rows in range(49, 65)]
    trainer = sgd()
    for batch in batches[:9]:
        trainer.step(*batch)
    compilations.clear()
    for batch in batches[9:-1]:
        trainer.step(*batch)
    assert not compilations
    close(numbers(trainer.net), sgd_by_hand(NET, jax.device_get(batches[:-1]), 0.1))
    for batch in batches[0], batches[-1]:  # One of the first sizes, and one that is not padded.
        trainer.step(*batch)
        assert traffic.during(lambda batch=batch: trainer.step(*batch)).uploads == 1


def test_a_step_inside_a_jit_is_refused():
    with pytest.raises(InputError, match="x"):
        jax.jit(sgd().step)(X[:8], Y[:8])


def test_a_large_device_array_counts_against_the_memory_if_it_must_be_copied(monkeypatch):
    monkeypatch.setattr(fields, "SMALL_BYTES", 100)
    monkeypatch.setattr(devices.Placement, "free_bytes", lambda self: 1000)
    streamed, read = [], fields.Field.read
    monkeypatch.setattr(fields.Field, "read", lambda *given: streamed.append(read(*given)))
    for net in NET, SCALED:
        on_device, from_host = sgd(net), sgd(net)
        from_host.fit(X, Y, epochs=1, batch_size=16)
        streamed.clear()
        on_device.fit(*jax.device_put((X, Y)), epochs=1, batch_size=16)
        assert bool(streamed) == (net is SCALED)
        close(numbers(on_device.net), numbers(from_host.net))


def test_a_program_that_cannot_be_captured_is_run_plainly(monkeypatch, caplog):
    refused = {"xla_gpu_enable_command_buffer": "NO_SUCH_COMMAND"}
    monkeypatch.setattr(devices, "options_for_loops", lambda listed: refused)
    monkeypatch.setattr(devices, "_shared", cache(devices.Placement))
    net = init([3, 2, 1], seed=0)  # No other test has compiled it.
    trainer = sgd(net)
    trainer.fit(X[:32], Y[:32], epochs=2, batch_size=16, shuffle=False, callback=id)
    close(numbers(trainer.net), sgd_by_hand(net, 2 * in_batches(16, X[:32], Y[:32]), 0.1))
    assert caplog.text.count("capturing it failed") == 1


def distil(model, batch, teacher, key):
    return jnp.mean((model(batch["x"]) - teacher(batch["x"])) ** 2)


def test_each_device_of_a_sweep_gets_its_own_copy_of_the_context():
    teacher, cpus = init([3, 5, 1], seed=1), jax.devices("cpu")[1:3]
    options = {
        "objective": distil,
        "context": jax.device_put(teacher.to_flax()),
        "devices": cpus,
    }
    many = fit_many(NET, {"x": X[:64]}, seeds=range(2), epochs=1, **SGD, **options)
    for net in many:
        close(numbers(net), sgd_by_hand(NET, [(X[:64], teacher.predict(X[:64]))], 0.1))


def test_a_context_stays_on_the_device_and_is_checked(traffic):
    teacher, batch = init([3, 5, 1], seed=1), {"x": jnp.asarray(X[:64])}
    trainer, model = sgd(objective=distil), teacher.to_flax()
    trainer.step(batch, context=model)
    close(numbers(trainer.net), sgd_by_hand(NET, [(X[:64], teacher.predict(X[:64]))], 0.1))
    traffic.during(lambda: trainer.step(batch, context=model))
    assert (traffic.uploads, traffic.reads) == (0, [1, 1, 2])
    with pytest.raises(InputError, match=r"context.*Dense_0.* is nan"):
        trainer.step(batch, context=jax.tree.map(lambda leaf: leaf * np.nan, model))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("x", np.inf, r"x\[5\]\[0\] is inf"), ("action", 0.5, r"action\[5\] is 0.5")],
)
def test_a_fault_on_the_device_is_named_and_changes_nothing(field, value, message):
    batch = {"x": X[:64].copy(), "y": Y[:64], "action": np.zeros(64, np.float32)}
    batch[field][5] = value
    trainer = sgd(SCALED)
    with pytest.raises(InputError, match=message):
        trainer.step(jax.device_put(batch))
    assert trainer.updates == 0
