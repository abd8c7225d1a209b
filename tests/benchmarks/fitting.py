"""One net, fitted through the public call."""

import time
from contextlib import ExitStack
from functools import cache, partial
from itertools import pairwise

import jax
import numpy as np

import mlpfit
from benchmarks import node_peers, peers
from benchmarks.measuring import has_accelerator, is_wanted, race, report, settings

REFIT_ROWS = 1100, 7000


def data(sizes, rows):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, sizes[0]), np.float32)
    mix = rng.standard_normal((sizes[0], sizes[-1]), np.float32) / sizes[0] ** 0.5
    return x, np.tanh(x @ mix)


def contenders(sizes, batch_size, precision="highest", only=None):
    makers = {"PyTorch": partial(peers.pytorch, precision=precision)}
    if jax.default_backend() == "gpu":
        makers["PyTorch, CUDA graphs"] = partial(makers["PyTorch"], graphs=True)
    makers |= {
        "scikit-learn": peers.scikit_learn,
        "Keras": peers.keras,
        "Keras, 32 steps a call": partial(peers.keras, steps_per_execution=32),
        "Flax by hand": partial(peers.flax, precision=precision),
    }
    if has_accelerator():
        makers["Flax by hand, unrolled"] = partial(makers["Flax by hand"], unrolled=True)
    return {
        name: make(sizes, batch_size)
        for name, make in makers.items()
        if is_wanted(name) and (only is None or name.startswith(only))
    }


def loss_on(net, x, y):
    def loss(result):
        is_weights = isinstance(result, list)
        fitted = mlpfit.Net(net.layers, result) if is_weights else mlpfit.Trainer(result).net
        return np.mean((fitted.predict(x[:8192]) - y[:8192]) ** 2)

    return loss


@cache
def peak_flops():
    """The best rate that XLA or NumPy reaches on one large float32 product."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    a, product = jax.numpy.ones((size, size)), jax.jit(partial(jax.lax.dot, precision="highest"))
    b = np.ones((1024, 1024), np.float32)
    rates = []
    for n, call in (size, lambda: product(a, a).block_until_ready()), (1024, lambda: b @ b):
        for _ in range(15):
            start = time.perf_counter()
            call()
            rates.append(2 * n**3 / (time.perf_counter() - start))
    return max(rates)


def share_of_peak(sizes, rows, seconds):
    products = [a * b for a, b in pairwise(sizes)]
    flops = rows * (6 * sum(products) - 2 * products[0]) / seconds  # The input needs no gradient.
    return f"{flops / 1e9:,.0f} GFLOP/s, {flops / peak_flops():.0%} of the float32 rate."


def gap_to_cpu(net, x, y, batch_size, precision):
    """After five steps. They are not shuffled, as an accelerator has an order of its own."""

    def predictions(**options):
        trainer, rows = mlpfit.Trainer(net, optimizer="sgd", lr=0.01, **options), 5 * batch_size
        trainer.fit(x[:rows], y[:rows], epochs=1, batch_size=batch_size, shuffle=False)
        return trainer.net.predict(x[:999])

    here, there = predictions(precision=precision), predictions(devices=jax.devices("cpu")[-1])
    return np.abs(here - there).max()


def fit(name, sizes, rows, batch_size, epochs=4, precision="highest", only=None, node=False):
    net, (x, y) = mlpfit.init(sizes, seed=0), data(sizes, rows)

    def ours(_):
        trainer = mlpfit.Trainer(net, lr=peers.LR, seed=0, precision=precision)
        trainer.fit(x, y, epochs=epochs, batch_size=batch_size, progress=False)
        return trainer.net

    calls = {
        peer: lambda _, fit=fit: fit(net.weights, x, y, epochs)
        for peer, fit in contenders(sizes, batch_size, precision, only).items()
    }
    with ExitStack() as stack:
        calls |= node_peers.start(stack, net, x, y, epochs, batch_size) if node else {}
        timings = race({"mlpfit": ours} | calls)
    note = share_of_peak(sizes, rows * epochs, timings["mlpfit"].median)
    title = f"{name}: {net}, {rows:,} rows, batch {batch_size:,}, {epochs} epochs"
    report(title, timings, loss=loss_on(net, x, y), note=note)
    if has_accelerator():
        gap = gap_to_cpu(net, x, y, batch_size, precision)
        print(f"  Within {gap:.0e} of the CPU.", flush=True)
        assert gap < (1e-4 if precision == "highest" else 1e-2)


def refit(sizes=(30, 64, 64, 1), calls=5):
    net, (x, y) = mlpfit.init(sizes, seed=0), data(sizes, REFIT_ROWS[1])
    given = net.to_json()

    def growing(fit_json):
        def call(round_number):
            for rows in np.linspace(*REFIT_ROWS, calls, dtype=int) - round_number:
                fitted = fit_json(x[:rows], y[:rows])
            return fitted

        return call

    def through_json(fit, x, y):
        weights = [
            (np.float32(entry["w"]).reshape(len(entry["b"]), -1).T, np.float32(entry["b"]))
            for entry in given["layers"]
        ]
        layers = [{"w": k.T.ravel().tolist(), "b": b.tolist()} for k, b in fit(weights, x, y, 4)]
        return given | {"layers": layers}

    fits = {"mlpfit": partial(mlpfit.fit_net, given, lr=peers.LR, epochs=4)}
    fits |= {name: partial(through_json, fit) for name, fit in contenders(sizes, 256).items()}
    timings = race({name: growing(fit) for name, fit in fits.items()})
    note = share_of_peak(sizes, 4 * calls * np.mean(REFIT_ROWS), timings["mlpfit"].median)
    title = f"refit: {net}, dict in and out, 1,100 to 7,000 rows, batch 256, 4 epochs"
    report(title, timings, loss=loss_on(net, x, y), per=calls, note=note)


def large(precision):
    shrink = 8 if settings.as_gpu else 1  # A CPU would take many minutes.
    inputs, units, rows, batch_size, epochs = (n // shrink for n in (1024, 2048, 2**16, 8192, 16))
    sizes = inputs, units, units, 16
    fit(precision, sizes, rows, batch_size, epochs, precision, only=("PyTorch", "Flax"))


LARGE_ROWS = {f"large-{p}": partial(large, p) for p in ("highest", "tf32", "bfloat16")}
ROWS = {
    "refit": refit,
    "tiny": partial(fit, "tiny", (8, 32, 32, 1), 12_800, 32, node=True),
    "small": partial(fit, "small", (16, 64, 64, 1), 51_200, 256, node=True),
    "table-sized": partial(fit, "table-sized", (30, 128, 128, 128, 1), 51_200, 256, 2),
    "mnist-sized": partial(fit, "mnist-sized", (784, 128, 10), 60_000, 128, 2),
    "wide": partial(fit, "wide", (256, 512, 512, 1), 20_480, 512, 2),
} | LARGE_ROWS
