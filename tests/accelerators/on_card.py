"""The accelerator's tests and then its benchmark rows, within a limit of time: `make gpu`.

Each part is a process of its own, so that one which hangs or crashes costs only itself.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).parents[2]
TESTS = [
    "tests/backend/test_graphs.py",
    "tests/data/test_timetable.py",
    "tests/engine/test_accelerator.py",
    "tests/sweep/test_vary_and_scale.py",
]
ROWS = "small 1024-nets tiny large-highest large-bfloat16 large-tf32 host-work sac wide"
"""The most telling come first, as the last may be cut off."""
SLOW_PEERS = "Keras", "scikit-learn", "TensorFlow.js", "brain.js"
SECONDS, SHARE_FOR_TESTS = 470, 0.45
NAME_THE_CARD = """
import jax
from mlpfit.backend import graphs
card = jax.devices("gpu")[0]
print(card.device_kind, "-", graphs.failure_of_trial(card) or "it captures loops")
"""
ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),  # If unset, the tests would not optimize.
}


class Report:
    """Each line goes to the terminal and to the file at once, so that a crash loses nothing."""

    def __init__(self, file: TextIO):
        self._file = file

    def say(self, line: str) -> None:
        for stream in sys.stdout, self._file:
            print(line, file=stream, flush=True)

    def run(self, title: str, arguments: list[str], seconds: float) -> bool:
        """Run Python with these arguments, and say whether it succeeded in time."""
        self.say(f"\n== {title}")
        started = time.monotonic()
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

        def end_with_its_workers() -> None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(seconds, end_with_its_workers)
        with process:
            try:
                timer.start()
                for line in process.stdout:
                    self.say(line.rstrip())
                process.wait()
            finally:
                timer.cancel()
                end_with_its_workers()
        spent = time.monotonic() - started
        failure = "cut off" if spent >= seconds else "FAILED"
        self.say(f"== {title}: {failure if process.returncode else 'passed'} after {spent:.0f} s")
        return not process.returncode


def run_all(report: Report, seconds: float, *, rehearse: bool) -> bool:
    deadline = time.monotonic() + seconds
    if rehearse:
        report.say("No card was found, so this is a rehearsal on the CPU.")
    elif not report.run("The card", ["-c", NAME_THE_CARD], seconds):
        return False
    workers = ["-n", "auto", "--maxprocesses", "8"]
    tests = ["-m", "pytest", "--as-gpu", "-q", "--tb=short", *workers, *TESTS]
    rows = ["-m", "benchmarks", *ROWS.split(), "--skip", *SLOW_PEERS]
    rows += ["--rounds", "1", "--as-gpu"] if rehearse else ["--rounds", "3"]
    tests_passed = report.run("Tests", tests, SHARE_FOR_TESTS * seconds)
    return report.run("Benchmark", rows, deadline - time.monotonic()) and tests_passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="use the CPU in place of a card")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu.txt")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit for it all")
    arguments = parser.parse_args()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with arguments.out.open("w") as file:
        passed = run_all(Report(file), arguments.seconds, rehearse=arguments.rehearse)
    print(f"\nAll of this is in {arguments.out}.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
