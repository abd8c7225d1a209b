"""mlpfit beside its peers: `make bench`, or `make bench ROWS="tiny small"` for some rows."""

import argparse
import os
import platform
import sys
import traceback
from importlib import metadata

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.
os.environ["KERAS_BACKEND"] = "jax"
os.environ["MLPFIT_CACHE"] = "off"  # A first call compiles, except in the rows that say otherwise.

import jax

import mlpfit
from benchmarks import (
    acting,
    agents,
    checkpointing,
    examples,
    fitting,
    importing,
    jitted,
    measuring,
    predicting,
    repeating,
    starting,
    streaming,
    sweeping,
    tables,
)
from mlpfit.training import devices

PARTS = (
    *(fitting, acting, predicting, agents, jitted, sweeping),
    *(starting, streaming, repeating, importing, checkpointing, tables, examples),
)
ROWS = {name: row for part in PARTS for name, row in part.ROWS.items()}
ONLY_ON_ACCELERATORS = [*fitting.LARGE_ROWS, *sweeping.ACCELERATOR_ROWS]
ONLY_WHEN_NAMED = ["tuning-tables", "steps-memory"]
HEADLINES = [
    *("refit", "tiny", "small", "table-sized", "mnist-sized", "wide", "32-nets"),
    *("validation", "act-and-update", "step", "predict", "sac", "sac-wide", *jitted.ROWS),
]
"""On a CPU, each is run in several new processes. So it must pickle, and only `report`."""
PACKAGES = "jax", "torch", "keras", "scikit-learn", "onnxruntime"

parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
parser.add_argument("rows", nargs="*", help=f"any of: {' '.join(ROWS)}")
parser.add_argument("--rounds", type=int, help="7 by default, or 3 in each of several processes")
parser.add_argument("--processes", type=int, default=5, help="for each headline row, on a CPU")
parser.add_argument("--skip", nargs="*", default=[], help="peers to leave out")
parser.add_argument("--as-gpu", action="store_true", help="take the accelerator's path on the CPU")
arguments = parser.parse_args()
if unknown := set(arguments.rows) - set(ROWS):
    parser.error(f"there is no row called {unknown.pop()}")
vars(measuring.settings).update(
    rounds=arguments.rounds or 7, skip=arguments.skip, as_gpu=arguments.as_gpu
)
if arguments.as_gpu:
    jax.config.update("jax_num_cpu_devices", 2)  # The second stays a CPU, to compare results with.
    devices.is_accelerator = lambda device: device == jax.devices()[0]
    print("A CPU is on the accelerator's path. These times say nothing of any accelerator.")

versions = {d.name.lower(): d.version for d in metadata.distributions()}
packages = [f"{name} {versions[name]}" for name in PACKAGES if name in versions]
print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, Python {platform.python_version()}")
print(", ".join(packages))
print(f"kernel: {mlpfit.Trainer(mlpfit.init([1, 1])).kernel}")
print(f"float32 matrix products: {fitting.peak_flops() / 1e9:,.0f} GFLOP/s")
left_out = ONLY_WHEN_NAMED + ([] if measuring.has_accelerator() else ONLY_ON_ACCELERATORS)
in_processes = HEADLINES if arguments.processes > 1 and not measuring.has_accelerator() else []
failed = []
for name in arguments.rows or [name for name in ROWS if name not in left_out]:
    try:
        if name in in_processes:
            measuring.run_in_processes(ROWS[name], arguments.processes, arguments.rounds or 3)
        else:
            ROWS[name]()
    except Exception:  # The other rows are still worth having.
        traceback.print_exc()
        failed.append(name)
if failed:
    sys.exit(f"These rows failed: {', '.join(failed)}.")
