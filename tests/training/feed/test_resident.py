"""An upload that runs out of memory, as on a card that other programs have filled."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import close, in_batches, numbers, regression, sgd_by_hand
from mlpfit import InputError, Trainer, fit_many, init
from mlpfit.training import runner
from mlpfit.training.devices import Placement, running
from mlpfit.training.feed import feeds, fields

pytestmark = pytest.mark.usefixtures("as_gpu")
NET = init([3, 5, 1], seed=0)
X, Y = regression(40 * 16)
SGD = {"optimizer": "sgd", "lr": 0.1, "seed": 0}


def at_once(array):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate.")


def in_the_driver(array):
    raise jax.errors.JaxRuntimeError("INTERNAL: Failed to load: CUDA_ERROR_OUT_OF_MEMORY")


@jax.jit
def needing_a_petabyte(array):
    rows = jnp.broadcast_to(array.ravel()[0] + jnp.arange(2**24), (2**24, 2**24))
    return array + jnp.sort(rows, axis=0)[5, 5]


def later(array):
    """A CPU gives this array at once, and fails when it is waited for or used."""
    return needing_a_petabyte(jax.device_put(np.array(array), jax.devices("cpu")[0]))


class FullCard:
    """The second array of an upload that `owner.name` makes goes to `fail`."""

    def __init__(self, monkeypatch, owner, name, fail):
        self.taken, self.held_when_streaming = [], None
        make, hold, read = getattr(owner, name), feeds.Resident.hold, fields.Field.read

        def make_or_fail(*arguments):
            array = make(*arguments)
            self.taken.append(weakref.ref(array))
            return fail(array) if len(self.taken) == 2 else array

        def hold_on_full_card(*arguments):
            with monkeypatch.context() as patch:
                patch.setattr(owner, name, make_or_fail)
                return hold(*arguments)

        def read_on_host(*arguments):
            if self.held_when_streaming is None:
                self.held_when_streaming = sum(array() is not None for array in self.taken)
            read(*arguments)

        monkeypatch.setattr(feeds.Resident, "hold", hold_on_full_card)
        monkeypatch.setattr(fields.Field, "read", read_on_host)


@pytest.fixture
def large_data(monkeypatch):
    """`X` and `Y` are then uploaded in several blocks each."""
    monkeypatch.setattr(fields, "SMALL_BYTES", 100)
    monkeypatch.setattr(feeds, "SMALL_BYTES", 100)
    monkeypatch.setattr(fields, "_BLOCK_BYTES", Y.nbytes // 2)


@pytest.fixture
def no_collector():
    """A card's memory must come back at once, and not when the collector next runs."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("fail", [at_once, in_the_driver, later])
@pytest.mark.parametrize("stage", ["whole", "block", "join"])
def test_a_failed_upload_is_freed_and_the_data_is_streamed(
    stage, fail, monkeypatch, request, no_collector
):
    if stage != "whole":
        request.getfixturevalue("large_data")
    maker = (jnp, "concatenate") if stage == "join" else (Placement, "put")
    card, trainer = FullCard(monkeypatch, *maker, fail), Trainer(NET, **SGD)
    trainer.fit(X, Y, epochs=1, batch_size=16, shuffle=False)
    assert card.held_when_streaming == 0
    close(numbers(trainer.net), sgd_by_hand(NET, in_batches(16, X, Y), 0.1))


@pytest.mark.slow
def test_a_shuffled_fit_a_sweep_and_a_score_are_the_same_and_try_one_upload(monkeypatch):
    options = {"epochs": 3, "batch_size": 16, "validation_split": 0.2}

    def fit():
        trainer = Trainer(NET, **SGD)
        trainer.fit(X, Y, **options)
        return [*numbers(trainer.net), *trainer.history["val_loss"]]

    def sweep():
        return fit_many(NET, X, Y, **SGD | {"lr": [0.1, 0.01]}, **options).predict(X)

    def score():
        return Trainer(NET).evaluate(X, Y)["loss"]

    for call in fit, sweep, score:
        held = call()
        with monkeypatch.context() as patch:
            card = FullCard(patch, Placement, "put", at_once)
            close(call(), held)
        assert (len(card.taken), card.held_when_streaming) == (2, 0)


def test_another_error_of_an_upload_is_raised(monkeypatch):
    def broken(array):
        raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS")

    FullCard(monkeypatch, Placement, "put", broken)
    with pytest.raises(jax.errors.JaxRuntimeError, match="ILLEGAL_ADDRESS"):
        Trainer(NET, **SGD).fit(X, Y, epochs=1, batch_size=16)


def test_bad_input_that_speaks_of_memory_stays_bad_input():
    with pytest.raises(InputError), running():
        raise InputError("y[3] is 'Out of memory', which is no class of the net.")


@pytest.mark.parametrize(("members_a_group", "uploads"), [(4, 2), (2, 12)])
def test_groups_that_take_turns_hold_one_copy_for_each_fold(members_a_group, uploads, monkeypatch):
    monkeypatch.setattr(runner, "_bytes_needed", lambda member: 2**28 // members_a_group)
    monkeypatch.setattr(Placement, "free_bytes", lambda placement: 2**30)
    upload, uploaded, rows_held = vars(feeds.Resident)["_upload"], [], []

    def noting(resident, field):
        (array,) = upload(resident, field)
        uploaded.append((weakref.ref(array), len(field)))
        rows_held.append(sum(rows for each, rows in uploaded if each() is not None))
        return [array]

    monkeypatch.setattr(feeds.Resident, "_upload", noting)
    fit_many([3, 1], X, Y, epochs=1, seeds=range(4), folds=3, scale="standard")
    assert max(rows_held) <= 3 * (len(X) + len(Y))
    assert len(uploaded) <= uploads
