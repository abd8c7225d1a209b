"""Resident memory over hundreds of fits, as in a loop that runs for days."""

import gc
import sys

import mlpfit
from benchmarks.fitting import data
from benchmarks.streaming import anonymous_bytes

SIZES, TIMES = (30, 64, 64, 1), 500


def growth(call, warm_up):
    for i in range(warm_up):
        call(i)
    gc.collect()
    before = anonymous_bytes()
    for i in range(TIMES):
        call(i)
    gc.collect()
    return f"{(anonymous_bytes() - before) / 1e6:+.1f} MB"


def memory():
    print("\nmemory: growth after warming up", flush=True)
    if sys.platform != "linux":
        print("  Skipped: it reads Linux's /proc.")
        return
    net, (x, y) = mlpfit.init(SIZES, seed=0).to_json(), data(SIZES, 7000)

    def refit(i):
        mlpfit.fit_net(net, x[: 1100 + 11 * i], y[: 1100 + 11 * i], lr=1e-3, epochs=4)

    def fresh_lambda(i):
        trainer = mlpfit.Trainer(net, objective=lambda m, batch, *_: i * m(batch["x"]).mean())
        trainer.step({"x": x[:32]})

    print(f"  {growth(refit, 5)} over {TIMES} refits", flush=True)
    grown = growth(fresh_lambda, 150)  # By then the caches of code and of traces have been full.
    print(f"  {grown} over {TIMES} trainers, each compiling a new objective")


ROWS = {"memory": memory}
