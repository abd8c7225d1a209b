"""Many nets at once, beside peers that fit them in turn."""

from functools import partial

import numpy as np

import mlpfit
from benchmarks import peers
from benchmarks.fitting import contenders, data, loss_on
from benchmarks.measuring import race, report

SIZES, BATCH, EPOCHS = (16, 32, 32, 1), 64, 4


def sweep(members, in_turn):
    """The peers fit `in_turn` of the nets, and their time is multiplied up."""
    x, y = data(SIZES, 4096)
    nets = [mlpfit.init(SIZES, seed=seed) for seed in range(in_turn)]

    def ours(_):
        options = {"lr": peers.LR, "epochs": EPOCHS, "batch_size": BATCH, "progress": False}
        return mlpfit.fit_many(SIZES, x, y, seeds=range(members), **options)[in_turn - 1]

    calls = {
        name: lambda _, fit=fit: [fit(net.weights, x, y, EPOCHS) for net in nets][-1]
        for name, fit in contenders(SIZES, BATCH, only=("PyTorch", "scikit")).items()
    }
    timings = race({"mlpfit": ours} | calls)
    for name in calls:
        timings[name].warm = list(np.multiply(timings[name].warm, members / in_turn))
    note = "" if in_turn == members else f"The peers' times are scaled up from {in_turn} nets."
    title = f"{members:,} nets: {nets[0]}, 4,096 rows, batch {BATCH}, {EPOCHS} epochs"
    report(title, timings, loss=loss_on(nets[0], x, y), note=note)


ROWS = {"32-nets": partial(sweep, 32, 32), "1024-nets": partial(sweep, 1024, 4)}
