"""How chunks reach the device."""

import jax

from helpers import close, numbers, regression
from mlpfit import Trainer, init
from mlpfit.data import fields, placement
from mlpfit.engine.engine import Engine

NET = init([3, 5, 1], seed=0)
X, Y = regression(3000)


def fitted():
    trainer = Trainer(NET, optimizer="sgd", seed=0)
    trainer.fit(X, Y, epochs=6, batch_size=64, callback=id)
    return trainer


def test_a_cpu_reads_two_aligned_buffers_in_turn_and_in_place(calls, on_cpu):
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


def test_the_next_chunk_is_gathered_before_the_last_one_is_waited_for(monkeypatch, on_cpu):
    events = []
    for cls, method in (fields.Field, "read"), (Engine, "train"), (Engine, "fetch"):
        record(monkeypatch, events, cls, method)
    fitted()
    gather = ["read", "read"]  # Of x and of y.
    assert events == [*gather, *["train", *gather, "fetch"] * 5, "train", "fetch"]


def test_an_accelerator_holds_the_data_if_it_can_and_else_is_streamed_it(monkeypatch):
    expected, events = numbers(fitted().net), []
    monkeypatch.setattr(placement, "is_accelerator", lambda device: True)
    record(monkeypatch, events, fields.Field, "blocks")  # The whole field is uploaded.
    record(monkeypatch, events, fields.Field, "read")  # Some rows are gathered on the host.
    size = X.nbytes + Y.nbytes
    for free_bytes, way in (10 * size, "blocks"), (size, "read"):
        monkeypatch.setattr(placement.Placement, "free_bytes", lambda self, free=free_bytes: free)
        events.clear()
        close(numbers(fitted().net), expected)
        assert set(events) == {way}
        assert way == "read" or len(events) == 2
