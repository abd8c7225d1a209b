"""The memory that a replay buffer takes on its way into a checkpoint and out again."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import mlpfit
from benchmarks.streaming import resident_bytes

ROWS_OF_BUFFER, WIDTH = 2**21, 64


def checkpointing():
    replay = {name: np.ones((ROWS_OF_BUFFER, WIDTH), np.float32) for name in ("state", "next")}
    size = sum(field.nbytes for field in replay.values())
    print(f"\ncheckpointing: an extra of {size / 2**30:.0f} GiB", flush=True)
    if sys.platform != "linux":
        print("  Skipped: it reads Linux's /proc.")
        return
    trainer = mlpfit.Trainer(mlpfit.init([WIDTH, 64, 1]))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "run.ckpt")
        trainer.save(file)  # So that importing is not counted.
        jobs = {
            "save": lambda: trainer.save(file, extra=replay),
            "Trainer.load": lambda: mlpfit.Trainer.load(file),
            "mlpfit.load": lambda: mlpfit.load(file),
        }
        for name, job in jobs.items():
            Path("/proc/self/clear_refs").write_text("5")  # The peak starts afresh.
            before, start = resident_bytes("VmRSS"), time.perf_counter()
            job()
            seconds, copies = time.perf_counter() - start, (resident_bytes("VmHWM") - before) / size
            print(f"  {name:14}{copies:5.2f} copies more, {seconds:.1f} s")


ROWS = {"checkpointing": checkpointing}
