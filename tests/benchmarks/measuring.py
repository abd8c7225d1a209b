"""Timing contenders in turn, so that a machine's changing moods fall on all alike."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from statistics import median
from types import SimpleNamespace

import jax

settings = SimpleNamespace(rounds=7, skip=[], as_gpu=False, tables=None)
MODULES = {"PyTorch": "torch", "Keras": "keras", "scikit-learn": "sklearn"}
"""The usual peers. A comma in a name sets off a further way to run one."""
OF_AGENTS = {"Stable-Baselines3": "stable_baselines3", "SBX": "sbx", "RLtools": "rltools"}
RUNTIMES = {"ONNX Runtime": "onnxruntime"}


def is_wanted(peer):
    module = (MODULES | OF_AGENTS | RUNTIMES).get(peer.split(",")[0])
    is_skipped = any(peer.startswith(name) for name in settings.skip)
    return not is_skipped and (module is None or find_spec(module) is not None)


def has_accelerator():
    """Or a CPU that stands in for one."""
    return settings.as_gpu or jax.default_backend() != "cpu"


@dataclass
class Timing:
    first: float
    warm: list = field(default_factory=list)
    result: object = None

    @property
    def median(self):
        return median(self.warm)


def timed(call, round_number):
    time.sleep(0.2)  # The last contender's threads spin for a while before they sleep.
    start = time.perf_counter()
    result = call(round_number)
    return time.perf_counter() - start, result


def race(calls, rounds=None):
    """Each call is given the number of the round. Round 0 is the first call."""
    timings = {name: Timing(timed(call, 0)[0]) for name, call in calls.items()}
    for number in range(1, min(settings.rounds, rounds or settings.rounds) + 1):
        for name, call in calls.items():
            seconds, timings[name].result = timed(call, number)
            timings[name].warm.append(seconds)
    return timings


@dataclass
class Table:
    """What one process found in a race. The dicts are by contender, and the times in seconds."""

    title: str
    warm: dict
    first: dict
    heading: str
    """What the figures are: losses, scores, or nothing."""
    figures: dict
    note: str


def report(title, timings, *, loss=None, score=None, per=1, note=""):
    heading, judge = ("score", score) if score else ("loss" if loss else "", loss)
    table = Table(
        title,
        {name: timing.median / per for name, timing in timings.items()},
        {name: timing.first for name, timing in timings.items()},
        heading,
        {name: float(judge(timing.result)) for name, timing in timings.items() if judge},
        note,
    )
    if settings.tables is None:
        show([table])
    else:
        settings.tables.append(table)


def show(tables):
    """The medians over the tables of one race, one from each process.

    Ratios are taken within a process. The note is that of the one with mlpfit's median time.
    """
    middle = sorted(tables, key=lambda table: table.warm["mlpfit"])[len(tables) // 2]
    ratios = {name: [t.warm[name] / t.warm["mlpfit"] for t in tables] for name in middle.warm}
    is_several, digits = len(tables) > 1, 5 if middle.heading == "loss" else 1
    print(f"\n{middle.title}" + (f"; the median of {len(tables)} processes" if is_several else ""))
    spread = f"{'lowest':>8}{'highest':>8}" if is_several else ""
    print(f"  {'':24}{'warm ms':>11}{'ratio':>8}{spread}{'first ms':>10}{middle.heading:>10}")
    for name, each in ratios.items():
        line = f"  {name:24}{1e3 * median(t.warm[name] for t in tables):11.6g}{median(each):8.2f}"
        if is_several:
            line += f"{min(each):8.2f}{max(each):8.2f}"
        line += f"{1e3 * median(t.first[name] for t in tables):10.0f}"
        if middle.figures:
            line += f"{median(t.figures[name] for t in tables):10.{digits}f}"
        print(line)
    peers = {name: median(each) for name, each in ratios.items() if "mlpfit" not in name}
    if usual := [ratio for name, ratio in peers.items() if name in MODULES]:
        best = min(peers, key=peers.get)
        print(
            f"  {min(usual):.2f} times as fast as the usual peers, and {peers[best]:.2f} times "
            f"the fastest of all, {best}."
        )
    print(f"  {middle.note}\n" if middle.note else "", end="", flush=True)


def tables_of(row, given):
    """Run a row in a new process, which keeps its tables in place of showing them."""
    vars(settings).update(given, tables=[])
    row()
    return settings.tables


def run_in_processes(row, processes, rounds):
    """One after another. More rounds would all share one process's luck with memory and threads."""
    given, found = vars(settings) | {"rounds": rounds}, []
    for _ in range(processes):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found.append(pool.submit(tables_of, row, given).result())
    for tables in zip(*found, strict=True):
        show(tables)
