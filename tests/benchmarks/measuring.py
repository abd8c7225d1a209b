"""Timing contenders in turn, so that a machine's changing moods fall on all alike."""

import statistics
import time
from dataclasses import dataclass, field
from importlib.util import find_spec
from types import SimpleNamespace

import jax

settings = SimpleNamespace(rounds=7, skip=[], as_gpu=False)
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
        return statistics.median(self.warm)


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


def report(title, timings, *, loss=None, score=None, per=1, note=""):
    heading, judge, digits = ("score", score, 1) if score else ("loss", loss, 5)
    print(f"\n{title}")
    print(f"  {'':24}{'warm ms':>11}{'ratio':>8}{'first ms':>10}{heading if judge else '':>10}")
    ours = timings["mlpfit"].median
    for name, timing in timings.items():
        times = f"{1e3 * timing.median / per:11.6g}{timing.median / ours:8.2f}"
        final = f"{judge(timing.result):10.{digits}f}" if judge else ""
        print(f"  {name:24}{times}{1e3 * timing.first:10.0f}{final}")
    ratios = {name: t.median / ours for name, t in timings.items() if "mlpfit" not in name}
    if usual := [ratio for name, ratio in ratios.items() if name in MODULES]:
        best = min(ratios, key=ratios.get)
        print(
            f"  {min(usual):.2f} times as fast as the usual peers, and {ratios[best]:.2f} times "
            f"the fastest of all, {best}."
        )
    print(f"  {note}\n" if note else "", end="", flush=True)
