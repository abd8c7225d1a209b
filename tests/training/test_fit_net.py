import copy
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from helpers import close, in_batches, numbers, python, regression, sgd_by_hand
from mlpfit import DivergedError, InputError, Net, Trainer, fit_net, init

NET = init([3, 5, 2], seed=0)
X, Y = regression(50, 3, 2)
OPTIONS = {"lr": 0.01, "epochs": 2, "batch_size": 16, "seed": 0}


def test_the_input_is_untouched_and_nothing_is_printed(capfd):
    data, xs, ys = given = NET.to_json(), X.tolist(), Y.tolist()
    before = copy.deepcopy(given)
    fitted = fit_net(data, xs, ys, **OPTIONS)
    assert given == before
    assert set(fitted) == {"sizes", "layers"}
    assert Net.from_json(fitted) == fit_net(NET, X, Y, **OPTIONS) != NET
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    "convert",
    [
        *(np.float64, np.float16, np.int64, np.uint8, np.bool_, jnp.asarray, jnp.bfloat16),
        np.asfortranarray,
        lambda a: a.astype(">f4"),
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
        lambda a: tuple(map(tuple, a.tolist())),
        lambda a: a.astype(int).tolist(),
        list,
    ],
)
def test_any_numeric_input_gives_the_same_net(convert):
    x, y = np.float32(X > 0), np.float32(Y > 0)
    assert fit_net(NET, convert(x), convert(y), **OPTIONS) == fit_net(NET, x, y, **OPTIONS)


def test_the_seed_decides_the_order():
    first, second, fresh, other = (
        fit_net(NET, X, Y, **OPTIONS | {"seed": seed}) for seed in (1, 2, None, None)
    )
    assert len({first, second, fresh, other}) == 4


@pytest.mark.parametrize(("rows", "size"), [(1, 16), (15, 16), (16, 16), (33, 16), (1100, 1)])
def test_every_batch_is_a_step_on_its_own_mean(rows, size, either_path):
    x, y = regression(rows, 3, 2)
    trainer = Trainer(NET, optimizer="sgd", lr=0.01)
    trainer.fit(x, y, epochs=2, batch_size=size, shuffle=False)
    close(numbers(trainer.net), sgd_by_hand(NET, in_batches(size, x, y) * 2, 0.01))


def test_a_huge_batch_size_is_one_batch():
    trainer = Trainer(NET, optimizer="sgd", lr=0.1)
    trainer.fit(X, Y, epochs=1, batch_size=10**12)
    close(numbers(trainer.net), sgd_by_hand(NET, [(X, Y)], 0.1))


def test_only_the_first_fit_compiles(compilations, on_cpu):
    fit_net(init([4, 7, 1]), *regression(300, 4), lr=0.1, epochs=1)
    assert compilations
    compilations.clear()
    for seed, rows in enumerate([1, 255, 256, 1000, 70_000]):
        x, y = regression(rows, 4)
        fit_net(init([4, 7, 1]).to_json(), x, y[:, 0], lr=seed / 100, epochs=seed + 1, seed=seed)
    assert not compilations


def changed(array, index, value):
    rows = array.tolist()
    rows[index[0]][index[1]] = value
    return rows


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ys": Y[:-1]}, "y has 49 rows, but x has 50"),
        ({"ys": Y[:, 0]}, r"y has shape \(rows,\), but must be \(rows, 2\)"),
        ({"ys": None}, "y is missing"),
        ({"xs": X[:, :2]}, "the net has 3 inputs"),
        ({"xs": [], "ys": []}, "no rows"),
        ({"xs": [*X.tolist()[:-1], [1.0]]}, r"x\[49\] has length 1"),
        *[({"xs": changed(X, (7, 1), v)}, r"x\[7\]\[1\]") for v in ("2", None, np.nan, 1e39)],
        ({"ys": changed(Y, (3, 0), -np.inf)}, r"y\[3\]\[0\] is -inf"),
        ({"epochs": 1.5}, "epochs"),
        ({"epochs": -1}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"shuffle": "false"}, "shuffle"),
        ({"lr": None}, "lr"),
        ({"net": "net.json"}, "mlpfit.load"),
    ],
)
def test_bad_input_names_the_place(changes, message):
    with pytest.raises(InputError, match=message):
        fit_net(**{"net": NET, "xs": X, "ys": Y} | OPTIONS | changes)


def test_divergence_is_an_error():
    with pytest.raises(DivergedError, match="epoch 1"):
        fit_net(NET, X * 1e30, Y, **OPTIONS)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_memory_stays_flat_over_refits():
    code = """
        import numpy as np, mlpfit
        net, x = mlpfit.init([30, 64, 64, 1]).to_json(), np.random.rand(7000, 30)
        def refit(times):
            for rows in np.linspace(7000, 1100, times, dtype=int):
                mlpfit.fit_net(net, x[:rows], x[:rows, 0], lr=1e-3, epochs=1)
            return int(open("/proc/self/statm").read().split()[1]) * 4096
        print(-refit(20) + refit(500))
    """
    assert int(python(code)) < 20e6


def test_sixty_four_bit_mode_changes_nothing(tmp_path):
    code = """
        import jax, sys, numpy as np, mlpfit
        jax.config.update("jax_enable_x64", True)
        net = mlpfit.fit_net(mlpfit.init([3, 2], seed=0), np.eye(3), np.eye(3, 2), lr=0.1, epochs=9)
        net.save(sys.argv[1])
        print(net.weights[0].kernel.dtype, *net.predict([1, 2, 3]))
    """
    dtype, *out = python(code, tmp_path / "net.json").split()
    net = fit_net(init([3, 2], seed=0), np.eye(3), np.eye(3, 2), lr=0.1, epochs=9)
    assert dtype == "float32"
    close(out, net.predict([1, 2, 3]), 1e-4)
