"""The accelerator's tests and its benchmark rows, within a limit of time: `make gpu`.

It needs no make, no network and no install of mlpfit, and imports only the standard library. Each
part is a process of its own, so that one which hangs or aborts costs only itself.
"""

import argparse
import codecs
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parents[2]
TESTS = [
    "tests/training/test_graphs.py",
    "tests/training/feed/test_resident.py",
    "tests/training/feed/test_schedule.py",
    "tests/training/test_accelerator.py",
    "tests/training/sweep/test_vary_and_scale.py",
]
ROWS = "small 1024-nets tiny large-highest large-bfloat16 large-tf32 host-work sac wide"
"""The most telling come first, as time may run out before the last."""
SLOW_PEERS = "Keras", "scikit-learn", "TensorFlow.js", "brain.js"
SECONDS, SHARE_FOR_TESTS = 560, 0.45
TRIAL_SECONDS, PART_SECONDS = 60, 150
ENDING_SECONDS = 5
"""The end of each part's time, which is kept for killing it and for clearing up."""
NAME_THE_CARD = """
import jax
print(jax.devices()[0].device_kind, "- jax", jax.__version__)
from mlpfit import Trainer  # So that the trial's minute is not spent on a first import.
"""
# The library's trial has none of a real program's kinds of kernel, so a small fit follows it.
TRIAL = """
import jax, numpy as np, mlpfit
from mlpfit.training import devices
print("The library's trial:", devices.failure_of_trial(jax.devices()[0]) or "passed")
x = np.random.default_rng(0).normal(size=(4096, 16))
history = mlpfit.Trainer(mlpfit.init([16, 64, 1], seed=0)).fit(x, x[:, 0], epochs=2, progress=False)
print("The losses of a small fit:", *history["loss"])
"""
NO_GRAPHS = "--xla_gpu_enable_command_buffer="


class Report:
    """Runs the parts. Their output goes to the file and the terminal as it comes."""

    def __init__(self, file: TextIO, seconds: float):
        self._file, self._deadline = file, time.monotonic() + seconds
        self.verdicts: dict[str, str] = {}
        self.environment = os.environ | {
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",  # A part that aborts then says where it was.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The machine may have any.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),  # If unset, the tests would not optimize.
        }

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def say(self, text: str, end: str = "\n") -> None:
        for stream in self._file, sys.stdout:
            print(text, end=end, file=stream, flush=True)

    def run(self, title: str, arguments: list[str], seconds: float = PART_SECONDS) -> bool:
        """Run Python with these arguments, and say whether it succeeded in time."""
        seconds = min(seconds, self.seconds_left)
        if seconds <= ENDING_SECONDS:
            self.verdicts[title] = "not run, for lack of time"
            return False
        self.say(f"\n== {title}")
        started = time.monotonic()
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        with process.stdout:
            try:
                self._relay(process, until=started + seconds - ENDING_SECONDS)
                status = process.poll()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # With its workers.
            # A process that is stuck in the card's driver outlives even that, so this has a limit.
            self._relay(process, until=time.monotonic() + ENDING_SECONDS / 2)
        verdict = {None: "cut off", 0: "passed"}.get(status, f"FAILED with status {status}")
        self.verdicts[title] = f"{verdict} after {time.monotonic() - started:.0f} s"
        self.say(f"== {title}: {self.verdicts[title]}")
        return status == 0

    def _relay(self, process: subprocess.Popen, until: float) -> None:
        """Pass on its output until it has ended and all is read, or the time has come."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while time.monotonic() < until:
            has_ended = process.poll() is not None
            # The pipe's end is no sign of the process's, as a worker may hold the pipe open.
            is_ready = select.select([process.stdout], [], [], 0)[0]
            if is_ready and (output := os.read(process.stdout.fileno(), 2**16)):
                self.say(decoder.decode(output), end="")
            elif has_ended:
                return
            else:
                time.sleep(0.05)


def pytest_runtest_logreport(report) -> None:
    """A hook. Pytest keeps its accounts of failures for the end, which may be cut off."""
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}")


def lacking(requirements: Iterable[str]) -> list[str]:
    """Those of which no version is installed."""

    def is_installed(requirement: str) -> bool:
        return any(metadata.distributions(name=re.match(r"[\w.-]+", requirement)[0]))

    return [requirement for requirement in requirements if not is_installed(requirement)]


def set_up(report: Report, wheels: Path, site: str) -> bool:
    """Have the parts find mlpfit, and in `site` what it needs and this Python lacks."""
    paths = ROOT / "src", ROOT / "tests", site, os.environ.get("PYTHONPATH")
    report.environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = lacking(project["dependencies"])
    install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    install += ["--no-index", "--find-links", str(wheels), "--target", site]
    if needed and not report.run("Wheels", [*install, *needed]):
        report.say(f"{wheels} must hold {', '.join(needed)}. `make gpu-wheels` gathers wheels.")
        return False
    return True


def run_all(report: Report, *, tests: bool, rows: list[str], rehearse: bool) -> None:
    # When CUDA is asked for by name, JAX raises if it is broken, and does not take the CPU.
    report.environment["JAX_PLATFORMS"] = "cpu" if rehearse else "cuda,cpu"
    if not report.run(
        "A CPU in place of a card" if rehearse else "The card", ["-c", NAME_THE_CARD]
    ):
        report.say("Nothing can be run. On a machine that has no card, give --rehearse.")
        return
    skipped = [*SLOW_PEERS]
    if not report.run("Trial graph", ["-c", TRIAL], TRIAL_SECONDS):
        report.say(f"The run goes on without graphs, under XLA_FLAGS={NO_GRAPHS}")
        report.environment["XLA_FLAGS"] = f"{report.environment['XLA_FLAGS']} {NO_GRAPHS}".strip()
        skipped.append("PyTorch, CUDA graphs")
    if tests:
        pytest = ["-m", "pytest", "--as-gpu", "-q", "--tb=short", "-p", "accelerators.on_card"]
        pytest += ["-p", "xdist.plugin", "-n", "auto", "--maxprocesses", "8", "--dist", "worksteal"]
        report.run(
            "Tests", [*pytest, *TESTS], report.seconds_left * (SHARE_FOR_TESTS if rows else 1)
        )
    rounds = ["--rounds", "1", "--as-gpu"] if rehearse else ["--rounds", "3"]
    for row in rows:
        report.run(f"Row {row}", ["-m", "benchmarks", row, *rounds, "--skip", *skipped])


def main(command_line: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu.txt")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit for it all")
    parser.add_argument("--only", choices=["tests", "benchmark"])
    parser.add_argument("--rows", nargs="+", default=ROWS.split(), help="the benchmark's")
    parser.add_argument("--wheels", type=Path, default=ROOT / "build" / "wheels")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU in place of a card")
    given = parser.parse_args(command_line)
    given.out.parent.mkdir(parents=True, exist_ok=True)
    with given.out.open("w", encoding="utf-8") as file, tempfile.TemporaryDirectory() as site:
        report = Report(file, given.seconds)
        if set_up(report, given.wheels.resolve(), site):
            rows = [] if given.only == "tests" else given.rows
            run_all(report, tests=given.only != "benchmark", rows=rows, rehearse=given.rehearse)
        report.say(f"\n== Summary. All of this is in {given.out}.")
        for title, verdict in report.verdicts.items():
            report.say(f"{title}: {verdict}")
    return int(not all(verdict.startswith("passed") for verdict in report.verdicts.values()))


if __name__ == "__main__":
    for ending in signal.SIGTERM, signal.SIGHUP:  # As for Ctrl-C, the running part is then killed.
        signal.signal(ending, signal.default_int_handler)
    sys.exit(main(sys.argv[1:]))
