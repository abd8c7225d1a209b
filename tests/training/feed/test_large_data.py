import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import close, numbers, regression
from mlpfit import InputError, Trainer, fit_many, init
from mlpfit.training.feed import fields, schedule, shuffling
from mlpfit.training.feed.shuffling import Order, Shuffler

NET = init([3, 5, 1], seed=0)
X, Y = regression(3000)


@pytest.fixture
def all_is_large(monkeypatch):
    monkeypatch.setattr(fields, "SMALL_BYTES", 0)
    monkeypatch.setattr(fields, "_BLOCK_BYTES", 20_000)


def mapped(folder, array):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def fitted(x, y, **options):
    trainer = Trainer(NET, optimizer="sgd", seed=0, **options)
    trainer.fit(x, y, epochs=2, batch_size=64, validation_split=0.1)
    return trainer


@pytest.mark.parametrize("cuts", [None, [1, 1, 1700]])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_files_and_shards_equal_arrays(tmp_path, all_is_large, either_path, cuts, dtype):
    x, y = (
        [mapped(tmp_path, part) for part in np.split(a, cuts)] if cuts else mapped(tmp_path, a)
        for a in (X.astype(dtype), Y[:, 0])
    )
    streamed, plain = fitted(x, y), fitted(X, Y)
    close(numbers(streamed.net), numbers(plain.net), 1e-6)
    close(streamed.evaluate(x, y)["loss"], np.mean((plain.predict(X) - Y) ** 2))
    close(streamed.predict(x), plain.predict(X))


class MadeOnDemand:
    """Rows that are not held anywhere."""

    shape, dtype = X.shape, X.dtype

    def __len__(self):
        return len(X)

    def __getitem__(self, rows):
        assert not isinstance(rows, int), "NumPy is reading it row by row"
        return X[rows].copy()

    def whole(self):
        return X.copy()


@pytest.mark.parametrize("is_large", [False, True])
def test_rows_that_are_made_on_demand_equal_arrays(is_large, request, either_path):
    if is_large:
        request.getfixturevalue("all_is_large")
    assert fitted(MadeOnDemand(), Y).net == fitted(X, Y).net


def test_a_fault_deep_in_large_data_changes_nothing(all_is_large, either_path):
    x = X.copy()
    x[2900, 1] = np.nan
    trainer = Trainer(NET)
    with pytest.raises(InputError, match=r"x\[2900\]\[1\] is nan"):
        trainer.fit(x, Y, epochs=1, batch_size=1, shuffle=False)
    assert (trainer.net, trainer.history.epochs) == (NET, 0)


USES = {
    "fit": lambda trainer, x, y: trainer.fit(x, y, epochs=1),
    "evaluate": lambda trainer, x, y: trainer.evaluate(x, y),
    "predict": lambda trainer, x, y: trainer.predict(x),
    "a split": lambda trainer, x, y: trainer.fit(x, y, epochs=1, validation_split=0.5),
    "scaling": lambda trainer, x, y: trainer.fit(x, y, epochs=1, scale="standard"),
    "folds": lambda trainer, x, y: fit_many(trainer.net, x, y, epochs=1, folds=[range(500)]),
}
CHUNKS_HELD = {"fit": 6, "evaluate": 6, "predict": 3, "a split": 8, "scaling": 9, "folds": 8}
"""Two buffers, two more to validate, and one chunk's rows in float64 as they are converted."""


@pytest.mark.parametrize("use", USES)
@pytest.mark.slow
def test_memory_for_a_large_file_is_bounded_by_the_chunk(use, tmp_path, on_cpu):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (50_000, 600))
    y = np.zeros(len(x), np.float32)
    USES[use](Trainer(init([600, 1])), x[:5000], y[:5000])  # Compiling takes memory too.
    trainer = Trainer(init([600, 1]))
    tracemalloc.start()
    USES[use](trainer, x, y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < CHUNKS_HELD[use] * schedule.CPU_BYTES < x.nbytes / 3


@given(st.integers(1, 9000), st.sampled_from([0, shuffling.WINDOW_BYTES // 3000]), st.data())
def test_an_order_is_a_permutation_however_it_is_read(length, disk_row_bytes, data):
    def order(epoch=0):
        return Order(length, Shuffler([1], epoch), disk_row_bytes)

    whole, cut = order().between(0, 2 * length), data.draw(st.integers(0, 2 * length - 1))
    assert (np.sort(whole.reshape(2, -1)) == np.arange(length)).all()
    assert (order().between(cut, 2 * length) == whole[cut:]).all()
    assert (order(1).between(0, length) == whole[length:]).all()


def test_a_disk_is_read_in_long_runs_and_sorted_data_still_mixes():
    window = Order(2_000_000, Shuffler([0]), 4096).between(0, 2**16)
    assert np.count_nonzero(np.diff(np.sort(window)) > 1) <= 1024
    assert len(np.unique(window[:256] // 200_000)) == 10


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_lower_precisions_learn_and_keep_float32_weights(precision):
    rough, exact = fitted(X, Y, precision=precision), fitted(X, Y)
    close(numbers(rough.net), numbers(exact.net), 0.02)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(rough.model)} == {"float32"}
    assert precision == "tf32" or rough.net != exact.net


def test_running_out_of_memory_gives_advice():
    def greedy(weight, batch, context, key):
        line = jax.random.uniform(key, (2**20,))
        return weight * (line[:, None] * line[None, : 2**19]).sort()[0, 0]

    with pytest.raises(MemoryError, match="batch_size"):
        Trainer(1.0, objective=greedy).step({"x": [0]})


def test_a_sequence_of_rows_that_has_a_shape_and_a_dtype_is_read_as_an_array():
    x, y = regression(40)

    class Rows:
        shape, dtype = x.shape, x.dtype

        def __len__(self):
            return len(x)

        def __getitem__(self, row):
            return x[int(row)]

    def trained(inputs):
        trainer = Trainer(init([3, 1], seed=0), seed=0)
        trainer.fit(inputs, y, epochs=1)
        trainer.step(inputs, y)
        return trainer.net

    assert trained(Rows()) == trained(x)
