"""Resident memory over many fits and steps, as in a loop that runs for days."""

import gc
import sys
from functools import partial

import mlpfit
from benchmarks import acting, sac
from benchmarks.fitting import data
from benchmarks.streaming import anonymous_bytes

SIZES, TIMES, STEPS = (30, 64, 64, 1), 500, 100_000


def growth(call, warm_up, times=TIMES):
    for i in range(warm_up):
        call(i)
    gc.collect()
    before = anonymous_bytes()
    for i in range(times):
        call(i)
    gc.collect()
    return f"{(anonymous_bytes() - before) / 1e6:+.1f} MB"


def over_fits():
    net, (x, y) = mlpfit.init(SIZES, seed=0).to_json(), data(SIZES, 7000)

    def refit(i):
        mlpfit.fit_net(net, x[: 1100 + 11 * i], y[: 1100 + 11 * i], lr=1e-3, epochs=4)

    def fresh_lambda(i):
        trainer = mlpfit.Trainer(net, objective=lambda m, batch, *_: i * m(batch["x"]).mean())
        trainer.step({"x": x[:32]})

    print(f"  {growth(refit, 5)} over {TIMES} refits", flush=True)
    grown = growth(fresh_lambda, 150)  # By then the caches of code and of traces have been full.
    print(f"  {grown} over {TIMES} trainers, each compiling a new objective")


def over_steps():
    trainer = mlpfit.Trainer(acting.NET)
    kind = sac.Agent(width=32, rows=32, norm=None)
    agent = mlpfit.Trainer(kind.nets(), objective=sac.LOSSES, targets={"critics": sac.TAU})
    batch = kind.batch()

    def lone_net(_):
        trainer.step(acting.X[:32], acting.Y[:32], action=acting.ACTION[:32])
        trainer.net.predict(acting.X[0])

    def whole_agent(_):
        agent.step(batch)
        agent.net["actor"].predict(batch["state"][0])

    for name, call in ("one net", lone_net), ("a SAC agent", whole_agent):
        grown = growth(call, 1000, STEPS)
        print(f"  {grown} over {STEPS:,} steps of {name}, each with a prediction", flush=True)


def memory(*parts):
    print("\nmemory: growth after warming up", flush=True)
    if sys.platform != "linux":
        print("  Skipped: it reads Linux's /proc.")
        return
    for part in parts:
        part()


ROWS = {
    # The steps come first, as a leak could hide in the memory that the compiling has freed.
    "memory": partial(memory, over_steps, over_fits),
    "steps-memory": partial(memory, over_steps),
}
