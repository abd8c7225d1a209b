"""One file for a whole run: the caller's own values in a checkpoint, and single nets out of it."""

import collections
import random
import threading
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import mlpfit
from helpers import python
from mlpfit import InputError, Trainer, init

NET = init([3, 1], seed=0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


def restored(path, extra):
    Trainer(NET).save(path, extra=extra)
    return Trainer.load(path).extra


def test_plain_values_come_back_in_their_own_types(path):
    extra = {
        "numbers": [1200, 2**100, 0.1, -float("inf"), True, None],
        "numpy": np.random.default_rng(0).bit_generator.state,
        "python": random.Random(0).getstate(),
        7: {"leaf": "other", "dict": [], "": {}, "é\ud800": ((),)},
        "scalars": [np.float32(0.1), np.float64(0.1), np.int64(3), np.True_],
    }
    assert repr(restored(path, extra)) == repr(extra)


@pytest.mark.parametrize("extra", [None, {}, 0, "text"])
def test_so_does_anything_at_the_top(path, extra):
    assert restored(path, extra) == extra


def test_arrays_come_back_whole_and_writable_and_the_library_reads_them(path):
    grid = np.arange(600_000).reshape(1000, 600)
    arrays = [grid.T, grid[::3, ::-2], grid.astype(">i4"), grid > 5, np.zeros((0, 3)), np.array(2)]
    arrays += [np.uint8([1, 2, 3]), np.float16([np.nan, -np.inf]), jnp.ones(3, jnp.bfloat16)]
    for found, given in zip(restored(path, arrays), arrays, strict=True):
        assert (found.dtype.name, found.shape) == (given.dtype.name, given.shape)
        np.testing.assert_array_equal(found.astype(float), np.asarray(given, float))
        assert found.flags.writeable
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["extra/1"], arrays[1])


def test_nets_and_keys_come_back(path):
    key, target = jax.random.key(3), init([2, 4, 1], seed=1).with_scaling(1, 2)
    found = restored(path, {"key": key, "target": target})
    assert (found["key"], found["target"]) == (key, target)
    assert mlpfit.load(path) == NET


def test_a_later_save_stores_only_what_it_is_given(path):
    Trainer(NET).save(path, extra={"t": 1})
    Trainer.load(path).save(path)
    assert Trainer.load(path).extra is None


def test_equal_trainers_write_the_same_bytes(path):
    def content():
        Trainer(NET, seed=0).save(path, extra={"t": np.arange(3)})
        return path.read_bytes()

    assert len({content() for _ in range(10)}) == 1


def test_it_is_under_the_checksum(path):
    Trainer(NET).save(path, extra={"t": 1200, "replay": np.frombuffer(b"transitions", np.uint8)})
    whole = path.read_bytes()
    for old, new in (b"1200", b"1201"), (b"transitions", b"transitionz"):
        path.write_bytes(whole.replace(old, new))
        for load in Trainer.load, mlpfit.load:
            with pytest.raises(InputError, match="checksum"):
                load(path)


CIRCLE = []
CIRCLE.append(CIRCLE)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.random.default_rng(0), r"extra\['a'\]\[0\] is a Generator.*bit_generator\.state"),
        (collections.deque(), "is a deque"),
        (np.ma.masked_array([1.0], [True]), "is a MaskedArray"),
        (np.array([{}]), r"extra\['a'\]\[0\] has dtype object"),
        (np.array(["text"]), "has dtype <U4"),
        ({(1, 2): 3}, r"has the key \(1, 2\)"),
        (CIRCLE, "nested more than"),
    ],
)
def test_what_would_need_a_pickle_is_refused_and_the_old_file_stays(path, value, message):
    Trainer(NET).save(path, extra="old")
    with pytest.raises(InputError, match=message):
        Trainer(NET).save(path, extra={"a": [value]})
    assert Trainer.load(path).extra == "old"
    assert list(path.parent.iterdir()) == [path]


def test_a_description_too_long_to_be_read_is_not_written(path):
    with pytest.raises(InputError, match="description takes"):
        Trainer(NET).save(path, extra="x" * 10**8)
    assert not path.exists()


def test_a_buffer_is_not_copied(path):
    trainer, replay = Trainer(NET), np.ones((2**20, 8), np.float32)
    trainer.save(path)
    tracemalloc.start()
    trainer.save(path, extra=[replay, replay.T])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < replay.nbytes / 4


def test_a_buffer_that_another_thread_fills_still_gives_a_file_that_opens(path):
    replay, is_saved = np.zeros(2**22), threading.Event()

    def fill():
        while not is_saved.is_set():
            replay[:] += 1

    (actor := threading.Thread(target=fill)).start()
    try:
        assert restored(path, replay).shape == replay.shape
    finally:
        is_saved.set()
        actor.join()


Heads = collections.namedtuple("Heads", "policy value")
NETS = [init([3, 1], seed=seed) for seed in range(7)]


@pytest.fixture
def agent(path):
    stacked = jax.tree.map(lambda *own: jnp.stack(own), NETS[3].to_flax(), NETS[4].to_flax())
    tree = {
        "critics": NETS[1:3],
        "critic": {"net": NETS[0], "scale": 1.0},
        "ensemble": stacked,
        "both": Heads(*NETS[5:]),
        "half": jnp.ones(2, jnp.bfloat16),
    }
    Trainer(tree, objective={"critics": lambda *_: 0.0}).save(path, extra={"t": 1})
    return path


def test_a_part_is_loaded_by_its_name(agent):
    parts = ["critic", "critics/0", "critics/1", "ensemble/0", "ensemble/1"]
    parts += ["both/policy", "both/value"]
    assert [mlpfit.load(agent, part=part) for part in parts] == NETS


def test_an_agents_nets_may_be_kept_as_the_best_so_far(path):
    stacked = jax.tree.map(lambda *own: jnp.stack(own), NETS[3].to_flax(), NETS[4].to_flax())
    nets = Trainer({"critics": stacked}, objective=lambda *_: 0.0).net
    assert restored(path, nets) == {"critics": NETS[3:5]}


def test_that_needs_no_jax(agent):
    code = (
        "import mlpfit, sys; print(mlpfit.load(sys.argv[1], part='critic'), 'jax' in sys.modules)"
    )
    assert python(code, agent) == "<Net 3-1> False\n"


@pytest.mark.parametrize(
    ("part", "message"),
    [(None, "holds 7 nets"), ("critics", "holds 2 nets"), ("half", "0 nets"), ("crit", "0 nets")],
)
def test_a_part_that_is_not_one_net_is_refused_with_the_choices(agent, part, message):
    with pytest.raises(InputError, match=f"{message}.*'critics/1'"):
        mlpfit.load(agent, part=part)
