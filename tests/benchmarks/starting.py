"""A new process that imports, makes one small fit and exits, with no compile cache."""

import compileall
import os
import subprocess
import sys
from pathlib import Path

import mlpfit
from benchmarks.measuring import is_wanted, race, report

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


def start():
    compileall.compile_dir(Path(mlpfit.__file__).parent, quiet=1)  # As pip does for the peers.

    def run(program):
        env = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_PLATFORMS": "cpu"}
        return lambda _: subprocess.run([sys.executable, "-c", DATA + program], check=True, env=env)

    timings = race({name: run(code) for name, code in PROGRAMS.items() if is_wanted(name)})
    report("new process: import, fit <Net 16-64-64-1> on 4,096 rows on the CPU, exit", timings)


ROWS = {"new-process": start}
