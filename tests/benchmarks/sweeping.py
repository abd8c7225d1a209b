"""Many nets at once, beside peers that fit them in turn or under `vmap`."""

import time
from itertools import product
from unittest import mock

import jax
import numpy as np

import mlpfit
from benchmarks import peers
from benchmarks.fitting import contenders, data, loss_on
from benchmarks.measuring import race, report, settings
from mlpfit.training.run import Run

SIZES, ROWS_OF_DATA, BATCH = (16, 32, 32, 1), 4096, 64
NARROW_BATCH = 4
"""The host never sees the batches, but a CPU that stands in would charge it for freeing them."""
OPTIONS = {"lr": peers.LR, "batch_size": BATCH, "progress": False}


def title(members, net, epochs):
    return f"{members:,} nets: {net}, {ROWS_OF_DATA:,} rows, batch {BATCH}, {epochs} epochs"


def few_nets(members=32, epochs=4):
    x, y = data(SIZES, ROWS_OF_DATA)
    nets = [mlpfit.init(SIZES, seed=seed) for seed in range(members)]

    def ours(_):
        return mlpfit.fit_many(SIZES, x, y, seeds=range(members), epochs=epochs, **OPTIONS)[-1]

    calls = {
        name: lambda _, fit=fit: [fit(net.weights, x, y, epochs) for net in nets][-1]
        for name, fit in contenders(SIZES, BATCH, only=("PyTorch", "scikit")).items()
    }
    timings = race({"mlpfit": ours} | calls)
    report(title(members, nets[0], epochs), timings, loss=loss_on(nets[0], x, y))


def validated_nets(epochs=100):
    """Both contenders train on the same rows, so holding some out gains nothing."""
    sizes, grid = (8, 32, 1), {"lr": [1e-3, 3e-3, 1e-2], "seeds": range(20), "progress": False}
    x, y = data(sizes, 1000)

    def sweep(x, y, **options):
        return lambda _: mlpfit.fit_many(sizes, x, y, epochs=epochs, **grid, **options)[-1]

    calls = {
        "mlpfit": sweep(x, y, validation_split=0.2),
        "mlpfit, keeping the best": sweep(x, y, validation_split=0.2, patience=epochs),
        "mlpfit, no validation": sweep(x[:800], y[:800]),
    }
    name = f"60 nets: {mlpfit.init(sizes)}, 800 rows and 200 held out, {epochs} epochs"
    report(name, race(calls), loss=loss_on(mlpfit.init(sizes), x, y))


def many_nets(members=1024):
    """PyTorch fits one of the nets, and its time is multiplied up."""
    epochs = 1 if settings.as_gpu else 50
    x, y = data(SIZES, ROWS_OF_DATA)
    nets = [mlpfit.init(SIZES, seed=seed) for seed in range(members)]
    fit_stack = peers.flax_many(SIZES, BATCH)

    def ours(members):
        return mlpfit.fit_many(nets[:members], x, y, seed=0, epochs=epochs, **OPTIONS)[0]

    def by_hand(_):
        stack = jax.tree.map(lambda *each: np.stack(each), *(list(net.weights) for net in nets))
        return jax.tree.map(lambda array: array[0], fit_stack(stack, x, y, epochs))

    together = {
        "mlpfit": lambda _: ours(members),
        "mlpfit, one net": lambda _: ours(1),
        "Flax by hand, vmap": by_hand,
    }
    in_turn = {
        name: lambda _, fit=fit: fit(nets[0].weights, x, y, epochs)
        for name, fit in contenders(SIZES, BATCH, only="PyTorch").items()
    }
    timings = race(together | in_turn)
    for name in in_turn:
        timings[name].warm = [seconds * members for seconds in timings[name].warm]
    times = timings["mlpfit"].median / timings["mlpfit, one net"].median
    note = f"They take {times:.1f} times as long as one. PyTorch's times are scaled up from one."
    report(title(members, nets[0], epochs), timings, loss=loss_on(nets[0], x, y), note=note)


def host_seconds(members, rows, steps):
    """The CPU time of the thread that drives the device, which leaves out its waits."""
    spent, train = [], Run.train

    def timed_train(run):
        start = time.thread_time()
        train(run)
        spent.append(time.thread_time() - start)

    x, y = data((1, 1), rows)
    options = OPTIONS | {"epochs": steps * NARROW_BATCH // rows, "batch_size": NARROW_BATCH}
    with mock.patch.object(Run, "train", timed_train):
        mlpfit.fit_many([1, 1], x, y, seeds=range(members), **options)
    return sum(spent)


def host_work(steps=4096):
    """What a run costs once is taken out, by timing one of twice the length too."""
    print("\nThe host's work for a step of many nets")
    for members, rows in product((32, 1024), (2**8, 2**14)):
        _, short, long = (host_seconds(members, rows, n) for n in (steps, steps, 2 * steps))
        a_step = (long - short) / steps
        print(f"  {members:5,} nets, {rows:6,} rows: {1e3 * a_step:.3f} ms", flush=True)


ACCELERATOR_ROWS = {"1024-nets": many_nets, "host-work": host_work}
ROWS = {"32-nets": few_nets, "validation": validated_nets} | ACCELERATOR_ROWS
