"""Sharing the members of a sweep out over cores and devices.

An accelerator trains a group of members in one vectorised program. On a CPU that gains nothing,
so each core trains one member after another.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any

import jax

from mlpfit.core.learning import Learner
from mlpfit.core.objectives import Supervised
from mlpfit.data.feeds import Resident
from mlpfit.data.placement import Placement, cores, memory_advice, place
from mlpfit.display.progress import Progress
from mlpfit.engine.engine import Engine
from mlpfit.net.net import Net
from mlpfit.training import interrupts, trees
from mlpfit.training.fit_options import FitOptions
from mlpfit.training.member import Member
from mlpfit.training.run import Run

_GROUP_SHARE = 0.25
"""Of the free device memory. The data may take as much again, and a chunk of batches some more."""


@dataclass(eq=False)
class Job:
    """One member, with what it takes to train it."""

    learner: Learner
    nets: Any
    """At first the starting net, and in the end the trained one."""
    key: Any
    member: Member


def is_stacked(placement: Placement, options: FitOptions) -> bool:
    # Members that took turns would not share a time limit fairly, so then a CPU stacks them too.
    return placement.accelerated or options.timeout is not None


def train(
    jobs: Sequence[Job], placement: Placement, options: FitOptions, context: Any, started: float
) -> None:
    stacked = is_stacked(placement, options)
    devices = placement.devices
    # A spare thread gets the next member ready while the others train.
    workers = len(devices) if placement.accelerated else max(len(devices), cores() + (not stacked))
    waiting: SimpleQueue[Sequence[Job]] = SimpleQueue()
    for group in _groups(jobs, placement, workers) if stacked else ([job] for job in jobs):
        waiting.put(group)
    workers = min(workers, waiting.qsize())
    quiet = _one_at_a_time(replace(options, progress=False))
    stop = threading.Event()
    threads = max(1, cores() // workers)

    def work(device: Any) -> None:
        interrupts.stop_request.set(stop)
        resident = Resident(place(device))
        with suppress(Empty), memory_advice():
            while not stop.is_set():
                group = waiting.get_nowait()
                _train_group(group, stacked, threads, resident, quiet, context, started)

    with (
        interrupts.deferred() as interrupt,
        closing(Progress(options.progress, options.timeout)) as progress,
        ThreadPoolExecutor(workers, "mlpfit") as pool,
    ):
        try:
            running = {pool.submit(work, devices[i % len(devices)]) for i in range(workers)}
            while running and not interrupt.is_set():
                done, running = wait(running, timeout=0.1, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if progress.is_due(last=not running):
                    _show(progress, [job.member for job in jobs], options.epochs)
        finally:
            stop.set()


def _train_group(
    jobs: Sequence[Job],
    stacked: bool,
    threads: int,
    resident: Resident,
    options: FitOptions,
    context: Any,
    started: float,
) -> None:
    starts = [(job.learner, trees.as_models(job.nets), job.key) for job in jobs]
    engine = Engine(starts, resident.placement, stacked=stacked, threads=threads)

    def net_of(i: int, models: Any = None) -> Any:
        models = engine.fetch(engine.state.model) if models is None else models
        return trees.snapshot(jobs[i].nets, jax.tree.map(lambda leaf: leaf[i, ...], models))

    Run(engine, [job.member for job in jobs], options, context, resident, started, net_of)()
    trained = engine.fetch(engine.state.model)
    for i, job in enumerate(jobs):
        job.nets = net_of(i, trained)
        job.member.plan.forget_order()


def _groups(jobs: Sequence[Job], placement: Placement, workers: int) -> Iterator[Sequence[Job]]:
    """Members that can share a program, in even groups that fit a device."""
    alike = defaultdict(list)
    for job in jobs:
        member = job.member
        # An objective's short batches are not padded, so they have to be equally short.
        lengths = len(member.plan.data.rows), member.validation and len(member.validation.rows)
        is_padded = isinstance(job.learner._objective, Supervised)
        alike[jax.tree.structure(job.learner), member.plan.width, is_padded or lengths].append(job)
    for members in alike.values():
        most = max(1, int(_GROUP_SHARE * placement.free_bytes() / _bytes_needed(members[0])))
        groups = workers * math.ceil(len(members) / (most * workers))
        size = math.ceil(len(members) / groups)
        yield from (members[i : i + size] for i in range(0, len(members), size))


def _bytes_needed(job: Job) -> int:
    """A generous guess: three states and a gradient, and each layer's values both ways."""
    weights = sum(leaf.size for leaf in jax.tree.leaves(trees.as_models(job.nets)))
    units = sum(sum(net.sizes) for net in jax.tree.leaves(job.nets) if isinstance(net, Net))
    return 4 * (16 * weights + 4 * max(256, job.member.plan.width) * units)


def _one_at_a_time(options: FitOptions) -> FitOptions:
    """The options, with the user's functions kept from running in two threads at once."""
    lock = threading.Lock()

    def locked(function: Any) -> Any:
        def call(argument: Any) -> Any:
            with lock:
                return function(argument)

        return function and call

    return replace(options, callback=locked(options.callback), log=locked(options.log))


def _show(progress: Progress, members: Sequence[Member], epochs: int) -> None:
    shares = [1 if m.stop_reason else m.steps / (m.plan.steps_per_epoch * epochs) for m in members]
    last = all(member.stop_reason for member in members)
    where = f"{shares.count(1)}/{len(members)} nets"
    progress.show(sum(shares) / len(members), where, sum(m.rows for m in members), last=last)
