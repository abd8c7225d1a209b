"""The rows that are new processes. mlpfit runs each with a used compile cache and an empty one."""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import mlpfit
from benchmarks import architectures, pendulum
from benchmarks.measuring import Timing, is_wanted, race, report

EMPTY = "mlpfit, empty cache"
DATA = "import numpy as np; x = np.random.rand(4096, 16).astype('f4'); y = x[:, :1]\n"
PROGRAMS = {
    "mlpfit": """
import mlpfit
mlpfit.fit_net(mlpfit.init([16, 64, 64, 1]), x, y, lr=1e-3, epochs=4)
""",
    "PyTorch": """
import torch
from torch.nn import Linear, ReLU, Sequential, functional
net = Sequential(Linear(16, 64), ReLU(), Linear(64, 64), ReLU(), Linear(64, 1))
adam, x, y = torch.optim.Adam(net.parameters(), fused=True), torch.tensor(x), torch.tensor(y)
for _ in range(4):
    for rows in torch.randperm(len(x)).split(256):
        adam.zero_grad()
        functional.mse_loss(net(x[rows]), y[rows]).backward()
        adam.step()
""",
}


@contextmanager
def running(earlier):
    """Gives a function that runs a contender's Python, and returns the last line that it prints.

    mlpfit's cache is always as the arguments `earlier` have left it, unless it is to be empty.
    """
    compileall.compile_dir(Path(mlpfit.__file__).parent, quiet=1)  # As pip does for the peers.

    def python(arguments, cache):
        env = os.environ | {"MLPFIT_CACHE": str(cache), "JAX_PLATFORMS": "cpu"}
        env["JAX_ENABLE_COMPILATION_CACHE"] = "false"
        command = [sys.executable, *arguments]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=env)
        return done.stdout.strip().rpartition("\n")[2]

    def run(name, *arguments):
        cache = tempfile.mkdtemp(dir=folder)
        if name != EMPTY:
            shutil.copytree(used, cache, dirs_exist_ok=True)
        return python(arguments, cache)

    with tempfile.TemporaryDirectory() as folder:
        python(earlier, used := Path(folder, "used"))
        yield run


def contenders(libraries):
    """Each name, with that of its library."""
    peers = {name: name for name in libraries if name != "mlpfit" and is_wanted(name)}
    return {"mlpfit": "mlpfit", EMPTY: "mlpfit", **peers}.items()


def with_empty_cache(timings):
    ratios = [
        f"{timing.median / timings[EMPTY].median:.2f} for {name}"
        for name, timing in timings.items()
        if "mlpfit" not in name
    ]
    return f"With an empty cache, the ratio is {', '.join(ratios)}."


def new_process():
    with running(["-c", DATA + PROGRAMS["mlpfit"]]) as run:
        timings = race(
            {
                name: lambda _, name=name, own=own: run(name, "-c", DATA + PROGRAMS[own])
                for name, own in contenders(PROGRAMS)
            }
        )
    title = "new process: import, fit <Net 16-64-64-1> on 4,096 rows on the CPU, exit"
    report(title, timings, note=with_empty_cache(timings))


def eight_architectures():
    program, seconds = ["-m", architectures.__name__], {}

    def call(name, library, _):
        seconds.setdefault(name, []).append(float(run(name, *program, library)))

    with running([*program, "mlpfit", "--others"]) as run:
        race({name: partial(call, name, own) for name, own in contenders(architectures.RUNS)})
    timings = {name: Timing(first, others) for name, (first, *others) in seconds.items()}
    title = "eight architectures: each fitted once in a new process, after its imports"
    report(title, timings, note=with_empty_cache(timings))


def whole_pendulum():
    program, returns = ["-m", pendulum.__name__], {}

    def call(name, library, seed):
        returns.setdefault(name, []).append(run(name, *program, library, str(seed)))

    with running([*program, "mlpfit", "99"]) as run:
        calls = {name: partial(call, name, own) for name, own in contenders(pendulum.RUNS)}
        timings = race(calls, rounds=5)
    listed = "; ".join(f"{name} {' '.join(each)}" for name, each in returns.items())
    nets = f"{pendulum.WIDTH}-{pendulum.WIDTH} nets"
    title = f"Pendulum: {pendulum.STEPS:,} steps of SAC, {nets}, {pendulum.BATCH} rows"
    report(title, timings, note=f"{with_empty_cache(timings)} Greedy returns: {listed}")


ROWS = {
    "architectures": eight_architectures,
    "new-process": new_process,
    "pendulum": whole_pendulum,
}
