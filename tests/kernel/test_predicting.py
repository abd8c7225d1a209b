"""`Net.predict` on the kernel, against the same layers in float64 NumPy."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlpfit
from helpers import python, regression
from kernel.stacks import INSTRUCTION_SETS, Case, assert_agree, cases, needs_kernel
from mlpfit import Dense, InputError, Net, Trainer
from mlpfit.net.forward import Forward

pytestmark = needs_kernel


@pytest.fixture(autouse=True, scope="module")
def best_kernel():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MLPFIT_KERNEL", raising=False)
        yield


def drawn(case):
    params, x, _ = case.draw()
    return Net.from_flax(params, layers=case.layers), x


def in_doubles(net, x):
    return net._predict_in_doubles(x.astype(np.float64)).astype(np.float32)


def without_numpy(net, x, kernel=""):
    """A copy predicts, as a net keeps the kernel that it first took."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLPFIT_KERNEL", kernel)
        patch.setattr(Forward, "run", None)
        return pickle.loads(pickle.dumps(net)).predict(x)


@settings(max_examples=60)
@given(cases(), st.sampled_from([None, "softmax", "log_softmax"]))
def test_any_net_agrees_and_a_row_has_the_same_bytes_in_any_company(case, ending):
    *first, last = case.layers
    if ending and not last.residual:
        case = replace(case, layers=(*first, replace(last, activation=ending)))
    net, x = drawn(case)
    found = without_numpy(net, x)
    assert_agree([found], [in_doubles(net, x)])
    for kernel in INSTRUCTION_SETS:
        assert without_numpy(net, x[-1], kernel).tobytes() == found[-1].tobytes()


NET, X = drawn(Case((Dense(70, "elu"), Dense(33, "tanh", norm="layer"), Dense(3)), 5, 30_000))
FORMS = {
    "float64": np.float64,
    "columns": np.asfortranarray,
    "backwards": lambda x: x[::-1, ::-1],
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "integers": lambda x: np.int16(x * 3),
    "three axes": lambda x: x.reshape(2, -1, 5),
    "one row, repeated": lambda x: np.broadcast_to(x[0], x.shape),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [2, 1000, len(X)])
def test_any_array(form, rows):
    x = FORMS[form](X[:rows])
    for net in NET, NET.with_scaling(0.5, 2, clip=1):
        expected = in_doubles(net, x.reshape(rows, 5)).reshape(*x.shape[:-1], 3)
        assert_agree([without_numpy(net, x)], [expected])


def test_no_rows_and_wrong_widths():
    assert NET.predict(X[:0]).shape == (0, 3)
    for x in X[:4, :4], X[0, :4], X[0, 0][...], X[:5].reshape(1, 25):
        with pytest.raises(InputError, match="shape"):
            NET.predict(np.asarray(x))


def test_the_first_number_that_is_not_finite_is_named_though_tanh_would_hide_it():
    net, x = mlpfit.init([5, Dense(1, "tanh")], seed=0), X.copy()
    x[[9_000, 25_000], 2] = np.inf
    for rows, place in (x, r"\[9000\]\[2\]"), (x[8_999:9_001], r"\[1\]\[2\]"), (x[9_000], r"\[2\]"):
        with pytest.raises(InputError, match=f"x{place} is inf"):
            net.predict(rows)


def test_an_overflow_is_reported_as_numpy_reports_it():
    net, x = Net([Dense(1)], [([[1e30]], [0])]), np.ones((10_000, 1), np.float32)
    x[5000] = 1e30
    with pytest.warns(RuntimeWarning, match="overflow"):
        out = net.predict(x)
    assert np.flatnonzero(out != np.float32(1e30)).tolist() == [5000]


def test_what_is_left_to_numpy(monkeypatch):
    mixing = mlpfit.init([5, Dense(4, "softmax"), 1], seed=0)
    for net, kernel in (NET, "xla"), (mixing, ""):
        with pytest.raises(TypeError, match="NoneType"):
            without_numpy(net, X[:3], kernel)
        monkeypatch.setenv("MLPFIT_KERNEL", kernel)
        assert_agree([Net.from_json(net.to_json()).predict(X)], [in_doubles(net, X)])


def test_memory_does_not_grow_with_the_rows():
    x = np.tile(np.float64(X), (20, 1))
    tracemalloc.start()
    out, (_, peak) = NET.predict(x), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - out.nbytes < x.nbytes / 4


def test_threads_share_a_net():
    net, parts = Net.from_json(NET.to_json()), [X[i :: 1 + 97 * (i % 3)] for i in range(24)]
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(net.predict, parts))
    assert [own.tobytes() for own in found] == [NET.predict(own).tobytes() for own in parts]


def test_it_needs_no_jax_leaves_no_thread_and_works_in_forks_and_at_exit():
    code = """
        import atexit, multiprocessing, sys, threading, numpy as np, mlpfit
        from mlpfit.net.forward import Forward
        Forward.run = None
        net, x = mlpfit.init([8, 64, 1], seed=0), np.ones((50_000, 8), np.float32)
        expected = net.predict(x)
        def agrees(_=None):
            return bool((net.predict(x) == expected).all())
        threading.stack_size(2**16)
        assert agrees()
        print("jax" in sys.modules, threading.active_count())
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(agrees, range(2)))
        atexit.register(lambda: print(agrees()))
    """
    assert python(code) == "False 1\n[True, True]\nTrue\n"


@pytest.mark.parametrize("width", [5, 300])
def test_a_snapshot_predicts_from_the_trainers_vectors(width):
    layers = [3, *[Dense(width, "tanh", norm="rms", use_bias=False)] * 2, *[4] * 9, 1]
    nets = {"one": mlpfit.init(layers, seed=0), "alpha": 1.0, "other": mlpfit.init(layers, seed=1)}
    x, _ = regression(8)

    def objective(models, batch, *_):
        return (models["one"](batch["x"]) * models["other"](batch["x"])).mean() + models["alpha"]

    trainer = Trainer(nets, objective=objective, optimizer="sgd")
    trainer.step({"x": x})
    early = trainer.net
    found = {part: early[part].predict(x) for part in ("one", "other")}
    models = trainer.model
    trainer.step({"x": x})
    del trainer
    for part, out in found.items():
        assert out.tobytes() == Net.from_flax(models[part]).predict(x).tobytes()
        assert out.tobytes() == early[part].predict(x).tobytes()
