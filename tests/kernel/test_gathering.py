"""A fit that gathers its batches inside its loop, from the caller's own arrays."""

import gc
import tracemalloc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mlpfit
from helpers import numbers, regression
from kernel.stacks import needs_kernel
from mlpfit import InputError, Trainer
from mlpfit.kernel.gathering import InPlace
from mlpfit.kernel.xla import Kernel
from mlpfit.training.feed.feeds import Feed

pytestmark = [needs_kernel, pytest.mark.usefixtures("on_cpu")]


@pytest.fixture(autouse=True)
def best_kernel(monkeypatch):
    monkeypatch.delenv("MLPFIT_KERNEL", raising=False)
    Kernel.choose(threads=1, largest_layer=0)  # It hands XLA the custom calls.


@pytest.mark.parametrize("threads", [1, 3])
def test_rows_of_any_shape_and_dtype_are_those_that_numpy_takes(threads):
    rng = np.random.default_rng(0)
    arrays = {
        "wide": rng.random((500, 9, 101), np.float32),
        "one": rng.integers(9, size=500, dtype=np.int32),
        "flags": rng.random((500, 3)) > 0.5,
        "halves": rng.random((501, 1)).astype(np.float16)[1:],
        "nothing": np.zeros((500, 0), np.float32),
    }
    picked = np.int32([0, 499, *rng.integers(500, size=201)])
    found = jax.jit(InPlace.take)(InPlace.of(arrays, threads), picked)
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array[picked], strict=True)


def test_a_running_program_keeps_the_arrays_alive():
    array = np.arange(9, dtype=np.float32)
    alive = weakref.ref(array)
    program = jax.jit(lambda source, large: source.take(jnp.int32(large.min()[None]))["x"])
    slow = jax.jit(lambda a: jax.lax.fori_loop(0, 30, lambda _, a: (a @ a) / 1000, a) + 4)
    ones = jnp.ones((1000, 1000))
    program(InPlace.of({"x": array}, 1), slow(ones)).block_until_ready()
    result = program(InPlace.of({"x": array}, 1), slow(ones))
    del array
    gc.collect(0)
    was_alive, was_running = alive() is not None, not result.is_ready()
    assert (was_running, was_alive, result.tolist()) == (True, True, [5])


def test_a_fit_copies_no_data_and_gives_the_bytes_of_one_that_the_host_gathers_for(monkeypatch):
    x, y = regression(40_000, 100)

    def fit(x):
        trainer = Trainer(mlpfit.init([100, 4, 1], seed=0), seed=0)
        history = trainer.fit(x, y, epochs=2, validation_split=0.1)
        return numbers(trainer.net).tobytes(), history

    expected = fit(x.astype(np.float64))
    fit(x)
    monkeypatch.setattr(Feed, "_gather_on_host", None)
    tracemalloc.start()
    found, (_, peak) = fit(x), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (found == expected, peak < x.nbytes / 4) == (True, True)


@pytest.mark.parametrize("options", [{}, {"callback": lambda status: 1 / 0}], ids=["", "callback"])
def test_a_fault_in_large_data_is_found_before_anything_changes(options):
    x, y = regression(40_000, 100)
    x[39_123, 7] = np.inf
    trainer = Trainer(net := mlpfit.init([100, mlpfit.Dense(4, "tanh"), 1], seed=0))
    with pytest.raises(InputError, match=r"x\[39123\]\[7\] is inf"):
        trainer.fit(x, y, epochs=2, **options)
    assert (trainer.net, trainer.updates) == (net, 0)
