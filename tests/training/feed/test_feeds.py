"""How chunks reach the device."""

import jax
import numpy as np
import pytest

from helpers import close, numbers, regression
from mlpfit import Trainer, fit_many, init
from mlpfit.base.arrays import FINITE
from mlpfit.kernel.library import cores
from mlpfit.training import devices
from mlpfit.training.engine import Engine
from mlpfit.training.feed import fields
from mlpfit.training.feed.feeds import Feed, overlap
from mlpfit.training.feed.schedule import BatchSchedule

NET = init([3, 5, 1], seed=0)
X, Y = regression(3000)


def fitted(**options):
    trainer = Trainer(NET, optimizer="sgd", seed=0)
    trainer.fit(X, Y, epochs=6, batch_size=64, callback=id, **options)
    return trainer


@pytest.fixture
def host_gathers(monkeypatch, on_cpu):
    monkeypatch.setenv("MLPFIT_KERNEL", "xla")


def test_a_cpu_reads_two_aligned_buffers_in_turn_and_in_place(calls, host_gathers):
    fitted()
    addresses = [call.batches["x"].ctypes.data for call in calls]
    assert addresses == addresses[:2] * 3
    assert addresses[0] != addresses[1]
    for call in calls:
        for buffer in call.batches.values():
            assert jax.device_put(buffer).unsafe_buffer_pointer() == buffer.ctypes.data


def record(monkeypatch, events, cls, method):
    original = getattr(cls, method)

    def spy(*arguments):
        events.append(method)
        return original(*arguments)

    monkeypatch.setattr(cls, method, spy)


def test_the_next_chunk_is_gathered_before_the_last_one_is_waited_for(monkeypatch, host_gathers):
    events = []
    for cls, method in (fields.Field, "read"), (Engine, "train"), (Engine, "fetch"):
        record(monkeypatch, events, cls, method)
    fitted()
    gather = ["read", "read"]  # Of x and of y.
    assert events == [*gather, *["train", *gather, "fetch"] * 5, "train", "fetch"]


def test_an_accelerator_holds_the_data_if_it_can_and_else_is_streamed_it(monkeypatch):
    unshuffled = numbers(fitted(shuffle=False).net)
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
    expected, events = numbers(fitted().net), []
    record(monkeypatch, events, fields.Field, "blocks")  # The whole field is uploaded.
    record(monkeypatch, events, fields.Field, "read")  # Some rows are gathered on the host.
    size = X.nbytes + Y.nbytes
    for free_bytes, way in (10 * size, "blocks"), (size, "read"):
        monkeypatch.setattr(devices.Placement, "free_bytes", lambda self, free=free_bytes: free)
        events.clear()
        close(numbers(fitted().net), expected)
        assert set(events) == {way}
        assert way == "read" or len(events) == 2
        close(numbers(fitted(shuffle=False).net), unshuffled)


class LateReader:
    """Work that reads its batches only when it is waited for, as a slow compiled call might."""

    def __init__(self, arrays):
        self.arrays, self.at_start = arrays, arrays["x"].copy()
        self.at_end = None

    def block_until_ready(self):
        self.at_end = self.arrays["x"].copy()


@pytest.mark.parametrize("ahead", [False, True])
def test_a_buffer_is_refilled_only_when_all_who_borrowed_it_are_done(ahead, on_cpu):
    place = devices.place(None)
    x = fields.Field.of(X, "x", place, sharded=False).taken_in(fields.Intake(FINITE), (3,))
    schedule = BatchSchedule([fields.Dataset({"x": x}, range(len(x)))], 500, 500)
    chunks = Feed(schedule, place, None, stacked=False).chunks(schedule.spans(1, [1]))
    readers = []
    for chunk, first in overlap(chunks, lambda chunk: chunk.lend(LateReader), ahead=ahead):
        readers += [first, chunk.lend(LateReader)]  # A replay.
    assert len(readers) == 12
    for reader in readers[:-4]:  # The last two buffers are not refilled.
        np.testing.assert_array_equal(reader.at_end, reader.at_start)


def test_a_member_that_stops_leaves_its_neighbours_as_they_would_be():
    x, _ = regression(20 * 64, inputs=16)
    ys = [np.zeros(len(x)), 30 * x[::-1, 0]] * cores()
    options = {"epochs": 6, "batch_size": 64, "timeout": 1e6, "seeds": range(len(ys))}
    plain, stopping = (
        fit_many([16, 128, 128, 1], [x] * len(ys), ys, target_loss=target, **options)
        for target in (None, 5.0)
    )
    assert [history.stop_reason for history in stopping.histories[:2]] == ["target_loss", "epochs"]
    assert stopping.nets[1::2] == plain.nets[1::2]
